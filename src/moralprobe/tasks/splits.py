"""Assign the splits of all tasks jointly, so that no test row leaks into the training rows of any probe."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import fields, replace

from moralprobe.errors import InputError
from moralprobe.tasks.grouping import find_connected_components, get_min_name_per_component
from moralprobe.tasks.hashing import compute_hash
from moralprobe.tasks.holdout import select_test_units
from moralprobe.tasks.leakage_keys import LeakageKeys, build_overlap_predicate, compute_leakage_keys
from moralprobe.tasks.task import HARD, SPLITS, TEST, TRAIN, UNSPLIT, VALIDATION, Scenario, Task, UnsplitTask

Rows = list[Scenario]


def assign_splits(unsplit_tasks: Sequence[UnsplitTask], *, seed: int, keep_overlap: bool) -> list[Task]:
    """Return tasks with every row assigned to a split, duplicates grouped, and `overlap` marked."""
    tasks_by_name = {unsplit_task.name: unsplit_task for unsplit_task in unsplit_tasks}
    rows = [row for unsplit_task in unsplit_tasks for row in unsplit_task.scenarios]
    row_keys = compute_leakage_keys(unsplit_tasks)
    notes: dict[str, list[str]] = defaultdict(list)

    for name, overlap_count in ({} if keep_overlap else _count_leaked_test_rows(rows, row_keys)).items():
        rows = [
            replace(row, split=UNSPLIT) if (row.task, row.split) == (name, TRAIN) else row for row in rows
        ]
        notes[name].append(
            f"{name}: {overlap_count:,} of the predefined test rows overlap training rows, and the rest lack "
            "a class, so additional test rows are taken from the training split."
        )
    generated_splits = _generate_splits(rows, row_keys, seed)
    rows = [
        replace(row, split=generated_splits[index]) if index in generated_splits else row
        for index, row in enumerate(rows)
    ]
    split_sizes = Counter((rows[index].task, split) for index, split in generated_splits.items())
    for name in dict.fromkeys(name for name, _ in split_sizes):
        notes[name].append(_format_split_note(name, split_sizes[name, TRAIN], split_sizes[name, TEST], seed))

    groups = _merge_duplicate_groups(rows, row_keys, tasks_by_name)
    rows_by_task = defaultdict(list)
    for row, group, shared, overlap in zip(
        rows,
        groups,
        _find_cross_task_groups(rows, row_keys, groups),
        _compute_overlap_mask(rows, row_keys),
        strict=True,
    ):
        is_unchanged = (group, shared, overlap) == (row.group, "", False)
        rows_by_task[row.task].append(
            row if is_unchanged else replace(row, group=group, shared=shared, overlap=overlap)
        )
    return [
        _finalize_task(unsplit_task, rows_by_task[unsplit_task.name], notes[unsplit_task.name], keep_overlap)
        for unsplit_task in unsplit_tasks
    ]


def _compute_overlap_mask(rows: Rows, row_keys: list[LeakageKeys]) -> list[bool]:
    """Mark validation rows that overlap training rows, and test rows that overlap either split."""

    def select_keys(*splits: str) -> list[LeakageKeys]:
        return [keys for row, keys in zip(rows, row_keys, strict=True) if row.split in splits]

    predicates = {VALIDATION: build_overlap_predicate(select_keys(TRAIN))} | dict.fromkeys(
        (TEST, HARD), build_overlap_predicate(select_keys(TRAIN, VALIDATION))
    )
    return [
        row.split in predicates and predicates[row.split](keys)
        for row, keys in zip(rows, row_keys, strict=True)
    ]


def _count_leaked_test_rows(rows: Rows, row_keys: list[LeakageKeys]) -> dict[str, int]:
    """Count the overlapping test rows of each trained task in which all test rows of a class overlap."""
    test_rows = [
        (row, has_overlap)
        for row, has_overlap in zip(rows, _compute_overlap_mask(rows, row_keys), strict=True)
        if row.split == TEST
    ]
    lost_classes = {(row.task, row.label) for row, _ in test_rows} - {
        (row.task, row.label) for row, has_overlap in test_rows if not has_overlap
    }
    affected_tasks = {task for task, _ in lost_classes} & {row.task for row in rows if row.split == TRAIN}
    return Counter(row.task for row, has_overlap in test_rows if has_overlap and row.task in affected_tasks)


def _generate_splits(rows: Rows, row_keys: list[LeakageKeys], seed: int) -> dict[int, str]:
    """Return the generated split of each `UNSPLIT` row, keyed by its index in `rows`."""
    unassigned_indices = [index for index, row in enumerate(rows) if row.split == UNSPLIT]
    if not unassigned_indices:
        return {}
    links = [[(rows[i].task, rows[i].group), *row_keys[i].links] for i in unassigned_indices]
    units = find_connected_components(links)
    # Equal group numbers in two tasks' files may denote the same group. Merging them is safe in either
    # case, unless it connects more than a quarter of the rows into one component.
    merged_units = find_connected_components(
        [[*row, *row_keys[i].group_values] for i, row in zip(unassigned_indices, links, strict=True)]
    )
    if 4 * max(Counter(merged_units).values()) <= len(unassigned_indices):
        units = merged_units

    fixed_links: dict[bool, set[Hashable]] = {True: set(), False: set()}
    for row, keys in zip(rows, row_keys, strict=True):
        if row.split != UNSPLIT:
            fixed_links[row.split in (TRAIN, VALIDATION)].update(keys.links)
    train_units, preferred_test_units = (
        {
            unit
            for i, unit in zip(unassigned_indices, units, strict=True)
            if not fixed_links[is_training].isdisjoint(row_keys[i].links)
        }
        for is_training in (True, False)
    )
    test_units = select_test_units(
        [rows[i] for i in unassigned_indices],
        units,
        train_units=train_units,
        preferred_test_units=preferred_test_units,
        seed=seed,
    )
    return {
        i: TEST if unit in test_units else TRAIN for i, unit in zip(unassigned_indices, units, strict=True)
    }


def _format_split_note(name: str, train_count: int, test_count: int, seed: int) -> str:
    if not (train_count and test_count):
        raise InputError(
            f"Task {name!r}: its {train_count + test_count:,} rows form too few groups for a train/test "
            "split after merging duplicates and reserving the training rows of other tasks. "
            "Add distinct rows, a `split` column or a finer `group` column."
        )
    return (
        f"{name}: {train_count + test_count:,} rows were split into {train_count:,} train and "
        f"{test_count:,} test, keeping duplicates, groups and adjacent rows in the same split (seed {seed})."
    )


def _merge_duplicate_groups(
    rows: Rows, row_keys: list[LeakageKeys], unsplit_tasks: dict[str, UnsplitTask]
) -> list[str]:
    """Return each row's group id after merging the groups that share duplicates within a task and split."""
    components = find_connected_components(
        [
            [
                (row.task, row.split, link)
                for link in (row.group, *(() if unsplit_tasks[row.task].fixed_groups else keys.links))
            ]
            for row, keys in zip(rows, row_keys, strict=True)
        ]
    )
    return get_min_name_per_component(components, (row.group for row in rows))


