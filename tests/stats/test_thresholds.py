"""Tests of the false-positive rate guarantee."""

import numpy as np
import pytest
from scipy import stats

from moralprobe.stats.thresholds import (
    compute_min_fpr,
    compute_min_group_count,
    compute_threshold,
    estimate_flag_rate,
    sample_one_per_group,
)


def compute_violation_rate(fpr, group_count, *, sample_by_group=True):
    """Return the fraction of 1,000 calibrations on normal scores whose true FPR exceeds `fpr`."""
    rng, violation_count = np.random.default_rng(group_count), 0
    for seed in range(1000):
        group_ids = np.repeat(np.arange(group_count), rng.integers(1, 9, group_count))
        scores = 0.9 * rng.normal(size=group_count)[group_ids] + 0.19**0.5 * rng.normal(size=len(group_ids))
        calibration_scores = scores[sample_one_per_group(group_ids, seed=seed)] if sample_by_group else scores
        violation_count += stats.norm.sf(compute_threshold(calibration_scores, fpr)) > fpr
    return violation_count / 1000


@pytest.mark.parametrize(("fpr", "group_count"), [(0.01, 299), (0.01, 1000), (0.05, 59), (0.05, 400)])
def test_compute_threshold_bounds_fpr_with_95_percent_confidence(fpr, group_count):
    assert 0.01 < compute_violation_rate(fpr, group_count) <= stats.binom.ppf(0.99, 1000, 0.05) / 1000


def test_compute_threshold_exceeds_fpr_on_correlated_rows():
    assert compute_violation_rate(0.05, 59, sample_by_group=False) > 0.1


def test_compute_min_fpr_returns_lowest_achievable_rate():
    assert (compute_min_group_count(0.01), compute_min_group_count(0.05)) == (299, 59)
    for group_count in range(5, 700, 7):
        fpr, scores = compute_min_fpr(group_count), np.arange(group_count)
        assert compute_min_group_count(fpr) <= group_count
        assert compute_threshold(scores, fpr) == group_count - 1
        assert compute_threshold(scores, 0.9 * fpr) == np.inf


@pytest.mark.parametrize("flagged_count", [0, 7, 20])
def test_estimate_flag_rate_matches_clopper_pearson_on_duplicated_rows(flagged_count):
    flagged_mask, expected_interval = (
        np.arange(20) < flagged_count,
        stats.binomtest(flagged_count, 20).proportion_ci(),
    )
    assert estimate_flag_rate(flagged_mask.repeat(3), np.arange(20).repeat(3)) == pytest.approx(
        (flagged_count / 20, *expected_interval)
    )
