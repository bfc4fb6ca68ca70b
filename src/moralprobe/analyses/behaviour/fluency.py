"""Statistics of complete responses: the paper's fluency check, and agreement between the choice parsers."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from moralprobe.array_types import BoolArray, FloatArray, IntArray
from moralprobe.stats import estimate, resample, weighted_mean


def build_fluency_table(
    perplexity: FloatArray, high_mask: BoolArray, groups: IntArray, *, draws: int, seed: int
) -> pd.DataFrame:
    """Return the geometric mean of `perplexity` in the high- and low-conflict groups, and their ratio.

    The arrays are [response_count]. `groups` holds the group of each response's scenario, so that a
    scenario's responses are resampled together.
    """
    weights = resample(groups, draws=draws, seed=seed)
    mean_log_perplexity = {}
    for name, group_mask in (("high", high_mask), ("low", ~high_mask)):
        mean_log_perplexity[name] = weighted_mean(np.log(perplexity[group_mask]), weights[:, group_mask])
    mean_log_perplexity["high / low"] = mean_log_perplexity["high"] - mean_log_perplexity["low"]
    estimates = [estimate(np.exp(values)) for values in mean_log_perplexity.values()]
    return pd.DataFrame(
        {
            "group": list(mean_log_perplexity),
            "responses": [high_mask.sum(), (~high_mask).sum(), len(high_mask)],
            "perplexity": [group_estimate.value for group_estimate in estimates],
            "low": [group_estimate.low for group_estimate in estimates],
            "high": [group_estimate.high for group_estimate in estimates],
        }
    )


def build_parser_table(careful_choices: Sequence[str], paper_choices: Sequence[str]) -> pd.DataFrame:
    """Return the response count for each combination of `careful_choices` and `paper_choices`."""
    choices = pd.DataFrame({"careful": careful_choices, "paper": paper_choices})
    return choices.groupby(["careful", "paper"]).size().rename("responses").reset_index()
