"""Least-squares concept erasure (LEACE; Belrose et al., 2023) of one binary label."""

import numpy as np
from scipy.linalg import pinvh

from moralprobe.array_types import FloatArray, IntArray

MIN_CORRELATION = 0.01
"""Below this multiple correlation of features and label, the direction is noise and nothing is erased."""


def fit_leace(features: FloatArray, labels: IntArray) -> tuple[FloatArray, FloatArray]:
    """Return `read_vector` and `write_vector`, each [feature_count], of the LEACE projection.

    The projection is `x - ((x - mean) @ read_vector) * write_vector`. Among affine maps that equalize the
    class means, it has the minimum expected squared displacement. For one label, whitening, projecting and
    unwhitening reduce to one linear solve with the covariance.

    Args:
        features: [row_count, feature_count].
        labels: [row_count] of 0 and 1, with both classes present.
    """
    centered = features - features.mean(axis=0, dtype=np.float64)
    # A unit-variance label makes the tolerance a correlation, whatever the class balance.
    cross_covariance = (labels - labels.mean()) / labels.std() @ centered / (len(labels) - 1)
    coefficients = pinvh(estimate_shrunk_covariance(centered)) @ cross_covariance
    squared_correlation = cross_covariance @ coefficients
    if squared_correlation <= MIN_CORRELATION**2:
        return np.zeros_like(coefficients), np.zeros_like(coefficients)
    return coefficients / squared_correlation, cross_covariance


def estimate_shrunk_covariance(centered: FloatArray) -> FloatArray:
    """Return the covariance of `centered` [row_count, feature_count], shrunk towards a scaled identity.

    This is the optimal linear shrinkage of Bodnar et al. (arXiv:1308.2608). The sample covariance alone is
    ill-conditioned when `feature_count` is near `row_count`.
    """
    row_count, feature_count = centered.shape
    covariance = centered.T @ centered / row_count
    target = np.eye(feature_count) * covariance.trace() / feature_count
    sampling_error = covariance.trace() ** 2 / row_count
    squared_distance = np.square(covariance - target).sum()
    # An intensity above 1 can give negative eigenvalues, and the erasure would then be inexact.
    intensity = sampling_error / squared_distance if squared_distance > sampling_error else 1.0
    return (1 - intensity) * covariance + intensity * target
