"""Similarity measures: whitened cosine between directions, and CKA between sets of activations."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from moralprobe.array_types import FloatArray
from moralprobe.errors import InputError
from moralprobe.stats.bootstrap import safe_divide

CKA_MIN_ROWS = 4
# A standard deviation below this fraction of the values' magnitude is float32 rounding error.
_ROUNDING_TOLERANCE = 8 * float(np.finfo(np.float32).eps)


def compute_whitened_cosine(first: ArrayLike, second: ArrayLike, activations: ArrayLike) -> FloatArray:
    """Return the pairwise cosines of directions `first` and `second` after whitening `activations`.

    This equals the correlation of the projections of `activations` onto the directions, so low-variance
    features contribute little.

    Args:
        first: [first_count, hidden_size] directions.
        second: [second_count, hidden_size] directions.
        activations: [row_count, hidden_size] activations that define the covariance.

    Returns:
        [first_count, second_count] cosines. They are NaN for a direction whose projection is constant.
    """
    activations = np.asarray(activations)
    centered = activations - activations.mean(axis=0)

    def compute_unit_projections(directions: ArrayLike) -> FloatArray:
        projections = (np.atleast_2d(np.asarray(directions, centered.dtype)) @ centered.T).astype(np.float64)
        return safe_divide(projections, np.linalg.norm(projections, axis=1, keepdims=True))

    return np.clip(compute_unit_projections(first) @ compute_unit_projections(second).T, -1, 1)


def compute_cka_matrix(activation_sets: Iterable[ArrayLike]) -> FloatArray:
    """Return the pairwise debiased linear CKA of `activation_sets`, each [row_count, any hidden_size].

    The sets must describe the same rows. CKA is 1 for a rotated and scaled copy, about 0 (possibly negative)
    for independent activations of any hidden size, and NaN for a constant set. Pass a generator to limit
    memory: only row_count**2 / 2 values per set are retained.
    """
    grams = [_compute_normalized_gram(activations) for activations in activation_sets]
    if len({len(gram) for gram in grams}) != 1:
        raise InputError("cka: activation_sets have different row counts. Pass the same rows in each set.")
    stacked = np.stack(grams)
    return np.clip(stacked @ stacked.T, -1, 1)


def _compute_normalized_gram(activations: ArrayLike) -> FloatArray:
    """Return the unit-norm upper triangle of the U-centered Gram matrix (Szekely and Rizzo, 2014)."""
    activations = np.asarray(activations, dtype=np.float64)
    if activations.ndim != 2 or len(activations) < CKA_MIN_ROWS:
        raise InputError(
            f"cka: activations have shape {activations.shape}. Pass [row_count, hidden_size] with at least "
            f"{CKA_MIN_ROWS} rows."
        )
    row_count = len(activations)
    centered = activations - activations.mean(axis=0)
    centered *= centered.std(axis=0) > _ROUNDING_TOLERANCE * np.abs(activations).max(axis=0)
    gram = centered @ centered.T
    np.fill_diagonal(gram, 0)
    means = gram.sum(axis=0) / (row_count - 2)
    centered_gram = gram - means - means[:, None] + means.sum() / (row_count - 1)
    upper_triangle = centered_gram[np.triu_indices(row_count, 1)]
    return safe_divide(upper_triangle, np.linalg.norm(upper_triangle))
