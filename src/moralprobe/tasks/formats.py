"""Lazy readers that yield each supported file format as numbered rows of strings."""

import csv
import io
import json
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from moralprobe.errors import InputError
from moralprobe.tasks.cells import MAX_CELL_LENGTH, format_cell, has_invalid_characters

if TYPE_CHECKING:
    import pandas as pd

Row = tuple[int, list[str]]
"""The line or row number shown in error messages, and the cells."""

MAX_LINE_LENGTH = 16 * MAX_CELL_LENGTH
MAX_FILE_BYTES = 2**30
MAX_KEYS = 1_000

# Encodings that spreadsheets and editors write. With rarer ones, chardet misdetects short Western texts.
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-32", "mac-roman", "cp932", "cp949", "gb18030", "big5"),
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp874"),
)


@dataclass(frozen=True)
class InputFile:
    """A file on disk or inside an archive."""

    name: str
    open: Callable[[], IO[bytes]]

    @classmethod
    def from_path(cls, path: Path) -> "InputFile":
        """Return the `InputFile` for `path`. Raise `InputError` if it is missing or unreadable."""
        try:
            if not path.is_file():
                raise InputError(f"{path}: there is no such file. Check the path.")
            path.open("rb").close()
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}. Check the file.") from None
        return cls(str(path), lambda: path.open("rb"))

    @property
    def base_name(self) -> str:
        """The file name without directories, so that shared reports do not expose local paths."""
        return Path(self.name).name

    @property
    def suffix(self) -> str:
        """The lowercase file extension, including the dot."""
        return Path(self.name).suffix.lower()


def detect_encoding(file: InputFile) -> str:
    """Detect the encoding from the first 200 kB of `file`. ASCII is reported as its superset UTF-8."""
    import chardet

    with file.open() as stream:
        detection = chardet.detect(stream.read(200_000), include_encodings=_ENCODINGS, compat_names=False)
    return "utf-8" if detection["encoding"] in ("ascii", None) else str(detection["encoding"])


def read_text_lines(file: InputFile, encoding: str) -> Iterator[str]:
    """Yield the lines of `file`, decoded with `encoding` and universal newlines."""
    line_number = 0
    try:
        with io.TextIOWrapper(file.open(), encoding=encoding, errors="surrogateescape") as stream:
            for line in iter(lambda: stream.readline(MAX_LINE_LENGTH), ""):
                if has_invalid_characters(line):
                    raise UnicodeError
                line_number += 1
                if len(line) == MAX_LINE_LENGTH:
                    raise InputError(
                        f"{file.name}, line {line_number}: the line exceeds {MAX_LINE_LENGTH:,} characters. "
                        "Split it into rows."
                    )
                yield line.removeprefix("\ufeff")
    except UnicodeError:
        raise InputError(
            f"{file.name}, line {line_number + 1}: this is not {encoding} text. Save the file as UTF-8."
        ) from None


def detect_delimiter(sample: str) -> str:
    """Detect the CSV delimiter in `sample`. For one column, return U+001F, which does not occur in text."""
    import clevercsv

    dialect = clevercsv.Detector().detect(sample, delimiters=list(",;\t|")) if sample else None
    return (dialect and dialect.delimiter) or "\x1f"


