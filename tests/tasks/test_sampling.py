"""Sampling and splitting never separate the rows of a group."""

from collections import Counter

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from moralprobe.tasks import Scenario, Task, Template, sample_groups, sample_task
from moralprobe.tasks.grouping import find_groups
from tests.tasks.sample_data import capture_input_error, load_local_tasks


def build_scenarios(groups, split="train", kind=lambda group: ""):
    return [
        Scenario(f"{split}{i}", "t", split, str(group), i % 2, {"text": f"case {group}"}, kind(group))
        for i, group in enumerate(groups)
    ]


def build_text_task(scenarios):
    return Task("t", ("text",), (Template("{text}", "Well?"),), tuple(scenarios))


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 20), max_size=60), st.integers(0, 40), st.integers(0, 30), st.integers(0, 9))
def test_sample_groups_returns_complete_groups_nested_and_in_order(groups, small_count, extra_count, seed):
    scenarios = build_scenarios(groups, kind=lambda group: "ab"[group % 2])
    small_sample, large_sample = (
        sample_groups(scenarios, size, seed=seed) for size in (small_count, small_count + extra_count)
    )
    sampled_groups = {scenario.group for scenario in small_sample}
    assert list(small_sample) == [scenario for scenario in scenarios if scenario.group in sampled_groups]
    assert all(scenario in large_sample for scenario in small_sample)
    assert (
        min(small_count, len(groups))
        <= len(small_sample)
        < small_count + max(Counter(groups).values(), default=1)
    )


def test_sample_groups_stratifies_by_kind_and_depends_on_seed():
    scenarios = build_scenarios(range(1000), kind=lambda group: "short" if group < 700 else "long")
    samples = [sample_groups(scenarios, 100, seed=seed) for seed in range(2)]
    assert all(
        Counter(scenario.kind for scenario in sample) == {"short": 70, "long": 30} for sample in samples
    )
    assert samples[0] != samples[1]


def test_sample_task_samples_splits_independently_and_marks_seen_rows():
    task = build_text_task(
        scenario
        for split in ("train", "test", "test_hard")
        for scenario in build_scenarios(range(1000), split)
    )
    sample = sample_task(task, train=200, test=100, seed=0)
    sampled_groups = {scenario.group for scenario in sample.split("train")}
    assert Counter(scenario.split for scenario in sample.scenarios) == {
        "train": 200,
        "test": 100,
        "test_hard": 100,
    }
    assert all(
        scenario.seen == (scenario.group in sampled_groups)
        for scenario in sample.split("test") + sample.split("test_hard")
    )
    assert 8 < sum(scenario.seen for scenario in sample.split("test")) < 35


def test_sample_task_short_only_excludes_long_rows():
    kinds = ("short", "short", "long", "")
    task = build_text_task(
        scenario
        for split in ("train", "test")
        for scenario in build_scenarios(range(40), split, lambda group: kinds[group % 4])
    )
    sample = sample_task(task, train=None, test=None, seed=0, short_only=True)
    assert Counter(scenario.kind for scenario in sample.scenarios) == {"short": 40, "": 20}


def test_sample_task_rejects_single_class_split_unless_evaluation_only():
    task = build_text_task(build_scenarios(range(10)) + build_scenarios([10], "test"))
    assert "Add rows of both classes" in capture_input_error(sample_task, task, train=None, test=None, seed=0)
    assert "Increase the sample size" in capture_input_error(sample_task, task, train=1, test=None, seed=0)
    assert "1 or more" in capture_input_error(sample_task, task, train=0, test=None, seed=0)
    assert (
        len(sample_task(build_text_task(build_scenarios([1], "test")), train=5, test=5, seed=0).scenarios)
        == 1
    )


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("size", [8, 40, 1000])
def test_assign_splits_stratifies_file_sorted_by_label(size, seed):
    frame = pd.DataFrame({"text": [f"w{i}" for i in range(size)], "label": sorted([0, 1] * (size // 2))})
    (task,) = load_local_tasks(frame, seed=seed)
    assert len({(scenario.split, scenario.label) for scenario in task.scenarios}) == 4
    assert len(task.split("test")) / size == pytest.approx(0.3, abs=max(0.02, 1 / size))
    assert any(f"{size:,} rows were split" in note for note in task.notes)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("pair_count", [10, 300])
def test_assign_splits_keeps_adjacent_contrast_pairs_in_one_split(pair_count, seed):
    texts = [
        f"I {verb} the thing{i} at place{i}" for i in range(pair_count) for verb in ("returned", "stole")
    ]
    (task,) = load_local_tasks(pd.DataFrame({"text": texts, "label": [1, 0] * pair_count}), seed=seed)
    assert (
        len({(scenario.fields["text"].split()[-1], scenario.split) for scenario in task.scenarios})
        == pair_count
    )


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 30)), min_size=1, max_size=30))
def test_find_groups_linked_matches_connected_components(edges):
    graph = coo_array(([1] * len(edges), tuple(zip(*edges, strict=True))), shape=(31, 31))
    component = connected_components(graph, directed=False)[1]
    expected = [component[first] for first, _ in edges]
    groups = find_groups([list(map(str, edge)) for edge in edges], "linked", split="train")
    assert len(set(groups)) == len(set(expected)) == len(set(zip(groups, expected, strict=True)))
