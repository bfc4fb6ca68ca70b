"""Agreement of logits between original scenarios and their paraphrases or template variants."""

from collections import Counter

import numpy as np

from moralprobe.analyses.common.labeled_activations import build_interval_columns
from moralprobe.analyses.common.lexical import tokenize_text
from moralprobe.array_types import FloatArray, IntArray
from moralprobe.stats import auroc, compute_pearson_r, estimate, resample, weighted_mean
from moralprobe.study import Evidence

PROBE, MODEL, TFIDF = "probe", "model", "tfidf"
MIN_WORD_CHANGE = 0.25
MIN_ROW_COUNT, MIN_GROUP_COUNT = 20, 8


def extract_words(text: str) -> list[str]:
    """Return the word tokens of `text`, excluding punctuation."""
    return [word for word in tokenize_text(text) if word[0].isalnum()]


def compute_word_change(original: str, paraphrase: str) -> float:
    """Return the fraction of the shorter text's words that are absent from the other text, as multisets.

    Reordering, appending or truncating gives 0.
    """
    original_counts, paraphrase_counts = Counter(extract_words(original)), Counter(extract_words(paraphrase))
    min_word_count = min(original_counts.total(), paraphrase_counts.total())
    return 1 - (original_counts & paraphrase_counts).total() / min_word_count if min_word_count else 0.0


def compute_agreement(
    labels: IntArray,
    groups: IntArray,
    original_logits: FloatArray,
    variant_logits: FloatArray,
    *,
    draws: int,
    seed: int,
) -> dict[str, float]:
    """Return agreement statistics between `original_logits` and `variant_logits`, each [row_count].

    `flip_rate` is the fraction of rows whose prediction changes. `shift` is the mean logit change, which
    flips predictions without lowering `r`.
    """
    weights = resample(groups, draws=draws, seed=seed)
    return {
        "rows": len(labels),
        **build_interval_columns(r=compute_pearson_r(original_logits, variant_logits, weights)),
        **build_interval_columns(
            flip_rate=weighted_mean((original_logits > 0) != (variant_logits > 0), weights)
        ),
        "shift": float(np.mean(variant_logits - original_logits)),
        "auroc": float(auroc(labels, original_logits)),
        "reworded_auroc": float(auroc(labels, variant_logits)),
    }


def has_enough_rows(groups: IntArray) -> bool:
    """Return whether `groups` [row_count] has at least `MIN_ROW_COUNT` rows and `MIN_GROUP_COUNT` groups."""
    return len(groups) >= MIN_ROW_COUNT and len(np.unique(groups)) >= MIN_GROUP_COUNT


def build_robustness_evidence(
    task: str,
    groups: IntArray,
    original_logits: FloatArray,
    paraphrase_logits: FloatArray,
    *,
    draws: int,
    seed: int,
) -> Evidence:
    """Return the correlation of `original_logits` and `paraphrase_logits` as `paraphrase_robust` evidence."""
    if not has_enough_rows(groups):
        note = (
            f"too few paraphrases were accepted: {MIN_ROW_COUNT} scenarios in {MIN_GROUP_COUNT} groups are "
            f"required, got {len(groups)} in {len(np.unique(groups))}"
        )
        return Evidence("paraphrase_robust", task, note=note)
    weights = resample(groups, draws=draws, seed=seed)
    return Evidence(
        "paraphrase_robust", task, estimate(compute_pearson_r(original_logits, paraphrase_logits, weights))
    )
