"""Tests of the closed-form probes against scikit-learn, and of the `LinearProbe` estimator."""

import numpy as np
import pytest
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.model_selection import cross_val_score
from sklearn.utils.estimator_checks import parametrize_with_checks

import moralprobe as mp
from moralprobe.probes import fit_probe_batch

CLOSED_FORM_FAMILIES = ["mean_difference", "lda"]


def generate_dataset(row_count=120, hidden_size=20, seed=0):
    rng = np.random.default_rng(seed)
    labels = (rng.random(row_count) < 0.3).astype(int)
    noise = rng.normal(size=(row_count, 3)) @ rng.normal(size=(3, hidden_size)) + rng.normal(
        size=(row_count, hidden_size)
    )
    return (noise + labels[:, None] * rng.normal(0, 0.5, hidden_size)) * rng.lognormal(
        size=hidden_size
    ) + 50, labels


@pytest.mark.parametrize("shape", [(120, 20), (40, 90)])
def test_fit_probes_lda_matches_scikit_learn_with_shrinkage_and_equal_priors(shape):
    activations, labels = generate_dataset(*shape)
    oracle = LinearDiscriminantAnalysis("lsqr", shrinkage="auto", priors=[0.5, 0.5]).fit(activations, labels)
    actual = mp.fit_probes(activations, labels, family="lda").logits(activations)
    np.testing.assert_allclose(actual, oracle.decision_function(activations), atol=1e-6)


def test_fit_probes_mean_difference_matches_lda_on_projection():
    activations, labels = generate_dataset()
    difference = activations[labels == 1].mean(0) - activations[labels == 0].mean(0)
    projections = (activations @ difference)[:, None]
    oracle = LinearDiscriminantAnalysis("lsqr", priors=[0.5, 0.5]).fit(projections, labels)
    actual = mp.fit_probes(activations, labels, family="mean_difference").logits(activations)
    np.testing.assert_allclose(actual, oracle.decision_function(projections), atol=1e-6)


@pytest.mark.parametrize("family", CLOSED_FORM_FAMILIES)
def test_fit_probe_batch_treats_weights_as_row_counts_and_ignores_task_shifts(family):
    activations, labels = generate_dataset()
    counts, task_ids = np.arange(120) % 3, np.arange(120) % 2
    weighted_logits = fit_probe_batch(activations, labels, counts, family=family).compute_logits(activations)
    repeated_logits = fit_probe_batch(
        activations.repeat(counts, 0), labels.repeat(counts), family=family
    ).compute_logits(activations)
    np.testing.assert_allclose(weighted_logits, repeated_logits, atol=1e-6)
    shifted = activations + 30 * task_ids[:, None]
    unshifted_logits, shifted_logits = (
        fit_probe_batch(x, labels, family=family, task_ids=task_ids).compute_logits(x, task_ids)
        for x in (activations, shifted)
    )
    np.testing.assert_allclose(unshifted_logits, shifted_logits, atol=1e-6)


@pytest.mark.parametrize("family", CLOSED_FORM_FAMILIES)
def test_fit_probe_batch_returns_finite_logits_for_constant_and_small_samples(family):
    assert not fit_probe_batch(np.full((6, 4), 3.3, np.float32), [0, 1] * 3, family=family).directions.any()
    for row_count in (2, 4):
        activations, labels = generate_dataset()[0][:row_count], np.arange(row_count) % 2
        logits = fit_probe_batch(activations, labels, family=family).compute_logits(activations)[:, 0]
        assert np.isfinite(logits).all()
        assert logits[labels == 1].mean() > 0 > logits[labels == 0].mean()


@parametrize_with_checks([mp.LinearProbe(family) for family in ("logistic", *CLOSED_FORM_FAMILIES)])
def test_linear_probe_passes_scikit_learn_estimator_checks(estimator, check):
    check(estimator)


def test_linear_probe_matches_fit_probes_and_accepts_single_layer_axis():
    activations, labels = generate_dataset(300)
    estimator = mp.LinearProbe().fit(activations[:, None], np.array(["no", "yes"])[labels])
    expected = mp.fit_probes(activations, labels).predict_proba(activations)
    np.testing.assert_allclose(estimator.predict_proba(activations[:, None])[:, 1], expected, atol=1e-6)
    assert cross_val_score(mp.LinearProbe("lda"), activations, labels, scoring="roc_auc").mean() > 0.8
