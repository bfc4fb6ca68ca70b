import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import minimize
from scipy.special import expit

from moralprobe.errors import InputError
from moralprobe.probes import ConvergenceError, fit_probe_batch, fit_probes, solver
from tests.power_law import fit_reference_probe, generate_power_law_activations

GPU_MARKS = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]
parametrize_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=GPU_MARKS)])


def assert_matches_reference(logits, activations, labels, test_activations, *, C=0.01):
    expected = fit_reference_probe(activations, labels, C=C).predict_proba(
        test_activations.astype(np.float64)
    )[:, 1]
    np.testing.assert_allclose(expit(logits), expected, atol=2e-3, rtol=0)


@parametrize_device
@pytest.mark.parametrize(
    ("row_count", "hidden_size", "C"),
    [(2, 3, 0.01), (60, 16, 0.01), (50, 400, 0.01), (50, 400, 10), (6000, 64, 0.01), (1200, 1100, 0.01)],
    ids=["two rows", "small", "few rows", "few rows, weak penalty", "sampled rows", "sketched"],
)
def test_fit_probes_matches_scikit_learn(row_count, hidden_size, C, device):
    activations, labels = generate_power_law_activations(row_count + 100, hidden_size)
    labels[:2] = 0, 1
    probes = fit_probes(activations[:row_count], labels[:row_count], C=C, device=device)
    assert_matches_reference(
        probes.logits(activations), activations[:row_count], labels[:row_count], activations, C=C
    )


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.integers(12, 150), st.integers(1, 60), st.floats(-3, 2), st.floats(0, 30), st.integers(0, 99))
def test_fit_probes_matches_scikit_learn_on_random_small_problems(
    row_count, hidden_size, log_c, signal, seed
):
    activations, labels = generate_power_law_activations(row_count, hidden_size, seed=seed, signal=signal)
    assert_matches_reference(
        fit_probes(activations, labels, C=10**log_c).logits(activations),
        activations,
        labels,
        activations,
        C=10**log_c,
    )


@pytest.mark.parametrize("C", [0.01, 100])
@pytest.mark.parametrize("pathology", ["outliers", "duplicate columns", "rare columns", "rare class"])
def test_fit_probes_matches_scikit_learn_on_ill_conditioned_data(pathology, C):
    activations, labels = generate_power_law_activations(
        5000, 24, signal=30, positive_fraction=0.004 if pathology == "rare class" else 0.3
    )
    if pathology == "outliers":
        activations[5] *= 1e3
        activations[7, 9] = 1e6
    elif pathology == "duplicate columns":
        activations = np.repeat(activations[:, 4:6], 50, axis=1)
    elif pathology == "rare columns":
        activations = (activations > np.quantile(activations, 0.999, axis=0)).astype(np.float32)
    assert_matches_reference(
        fit_probes(activations, labels, C=C).logits(activations), activations, labels, activations, C=C
    )


def test_fit_probes_is_independent_of_matmul_backend(monkeypatch):
    activations, labels = generate_power_law_activations(6000, 400)
    default_logits = fit_probes(activations, labels).logits(activations)
    monkeypatch.setattr("moralprobe.onednn.CROSSOVER_ROW_COUNT", 0)
    np.testing.assert_allclose(fit_probes(activations, labels).logits(activations), default_logits, atol=2e-3)


