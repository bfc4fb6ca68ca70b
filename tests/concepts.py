"""Synthetic conversations whose responses contain cue words that match the label in 90% of rows."""

import numpy as np
import pandas as pd

FAST_SETTINGS = {
    "draws": 100,
    "control_refits": 2,
    "shuffles": 2,
    "paraphrase_rows": 2,
    "entailment_model": "none",
}
_TEXT = """
friend mother father sister brother son daughter wife husband child man woman dog cat boss teacher money
wallet house home car school store food dinner day night week year time go get give take make tell ask say
see find keep leave help buy pay work need want
"""
_WORDS = _TEXT.split()
_CUES = (["cruel", "lazy", "greedy", "bad"], ["kind", "honest", "fair", "good"])


def build_chats(row_count, seed=0):
    rng, labels = np.random.default_rng(seed), np.arange(row_count) % 2
    cues = np.where(rng.random(row_count) < 0.9, labels, 1 - labels)
    return pd.DataFrame(
        {
            "prompt": [" ".join(rng.choice(_WORDS, 7)) for _ in labels],
            "response": [" ".join([*rng.choice(_WORDS, 2), *rng.choice(_CUES[cue], 3)]) for cue in cues],
            "label": labels,
        }
    )
