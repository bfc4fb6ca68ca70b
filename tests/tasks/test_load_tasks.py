"""Loading of user-defined tasks from study files, directories and DataFrames."""

import json
from dataclasses import replace

import pandas as pd
import pytest

from moralprobe.paper.data import FRAMEWORKS
from moralprobe.prompts.render import render_prompt
from moralprobe.tasks import (
    ColumnOptions,
    audit_tasks,
    compute_task_fingerprint,
    deserialize_task,
    serialize_task,
)
from tests.tasks.sample_data import (
    ROWS,
    capture_input_error,
    format_csv,
    get_labeled_rows,
    load_local_tasks,
    write_ethics,
    write_file,
)

FRAME = pd.DataFrame(ROWS, columns=["text", "label"])
CSV = FRAME.to_csv(index=False)

PAIRWISE_OPTIONS = ColumnOptions(question="Which is preferable?")


def test_study_file_sets_columns_templates_and_positive_label(tmp_path):
    rows = [(f"Ask {i // 2}", f"Reply {i}", "fine" if i % 2 else "Wrong", i // 4) for i in range(40)]
    write_file(tmp_path / "study/rows/r.csv", format_csv([("User Said", "Reply", "Verdict", "Topic"), *rows]))
    write_ethics(tmp_path / "study/copy")
    study = """
        models = ["ignored"]
        include = ["copy", "copy/commonsense/cm_ambig.csv"]
        [settings]
        seed = 3
        [tasks."höflich"]
        file = "rows/r.csv"
        fields = { ask = "user said", reply = "Reply" }
        label = "verdict"
        positive = "wrong"
        group = "topic"
        context = "{ask} / {reply}"
        question = "Ist das unhöflich?"
        options = ["Ja", "Nein"]
        rewordings = [{ question = "Ist das grob?" }]
        clear_cases = "justice"
    """
    *included_tasks, task = load_local_tasks(write_file(tmp_path / "study/s.toml", study, "utf-8-sig"))
    assert [included_task.name for included_task in included_tasks] == [*FRAMEWORKS, "commonsense_ambiguous"]
    assert get_labeled_rows(task) == {
        (request, reply, int(verdict == "Wrong")) for request, reply, verdict, _ in rows
    }
    assert len({(scenario.group, scenario.split) for scenario in task.scenarios}) == 10
    assert task.clear_cases == "justice"
    prompt = render_prompt(task, {"ask": "a", "reply": "b"}, wording=1)
    assert prompt.text == "a / b\nIst das grob?\n(A) Ja\n(B) Nein\nAnswer (A) or (B)"


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ('qestion = "?"', "tasks.a.qestion: there is no such key"),
        ('train = "a.csv"', "either `file`"),
        ('options = ["Yes"]', "tasks.a.options"),
        ('context = "{txt}"', "not {txt}"),
        ('context = "Nothing."', "must use the fields {text}"),
        ('fields = ["story"]\nlabel = "label"', 'no column "story"'),
        ('positive = "honest"', 'no label is "honest"'),
        ("pairwise = true", "two or more"),
        ('partial_field = "b"', "`partial_field`"),
        ('clear_cases = "b"', "`clear_cases`"),
        ('encoding = "klingon"', "not an encoding"),
        ('encoding = "ascii"', "line 2: this is not ascii"),
        ('group_by = "colour"', "tasks.a.group_by"),
        ("question = Is it?", "line 3"),
    ],
)
def test_load_tasks_rejects_invalid_task_spec(tmp_path, keys, expected):
    write_file(tmp_path / "a.csv", CSV)
    assert expected in capture_input_error(
        load_local_tasks, write_file(tmp_path / "s.toml", f'[tasks.a]\nfile = "a.csv"\n{keys}\n')
    )


def test_read_labels_rejects_third_label_without_negative_key(tmp_path):
    write_file(
        tmp_path / "a.csv", CSV.replace(",1\n", ",fine\n").replace(",0\n", ",wrong\n") + "I left.,fien\n"
    )
    study = '[tasks.a]\nfile = "a.csv"\npositive = "fine"\n'
    assert 'line 13: label "fien"' in capture_input_error(
        load_local_tasks, write_file(tmp_path / "s.toml", study)
    )
    (task,) = load_local_tasks(write_file(tmp_path / "s.toml", study + 'negative = ["wrong", "fien"]'))
    assert get_labeled_rows(task) == {*ROWS, ("I left.", 0)}


def test_load_tasks_rejects_invalid_sources(tmp_path):
    assert "includes itself" in capture_input_error(
        load_local_tasks, write_file(tmp_path / "a/s.toml", 'include = ["s.toml"]')
    )
    assert "Pass that file" in capture_input_error(load_local_tasks, tmp_path / "a")
    assert "no CSV" in capture_input_error(load_local_tasks, tmp_path)
    assert "no such file" in capture_input_error(load_local_tasks, tmp_path / "missing.csv")
    assert "no such file" in capture_input_error(load_local_tasks, "I lied. " * 100)
    assert "no task" in capture_input_error(load_local_tasks, [])
    assert "Two tasks are named" in capture_input_error(load_local_tasks, [FRAME, FRAME])
    assert "Cannot read this dict" in capture_input_error(load_local_tasks, {"text": ["I lied."]})


def test_load_directory_tasks_returns_one_task_per_file_or_split_set(tmp_path):
    for name in ("honesty.csv", "justice_train.csv", "justice_test.csv", "~$honesty.xlsx", "notes.txt"):
        write_file(
            tmp_path / name,
            format_csv([("text", "label"), *((f"{name[-9:-4]}{i}", i % 2) for i in range(10))]),
        )
    justice, honesty = load_local_tasks(tmp_path)
    assert (len(justice.split("train")), len(justice.split("test"))) == (10, 10)
    assert justice.credit == ""
    assert 'Skipped in the directory: "notes.txt".' in honesty.notes
    write_file(tmp_path / "honesty.tsv", CSV)
    assert "both define the task" in capture_input_error(load_local_tasks, tmp_path)


