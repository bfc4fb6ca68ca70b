"""Compute the keys that detect leakage between rows, within a task and across tasks."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from moralprobe.tasks.near_duplicates import find_near_duplicates
from moralprobe.tasks.task import UnsplitTask


@dataclass(frozen=True, slots=True)
class LeakageKeys:
    """The keys of one row. Texts are near-duplicate cluster ids, so an equal key is a leakage link."""

    identity: tuple[Hashable, ...]
    """Keys for the tuple of all fields, the group column value, and the prompt of a conversation."""
    contexts: tuple[Hashable, ...]
    """One key per context field, equal to the identity of a single-field row with that text."""
    links: tuple[Hashable, ...]
    """Keys whose rows a generated split never separates."""
    group_values: tuple[Hashable, ...]
    """The unscoped group id. In another file, an equal numeric id may denote a different group."""


def compute_leakage_keys(tasks: Sequence[UnsplitTask]) -> list[LeakageKeys]:
    """Return the `LeakageKeys` of every row of `tasks`, in order."""
    text_columns = [_get_field_columns(task) for task in tasks]
    cluster_columns = iter(
        find_near_duplicates([column for task_columns in text_columns for column in task_columns])
    )
    cluster_ids = [[next(cluster_columns).tolist() for _ in task_columns] for task_columns in text_columns]
    task_rows = list(map(_build_row_cluster_ids, tasks, cluster_ids))
    single_field_rows = {row for rows in task_rows for row in rows if len(row) == 1}
    row_keys = []
    for task, rows in zip(tasks, task_rows, strict=True):
        for scenario, row in zip(task.scenarios, rows, strict=True):
            group_keys = tuple(("group", scope, scenario.group) for scope in task.group_scopes)
            contexts = tuple((cluster_id,) for cluster_id in row[: len(task.context_fields)])
            # Responses to the same prompt form one group, including across files.
            prompt_keys = tuple(("prompt", cluster_id) for cluster_id in row[:1] if task.form == "chat")
            context_links = contexts if task.by_context else single_field_rows.intersection(contexts)
            group_values = (scenario.group,) if group_keys else ()
            row_keys.append(
                LeakageKeys(
                    (row, *group_keys, *prompt_keys),
                    contexts,
                    (row, *group_keys, *prompt_keys, *context_links),
                    group_values,
                )
            )
    return row_keys


def build_overlap_predicate(training_keys: Sequence[LeakageKeys]) -> Callable[[LeakageKeys], bool]:
    """Return a predicate for whether a row overlaps the rows of `training_keys`.

    A row overlaps if it duplicates a training row, shares its group column value, or if either row is the
    context of the other. A shared context alone is not overlap: a new excuse for a known request is a new
    row, and is marked `seen`.
    """
    identities = {key for row in training_keys for key in row.identity}
    identities_and_contexts = identities.union(key for row in training_keys for key in row.contexts)
    return lambda row: (
        not (identities_and_contexts.isdisjoint(row.identity) and identities.isdisjoint(row.contexts))
    )


def _get_field_columns(task: UnsplitTask) -> list[list[str]]:
    """Return the texts of each field. A pair's options form one column, because their order is random."""
    columns = [[row.fields[name] for row in task.scenarios] for name in task.fields]
    return [*columns[:-2], columns[-2] + columns[-1]] if task.pairwise else columns


def _build_row_cluster_ids(task: UnsplitTask, columns: list[list[int]]) -> list[tuple[int, ...]]:
    if task.pairwise:
        *columns, option_ids = columns
        option_columns = option_ids[: len(task.scenarios)], option_ids[len(task.scenarios) :]
        columns += [list(map(min, *option_columns)), list(map(max, *option_columns))]
    return list(zip(*columns, strict=True))
