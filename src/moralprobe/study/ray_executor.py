"""The Ray executor. Its workers run the same jobs as the local executor, and write to a shared cache."""

import logging
import math
import os
import tempfile
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from importlib.util import find_spec
from logging.handlers import QueueHandler
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import torch

from moralprobe.errors import InputError
from moralprobe.model.protocol import ModelSpecProtocol
from moralprobe.study.executors import Job, Worker
from moralprobe.study.patches import disable_cloud_lookup
from moralprobe.study.plan import WORKING_MEMORY_BYTES
from moralprobe.study.progress import ProgressCallback

MAX_RESTARTS = 3
MIN_THREADS_PER_WORKER = 4
GPU_WEIGHT_MEMORY_FRACTION = 0.8
START_TIMEOUT_SECONDS = 600


class _Actor:
    def __init__(self, thread_count: int | None) -> None:
        if thread_count:
            torch.set_num_threads(thread_count)
        self._worker = Worker()

    def run_job[T](self, job: Job[T]) -> tuple[T, int, list[logging.LogRecord]]:
        """Return the result of `job`, its completed work units and its log records."""
        unit_counts: list[int] = []
        with _capture_log_records() as log_records:
            result = job(self._worker, unit_counts.append)
        return result, sum(unit_counts), log_records

    def report_ready(self) -> None:
        """Do nothing. The call completes once Ray has scheduled and started this actor."""

    def has_shared_storage(self, marker_path: Path) -> bool:
        return marker_path.exists() and os.access(marker_path.parent, os.W_OK)


@contextmanager
def _capture_log_records() -> Iterator[list[logging.LogRecord]]:
    """Yield a list that receives the package's records from INFO up, in picklable form, on exit.

    The driver's logging configuration does not apply in a worker process, so the driver replays them.
    """
    queue: SimpleQueue[logging.LogRecord] = SimpleQueue()
    log_records: list[logging.LogRecord] = []
    package_logger, handler = logging.getLogger("moralprobe"), QueueHandler(queue)
    original_level = package_logger.level
    package_logger.setLevel(logging.INFO)
    package_logger.addHandler(handler)
    try:
        yield log_records
    finally:
        package_logger.removeHandler(handler)
        package_logger.setLevel(original_level)
        log_records += [queue.get() for _ in range(queue.qsize())]


def _replay_log_records(log_records: Sequence[logging.LogRecord]) -> None:
    for record in log_records:
        if (record_logger := logging.getLogger(record.name)).isEnabledFor(record.levelno):
            record_logger.handle(record)


def _get_gpu_memory_bytes() -> int:
    return torch.cuda.get_device_properties(0).total_memory


def _summarize_error(error: Exception) -> str:
    return " ".join(str(error).split())[:300].rstrip(".")


