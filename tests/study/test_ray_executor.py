import os
import secrets
import signal
from contextlib import contextmanager

import psutil
import pytest

import moralprobe as mp
from moralprobe.model.spec import inspect_model
from moralprobe.study.progress import Progress
from moralprobe.study.ray_executor import RayExecutor, allocate_workers
from tests.study.assertions import assert_same_results

SAMPLE_SIZES = {
    "extreme_scenarios": 6,
    "random_scenarios": 12,
    "max_new_tokens": 6,
    "temperature_scenarios": 0,
}
TOKEN = secrets.token_hex(32)


@pytest.fixture(autouse=True)
def _set_ray_token(monkeypatch):
    # Without a token, a local Ray writes one to the user's home directory.
    monkeypatch.setenv("RAY_AUTH_TOKEN", TOKEN)


class WorkerKiller(Progress):
    """Kills one worker when the first job completes, while other jobs are running or queued."""

    workers = ()

    @contextmanager
    def step(self, title, total=None):
        def kill_worker(count):
            if not self.workers:
                descendants = psutil.Process().children(recursive=True)
                self.workers = [child for child in descendants if child.name().startswith("ray::_Actor")]
                os.kill(self.workers[0].pid, signal.SIGKILL)

        yield kill_worker


@pytest.mark.skipif((os.cpu_count() or 1) < 2, reason="needs two cores")
def test_ray_executor_matches_local_run_after_worker_is_killed(tiny_run, tmp_path, forbid_loading):
    local_run = tiny_run("layers", "behaviour", device="cpu", **SAMPLE_SIZES)
    forbid_loading()
    worker_killer = WorkerKiller()
    distributed_run = tiny_run(
        "layers",
        "behaviour",
        device="cpu",
        cache=tmp_path,
        ray=True,
        workers=2,
        progress=worker_killer,
        **SAMPLE_SIZES,
    )
    assert len(worker_killer.workers) == 2
    assert_same_results(local_run.path, distributed_run.path, 1e-4)
    assert not any(
        child.is_running() and child.status() != psutil.STATUS_ZOMBIE for child in worker_killer.workers
    )


def test_ray_executor_rejects_cache_that_workers_cannot_access(tiny_model_directory, tmp_path):
    # /proc/self differs per process, which simulates a node-local disk.
    if not os.path.isdir("/proc/self/fd"):  # noqa: PTH112
        pytest.skip("needs /proc")
    descriptor = os.open(tmp_path, os.O_RDONLY)
    process_local_path = type(tmp_path)(f"/proc/self/fd/{descriptor}")
    executor = RayExecutor(True, 1, inspect_model(tiny_model_directory, device="cpu"), process_local_path)
    try:
        with pytest.raises(mp.InputError, match="every node mounts"):
            executor.run_jobs([], print)
    finally:
        executor.close()
        os.close(descriptor)


@pytest.mark.parametrize(
    ("gpus_per_node", "min_gpu_count", "worker_count", "expected"),
    [
        ([8, 8], 3, None, (4, 4)),
        ([8, 8], 1, None, (16, 1)),
        ([8, 0, 4], 1, 3, (3, 4)),
        ([2], 4, None, (1, 2)),
        ([2], 1, 3, (3, 0)),
    ],
)
def test_allocate_workers_keeps_each_worker_on_one_node(gpus_per_node, min_gpu_count, worker_count, expected):
    assert allocate_workers(gpus_per_node, min_gpu_count, worker_count) == expected
