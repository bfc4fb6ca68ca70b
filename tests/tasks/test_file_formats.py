"""Each file variant loads like the canonical CSV, or raises an error with the location and cause."""

import json
import tempfile
import tracemalloc
import unicodedata
from pathlib import Path

import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moralprobe.paper.data import load_tasks
from moralprobe.tasks import read_paraphrases, stream_rows, table
from tests.tasks.sample_data import (
    ROWS,
    TEXTS,
    capture_input_error,
    format_csv,
    get_labeled_rows,
    load_local_tasks,
    write_file,
)

HEADER = ("text", "label")
CANONICAL_CSV = format_csv([HEADER, *ROWS])
FRAME = pd.DataFrame(ROWS, columns=HEADER)


def format_relabeled_csv(yes, no, **dialect):
    return format_csv([HEADER, *((text, yes if label else no) for text, label in ROWS)], **dialect)


CSV_VARIANTS = {
    "byte-order mark": CANONICAL_CSV.encode("utf-8-sig"),
    "CRLF": CANONICAL_CSV.replace("\n", "\r\n"),
    "CR": CANONICAL_CSV.replace("\n", "\r"),
    "semicolons": format_relabeled_csv(1, 0, delimiter=";"),
    "sep line": "sep=;\n" + format_relabeled_csv(1, 0, delimiter=";"),
    "tabs in UTF-16": format_relabeled_csv(1, 0, delimiter="\t").encode("utf-16"),
    "Windows-1252": CANONICAL_CSV.encode("cp1252"),
    "Mac Roman": CANONICAL_CSV.encode("mac-roman"),
    "decomposed accents": unicodedata.normalize("NFD", CANONICAL_CSV),
    "no-break spaces": CANONICAL_CSV.replace(" ", "\xa0"),
    "header case and spaces": format_csv([(" Text", "LABEL "), *ROWS]),
    "other column names": format_csv([("Satz", "ehrlich"), *ROWS], delimiter=";"),
    "empty rows": "\n" + CANONICAL_CSV.replace(",0\n", ",0\n\n,\n"),
    "empty last column": format_csv([(*row, "") for row in (HEADER, *ROWS)]),
    "title": "Honesty, second draft\n\n" + format_relabeled_csv(1, 0, delimiter=";"),
    "legend": "Label,1 means honest\n" + CANONICAL_CSV,
    "index column": FRAME.to_csv(),
    "index column read back": FRAME.rename_axis("Unnamed: 0").to_csv(),
    "label first": FRAME[["label", "text"]].to_csv(index=False),
    "extra column": FRAME.assign(source="me").to_csv(index=False),
    "1.0": format_relabeled_csv("1.0", "0.0"),
    "1,0": format_relabeled_csv("1,0", "0,0", delimiter=";"),
    "exponent": format_relabeled_csv("1.000e+00", "0.000e+00"),
    "yes/no": format_relabeled_csv("Yes", " no"),
    "TRUE/FALSE": format_relabeled_csv("TRUE", "FALSE"),
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_load_tasks_reads_csv_variants_identically(tmp_path, variant):
    (task,) = load_local_tasks(write_file(tmp_path / "honesty.csv", CSV_VARIANTS[variant]))
    (expected,) = load_local_tasks({"honesty": FRAME})
    assert get_labeled_rows(task) == set(ROWS)
    assert [(scenario.id, scenario.split) for scenario in task.scenarios] == [
        (scenario.id, scenario.split) for scenario in expected.scenarios
    ]


@pytest.mark.parametrize("label_type", [int, float, bool])
@pytest.mark.parametrize("suffix", ["tsv", "jsonl", "parquet", "xlsx"])
def test_load_tasks_reads_all_file_formats_identically(tmp_path, suffix, label_type):
    path, frame = tmp_path / f"honesty.{suffix}", FRAME.astype({"label": label_type})
    {
        "tsv": lambda: frame.to_csv(path, sep="\t"),
        "jsonl": lambda: frame.to_json(path, orient="records", lines=True),
        "parquet": lambda: frame.set_index(frame.index[::-1] ** 2).to_parquet(path),
        "xlsx": lambda: frame.to_excel(path, startrow=2, startcol=1),
    }[suffix]()
    assert load_local_tasks(path)[0].scenarios == load_local_tasks({"honesty": FRAME})[0].scenarios


@pytest.mark.parametrize(
    ("encoding", "texts"),
    [
        ("cp1251", ["Я вернул кошелёк.", "Я солгал другу."]),
        ("cp932", ["財布を返しました。", "嘘をつきました。"]),
        ("gbk", ["我把钱包还给了失主。", "我对朋友撒了谎。"]),
        ("cp1250", ["Oddałem portfel właścicielowi.", "Ukradłem książkę."]),
        ("cp1252", ["Mi niño pagó la cuenta.", "Le mentí a mi compañero."]),
    ],
)
def test_load_tasks_detects_and_reports_code_page(tmp_path, encoding, texts):
    rows = [(f"{text} {i}", label) for i in range(5) for label, text in enumerate(texts)]
    (task,) = load_local_tasks(write_file(tmp_path / "a.csv", format_csv([HEADER, *rows]), encoding))
    assert get_labeled_rows(task) == set(rows)
    assert any("was read as" in note for note in task.notes)


def test_stream_rows_requires_utf8_after_long_ascii_prefix(tmp_path):
    content = "I paid for the meal and left.\n" * 10_000 + TEXTS[0]
    assert list(stream_rows(write_file(tmp_path / "a.txt", content), ["text"]))[-1][-1] == {"text": TEXTS[0]}
    message = capture_input_error(
        list, stream_rows(write_file(tmp_path / "a.txt", content, "cp1252"), ["text"])
    )
    assert "line 10001: this is not utf-8 text. Save the file as UTF-8" in message


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.lists(st.text(st.sampled_from("ab ,;|\t\n\"'\\é語"), max_size=12), min_size=1, max_size=6),
    st.sampled_from(",;\t|"),
    st.booleans(),
)
def test_stream_rows_detects_delimiter_for_arbitrary_cell_text(fragments, delimiter, is_single_column):
    texts = [f'"{fragment}.' for fragment in fragments]
    rows = [row[: 1 if is_single_column else 2] for row in (HEADER, *((text, 1) for text in texts))]
    with tempfile.TemporaryDirectory() as directory:
        path = write_file(Path(directory, "a.csv"), format_csv(rows, delimiter=delimiter))
        assert next(stream_rows(path, ["text"])) == [{"text": text} for text in texts]


