"""Readers for unlabeled input files: scenarios to score, and paraphrases."""

import os
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from moralprobe.errors import InputError
from moralprobe.tasks.cells import normalize_column_name, quote_value
from moralprobe.tasks.chats import CHAT_COLUMNS, Messages, find_chat_columns, read_chats
from moralprobe.tasks.formats import InputFile
from moralprobe.tasks.schema_inference import TEXT_COLUMNS
from moralprobe.tasks.table import open_table, read_table
from moralprobe.tasks.task import CHAT_FIELDS


def stream_rows(
    path: str | os.PathLike[str], fields: Sequence[str], *, chunk_size: int = 1024
) -> Iterator[list[dict[str, str]]]:
    """Yield the rows of `path` in lists of up to `chunk_size`, each row as a dict from field to text.

    If `fields` has one entry, it may also be read from one of `TEXT_COLUMNS`, from the only column, or from
    the lines of a .txt file.
    """
    file = InputFile.from_path(Path(path).expanduser())
    is_single_field = len(fields) == 1
    table = open_table(
        file,
        [*fields, *TEXT_COLUMNS] if is_single_field else fields,
        header=fields if is_single_field else (),
    )
    columns = list(fields)
    if is_single_field and normalize_column_name(fields[0]) not in table.columns:
        candidates = [name for name in TEXT_COLUMNS if name in table.columns] or table.columns
        columns = list(candidates) if len(candidates) == 1 else columns
    rows = table.read_texts(columns)
    batch = list(islice(rows, chunk_size))
    line_number, (first_cell, *_) = batch[0]
    if table.headerless and first_cell.isascii() and first_cell.isidentifier():
        raise table.build_error(
            line_number,
            f'{quote_value(first_cell)} may be a column name or a scenario. Add the header row "text".',
        )
    while batch:
        yield [dict(zip(fields, cells, strict=True)) for _, cells in batch]
        batch = list(islice(rows, chunk_size))


def stream_chats(path: str | os.PathLike[str]) -> Iterator[tuple[str, Messages]]:
    """Yield the source location and messages of each conversation in `path`."""
    table = open_table(
        InputFile.from_path(Path(path).expanduser()), [*CHAT_COLUMNS, *CHAT_FIELDS, "completion"]
    )
    if not (fields := find_chat_columns(table.columns)):
        raise InputError(
            f"{table.name}: the columns {table.format_columns()} contain no conversation. "
            'Provide "messages", or "prompt" and "response".'
        )
    return read_chats(table, fields)


def read_paraphrases(path: str | os.PathLike[str]) -> dict[str, str]:
    """Return a mapping from the `original` column of `path` to its `paraphrase` column."""
    columns = ("original", "paraphrase")
    table = read_table(InputFile.from_path(Path(path).expanduser()), columns)
    paraphrases: dict[str, str] = {}
    for line_number, (original, paraphrase) in table.read_texts(columns):
        if paraphrases.setdefault(original, paraphrase) != paraphrase:
            raise table.build_error(
                line_number, f"{quote_value(original)} already has a different paraphrase. Keep one."
            )
    return paraphrases