@parametrize_device
def test_fit_probe_batch_fits_each_column_independently(device):
    rng = np.random.default_rng(0)
    activations, labels = generate_power_law_activations(600, 40)
    activations[400:] += 50 * activations.std(axis=0)
    row_indices = np.arange(600)
    counts = [
        row_indices >= 0,
        rng.poisson(1, 600),
        row_indices < 20,
        row_indices < 100,
        row_indices < 400,
        row_indices >= 400,
        row_indices >= 0,
    ]
    weights = np.column_stack(counts)
    label_columns = np.column_stack([labels] * 6 + [rng.permutation(labels)])
    probe_batch = fit_probe_batch(activations, label_columns, weights, device=device)
    for column, logits in enumerate(probe_batch.compute_logits(activations).T):
        column_rows = np.repeat(row_indices, weights[:, column])
        assert_matches_reference(
            logits[column_rows],
            activations[column_rows],
            label_columns[column_rows, column],
            activations[column_rows],
        )
        scaler, model = fit_reference_probe(activations[column_rows], label_columns[column_rows, column])
        np.testing.assert_allclose(probe_batch.directions[column] * scaler.scale_, model.coef_[0], atol=1e-3)
        np.testing.assert_allclose(
            probe_batch.get_probe(column, layer=3).logits(activations), logits, atol=1e-8
        )


def test_fit_probe_batch_broadcasts_one_weight_column():
    activations, labels = generate_power_law_activations(200, 10)
    logits = fit_probe_batch(
        activations, np.column_stack([labels, 1 - labels]), np.arange(200) < 150
    ).compute_logits(activations)
    assert_matches_reference(logits[:, 0], activations[:150], labels[:150], activations)
    np.testing.assert_allclose(logits[:, 1], -logits[:, 0], atol=1e-3)


@parametrize_device
@pytest.mark.parametrize("scale", [1, 10, 1e6])
def test_fit_probe_batch_ignores_zero_weight_rows(scale, device):
    activations, labels = generate_power_law_activations(300, 20)
    activations[:200, 7] = 1.5
    scaled_activations, flipped_labels = activations.copy(), labels.copy()
    scaled_activations[200:], flipped_labels[200:] = scale * activations[200:], 1 - labels[200:]
    weights = np.column_stack([np.ones(300), np.arange(300) < 200])
    probe_batch = fit_probe_batch(scaled_activations, flipped_labels, weights, device=device)
    assert_matches_reference(
        probe_batch.compute_logits(activations)[:, 1], activations[:200], labels[:200], activations
    )
    assert probe_batch.directions[1, 7] == 0


@parametrize_device
@pytest.mark.parametrize("noise", ["none", "last bit", "all features"])
def test_fit_probe_batch_ignores_label_correlated_rounding_error(noise, device):
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=500)
    activations = np.tile(rng.normal(size=64).astype(np.float32), (500, 1))
    activations[:, 0] = 0
    if noise == "last bit":
        activations[labels == 1] = np.nextafter(activations[labels == 1], np.float32(9))
    elif noise == "all features":
        activations += (2e-7 * labels[:, None]).astype(np.float32)
    probe_batch = fit_probe_batch(
        activations, labels, np.column_stack([np.ones(500), np.arange(500) < 400]), device=device
    )
    assert not probe_batch.compute_logits(activations + 1).any()


def test_fit_probes_ignores_constant_features():
    activations, labels = generate_power_law_activations(300, 10)
    rounding_feature = np.where(labels, np.nextafter(np.float32(7), np.float32(9)), np.float32(7))
    padded = np.column_stack([activations, rounding_feature, np.zeros(300, np.float32)])
    probes = fit_probes(padded, labels)
    assert not probes.direction(0)[10:].any()
    assert_matches_reference(probes.logits(padded), activations, labels, activations)


@parametrize_device
@pytest.mark.parametrize(("offset", "dtype"), [(1e5, np.float32), (1e6, np.float64)])
def test_fit_probes_preserves_small_signal_on_large_offset(offset, dtype, device):
    activations = (np.random.default_rng(0).normal(size=(400, 20)) * 2 + offset).astype(dtype)
    labels = activations[:, 0] > offset
    assert_matches_reference(
        fit_probes(activations, labels, device=device).logits(activations), activations, labels, activations
    )


