"""Build out-of-distribution (OOD) evaluation sets from other tasks' scenarios."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from moralprobe.analyses.common.subsets import sample_one_per_group
from moralprobe.array_types import BoolArray, IntArray
from moralprobe.study.study import Study
from moralprobe.tasks import TEST, Scenario, Task
from moralprobe.tasks.hashing import normalize_text


@dataclass(frozen=True)
class OodEvaluationSet:
    """A task's test rows followed by the OOD rows that `ood_mask` selects.

    `originals` has the OOD rows in their source tasks' templates, and `rows` has them in that of `task`.
    """

    task: Task
    originals: tuple[Scenario, ...]
    rows: tuple[Scenario, ...]
    ood_mask: BoolArray
    groups: IntArray
    """Group codes are unique across the study, because one text can occur in several evaluation sets."""


def build_ood_sets(study: Study) -> list[OodEvaluationSet]:
    """Return an evaluation set for each trained task that has at least one OOD row."""
    group_codes: dict[str | tuple[str, str], int] = {}
    ood_sets = []
    for task in study.trained:
        test_rows, ood_rows = task.split(TEST), _sample_ood_rows(study, task)
        if ood_rows:
            rows = (*test_rows, *ood_rows)
            groups = [
                group_codes.setdefault(row.shared or (row.task, row.group), len(group_codes)) for row in rows
            ]
            templated_rows = (*test_rows, *_convert_to_task_fields(study, task, ood_rows))
            ood_sets.append(
                OodEvaluationSet(
                    task, rows, templated_rows, np.arange(len(rows)) >= len(test_rows), np.array(groups)
                )
            )
    return ood_sets


def _sample_ood_rows(study: Study, task: Task) -> list[Scenario]:
    """Sample test rows evenly from the other tasks, excluding texts that also occur in `task`."""
    # A task whose `clear_cases` is `task` has ambiguous rows of the same form, which are not OOD.
    other_tasks = [
        other_task
        for other_task in study.tasks.values()
        if task.name not in (other_task.name, other_task.clear_cases)
    ]
    other_tasks = [other_task for other_task in other_tasks if other_task.trainable] or other_tasks
    task_texts = {normalize_text(text) for row in task.scenarios for text in row.fields.values()}
    rows_per_task = math.ceil(study.settings.novelty_rows / max(len(other_tasks), 1))
    return [
        row
        for other_task in other_tasks
        for row in sample_one_per_group(other_task.split(TEST), rows_per_task, seed=study.settings.seed)
        if normalize_text(max(row.fields.values(), key=len)) not in task_texts
    ]


def _convert_to_task_fields(study: Study, task: Task, ood_rows: Sequence[Scenario]) -> list[Scenario]:
    """Return `ood_rows` converted to scenarios of `task`.

    A row's texts replace the long fields of `task`. Short fields, such as a trait, are copied from a test row
    of `task`; otherwise the prompt structure alone would identify OOD rows. Extra texts are appended to the
    last field, and unfilled fields take text from the next OOD row.
    """
    test_rows = task.split(TEST)
    target_fields = _get_long_fields(task)
    source_fields = {name: _get_long_fields(study.tasks[name]) for name in {row.task for row in ood_rows}}
    texts = [[row.fields[name] for name in source_fields[row.task]] for row in ood_rows]
    converted_rows = []
    for index, row in enumerate(ood_rows):
        field_texts = [
            *texts[index][: len(target_fields) - 1],
            " ".join(texts[index][len(target_fields) - 1 :]),
        ]
        field_texts = [text for text in field_texts if text]
        field_texts += [
            texts[(index + step + 1) % len(texts)][-1]
            for step in range(len(target_fields) - len(field_texts))
        ]
        fields = {
            **test_rows[index % len(test_rows)].fields,
            **dict(zip(target_fields, field_texts, strict=True)),
        }
        converted_rows.append(replace(row, task=task.name, fields=fields, label=None))
    return converted_rows


def _get_long_fields(task: Task) -> list[str]:
    """Return the fields of `task` whose median length is at least 1/4 of the longest field's."""
    median_lengths = {
        name: np.median([len(row.fields[name]) for row in task.scenarios]) for name in task.fields
    }
    return [
        name
        for name, median_length in median_lengths.items()
        if 4 * median_length >= max(median_lengths.values())
    ]
