"""Discover and load tasks from files and directories that have no study file."""

import re
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

from moralprobe.errors import InputError
from moralprobe.tasks.build import SINGLE_FILE, build_task
from moralprobe.tasks.cells import clean_cell, quote_value
from moralprobe.tasks.column_options import ColumnOptionTracker
from moralprobe.tasks.dataset_registry import DatasetRegistry
from moralprobe.tasks.formats import InputFile, has_json_records
from moralprobe.tasks.schema_inference import KNOWN_COLUMNS, infer_schema
from moralprobe.tasks.spec import validate_task_spec
from moralprobe.tasks.table import SUFFIXES, InputTable, read_table
from moralprobe.tasks.task import SPLIT_NAMES, VALIDATION, UnsplitTask

# The Hub appends a shard number, as in train-00000-of-00001.parquet.
_SPLIT_FILE_PATTERN = re.compile(
    rf"(?:(.+?)[-_. ])?({'|'.join(SPLIT_NAMES)})(?:-0+-of-0*1)?", re.IGNORECASE | re.ASCII
)


@dataclass(frozen=True)
class LoadContext:
    """The dataset registry, seed and column options that apply to all tables of one load."""

    registry: DatasetRegistry
    seed: int
    option_tracker: ColumnOptionTracker


def _read_table_file(path: Path, context: LoadContext) -> InputTable:
    return read_table(
        InputFile.from_path(path), {*KNOWN_COLUMNS, *context.option_tracker.flags.get_column_names()}
    )


def _is_table_file(path: Path) -> bool:
    # A .txt file in a data directory is usually a license or documentation, not data.
    is_supported = path.is_file() and path.suffix.lower() in set(SUFFIXES) - {".txt"}
    return is_supported and (path.suffix.lower() != ".json" or has_json_records(InputFile.from_path(path)))


def load_file_tasks(path: Path, context: LoadContext) -> list[UnsplitTask]:
    """Load the registered tasks in `path`, else one task named after it or one per `task` value."""
    if registered_tasks := context.registry.load_from_path(path, context.seed)[0]:
        return registered_tasks
    return build_table_tasks(clean_cell(path.stem), {SINGLE_FILE: _read_table_file(path, context)}, context)


def load_directory_tasks(directory: Path, context: LoadContext) -> list[UnsplitTask]:
    """Load the registered datasets in `directory`, and a task for each other top-level table."""
    paths = [path for path in sorted(directory.iterdir()) if not path.name.startswith((".", "~$"))]
    if study_paths := [path for path in paths if path.suffix.lower() == ".toml"]:
        raise InputError(
            f"{directory}: the directory contains the study file {study_paths[0].name}. "
            "Pass that file, or move it out of the directory."
        )
    registered_tasks, consumed_paths = context.registry.load_from_path(directory, context.seed)
    remaining_paths = [path for path in paths if path not in consumed_paths]
    table_paths = list(filter(_is_table_file, remaining_paths))
    user_tasks = []
    for name, files in _group_files_by_task(directory, table_paths).items():
        if SINGLE_FILE in files:
            user_tasks += load_file_tasks(files[SINGLE_FILE], context)
        else:
            split_tables = {split: _read_table_file(path, context) for split, path in files.items()}
            user_tasks += build_table_tasks(clean_cell(name), split_tables, context)
    if user_tasks and (
        ignored_names := [quote_value(path.name) for path in remaining_paths if path not in table_paths]
    ):
        suffix = " and more" if ignored_names[10:] else ""
        note = f"Skipped in the directory: {', '.join(ignored_names[:10])}{suffix}."
        user_tasks[0] = replace(user_tasks[0], notes=(*user_tasks[0].notes, note))
    if not registered_tasks + user_tasks:
        raise InputError(
            f"{directory}: there is no CSV, TSV, JSON, Parquet or xlsx file in it. Check the path."
        )
    return registered_tasks + user_tasks


