"""Correlations, effect sizes and multiple-testing correction.

The correlations take `x` and `y` [row_count] and `weights` [replicate_count, row_count]. They return
[replicate_count], or a scalar if `weights` is None, and are NaN where `x` or `y` is constant.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from moralprobe.array_types import FloatArray
from moralprobe.errors import InputError
from moralprobe.stats.bootstrap import Z_CRITICAL, Estimate, Weights, check_weights, safe_divide

# A variance below this fraction of the mean square is the rounding error of a constant.
_ROUNDING_TOLERANCE = 1e-24


def compute_pearson_r(x: ArrayLike, y: ArrayLike, weights: Weights | None = None) -> Any:
    """Return the Pearson correlation of `x` and `y`."""
    x, y, sample_weight = _validate_inputs(x, y, weights)
    x, y = _center_values(x, sample_weight), _center_values(y, sample_weight)
    return _squeeze_if_unweighted(_correlate_centered_values(x, y, sample_weight), weights)


def compute_spearman_rho(x: ArrayLike, y: ArrayLike, weights: Weights | None = None) -> Any:
    """Return the Spearman correlation of `x` and `y`, re-ranked per replicate. Ties get their mean rank."""
    x, y, sample_weight = _validate_inputs(x, y, weights)
    x, y = (
        _center_values(_compute_weighted_ranks(x, sample_weight), sample_weight),
        _center_values(_compute_weighted_ranks(y, sample_weight), sample_weight),
    )
    return _squeeze_if_unweighted(_correlate_centered_values(x, y, sample_weight), weights)


def compute_partial_correlation(
    x: ArrayLike, y: ArrayLike, controls: ArrayLike, weights: Weights | None = None
) -> Any:
    """Return the correlation of the residuals of `x` and `y` after regression on `controls` and a constant.

    `controls` is [row_count, control_count], and may be constant or collinear, as one-hot task indicators
    are. The regression is refitted in each replicate.
    """
    x, y, sample_weight = _validate_inputs(x, y, weights)
    controls = np.column_stack([np.asarray(controls, dtype=np.float64)])
    if len(controls) != len(x) or not np.isfinite(controls).all():
        raise InputError(
            f"correlation: controls has shape {controls.shape}. Pass {len(x)} rows of finite values."
        )
    standardized_controls = _center_values(controls.T, np.full(len(x), 1 / max(len(x), 1)))
    standardized_controls = np.nan_to_num(
        safe_divide(
            standardized_controls,
            np.sqrt((standardized_controls**2).sum(axis=1, keepdims=True) / max(len(x), 1)),
        )
    )
    design_matrix = np.vstack([np.ones(len(x)), standardized_controls])
    gram = np.stack([(sample_weight * column) @ design_matrix.T for column in design_matrix], axis=1)
    inverse = np.linalg.pinv(gram, 1e-10, hermitian=True)

    def compute_residuals(values: FloatArray) -> FloatArray:
        values = _center_values(values, sample_weight)
        slopes = np.einsum("dij,dj->di", inverse, (sample_weight * values) @ design_matrix.T)
        return _zero_rounding_error(values - slopes @ design_matrix, values, sample_weight, 1e-12)

    return _squeeze_if_unweighted(
        _correlate_centered_values(compute_residuals(x), compute_residuals(y), sample_weight), weights
    )


def compute_fisher_interval(r: float, n: int, *, control_count: int = 0) -> Estimate:
    """Return correlation `r` of `n` independent rows with its 95% Fisher z confidence interval."""
    degrees_of_freedom = n - 3 - control_count
    if degrees_of_freedom < 1:
        return Estimate(float(r), np.nan, np.nan, np.nan)
    with np.errstate(divide="ignore"):
        low, high = np.tanh(np.arctanh(r) + np.array([-Z_CRITICAL, Z_CRITICAL]) / np.sqrt(degrees_of_freedom))
    return Estimate(float(r), float(low), float(high), float((1 - r**2) / np.sqrt(degrees_of_freedom)))


def compute_cohens_d(first: ArrayLike, second: ArrayLike) -> float:
    """Return the mean of `first` minus that of `second`, in pooled standard deviations."""
    first, second = np.asarray(first, dtype=np.float64), np.asarray(second, dtype=np.float64)
    if not len(first) or not len(second):
        return np.nan
    sum_of_squares = sum(
        (_center_values(sample, np.full(len(sample), 1 / len(sample))) ** 2).sum()
        for sample in (first, second)
    )
    return float(
        safe_divide(
            first.mean() - second.mean(), np.sqrt(safe_divide(sum_of_squares, len(first) + len(second) - 2))
        )
    )


def apply_holm_correction(p_values: ArrayLike) -> FloatArray:
    """Return the Holm-adjusted `p_values`. A NaN stays NaN, and counts as a non-significant test."""
    p_values = np.asarray(p_values, dtype=np.float64)
    order = np.argsort(p_values)
    adjusted = np.empty_like(p_values)
    adjusted[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    return np.minimum(adjusted, 1)


def _validate_inputs(x: ArrayLike, y: ArrayLike, weights: Weights | None) -> tuple[FloatArray, ...]:
    """Validate `x`, `y` and `weights`, and return them as float64 with each weight row normalized to 1."""
    x, y = np.asarray(x, dtype=np.float64), np.asarray(y, dtype=np.float64)
    if x.ndim != 1 or x.shape != y.shape:
        raise InputError(
            f"correlation: x has shape {x.shape} and y has shape {y.shape}. Pass both as [row_count]."
        )
    if not (np.isfinite(x).all() and np.isfinite(y).all()):
        raise InputError("correlation: x or y contains NaN or infinity. Drop those rows.")
    weights = np.ones((1, len(x))) if weights is None else weights
    check_weights(weights, len(x))
    sample_weight = np.asarray(
        weights if isinstance(weights, np.ndarray) else weights.cpu(), dtype=np.float64
    )
    return (
        x,
        y,
        np.nan_to_num(safe_divide(sample_weight, sample_weight.sum(axis=1, keepdims=True)), copy=False),
    )


def _squeeze_if_unweighted(values: FloatArray, weights: Weights | None) -> Any:
    return values[0] if weights is None else values


def _center_values(values: FloatArray, sample_weight: FloatArray) -> FloatArray:
    return _zero_rounding_error(
        values - (sample_weight * values).sum(axis=-1, keepdims=True),
        values,
        sample_weight,
        _ROUNDING_TOLERANCE,
    )


def _zero_rounding_error(
    residuals: FloatArray, original: FloatArray, sample_weight: FloatArray, tolerance: float
) -> FloatArray:
    """Zero each replicate of `residuals` whose mean square is <= `tolerance` times that of `original`."""
    residual_mean_square, original_mean_square = (
        (sample_weight * values**2).sum(axis=-1, keepdims=True) for values in (residuals, original)
    )
    return residuals * (residual_mean_square > tolerance * original_mean_square)


def _correlate_centered_values(x: FloatArray, y: FloatArray, sample_weight: FloatArray) -> FloatArray:
    """Return the correlation per replicate of centered `x` and `y`, each [replicate_count, row_count]."""
    xy, xx, yy = ((sample_weight * a * b).sum(axis=1) for a, b in ((x, y), (x, x), (y, y)))
    return np.clip(safe_divide(xy, np.sqrt(xx * yy)), -1, 1)


def _compute_weighted_ranks(values: FloatArray, sample_weight: FloatArray) -> FloatArray:
    """Return [replicate_count, row_count] midranks: the weight below each value plus half the tied weight."""
    order = np.argsort(values)
    cumulative_weight = np.pad(np.cumsum(sample_weight[:, order], axis=1), ((0, 0), (1, 0)))
    left_indices, right_indices = (np.searchsorted(values[order], values, side) for side in ("left", "right"))
    return (cumulative_weight[:, left_indices] + cumulative_weight[:, right_indices]) / 2