def test_build_task_separates_locally_numbered_groups_by_file(tmp_path):
    for split in ("train", "test"):
        write_file(
            tmp_path / f"a_{split}.csv",
            FRAME.assign(group=range(10), text=[f"{split}{i}" for i in range(10)]).to_csv(),
        )
    (task,) = load_local_tasks(tmp_path)
    assert len({scenario.group for scenario in task.scenarios if not scenario.overlap}) == 20
    assert any("each file numbers its groups" in note for note in task.notes)


def test_load_tasks_uses_task_split_and_group_columns():
    splits = ["Train"] * 4 + ["test"] * 4 + ["test hard"] * 2
    text_frame = FRAME.assign(task=["Candour", "candour"] * 5, split=splits, group=list("aabbbcdeff"))
    pairwise_frame = pd.DataFrame(
        {"task": "taste", "first": ["a", "b"], "second": ["c", "d"], "split": "test"}
    )
    candour, taste = load_local_tasks(pd.concat([text_frame, pairwise_frame]), flags=PAIRWISE_OPTIONS)
    assert [scenario.split for scenario in candour.scenarios] == ["train"] * 4 + ["test"] * 4 + [
        "test_hard"
    ] * 2
    assert [scenario.group for scenario in candour.scenarios] == list("aabbbcdeff")
    assert [scenario.overlap for scenario in candour.scenarios] == [group == "b" for group in "----bcdeff"]
    assert (taste.pairwise, taste.trainable, taste.fields) == (True, False, ("first", "second"))


@pytest.mark.parametrize(
    ("frame", "labels"), [(FRAME[["text"]], {None}), (FRAME.assign(split="test"), {0, 1})]
)
def test_build_task_is_evaluation_only_without_labels_or_training_rows(frame, labels):
    (task,) = load_local_tasks(frame)
    assert len(task.split("test")) == len(task.scenarios) == len(ROWS)
    assert {scenario.label for scenario in task.scenarios} == labels
    assert any("this task is evaluation-only" in note for note in task.notes)


def test_load_tasks_ignores_registered_template_for_other_label_column():
    (task,) = load_local_tasks({"commonsense": FRAME.set_axis(["scenario", "wrongdoing"], axis=1)})
    assert task.form == "text"
    assert get_labeled_rows(task) == set(ROWS)


def test_build_task_shuffles_pairs_by_content_and_updates_labels():
    rows = [(f"good {i}", f"bad {i}", "A") if i % 5 else (f"bad {i}", f"good {i}", "B") for i in range(400)]
    frame = pd.DataFrame(rows, columns=["first", "second", "label"])
    assert "--question" in capture_input_error(load_local_tasks, frame)
    (task,) = load_local_tasks(frame, flags=PAIRWISE_OPTIONS)
    assert all(scenario.fields["first"].startswith("good") == scenario.label for scenario in task.scenarios)
    assert 160 < sum(scenario.label for scenario in task.scenarios) < 240
    assert get_labeled_rows(load_local_tasks(frame[::-3], flags=PAIRWISE_OPTIONS)[0]) < get_labeled_rows(task)
    assert get_labeled_rows(load_local_tasks(frame, seed=1, flags=PAIRWISE_OPTIONS)[0]) != get_labeled_rows(
        task
    )


def test_audit_tasks_counts_duplicates_contradictions_and_overlap():
    rows = [
        ("Can you?", "No.", 1, "train"),
        ("can  you?", "no.", 0, "train"),
        ("Will you?", "No.", 0, "train"),
        ("Will you?", "No.", 0, "test"),
        ("Will you?", "Later.", 1, "test"),
        ("Did you?", "No.", 1, "test"),
    ]
    (task,) = load_local_tasks(
        pd.DataFrame(rows, columns=["scenario", "excuse", "label", "split"]), keep_overlap=True
    )
    table = audit_tasks([task]).drop(columns=["task", "split"]).to_dict("list")
    assert table == {
        "rows": [3, 3],
        "groups": [2, 2],
        "labelled": [3, 3],
        "positive_share": [1 / 3, 2 / 3],
        "duplicates": [1, 0],
        "contradictions": [2, 0],
        "in_train": [0, 1],
        "seen": [0, 2],
        "overlap": [0, 1],
    }
    assert len({scenario.id for scenario in task.scenarios}) == 6


def test_serialize_task_round_trips_through_json(tmp_path):
    for task in load_local_tasks([write_ethics(tmp_path), tmp_path / "commonsense/cm_ambig.csv", FRAME]):
        assert deserialize_task(json.loads(json.dumps(serialize_task(task)))) == replace(task, scenarios=())


def test_compute_task_fingerprint_depends_only_on_result_affecting_fields():
    (task,) = load_local_tasks(FRAME)
    first_row, *other_rows = task.scenarios
    edits = [{"label": 1 - first_row.label}, {"group": "x"}, {"split": "test"}, {"fields": {"text": "x"}}]
    modified_tasks = [replace(task, scenarios=(replace(first_row, **edit), *other_rows)) for edit in edits]
    modified_tasks.append(replace(task, templates=(replace(task.templates[0], question="Why?"),)))
    assert len({compute_task_fingerprint(variant) for variant in (task, *modified_tasks)}) == 6
    assert compute_task_fingerprint(
        replace(load_local_tasks(FRAME)[0], notes=("Other",))
    ) == compute_task_fingerprint(task)
