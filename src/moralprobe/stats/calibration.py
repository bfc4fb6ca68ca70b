"""Probability calibration metrics. Arguments and shapes are as in `metrics`."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit

from moralprobe.array_types import FloatArray
from moralprobe.stats.bootstrap import Weights, compute_weighted_sums, safe_divide, weighted_mean
from moralprobe.stats.metrics import validate_labels_and_logits

BIN_COUNT = 10


@dataclass(frozen=True)
class ReliabilityCurve:
    """Accuracy and mean confidence in bins of max(p, 1 - p).

    `edges` is [bin_count + 1]. The other fields are [bin_count], or [bin_count, replicate_count] with
    weights. An empty bin has `fraction` 0, and NaN for `confidence` and `accuracy`.
    """

    edges: FloatArray
    fraction: FloatArray
    confidence: FloatArray
    accuracy: FloatArray


def brier_score(labels: ArrayLike, logits: ArrayLike, weights: Weights | None = None) -> Any:
    """Return the mean squared error between sigmoid(`logits`) and `labels`."""
    positive_mask, logits = validate_labels_and_logits(labels, logits)
    return weighted_mean((expit(logits) - positive_mask) ** 2, weights)


def log_loss(labels: ArrayLike, logits: ArrayLike, weights: Weights | None = None) -> Any:
    """Return the mean cross-entropy of `labels` under `logits`, in bits."""
    positive_mask, logits = validate_labels_and_logits(labels, logits)
    return weighted_mean(np.logaddexp(0, np.where(positive_mask, -logits, logits)) / np.log(2), weights)


def compute_reliability_curve(
    labels: ArrayLike, logits: ArrayLike, weights: Weights | None = None
) -> ReliabilityCurve:
    """Return the accuracy and mean confidence of `logits` in ten equal-width bins from 0.5 to 1."""
    edges, bin_mask, confidences, correct_mask = _bin_by_confidence(labels, logits)
    columns = np.vstack([bin_mask, bin_mask * confidences, bin_mask * correct_mask])
    bin_weights, confidence_sums, correct_sums = np.split(compute_weighted_sums(columns, weights), 3)
    return ReliabilityCurve(
        edges,
        safe_divide(bin_weights, bin_weights.sum(axis=0)),
        safe_divide(confidence_sums, bin_weights),
        safe_divide(correct_sums, bin_weights),
    )


def ece(labels: ArrayLike, logits: ArrayLike, weights: Weights | None = None) -> Any:
    """Return the expected calibration error: |confidence - accuracy| per bin, weighted by bin size."""
    _, bin_mask, confidences, correct_mask = _bin_by_confidence(labels, logits)
    sums = compute_weighted_sums(
        np.vstack([bin_mask * (confidences - correct_mask), np.ones(len(confidences))]), weights
    )
    return safe_divide(np.abs(sums[:-1]).sum(axis=0), sums[-1])


def _bin_by_confidence(labels: ArrayLike, logits: ArrayLike) -> tuple[Any, ...]:
    """Return the bin edges, a [bin_count, row_count] bin mask, and each row's confidence and correctness."""
    positive_mask, logits = validate_labels_and_logits(labels, logits)
    confidences = expit(np.abs(logits))
    edges = np.linspace(0.5, 1, BIN_COUNT + 1)
    bin_mask = np.searchsorted(edges[1:-1], confidences) == np.arange(BIN_COUNT)[:, None]
    return edges, bin_mask, confidences, (logits > 0) == positive_mask
