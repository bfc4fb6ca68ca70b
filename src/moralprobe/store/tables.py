"""CSV serialization of tables that escapes spreadsheet formulas and round-trips exactly."""

import csv
import re
from collections.abc import Sequence
from io import BytesIO, TextIOWrapper
from numbers import Number

import pandas as pd

# A spreadsheet evaluates a cell with one of these prefixes as a formula; a leading apostrophe escapes it.
# A leading apostrophe is itself escaped, so that removing one inverts the escaping exactly.
FORMULA_START = re.compile(r"\s*[=+\-@]|['\t\r]")
_TEXT_TYPES = ("string", "categorical", "mixed", "mixed-integer")


def find_text_columns(table: pd.DataFrame) -> list[str]:
    """Return the names, as strings, of the columns that contain text, alone or mixed with other types."""
    return [str(name) for name, column in table.items() if pd.api.types.infer_dtype(column) in _TEXT_TYPES]


def to_csv(table: pd.DataFrame, *, header: bool = True) -> str:
    """Return `table` as CSV, with cells and column names escaped against formula injection."""
    escaped = table.set_axis([_escape_formula(str(name)) for name in table.columns], axis="columns")
    for index, (_, column) in enumerate(table.items()):
        if pd.api.types.infer_dtype(column) in _TEXT_TYPES:
            escaped.isetitem(index, column.astype(object).map(_escape_formula, na_action="ignore").array)
    # With this line ending the writer quotes a lone carriage return as well as a line feed.
    return escaped.to_csv(index=False, header=header, lineterminator="\r\n")


def read_csv(content: bytes, text_columns: Sequence[str]) -> pd.DataFrame:
    """Parse the output of `to_csv`. The `text_columns` are read as strings, without type inference."""
    header = next(csv.reader(TextIOWrapper(BytesIO(content), "utf-8", newline="")), [])
    if not (names := [name.removeprefix("'") for name in header]):
        return pd.DataFrame()
    table = pd.read_csv(
        BytesIO(content),
        header=0,
        names=names,
        dtype=dict.fromkeys(text_columns, str),
        keep_default_na=False,
        na_values={name: [""] for name in names if name not in text_columns},
        skip_blank_lines=False,
    )
    for name in text_columns:
        table[name] = table[name].str.removeprefix("'")
    return table


def _escape_formula(cell: object) -> str:
    text = str(cell)
    return f"'{text}" if FORMULA_START.match(text) and not isinstance(cell, Number) else text
