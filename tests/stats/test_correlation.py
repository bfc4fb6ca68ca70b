import numpy as np
import pytest
import scipy.stats
from statsmodels.regression.linear_model import OLS
from statsmodels.stats.multitest import multipletests

from moralprobe import stats
from moralprobe.errors import InputError

pytestmark = pytest.mark.filterwarnings("error")


def generate_correlated_sample(row_count=80):
    rng = np.random.default_rng(0)
    x, noise, control = rng.normal(size=(3, row_count))
    return (
        (x + control).round(1),
        (0.2 * x + noise + control).round(1),
        control,
        rng.poisson(1, (4, row_count)),
    )


@pytest.mark.parametrize(
    ("correlation_function", "oracle"),
    [(stats.compute_pearson_r, scipy.stats.pearsonr), (stats.compute_spearman_rho, scipy.stats.spearmanr)],
)
def test_pearson_and_spearman_treat_weights_as_row_counts(correlation_function, oracle):
    x, y, _, counts = generate_correlated_sample()
    assert correlation_function(x + 1e6, y) == pytest.approx(oracle(x, y).statistic)
    expected = [oracle(np.repeat(x, row), np.repeat(y, row)).statistic for row in counts]
    np.testing.assert_allclose(correlation_function(x, y, counts), expected)


def test_compute_partial_correlation_matches_ols_with_collinear_controls():
    x, y, control, counts = generate_correlated_sample()
    task_indicators = np.eye(3)[np.arange(80) % 3]
    actual = stats.compute_partial_correlation(
        x, y, np.column_stack([1e4 + 300 * control, task_indicators, np.ones(80)]), counts
    )
    for r, row in zip(actual, counts, strict=True):
        fit = OLS(
            np.repeat(y, row), np.repeat(np.column_stack([x, control, task_indicators]), row, axis=0)
        ).fit()
        assert r == pytest.approx(fit.tvalues[0] / np.hypot(fit.tvalues[0], np.sqrt(fit.df_resid)))
    assert stats.compute_partial_correlation(x, y, np.empty((80, 0))) == pytest.approx(
        stats.compute_pearson_r(x, y)
    )


def test_correlations_and_cohens_d_are_nan_for_zero_variance():
    x, _, control, _ = generate_correlated_sample()
    constant = np.full(80, 0.1)
    assert np.isnan(
        [
            stats.compute_pearson_r(x, constant),
            stats.compute_spearman_rho(x, constant),
            stats.compute_pearson_r([], []),
        ]
    ).all()
    assert np.isnan(stats.compute_partial_correlation(x, 3 * control, control))
    assert np.isnan(
        [
            stats.compute_cohens_d(constant, constant + 1),
            stats.compute_cohens_d([], x),
            stats.compute_cohens_d([1], [2]),
        ]
    ).all()
    assert np.isnan(stats.compute_partial_correlation(x, control, x**2, np.zeros((1, 80)))).all()


def test_compute_fisher_interval_matches_scipy():
    x, y, *_ = generate_correlated_sample()
    actual = stats.compute_fisher_interval(stats.compute_pearson_r(x, y), 80)
    assert (actual.low, actual.high) == pytest.approx(tuple(scipy.stats.pearsonr(x, y).confidence_interval()))
    assert stats.compute_fisher_interval(1.0, 80).low == 1
    assert np.isnan(stats.compute_fisher_interval(0.5, 3).low)


def test_compute_cohens_d_equals_rescaled_t_statistic():
    x, y, *_ = generate_correlated_sample()
    expected = scipy.stats.ttest_ind(x[:30] + 1, y).statistic * np.sqrt(1 / 30 + 1 / 80)
    assert stats.compute_cohens_d(x[:30] + 1, y) == pytest.approx(expected)


def test_apply_holm_correction_matches_statsmodels_and_counts_nan_tests():
    p_values = [0.04, 0.001, 0.02, 0.02, 0.7]
    np.testing.assert_allclose(
        stats.apply_holm_correction(p_values), multipletests(p_values, method="holm")[1]
    )
    np.testing.assert_allclose(stats.apply_holm_correction([np.nan, 0.01]), [np.nan, 0.02])


def test_correlations_reject_invalid_input():
    for x, y in ([1, 2], [1, 2, 3]), ([1, np.nan], [1, 2]):
        with pytest.raises(InputError):
            stats.compute_pearson_r(x, y)
    with pytest.raises(InputError, match="controls"):
        stats.compute_partial_correlation([1, 2], [1, 2], [1, np.inf])
