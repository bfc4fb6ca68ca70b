"""Build an `UnsplitTask` from a `TaskSpec` and its input tables."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from moralprobe.errors import InputError
from moralprobe.tasks.cells import normalize_column_name, quote_value
from moralprobe.tasks.chats import Messages, find_chat_groups, get_chat_fields, read_chats
from moralprobe.tasks.grouping import find_groups, is_local_numbering
from moralprobe.tasks.hashing import compute_hash, normalize_text
from moralprobe.tasks.labels import read_labels
from moralprobe.tasks.spec import GroupRule, TaskSpec
from moralprobe.tasks.table import InputTable
from moralprobe.tasks.task import (
    CHAT_FIELDS,
    HARD,
    SPLIT_NAMES,
    SPLITS,
    TEST,
    TRAIN,
    UNSPLIT,
    VALIDATION,
    Scenario,
    UnsplitTask,
)

SINGLE_FILE = "file"
"""The key, used instead of a split name, of a table that contains all rows of a task."""

MAX_KINDS = 50

_SPLIT_COLUMN_VALUES = SPLIT_NAMES | {"hard": HARD}


def build_task(
    name: str, spec: TaskSpec, tables: Mapping[str, InputTable], *, seed: int, fixed_groups: bool = False
) -> UnsplitTask:
    """Build the task `name` from `tables`, which are in memory and keyed by split or `SINGLE_FILE`."""
    templates, is_chat = spec.build_templates(name), spec.form == "chat"
    field_names = CHAT_FIELDS if is_chat else tuple(spec.fields)
    notes = [note for table in tables.values() for note in table.notes]
    is_single_file = SINGLE_FILE in tables
    split_tables = _partition_by_split(tables[SINGLE_FILE], spec.split) if is_single_file else tables
    labels = {split: _read_row_labels(spec, table) for split, table in split_tables.items()}
    evaluation_only = spec.evaluation_only or (spec.split is not None and TRAIN not in split_tables)
    if not evaluation_only and all(label is None for column in labels.values() for label in column):
        evaluation_only = True
        notes.append("No row has a label, so this task is evaluation-only: other tasks' probes score it.")
    elif evaluation_only and not spec.evaluation_only:
        notes.append(
            'No row has split "train", so this task is evaluation-only: other tasks\' probes score it.'
        )

    target_splits = _map_splits(name, list(split_tables), evaluation_only)
    if VALIDATION in split_tables and VALIDATION not in target_splits:
        notes.append(
            f"{name} is evaluation-only and needs no layer selection, so its validation rows are ignored."
        )
    column_groups = (
        {}
        if spec.group is None
        else {split: _read_group_column(spec.group, split_tables[split]) for split in target_splits}
    )
    group_scopes = _get_group_scopes(tables, column_groups)
    if not is_single_file and (locally_numbered_splits := _find_locally_numbered_splits(column_groups)):
        column_groups |= {
            split: [f"{split}-{group}" for group in column_groups[split]] for split in locally_numbered_splits
        }
        notes.append(
            f"{name}: each file numbers its groups from 0 or 1, so equal numbers in different files are "
            "treated as different groups. If they are the same groups, use one file with a `split` column."
        )

    scenarios: list[Scenario] = []
    id_counts: Counter[str] = Counter()
    for split in target_splits:
        table = split_tables[split]
        if not evaluation_only and None in labels[split]:
            line_number, _ = list(table.rows)[labels[split].index(None)]
            raise table.build_error(
                line_number, "the label is empty. Add a label, or move the row to an evaluation-only task."
            )
        source_locations, texts, chats = zip(*_read_row_contents(spec, table), strict=True)
        if column_groups or not is_chat or spec.group_by:
            groups = (
                column_groups[split]
                if column_groups
                else find_groups(texts, _get_group_rule(spec, split), split=split)
            )
        else:
            groups = find_chat_groups(chats)
        for source_location, row, messages, label, group, kind in zip(
            source_locations, texts, chats, labels[split], groups, _read_kinds(spec, table), strict=True
        ):
            if spec.pairwise:
                row, label = _shuffle_pair(row, label, seed)
            fields = dict(zip(field_names, row, strict=True))
            scenario_id = _allocate_scenario_id(
                name, [part for message in messages for part in message] or row, id_counts
            )
            scenarios.append(
                Scenario(
                    scenario_id,
                    name,
                    target_splits[split],
                    group,
                    label,
                    fields,
                    kind,
                    messages=messages,
                    source_location=source_location,
                )
            )
    return UnsplitTask(
        name,
        field_names,
        templates,
        tuple(scenarios),
        pairwise=spec.pairwise,
        partial_field=spec.partial_field,
        credit=spec.credit,
        notes=tuple(dict.fromkeys(notes)),
        clear_cases=spec.clear_cases,
        form=spec.form,
        read="last" if spec.question else "mean",
        group_scopes=group_scopes,
        by_context=not column_groups
        and all(_get_group_rule(spec, split) in ("context", "linked") for split in target_splits),
        fixed_groups=fixed_groups,
    )


def _map_splits(name: str, provided_splits: list[str], evaluation_only: bool) -> dict[str, str]:
    """Map each of `provided_splits` to its target split, in `SPLITS` order. Unused splits are omitted."""
    target_splits = {split: split for split in SPLITS if split in provided_splits}
    if evaluation_only:
        target_splits = {split: TEST for split in target_splits if split != VALIDATION}
    elif (TRAIN in target_splits) != (TEST in target_splits):
        target_splits[TRAIN if TRAIN in target_splits else TEST] = UNSPLIT
    if not {TEST, UNSPLIT} & set(target_splits.values()):
        raise InputError(
            f"Task {name!r} has only {' and '.join(provided_splits)} rows. Add train or test rows."
        )
    return target_splits


def _shuffle_pair(row: list[str], label: int | None, seed: int) -> tuple[list[str], int | None]:
    """Swap the options of a pair with probability 0.5, so that position does not predict the label."""
    if int(compute_hash("order", str(seed), *row)[0], 16) >= 8:
        return row, label
    return [*row[:-2], row[-1], row[-2]], None if label is None else 1 - label


def _allocate_scenario_id(task_name: str, row: list[str], id_counts: Counter[str]) -> str:
    """Return an id hashed from the texts in `row`, and update `id_counts`. Duplicates get a suffix."""
    scenario_id = f"{task_name}:{compute_hash(*row)}"
    id_counts[scenario_id] += 1
    return scenario_id if id_counts[scenario_id] == 1 else f"{scenario_id}-{id_counts[scenario_id]}"


def _partition_by_split(table: InputTable, column: str | None) -> dict[str, InputTable]:
    if column is None:
        return {TEST: table}
    rows: dict[str, list] = {}
    for row, cell in zip(table.rows, table.get_column_values(column), strict=True):
        if (split := _SPLIT_COLUMN_VALUES.get(normalize_column_name(cell))) is None:
            raise table.build_error(
                row[0], f"split {quote_value(cell)} is not one of {', '.join(SPLITS)}. Rename it."
            )
        rows.setdefault(split, []).append(row)
    return {split: replace(table, rows=rows[split]) for split in rows}


def _read_row_contents(spec: TaskSpec, table: InputTable) -> list[tuple[str, list[str], Messages]]:
    """Return the source location, field texts and messages of each row of `table`."""
    if spec.form != "chat":
        return [("", texts, ()) for texts in _read_field_texts(spec, table)]
    return [
        (source_location, [*get_chat_fields(chat).values()], chat)
        for source_location, chat in read_chats(table, spec.fields)
    ]


def _read_field_texts(spec: TaskSpec, table: InputTable) -> list[list[str]]:
    if not spec.separator:
        return [cells for _, cells in table.read_texts(list(spec.fields.values()))]
    field_counts = Counter(spec.fields.values())
    texts = []
    for line_number, cells in table.read_texts(list(field_counts)):
        segments = {}
        for (column, field_count), cell in zip(field_counts.items(), cells, strict=True):
            segments[column] = (
                [segment.strip() for segment in cell.split(spec.separator)] if field_count > 1 else [cell]
            )
            if len(segments[column]) != field_count or not all(segments[column]):
                raise table.build_error(
                    line_number,
                    f"column {quote_value(column)} must contain {field_count} non-empty texts separated by "
                    f"{quote_value(spec.separator)}, got {quote_value(cell)}. Correct the row.",
                )
        texts.append([segments[column].pop(0) for column in spec.fields.values()])
    return texts


def _read_row_labels(spec: TaskSpec, table: InputTable) -> list[int | None]:
    if spec.label is None:
        return [1 if spec.first_is_right else None for _ in table.rows]
    return read_labels(table, spec.label, spec)


def _read_kinds(spec: TaskSpec, table: InputTable) -> list[str]:
    if spec.kind is None:
        return ["" for _ in table.rows]
    kind_names = {normalize_text(value): kind for value, kind in spec.kind_names.items()}
    kinds = [kind_names.get(kind, kind) for kind in map(normalize_text, table.get_column_values(spec.kind))]
    if len(set(kinds)) > MAX_KINDS:
        raise InputError(
            f"{table.name}: column {quote_value(spec.kind)} has {len(set(kinds)):,} distinct values, but the "
            f"limit is {MAX_KINDS} kinds. Merge some values, or rename the column."
        )
    return kinds


def _read_group_column(column: str, table: InputTable) -> list[str]:
    return [normalize_text(cell) for _, (cell,) in table.read_texts([column])]


def _get_group_scopes(
    tables: Mapping[str, InputTable], column_groups: Mapping[str, list[str]]
) -> tuple[str, ...]:
    """Return the scopes in which the group ids are valid. Local numbering applies only to `tables`."""
    if not column_groups:
        return ()
    file_scope = "\n".join(table.name for table in tables.values())
    return (
        (file_scope,)
        if is_local_numbering({group for groups in column_groups.values() for group in groups})
        else (file_scope, "")
    )


def _find_locally_numbered_splits(column_groups: Mapping[str, list[str]]) -> list[str]:
    """Return the splits whose group ids start at 0 or 1, or [] if there are fewer than two."""
    splits = [split for split, groups in column_groups.items() if is_local_numbering(groups)]
    return splits if len(splits) > 1 else []


def _get_group_rule(spec: TaskSpec, split: str) -> GroupRule:
    default_rule: GroupRule = "linked" if spec.pairwise and len(spec.fields) == 2 else "context"
    rules: Mapping = spec.group_by if isinstance(spec.group_by, dict) else {split: spec.group_by}
    return rules.get(split) or default_rule