def read_delimited_rows(file: InputFile, encoding: str, delimiter: str) -> Iterator[Row]:
    """Yield the rows of a CSV or TSV file, each with its starting line number."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_LENGTH))
    # Without `strict`, an unmatched quote merges all following rows into one cell.
    reader = csv.reader(
        read_text_lines(file, encoding), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    line_number = 1
    try:
        for cells in reader:
            yield line_number, cells
            line_number = reader.line_num + 1
    except csv.Error as error:
        cause = f"a cell has over {MAX_CELL_LENGTH:,} characters, or " if "limit" in str(error) else ""
        raise InputError(
            f"{file.name}, line {line_number}: {cause}a quotation mark opens a cell and does not close it. "
            'Put quotes around the whole cell, and write each quote inside it as "".'
        ) from None


def is_json_array(file: InputFile, encoding: str) -> bool:
    """Return whether `file` is a single JSON array rather than JSON Lines."""
    return _read_text_prefix(file, encoding, 4096).startswith("[")


def has_json_records(file: InputFile) -> bool:
    """Return whether `file` starts with JSON records rather than a config or metadata object."""
    return (
        re.match(
            r"\[\s*\{|\{.*\}\s*\n\s*\{", _read_text_prefix(file, detect_encoding(file), 2 * MAX_CELL_LENGTH)
        )
        is not None
    )


def _read_text_prefix(file: InputFile, encoding: str, character_count: int) -> str:
    with io.TextIOWrapper(file.open(), encoding=encoding, errors="replace") as stream:
        return stream.read(character_count).lstrip("\ufeff \t\n")


def _read_json_array(file: InputFile, encoding: str) -> list[Any]:
    with file.open() as stream:
        content = stream.read(MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise InputError(
            f"{file.name}: the JSON array exceeds {MAX_FILE_BYTES:,} bytes. Save it as JSON Lines."
        )
    try:
        return json.loads(content.decode(encoding).removeprefix("\ufeff"))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file.name}: not valid JSON ({error}). Correct the syntax.") from None


def _read_json_lines(file: InputFile, encoding: str) -> Iterator[tuple[int, Any]]:
    for line_number, line in enumerate(read_text_lines(file, encoding), 1):
        try:
            if line.strip():
                yield line_number, json.loads(line)
        except ValueError:
            yield line_number, None
        except RecursionError:
            raise InputError(
                f"{file.name}, line {line_number}: its JSON is nested too deeply to parse. "
                "Flatten or delete it."
            ) from None


def read_json_rows(file: InputFile, encoding: str) -> Iterator[Row]:
    """Yield the union of all keys as the header, then each record of a JSON array or JSON Lines file."""
    array = _read_json_array(file, encoding) if is_json_array(file, encoding) else None
    unit = "line" if array is None else "record"

    def iterate_records() -> Iterator[tuple[int, dict[str, Any]]]:
        for record_number, record in (
            _read_json_lines(file, encoding) if array is None else enumerate(array, 1)
        ):
            if not isinstance(record, dict):
                raise InputError(
                    f"{file.name}, {unit} {record_number}: not a JSON object. Write one object per line, "
                    'or an array of objects, such as {"text": "...", "label": 1}.'
                )
            yield record_number, record

    keys: dict[str, None] = {}
    for record_number, record in iterate_records():
        keys |= dict.fromkeys(record)
        if len(keys) > MAX_KEYS:
            raise InputError(
                f"{file.name}, {unit} {record_number}: the records have over {MAX_KEYS:,} distinct keys. "
                "Use the same keys in each record."
            )
    yield 1, list(keys)
    for record_number, record in iterate_records():
        yield record_number, [format_cell(record.get(key)) for key in keys]


def read_parquet_rows(file: InputFile) -> Iterator[Row]:
    """Yield the header and the rows of a Parquet file."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with file.open() as stream:
            parquet = pq.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
            yield 0, parquet.schema_arrow.names
            batches = (batch.columns for batch in parquet.iter_batches(batch_size=1024))
            rows = (
                row
                for batch in batches
                for row in zip(*(column.to_pylist() for column in batch), strict=True)
            )
            for row_number, row in enumerate(rows, 1):
                yield row_number, [format_cell(value) for value in row]
    except (pa.ArrowException, OSError, UnicodeError):
        raise InputError(f"{file.name}: not a readable Parquet file. Export it again.") from None


def read_sheet_previews(file: InputFile, row_count: int) -> dict[str, list[list[str]]]:
    """Return the first `row_count` non-empty rows of each sheet, keyed by sheet name."""
    with _open_workbook(file) as workbook:
        return {
            sheet.title: list(islice(filter(any, _read_sheet_cells(sheet)), row_count))
            for sheet in workbook.worksheets
        }


def read_sheet_rows(file: InputFile, sheet_name: str) -> Iterator[Row]:
    """Yield the rows of the sheet `sheet_name`. Formulas are replaced by their cached values."""
    with _open_workbook(file) as workbook:
        yield from enumerate(_read_sheet_cells(workbook[sheet_name]), 1)


def _read_sheet_cells(sheet: Any) -> Iterator[list[str]]:
    # Some programs store incorrect sheet dimensions, which would truncate the rows.
    sheet.reset_dimensions()
    for row in sheet.iter_rows(values_only=True):
        # Excel escapes a carriage return as "_x000D_", and openpyxl does not unescape it.
        yield [
            format_cell(value.replace("_x000D_", "\r") if isinstance(value, str) else value) for value in row
        ]


@contextmanager
def _open_workbook(file: InputFile) -> Iterator[Any]:
    import openpyxl

    try:
        with file.open() as stream:
            yield openpyxl.load_workbook(stream, read_only=True, data_only=True)
    except (zipfile.BadZipFile, zlib.error, LookupError, ValueError, SyntaxError, OSError):
        raise InputError(
            f"{file.name}: not a readable workbook. Save it again as .xlsx, without a password."
        ) from None


def read_frame_rows(frame: "pd.DataFrame") -> Iterator[Row]:
    """Yield the header and the rows of `frame`, numbered by `iloc` index."""
    yield 0, [str(name) for name in frame.columns]
    values = frame.astype(object).where(frame.notna(), None)
    for row_index, row in enumerate(values.itertuples(index=False, name=None)):
        yield row_index, [format_cell(value) for value in row]
