"""Test the LEACE theorems: linear guardedness and minimum displacement."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

from moralprobe.analyses.common.labeled_activations import LabeledActivations
from moralprobe.analyses.erasure.method import fit_eraser


def build_sample(*, row_count, hidden_size, positive_rate=0.3, correlated=True):
    rng = np.random.default_rng(0)
    labels = (np.arange(row_count) < positive_rate * row_count).astype(np.int64)
    activations = rng.normal(size=(row_count, hidden_size))
    if correlated:
        activations = activations @ rng.normal(size=(hidden_size, hidden_size))
    activations[:, 0] += 2 * activations[:, 0].std() * labels
    return LabeledActivations(
        (5 + activations / activations.std(axis=0)).astype(np.float32),
        labels=labels,
        groups=np.arange(row_count),
    )


def compute_mean_difference(activations, labels):
    return activations[labels == 1].mean(axis=0) - activations[labels == 0].mean(axis=0)


@pytest.mark.parametrize(
    "options",
    [
        {"row_count": 500, "hidden_size": 12},
        {"row_count": 500, "hidden_size": 12, "positive_rate": 0.02},
        {"row_count": 500, "hidden_size": 1},
        {"row_count": 40, "hidden_size": 600, "correlated": False},
    ],
)
def test_fit_eraser_reduces_linear_probe_to_constant_loss(options):
    sample = build_sample(**options)

    def compute_loss_reduction(activations):
        probe = LogisticRegression(tol=1e-8, max_iter=1000).fit(activations - 5.0, sample.labels)
        constant_loss = log_loss(sample.labels, np.full(len(activations), sample.labels.mean()))
        return 1 - log_loss(sample.labels, probe.predict_proba(activations - 5.0)) / constant_loss

    erased = fit_eraser(sample, seed=0)(sample.activations)
    assert compute_loss_reduction(sample.activations) > 0.2
    assert compute_loss_reduction(erased) < 1e-4
    assert np.abs(compute_mean_difference(erased, sample.labels)).max() < 1e-4


def test_fit_eraser_minimizes_displacement():
    sample = build_sample(row_count=20_000, hidden_size=6)
    centered = sample.activations - sample.activations.mean(axis=0, dtype=np.float64)
    # The optimum subtracts each feature's least-squares regression on the label's linear prediction.
    prediction = centered @ np.linalg.lstsq(centered, sample.labels)[0]
    minimum = np.square(np.outer(prediction, prediction @ centered / (prediction @ prediction))).mean()
    direction = compute_mean_difference(centered, sample.labels)
    orthogonal = np.square(np.outer(centered @ direction, direction / (direction @ direction))).mean()

    displacement = np.square(fit_eraser(sample, seed=0)(sample.activations) - sample.activations).mean()
    assert displacement == pytest.approx(minimum, rel=0.01)
    assert orthogonal > 1.2 * minimum


@pytest.mark.parametrize("scale", [0, 1])
def test_fit_eraser_is_identity_for_equal_class_means(scale):
    activations = np.tile(scale * build_sample(row_count=50, hidden_size=6).activations, (2, 1))
    sample = LabeledActivations(activations, labels=np.repeat([0, 1], 50), groups=np.arange(100))
    np.testing.assert_array_equal(fit_eraser(sample, seed=0)(activations), activations)