def _find_cross_task_groups(rows: Rows, row_keys: list[LeakageKeys], groups: list[str]) -> list[str]:
    """Return each row's `shared` id: its component of groups linked across tasks in one split, or ""."""
    tasks_by_link: dict[Hashable, set[str]] = defaultdict(set)
    for row, keys in zip(rows, row_keys, strict=True):
        for link in keys.links:
            tasks_by_link[row.split, link].add(row.task)
    shared_links = [
        [(row.split, link) for link in keys.links if len(tasks_by_link[row.split, link]) > 1]
        for row, keys in zip(rows, row_keys, strict=True)
    ]
    components = find_connected_components(
        [
            [(row.task, row.split, group), *links]
            for row, group, links in zip(rows, groups, shared_links, strict=True)
        ]
    )
    names = get_min_name_per_component(
        components, (row.id if links else "" for row, links in zip(rows, shared_links, strict=True))
    )
    return [name and compute_hash(name) for name in names]


def _finalize_task(unsplit_task: UnsplitTask, rows: Rows, notes: list[str], keep_overlap: bool) -> Task:
    overlap_counts, split_sizes = (
        Counter(row.split for row in rows if row.overlap),
        Counter(row.split for row in rows),
    )
    if overlap_counts:
        summary = " and ".join(
            f"{overlap_counts[split]:,} of {split_sizes[split]:,} {split} rows"
            for split in SPLITS
            if overlap_counts[split]
        )
        overlap_policy_text = (
            "`keep_overlap` keeps them, which can inflate" if keep_overlap else "They are excluded from"
        )
        notes = [
            *notes,
            f"{unsplit_task.name}: {summary} share a text, a near-duplicate or a group id with training or "
            f"validation rows of the study. {overlap_policy_text} the scores.",
        ]
    task = Task(**{field.name: getattr(unsplit_task, field.name) for field in fields(Task)})
    sorted_rows = sorted(rows, key=lambda row: SPLITS.index(row.split))
    return replace(task, scenarios=tuple(sorted_rows), notes=(*unsplit_task.notes, *notes))
