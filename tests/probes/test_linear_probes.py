import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

from moralprobe.errors import InputError
from moralprobe.probes import Probes, fit_probes
from tests.power_law import generate_power_law_activations


@pytest.fixture(scope="module")
def fitted_dataset():
    flat_activations, labels = generate_power_law_activations(200, 24)
    activations = flat_activations.reshape(200, 4, 6)
    return activations, labels, fit_probes(activations, labels)


def test_fit_probes_fits_each_layer_independently(fitted_dataset):
    activations, labels, probes = fitted_dataset
    assert probes.predict_proba(activations).shape == (200, 4)
    for layer in probes.layers:
        single_layer_logits = fit_probes(activations[:, layer], labels).logits(activations[:, layer])
        np.testing.assert_allclose(probes.logits(activations)[:, layer], single_layer_logits, atol=1e-5)
        np.testing.assert_allclose(
            probes.at(layer).logits(activations[:, layer]), single_layer_logits, atol=1e-5
        )


def test_fit_probes_layers_option_labels_or_selects_layers(fitted_dataset):
    activations, labels, probes = fitted_dataset
    expected = probes.logits(activations)[:, [3, 1]]
    stacked = Probes.stack_layers([probes.at(3), probes.at(1)])
    for probe_subset in (
        stacked,
        *(fit_probes(inputs, labels, layers=[3, 1]) for inputs in (activations, activations[:, [3, 1]])),
    ):
        assert probe_subset.layers == (3, 1)
        np.testing.assert_allclose(probe_subset.logits(activations), expected, atol=1e-5)
        np.testing.assert_allclose(probe_subset.logits(activations[:, [3, 1]]), expected, atol=1e-5)


def test_probes_direction_equals_logit_gradient(fitted_dataset):
    activations, _, probes = fitted_dataset
    activation = activations[0, 2].astype(np.float64)
    finite_differences = probes.at(2).logits(activation + np.eye(6)) - probes.at(2).logits(activation[None])
    np.testing.assert_allclose(finite_differences, probes.direction(2), atol=1e-9)


def test_probes_arrays_are_read_only(fitted_dataset):
    with pytest.raises(ValueError, match="read-only"):
        fitted_dataset[2].directions[0, 0] = 1


def test_probes_load_reproduces_logits_without_importing_torch(fitted_dataset, tmp_path):
    activations, _, probes = fitted_dataset
    probes.save(tmp_path / "probes.safetensors")
    np.save(tmp_path / "states.npy", activations)
    script = (
        "import sys, numpy as np; from moralprobe.probes import Probes;"
        "np.save('logits.npy', Probes.load('probes.safetensors').logits(np.load('states.npy')));"
        "sys.exit('torch' in sys.modules or 'sklearn' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    np.testing.assert_allclose(np.load(tmp_path / "logits.npy"), probes.logits(activations), atol=1e-10)


def test_probes_load_rejects_missing_truncated_and_newer_files(fitted_dataset, tmp_path):
    path = tmp_path / "probes.safetensors"
    with pytest.raises(InputError, match="cannot read"):
        Probes.load(path)
    fitted_dataset[2].save(path)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InputError, match="cannot read"):
        Probes.load(path)
    save_file({**fitted_dataset[2].to_tensors(), "format": np.array([3])}, path)
    with pytest.raises(InputError, match="format 3 is newer"):
        Probes.load(path)


def test_probes_load_detects_bit_flips(fitted_dataset, tmp_path):
    path = tmp_path / "probes.safetensors"
    fitted_dataset[2].at(1).save(path)
    original_bytes = path.read_bytes()
    for bit in range(0, 8 * len(original_bytes), 7):
        corrupt_bytes = bytearray(original_bytes)
        corrupt_bytes[bit // 8] ^= 1 << bit % 8
        path.write_bytes(corrupt_bytes)
        with pytest.raises(InputError, match=r"corrupt|cannot read"):
            Probes.load(path)


def test_probes_load_reads_format_1_without_inferring_layers(fitted_dataset, tmp_path):
    activations, labels, _ = fitted_dataset
    path = tmp_path / "probes.safetensors"

    def round_trip_format_1(probes):
        arrays = {name: probes.to_tensors()[name] for name in ("layers", "means", "directions", "intercepts")}
        save_file(arrays | {"format": np.array([1])}, path)
        return Probes.load(path)

    explicit_layer_probes, positional_probes = (
        fit_probes(activations, labels, layers=[3]),
        fit_probes(activations[:, [3]], labels),
    )
    np.testing.assert_allclose(
        round_trip_format_1(explicit_layer_probes).logits(activations),
        explicit_layer_probes.logits(activations),
    )
    np.testing.assert_allclose(
        round_trip_format_1(positional_probes).logits(activations[:, [3]]),
        explicit_layer_probes.logits(activations),
        atol=1e-5,
    )
    with pytest.raises(InputError, match="fitted on 1"):
        round_trip_format_1(positional_probes).logits(activations)


def test_probes_reject_incompatible_activations_and_layers(fitted_dataset):
    activations, _, probes = fitted_dataset
    nan_activations = activations.copy()
    nan_activations[7, 1, 0] = np.nan
    for invalid_activations, message in [
        (activations[:, 0], "at.layer"),
        (activations[:, :2], "2 layers, but the probes were fitted on 4"),
        (activations[..., :5], "hidden size 6"),
        (nan_activations, "row 7"),
    ]:
        with pytest.raises(InputError, match=message):
            probes.logits(invalid_activations)
    with pytest.raises(InputError, match="layer 9"):
        probes.at(9)
    with pytest.raises(InputError, match="duplicates"):
        Probes.stack_layers([probes, probes.at(0)])
    assert probes.logits(activations[:0]).shape == (0, 4)
