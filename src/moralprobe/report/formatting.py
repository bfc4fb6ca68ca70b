"""Formatting of numbers, confidence intervals and untrusted text for display."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np
import pandas as pd

_MAX_DIGITS = 6
DASH = "\N{EN DASH}"
# XML forbids most of these, and no font has glyphs for them. Bidirectional controls would reorder other text.
_CONTROL_CHARACTERS = re.compile(
    r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def escape_control_characters(text: str) -> str:
    """Return `text` with control characters as backslash escapes, except tabs and line breaks."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


def format_number(value: float, digits: int = 2) -> str:
    """Return `value` rounded to `digits` decimals, or a dash if it is not finite."""
    return f"{value:z,.{digits}f}".replace("-", "\N{MINUS SIGN}") if math.isfinite(value) else DASH


def choose_digit_count(value: float, low: float, high: float, min_digits: int = 2) -> int:
    """Return enough decimals to distinguish `low` from `high`, and each of the three numbers from 0."""
    magnitudes = [abs(number) for number in (value, low, high, (high - low) / 4) if abs(number) > 1e-6]
    required_digits = (math.ceil(-math.log10(2 * magnitude)) for magnitude in magnitudes if magnitude < 1)
    return max([min_digits, *(min(_MAX_DIGITS, digit_count) for digit_count in required_digits)])


def format_interval(value: float, low: float, high: float, digits: int = 2) -> str:
    """Return "0.73 [0.69, 0.77]", or only `value` if `low` or `high` is not finite."""
    if not (math.isfinite(value) and math.isfinite(low) and math.isfinite(high)):
        return format_number(value, digits)
    digits = choose_digit_count(value, low, high, digits)
    value_text, low_text, high_text = (format_number(number, digits) for number in (value, low, high))
    return f"{value_text} [{low_text},\N{NO-BREAK SPACE}{high_text}]"


@dataclass(frozen=True)
class Interval:
    """A table cell that is displayed with `format_interval`, and exported as three unrounded numbers."""

    value: float
    low: float
    high: float
    digits: int = 2

    def __str__(self) -> str:
        return format_interval(self.value, self.low, self.high, self.digits)


def get_interval_columns(frame: pd.DataFrame, value: str) -> list[str]:
    """Return the columns of the confidence bounds of `value`: VALUE_low and VALUE_high, or low and high."""
    return [f"{value}_{bound}" if f"{value}_{bound}" in frame else bound for bound in ("low", "high")]


def format_intervals(frame: pd.DataFrame, value: str, digits: int = 2) -> list[Interval]:
    """Return an `Interval` for the column `value` in each row of `frame`."""
    rows = frame[[value, *get_interval_columns(frame, value)]].to_numpy(float)
    return [Interval(estimate, low, high, digits) for estimate, low, high in rows]


def format_column(column: pd.Series) -> list[str]:
    """Format the cells of `column`. Counts have no decimals, and small numbers use scientific notation."""
    numbers = [float(value) for value in column if isinstance(value, Real) and math.isfinite(value)]
    is_integral = all(value.is_integer() for value in numbers) and any(abs(value) > 1 for value in numbers)

    def format_cell(value: object) -> str:
        if isinstance(value, bool | np.bool_):
            return "yes" if value else "no"
        if isinstance(value, Real):
            if 1e-12 < abs(float(value)) < 0.0005:
                return f"{value:.0e}"
            return format_number(
                float(value),
                0 if is_integral or isinstance(value, Integral) or abs(float(value)) >= 100 else 3,
            )
        return DASH if value is None or value is pd.NA else str(value)

    return [format_cell(value) for value in column]


def format_table(frame: pd.DataFrame, columns: Mapping[str, str]) -> pd.DataFrame:
    """Select and rename the `columns` of `frame`, each with its confidence interval if it has one."""
    return pd.DataFrame(
        {
            title: format_intervals(frame, name) if f"{name}_low" in frame else frame[name].to_numpy()
            for name, title in columns.items()
        }
    )