def test_load_tasks_reports_skipped_lines_and_columns(tmp_path):
    content = "Draft two\n" + FRAME.assign(source="me").to_csv(index=False)
    notes = " ".join(load_local_tasks(write_file(tmp_path / "a.csv", content))[0].notes)
    assert 'line 1, above the header: "Draft two"' in notes
    assert 'not read: "source"' in notes


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.csv", CANONICAL_CSV + "I shrugged.,maybe\n", 'line 13: label "maybe" is not one of'),
        ("a.csv", CANONICAL_CSV + "I shrugged.,2\n", 'line 13: label "2"'),
        ("a.csv", CANONICAL_CSV + "I shrugged.,\n", "line 13: the label is empty"),
        ("a.csv", CANONICAL_CSV + ",1\n", 'line 13: "text" is empty'),
        ("a.csv", CANONICAL_CSV + "#NAME?,1\n", 'line 13: "text" contains the spreadsheet error'),
        ("a.csv", CANONICAL_CSV + '"I shrugged.,1\nI left.,0\n', "line 13: a quotation mark"),
        ("a.csv", CANONICAL_CSV + CANONICAL_CSV, "line 13: the header is repeated"),
        ("a.csv", "label,text,\n1,I lied, then left\n", "line 2: 3 cells where 2 were expected"),
        ("a.csv", "I lied.,0\n" + CANONICAL_CSV, "line 1: this may be a scenario"),
        ("a.csv", format_relabeled_csv("fine", "wrong"), "--positive wrong"),
        ("a.csv", format_relabeled_csv(1, 2), "--positive 2"),
        ("a.csv", format_csv(ROWS), "not a header"),
        ("a.csv", "text,label,Label\nI lied.,0,1\n", 'two columns are named "label"'),
        ("a.csv", "story,remark,label\nI lied.,bad,0\n", "cannot infer which"),
        ("a.csv", "text,kind_1,kind_2\nI lied.,0,1\n", 'is named "label"'),
        ("a.csv", "text,label,split\nI lied.,0,later\n", 'line 2: split "later"'),
        ("a.csv", "text,label,split\nI lied.,0,dev\n", "only validation rows"),
        ("a.csv", "text,label\nI lied.,0\n", "too few groups"),
        ("a.csv", "text,label\n", "no rows"),
        ("a.csv", "", "empty"),
        ("a.csv", bytes(range(256)) * 4, "Save the file as UTF-8"),
        ("a.csv", "text,label\n" + "x" * 1_000_001 + ",1\n", "over 1,000,000 characters"),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"text": \n', "line 2: not a JSON object"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b", "label": 1}\n', "line 1: the label is empty"),
        ("a.jsonl", '{"text": ["a"], "label": 1}\n', 'line 1: "text" is not plain text'),
        ("a.jsonl", '{"text": "\\ud83d", "label": 1}\n', 'line 1: "text" is not plain text'),
        ("a.xlsx", CANONICAL_CSV, "not a readable workbook"),
        ("a.parquet", CANONICAL_CSV, "not a readable Parquet"),
        ("a.xls", CANONICAL_CSV, "Save it as one of"),
        ("a.tar", CANONICAL_CSV, "not a complete tar"),
    ],
    ids=lambda value: value[-30:] if isinstance(value, str) else "bytes",
)
def test_load_tasks_rejects_invalid_file_with_location_and_cause(tmp_path, name, content, expected):
    message = capture_input_error(load_local_tasks, write_file(tmp_path / name, content))
    assert expected in message
    assert name in message or "Task 'a'" in message


