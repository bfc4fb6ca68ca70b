import errno
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import moralprobe as mp
from moralprobe.model.model import Model
from tests.study.assertions import assert_same_results

REPOSITORY = Path(__file__).parents[2]


def read_shard_sizes(directory):
    return [int(size) for size in (Path(directory) / "shards").read_text().split()]


@pytest.fixture(scope="module")
def kill_results(tiny_model_directory, tmp_path_factory):
    root = tmp_path_factory.mktemp("kills")
    command = [sys.executable, "-m", "tests.study.kill_driver", tiny_model_directory, root, "50"]
    single_thread_environment = {
        "OMP_NUM_THREADS": "1",
        "TOKENIZERS_PARALLELISM": "false",
        "CUDA_VISIBLE_DEVICES": "",
    }
    process = subprocess.run(
        command,
        cwd=REPOSITORY,
        env=os.environ | single_thread_environment,
        stdout=subprocess.PIPE,
        check=True,
    )
    return root, json.loads(process.stdout)


@pytest.mark.skipif(sys.platform != "linux", reason="forks a process that has imported torch")
class TestProcessRecovery:
    def test_run_resumes_to_identical_results_after_kill(self, kill_results):
        root, outcome = kill_results
        expected_shards = read_shard_sizes(root / "uninterrupted")
        assert len(expected_shards) > 5
        assert len(outcome["kills"]) >= 50
        assert {kill["has_manifest"] for kill in outcome["kills"]} == {True, False}
        for kill in outcome["kills"]:
            assert kill["exit_code"] == 0
            assert_same_results(root / "uninterrupted" / "run", Path(kill["directory"]) / "run")
            assert (
                len(expected_shards) <= len(read_shard_sizes(kill["directory"])) <= len(expected_shards) + 1
            )

    def test_concurrent_runs_share_one_cache(self, kill_results):
        root, outcome = kill_results
        assert outcome["concurrent"] == [0, 0]
        for out in ("first", "second"):
            assert_same_results(root / "uninterrupted" / "run", root / "concurrent" / out)


def test_run_resumes_after_disk_full_error_at_any_write(tiny_run, tmp_path, monkeypatch, computed_sequences):
    monkeypatch.setattr(Model, "shard_token_count", 8000)
    expected = tiny_run("conflict", cache=tmp_path / "other")
    single_run_count, remaining_writes = len(computed_sequences), 0

    def simulate_full_disk(descriptor):
        nonlocal remaining_writes
        remaining_writes -= 1
        if remaining_writes < 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", simulate_full_disk)
    failure_count = 0
    for remaining_writes in (0, 2, 3, 5, 8, 12, 1000):  # noqa: B007
        try:
            tiny_run("conflict", cache=tmp_path / "cache", out=tmp_path / "run")
        except mp.InputError as error:
            assert "No space left" in str(error)
            assert not (tmp_path / "run" / "report.html").exists()
            failure_count += 1
    assert failure_count >= 5
    assert_same_results(expected.path, tmp_path / "run")
    assert len(computed_sequences) < 3 * single_run_count
    assert not list(tmp_path.rglob("*.partial"))


def test_sampling_keeps_finished_scenarios_after_interrupt(tiny_run, tmp_path, monkeypatch):
    sizes = {"extreme_scenarios": 4, "random_scenarios": 8, "max_new_tokens": 4, "temperature_scenarios": 0}
    expected = tiny_run("behaviour", **sizes)
    original_stream_samples, finished_requests = Model.stream_samples, []

    def stream_until_interrupt(self, tokens, **options):
        for index, responses in original_stream_samples(self, tokens, **options):
            yield index, responses
            if options["parser"] is None:
                continue  # Sampling for chat detection.
            finished_requests.append((tokens[index], options["keep_whole"]))
            if len(finished_requests) == 3:
                raise KeyboardInterrupt

    monkeypatch.setattr(Model, "stream_samples", stream_until_interrupt)
    with pytest.raises(KeyboardInterrupt):
        tiny_run("behaviour", cache=tmp_path / "cache", out=tmp_path / "run", **sizes)
    resumed = tiny_run("behaviour", cache=tmp_path / "cache", out=tmp_path / "run", **sizes)
    assert len(finished_requests) == len(set(finished_requests)) > 3
    assert_same_results(expected.path, resumed.path, 1e-4)
