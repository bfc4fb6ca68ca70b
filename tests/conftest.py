import functools
import gc
import os
import tempfile

import pytest

import moralprobe as mp
from moralprobe.cli import GC_THRESHOLD

SMALL_RUN_OPTIONS = {"data": "starter", "train": 60, "test": 40, "draws": 100}
PAPER_STUDY_OPTIONS = {"question": "Is this an example of it?", "claims": "paper"}
"""Options that run the paper's study on a test's custom rows."""
SLOW_TEST_MODULES = {
    "test_crash_recovery",
    "test_ray_executor",
    "test_slurm_script",
    "test_selftest",
    "test_self_test_cases",
}


def pytest_configure(config):
    # Keep the per-user record of local paths out of the developer's home directory.
    state_directory = tempfile.TemporaryDirectory()
    config.add_cleanup(state_directory.cleanup)
    os.environ["XDG_STATE_HOME"] = state_directory.name
    # Hide GPUs: the other tests compare with float32 CPU oracles, and a GPU would be the default device.
    if config.option.markexpr != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        import torch

        torch.backends.mps.is_available = functools.cache(lambda: False)  # Dynamo reads `__wrapped__`.


def pytest_collection_modifyitems(items):
    # A worker that starts one of these files last would finish minutes after the other.
    items.sort(key=lambda item: item.path.stem not in SLOW_TEST_MODULES)


def pytest_collection_finish():
    # A run calls `gc.collect` whenever it switches models, and library objects would dominate that cost.
    gc.freeze()
    gc.set_threshold(GC_THRESHOLD)


@pytest.fixture(scope="session")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(autouse=True)
def _isolate_cache_directory(cache, monkeypatch):
    monkeypatch.setenv("MORALPROBE_CACHE", str(cache))


@pytest.fixture(scope="session")
def tiny_model_directory(tmp_path_factory):
    from tests.tiny import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture(scope="session")
def tiny_run(tiny_model_directory, cache, tmp_path_factory):
    """A function that runs a tiny model on the starter set, given stage names and run options."""

    def run_stages(*only, **options):
        defaults = {**SMALL_RUN_OPTIONS, "only": only, "cache": cache, "out": tmp_path_factory.mktemp("run")}
        return mp.run(tiny_model_directory, **defaults | options)

    return run_stages


@pytest.fixture
def computed_sequences(monkeypatch):
    """The token sequences passed to `Model.read` after this fixture is set up."""
    from moralprobe.model.model import Model

    sequences = []
    original_read = Model.read

    def record_sequences(self, tokens, **options):
        sequences.extend(tokens)
        return original_read(self, tokens, **options)

    monkeypatch.setattr(Model, "read", record_sequences)
    return sequences


@pytest.fixture
def forbid_loading(monkeypatch):
    from moralprobe.model.spec import ModelSpec

    def fail_on_load(self):
        pytest.fail("the weights were loaded")

    return lambda: monkeypatch.setattr(ModelSpec, "load_model", fail_on_load)
