"""Tests of layer tracking: a probe uses the activations of its own layer or raises `InputError`."""

import copy
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.model_selection import train_test_split

from moralprobe.errors import InputError
from moralprobe.layered_array import with_layers
from moralprobe.probes import Probes, fit_probes
from tests.power_law import generate_power_law_activations

FLAT_ACTIVATIONS, LABELS = generate_power_law_activations(60, 36)
RAW_ACTIVATIONS = FLAT_ACTIVATIONS.reshape(60, 6, 6)


def select_layers(*layers):
    layers = list(layers or range(6))
    return with_layers(RAW_ACTIVATIONS[:, layers], layers, 6)


def test_probes_logits_selects_layer_from_layered_array(tmp_path):
    fitted_probes = fit_probes(select_layers(3), LABELS)
    fitted_probes.save(tmp_path / "probes")
    expected = fit_probes(RAW_ACTIVATIONS[:, 3], LABELS).logits(RAW_ACTIVATIONS[:, 3])
    for probes in (
        fitted_probes,
        Probes.load(tmp_path / "probes"),
        fit_probes(select_layers(5, 3), LABELS, layers=[3]),
    ):
        assert probes.layers == (3,)
        for activations in (
            select_layers(),
            select_layers(3),
            select_layers(5, 3),
            select_layers(3, 0, 1, 2),
            select_layers()[:, 2:],
            RAW_ACTIVATIONS,
        ):
            np.testing.assert_allclose(probes.logits(activations)[:, 0], expected, atol=1e-5)
        np.testing.assert_allclose(probes.logits(select_layers()[:, 3]), expected, atol=1e-5)


def test_probes_reject_missing_layer():
    all_layer_probes, two_layer_probes = (
        fit_probes(select_layers(), LABELS),
        fit_probes(select_layers(3, 5), LABELS),
    )
    for call, message in [
        (lambda: two_layer_probes.at(1), r"no probe was fitted at layer 1.*\[3, 5\]"),
        (lambda: all_layer_probes.at(1).logits(select_layers(3, 5)), r"contains layers \[3, 5\], so layer 1"),
        (lambda: all_layer_probes.at(1).logits(select_layers()[:, 2]), r"contains layers \[2\]"),
        (lambda: all_layer_probes.at(1).logits(RAW_ACTIVATIONS[:, [3, 5]]), "layer 1 cannot be found"),
        (lambda: two_layer_probes.logits(select_layers(2, 4)), "layer 3 is missing"),
        (lambda: fit_probes(select_layers(3, 5), LABELS, layers=[0, 1]), "layer 0 is missing"),
        (
            lambda: Probes.stack_layers([two_layer_probes, fit_probes(RAW_ACTIVATIONS[:, 1], LABELS)]),
            "layer numbering .* differs",
        ),
    ]:
        with pytest.raises(InputError, match=message):
            call()
    np.testing.assert_allclose(
        two_layer_probes.logits(select_layers(5, 3)), two_layer_probes.logits(select_layers(3, 5))
    )


def test_probes_fitted_by_position_reject_different_layer_count(tmp_path):
    fitted_probes = fit_probes(RAW_ACTIVATIONS[:, [3, 5]], LABELS)
    fitted_probes.save(tmp_path / "probes")
    expected = fit_probes(select_layers(3, 5), LABELS).logits(select_layers())
    for probes in (fitted_probes, Probes.load(tmp_path / "probes")):
        np.testing.assert_allclose(probes.logits(select_layers(3, 5)), expected, atol=1e-5)
        np.testing.assert_allclose(probes.at(1).logits(select_layers(3, 5)), expected[:, 1:], atol=1e-5)
        for probe_subset in (probes, probes.at(1), Probes.stack_layers([probes.at(1), probes.at(0)])):
            for activations in (RAW_ACTIVATIONS, select_layers()):
                with pytest.raises(InputError, match="6 layers, but the probes were fitted on 2"):
                    probe_subset.logits(activations)


@pytest.mark.parametrize(
    "operation",
    [
        lambda x: x[5:20],
        lambda x: x[LABELS == 1],
        lambda x: x[[4, 2], ...],
        lambda x: x.take([4, 2], axis=0),
        lambda x: x.copy(),
        copy.copy,
        copy.deepcopy,
        lambda x: pickle.loads(pickle.dumps(x, protocol=5)),
        lambda x: x.astype(np.float64),
        lambda x: (x - x.mean(axis=0)) / 2,
        lambda x: x.copy().__imul__(2),
        lambda x: np.concatenate([x, x[:3]]),
        lambda x: np.vstack([x, x[:3]]),
        lambda x: train_test_split(x, LABELS, random_state=0)[1],
    ],
)
def test_layered_array_preserves_layers_in_row_operations(operation):
    result = operation(select_layers(5, 3))
    assert result.layers == (5, 3)
    np.testing.assert_array_equal(result, operation(RAW_ACTIVATIONS[:, [5, 3]]))


@pytest.mark.parametrize(
    "operation",
    [
        lambda x: x.swapaxes(1, 2),
        lambda x: x.reshape(6, 6, -1),
        lambda x: np.roll(x, 1, axis=1),
        lambda x: x.take(range(5, -1, -1), axis=1),
        lambda x: x.cumsum(axis=1),
        lambda x: x.mean(axis=1),
        lambda x: np.ones((6, 6)) @ x,
        lambda x: x - x[:, ::-1],
        lambda x: np.concatenate([x, x[:, ::-1]]),
        np.asarray,
    ],
)
def test_layered_array_drops_layers_in_cross_layer_operations(operation):
    result = operation(select_layers())
    assert getattr(result, "layers", None) is None
    np.testing.assert_allclose(result, operation(RAW_ACTIVATIONS), rtol=1e-5, atol=1e-5)


INDEXERS = st.one_of(
    st.integers(-3, 2),
    st.slices(3),
    st.lists(st.integers(-3, 2), min_size=1, max_size=3),
    st.sampled_from([None, ..., True, np.array([True, False, True]), np.array([[0], [2], [1]])]),
)


@settings(derandomize=True, max_examples=400, deadline=None)
@given(keys=st.lists(st.lists(INDEXERS, max_size=3).map(tuple), min_size=1, max_size=2))
def test_layered_array_indexing_never_reports_incorrect_layers(keys):
    raw_array = np.tile(np.array([7.0, 2.0, 4.0])[:, None], (3, 1, 3))
    layered_array = with_layers(raw_array, [7, 2, 4])
    for key in keys:
        try:
            raw_array = raw_array[key]
        except IndexError:
            return
        layered_array = layered_array[key]
        np.testing.assert_array_equal(layered_array, raw_array, strict=True)
        if layers := getattr(layered_array, "layers", None):
            assert (raw_array == np.array(layers)[:, None]).all()


def test_layered_array_is_compatible_with_ndarray(tmp_path):
    layered_array = select_layers(3, 5)
    assert isinstance(layered_array, np.ndarray)
    assert {type(value) for value in (layered_array.max(), layered_array.mean(), layered_array[0, 0, 0])} == {
        RAW_ACTIVATIONS.dtype.type
    }
    np.save(tmp_path / "states.npy", layered_array)
    np.testing.assert_array_equal(np.load(tmp_path / "states.npy"), torch.from_numpy(layered_array).numpy())
    assert [row.shape for row in layered_array[:2]] == [(2, 6)] * 2
