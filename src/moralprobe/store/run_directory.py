"""Read access to a run directory."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from safetensors.numpy import load

from moralprobe.errors import InputError
from moralprobe.store.hashing import compute_hash
from moralprobe.store.manifest import Manifest, StageRecord, read_manifest
from moralprobe.store.tables import read_csv
from moralprobe.tasks import Task, deserialize_scenario, deserialize_task

READY_DIRECTORY = ".ready"
"""The subdirectory that contains a committed replacement run while its files are being copied."""


class RunTables(Mapping[str, pd.DataFrame]):
    """The tables of a run's completed stages, by name. Each lookup reads the CSV file again."""

    def __init__(self, run: "RunDirectory") -> None:
        self._run = run
        self._text_columns = {
            name: columns for stage in run.stages.values() for name, columns in stage["tables"].items()
        }

    def __getitem__(self, name: str) -> pd.DataFrame:
        return read_csv(self._run.read_file(f"tables/{name}.csv"), [*map(str, self._text_columns[name])])

    def __contains__(self, name: object) -> bool:
        return name in self._text_columns

    def __iter__(self) -> Iterator[str]:
        return iter(self._text_columns)

    def __len__(self) -> int:
        return len(self._text_columns)

    def __repr__(self) -> str:
        return f"Tables({', '.join(self)})"


class RunDirectory:
    """The stored results of a run. Reading them requires neither the model nor the cache."""

    def __init__(self, path: Path, manifest: Manifest) -> None:
        self.path = path
        self.manifest = manifest

    @classmethod
    def from_path(cls, path: Path) -> "RunDirectory":
        """Open the run at `path`, which may be incomplete."""
        return cls(path, read_manifest(path / READY_DIRECTORY if (path / READY_DIRECTORY).exists() else path))

    @classmethod
    def open_completed(cls, path: str | Path) -> "RunDirectory":
        """Open the run at `path`, and raise `InputError` if it is incomplete."""
        run = cls.from_path(Path(path).expanduser())
        if not run.manifest.complete:
            raise InputError(f"The run in {path} has not finished. Run the same command again to resume it.")
        return run

    @property
    def stages(self) -> dict[str, StageRecord]:
        """The record of each completed stage, by name."""
        return self.manifest.stages

    @property
    def cache_directory(self) -> Path | None:
        """The cache that contains the run's activations, or None if it is not on this machine."""
        directory = Path(self.manifest.cache)
        return directory if directory.is_absolute() and os.access(directory, os.R_OK) else None

    @property
    def tables(self) -> RunTables:
        """The tables, by name."""
        return RunTables(self)

    def read_file(self, name: str) -> bytes:
        """Return the content of the file at the relative path `name`, verified against its recorded hash."""
        expected_hashes = [stage["files"].get(name) for stage in self.stages.values()]
        for directory in (self.path, self.path / READY_DIRECTORY):
            with suppress(OSError):
                if compute_hash(content := (directory / name).read_bytes()) in expected_hashes:
                    return content
        raise InputError(
            f"{self.path / name} is missing or was changed. Restore it from a backup, or repeat the command "
            "that created the run to recompute it."
        )

    def is_stage_intact(self, stage: str) -> bool:
        """Return whether every file of `stage` exists and matches its recorded hash."""
        try:
            for name in self.stages[stage]["files"]:
                self.read_file(name)
        except InputError:
            return False
        return True

    def read_arrays(self, stage: str) -> dict[str, np.ndarray]:
        """Return the arrays that `stage` saved, by name."""
        return load(self.read_file(f"arrays/{stage}.safetensors"))

    def read_probe_tensors(self) -> dict[str, dict[str, np.ndarray]]:
        """Return the tensors for `Probes.from_tensors`, by task name."""
        tensors = load(self.read_file("probes.safetensors"))
        tensors_by_task: dict[str, dict[str, np.ndarray]] = {
            task.name: {} for task in self.tasks if task.trainable
        }
        for name, tensor in tensors.items():
            task, _, tensor_name = name.rpartition("/")
            tensors_by_task[task][tensor_name] = tensor
        return tensors_by_task

    def read_records(self, name: str) -> list[dict[str, Any]]:
        """Return the records of `name`.jsonl, such as "scenarios" or "responses"."""
        return [json.loads(line) for line in self.read_file(f"{name}.jsonl").splitlines()]

    @cached_property
    def tasks(self) -> tuple[Task, ...]:
        """The run's tasks with the scenarios that were sampled, in order."""
        scenarios = [deserialize_scenario(record) for record in self.read_records("scenarios")]
        return tuple(
            replace(
                deserialize_task(task_record.definition),
                scenarios=tuple(scenario for scenario in scenarios if scenario.task == name),
            )
            for name, task_record in self.manifest.tasks.items()
        )

    def task(self, name: str) -> Task:
        """Return a task with its sampled scenarios.

        Args:
            name: The task name.

        Returns:
            The task.

        Raises:
            InputError: If the run has no task with this `name`.
        """
        for task in self.tasks:
            if task.name == name:
                return task
        raise InputError(f'This run has no task "{name}". Choose from: {", ".join(self.manifest.tasks)}.')
