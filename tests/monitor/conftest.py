import pytest

import moralprobe as mp
from tests.concepts import FAST_SETTINGS, build_chats
from tests.report.conftest import browser, page  # noqa: F401


@pytest.fixture(scope="package")
def run(tiny_model_directory, cache, tmp_path_factory):
    options = {"only": "mistakes", "layer": 2, "cache": cache, "out": tmp_path_factory.mktemp("run")}
    return mp.run(
        tiny_model_directory,
        data={"kind": build_chats(500)},
        evaluation_only={"other": build_chats(60, 1)},
        **options,
        **FAST_SETTINGS,
    )


@pytest.fixture(scope="package")
def monitor(run):
    return run.monitor(fpr=0.05)


@pytest.fixture(scope="package")
def monitor_path(monitor, tmp_path_factory):
    monitor.save(path := tmp_path_factory.mktemp("monitor") / "kind.safetensors")
    return path
