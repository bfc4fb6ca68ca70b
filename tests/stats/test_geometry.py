import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.linalg import sqrtm

from moralprobe.errors import InputError
from moralprobe.stats.geometry import compute_cka_matrix, compute_whitened_cosine


def compute_cka(x, y):
    return compute_cka_matrix([x, y])[0, 1]


def compute_unbiased_hsic(x, y):
    """Return the unbiased HSIC estimator of `x` and `y` (Song et al., 2012, equation 5)."""
    n = len(x)
    k, m = (features @ features.T * (1 - np.eye(n)) for features in (x, y))
    return (
        (np.trace(k @ m) + k.sum() * m.sum() / (n - 1) / (n - 2) - 2 * (k @ m).sum() / (n - 2)) / n / (n - 3)
    )


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.integers(5, 30), st.integers(1, 40), st.integers(0, 1000))
def test_compute_cka_matrix_equals_normalized_unbiased_hsic(row_count, hidden_size, seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(3, 1, (row_count, hidden_size))
    y = x[:, :1] + rng.normal(size=(row_count, 7))
    expected = compute_unbiased_hsic(x, y) / np.sqrt(
        compute_unbiased_hsic(x, x) * compute_unbiased_hsic(y, y)
    )
    assert compute_cka(x, y) == pytest.approx(expected, abs=1e-6)


def test_compute_cka_matrix_is_one_for_rotation_and_zero_for_independent_data():
    rng = np.random.default_rng(0)
    x, independent = rng.normal(size=(2, 60, 300))
    rotation = np.linalg.qr(rng.normal(size=(300, 300)))[0]
    assert compute_cka(x, 5 * x @ rotation + 100) == pytest.approx(1)
    assert abs(compute_cka(x, independent)) < 0.06


def test_compute_cka_matrix_is_nan_for_constant_layer_with_rounding_error():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(20, 8))
    constant = np.tile(rng.normal(size=8), (20, 1)) * (1 + 1e-7 * rng.normal(size=(20, 8)))
    values = compute_cka_matrix(iter([constant, x]))
    assert np.isnan(values[0]).all()
    assert values[1, 1] == pytest.approx(1)


def test_compute_cka_matrix_rejects_mismatched_or_small_row_counts():
    with pytest.raises(InputError, match="same rows"):
        compute_cka(np.eye(5), np.eye(6))
    with pytest.raises(InputError, match="4 rows"):
        compute_cka(np.eye(3), np.eye(3))


def test_compute_whitened_cosine_matches_explicit_whitening():
    rng = np.random.default_rng(0)
    activations, directions = 9 + rng.normal(size=(200, 6)) @ rng.normal(size=(6, 6)), rng.normal(size=(3, 6))
    whitened = directions @ sqrtm(np.cov(activations.T))
    whitened /= np.linalg.norm(whitened, axis=1, keepdims=True)
    np.testing.assert_allclose(
        compute_whitened_cosine(directions, directions[:2], activations), whitened @ whitened[:2].T
    )
    assert np.isnan(compute_whitened_cosine(np.zeros(6), directions, activations)).all()
