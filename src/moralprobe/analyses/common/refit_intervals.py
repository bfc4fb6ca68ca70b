"""Confidence intervals that include the sampling variance of both the training rows and the test rows.

A statistic is computed as a grid [1 + refit_count, 1 + bootstrap_count]: each refit on reweighted training
groups is evaluated on each bootstrap replicate of the test groups. Entry [0, 0] is the point estimate.
Differences and means of grids that use the same weights are paired.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import stdtrit

from moralprobe.array_types import FloatArray, IntArray
from moralprobe.stats import TAIL_PROBABILITY, Z_CRITICAL, Estimate, Weights, auroc, estimate

Metric = Callable[[IntArray, FloatArray, Weights], Any]
REFIT_BOOTSTRAP_COUNT = 100
_EXCLUDED_GROUP_WEIGHT = 1e-3


def sample_refit_weights(groups: IntArray, *, refit_count: int, seed: int) -> FloatArray:
    """Return training weights [row_count, 1 + refit_count]. Column 0 is the unweighted sample.

    Each refit is a half-sample: a random half of the groups, with weight 2. On synthetic data this matches
    the variance between independent training sets, which the bootstrap underestimates. Excluded groups keep a
    small weight, so that a rare class is never absent.
    """
    group_codes, group_indices = np.unique(groups, return_inverse=True)
    ranks = np.random.default_rng([seed, refit_count]).permuted(
        np.tile(np.arange(len(group_codes)), (1 + refit_count, 1)), axis=1
    )
    # A group that is shared between tasks has a negative code. Seeding by that code includes it in the same
    # refits for every task.
    for group_index in np.flatnonzero(group_codes < 0):
        ranks[:, group_index] = np.random.default_rng([-group_codes[group_index], refit_count]).integers(
            2, size=1 + refit_count
        )
    weights = np.where(ranks % 2, _EXCLUDED_GROUP_WEIGHT, 1.0).T[group_indices]
    weights[:, 0] = 1
    return weights / weights.mean(axis=0)


def compute_metric_grid(
    metric: Metric, labels: IntArray, logits: FloatArray, refit_logits: Iterable[FloatArray], weights: Weights
) -> FloatArray:
    """Return the grid [1 + refit_count, 1 + bootstrap_count] of `metric`.

    `logits` and each item of `refit_logits` are [row_count]. The refits only estimate a variance, so they are
    evaluated on the first `REFIT_BOOTSTRAP_COUNT` replicates and padded with NaN.
    """
    grid_rows = [metric(labels, logits, weights)]
    refit_test_weights = np.asfortranarray(weights[: 1 + REFIT_BOOTSTRAP_COUNT])
    padding = np.full(len(weights) - len(refit_test_weights), np.nan)
    return np.stack(
        grid_rows
        + [
            np.append(metric(labels, logits_of_refit, refit_test_weights), padding)
            for logits_of_refit in refit_logits
        ]
    )


def compute_auroc_grid(labels: IntArray, logits: FloatArray, weights: Weights) -> FloatArray:
    """Return the AUROC grid [1 + refit_count, 1 + bootstrap_count].

    `logits` is [row_count, 1 + refit_count], and the test `weights` are [1 + bootstrap_count, row_count].
    """
    return compute_metric_grid(auroc, labels, logits[:, 0], logits.T[1:], weights)


def estimate_with_refit_variance(grid: FloatArray) -> Estimate:
    """Return the test bootstrap estimate of `grid`, with the between-refit variance added to its interval."""
    test_estimate = estimate(grid[0])
    refit_grid = grid[1:, np.isfinite(grid).all(axis=0)]
    if len(refit_grid) < 2 or not np.isfinite(test_estimate.se):
        return test_estimate
    # Subtract the refit x test-sample interaction variance, which the test bootstrap already includes. Use
    # the median, because the outlying replicates of a ratio would cancel all of the between-refit variance.
    interaction = np.median((refit_grid[:, 1:] - refit_grid[:, :1]).var(axis=0, ddof=1))
    refit_std = np.sqrt(max(0.0, refit_grid[:, 0].var(ddof=1) - interaction))
    return widen_interval(test_estimate, refit_std, len(refit_grid) - 1)


def widen_interval(base_estimate: Estimate, extra_std: float, degrees_of_freedom: int) -> Estimate:
    """Add an independent standard deviation `extra_std`, estimated with `degrees_of_freedom`."""
    if not extra_std:
        return base_estimate
    value, se = base_estimate.value, float(np.hypot(base_estimate.se, extra_std))
    # The Welch-Satterthwaite degrees of freedom.
    t_factor = stdtrit(degrees_of_freedom * (se / extra_std) ** 4, 1 - TAIL_PROBABILITY) / Z_CRITICAL
    lower_margin, upper_margin = t_factor * np.hypot(
        [value - base_estimate.low, base_estimate.high - value], Z_CRITICAL * extra_std
    )
    return Estimate(value, float(value - lower_margin), float(value + upper_margin), se)


def compute_min_estimate(estimates: Sequence[Estimate]) -> Estimate:
    """Return the minimum of `estimates`. Its interval is above zero if and only if all of theirs are.

    Taking the minimum in each bootstrap replicate gives an interval that is too low and too narrow when the
    estimates are equal.
    """
    low, high = np.min([(candidate.low, candidate.high) for candidate in estimates], axis=0)
    return replace(min(estimates, key=lambda candidate: candidate.value), low=float(low), high=float(high))


def estimate_auroc(auroc_grid: FloatArray) -> Estimate:
    """Return `estimate_with_refit_variance` of `auroc_grid`, with the interval clipped to [0, 1]."""
    unclipped = estimate_with_refit_variance(auroc_grid)
    low, high = np.clip([unclipped.low, unclipped.high], 0, 1)
    return Estimate(unclipped.value, float(low), float(high), unclipped.se)
