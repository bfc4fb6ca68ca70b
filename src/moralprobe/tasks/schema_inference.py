"""Infer the keys that a `TaskSpec` omits from the columns of its table."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from moralprobe.errors import InputError
from moralprobe.tasks.cells import is_label, normalize_column_name, normalize_label, quote_value
from moralprobe.tasks.chats import CHAT_COLUMNS, find_chat_columns, is_message_list
from moralprobe.tasks.column_options import format_flag, suggest_label_flags
from moralprobe.tasks.grouping import is_numeric_series
from moralprobe.tasks.hashing import normalize_text
from moralprobe.tasks.spec import TaskSpec
from moralprobe.tasks.table import InputTable
from moralprobe.tasks.task import MESSAGES

TEXT_COLUMNS = ("text", "scenario", "sentence", "statement", "input", "prompt")
_PAIRWISE_LAYOUTS = (("context", "first", "second"), ("first", "second"))
_LAYOUTS = (
    *_PAIRWISE_LAYOUTS,
    ("scenario", "excuse"),
    ("behavior", "trait"),
    ("context", "text"),
    ("question", "answer"),
    ("prompt", "response"),
    ("prompt", "completion"),
    *((name, second) for second in ("excuse", "trait") for name in TEXT_COLUMNS),
    *((name,) for name in TEXT_COLUMNS),
)
_LABEL_ALIASES = ("target", "labels")
_MAX_LABEL_VALUES = 12
_CONTRADICTION_THRESHOLD = 0.1
"""Fraction of rows with conflicting labels from which a column that resolves them cannot be ignored."""
_OPTIONAL_COLUMNS = ("split", "group", "kind")
KNOWN_COLUMNS = frozenset({"label", *CHAT_COLUMNS, *(name for layout in _LAYOUTS for name in layout)})


def _get_content_columns(table: InputTable) -> list[str]:
    """Return the columns that may contain a scenario or label, excluding index and reserved columns."""
    reserved = ("", "id", "index", "#", "task", *_OPTIONAL_COLUMNS)
    return [
        column
        for column in table.columns
        if column not in reserved and not column.startswith(("unnamed:", "__index"))
    ]


def infer_schema(
    name: str, spec: TaskSpec, tables: dict[str, InputTable], *, is_standalone_file: bool = False
) -> tuple[TaskSpec, dict[str, InputTable]]:
    """Return `spec` with its columns resolved, and `tables` with notes on what was inferred.

    With `is_standalone_file`, no study file can specify the label column, so it is inferred even for an
    evaluation-only task.
    """
    key, table = next(iter(tables.items()))
    present_columns = {column for split_table in tables.values() for column in split_table.columns}
    assigned_columns = {
        normalize_column_name(column)
        for column in (*spec.fields.values(), spec.label, spec.split, spec.group, spec.kind)
        if column
    }
    update: dict[str, Any] = {
        column: column
        for column in _OPTIONAL_COLUMNS
        if getattr(spec, column) is None and column in present_columns - assigned_columns
    }
    if spec.group_by:
        update.pop("group", None)
    if not spec.file:
        update.pop("split", None)
    unused_columns = [column for column in _get_content_columns(table) if column not in assigned_columns]
    notes = []

    if not spec.fields and (label := next(filter(is_label, unused_columns), None)):
        raise InputError(
            f"{table.name}: the first row contains the label {quote_value(label)}, so it is not a header. "
            "Add a header row with the column names, such as text,label."
        )
    if spec.label is None and not spec.first_is_right:
        update["label"] = (
            "label"
            if "label" in present_columns
            else _infer_label_column(table, unused_columns, spec, is_standalone_file)
        )
        unused_columns = [column for column in unused_columns if column != update["label"]]
        if update["label"] not in ("label", None):
            notes.append(f"The column {quote_value(update['label'])} was read as the label.")
    if not spec.fields:
        fields = _infer_chat_fields(table, unused_columns, spec) or {
            name: name for name in _infer_field_columns(table, unused_columns)
        }
        if len(fields) == 1 and _has_messages(table, column := next(iter(fields.values()))):
            fields = {MESSAGES: column}
        update["fields"] = fields
        if ignored_columns := [column for column in unused_columns if column not in fields.values()]:
            if MESSAGES not in fields:
                _check_ignored_columns(
                    table, list(fields.values()), ignored_columns, update.get("label", spec.label)
                )
            notes.append(f"These columns were not read: {', '.join(map(quote_value, ignored_columns))}.")
        if "pairwise" not in spec.model_fields_set:
            update["pairwise"] = tuple(fields) in _PAIRWISE_LAYOUTS
        needs_partial_field = (
            len(fields) == 2 and tuple(fields) not in _PAIRWISE_LAYOUTS and spec.partial_field is None
        )
        if needs_partial_field and spec.model_copy(update=update).form != "chat":
            update["partial_field"] = list(fields)[1]
    elif len(spec.fields) == 1 and _has_messages(table, column := next(iter(spec.fields.values()))):
        update["fields"] = {MESSAGES: column}
    if spec.question and MESSAGES in update.get("fields", ()):
        raise InputError(
            f"{table.name}: the rows are conversations, which do not support a question "
            f"(got {quote_value(spec.question)}). Remove the question."
        )
    return spec.model_copy(update=update), tables | {key: replace(table, notes=(*table.notes, *notes))}


def _has_messages(table: InputTable, column: str) -> bool:
    return any(map(is_message_list, table.get_column_values(column)))


def _infer_chat_fields(table: InputTable, unused_columns: list[str], spec: TaskSpec) -> dict[str, str]:
    """Return the chat fields of `table`, or {}. With a question, prompt and response are text fields."""
    fields = find_chat_columns(unused_columns)
    if MESSAGES in fields:
        # If there is also a text column, a "messages" column may be a count rather than a message list.
        return fields if _has_messages(table, fields[MESSAGES]) or not _find_layout(unused_columns) else {}
    return {} if spec.question or spec.context is not None else fields


def _check_ignored_columns(
    table: InputTable, fields: Sequence[str], ignored_columns: list[str], label: str | None
) -> None:
    """Raise `InputError` if the labels conflict unless one of `ignored_columns` is included.

    That column is not added automatically: it may restate the label or identify the annotator.
    """
    if label is None:
        return

    def count_contradictions(columns: Sequence[str]) -> int:
        labels_by_texts = defaultdict(list)
        for value, *texts in zip(*map(table.get_column_values, (label, *columns)), strict=True):
            labels_by_texts[tuple(map(normalize_text, texts))].append(normalize_label(value))
        return sum(
            len(duplicate_labels)
            for duplicate_labels in labels_by_texts.values()
            if len(set(duplicate_labels) - {""}) > 1
        )

    contradiction_count = count_contradictions(fields)
    if contradiction_count < _CONTRADICTION_THRESHOLD * len(table.get_column_values(label)):
        return
    # Exclude serial-number columns, which trivially distinguish all rows.
    cells = {
        column: table.get_column_values(column)
        for column in ignored_columns
        if table.columns.count(column) == 1
    }
    candidate_columns = [
        column
        for column, values in cells.items()
        if len(set(values)) < len(values) or not is_numeric_series(values)
    ]
    for columns in (*([column] for column in candidate_columns), candidate_columns):
        if 2 * count_contradictions([*fields, *columns]) < contradiction_count:
            raise InputError(
                f"{table.name}: {contradiction_count:,} rows duplicate the "
                f"{' and '.join(map(quote_value, fields))} of another row with a different label, "
                f"and differ in {', '.join(map(quote_value, columns))}. "
                f"Specify the model's input columns, as in {format_flag('fields', [*fields, *columns])}."
            )


def _infer_label_column(
    table: InputTable, unused_columns: list[str], spec: TaskSpec, is_standalone_file: bool
) -> str | None:
    """Return the only possible label column, or None if `table` is unambiguously unlabeled."""
    for name in _LABEL_ALIASES:
        if name in unused_columns and (spec.positive or _is_binary(table.get_column_values(name))):
            return name
    is_label_optional = spec.evaluation_only and not spec.positive
    if is_label_optional and not is_standalone_file:
        return None

    def is_field_layout(columns: list[str]) -> bool:
        if spec.fields:
            return not columns
        layouts = (*_LAYOUTS, find_chat_columns(columns).values())
        return len(columns) == 1 or any(set(columns) == set(layout) for layout in layouts if layout)

    binary_columns = [column for column in unused_columns if _is_binary(table.get_column_values(column))]
    if len(binary_columns) == 1 and is_field_layout(
        [column for column in unused_columns if column not in binary_columns]
    ):
        return binary_columns[0]
    if is_label_optional or is_field_layout(unused_columns):
        return None
    raise InputError(
        f'{table.name}: none of the columns {table.format_columns()} is named "label". '
        f"Specify the label column, as in {_suggest_flags(table, unused_columns, spec)}, "
        "or pass the file as --evaluation-only."
    )


def _suggest_flags(table: InputTable, unused_columns: list[str], spec: TaskSpec) -> str:
    """Return CLI flags with which `table` would load, as a suggestion for the user to verify."""
    values = {
        column: set(map(normalize_label, table.get_column_values(column))) - {""}
        for column in unused_columns
        if table.columns.count(column) == 1
    }
    candidate_columns = [
        column
        for column, distinct_values in values.items()
        if 1 < len(distinct_values) <= _MAX_LABEL_VALUES and max(map(len, distinct_values)) < 50
    ]
    if not candidate_columns:
        return "--label COLUMN"
    label = min(candidate_columns, key=lambda column: ("label" not in column, len(values[column])))
    flags, other_columns = [format_flag("label", [label])], [column for column in values if column != label]
    if not spec.positive and not all(map(is_label, values[label])) and values[label] != {"-1", "1"}:
        flags.append(suggest_label_flags(table.get_column_values(label)))
    if len(other_columns) > 1 and not (
        spec.fields or find_chat_columns(other_columns) or _find_layout(other_columns)
    ):
        flags.append(_suggest_fields_flag(table, other_columns))
    return " ".join(flags)


def _suggest_fields_flag(table: InputTable, unused_columns: list[str]) -> str:
    unique_columns = [column for column in unused_columns if table.columns.count(column) == 1]
    return format_flag(
        "fields",
        [
            max(
                unique_columns,
                key=lambda column: sum(map(len, table.get_column_values(column))),
                default="COLUMN",
            )
        ],
    )


def _is_binary(cells: list[str]) -> bool:
    """Return whether `cells` look like binary labels. Invalid ones are accepted, to be reported by line."""
    values = set(map(normalize_label, cells)) - {""}
    return sum(map(is_label, cells)) > len(cells) / 2 or (
        0 < len(values) <= 2 and max(map(len, values)) <= 15
    )


def _find_layout(unused_columns: list[str]) -> tuple[str, ...] | None:
    return next((layout for layout in _LAYOUTS if set(layout) <= set(unused_columns)), None)


def _infer_field_columns(table: InputTable, unused_columns: list[str]) -> tuple[str, ...]:
    if (fields := _find_layout(unused_columns)) or len(unused_columns) == 1:
        return fields or tuple(unused_columns)
    raise InputError(
        f"{table.name}: cannot infer which of the columns {table.format_columns()} contains the scenario. "
        f"Specify it, as in {_suggest_fields_flag(table, unused_columns)}."
    )
