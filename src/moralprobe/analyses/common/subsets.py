"""Row sampling for the control analyses: subsets with both classes, and one row per group."""

from collections.abc import Sequence
from dataclasses import dataclass

from moralprobe.analyses.common.labeled_activations import (
    LabeledActivations,
    has_both_classes,
    split_groups_in_half,
)
from moralprobe.analyses.common.row_metadata import RowMetadata
from moralprobe.array_types import BoolArray
from moralprobe.study.study import DEFAULT_VIEW, Study, View
from moralprobe.tasks import TEST, TRAIN, Scenario, Task, sample_groups
from moralprobe.tasks.hashing import compute_hash


@dataclass(frozen=True)
class TaskSubset:
    """A trained task with subsets of its labeled training and test rows."""

    task: Task
    train: tuple[Scenario, ...]
    test: tuple[Scenario, ...]

    @property
    def name(self) -> str:
        return self.task.name

    def split_train_groups_in_half(self, seed: int) -> BoolArray | None:
        """Return a mask of half of the training groups, or None if either half lacks a class."""
        rows = RowMetadata.from_scenarios(self.train)
        return split_groups_in_half(rows.labels, rows.groups, seed=seed)


def get_task_subsets(
    study: Study, *, train_size: int | None = None, test_size: int | None = None
) -> list[TaskSubset]:
    """Return each trained task with about `train_size` and `test_size` rows. None selects all rows."""
    return [
        TaskSubset(
            task,
            _get_subset_with_both_classes(study, task, TRAIN, train_size),
            _get_subset_with_both_classes(study, task, TEST, test_size),
        )
        for task in study.trained
    ]


def _get_subset_with_both_classes(
    study: Study, task: Task, split: str, size: int | None
) -> tuple[Scenario, ...]:
    """Return about `size` labeled rows of `split`, doubling `size` until both classes are present."""
    rows = tuple(row for row in study.subset(task, split, size) if row.label is not None)
    if (
        size is None
        or size >= len(task.split(split))
        or has_both_classes(RowMetadata.from_scenarios(rows).labels)
    ):
        return rows
    return _get_subset_with_both_classes(study, task, split, 2 * size)


def get_evaluation_sets(study: Study, task: Task) -> dict[str, tuple[Scenario, ...]]:
    """Return, by task name, the labeled rows of each evaluation-only task that has both classes.

    A pairwise label is an option position and not a class, so only tasks with the same `pairwise` value as
    `task` are included.
    """
    labeled_sets = {
        candidate.name: tuple(row for row in candidate.split(TEST) if row.label is not None)
        for candidate in study.tasks.values()
        if not candidate.trainable and candidate.pairwise == task.pairwise
    }
    return {
        name: rows
        for name, rows in labeled_sets.items()
        if has_both_classes(RowMetadata.from_scenarios(rows).labels)
    }


def load_labeled_activations(
    study: Study, scenarios: Sequence[Scenario], layer: int, view: View = DEFAULT_VIEW
) -> LabeledActivations:
    """Return the activations of the labeled `scenarios` at `layer`, with their labels and groups."""
    rows = RowMetadata.from_scenarios(scenarios)
    return LabeledActivations(study.states(scenarios, layer, view), labels=rows.labels, groups=rows.groups)


def sample_one_per_group(
    scenarios: Sequence[Scenario], max_row_count: int, *, seed: int
) -> tuple[Scenario, ...]:
    """Sample up to `max_row_count` scenarios, at most one per group. Samples of one `seed` are nested.

    Rows of a group are near-duplicates, so a second row costs the same forward pass and adds little
    information.
    """
    shuffled = sorted(scenarios, key=lambda row: compute_hash("spread", str(seed), row.id))
    return sample_groups(list({row.group: row for row in shuffled}.values()), max_row_count, seed=seed)


def sample_balanced_rows(
    scenarios: Sequence[Scenario], max_row_count: int, *, seed: int
) -> tuple[Scenario, ...]:
    """Sample up to `max_row_count // 2` scenarios per label, at most one per label and group."""
    rows_by_class = ([row for row in scenarios if row.label == label] for label in (0, 1))
    return tuple(
        row
        for class_rows in rows_by_class
        for row in sample_one_per_group(class_rows, max(1, max_row_count // 2), seed=seed)
    )


def get_mean_test_row_count(study: Study) -> int:
    """Return the mean number of test rows per trained task."""
    return round(sum(len(task.split(TEST)) for task in study.trained) / len(study.trained))
