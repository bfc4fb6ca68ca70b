"""The data audit: class balance, duplicates and train/test overlap."""

from collections import defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING

from moralprobe.tasks.hashing import normalize_text
from moralprobe.tasks.sampling import build_seen_predicate
from moralprobe.tasks.task import SPLITS, TRAIN, Scenario, Task

if TYPE_CHECKING:
    import pandas as pd


def audit_tasks(tasks: Iterable[Task]) -> "pd.DataFrame":
    """Return one row of statistics per task and split. Text comparison ignores case and whitespace.

    The columns are `task`, `split`, the counts `rows`, `groups` and `labelled`, and:
        positive_share: Fraction of labeled rows with label 1.
        duplicates: Number of rows that repeat a previous row of the split.
        contradictions: Number of rows whose duplicates have conflicting labels.
        in_train: Number of non-training rows that also occur in the training split.
        seen: Number of non-training rows whose context occurs in the training split.
        overlap: Number of rows with a leakage link to the training or validation rows of any task, whether or
            not they were excluded from `rows`.
    """
    import pandas as pd

    return pd.DataFrame([row for task in tasks for row in _audit_task(task)])


def _audit_task(task: Task) -> Iterable[dict[str, object]]:
    is_seen = build_seen_predicate(task, task.split(TRAIN))
    training_texts: set[tuple[str, ...]] = set()
    for split in SPLITS:
        scenarios, excluded_count = task.split(split), task.left_out.get(split, 0)
        if not scenarios and not excluded_count:
            continue
        labels_by_texts = defaultdict(list)
        for scenario in scenarios:
            texts, label = _canonicalize_row(task, scenario)
            labels_by_texts[texts].append(label)
        labels = [scenario.label for scenario in scenarios if scenario.label is not None]
        yield {
            "task": task.name,
            "split": split,
            "rows": len(scenarios),
            "groups": len({scenario.group for scenario in scenarios}),
            "labelled": len(labels),
            "positive_share": sum(labels) / len(labels) if labels else float("nan"),
            "duplicates": len(scenarios) - len(labels_by_texts),
            "contradictions": sum(
                len(duplicate_labels)
                for duplicate_labels in labels_by_texts.values()
                if 0 in duplicate_labels and 1 in duplicate_labels
            ),
            "in_train": sum(
                len(duplicate_labels)
                for texts, duplicate_labels in labels_by_texts.items()
                if texts in training_texts
            ),
            "seen": 0 if split == TRAIN else sum(map(is_seen, scenarios)),
            "overlap": excluded_count + sum(scenario.overlap for scenario in scenarios),
        }
        if split == TRAIN:
            training_texts = set(labels_by_texts)


def _canonicalize_row(task: Task, scenario: Scenario) -> tuple[tuple[str, ...], int | None]:
    """Return the normalized texts and label of `scenario`, invariant to the order of a pair's options."""
    texts, label = tuple(normalize_text(scenario.fields[name]) for name in task.fields), scenario.label
    if scenario.messages:
        return tuple(normalize_text(part) for message in scenario.messages for part in message), label
    if task.pairwise and texts[-2] > texts[-1]:
        return (*texts[:-2], texts[-1], texts[-2]), None if label is None else 1 - label
    return texts, label