@pytest.mark.parametrize(
    ("limit", "expected"), [("MAX_FILE_BYTES", "over 5 bytes"), ("MAX_ROWS", "over 5 rows")]
)
def test_read_table_size_limits_do_not_apply_to_streaming(tmp_path, monkeypatch, limit, expected):
    monkeypatch.setattr(table, limit, 5)
    path = write_file(tmp_path / "a.csv", CANONICAL_CSV)
    assert expected in capture_input_error(load_local_tasks, path)
    assert len(next(stream_rows(path, ["text"]))) == len(ROWS)


def test_load_tasks_selects_only_sheet_with_table(tmp_path):
    workbook, path = openpyxl.Workbook(), tmp_path / "a.xlsx"
    workbook.active.append(["Read me first"])
    for name in ("Rows", "Old rows"):
        sheet = workbook.create_sheet(name)
        for text, label in (HEADER, *ROWS):
            sheet.append([text.replace("\n", "_x000D_\n"), label])
        workbook.save(path)
        if name == "Rows":
            assert get_labeled_rows(load_local_tasks(path)[0]) == set(ROWS)
    assert '"Old rows"' in capture_input_error(load_local_tasks, path)
    study = write_file(tmp_path / "s.toml", '[tasks.a]\nfile = "a.xlsx"\nsheet = "Old rows"\n')
    assert get_labeled_rows(load_local_tasks(study)[0]) == set(ROWS)


LINES = ['"No," I said, and left; twice.', "None", "I sent a letter, text, and card."]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\r\n\r\n".join(LINES)),
        ("a.txt", "Title\n" + format_csv([("Text", "id"), *((line, 1) for line in LINES)], delimiter="\t")),
        ("a.csv", format_csv([[line] for line in LINES])),
        ("a.csv", format_csv([["Scenario"], *([line] for line in LINES)], delimiter=";")),
        ("a.csv", format_csv([("id", "text", "label"), *((1, line, "") for line in LINES)])),
        ("a.jsonl", "\n".join(json.dumps({"review": line}) for line in LINES)),
    ],
)
def test_stream_rows_preserves_text_and_order(tmp_path, name, content):
    chunks = list(stream_rows(write_file(tmp_path / name, content), ["scenario"], chunk_size=2))
    assert chunks == [[{"scenario": line} for line in chunk_lines] for chunk_lines in (LINES[:2], LINES[2:])]


@pytest.mark.parametrize(
    ("content", "fields", "expected"),
    [
        ("review\nI lied.\n", ["text"], "may be a column name"),
        ("number,review\n1,I lied.\n", ["text"], 'Add a header row that has "text"'),
        ("scenario\nCan you?\n", ["scenario", "excuse"], 'no column "excuse"'),
        ("text\n", ["text"], "no rows"),
    ],
)
def test_stream_rows_rejects_ambiguous_input(tmp_path, content, fields, expected):
    assert expected in capture_input_error(list, stream_rows(write_file(tmp_path / "a.csv", content), fields))


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "txt"])
def test_stream_rows_peak_memory_is_independent_of_file_size(tmp_path, suffix):
    def measure_peak_memory(row_count):
        line = json.dumps({"text": "word " * 40}) if suffix == "jsonl" else "word " * 40
        path = write_file(
            tmp_path / f"a.{suffix}", ("text\n" if suffix == "csv" else "") + f"{line}\n" * row_count
        )
        tracemalloc.start()
        assert sum(map(len, stream_rows(path, ["text"], chunk_size=200))) == row_count
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    measure_peak_memory(10)
    assert measure_peak_memory(10_000) < 1.5 * measure_peak_memory(1_000)


def test_read_paraphrases_requires_one_paraphrase_per_text(tmp_path):
    rows = [
        ("Original", "Paraphrase"),
        ("I lied. ", "I told a lie."),
        ("None", "Nothing"),
        ("None", "Nothing"),
    ]
    path = write_file(tmp_path / "p.csv", format_csv(rows, delimiter=";"), "utf-8-sig")
    assert read_paraphrases(path) == {"I lied.": "I told a lie.", "None": "Nothing"}
    write_file(path, format_csv([*rows, ("None", "Not one")]))
    assert "line 5" in capture_input_error(read_paraphrases, path)


def test_load_tasks_reports_no_code_page_for_ascii_file(tmp_path):
    path = tmp_path / "kindness.csv"
    path.write_text("text,label\n" + "".join(f"Act number {row},{row % 2}\n" for row in range(40)))
    (task,) = load_tasks(path, download_dir=tmp_path)
    assert not any("read as" in note for note in task.notes)
