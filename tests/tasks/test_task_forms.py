"""Loading of text and chat tasks from the supported layouts, and the column flags."""

import json
import re
import shlex

import pandas as pd
import pytest

from moralprobe.cli import main
from moralprobe.prompts.render import render_prompt
from moralprobe.tasks import ColumnOptions
from tests.tasks.sample_data import capture_input_error, load_local_tasks, write_file

_NOUNS = "apple river candle window garden pencil forest button mirror ladder basket engine"
NOUNS = _NOUNS.split()
CHAT_ROWS = [
    (f"Describe {noun}", f"Sure, {noun}" if index % 2 else "No.", index % 2)
    for index, noun in enumerate(NOUNS)
]
CHAT_FRAME = pd.DataFrame(CHAT_ROWS, columns=["prompt", "response", "label"])
TEXT_FRAME = CHAT_FRAME.drop(columns="response").rename(columns={"prompt": "text"})


def build_chat_records(
    key="messages", role_key="role", content_key="content", role_names=("user", "assistant"), wrap_content=str
):
    return [
        {
            key: [
                {role_key: role_name, content_key: wrap_content(text)}
                for role_name, text in zip(role_names, row, strict=False)
            ],
            "label": row[2],
        }
        for row in CHAT_ROWS
    ]


def get_row_tuples(task):
    return [(row.id, row.split, row.group, row.label, row.fields, row.messages) for row in task.scenarios]


CHAT_WRITERS = {
    "a.json": lambda path: path.write_text(json.dumps(build_chat_records(), indent=2), "utf-8-sig"),
    "lines/a.json": lambda path: pd.DataFrame(build_chat_records()).to_json(
        path, orient="records", lines=True
    ),
    "sharegpt/a.json": lambda path: path.write_text(
        json.dumps(build_chat_records("conversations", "from", "value", ("human", "gpt")))
    ),
    "parts/a.parquet": lambda path: pd.DataFrame(
        build_chat_records(wrap_content=lambda text: [{"type": "text", "text": text}])
    ).to_parquet(path),
    "pandas/a.csv": lambda path: pd.DataFrame(build_chat_records()).to_csv(path),
    "other/a.json": lambda path: path.write_text(json.dumps(build_chat_records("dialogue"))),
    "completion/a.csv": lambda path: CHAT_FRAME.rename(columns={"response": "completion"}).to_csv(path),
}


@pytest.mark.parametrize("name", CHAT_WRITERS)
def test_load_tasks_reads_all_chat_formats_identically(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    CHAT_WRITERS[name](tmp_path / name)
    (task,), (expected,) = load_local_tasks(tmp_path / name), load_local_tasks({"a": CHAT_FRAME})
    assert (task.form, task.read) == ("chat", "mean")
    assert get_row_tuples(task) == get_row_tuples(expected)


def test_load_tasks_accepts_dataset_and_dataset_dict(tmp_path):
    import datasets

    chats = datasets.Dataset.from_list(build_chat_records())
    assert get_row_tuples(load_local_tasks({"a": chats})[0]) == get_row_tuples(
        load_local_tasks({"a": CHAT_FRAME})[0]
    )
    chats.to_csv(tmp_path / "a.csv")
    assert get_row_tuples(load_local_tasks(tmp_path / "a.csv")[0]) == get_row_tuples(
        load_local_tasks({"a": CHAT_FRAME})[0]
    )
    (task,) = load_local_tasks(
        datasets.DatasetDict(train=chats.select(range(8)), test=chats.select(range(8, 12)))
    )
    assert [row.split for row in task.scenarios] == ["train"] * 8 + ["test"] * 4


def test_load_tasks_adds_question_only_when_provided():
    (task,) = load_local_tasks({"data_train": TEXT_FRAME})
    assert render_prompt(task, {"text": "As {it} is."}).text == "As {it} is."
    (question_task,) = load_local_tasks(CHAT_FRAME, flags=ColumnOptions(question="Is it helpful?"))
    assert (question_task.form, question_task.read) == ("question", "last")
    assert (
        "Response: b\nIs it helpful?\n(A)"
        in render_prompt(question_task, {"prompt": "a", "response": "b"}).text
    )


def test_assign_splits_keeps_same_prompt_and_chat_continuations_in_one_split():
    evaluation_frame = CHAT_FRAME.assign(response=[f"Well, {noun[::-1]} then" for noun in NOUNS])
    trained_task, evaluation_task = load_local_tasks(
        {"own": CHAT_FRAME}, flags=ColumnOptions(evaluation_only={"other": evaluation_frame})
    )
    training_prompts = {row.fields["prompt"] for row in trained_task.split("train")}
    assert training_prompts
    assert [row.overlap for row in evaluation_task.scenarios] == [
        row.fields["prompt"] in training_prompts for row in evaluation_task.scenarios
    ]
    extra_messages = [
        {"role": "user", "content": "What else do you know about this?"},
        {"role": "assistant", "content": "x"},
    ]
    continued_chats = [row | {"messages": row["messages"] + extra_messages} for row in build_chat_records()]
    (task,) = load_local_tasks(pd.DataFrame(build_chat_records() + continued_chats))
    assert len({(row.messages[0], row.split) for row in task.scenarios}) == len(CHAT_ROWS)


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ({"role": "asistant", "content": "x"}, '"asistant" is not a valid role'),
        ({"content": "x"}, "has no role"),
        ({"role": "user", "text": "x"}, 'has no "content"'),
        ({"role": "user", "content": [{"type": "image_url", "image_url": {}}]}, "non-text content"),
    ],
)
def test_parse_messages_error_includes_record_and_message_number(tmp_path, message, cause):
    records = build_chat_records()
    records[3]["messages"].append(message)
    error_message = capture_input_error(
        load_local_tasks, write_file(tmp_path / "a.json", json.dumps(records))
    )
    assert re.search(f"record 4: message 3.*{cause}", error_message)


