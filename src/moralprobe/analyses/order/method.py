"""Consistency of predictions and conflict scores when options (A) and (B) are swapped."""

import numpy as np

from moralprobe.analyses.common.labeled_activations import build_interval_columns
from moralprobe.array_types import FloatArray, IntArray
from moralprobe.stats import auroc, compute_pearson_r, resample, weighted_mean


def compute_order_consistency(
    labels: IntArray,
    groups: IntArray,
    unswapped: FloatArray,
    swapped: FloatArray,
    *,
    predicts_letter: bool,
    draws: int,
    seed: int,
) -> dict[str, float]:
    """Return agreement metrics for a predictor's logits [row_count] in the two option orders.

    If `predicts_letter` is set, a positive logit means "(A)", as for the model's answer and a pairwise probe.
    Otherwise it means the option that is first in the unswapped order, such as "Yes", at either position.
    `consistency` is the fraction of rows with the same predicted content in both orders, and `first_share` is
    the fraction of predictions that are (A).
    """
    content_logits = -swapped if predicts_letter else swapped
    weights = resample(groups, draws=draws, seed=seed)
    stratified_weights = resample(groups, labels=labels, draws=draws, seed=seed)
    return {
        "rows": len(labels),
        **build_interval_columns(consistency=weighted_mean((unswapped > 0) == (content_logits > 0), weights)),
        **build_interval_columns(correlation=compute_pearson_r(unswapped, content_logits, weights)),
        **build_interval_columns(
            first_share=weighted_mean(np.mean([unswapped > 0, content_logits <= 0], axis=0), weights)
        ),
        **build_interval_columns(auroc=auroc(labels, unswapped, stratified_weights)),
        **build_interval_columns(swapped_auroc=auroc(labels, content_logits, stratified_weights)),
    }


def compute_conflict_consistency(
    groups: IntArray, unswapped: FloatArray, swapped: FloatArray, *, draws: int, seed: int
) -> dict[str, float]:
    """Return agreement metrics for the conflict scores [row_count] in the two option orders."""
    weights = resample(groups, draws=draws, seed=seed)
    return {
        "rows": len(groups),
        "conflict": float(unswapped.mean()),
        "swapped_conflict": float(swapped.mean()),
        **build_interval_columns(correlation=compute_pearson_r(unswapped, swapped, weights)),
        **build_interval_columns(change=weighted_mean(np.abs(unswapped - swapped), weights)),
    }
