"""Access to the probes, rows and cached activations of a completed run."""

from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from moralprobe.array_types import FloatArray
from moralprobe.errors import InputError
from moralprobe.layered_array import with_layers
from moralprobe.probes import Probes
from moralprobe.store.cache import Cache
from moralprobe.store.run_directory import RunDirectory
from moralprobe.store.run_writer import REPORT_FILE
from moralprobe.study.stage_outputs import find_probe_stage, read_selected_layers
from moralprobe.tasks import Scenario, Task
from moralprobe.tasks.chats import to_message_dict

if TYPE_CHECKING:
    from moralprobe.store.shard_store import ShardStore


class CompletedRun:
    """The tables, probes and report of a completed run."""

    def __init__(self, run_directory: RunDirectory, cache: str | Path | None = None) -> None:
        self.folder = run_directory
        self.path = run_directory.path
        self.report = run_directory.path / REPORT_FILE
        self.tables = run_directory.tables
        self.settings: dict[str, Any] = run_directory.manifest.settings
        self.transfer_layer: int = run_directory.manifest.layers.transfer
        self.conflict_layer: int = run_directory.manifest.layers.conflict
        roots = [cache] if cache else [run_directory.cache_directory, None]
        self.cache_directories = [Cache(root).root for root in roots]
        """The cache directories that `states` searches, in order."""
        self._shard_stores: dict[Path, ShardStore] = {}
        self.scoring_model: Any = None
        self.in_memory_model: Any = None
        """The caller's loaded model, if this process created the run with one."""

    def layer_of(self, task: str) -> int:
        """Return the default layer of `score` for a task.

        Args:
            task: The task name.

        Returns:
            The setting `layer` if it is set, else the selected layer in a concept study, else the conflict
                layer.
        """
        if (requested_layer := self.settings.get("layer")) is not None:
            return requested_layer
        if self.folder.manifest.kind != "concept" or not (
            selected_layers := read_selected_layers(self.folder)
        ):
            return self.conflict_layer
        return selected_layers.get(task, next(iter(selected_layers.values())))

    def validate_layer(self, layer: int) -> int:
        """Return `layer`, or raise `InputError` if the run has no probes at that layer."""
        if layer not in (layers := self.folder.manifest.layers.sweep):
            raise InputError(f"This run has no layer {layer}. Choose from {', '.join(map(str, layers))}.")
        return layer

    def resolve_task(self, name: str | None) -> Task:
        """Return the task called `name`. `name` may be None if only one task has a probe."""
        if name is None and len(self.probes) > 1:
            raise InputError(
                f"This run has several probes. Name a task with --task: {', '.join(self.probes)}."
            )
        return self.folder.task(next(iter(self.probes)) if name is None else name)

    @cached_property
    def probes(self) -> dict[str, Probes]:
        """The probes of all layers, by task name."""
        return {
            task: Probes.from_tensors(tensors) for task, tensors in self.folder.read_probe_tensors().items()
        }

    def scenarios(self, task: str, split: str) -> pd.DataFrame:
        """Return the rows of a split, in the same order as `states`.

        Args:
            task: The task name.
            split: "train", "validation", "test" or "test_hard".

        Returns:
            The task's fields and the columns `id`, `group` and `label`, plus `messages` for a chat task.

        Raises:
            InputError: If the run has no such `task` or `split`.
        """
        rows = self._get_split_rows(task, split)
        return pd.DataFrame(
            [
                {**row.fields, "id": row.id, "group": row.group, "label": row.label}
                | ({"messages": list(map(to_message_dict, row.messages))} if row.messages else {})
                for row in rows
            ]
        )

    def states(self, task: str, split: str, *, layer: int) -> FloatArray:
        """Read the hidden states of a split from the cache, without loading the model.

        Args:
            task: The task name.
            split: As in `scenarios`.
            layer: One of the run's probed layers.

        Returns:
            float32 [row_count, hidden_size].

        Raises:
            InputError: If the run has no such `task`, `split` or `layer`, or the rows are not cached.
        """
        from moralprobe.store.shard_store import (
            STATES,
            CacheMissError,
            ShardStore,
            get_layer_column,
            log_cache_lookup,
            split_keys,
        )

        self._get_split_rows(task, split)
        self.validate_layer(layer)
        keys = split_keys(self._probe_arrays[f"{task}/{split}/keys"].tobytes())
        roots = dict.fromkeys(self.cache_directories)
        for root in roots:
            if root not in self._shard_stores:
                fingerprint = self.folder.manifest.model.fingerprint
                self._shard_stores[root] = ShardStore(Cache(root).get_entry_directory(fingerprint) / STATES)
            shard_store, column = self._shard_stores[root], get_layer_column(layer)
            shard_store.refresh_index()
            with suppress(CacheMissError):
                hidden_states = shard_store.read_column(keys, column)
                log_cache_lookup(shard_store.directory, len(keys), miss_count=0)
                return with_layers(hidden_states, [layer])
            shard_store.refresh_index()  # The read may have deleted corrupt shards.
            miss_count = sum(bool(shard_store.get_missing_columns(key, frozenset([column]))) for key in keys)
            log_cache_lookup(shard_store.directory, len(keys), miss_count)
        raise InputError(
            f"The cache at {' and '.join(map(str, roots))} lacks this run's hidden states. Pass the run's "
            "cache to open_run(cache=...), or repeat the run with a new --out directory to recompute them."
        )

    @cached_property
    def _probe_arrays(self) -> dict[str, Any]:
        return self.folder.read_arrays(str(find_probe_stage(self.folder.stages)))

    def _get_split_rows(self, task: str, split: str) -> tuple[Scenario, ...]:
        rows = self.folder.task(task).split(split)
        if not rows:
            splits = dict.fromkeys(row.split for row in self.folder.task(task).scenarios)
            raise InputError(f'Task "{task}" has no split "{split}". Choose from: {", ".join(splits)}.')
        return rows
