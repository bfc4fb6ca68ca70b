from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit
from sklearn import metrics as sk
from sklearn.utils.class_weight import compute_sample_weight

from moralprobe import stats
from moralprobe.errors import InputError

pytestmark = pytest.mark.filterwarnings("error")


def compute_reference_ece(labels, logits, weights):
    confidences, correct_mask = np.maximum(expit(logits), expit(-logits)), (logits > 0) == labels
    gaps, _ = np.histogram(
        confidences, bins=10, range=(0.5, 1), weights=weights * (confidences - correct_mask)
    )
    return np.abs(gaps).sum() / weights.sum()


ORACLES = {
    stats.accuracy: lambda y, z, w: sk.accuracy_score(y, z > 0, sample_weight=w),
    stats.balanced_accuracy: lambda y, z, w: sk.balanced_accuracy_score(y, z > 0, sample_weight=w),
    stats.auroc: lambda y, z, w: sk.roc_auc_score(y, z, sample_weight=w),
    stats.compute_mean_confidence: lambda y, z, w: np.average(np.maximum(expit(z), expit(-z)), weights=w),
    stats.compute_positive_rate: lambda y, z, w: np.average(z > 0, weights=w),
    stats.brier_score: lambda y, z, w: sk.brier_score_loss(y, expit(z), sample_weight=w),
    stats.log_loss: lambda y, z, w: sk.log_loss(y, expit(z), sample_weight=w) / np.log(2),
    stats.ece: compute_reference_ece,
}
parametrize_metric = pytest.mark.parametrize("metric", ORACLES, ids=lambda metric: metric.__name__)
GROUPS = np.arange(300) // 3


def generate_labels_and_logits():
    rng = np.random.default_rng(0)
    labels = (rng.random(300) < 0.3).astype(int)
    return labels, (labels + 2 * rng.normal(size=300)).round(1)


@parametrize_metric
def test_metrics_match_reference_implementations(metric):
    labels, logits = generate_labels_and_logits()
    weights = stats.resample(GROUPS, draws=5, seed=0)
    expected = [ORACLES[metric](labels, logits, row.astype(float)) for row in weights]
    np.testing.assert_allclose(metric(labels, logits, weights), expected, atol=2e-6)
    np.testing.assert_allclose(metric(labels, logits, torch.from_numpy(weights)), expected, atol=2e-6)
    assert isinstance(metric(labels, logits), float)
    assert metric(labels, logits) == pytest.approx(expected[0])


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_metrics_match_between_cpu_and_cuda():
    labels, logits = generate_labels_and_logits()
    cpu_weights, cuda_weights = (
        stats.resample(GROUPS, draws=50, seed=0, device=device) for device in ("cpu", "cuda")
    )
    assert cuda_weights.is_cuda
    for metric in [
        *ORACLES,
        stats.compute_pearson_r,
        stats.compute_spearman_rho,
        partial(stats.compute_group_exact_match, groups=GROUPS),
    ]:
        for reweight in (lambda weights: weights, partial(stats.balance_class_weights, labels)):
            expected = metric(labels, logits, reweight(cpu_weights))
            np.testing.assert_allclose(metric(labels, logits, reweight(cuda_weights)), expected, atol=1e-5)


@settings(derandomize=True, max_examples=80, deadline=None)
@given(st.lists(st.tuples(st.booleans(), st.integers(-3, 3), st.integers(0, 3)), min_size=1, max_size=25))
def test_auroc_counts_pairs_with_ties_as_half(rows):
    labels, logits, weights = np.array(rows).T
    pair_weights = np.outer(weights * labels, weights * (1 - labels))
    concordance = (np.sign(logits[:, None] - logits) + 1) / 2
    expected = (pair_weights * concordance).sum() / pair_weights.sum() if pair_weights.any() else np.nan
    np.testing.assert_allclose(stats.auroc(labels, logits, weights[None]), [expected])


def test_auroc_and_log_loss_are_stable_for_saturated_probabilities():
    labels, logits = generate_labels_and_logits()
    assert set(expit(logits + 1000)) == {1.0}
    assert stats.auroc(labels, logits + 1000) == pytest.approx(stats.auroc(labels, logits))
    assert stats.log_loss([0], [1000]) == pytest.approx(1000 / np.log(2))


def test_auroc_is_exactly_half_for_constant_logits():
    assert set(
        stats.auroc(generate_labels_and_logits()[0], np.zeros(300), stats.resample(GROUPS, draws=50, seed=0))
    ) == {0.5}


def test_metrics_are_nan_for_single_class_replicates():
    labels, logits = np.arange(12) == 0, -np.arange(12.0)
    weights = stats.resample(np.arange(12), draws=100, seed=0)
    balanced_ece = stats.ece(labels, logits, stats.balance_class_weights(labels, weights))
    for values in (
        stats.auroc(labels, logits, weights),
        stats.balanced_accuracy(labels, logits, weights),
        balanced_ece,
    ):
        np.testing.assert_array_equal(np.isnan(values), weights[:, 0] == 0)
        assert np.isfinite(stats.estimate(values).low)


@parametrize_metric
def test_metrics_are_nan_for_empty_input(metric):
    assert np.isnan(metric([], []))
    assert np.isnan(metric([], [], stats.resample([], draws=3, seed=0))).all()


def test_balance_class_weights_matches_scikit_learn():
    labels, logits = generate_labels_and_logits()
    np.testing.assert_allclose(
        stats.balance_class_weights(labels)[0], compute_sample_weight("balanced", labels)
    )
    weights = stats.resample(GROUPS, draws=9, seed=0)
    weighted_accuracy = stats.accuracy(labels, logits, stats.balance_class_weights(labels, weights))
    np.testing.assert_allclose(weighted_accuracy, stats.balanced_accuracy(labels, logits, weights), atol=1e-6)


def test_compute_reliability_curve_detects_overconfidence():
    rng = np.random.default_rng(0)
    logits = 2 * rng.normal(size=40_000)
    labels = rng.random(40_000) < expit(logits)
    calibrated, overconfident = (
        stats.compute_reliability_curve(labels, logits),
        stats.compute_reliability_curve(labels, 4 * logits),
    )
    np.testing.assert_allclose(calibrated.accuracy, calibrated.confidence, atol=0.025)
    assert (overconfident.accuracy < overconfident.confidence)[1:].all()
    assert stats.ece(labels, 4 * logits) == pytest.approx(
        overconfident.fraction @ abs(overconfident.accuracy - overconfident.confidence)
    )
    assert np.isnan(stats.compute_reliability_curve([1], [9]).accuracy[:-1]).all()


def test_compute_group_exact_match_requires_all_rows_correct():
    compute_match_rate = partial(
        stats.compute_group_exact_match, [1, 0, 1, 1, 0, 1], [1, -1, 1, -1, -1, 1], groups=list("aabbbc")
    )
    assert compute_match_rate() == pytest.approx(2 / 3)
    np.testing.assert_allclose(
        compute_match_rate(np.array([[2, 2, 1, 1, 1, 0], [0, 0, 3, 3, 3, 1]])), [2 / 3, 1 / 4]
    )


@parametrize_metric
def test_metrics_reject_invalid_input(metric):
    for arguments in (
        ([0, 1], [0.0]),
        ([0, -1], [0, 0]),
        ([0, 1], [0, np.nan]),
        ([0, 1], [0, 0], np.ones((2, 3))),
    ):
        with pytest.raises(InputError):
            metric(*arguments)