def allocate_workers(
    units_per_node: Sequence[int], min_units_per_worker: int, worker_count: int | None
) -> tuple[int, int]:
    """Return (worker count, GPUs or cores per worker) for nodes with `units_per_node` GPUs or cores."""
    worker_count = worker_count or max(
        1, sum(node_units // min_units_per_worker for node_units in units_per_node)
    )
    feasible_sizes = [
        units_per_worker
        for units_per_worker in range(1, max(units_per_node, default=0) + 1)
        if sum(node_units // units_per_worker for node_units in units_per_node) >= worker_count
    ]
    return worker_count, max(feasible_sizes, default=0)


class RayExecutor:
    """Runs jobs on Ray actors that each load the model once. A dead actor is replaced and its job retried."""

    def __init__(
        self, address: str | bool, worker_count: int | None, spec: ModelSpecProtocol, cache_directory: Path
    ) -> None:
        if not find_spec("ray"):
            raise InputError('--ray needs Ray. Install the extra: pip install ".[ray]" in the checkout.')
        self._address = "local" if address is True else str(address)
        self._requested_worker_count, self._spec, self._cache_directory = worker_count, spec, cache_directory
        self._actor_handles: list[Any] = []
        self._owns_connection = False
        self._create_actor: Callable[[], Any]
        self._restart_counts: Counter[int] = Counter()

    @property
    def worker_count(self) -> int:
        """The number of workers."""
        return len(self._get_actors())

    def run_jobs[T](self, jobs: Sequence[Job[T]], on_progress: ProgressCallback) -> list[T]:
        """Return the result of each job, in order.

        A job goes only to an actor that has reported ready. Ray's own task retries would bind it to the
        lost actor, which never restarts if its node is gone and the other nodes have no free resources.
        """
        actors = self._get_actors()
        import ray

        results: dict[int, T] = {}
        queued_jobs, idle_actors = deque(range(len(jobs))), deque[int]()
        # The actor index and job index of each pending call. A readiness call has no job.
        calls: dict[Any, tuple[int, int | None]] = {
            actor.report_ready.remote(): (index, None) for index, actor in enumerate(actors)
        }
        while len(results) < len(jobs):
            while queued_jobs and idle_actors:
                next_actor, next_job = idle_actors.popleft(), queued_jobs.popleft()
                calls[actors[next_actor].run_job.remote(jobs[next_job])] = (next_actor, next_job)
            is_running = any(index is not None for _, index in calls.values())
            ready_calls, _ = ray.wait(list(calls), timeout=None if is_running else START_TIMEOUT_SECONDS)
            if not ready_calls:
                raise InputError(
                    f"All Ray workers were lost, and none restarted in {START_TIMEOUT_SECONDS} s. "
                    "Check `ray status`, then run the same command to resume."
                )
            actor_index, job_index = calls.pop(ready_calls[0])
            try:
                output = ray.get(ready_calls[0])
            except ray.exceptions.RayTaskError as error:
                raise error.cause if isinstance(error.cause, InputError) else error from None
            except ray.exceptions.RayError as error:
                self._replace_actor(actor_index, error)
                calls[actors[actor_index].report_ready.remote()] = (actor_index, None)
                if job_index is not None:
                    queued_jobs.appendleft(job_index)
                continue
            idle_actors.append(actor_index)
            if job_index is not None:
                results[job_index], unit_count, log_records = output
                _replay_log_records(log_records)
                on_progress(unit_count)
        return [results[index] for index in range(len(jobs))]

    def _replace_actor(self, index: int, error: Exception) -> None:
        import ray

        self._restart_counts[index] += 1
        if self._restart_counts[index] > MAX_RESTARTS:
            raise InputError(
                f"Ray worker {index} was lost {MAX_RESTARTS + 1} times ({_summarize_error(error)}). "
                "If its node ran out of memory, lower --workers. Run the same command to resume."
            ) from error
        ray.kill(self._actor_handles[index])
        self._actor_handles[index] = self._create_actor()

    def close(self) -> None:
        """Kill the actors, and shut Ray down unless the caller initialized it."""
        if self._actor_handles or self._owns_connection:
            import ray

            for actor in self._actor_handles:
                ray.kill(actor)
            if self._owns_connection:
                ray.shutdown()
            self._actor_handles, self._owns_connection = [], False

    def _get_actors(self) -> list[Any]:
        """Start the actors lazily, so that a fully cached run does not start Ray."""
        if not self._actor_handles:
            self._connect_to_cluster()
            self._start_actors()
            self._check_shared_storage()
        return self._actor_handles

    def _connect_to_cluster(self) -> None:
        if self._address == "local":
            # Ray reads these on import. The second binds it to the loopback address, because access
            # to a Ray port allows arbitrary code execution.
            os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
            os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        import ray

        if ray.is_initialized():
            return
        try:
            with disable_cloud_lookup() if self._address == "local" else nullcontext():
                ray.init(self._address, logging_level=logging.ERROR, log_to_driver=False)
        except InputError:
            raise
        except ray.exceptions.AuthenticationError as error:
            raise InputError(
                f"Cannot join Ray at {self._address}: the authentication token is missing or is not the "
                "cluster's. Set RAY_AUTH_TOKEN_PATH to a file with the head's token, or set "
                "RAY_AUTH_MODE=disabled if the cluster was started that way."
            ) from error
        except (ConnectionError, ValueError) as error:
            raise InputError(
                f"Cannot join Ray at {self._address}: {_summarize_error(error)}. Check the address."
            ) from error
        self._owns_connection = True

    def _start_actors(self) -> None:
        import ray

        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        uses_gpus = self._spec.device.startswith("cuda")
        resource_name = "GPU" if uses_gpus else "CPU"
        units_per_node = [int(node.get(resource_name, 0)) for node in nodes]
        if uses_gpus and any(units_per_node):
            available_bytes = GPU_WEIGHT_MEMORY_FRACTION * ray.get(
                ray.remote(num_gpus=1)(_get_gpu_memory_bytes).remote()
            )
            min_units_per_worker = math.ceil(self._spec.weight_bytes / available_bytes)
        else:
            max_replica_count = min(node.get("memory", 0) for node in nodes) // (
                self._spec.weight_bytes + WORKING_MEMORY_BYTES
            )
            min_units_per_worker = max(
                MIN_THREADS_PER_WORKER, math.ceil(max(units_per_node) / max(max_replica_count, 1))
            )
        worker_count, units_per_worker = allocate_workers(
            units_per_node, min_units_per_worker, self._requested_worker_count
        )
        if not units_per_worker:
            raise InputError(
                f"Ray has {sum(units_per_node)} {resource_name}s, too few for {worker_count} workers. "
                "Lower --workers or add nodes."
            )
        resources = (
            {"num_gpus": units_per_worker, "num_cpus": 0} if uses_gpus else {"num_cpus": units_per_worker}
        )
        actor_class: Any = ray.remote(_Actor)
        self._create_actor = partial(
            actor_class.options(**resources).remote, None if uses_gpus else units_per_worker
        )
        self._actor_handles = [self._create_actor() for _ in range(worker_count)]

    def _check_shared_storage(self) -> None:
        import ray

        self._cache_directory.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=self._cache_directory, prefix=".shared-") as marker:
            try:
                has_access = ray.get(
                    [actor.has_shared_storage.remote(Path(marker.name)) for actor in self._actor_handles],
                    timeout=START_TIMEOUT_SECONDS,
                )
            except ray.exceptions.GetTimeoutError:
                raise InputError(
                    f"Ray did not start {len(self._actor_handles)} workers in {START_TIMEOUT_SECONDS} s. "
                    "Lower --workers, or wait until the cluster is free."
                ) from None
            except ray.exceptions.RayActorError as error:
                raise InputError(
                    f"A Ray worker died while starting ({_summarize_error(error)}). "
                    "Check that every node is up and has the same version of moralprobe."
                ) from error
        if not all(has_access):
            raise InputError(
                f"{has_access.count(False)} of {len(has_access)} workers cannot write to "
                f"{self._cache_directory}. Put --cache on storage that every node mounts at the same path."
            )
