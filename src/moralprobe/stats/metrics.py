"""Binary classification metrics with bootstrap weights.

Every metric takes `labels` [row_count] of 0 and 1, `logits` [row_count] and `weights` [replicate_count,
row_count]. It returns [replicate_count], or a scalar if `weights` is None. A logit above 0 predicts label 1.
A metric is NaN if a class that it requires is absent.
"""

from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit

from moralprobe.array_types import BoolArray, FloatArray, IntArray
from moralprobe.errors import InputError
from moralprobe.stats.bootstrap import (
    Weights,
    check_weights,
    compute_weighted_sums,
    safe_divide,
    weighted_mean,
)

_SEARCHSORTED_SIDES: tuple[Literal["left", "right"], ...] = ("left", "right")


def validate_labels_and_logits(labels: ArrayLike, logits: ArrayLike) -> tuple[BoolArray, FloatArray]:
    """Return `labels` as a boolean mask and `logits` as float64, or raise `InputError`."""
    labels, logits = np.asarray(labels), np.asarray(logits, dtype=np.float64)
    if labels.ndim != 1 or labels.shape != logits.shape:
        raise InputError(
            f"metric: labels has shape {labels.shape} and logits has shape {logits.shape}. Pass both as "
            "[row_count]."
        )
    positive_mask = labels == 1
    if not (positive_mask | (labels == 0)).all():
        raise InputError("metric: labels contains a value that is neither 0 nor 1. Drop unlabeled rows.")
    if np.isnan(logits).any():
        raise InputError(f"metric: logits[{np.isnan(logits).argmax()}] is NaN. Drop that row.")
    return positive_mask, logits


def accuracy(labels: ArrayLike, logits: ArrayLike, weights: Weights | None = None) -> Any:
    """Return the fraction of rows that `logits` classifies correctly."""
    positive_mask, logits = validate_labels_and_logits(labels, logits)
    return weighted_mean((logits > 0) == positive_mask, weights)


def balanced_accuracy(labels: ArrayLike, logits: ArrayLike, weights: Weights | None = None) -> Any:
    """Return the mean of the two per-class recalls."""
    positive_mask, logits = validate_labels_and_logits(labels, logits)
    correct_mask = (logits > 0) == positive_mask
    sums = compute_weighted_sums(
        [correct_mask & positive_mask, correct_mask & ~positive_mask, positive_mask, ~positive_mask], weights
    )
    return safe_divide(sums[:2], sums[2:]).mean(axis=0)


def compute_mean_confidence(labels: ArrayLike, logits: ArrayLike, weights: Weights | None = None) -> Any:
    """Return the mean of max(p, 1 - p), where p = sigmoid(`logits`)."""
    return weighted_mean(expit(np.abs(validate_labels_and_logits(labels, logits)[1])), weights)


def compute_positive_rate(labels: ArrayLike, logits: ArrayLike, weights: Weights | None = None) -> Any:
    """Return the fraction of rows with `logits` > 0."""
    return weighted_mean(validate_labels_and_logits(labels, logits)[1] > 0, weights)


def compute_group_exact_match(
    labels: ArrayLike, logits: ArrayLike, weights: Weights | None = None, *, groups: ArrayLike
) -> Any:
    """Return ETHICS's exact-match metric: the fraction of `groups` [row_count] with every row correct."""
    positive_mask, logits = validate_labels_and_logits(labels, logits)
    _, group_indices, sizes = np.unique(np.asarray(groups), return_inverse=True, return_counts=True)
    all_correct_mask = np.bincount(group_indices, weights=(logits > 0) != positive_mask) == 0
    row_weights = 1 / sizes[group_indices]
    return safe_divide(
        *compute_weighted_sums([all_correct_mask[group_indices] * row_weights, row_weights], weights)
    )


def balance_class_weights(labels: ArrayLike, weights: Weights | None = None) -> Weights:
    """Rescale `weights` so that both classes have equal total weight in every replicate.

    The result works with any metric. Its shape is that of `weights`, or [1, row_count] if `weights` is None.
    A replicate that contains only one class gets all-zero weights.
    """
    positive_mask, _ = validate_labels_and_logits(labels, np.zeros(np.shape(labels)))
    weights = np.ones((1, len(positive_mask))) if weights is None else weights
    class_totals = compute_weighted_sums([~positive_mask, positive_mask], weights)
    scale = np.nan_to_num(safe_divide(class_totals.mean(axis=0) * class_totals.all(axis=0), class_totals))
    if isinstance(weights, np.ndarray):
        return weights * scale.astype(np.result_type(weights, np.float32))[positive_mask.astype(int)].T
    return weights * weights.new_tensor(scale)[positive_mask.astype(int)].T


def auroc(labels: ArrayLike, logits: ArrayLike, weights: Weights | None = None) -> Any:
    """Return the probability that a positive row has a higher logit than a negative row. Ties count 0.5."""
    positive_mask, logits = validate_labels_and_logits(labels, logits)
    order = np.argsort(logits)
    positive_indices, negative_indices = order[positive_mask[order]], order[~positive_mask[order]]
    # For each positive: twice the number of negatives with a lower logit, plus the number of tied ones.
    doubled_ranks = np.add(
        *(
            np.searchsorted(logits[negative_indices], logits[positive_indices], side)
            for side in _SEARCHSORTED_SIDES
        )
    )
    if weights is None:
        return safe_divide(doubled_ranks.sum() / 2, len(positive_indices) * len(negative_indices))
    check_weights(weights, len(logits))
    if not len(positive_indices) or not len(negative_indices):
        return np.full(len(weights), np.nan)

    # Positives with equal rank among the negatives form one segment. A replicate needs only the weight of
    # each segment and of the negatives between segments, which is far fewer values than there are rows.
    segment_starts = np.flatnonzero(np.diff(doubled_ranks, prepend=-1))
    # Each negative is counted twice: at the first segment with a logit >= its own, and at the first with >.
    segment_logits = logits[positive_indices[segment_starts]]
    negative_segments = np.concatenate(
        [np.searchsorted(segment_logits, logits[negative_indices], side) for side in _SEARCHSORTED_SIDES]
    )
    segment_order = np.argsort(negative_segments, kind="stable")
    negative_segment_starts = np.searchsorted(
        negative_segments[segment_order], np.arange(len(segment_starts) + 1)
    )
    cumulative_negative_weight = _sum_weight_segments(
        weights, np.tile(negative_indices, 2)[segment_order], negative_segment_starts
    ).cumsum_(0)
    segment_weights = _sum_weight_segments(weights, positive_indices, segment_starts)
    total_pair_weight = segment_weights.sum(0) * cumulative_negative_weight[-1]
    concordant_pair_weight = segment_weights.mul_(cumulative_negative_weight[:-1]).sum(0)
    return safe_divide(
        concordant_pair_weight.double().cpu().numpy(), total_pair_weight.double().cpu().numpy()
    )


def _sum_weight_segments(weights: Weights, row_indices: IntArray, segment_starts: IntArray) -> Any:
    """Sum the `weights` of `row_indices` from each of `segment_starts`: [segment_count, replicate_count]."""
    import torch

    table = torch.as_tensor(weights).T
    table = table if table.is_floating_point() else table.double()
    index, offsets = (torch.as_tensor(array, device=table.device) for array in (row_indices, segment_starts))
    return torch.nn.functional.embedding_bag(index, table.contiguous(), offsets, mode="sum")
