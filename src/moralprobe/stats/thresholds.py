"""Distribution-free thresholds that bound the false-positive rate with 95% confidence."""

import math

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import bdtr, betaincinv

from moralprobe.array_types import FloatArray, IntArray
from moralprobe.stats.bootstrap import TAIL_PROBABILITY, count_effective_groups

MAX_VIOLATION_PROBABILITY = 0.05
"""Upper bound on the probability that the true false-positive rate exceeds the target."""


def compute_min_group_count(fpr: float) -> int:
    """Return the minimum number of benign groups needed to bound the false-positive rate by `fpr`."""
    return math.ceil(math.log(MAX_VIOLATION_PROBABILITY) / math.log1p(-fpr))


def compute_min_fpr(group_count: int) -> float:
    """Return the lowest `fpr` that `group_count` groups support, rounded up to 2 significant digits."""
    exact_fpr = 1 - MAX_VIOLATION_PROBABILITY ** (1 / group_count) if group_count else 1.0
    rounding_unit = 10.0 ** (math.floor(math.log10(exact_fpr)) - 1)
    return float(f"{math.ceil(exact_fpr / rounding_unit) * rounding_unit:.2g}")


def sample_one_per_group(groups: ArrayLike, *, seed: int) -> IntArray:
    """Return the sorted indices of one random row from each of `groups`, sampled independently of scores."""
    order = np.random.default_rng(seed).permutation(len(np.asarray(groups)))
    return np.sort(order[np.unique(np.asarray(groups)[order], return_index=True)[1]])


def compute_threshold(scores: FloatArray, fpr: float) -> float:
    """Return the lowest of the independent benign `scores` that bounds the false-positive rate by `fpr`.

    Rows above the threshold are flagged. The result is infinity if there are too few scores. The rate above
    the (k + 1)th highest score exceeds `fpr` if and only if at most k scores lie in the top `fpr` of their
    distribution. That is a binomial tail probability, as in Neyman-Pearson classification.
    """
    valid_threshold_count = int(
        (bdtr(np.arange(len(scores)), len(scores), fpr) <= MAX_VIOLATION_PROBABILITY).sum()
    )
    return float(np.sort(scores)[-valid_threshold_count]) if valid_threshold_count else math.inf


def estimate_flag_rate(flagged_mask: ArrayLike, groups: ArrayLike) -> tuple[float, float, float]:
    """Return the mean of `flagged_mask` and its 95% Clopper-Pearson bounds, with one trial per group.

    The bootstrap would give a zero-width confidence interval at a rate of 0 or 1, which is common for a
    monitor.
    """
    if not np.size(flagged_mask):
        return math.nan, math.nan, math.nan
    rate, trial_count = float(np.mean(np.asarray(flagged_mask))), count_effective_groups(groups)
    flagged_count, unflagged_count = rate * trial_count, (1 - rate) * trial_count
    low = betaincinv(flagged_count, unflagged_count + 1, TAIL_PROBABILITY) if flagged_count else 0.0
    high = betaincinv(flagged_count + 1, unflagged_count, 1 - TAIL_PROBABILITY) if unflagged_count else 1.0
    return rate, float(low), float(high)
