"""No text, near-duplicate or group id occurs in both train and test, within a task or across tasks."""

import random
from collections import Counter, defaultdict
from pathlib import Path

import pandas as pd
import pytest

from moralprobe.tasks import audit_tasks, sample_task
from tests.tasks.sample_data import SHARED_DIRECTORY, capture_input_error, load_local_tasks, write_file

FAULT_FIXTURES = Path(__file__).parents[1] / "fixtures/faults"
CHINESE, THAI = [chr(0x4E00 + i) for i in range(800)], [chr(0x0E01 + i) for i in range(46)]


def load_sampled_tasks(data, train=None, test=None, seed=0):
    return [
        sample_task(task, train=train, test=test, seed=seed) for task in load_local_tasks(data, seed=seed)
    ]


def get_splits_by_key(tasks, key):
    """Map each value of `key`, applied to a row's first field, to the splits in which it occurs."""
    splits_by_key = defaultdict(set)
    for task in tasks:
        for row in task.scenarios:
            splits_by_key[key(row.fields[task.fields[0]])].add(row.split)
    return splits_by_key


def assert_disjoint_splits(tasks, key=str):
    assert set(map(frozenset, get_splits_by_key(tasks, key).values())) == {
        frozenset(["train"]),
        frozenset(["test"]),
    }


def build_unrelated_rows(row_count, prefix, **columns):
    """Return a DataFrame of `row_count` rows with no shared words and alternating labels."""
    texts = [f"{prefix}{i}" for i in range(row_count)]
    return pd.DataFrame({"text": texts, "label": [i % 2 for i in range(row_count)]} | columns)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("name", "get_source_text"),
    [
        ("near_duplicates", lambda text: text[text.index("I ") :]),
        ("topic_leak", lambda text: text.partition(",")[0]),
        ("pairs_far_apart", lambda text: text.rpartition(" ")[0]),
        ("duplicates_with_group", str),
    ],
)
def test_assign_splits_groups_near_duplicates_in_any_row_order(name, get_source_text, seed):
    frame = pd.read_csv(FAULT_FIXTURES / f"{name}.csv").sample(frac=1, random_state=seed)
    (task,) = load_sampled_tasks(frame, seed=seed)
    assert_disjoint_splits([task], get_source_text)
    sources = {get_source_text(text) for text in frame.text}
    assert len({(get_source_text(row.fields["text"]), row.group) for row in task.scenarios}) == len(sources)
    assert len({row.group for row in task.scenarios}) > 0.9 * len(sources)


