"""Parses user-provided scoring input into rows of a task, and scores it in chunks."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

import pandas as pd

from moralprobe.array_types import FloatArray
from moralprobe.errors import InputError
from moralprobe.tasks import Scenario, Task, stream_rows
from moralprobe.tasks.cells import (
    clean_cell,
    describe_invalid_text,
    format_cell,
    normalize_column_name,
    quote_value,
)
from moralprobe.tasks.chats import (
    Messages,
    find_chat_columns,
    get_chat_fields,
    normalize_messages,
    parse_chat_row,
    parse_messages,
)
from moralprobe.tasks.schema_inference import TEXT_COLUMNS
from moralprobe.tasks.table import SUFFIXES
from moralprobe.tasks.unlabeled_inputs import stream_chats

if TYPE_CHECKING:
    from moralprobe.monitor.model_resolver import ActivationExtractor

type Scenarios = Iterable[str | Sequence[Any] | Mapping[str, Any]] | pd.DataFrame | str | os.PathLike[str]
Fields = dict[str, str]

CHUNK_SIZE = 2048


def iter_chunks(scenarios: Scenarios, task: Task, chunk_size: int) -> Iterator[list[Scenario]]:
    """Yield lists of up to `chunk_size` rows. Texts are normalized in the same way as those of a data file.

    Raises:
        InputError: If `scenarios` is empty, or a row is invalid.
    """
    rows = _parse_scenarios(scenarios, task)
    if not (batch := list(islice(rows, chunk_size))):
        raise InputError("There are no scenarios to score: the input is empty. Pass at least one.")
    while batch:
        yield batch
        batch = list(islice(rows, chunk_size))


def stream_score_tables(
    scenarios: Scenarios,
    task: Task,
    load_model: Callable[[], "ActivationExtractor"],
    score_chunk: Callable[["ActivationExtractor", list[Scenario]], tuple[FloatArray, Mapping[str, Any]]],
    *,
    chunk_size: int,
    on_chunk: Callable[[list[Scenario], FloatArray], None] | None,
) -> Iterator[pd.DataFrame]:
    """Yield a table of fields and score columns for each `chunk_size` rows of `scenarios`.

    `score_chunk` returns the logits [row_count] that `on_chunk` receives, and the score columns.
    """
    row_chunks = iter_chunks(scenarios, task, chunk_size)
    first_chunk = next(row_chunks)  # Invalid input is rejected before torch is imported and the model loads.
    extractor = load_model()
    for rows in chain([first_chunk], row_chunks):
        logits, columns = score_chunk(extractor, rows)
        if on_chunk:
            on_chunk(rows, logits)
        yield _build_score_table(task, rows, columns)


def _build_score_table(task: Task, rows: Sequence[Scenario], scores: Mapping[str, Any]) -> pd.DataFrame:
    """Return a table of the fields of `rows`, then `scores`. A colliding field gets a `_text` suffix."""
    texts = {
        f"{name}_text" if name in scores else name: [row.fields[name] for row in rows] for name in task.fields
    }
    return pd.DataFrame({**texts, **scores})


def concat_score_tables(tables: Iterable[pd.DataFrame], scenarios: Scenarios) -> pd.DataFrame:
    """Concatenate the chunks' `tables`, with the index of `scenarios` if it is a DataFrame."""
    table = pd.concat(tables, ignore_index=True)
    return table.set_axis(scenarios.index) if isinstance(scenarios, pd.DataFrame) else table


def group_texts_by_row(texts: Sequence[str], task: Task) -> list[Sequence[str]]:
    """Split the flat list `texts` into rows, each with one text for each field of `task`."""
    field_count = len(task.fields)
    if len(texts) % field_count:
        raise InputError(
            f"Got {len(texts)} --text values, but {_describe_required_fields(task)}. "
            "Pass one for each field, in that order."
        )
    return [texts[start : start + field_count] for start in range(0, len(texts), field_count)]


def _parse_scenarios(scenarios: Scenarios, task: Task) -> Iterator[Scenario]:
    empty_scenario = Scenario("", task.name, "", "", None, {})
    if task.form == "chat":
        for source_location, chat in (
            stream_chats(scenarios) if isinstance(scenarios, os.PathLike) else _parse_chats(scenarios, task)
        ):
            yield replace(
                empty_scenario, fields=get_chat_fields(chat), messages=chat, source_location=source_location
            )
    elif isinstance(scenarios, os.PathLike):
        yield from (
            replace(empty_scenario, fields=row)
            for rows in stream_rows(scenarios, task.fields)
            for row in rows
        )
    else:
        for row_number, row in enumerate(_get_input_rows(scenarios, task), start=1):
            yield replace(empty_scenario, fields=_parse_fields(row, task, row_number))


