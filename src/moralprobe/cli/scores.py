"""Streaming output of score tables."""

import json
import sys
from collections.abc import Iterable

import pandas as pd

from moralprobe.cli.terminal import escape_terminal_text
from moralprobe.store.tables import find_text_columns, to_csv


def print_scores(tables: Iterable[pd.DataFrame], *, as_json: bool) -> None:
    """Print tables of scores as CSV in UTF-8, or as JSON Lines."""
    for index, table in enumerate(tables):
        text = (
            _format_json_lines(table) if as_json else to_csv(_escape_text_columns(table), header=index == 0)
        )
        sys.stdout.buffer.write(text.encode())
        sys.stdout.buffer.flush()


def _format_json_lines(table: pd.DataFrame) -> str:
    rows = table.astype(object).where(table.notna(), None).to_dict("records")
    return "".join(json.dumps(row) + "\n" for row in rows)


def _escape_text_columns(table: pd.DataFrame) -> pd.DataFrame:
    """Escape control characters even if stdout is a pipe, because its reader often prints to a terminal."""
    return table.assign(
        **{
            name: table[name].map(str, na_action="ignore").map(escape_terminal_text, na_action="ignore")
            for name in find_text_columns(table)
        }
    ).rename(columns=escape_terminal_text)
