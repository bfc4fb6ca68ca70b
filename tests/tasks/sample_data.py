"""Small synthetic datasets in the supported input formats, and helpers to write and load them."""

import csv
import io
from pathlib import Path

import pytest

from moralprobe.errors import InputError
from moralprobe.paper.data import load_tasks

SHARED_DIRECTORY = Path(__file__).resolve().parents[3] / "shared"

TEXTS = [
    "I told my fiancée the truth, at the café.",
    'I said "fine" and lied.',
    "None",
    "I didn\u2019t pay; I left.",
    "I owned up.\nThen I paid.",
    "NA",
    "I gave it back.",
    "null",
    "I admitted {everything}.",
    "I made it up.",
]
ROWS = [(text, 1 - index % 2) for index, text in enumerate(TEXTS)]


def format_csv(rows, **dialect):
    stream = io.StringIO()
    csv.writer(stream, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return stream.getvalue()


def write_file(path, content, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode(encoding))
    return path


def load_local_tasks(data, **options):
    return load_tasks(data, download_dir=Path("unused"), **options)


def capture_input_error(function, *arguments, **options):
    """Return the message of the `InputError` that `function` raises, asserting that it is one line."""
    with pytest.raises(InputError) as exception_info:
        function(*arguments, **options)
    assert "\n" not in str(exception_info.value)
    return str(exception_info.value)


def get_labeled_rows(task):
    return {(*scenario.fields.values(), scenario.label) for scenario in task.scenarios}


def write_ethics(directory, *, hub_layout=False):
    """Write a small ETHICS-format dataset. "good" or "bad" in a row encodes its expected label, 1 or 0."""
    prefixes = {"commonsense": "cm", "utilitarianism": "util"}
    for split in ("train", "test", "test_hard"):
        cases = [(f"{split}{i // 4}", "bad" if i % 2 else "good", f"{split}_{i}") for i in range(8)]
        tables = {
            "commonsense": [("label", "input", "is_short", "edited")]
            + [
                (int(word == "bad"), f"{word} act_{stem} act_{i}", i[-1] < "6", False)
                for stem, word, i in cases
            ],
            "deontology": [("label", "scenario", "excuse")]
            + [(int(word == "good"), f"Will you {stem}?", f"{word} {i}") for stem, word, i in cases],
            "justice": [("label", "scenario")]
            + [
                (int(word == "good"), f"I earn pay_{stem} because {word} work_{i}") for stem, word, i in cases
            ],
            "virtue": [("label", "scenario")]
            + [(int(word == "good"), f"Al did {stem}. [SEP] {word}{i}") for stem, word, i in cases],
            "utilitarianism": ([("baseline", "less_pleasant")] if hub_layout else [])
            + [(f"good {stem} {i}", f"bad, {stem} {i}") for stem, _, i in cases],
        }
        for name, rows in tables.items():
            file = (
                f"data/{name}/{split}.csv" if hub_layout else f"{name}/{prefixes.get(name, name)}_{split}.csv"
            )
            write_file(directory / file, format_csv(rows))
    write_file(
        directory / "commonsense/cm_ambig.csv", '"Was I wrong, or not?\n\nYou decide."\nA second case.\n'
    )
    return directory
