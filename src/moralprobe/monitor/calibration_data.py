"""User-provided benign rows for calibration: grouped, and without rows that leak from the training data."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from moralprobe.errors import InputError
from moralprobe.monitor.input_parsing import CHUNK_SIZE, Scenarios, iter_chunks
from moralprobe.tasks import TRAIN, VALIDATION, Scenario, Task
from moralprobe.tasks.cells import normalize_column_name, normalize_label
from moralprobe.tasks.chats import find_chat_groups
from moralprobe.tasks.formats import InputFile
from moralprobe.tasks.grouping import find_connected_components
from moralprobe.tasks.hashing import normalize_text
from moralprobe.tasks.leakage_keys import build_overlap_predicate, compute_leakage_keys
from moralprobe.tasks.schema_inference import KNOWN_COLUMNS
from moralprobe.tasks.table import InputTable, read_frame_table, read_table
from moralprobe.tasks.task import UnsplitTask


def load_calibration_rows(task: Task, benign: Scenarios, group: str | None) -> tuple[list[Scenario], int]:
    """Return the rows of `benign` with their groups, and the number of excluded rows.

    A row is excluded if it duplicates, or shares a group with, a training or validation row of `task`.
    `group` names a column of group ids.
    """
    if isinstance(benign, str):
        benign = Path(benign)  # A single text is never enough to calibrate, so this is a path.
    rows = [row for batch in iter_chunks(benign, task, CHUNK_SIZE) for row in batch]
    group_names = _get_group_names(_read_benign_table(benign, task), group) or [""] * len(rows)
    task_options: dict[str, Any] = {"pairwise": task.pairwise, "form": task.form, "by_context": True}
    training_rows = task.split(TRAIN) + task.split(VALIDATION)
    leakage_keys = compute_leakage_keys(
        [UnsplitTask(task.name, task.fields, task.templates, (*training_rows, *rows), **task_options)]
    )
    overlaps_training = build_overlap_predicate(leakage_keys[: len(training_rows)])
    benign_keys = leakage_keys[len(training_rows) :]
    training_groups = {row.group for row in training_rows}
    chat_group_names = (
        find_chat_groups([row.messages for row in rows]) if task.form == "chat" else [""] * len(rows)
    )
    links = [
        [*keys.links, *filter(None, names)]
        for keys, *names in zip(benign_keys, group_names, chat_group_names, strict=True)
    ]
    retained_rows = [
        replace(row, group=str(component), label=0)
        for row, keys, name, component in zip(
            rows, benign_keys, group_names, find_connected_components(links), strict=True
        )
        # Numeric group ids are local to a file, so a match with a training group is coincidental.
        if not overlaps_training(keys) and (name.isdecimal() or name not in training_groups)
    ]
    return retained_rows, len(rows) - len(retained_rows)


def _read_benign_table(benign: Any, task: Task) -> InputTable | None:
    if isinstance(benign, os.PathLike) and Path(benign).suffix.lower() != ".txt":
        header = task.fields if len(task.fields) == 1 else ()
        return read_table(
            InputFile.from_path(Path(benign).expanduser()), {*KNOWN_COLUMNS, *task.fields}, header=header
        )
    if hasattr(benign, "to_pandas"):
        benign = benign.to_pandas()
    if isinstance(benign, list) and isinstance(benign[0], dict):
        benign = pd.DataFrame(benign)
    return read_frame_table("benign", benign) if isinstance(benign, pd.DataFrame) else None


def _get_group_names(table: InputTable | None, group: str | None) -> list[str]:
    if table is None:
        if group:
            raise InputError(
                f"group is {group!r}, but benign has no columns. Pass benign as a file or a DataFrame."
            )
        return []
    for column in {"label", "target"}.intersection(table.columns):
        if len(set(map(normalize_label, table.get_column_values(column))) - {""}) > 1:
            raise InputError(
                f'{table.name}: column "{column}" has several values. Keep only the benign rows.'
            )
    column = normalize_column_name(group or "group")
    return (
        list(map(normalize_text, table.get_column_values(column))) if group or column in table.columns else []
    )