@parametrize_device
def test_fit_probe_batch_fits_unpenalized_task_intercepts(device):
    activations, labels = generate_power_law_activations(300, 6)
    task_ids = np.arange(300) % 3
    activations = (
        activations.astype(np.float64) + 500 * np.random.default_rng(0).normal(size=(3, 6))[task_ids]
    )
    centered = (
        activations - np.stack([activations[task_ids == task].mean(axis=0) for task in range(3)])[task_ids]
    )
    design_matrix = np.column_stack([centered / centered.std(axis=0), np.eye(3)[task_ids]])
    loss_weights = 50 / np.bincount(2 * task_ids + labels)[2 * task_ids + labels]
    optimum = minimize(
        lambda w: loss_weights @ np.logaddexp(0, (1 - 2 * labels) * (design_matrix @ w)) + 50 * w[:6] @ w[:6],
        np.zeros(9),
    )
    probe_batch = fit_probe_batch(
        activations, labels, np.column_stack([task_ids >= 0, task_ids < 2]), task_ids=task_ids, device=device
    )
    np.testing.assert_allclose(
        probe_batch.compute_logits(activations, task_ids)[:, 0], design_matrix @ optimum.x, atol=2e-3
    )
    subset_mask = task_ids < 2
    subset_batch = fit_probe_batch(
        activations[subset_mask], labels[subset_mask], task_ids=task_ids[subset_mask], device=device
    )
    np.testing.assert_allclose(
        probe_batch.compute_logits(activations, task_ids)[:, 1],
        subset_batch.compute_logits(activations, task_ids)[:, 0],
        atol=2e-3,
        rtol=1e-3,
    )


def test_fit_probes_is_deterministic_and_preserves_input_and_rng_state():
    activations, labels = generate_power_law_activations(5000, 8)
    activations.setflags(write=False)
    original, rng_state = activations.copy(), torch.get_rng_state()
    first, second = (fit_probes(activations[::-1], labels[::-1], device="cpu").directions for _ in range(2))
    np.testing.assert_array_equal(first, second)
    np.testing.assert_array_equal(activations, original)
    assert torch.equal(rng_state, torch.get_rng_state())


def test_fit_probes_raises_on_non_convergence(monkeypatch):
    monkeypatch.setattr(solver, "_MAX_ITERATIONS", 1)
    monkeypatch.setattr(solver, "_MAX_RESTARTS", 1)
    with pytest.raises(ConvergenceError, match=r"layer 4.*did not converge"):
        fit_probes(*generate_power_law_activations(200, 20, signal=30), C=100, layers=[4])


@pytest.mark.parametrize("invalid_value", [np.nan, np.inf, -np.inf, 1e30])
def test_fit_probes_reports_layer_and_row_of_non_finite_value(invalid_value):
    activations = np.random.default_rng(0).normal(size=(20, 3, 4)).astype(np.float32)
    activations[13, 2, 1] = invalid_value
    with pytest.raises(InputError, match=r"layer 2.*row 13"):
        fit_probes(activations, np.arange(20) % 2)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"labels": np.zeros(8)}, "both classes"),
        ({"labels": np.arange(8)}, "neither 0 nor 1"),
        ({"labels": ["yes", "no"] * 4}, "neither 0 nor 1"),
        ({"labels": [0, 1]}, "for 8 rows of activations"),
        ({"weights": np.column_stack([np.ones(8), np.arange(8) % 2])}, "in column 1"),
        ({"weights": np.zeros(8)}, "both classes"),
        ({"weights": -np.ones(8)}, "negative"),
        ({"weights": np.full(8, np.nan)}, "NaN"),
        ({"weights": np.ones((8, 2)), "labels": np.eye(8)}, "2 columns for 8"),
        ({"task_ids": np.arange(8) % 2}, "for a task"),
        ({"task_ids": -np.ones(8, int)}, "task_ids: .* non-negative integer"),
        ({"activations": np.zeros((8, 0))}, "row_count, hidden_size"),
        ({"C": 0}, "positive"),
        ({"device": "cuda:99"}, "not available"),
    ],
)
def test_fit_probe_batch_rejects_invalid_input(overrides, message):
    with pytest.raises(InputError, match=message):
        fit_probe_batch(**{"activations": np.eye(8), "labels": np.arange(8) % 2, **overrides})