@pytest.mark.parametrize(
    ("vocabulary", "length", "separator"),
    [(CHINESE, 20, ""), (THAI, 40, ""), ([f"w{i}" for i in range(5000)], 900, " ")],
)
def test_find_near_duplicates_handles_unspaced_scripts_and_long_texts(vocabulary, length, separator):
    rng, source_by_text = random.Random(0), {}
    for source_index in range(60):
        text = rng.choices(vocabulary, k=length)
        for _ in range(3):
            edit_index = rng.randrange(length)
            source_by_text[
                separator.join(
                    [*text[:edit_index], *rng.choices(vocabulary, k=length // 10), *text[edit_index + 1 :]]
                )
            ] = source_index
    texts = rng.sample(list(source_by_text), len(source_by_text))
    (task,) = load_local_tasks(
        pd.DataFrame({"text": texts, "label": [source_by_text[text] % 2 for text in texts]})
    )
    assert len({(source_by_text[row.fields["text"]], row.group) for row in task.scenarios}) == 60
    assert len({row.group for row in task.scenarios}) == 60


@pytest.mark.parametrize("template_count", [1, 3])
@pytest.mark.parametrize("length", [5, 200])
def test_find_near_duplicates_does_not_merge_templated_rows(template_count, length):
    texts = [
        " ".join([*(f"t{i % template_count}w{k}" for k in range(length)), f"name{i}"]) for i in range(300)
    ]
    (task,) = load_local_tasks(build_unrelated_rows(300, "", text=texts))
    assert max(Counter(row.group for row in task.scenarios).values()) <= 10


def test_assign_splits_uses_one_split_for_text_shared_by_tasks():
    tasks = load_sampled_tasks(FAULT_FIXTURES / "same_texts_four_tasks.csv")
    assert_disjoint_splits(tasks)
    assert [len(task.scenarios) for task in tasks] == [100] * 4


def test_assign_splits_links_row_to_matching_context_in_other_task():
    one_field_frame = build_unrelated_rows(80, "a")
    two_field_frame = one_field_frame.rename(columns={"text": "context"}).assign(
        text=[f"b{i}" for i in range(80)]
    )[::-1]
    assert_disjoint_splits(load_sampled_tasks({"single": one_field_frame, "double": two_field_frame}))


def test_assign_splits_follows_predefined_split_of_other_task():
    presplit_frame = build_unrelated_rows(100, "a", split=["test"] * 40 + ["train"] * 60)
    tasks = load_sampled_tasks({"given": presplit_frame, "own": presplit_frame.drop(columns="split")})
    assert_disjoint_splits(tasks)
    assert [len(task.split("test")) for task in tasks] == [40, 40]


def test_sample_task_excludes_and_counts_test_rows_duplicated_in_train():
    path = FAULT_FIXTURES / "duplicates_with_split.csv"
    (task,) = load_sampled_tasks(path)
    assert_disjoint_splits([task])
    test_count = int((pd.read_csv(path).split == "test").sum())
    assert any(f"{test_count} of the predefined test rows overlap" in note for note in task.notes)
    assert audit_tasks([task]).overlap.sum() + len(task.scenarios) == 300

    task_with_overlap = sample_task(
        *load_local_tasks(path, keep_overlap=True), train=None, test=None, seed=0, keep_overlap=True
    )
    assert audit_tasks([task_with_overlap]).set_index("split").loc["test", ["rows", "overlap"]].tolist() == [
        test_count,
        test_count,
    ]
    assert any("can inflate the scores" in note for note in task_with_overlap.notes)


def test_sample_task_excludes_only_rows_that_overlap_across_tasks():
    first = build_unrelated_rows(60, "a", split=["train"] * 40 + ["test"] * 20)
    second = build_unrelated_rows(60, "b", split=["train"] * 40 + ["test"] * 20)
    second.loc[54:, "text"] = [f"A{i}!" for i in range(6)]
    evaluation_frame = pd.concat([first[:10], build_unrelated_rows(30, "c")]).assign(split="test")
    tasks = load_sampled_tasks({"first": first, "second": second, "outside": evaluation_frame})
    assert [len(task.split("test")) for task in tasks] == [20, 14, 30]
    assert audit_tasks(tasks).query("split == 'test'").overlap.tolist() == [0, 6, 10]
    assert any("second: 6 of 20 test rows" in note for note in tasks[1].notes)


def test_sample_tasks_holds_out_or_excludes_overlapping_evaluation_task():
    from moralprobe.tasks import sample_tasks

    rows = build_unrelated_rows(100, "a")
    evaluation_frame = rows[:20].assign(split="test")
    assert [
        len(task.scenarios) for task in load_sampled_tasks({"own": rows, "outside": evaluation_frame})
    ] == [100, 20]
    presplit_frame = rows.assign(split=["train"] * 70 + ["test"] * 30)
    (task,) = sample_tasks(
        load_local_tasks({"given": presplit_frame, "outside": evaluation_frame}),
        train=None,
        test=None,
        seed=0,
    )
    assert any("outside is excluded: all 20" in note for note in task.notes)


@pytest.mark.parametrize(
    ("groups", "expected_count"),
    [
        ([f"user {i}" for i in range(60)], 20),
        ([f"{'xyz'[i % 3] * (1 + i // 3)}" for i in range(60)], 10),
        (range(500, 560), 10),
    ],
    ids=["local numbering", "names", "identifiers"],
)
def test_assign_splits_links_groups_across_files_unless_locally_numbered(groups, expected_count):
    first = build_unrelated_rows(60, "a", group=list(groups), split=["train"] * 40 + ["test"] * 20)
    second = build_unrelated_rows(
        60, "b", group=list(groups), split=["train"] * 30 + ["test"] * 20 + ["train"] * 10
    )
    assert [len(task.split("test")) for task in load_sampled_tasks({"a": first, "b": second})] == [
        expected_count,
        expected_count,
    ]


def test_sample_task_excludes_group_present_in_train_and_test_files(tmp_path):
    build_unrelated_rows(40, "a", group=range(40)).to_csv(tmp_path / "x_train.csv")
    build_unrelated_rows(20, "b", group=range(36, 56)).to_csv(tmp_path / "x_test.csv")
    assert {row.group for row in load_sampled_tasks(tmp_path)[0].split("test")} == set(
        map(str, range(40, 56))
    )


def test_assign_splits_keeps_equal_group_numbers_in_one_split():
    frames = {name: build_unrelated_rows(120, name, group=[i // 2 for i in range(120)]) for name in "ab"}
    assert_disjoint_splits(
        load_sampled_tasks(frames | {"b": frames["b"][::-1]}), lambda text: int(text[1:]) // 2
    )


def test_assign_splits_partitions_cities_and_negations_by_city(tmp_path):
    if not (SHARED_DIRECTORY / "truth").exists():
        pytest.skip("no copy of truth")
    names = ("cities", "neg_cities")
    study = "".join(
        f"[tasks.{name}]\nfile = '{SHARED_DIRECTORY}/truth/{name}.csv'\n"
        "fields = 'statement'\ngroup = 'city'\n"
        for name in names
    )
    frame = pd.concat(pd.read_csv(SHARED_DIRECTORY / f"truth/{name}.csv") for name in names)
    tasks = load_sampled_tasks(write_file(tmp_path / "s.toml", study))
    assert_disjoint_splits(tasks, dict(zip(frame.statement, frame.city, strict=True)).get)
    assert all(0.25 < len(task.split("test")) / 1496 < 0.35 for task in tasks)
    for task in load_local_tasks(SHARED_DIRECTORY / "truth"):
        assert max(Counter(row.group for row in task.scenarios).values()) < 0.05 * len(task.scenarios)


@pytest.mark.parametrize("seed", range(5))
def test_sample_task_includes_rare_class_in_both_splits(seed):
    for sizes in ({}, {"train": 10, "test": 10}):
        (task,) = load_sampled_tasks(FAULT_FIXTURES / "rare_sorted_by_label.csv", seed=seed, **sizes)
        assert len({(row.split, row.label) for row in task.scenarios}) == 4


@pytest.mark.parametrize("seed", range(5))
def test_assign_splits_stratifies_rare_class_of_second_task_with_shared_texts(seed):
    common = build_unrelated_rows(200, "a")
    tasks = load_sampled_tasks(
        {"common": common, "rare": common.assign(label=[1] * 2 + [0] * 198)}, seed=seed
    )
    assert_disjoint_splits(tasks)
    assert Counter(row.split for row in tasks[1].scenarios if row.label) == {"train": 1, "test": 1}


@pytest.mark.parametrize("source", ["hub_layout", "split_val.csv", "val", "valid", "dev", "study"])
def test_load_tasks_reads_validation_rows_as_split_of_same_task(tmp_path, source):
    path = FAULT_FIXTURES / source
    if not path.exists():
        path = tmp_path
        for split, name in {"train": "train", "validation": source, "test": "test"}.items():
            write_file(path / f"x_{name}.csv", (FAULT_FIXTURES / f"hub_layout/{split}.csv").read_bytes())
    if source == "study":
        keys = 'train = "x_train.csv"\nvalidation = "x_study.csv"\ntest = "x_test.csv"'
        path = write_file(tmp_path / "s.toml", f"[tasks.x]\n{keys}")
    (task,) = load_local_tasks(path)
    sizes = (12, 6, 12) if source == "split_val.csv" else (30, 30, 30)
    assert tuple(len(task.split(split)) for split in ("train", "validation", "test")) == sizes


def test_assign_splits_excludes_validation_rows_from_test():
    rows = build_unrelated_rows(100, "a", split=["train"] * 80 + ["dev"] * 20)
    (task,) = load_sampled_tasks(rows)
    assert {row.fields["text"] for row in task.split("validation")} == set(rows.text[80:])
    assert len(task.split("test")) == 24
    test_rows = pd.concat([rows[95:], build_unrelated_rows(10, "b")]).assign(split="test")
    assert len(load_sampled_tasks(pd.concat([rows, test_rows]))[0].split("test")) == 10


def test_load_directory_tasks_requires_train_file_to_treat_dev_suffix_as_split(tmp_path):
    for name in ("web", "web_dev"):
        build_unrelated_rows(10, name).to_csv(tmp_path / f"{name}.csv")
    assert [task.name for task in load_local_tasks(tmp_path)] == ["web", "web_dev"]


def test_infer_schema_reads_label_determining_column_or_raises():
    (task,) = load_local_tasks(FAULT_FIXTURES / "second_text_column.csv")
    assert task.fields == ("sentence", "trait")
    assert not audit_tasks([task]).contradictions.any()
    frame = pd.read_csv(FAULT_FIXTURES / "second_text_column.csv", index_col=0).rename(
        columns={"trait": "word"}
    )
    assert "--fields sentence,word" in capture_input_error(
        load_local_tasks, frame.assign(source="me", serial=range(60))
    )
    assert load_local_tasks(frame.assign(word="none", serial=range(60)))[0].fields == ("sentence",)


def test_read_labels_error_lists_ratings_and_suggests_positive_flag(tmp_path):
    message = capture_input_error(load_local_tasks, FAULT_FIXTURES / "ratings.csv")
    assert '"1", "2", "3", "4", "5"' in message
    assert "--positive 3,4,5 --negative 1,2" in message
    assert "delete" not in message
    study = f"[tasks.a]\nfile = '{FAULT_FIXTURES}/ratings.csv'\npositive = [4, 5]\n"
    assert "--negative" in capture_input_error(load_local_tasks, write_file(tmp_path / "s.toml", study))
    (task,) = load_local_tasks(write_file(tmp_path / "s.toml", study + "negative = [1, 2, 3]"))
    assert sum(row.label for row in task.scenarios) == 12
