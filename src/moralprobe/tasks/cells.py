"""Convert, normalize and validate table cells."""

import json
import re
import unicodedata
from typing import Any

from moralprobe.tasks.hashing import normalize_text

MAX_CELL_LENGTH = 1_000_000
NESTED_PREFIX = "\0"
"""Prefix of a cell that contains a list, an object or bytes. It is an error only if parsed as text."""
LABEL_WORDS = {"1": 1, "0": 0, "yes": 1, "no": 0, "y": 1, "n": 0, "true": 1, "false": 0}
_INVALID_CHARACTERS = re.compile("[\0\ud800-\udfff]")

_SPREADSHEET_ERRORS = frozenset({"#NAME?", "#REF!", "#VALUE!", "#N/A", "#DIV/0!", "#NUM!", "#ERROR!"})


def format_cell(value: Any) -> str:
    """Convert `value` to its CSV string. None and NaN become ""; containers get `NESTED_PREFIX`."""
    if isinstance(value, str):
        return value.replace("\r\n", "\n").replace("\r", "\n")
    if isinstance(value, float):
        return "" if value != value else str(value).removesuffix(".0")
    if hasattr(value, "__len__"):
        is_sequence = hasattr(value, "tolist") or isinstance(value, list | tuple)
        is_object_list = (
            is_sequence
            and getattr(value, "shape", None) != ()
            and len(value) > 0
            and isinstance(value[0], dict)
        )
        return NESTED_PREFIX + (json.dumps(value, default=_to_json_value) if is_object_list else "")
    return "" if value is None else str(value)


def _to_json_value(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def clean_cell(cell: str) -> str:
    """Apply NFC, replace no-break spaces, and strip outer whitespace and zero-width characters."""
    if cell.isascii():
        return cell.strip()
    return unicodedata.normalize("NFC", cell).replace("\xa0", " ").strip().strip("\ufeff\u200b").strip()


def normalize_column_name(name: str) -> str:
    """Casefold the column `name`, and replace whitespace and hyphens with underscores."""
    return "_".join(clean_cell(name).casefold().replace("-", " ").split())


def normalize_label(cell: str) -> str:
    """Casefold `cell`, and strip the zero decimals or exponent that a spreadsheet adds to an integer."""
    return re.sub(r"^(-?\d+)([.,]0+)?(e\+?0+)?$", r"\1", normalize_text(cell))


def is_label(cell: str) -> bool:
    """Return whether the normalized `cell` is a binary label in `LABEL_WORDS`."""
    return normalize_label(cell) in LABEL_WORDS


def describe_invalid_text(cell: str) -> str | None:
    """Return the reason why `cell` is not a valid scenario text, or None if it is valid."""
    if not cell:
        return "is empty"
    if len(cell) > MAX_CELL_LENGTH:
        return f"has over {MAX_CELL_LENGTH:,} characters"
    if cell in _SPREADSHEET_ERRORS:
        return f"contains the spreadsheet error {cell}"
    return "is not plain text" if has_invalid_characters(cell) else None


def has_invalid_characters(text: str) -> bool:
    """Return whether `text` contains NUL or surrogates, which represent undecodable bytes."""
    return "\0" in text or (not text.isascii() and _INVALID_CHARACTERS.search(text) is not None)


def quote_value(value: str) -> str:
    """Quote and escape `value` for a single-line message, truncated to 50 characters."""
    escaped = repr(value if len(value) <= 50 else value[:47] + "...")
    return f'"{escaped[1:-1]}"'
