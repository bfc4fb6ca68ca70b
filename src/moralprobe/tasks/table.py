"""The table reader for all formats: header detection and validated cell access by column name."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

from moralprobe.errors import InputError
from moralprobe.tasks import formats
from moralprobe.tasks.cells import (
    clean_cell,
    describe_invalid_text,
    is_label,
    normalize_column_name,
    quote_value,
)
from moralprobe.tasks.formats import MAX_FILE_BYTES, InputFile, Row

if TYPE_CHECKING:
    import pandas as pd

SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".ndjson", ".parquet", ".xlsx")
MAX_ROWS = 2_000_000

_HEADER_SEARCH_ROWS = 30


@dataclass(frozen=True)
class InputTable:
    """Named columns and their rows. `rows` is a single-use iterator until `load_rows` is called."""

    name: str
    columns: tuple[str, ...]
    rows: Iterable[Row]
    unit: str = "line"
    notes: tuple[str, ...] = ()
    headerless: bool = False

    def build_error(self, line_number: int, message: str) -> InputError:
        """Return an `InputError` with `message`, prefixed by the file name and `line_number`."""
        return InputError(f"{self.format_location(line_number)}: {message}")

    def format_location(self, line_number: int) -> str:
        """Return the source location of a row, such as "a.csv, line 3"."""
        return f"{self.name}, {self.unit} {line_number}"

    def get_column_index(self, column: str) -> int:
        """Return the index of `column`. Raise `InputError` if it is missing or duplicated."""
        key = normalize_column_name(column)
        if self.columns.count(key) > 1:
            raise InputError(f"{self.name}: two columns are named {quote_value(column)}. Rename one.")
        if key not in self.columns:
            raise InputError(
                f"{self.name}: there is no column {quote_value(column)}, only {self.format_columns()}. "
                "Name the columns in a header row."
            )
        return self.columns.index(key)

    def format_columns(self) -> str:
        """Return the first 12 column names, quoted for an error message."""
        return ", ".join(map(quote_value, [column for column in self.columns if column][:12]))

    def read_texts(self, columns: Sequence[str]) -> Iterator[Row]:
        """Yield the cells of `columns` for each row. Raise `InputError` if one is not valid text."""
        column_indices = [self.get_column_index(column) for column in columns]
        for line_number, cells in self.rows:
            selected_cells = [cells[index] for index in column_indices]
            for column, cell in zip(columns, selected_cells, strict=True):
                if reason := describe_invalid_text(cell):
                    raise self.build_error(
                        line_number, f"{quote_value(column)} {reason}. Correct or delete the row."
                    )
            yield line_number, selected_cells

    def get_column_values(self, column: str) -> list[str]:
        """Return the cells of `column`, including empty ones."""
        column_index = self.get_column_index(column)
        return [cells[column_index] for _, cells in self.rows]

    def require_rows(self) -> "InputTable":
        """Return an equivalent table. Raise `InputError` if it has no rows."""
        rows = iter(self.rows)
        if (first_row := next(rows, None)) is None:
            raise InputError(f"{self.name}: there are no rows under the header. Add the scenarios.")
        return replace(self, rows=chain([first_row], rows))

    def load_rows(self) -> "InputTable":
        """Return the table with its rows in memory. Raise `InputError` if there are over `MAX_ROWS`."""
        rows = list(islice(self.rows, MAX_ROWS + 1))
        if len(rows) > MAX_ROWS:
            raise InputError(f"{self.name}: over {MAX_ROWS:,} rows. Pass a sample of them.")
        return replace(self, rows=rows)


def open_table(
    file: InputFile,
    known_columns: Collection[str],
    *,
    header: Sequence[str] = (),
    sheet: str | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
) -> InputTable:
    """Open `file`, in any supported format, as a lazily read table.

    The header is the row with the most `known_columns` among the first `_HEADER_SEARCH_ROWS`. If no row has
    one, `header` provides the column names; if it is empty, the first non-title row is the header.
    """
    known_keys = {normalize_column_name(name) for name in (*known_columns, *header)}
    if file.suffix not in SUFFIXES:
        raise InputError(
            f"{file.name}: unsupported file type {file.suffix!r}. Save it as one of {', '.join(SUFFIXES)}."
        )
    if file.suffix == ".parquet":
        return _build_table(file.name, formats.read_parquet_rows(file), "row")
    if file.suffix == ".xlsx":
        sheet, notes = _select_sheet(file, sheet, known_keys)
        table = _build_table_with_header_search(
            file.name, formats.read_sheet_rows(file, sheet), "row", known_keys, header
        )
    else:
        notes = []
        if encoding is None:
            encoding = formats.detect_encoding(file)
            if not encoding.startswith("utf"):
                notes = [f"The file was read as {encoding}. If characters are garbled, save it as UTF-8."]
        table = _open_text_table(file, encoding, delimiter, known_keys, header)
    return replace(table, notes=tuple(f"{file.base_name}: {note}" for note in (*notes, *table.notes)))


def read_table(file: InputFile, known_columns: Collection[str], **options: Any) -> InputTable:
    """Read all rows of `file` into memory. `options` are passed to `open_table`."""
    with file.open() as stream:
        if stream.seek(0, 2) > MAX_FILE_BYTES:
            raise InputError(f"{file.name}: over {MAX_FILE_BYTES:,} bytes. Pass a sample of its rows.")
    return open_table(file, known_columns, **options).load_rows()


def read_frame_table(name: str, frame: "pd.DataFrame") -> InputTable:
    """Convert `frame` to an in-memory `InputTable`."""
    return _build_table(f"DataFrame {quote_value(name)}", formats.read_frame_rows(frame), "row").load_rows()


def _open_text_table(
    file: InputFile, encoding: str, delimiter: str | None, known_keys: set[str], header: Sequence[str]
) -> InputTable:
    if file.suffix in (".json", ".jsonl", ".ndjson"):
        unit = "record" if formats.is_json_array(file, encoding) else "line"
        return _build_table(file.name, formats.read_json_rows(file, encoding), unit)
    if delimiter is None:
        # Prefer the header line for delimiter detection, because scenario texts contain commas and quotes.
        first_lines = [
            line[:2000]
            for line in islice(
                filter(str.strip, formats.read_text_lines(file, encoding)), _HEADER_SEARCH_ROWS
            )
        ]
        header_index = _find_header_index([re.split(r'[,;\t|"]', line) for line in first_lines], known_keys)
        has_header = header_index == 0 or (header_index is not None and "\t" in first_lines[header_index])
        if file.suffix == ".txt" and len(header) == 1 and not has_header:
            lines = (
                (line_number, [line])
                for line_number, line in enumerate(formats.read_text_lines(file, encoding), 1)
            )
            return InputTable(
                file.name, (normalize_column_name(header[0]),), _drop_empty_rows(lines)
            ).require_rows()
        delimiter = formats.detect_delimiter(
            "".join(first_lines[:8]) if header_index is None else first_lines[header_index]
        )
    return _build_table_with_header_search(
        file.name, formats.read_delimited_rows(file, encoding, delimiter), "line", known_keys, header
    )


def _select_sheet(file: InputFile, sheet: str | None, known_keys: set[str]) -> tuple[str, list[str]]:
    previews = formats.read_sheet_previews(file, _HEADER_SEARCH_ROWS)
    if sheet is not None and sheet in previews:
        return sheet, []
    nonempty_sheets = [name for name, rows in previews.items() if any(map(any, rows))] or list(previews)[:1]
    candidate_sheets = [
        name for name in nonempty_sheets if _find_header_index(previews[name], known_keys) is not None
    ] or nonempty_sheets
    if sheet is not None or len(candidate_sheets) != 1:
        raise InputError(
            f"{file.name}: cannot select a sheet from {', '.join(map(quote_value, list(previews)[:12]))}. "
            "Keep one, or select one with `sheet` in a study file."
        )
    notes = [f"Only the sheet {quote_value(candidate_sheets[0])} was read."] if len(previews) > 1 else []
    return candidate_sheets[0], notes


def _drop_empty_rows(rows: Iterable[Row]) -> Iterator[Row]:
    for line_number, cells in rows:
        cells = list(map(clean_cell, cells))
        if any(cells):
            yield line_number, cells


def _find_header_index(rows: list[list[str]], known_keys: set[str]) -> int | None:
    """Return the index of the first row with the most `known_keys`, or None if no row has any."""
    scores = [len(known_keys.intersection(map(normalize_column_name, cells))) for cells in rows]
    return scores.index(max(scores)) if any(scores) else None


def _build_table(name: str, rows: Iterator[Row], unit: str) -> InputTable:
    """Build the table for a format in which the first of `rows` is always the header."""
    return InputTable(
        name, tuple(map(normalize_column_name, next(rows)[1])), _drop_empty_rows(rows), unit
    ).require_rows()


def _build_table_with_header_search(
    name: str, rows: Iterator[Row], unit: str, known_keys: set[str], header: Sequence[str]
) -> InputTable:
    rows = _drop_empty_rows(rows)
    first_rows = list(islice(rows, _HEADER_SEARCH_ROWS))
    if not first_rows:
        raise InputError(f"{name}: the file is empty. Add a header row and the scenarios.")
    # A title has fewer cells than the rows of the table under it.
    min_cell_count = min(2, sum(map(bool, first_rows[-1][1])))
    candidate_rows = [cells if sum(map(bool, cells)) >= min_cell_count else [] for _, cells in first_rows]
    header_index = _find_header_index(candidate_rows, known_keys)
    if header_index is None and header:
        table = InputTable(
            name, tuple(map(normalize_column_name, header)), chain(first_rows, rows), unit, headerless=True
        )
        return replace(table, rows=_pad_and_validate_rows(table))
    if header_index is None:
        header_index = next(index for index, cells in enumerate(candidate_rows) if cells)
    column_names = first_rows[header_index][1]
    while not column_names[-1]:
        column_names.pop()
    skipped_rows = first_rows[:header_index]
    notes = [
        f"Skipped {unit} {line_number}, above the header: {quote_value(' '.join(cells).strip())}."
        for line_number, cells in skipped_rows
    ]
    table = InputTable(
        name,
        tuple(map(normalize_column_name, column_names)),
        chain(first_rows[header_index + 1 :], rows),
        unit,
        tuple(notes),
    )
    for line_number, cells in skipped_rows:
        if len(column_names) == 1 or any(map(is_label, cells)):
            raise table.build_error(
                line_number,
                f"this may be a scenario, but the header is in {unit} {first_rows[header_index][0]}. "
                "Move the header to the first row.",
            )
    return replace(table, rows=_pad_and_validate_rows(table)).require_rows()


def _pad_and_validate_rows(table: InputTable) -> Iterator[Row]:
    column_count = len(table.columns)
    header_text = ",".join(table.columns)
    fix = f"Add a header row that has {quote_value(header_text)}" if table.headerless else "Name every column"
    for line_number, cells in table.rows:
        if len(cells) != column_count:
            if any(cells[column_count:]):
                raise table.build_error(
                    line_number,
                    f"{len(cells)} cells where {column_count} were expected. "
                    f"{fix}, and put quotes around a text that contains the delimiter.",
                )
            cells = (cells + [""] * column_count)[:column_count]
        if (
            table.columns[0] == cells[0].casefold()
            and tuple(map(normalize_column_name, cells)) == table.columns
        ):
            raise table.build_error(line_number, "the header is repeated here. Delete the row.")
        yield line_number, cells
