"""The cluster bootstrap as row weights, and percentile confidence intervals.

A statistic computed with the weights from `resample` is a vector: the point estimate, then one value per
bootstrap replicate. Differences and means of vectors computed with the same weights are paired. In array
shapes, replicate_count is the number of weight rows: 1 + bootstrap_count for `resample`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtri, stdtrit

from moralprobe.array_types import FloatArray
from moralprobe.errors import InputError

# [replicate_count, row_count]: an ndarray, or the torch tensor that `resample` returns for a GPU.
type Weights = Any

TAIL_PROBABILITY = 0.025
Z_CRITICAL = float(ndtri(1 - TAIL_PROBABILITY))
MIN_GROUP_COUNT = 8
"""With fewer groups in a class, bootstrap replicates do not represent that class's population."""


@dataclass(frozen=True)
class Estimate:
    """A point estimate with its 95% confidence interval and standard error. Undefined fields are NaN."""

    value: float
    low: float
    high: float
    se: float


def resample(
    groups: ArrayLike, *, draws: int, seed: int, labels: ArrayLike | None = None, device: str = "cpu"
) -> Weights:
    """Generate cluster-bootstrap weights, which resample groups instead of rows.

    Args:
        groups: [row_count] group id of each row, of any sortable type.
        draws: Number of bootstrap replicates.
        seed: Random seed.
        labels: [row_count] binary labels. Pass them for a statistic that compares classes, whose precision is
            limited by the minority class.
        device: For a GPU, the weights are a tensor on that device. Metrics then run there, and still return
            NumPy values.

    Returns:
        [1 + draws, row_count] weights, which average 1 and need not be integers. Index 0 is the original
        sample. If there is only one group, or a class has fewer than 8 effective groups, the replicates are
        all zero and confidence intervals are NaN.

    Raises:
        InputError: If `groups` is not 1-D or `draws` is negative.
    """
    return resample_jointly([(groups, labels)], draws=draws, seed=seed, device=device)[0]


def resample_jointly(
    samples: Sequence[tuple[ArrayLike, ArrayLike | None]], *, draws: int, seed: int, device: str = "cpu"
) -> list[Weights]:
    """Apply `resample` to each (groups, labels) pair in `samples`, with one weight for a shared group."""
    group_arrays = [np.asarray(groups) for groups, _ in samples]
    for groups in group_arrays:
        if groups.ndim != 1 or draws < 0:
            raise InputError(
                f"resample: got groups of shape {groups.shape} and draws={draws}. Pass groups as "
                "[row_count] and draws >= 0."
            )
    unique_groups = np.unique(np.concatenate(group_arrays))
    fractions = [_compute_resample_fraction(groups, labels) for groups, labels in samples]
    counts = np.zeros((len(unique_groups), 1 + draws), dtype=np.float32)
    counts[:, 0] = 1
    if any(fractions):
        sample_size = max(1, round(len(unique_groups) * min(filter(None, fractions))))
        sampled_indices = np.random.default_rng(seed).integers(
            len(unique_groups), size=(draws, sample_size), dtype=np.int32
        )
        for replicate, group_indices in enumerate(sampled_indices, start=1):
            scale = len(unique_groups) / sample_size
            counts[:, replicate] = np.bincount(group_indices, minlength=len(unique_groups)) * scale
    # Each row's replicates are contiguous in memory, which matches the access pattern of `auroc`.
    weight_matrices = [counts[np.searchsorted(unique_groups, groups)].T for groups in group_arrays]
    for weights, fraction in zip(weight_matrices, fractions, strict=True):
        if not fraction:
            weights[1:] = 0
    if device == "cpu":
        return weight_matrices
    import torch

    return [torch.from_numpy(weights).to(device) for weights in weight_matrices]


def describe_insufficient_groups(groups: ArrayLike, labels: ArrayLike) -> str | None:
    """Return why `groups` and `labels` [row_count] permit no confidence interval, or None if they do."""
    groups, labels = np.asarray(groups), np.asarray(labels)
    for label in (1, 0):
        class_groups = groups[labels == label]
        if (effective_count := count_effective_groups(class_groups)) < MIN_GROUP_COUNT:
            group_count = len(np.unique(class_groups))
            description = "1 group" if group_count == 1 else f"{group_count:,} groups"
            if group_count >= MIN_GROUP_COUNT:
                description += f" of unequal size (effective count {int(effective_count)})"
            return (
                f"the rows with label {label} form {description}, and a confidence interval requires "
                f"{MIN_GROUP_COUNT}"
            )
    return None


def count_effective_groups(groups: ArrayLike) -> float:
    """Return Kish's effective sample size of `groups`: the equivalent number of equal-sized groups."""
    sizes = np.unique(groups, return_counts=True)[1]
    return int(sizes.sum()) ** 2 / max(1, int((sizes**2).sum()))