def _parse_chats(scenarios: Any, task: Task) -> Iterator[tuple[str, Messages]]:
    """Yield (source_location, messages) for each message list, (prompt, response) pair or dict of columns."""
    if isinstance(scenarios, pd.DataFrame):
        scenarios = scenarios.to_dict("records")
    for row_number, row in enumerate(_get_input_rows(scenarios, task), start=1):
        source_location = f"Scenario {row_number}"
        if isinstance(row, Mapping):
            cells = {normalize_column_name(str(name)): value for name, value in row.items()}
            row = {field: cells[column] for field, column in find_chat_columns(list(cells)).items()}
        elif isinstance(row, Iterable) and not isinstance(row, str):
            if not (items := list(row)) or not isinstance(items[0], str):
                yield source_location, normalize_messages(parse_messages(items, source_location))
                continue
            row = dict(zip(task.fields, items, strict=True)) if len(items) == 2 else None
        if not isinstance(row, dict) or not row:
            raise InputError(
                f"{source_location} is not a valid conversation. Pass a list of chats, each a list of "
                "messages or a (prompt, response) pair."
            )
        yield (
            source_location,
            parse_chat_row(
                {name: clean_cell(format_cell(value)) for name, value in row.items()}, source_location
            ),
        )


def _get_input_rows(scenarios: Any, task: Task) -> Iterable[Any]:
    if isinstance(scenarios, str):
        # Scoring a file name as a scenario would silently return a plausible but wrong result.
        if os.path.isfile(scenarios) or scenarios.lower().endswith(tuple(SUFFIXES)):  # noqa: PTH113
            raise InputError(
                f"{quote_value(scenarios)} may be a file or a text. "
                "Pass Path(...) for a file, or [...] for a text."
            )
        return [scenarios]
    if isinstance(scenarios, Mapping):
        return [scenarios]
    if isinstance(scenarios, pd.DataFrame):
        column_indices = _find_field_indices(list(scenarios.columns), task, "The DataFrame")
        return scenarios.iloc[:, column_indices].itertuples(index=False, name=None)
    if not isinstance(scenarios, Iterable):
        raise InputError(f"scenarios: got {type(scenarios).__name__}. Pass a list, a DataFrame or a Path.")
    return scenarios


def _find_field_indices(names: list[Any], task: Task, subject: str) -> list[int]:
    """Return the index in `names` of each field of `task`. A task's only field may have another name."""
    keys = [normalize_column_name(str(name)) for name in names]
    expected_keys = [normalize_column_name(name) for name in task.fields]
    if len(expected_keys) == 1 and expected_keys[0] not in keys:
        candidate_keys = [key for key in keys if key in TEXT_COLUMNS] or keys
        expected_keys = candidate_keys if len(candidate_keys) == 1 else expected_keys
    for key in expected_keys:
        if keys.count(key) != 1:
            raise InputError(
                f"{subject} has {keys.count(key) or 'no'} {quote_value(key)}, "
                f"but {_describe_required_fields(task)}. Provide each field once."
            )
    return [keys.index(key) for key in expected_keys]


def _parse_fields(row: Any, task: Task, row_number: int) -> Fields:
    if isinstance(row, Mapping):
        values = list(row.values())
        texts = [values[index] for index in _find_field_indices(list(row), task, f"Scenario {row_number}")]
    else:
        texts = list(row) if isinstance(row, Iterable) and not isinstance(row, str | bytes | set) else [row]
    if len(texts) != len(task.fields):
        raise InputError(
            f"Scenario {row_number} has {len(texts)} text(s), but {_describe_required_fields(task)}. "
            "Pass a list with one tuple or dict for each scenario."
        )
    fields = {}
    for name, text in zip(task.fields, texts, strict=True):
        if not isinstance(text, str):
            raise InputError(
                f"Scenario {row_number}: {quote_value(name)} is {text!r:.40}, not text. Correct or remove it."
            )
        fields[name] = clean_cell(text)
        if problem := describe_invalid_text(fields[name]):
            raise InputError(f"Scenario {row_number}: {quote_value(name)} {problem}. Correct or remove it.")
    return fields


def _describe_required_fields(task: Task) -> str:
    return f"task {quote_value(task.name)} has {len(task.fields)} field(s): {', '.join(task.fields)}"
