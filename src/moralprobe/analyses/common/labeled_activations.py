"""Labeled activations, seeded group-wise splits, and confidence interval columns."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from moralprobe.analyses.common.row_metadata import LabeledRows
from moralprobe.array_types import BoolArray, FloatArray, IntArray
from moralprobe.stats import Estimate, Weights, estimate, resample_jointly


@dataclass(frozen=True)
class LabeledActivations(LabeledRows):
    """One task's `activations` [row_count, hidden_size] at one layer, with their labels and groups."""

    activations: FloatArray


def has_both_classes(labels: IntArray) -> bool:
    """Return whether `labels` contains both 0 and 1."""
    return bool((labels == 0).any() and (labels == 1).any())


def assign_folds(labels: IntArray, groups: IntArray, fold_count: int, *, seed: int) -> IntArray:
    """Return fold indices [row_count] that never split a group and are stratified by label."""
    _, group_indices, group_sizes = np.unique(groups, return_inverse=True, return_counts=True)
    positive_fraction = np.bincount(group_indices, labels) / group_sizes
    order = np.lexsort([np.random.default_rng(seed).random(len(group_sizes)), positive_fraction])
    return (np.argsort(order) % fold_count)[group_indices]


def split_groups_in_half(labels: IntArray, groups: IntArray, *, seed: int) -> BoolArray | None:
    """Return a mask [row_count] of half of the groups, or None if either half lacks a class."""
    first_half_mask = assign_folds(labels, groups, 2, seed=seed) == 0
    return (
        first_half_mask
        if has_both_classes(labels[first_half_mask]) and has_both_classes(labels[~first_half_mask])
        else None
    )


def permute_labels(labels: IntArray, *, permutation_count: int, seed: int) -> IntArray:
    """Return random permutations [row_count, permutation_count] of `labels` [row_count]."""
    return np.random.default_rng(seed).permuted(np.tile(labels, (permutation_count, 1)), axis=1).T


def compute_standardization(activations: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the mean and the inverse standard deviation, each [hidden_size].

    The inverse standard deviation of a constant column is 0.
    """
    mean, std = activations.mean(axis=0, dtype=np.float64), activations.std(axis=0, dtype=np.float64)
    varying_mask = std > 4 * np.finfo(np.float32).eps * np.abs(mean)
    return mean.astype(np.float32), (varying_mask / np.where(varying_mask, std, 1)).astype(np.float32)


def compute_joint_bootstrap_weights(
    rows_by_task: Sequence[LabeledRows], *, draws: int, seed: int, device: str = "cpu"
) -> list[Weights] | None:
    """Return each task's weights from one joint bootstrap, or None if the tasks share no group.

    Tasks that are tested on the same texts have correlated errors, so independent bootstraps would
    underestimate the variance of a mean over tasks.
    """
    if not any((rows.groups < 0).any() for rows in rows_by_task):
        return None
    groups_and_labels = [
        (np.where(rows.groups < 0, rows.groups, rows.groups * len(rows_by_task) + task_index), rows.labels)
        for task_index, rows in enumerate(rows_by_task)
    ]
    return resample_jointly(groups_and_labels, draws=draws, seed=seed, device=device)


def build_interval_columns(**statistics: Estimate | FloatArray) -> dict[str, float]:
    """Return the columns NAME, NAME_low and NAME_high for each keyword NAME.

    Each value is an `Estimate` or an array of replicates [1 + bootstrap_count].
    """
    columns: dict[str, float] = {}
    for name, statistic in statistics.items():
        summary = statistic if isinstance(statistic, Estimate) else estimate(statistic)
        columns |= {name: summary.value, f"{name}_low": summary.low, f"{name}_high": summary.high}
    return columns
