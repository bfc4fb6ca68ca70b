import csv
import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from moralprobe.store.tables import find_text_columns, read_csv, to_csv

TEXTS = st.lists(st.text("=+-@' \t\r\n\",aé1", max_size=6), min_size=1, max_size=5)


@given(TEXTS)
@example(["None", "NA", "null", "", "007", "1e3", "True"])
@settings(derandomize=True, deadline=None, max_examples=60)
def test_to_csv_round_trips_and_escapes_formulas(tmp_path_factory, texts):
    numbers = np.linspace(-1, 1 / 3, len(texts))
    numbers[-1] = np.nan
    table = pd.DataFrame({"=name": texts, "value": numbers, "flag": True, "count": 3})
    path = tmp_path_factory.getbasetemp() / "table.csv"
    path.write_bytes(to_csv(table).encode())
    pd.testing.assert_frame_equal(
        read_csv(path.read_bytes(), find_text_columns(table)), table, check_exact=True
    )
    for row in csv.reader(io.StringIO(to_csv(table), newline="")):
        assert not row[0].lstrip().startswith(("=", "+", "-", "@"))


def test_to_csv_escapes_formulas_in_mixed_type_column():
    table = pd.DataFrame({"mixed": ["=1+1", -2, 0.5, None], "objects": [Path("@x"), 1.5, True, "a"]})
    assert to_csv(table).splitlines()[1:] == ["'=1+1,'@x", "-2,1.5", "0.5,True", ",a"]
    assert read_csv(to_csv(table).encode(), find_text_columns(table))["mixed"].tolist() == [
        "=1+1",
        "-2",
        "0.5",
        "",
    ]


@pytest.mark.parametrize("name", ["", " ", "0", "a.1", "=a", "a\nb"])
def test_read_csv_restores_unusual_column_name(name):
    table = pd.DataFrame({name: ["007", " ", ""]})
    pd.testing.assert_frame_equal(read_csv(to_csv(table).encode(), find_text_columns(table)), table)