def _compute_resample_fraction(groups: ArrayLike, labels: ArrayLike | None) -> float:
    """Return the fraction of `groups` to sample per replicate, or 0 if there are too few groups.

    Sampling all G groups gives percentile intervals that are too narrow by a factor of sqrt((G - 1) / G) * z
    / t. This fraction widens them to match Student's t interval. With `labels`, G follows the
    Welch-Satterthwaite equation, so it approaches the group count of the minority class.
    """
    groups = np.asarray(groups)
    group_count: float = len(np.unique(groups))
    if group_count < 2 or (labels is not None and describe_insufficient_groups(groups, labels)):
        return 0.0
    if labels is not None:
        class_group_counts = np.array(
            [count_effective_groups(groups[np.asarray(labels) == label]) for label in (0, 1)]
        )
        variances = 1 / class_group_counts
        denominator = (1 / class_group_counts**2 / (class_group_counts - 1)).sum()
        group_count = min(count_effective_groups(groups), 1 + variances.sum() ** 2 / denominator)
    return float(
        (group_count - 1) / group_count * (Z_CRITICAL / stdtrit(group_count - 1, 1 - TAIL_PROBABILITY)) ** 2
    )


def estimate(vector: ArrayLike) -> Estimate:
    """Compute a 95% percentile confidence interval from bootstrap replicates.

    Args:
        vector: [1 + bootstrap_count] point estimate followed by its replicates. Non-finite replicates are
            ignored.

    Returns:
        The point estimate `value`, the bounds `low` and `high`, and the standard error `se`. The last three
        are NaN if `value` is not finite or fewer than two replicates are finite.

    Raises:
        InputError: If `vector` is empty or not 1-D.
    """
    vector = np.asarray(vector, dtype=np.float64)
    if vector.ndim != 1 or not len(vector):
        raise InputError(f"estimate: vector has shape {vector.shape}. Pass [point estimate, *replicates].")
    value, replicates = float(vector[0]), vector[1:][np.isfinite(vector[1:])]
    if len(replicates) < 2 or not np.isfinite(value):
        return Estimate(value, np.nan, np.nan, np.nan)
    # Weibull plotting positions leave 2.5% in each tail for any replicate count; the default leaves more.
    low, high = np.quantile(replicates, [TAIL_PROBABILITY, 1 - TAIL_PROBABILITY], method="weibull")
    # Resampling biases statistics such as ECE upward, so all replicates can exceed the point estimate.
    return Estimate(value, min(float(low), value), max(float(high), value), float(replicates.std(ddof=1)))


def weighted_mean(values: ArrayLike, weights: Weights | None = None) -> Any:
    """Compute the mean of `values` under each row of `weights`.

    Args:
        values: [row_count] values.
        weights: [replicate_count, row_count] weights, such as those from `resample`.

    Returns:
        [replicate_count] means, or a scalar if `weights` is None. A mean with zero total weight is NaN.

    Raises:
        InputError: If the shape of `weights` does not match `values`.
    """
    values = np.asarray(values, dtype=np.float64)
    weighted_sum, total_weight = compute_weighted_sums([values, np.ones(len(values))], weights)
    return safe_divide(weighted_sum, total_weight)


def compute_weighted_sums(columns: ArrayLike, weights: Weights | None) -> FloatArray:
    """Sum `columns` [column_count, row_count] under each row of `weights`.

    The result is [column_count, replicate_count], or [column_count] if `weights` is None.
    """
    columns = np.asarray(columns, dtype=np.float64)
    if weights is None:
        return columns.sum(axis=1)
    check_weights(weights, columns.shape[1])
    if isinstance(weights, np.ndarray):
        # Multiply in the dtype of `weights`: upcasting them would cost more than the matmul.
        sums = columns.astype(np.result_type(weights, np.float32)) @ weights.T
        return sums.astype(np.float64)
    return (weights.new_tensor(columns) @ weights.T).double().cpu().numpy()


def check_weights(weights: Weights, row_count: int) -> None:
    """Raise `InputError` unless `weights` has shape [replicate_count, row_count]."""
    if weights.ndim != 2 or weights.shape[1] != row_count:
        raise InputError(
            f"weights: got shape {tuple(weights.shape)} for {row_count} rows. Pass "
            f"[replicate_count, {row_count}]."
        )


def safe_divide(numerator: ArrayLike, denominator: ArrayLike) -> Any:
    """Return `numerator / denominator`, with NaN and no warning where `denominator` is zero."""
    return np.asarray(numerator) / np.where(np.asarray(denominator) == 0, np.nan, denominator)
