"""Load tasks from any supported data source."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from moralprobe.errors import InputError
from moralprobe.tasks.build import SINGLE_FILE, build_task
from moralprobe.tasks.cells import quote_value
from moralprobe.tasks.column_options import ColumnOptions, ColumnOptionTracker
from moralprobe.tasks.dataset_registry import DatasetRegistry
from moralprobe.tasks.file_discovery import (
    LoadContext,
    build_table_tasks,
    load_directory_tasks,
    load_file_tasks,
)
from moralprobe.tasks.formats import InputFile
from moralprobe.tasks.schema_inference import KNOWN_COLUMNS, infer_schema
from moralprobe.tasks.spec import TaskSpec, read_study
from moralprobe.tasks.splits import assign_splits
from moralprobe.tasks.table import InputTable, read_frame_table, read_table
from moralprobe.tasks.task import SPLIT_NAMES, SPLITS, UNSPLIT, Task, UnsplitTask

if TYPE_CHECKING:
    import pandas as pd

type DataSource = str | os.PathLike[str] | pd.DataFrame | Mapping[str, pd.DataFrame]
type Data = DataSource | Sequence[DataSource]


def load_tasks(
    data: Data,
    registry: DatasetRegistry | None = None,
    *,
    seed: int = 0,
    keep_overlap: bool = False,
    flags: ColumnOptions | None = None,
) -> tuple[Task, ...]:
    """Return all tasks in `data`: those in `registry` first, then the others in input order.

    Args:
        data: A dataset name in `registry`, a path, a DataFrame or `Dataset`, a mapping from task name to
            either of the last two, or a list of these.
        registry: The datasets that are recognized by name or file layout.
        seed: Seed for the option order of pairs and for generated train/test splits.
        keep_overlap: Whether rows that leak across predefined splits will be scored. They are marked
            `overlap` in either case.
        flags: Column options for tables that have no study file.
    """
    registry = registry or DatasetRegistry()
    option_tracker = ColumnOptionTracker(flags or ColumnOptions())
    loader = _Loader(registry, seed, option_tracker)
    tasks = loader.load_data(data)
    option_tracker.force_evaluation_only = True
    for source in option_tracker.get_evaluation_sources():
        evaluation_tasks = loader.load_data({"evaluation": source} if _is_frame(source) else source)
        if any(task.trainable or task.split(UNSPLIT) for task in evaluation_tasks):
            raise InputError(f"--evaluation-only: {source} defines its own splits. Pass it as --data.")
        tasks += evaluation_tasks
    option_tracker.check_flags_used()
    if not tasks:
        raise InputError(f"`data` contains no task. {_format_source_hint(registry)}")
    for name, count in Counter(task.name.casefold() for task in tasks).items():
        if count > 1:
            raise InputError(f"Two tasks are named {name!r}. Rename one, or remove one of the sources.")
    for task in tasks:
        if task.clear_cases not in (None, *registry.optional_tasks, *(other.name for other in tasks)):
            raise InputError(
                f"Task {task.name!r}: `clear_cases` is {task.clear_cases!r}, which is not a task of this "
                "study. Correct the name."
            )
    rank = {name: index for index, name in enumerate(registry.specs)}
    tasks.sort(key=lambda task: rank.get(task.name, len(rank)))
    return tuple(assign_splits(tasks, seed=seed, keep_overlap=keep_overlap))


def _format_source_hint(registry: DatasetRegistry) -> str:
    return f"Pass {', '.join([*map(quote_value, registry.names), 'a file or a directory'])}."


def _is_frame(data: Any) -> bool:
    """Return whether `data` is a DataFrame, or a Hugging Face `Dataset` or `DatasetDict`."""
    return hasattr(data, "column_names") or hasattr(data, "itertuples")


def _build_frame_tables(name: str, data: Any) -> dict[str, InputTable]:
    if not isinstance(data, Mapping):
        return {SINGLE_FILE: read_frame_table(name, data.to_pandas() if hasattr(data, "to_pandas") else data)}
    splits = {SPLIT_NAMES.get(str(split).lower()): split for split in data}
    if None in splits or len(splits) < len(data):
        raise InputError(
            f"The DatasetDict has the splits {', '.join(map(str, data))}. Keep one each of "
            f"{', '.join(SPLITS)}."
        )
    return {
        str(key): read_frame_table(f"{name} {split}", data[split].to_pandas())
        for key, split in splits.items()
    }


@dataclass(frozen=True)
class _Loader(LoadContext):
    study_stack: tuple[Path, ...] = ()
    """The study files currently being loaded, outermost first, for include-cycle detection."""

    def load_data(self, data: Data) -> list[UnsplitTask]:
        if isinstance(data, str | os.PathLike):
            return self._load_name_or_path(data)
        if isinstance(data, Sequence) and not isinstance(data, bytes):
            return self._load_sources(data)
        frames = data if isinstance(data, Mapping) and not _is_frame(data) else {"custom": data}
        if not all(map(_is_frame, frames.values())):
            raise InputError(
                f"Cannot read this {type(data).__name__} as data. "
                "Pass a path, a DataFrame, a Dataset, or a dict from task name to DataFrame or Dataset."
            )
        return [
            task
            for name, frame in frames.items()
            for task in build_table_tasks(str(name), _build_frame_tables(str(name), frame), self)
        ]

    def _load_sources(self, sources: Sequence[DataSource]) -> list[UnsplitTask]:
        paths = {
            index: Path(source).expanduser()
            for index, source in enumerate(sources)
            if isinstance(source, str | os.PathLike)
        }
        multi_file_tasks, consumed_paths = self.registry.load_from_files(list(paths.values()), self.seed)
        return [
            task
            for index, source in enumerate(sources)
            if paths.get(index) not in consumed_paths
            for task in self.load_data(source)
        ] + multi_file_tasks

    def _load_name_or_path(self, source: "str | os.PathLike[str]") -> list[UnsplitTask]:
        if source in self.registry.names:
            return self.registry.load_by_name(str(source), self.seed)
        if source == "":
            return []
        path = Path(source).expanduser()
        if not os.path.exists(path):  # noqa: PTH110, as Path.exists raises on a name that is too long
            raise InputError(
                f"{path}: there is no such file or directory. {_format_source_hint(self.registry)}"
            )
        if not os.access(path, os.R_OK):
            raise InputError(f"{path}: read permission denied. Pass a readable copy.")
        if path.suffix.lower() == ".toml":
            return self._load_study_file(path)
        return (load_directory_tasks if path.is_dir() else load_file_tasks)(path, self)

    def _load_study_file(self, path: Path) -> list[UnsplitTask]:
        if path.resolve() in self.study_stack:
            raise InputError(f"{path}: the study includes itself. Remove that entry from `include`.")
        study = read_study(path)
        if not study.include and not study.tasks:
            raise InputError(
                f"{path}: the study file defines no data. Add an `include` list or a [tasks.NAME] table."
            )
        nested_loader = replace(self, study_stack=(*self.study_stack, path.resolve()))
        tasks = nested_loader.load_data(
            [
                source if source in self.registry.names else path.parent / Path(source).expanduser()
                for source in study.include
            ]
        )
        return tasks + [self._load_task_spec(name, spec, path.parent) for name, spec in study.tasks.items()]

    def _load_task_spec(self, name: str, spec: TaskSpec, directory: Path) -> UnsplitTask:
        tables = {
            key: read_table(
                InputFile.from_path(directory / Path(relative_path).expanduser()),
                spec.fields.values() or KNOWN_COLUMNS,
                header=spec.header,
                sheet=spec.sheet,
                encoding=spec.encoding,
                delimiter=spec.delimiter,
            )
            for key in (SINGLE_FILE, *SPLITS)
            if (relative_path := getattr(spec, key))
        }
        return build_task(name, *infer_schema(name, spec, tables), seed=self.seed)
