import numpy as np
import pytest
from scipy.stats import norm, t

from moralprobe import stats

pytestmark = pytest.mark.filterwarnings("error")


def test_resample_weights_groups_deterministically_by_seed():
    groups = np.array(list("abcdefghij") * 3)
    weights = stats.resample(groups, draws=50, seed=1)
    assert weights.shape == (51, 30)
    assert (weights[0] == 1).all()
    np.testing.assert_array_equal(weights[:, :10], weights[:, 20:])
    np.testing.assert_allclose(weights.mean(axis=1), 1, rtol=1e-6)
    np.testing.assert_array_equal(weights, stats.resample(groups, draws=50, seed=1))
    assert (weights != stats.resample(groups, draws=50, seed=2)).any()


def test_estimate_of_mean_matches_student_t_interval():
    values = norm.ppf((np.arange(30) + 0.5) / 30)
    result = stats.estimate(stats.weighted_mean(values, stats.resample(np.arange(30), draws=20_000, seed=0)))
    half_width = t.ppf(0.975, 29) * values.std(ddof=1) / np.sqrt(30)
    assert (result.high - result.low) / 2 == pytest.approx(half_width, rel=0.02)


@pytest.mark.parametrize(("groups", "bootstrap_count"), [(np.zeros(5), 100), (np.arange(5), 0)])
def test_estimate_has_nan_interval_for_one_group_or_zero_replicates(groups, bootstrap_count):
    result = stats.estimate(
        stats.weighted_mean(np.arange(5), stats.resample(groups, draws=bootstrap_count, seed=0))
    )
    assert result.value == 2
    assert np.isnan([result.low, result.high, result.se]).all()


def generate_grouped_statistics(group_count, seed):
    """Return ids for groups of 4 rows with intraclass correlation 0.5, and (statistic, true value) pairs."""
    rng = np.random.default_rng(seed)
    group_ids = np.repeat(np.arange(group_count), 4)
    a, b, c = (
        rng.normal(size=(3, group_count))[:, group_ids] + rng.normal(size=(3, 4 * group_count))
    ) / np.sqrt(2)
    labels = c > 0
    logits, weaker_logits = a + labels - 0.5, 0.6 * a + 0.8 * b + 0.5 * labels
    return group_ids, {
        "accuracy": (lambda w: stats.accuracy(labels, logits, w), norm.cdf(0.5)),
        "auroc": (lambda w: stats.auroc(labels, logits, w), norm.cdf(1 / np.sqrt(2))),
        "paired difference": (
            lambda w: stats.auroc(labels, logits, w) - stats.auroc(labels, weaker_logits, w),
            norm.cdf(1 / np.sqrt(2)) - norm.cdf(0.5 / np.sqrt(2)),
        ),
        "pearson": (lambda w: stats.compute_pearson_r(a, 0.6 * a + 0.8 * b, w), 0.6),
    }


def compute_coverage(group_count, *, seed_count, by_group=True):
    covered = []
    for seed in range(seed_count):
        group_ids, statistics = generate_grouped_statistics(group_count, seed)
        weights = stats.resample(
            group_ids if by_group else np.arange(4 * group_count), draws=200, seed=seed + 1
        )
        estimates = [(stats.estimate(statistic(weights)), truth) for statistic, truth in statistics.values()]
        covered.append([interval.low <= truth <= interval.high for interval, truth in estimates])
    return np.mean(covered, axis=0)


@pytest.mark.parametrize("group_count", [30, 100])
def test_resample_by_group_has_nominal_coverage(group_count):
    np.testing.assert_allclose(compute_coverage(group_count, seed_count=800), 0.95, atol=0.03)


def test_resample_by_row_undercovers_on_grouped_data():
    assert compute_coverage(30, seed_count=300, by_group=False)[-1] < 0.9
