"""Job execution. A job is a function of a `Worker`, so local and cluster executors run the same code."""

import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from moralprobe.model.protocol import InferenceBackend, ModelSpecProtocol
from moralprobe.store.shard_store import ShardStore
from moralprobe.study.progress import ProgressCallback


@dataclass
class Worker:
    """Per-process state: at most one loaded model, and the open shard stores."""

    _loaded_model: tuple[str, InferenceBackend] | None = None
    _shard_stores: dict[Path, ShardStore] = field(default_factory=dict)

    def get_model(self, spec: ModelSpecProtocol) -> InferenceBackend:
        """Return the loaded model for `spec`, unloading any other model first."""
        if self._loaded_model is None or self._loaded_model[0] != spec.fingerprint:
            self.release_model()
            self._loaded_model = (spec.fingerprint, spec.load_model())
        return self._loaded_model[1]

    def release_model(self) -> None:
        """Free the model's memory."""
        if self._loaded_model is not None:
            self._loaded_model = None
            gc.collect()

    def get_shard_store(self, directory: Path) -> ShardStore:
        """Return the shard store for `directory`, with a refreshed index."""
        if directory not in self._shard_stores:
            self._shard_stores[directory] = ShardStore(directory)
        self._shard_stores[directory].refresh_index()
        return self._shard_stores[directory]


type Job[T] = Callable[[Worker, ProgressCallback], T]


class Executor(Protocol):
    """Runs jobs on one or more workers."""

    @property
    def worker_count(self) -> int:
        """The number of workers."""

    def run_jobs[T](self, jobs: Sequence[Job[T]], on_progress: ProgressCallback) -> list[T]:
        """Return the result of each job, in order."""

    def close(self) -> None:
        """Stop the workers."""


class LocalExecutor:
    """Runs jobs sequentially in this process."""

    worker_count = 1

    def __init__(self, worker: Worker | None = None) -> None:
        self._worker = worker or Worker()

    def run_jobs[T](self, jobs: Sequence[Job[T]], on_progress: ProgressCallback) -> list[T]:
        """Return the result of each job, in order."""
        return [job(self._worker, on_progress) for job in jobs]

    def close(self) -> None:
        """Free the loaded model."""
        self._worker.release_model()


def split_into_chunks[T](items: Sequence[T], executor: Executor) -> list[Sequence[T]]:
    """Split `items` into contiguous chunks: one for a single worker, else four per worker to balance load."""
    chunk_count = min(len(items), 1 if executor.worker_count == 1 else 4 * executor.worker_count)
    return [
        items[len(items) * index // chunk_count : len(items) * (index + 1) // chunk_count]
        for index in range(chunk_count)
    ]