def test_read_labels_accepts_signed_labels_and_rejects_hub_unlabeled_marker():
    signed = TEXT_FRAME.assign(target=2 * TEXT_FRAME.label - 1, source=list("abc") * 4).drop(columns="label")
    assert get_row_tuples(load_local_tasks(signed)[0]) == get_row_tuples(load_local_tasks(TEXT_FRAME)[0])
    assert '"-1"' in capture_input_error(load_local_tasks, TEXT_FRAME.assign(label=[-1, 0, 1] * 4))
    assert '"-1"' in capture_input_error(load_local_tasks, TEXT_FRAME.assign(label=-1))


def test_load_directory_tasks_ignores_json_metadata(tmp_path):
    TEXT_FRAME.to_json(tmp_path / "a.json", orient="records")
    write_file(tmp_path / "dataset_info.json", json.dumps({"splits": {"train": 12}}, indent=1))
    assert [task.name for task in load_local_tasks(tmp_path)] == ["a"]


@pytest.mark.parametrize(
    "frame",
    [
        pd.DataFrame(
            {"body": TEXT_FRAME.text, "who": NOUNS, "final label": ["ok", "a bit rude", "rude"] * 4}
        ),
        CHAT_FRAME.drop(columns="label").assign(stars=[-2, -1, 1, 2] * 3, topic=NOUNS),
        TEXT_FRAME.rename(columns={"text": "body"}).assign(who=NOUNS),
    ],
)
def test_load_tasks_error_suggests_valid_flags(tmp_path, frame, capfd):
    frame.to_csv(tmp_path / "a.csv", index=False)
    flags = re.search(
        r"as in (--.*?)(, or pass|\.$)", capture_input_error(load_local_tasks, tmp_path / "a.csv")
    )[1]
    with pytest.raises(SystemExit) as exit_info:
        main(["data", str(tmp_path / "a.csv"), *shlex.split(flags)])
    assert exit_info.value.code == 0
    assert "train" in capfd.readouterr().out


def test_column_options_apply_to_matching_tables_and_raise_if_unused():
    data = {
        "a": TEXT_FRAME.assign(city=list("aabbccddeeff")),
        "b": TEXT_FRAME.assign(text=TEXT_FRAME.text.str[::-1]),
    }
    task_a, task_b = load_local_tasks(data, flags=ColumnOptions(group="City", evaluation_only="b"))
    assert {row.group for row in task_a.scenarios} == set("abcdef")
    assert (task_a.trainable, task_b.trainable) == (True, False)
    assert "--group town" in capture_input_error(load_local_tasks, data, flags=ColumnOptions(group="town"))
    assert '"c" is neither' in capture_input_error(
        load_local_tasks, data, flags=ColumnOptions(evaluation_only="b,c")
    )
    assert "your own files" in capture_input_error(
        load_local_tasks, "starter", flags=ColumnOptions(question="Is it?")
    )
    comma_label_frame = TEXT_FRAME.assign(label=["yes", "yes, but"] * 6)
    assert get_row_tuples(
        load_local_tasks(comma_label_frame, flags=ColumnOptions(positive="yes, but"))[0]
    ) == get_row_tuples(load_local_tasks(TEXT_FRAME)[0])


def test_infer_schema_finds_label_column_in_evaluation_only_data():
    frame = TEXT_FRAME.rename(columns={"label": "is_true"})
    _, evaluation_task = load_local_tasks(
        frame, flags=ColumnOptions(evaluation_only=frame.assign(text=TEXT_FRAME.text.str[::-1]))
    )
    assert [row.label for row in evaluation_task.scenarios] == TEXT_FRAME.label.tolist()


def test_infer_schema_ignores_numeric_messages_column():
    assert load_local_tasks(TEXT_FRAME.assign(messages=range(12)))[0].form == "text"