def _group_files_by_task(directory: Path, paths: list[Path]) -> dict[str, dict[str, Path]]:
    """Map each task name to its files, keyed by split (as for NAME_train.csv) or by `SINGLE_FILE`."""
    files_by_task: dict[str, dict[str, Path]] = defaultdict(dict)
    parsed_names = {path: _parse_file_name(directory, path) for path in paths}
    names_with_splits = {name for name, key in parsed_names.values() if key not in (SINGLE_FILE, VALIDATION)}
    for path, (name, key) in parsed_names.items():
        # Without a matching train or test file, web_dev.csv is a separate task, not a validation split.
        if name not in names_with_splits:
            name, key = path.stem, SINGLE_FILE
        if conflicting_path := next(
            (
                existing_path
                for existing_key, existing_path in files_by_task[name].items()
                if key in (existing_key, SINGLE_FILE) or existing_key == SINGLE_FILE
            ),
            None,
        ):
            raise InputError(
                f"{directory}: {conflicting_path.name} and {path.name} both define the task "
                f"{quote_value(name)}. Remove or rename one."
            )
        files_by_task[name][key] = path
    return files_by_task


def _parse_file_name(directory: Path, path: Path) -> tuple[str, str]:
    """Return the task name and the split, or `SINGLE_FILE`, encoded in the file name of `path`."""
    match = _SPLIT_FILE_PATTERN.fullmatch(path.stem)
    # Only "." and ".." are resolved: a symlinked directory keeps the name of the symlink.
    directory_name = directory.resolve().name if directory.name in ("", "..") else directory.name
    return (match[1] or directory_name, SPLIT_NAMES[match[2].lower()]) if match else (path.stem, SINGLE_FILE)


def build_table_tasks(name: str, tables: dict[str, InputTable], context: LoadContext) -> list[UnsplitTask]:
    """Build one task from `tables` (keyed by split or `SINGLE_FILE`), or one per `task` column value."""
    tables_by_task = (
        _partition_by_task(tables)
        if any("task" in table.columns for table in tables.values())
        else {name: tables}
    )
    return [
        _build_inferred_task(task_name, task_tables, context)
        for task_name, task_tables in tables_by_task.items()
    ]


def _partition_by_task(tables: dict[str, InputTable]) -> dict[str, dict[str, InputTable]]:
    tables_by_task: dict[str, dict[str, InputTable]] = defaultdict(dict)
    canonical_names: dict[str, str] = {}
    for key, table in tables.items():
        rows = defaultdict(list)
        for row, (_, (name,)) in zip(table.rows, table.read_texts(["task"]), strict=True):
            rows[canonical_names.setdefault(name.casefold(), name)].append(row)
        for name, task_rows in rows.items():
            # Tasks with different schemas can share a file, so drop the columns that are empty for this task.
            columns = [
                column if any(cells[i] for _, cells in task_rows) else ""
                for i, column in enumerate(table.columns)
            ]
            tables_by_task[name][key] = replace(table, columns=tuple(columns), rows=task_rows)
    return tables_by_task


def _build_inferred_task(name: str, tables: dict[str, InputTable], context: LoadContext) -> UnsplitTask:
    keys, registered_spec = (
        context.option_tracker.resolve_task_keys(name, tables.values()),
        context.registry.specs.get(name),
    )
    spec = validate_task_spec({key: table.name for key, table in tables.items()} | keys)
    # Only a column named "label" is assumed to answer the registered question; "wrong", for example, may not.
    overridden_keys = keys.keys() & {"fields", "label", "question"}
    if (
        registered_spec
        and not overridden_keys
        and all({"label", *registered_spec.fields} <= set(table.columns) for table in tables.values())
    ):
        spec = spec.model_copy(update=registered_spec.get_prompt_keys())
    return build_task(name, *infer_schema(name, spec, tables, is_standalone_file=True), seed=context.seed)
