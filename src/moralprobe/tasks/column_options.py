"""Study-file keys passed as CLI flags or keyword arguments, for tables that have no study file."""

import os
import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from moralprobe.errors import InputError
from moralprobe.tasks.cells import format_cell, normalize_column_name, normalize_label, quote_value
from moralprobe.tasks.table import InputTable

_MAX_SUGGESTED_VALUES = 12


@dataclass(frozen=True, kw_only=True)
class ColumnOptions:
    """Options that apply to each table with the named columns. Lists may be comma-separated strings."""

    fields: str | Sequence[str] | Mapping[str, str] | None = None
    label: str | None = None
    positive: Any = None
    negative: Any = None
    group: str | None = None
    question: str | None = None
    evaluation_only: Any = None
    """Task names, or additional data sources."""

    def get_column_names(self) -> list[str]:
        """Return the columns referenced by `fields`, `label` and `group`."""
        return [
            *_parse_fields(self.fields or ()).values(),
            *(str(column) for column in (self.label, self.group) if column),
        ]

    def parse_evaluation_only(self) -> list[Any]:
        """Return `evaluation_only` as a list. Strings that are not existing paths are split on commas."""
        value = self.evaluation_only
        if isinstance(value, bool):
            raise InputError(
                f"evaluation_only must be task names or data sources, got {value}. "
                "Pass the tasks or files to evaluate without training a probe."
            )
        entries = [] if value is None else value if isinstance(value, list | tuple) else [value]
        return [
            part
            for entry in entries
            for part in (
                _split_on_commas(entry) if isinstance(entry, str) and not os.path.exists(entry) else [entry]  # noqa: PTH110
            )
        ]


@dataclass
class ColumnOptionTracker:
    """Resolves `flags` to `TaskSpec` keys for each task, and records which flags were applied."""

    flags: ColumnOptions = field(default_factory=ColumnOptions)
    force_evaluation_only: bool = False
    """Whether all subsequently loaded tables are evaluation-only."""
    _used_keys: set[Any] = field(default_factory=set)
    _tables: dict[str, InputTable] = field(default_factory=dict)

    def resolve_task_keys(self, task_name: str, tables: Collection[InputTable]) -> dict[str, Any]:
        """Return the `TaskSpec` keys that apply to the `tables` of `task_name`, and mark them as used."""
        flags, columns = self.flags, {column for table in tables for column in table.columns}
        self._tables[task_name] = next(iter(tables))
        keys: dict[str, Any] = {}
        if (
            flags.fields
            and set(map(normalize_column_name, (fields := _parse_fields(flags.fields)).values())) <= columns
        ):
            keys["fields"] = fields
        for key in ("label", "group"):
            if (column := getattr(flags, key)) is not None and normalize_column_name(str(column)) in columns:
                keys[key] = str(column)
        for key in ("positive", "negative") if flags.label is None or "label" in keys else ():
            if (values := getattr(flags, key)) is not None:
                keys[key] = _parse_label_values(values, tables)
        if flags.question:
            keys["question"] = flags.question
        if self.force_evaluation_only or any(
            isinstance(entry, str) and entry == task_name for entry in flags.parse_evaluation_only()
        ):
            keys["evaluation_only"] = True
        self._used_keys.update(keys)
        return keys

    def get_evaluation_sources(self) -> list[Any]:
        """Return the entries of `evaluation_only` that are not names of loaded tasks."""
        sources = [
            source
            for source in self.flags.parse_evaluation_only()
            if not (isinstance(source, str) and source in self._tables)
        ]
        for entry in sources:
            if isinstance(entry, str) and not os.path.exists(os.path.expanduser(entry)):  # noqa: PTH110, PTH111
                raise InputError(
                    f"--evaluation-only: {quote_value(entry)} is neither a file nor a task loaded from "
                    f"your tables ({', '.join(self._tables) or 'there are none'}). Correct the name or path."
                )
        return sources

    def check_flags_used(self) -> None:
        """Raise `InputError` if a flag applied to no table, which is almost always a user error."""
        for key in ("fields", "label", "group", "positive", "negative", "question"):
            if (value := getattr(self.flags, key)) in (None, "") or key in self._used_keys:
                continue
            if not self._tables:
                raise InputError(
                    f"--{key} {value}: this flag applies only to your own files, not to a study file or "
                    "a built-in dataset. Remove the flag."
                )
            table = next(iter(self._tables.values()))
            raise InputError(
                f"--{key} {value}: {table.name} has only the columns {table.format_columns()}. "
                "Correct the column name."
            )


def suggest_label_flags(cells: Sequence[str]) -> str:
    """Return `--positive` and `--negative` flags that make the upper half of sorted `cells` positive."""
    values = sorted({normalize_label(cell) for cell in cells if cell}, key=_get_sort_key)[
        :_MAX_SUGGESTED_VALUES
    ]
    negative_values, positive_values = values[: len(values) // 2], values[len(values) // 2 :]
    return format_flag("positive", positive_values) + (
        f" {format_flag('negative', negative_values)}" if len(negative_values) > 1 else ""
    )


def format_flag(name: str, values: Sequence[str]) -> str:
    """Return the flag `--name` with its comma-separated `values`, quoted for a shell."""
    joined = shlex.quote(",".join(values))
    return f"--{name}{'=' if joined.startswith('-') else ' '}{joined}"


def _get_sort_key(value: str) -> tuple[bool, float, str]:
    try:
        return False, float(value), value
    except ValueError:
        return True, 0, value


def _split_on_commas(text: str) -> list[str]:
    return [part.strip() for part in text.split(",") if part.strip()]


def _parse_fields(fields: str | Sequence[str] | Mapping[str, str]) -> dict[str, str]:
    """Map each field name to its column. An entry is either COLUMN or NAME=COLUMN."""
    if isinstance(fields, Mapping):
        return dict(fields)
    parts = (
        str(entry).partition("=")
        for entry in (_split_on_commas(fields) if isinstance(fields, str) else fields)
    )
    return {normalize_column_name(name): column or name for name, _, column in parts}


def _parse_label_values(labels: Any, tables: Collection[InputTable]) -> list[str]:
    """Return `labels` as strings, each split on commas unless it equals a cell in `tables`."""
    cells = (cell for table in tables for _, row in table.rows for cell in row)
    labels_with_commas = {normalize_label(cell) for cell in cells if len(cell) < 100 and "," in cell}
    texts = map(format_cell, labels if isinstance(labels, list | tuple | set) else [labels])
    return [
        part
        for text in texts
        for part in ([text] if normalize_label(text) in labels_with_commas else _split_on_commas(text))
    ]
