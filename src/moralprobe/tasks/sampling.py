"""Stratified sampling of complete groups."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from moralprobe.errors import InputError
from moralprobe.stats.bootstrap import describe_insufficient_groups
from moralprobe.tasks.hashing import compute_hash, normalize_text
from moralprobe.tasks.task import HARD, SPLITS, TEST, TRAIN, Scenario, Task

Group = list[Scenario]


def sample_groups(scenarios: Sequence[Scenario], row_count: int | None, *, seed: int) -> tuple[Scenario, ...]:
    """Sample complete groups until they total `row_count` rows, in input order. None selects all rows.

    For one `seed`, a larger sample is a superset of a smaller one. Sampling is stratified by task, split,
    kind and class, and starts with one group per stratum.
    """
    if row_count is None or row_count >= len(scenarios):
        return tuple(scenarios)
    queue = []
    for stratum, groups in _stratify_groups(scenarios).items():
        # Hash the split too; otherwise a context in both train and test would be sampled into both together.
        groups.sort(key=lambda group: compute_hash("sample", str(seed), *stratum[:2], group[0].group))
        stratum_size, cumulative_size = sum(map(len, groups)), 0
        for group in groups:
            queue.append((cumulative_size / stratum_size, stratum, group))
            cumulative_size += len(group)
    selected_ids: set[str] = set()
    for *_, group in sorted(queue, key=lambda entry: entry[:2]):
        if len(selected_ids) >= row_count:
            break
        selected_ids.update(scenario.id for scenario in group)
    return tuple(scenario for scenario in scenarios if scenario.id in selected_ids)


def sample_tasks(tasks: Sequence[Task], *, keep_overlap: bool = False, **options: Any) -> list[Task]:
    """Apply `sample_task` to each of `tasks`, excluding tasks in which every row overlaps."""
    excluded_tasks = [
        task for task in tasks if not keep_overlap and all(scenario.overlap for scenario in task.scenarios)
    ]
    first_task, *other_tasks = (
        sample_task(task, keep_overlap=keep_overlap, **options)
        for task in tasks
        if task not in excluded_tasks
    )
    notes = [
        f"{task.name} is excluded: all {len(task.scenarios):,} of its rows share a text, a near-duplicate "
        "or a group id with training or validation rows of the study."
        for task in excluded_tasks
    ]
    return [replace(first_task, notes=(*first_task.notes, *notes)), *other_tasks]


def sample_task(
    task: Task,
    *,
    train: int | None,
    test: int | None,
    seed: int,
    short_only: bool = False,
    keep_overlap: bool = False,
) -> Task:
    """Return `task` with about `train` training rows and about `test` rows in each other split.

    Rows marked `overlap` are excluded and counted in `left_out`, unless `keep_overlap` is set. `seen` is
    computed against the sampled training rows. `short_only` excludes rows of kind "long".
    """
    sampled: dict[str, tuple[Scenario, ...]] = {}
    excluded_counts = Counter(task.left_out)
    for split in SPLITS:
        row_count = train if split == TRAIN else test
        if row_count is not None and row_count < 1:
            raise InputError(f"The {split} sample size must be 1 or more, got {row_count}. Increase it.")
        candidates = [
            scenario for scenario in task.split(split) if not (short_only and scenario.kind == "long")
        ]
        if not keep_overlap:
            excluded_counts.update(split for scenario in candidates if scenario.overlap)
            candidates = [scenario for scenario in candidates if not scenario.overlap]
        sampled[split] = sample_groups(candidates, row_count, seed=seed)
        if task.trainable and split in (TRAIN, TEST):
            _check_both_classes(task, split, sampled[split], candidates)
    is_seen = build_seen_predicate(task, sampled[TRAIN])
    scenarios = [
        scenario if split == TRAIN else replace(scenario, seen=is_seen(scenario))
        for split in SPLITS
        for scenario in sampled[split]
    ]
    notes = [note for split in (TEST, HARD) if (note := _format_interval_note(task, split, sampled[split]))]
    return replace(
        task, scenarios=tuple(scenarios), notes=(*task.notes, *notes), left_out=dict(excluded_counts)
    )


def _format_interval_note(task: Task, split: str, sampled: Sequence[Scenario]) -> str | None:
    labeled_rows = [(scenario.group, scenario.label) for scenario in sampled if scenario.label is not None]
    if labeled_rows and (reason := describe_insufficient_groups(*zip(*labeled_rows, strict=True))):
        return (
            f"{task.name}: its {split} scores have no confidence intervals and decide no claim, as {reason}."
        )
    return None


def build_seen_predicate(task: Task, training_rows: Iterable[Scenario]) -> Callable[[Scenario], bool]:
    """Return a predicate for whether a scenario shares a context with one of `training_rows`."""
    context_fields = task.context_fields
    training_contexts = {
        normalize_text(scenario.fields[name]) for scenario in training_rows for name in context_fields
    }
    return lambda scenario: any(
        normalize_text(scenario.fields[name]) in training_contexts for name in context_fields
    )


def _check_both_classes(
    task: Task, split: str, sampled: Sequence[Scenario], candidates: Sequence[Scenario]
) -> None:
    labels = {scenario.label for scenario in sampled}
    if len(labels) < 2:
        cause = (
            f"all {len(sampled)} {split} rows have label {labels.pop()}"
            if sampled
            else f"there are no {split} rows"
        )
        fix = "Increase the sample size"
        if len({scenario.label for scenario in candidates}) < 2:
            fix = "Add rows of both classes that do not duplicate other rows or share their groups"
        raise InputError(f"Task {task.name!r}: {cause}, and a probe needs both classes. {fix}.")


def _stratify_groups(scenarios: Sequence[Scenario]) -> dict[tuple[str, str, str, bool], list[Group]]:
    """Partition groups by task, split, kind and whether they lack the minority class."""
    groups = defaultdict(list)
    for scenario in scenarios:
        groups[scenario.task, scenario.split, scenario.group].append(scenario)
    counts = Counter((scenario.task, scenario.split, scenario.label) for scenario in scenarios)
    strata = defaultdict(list)
    for (task, split, _), group in groups.items():
        minority_label = int(counts[task, split, 1] <= counts[task, split, 0])
        strata[
            task, split, group[0].kind, all(scenario.label != minority_label for scenario in group)
        ].append(group)
    return strata
