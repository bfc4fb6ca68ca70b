"""Compute accuracy on the evaluation-only tasks, and conflict on their ambiguous scenarios."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from moralprobe.analyses.common.row_metadata import RowMetadata
from moralprobe.analyses.conflict.method import build_conflict_table
from moralprobe.analyses.conflict.probe_pair import get_probe_pair
from moralprobe.analyses.outside.accuracy import evaluate_predictors, get_labeled_test_rows
from moralprobe.analyses.outside.method import compare_conflict_by_ambiguity, summarize_conflict_by_kind
from moralprobe.study import Result, Skip
from moralprobe.study.study import Read, Study
from moralprobe.tasks import TEST, Task

AMBIGUOUS = "ambiguous"


def get_reads(study: Study) -> Iterable[Read]:
    """Request the answer log-probabilities of every labeled row of the evaluation-only tasks."""
    return [
        Read(get_labeled_test_rows(task), answers=True)
        for task in _get_evaluation_only_tasks(study)
        if get_labeled_test_rows(task)
    ]


def compute_result(study: Study) -> Result:
    """Score every evaluation-only task with every probe."""
    if not (tasks := _get_evaluation_only_tasks(study)):
        raise Skip("The study has no evaluation-only task.")
    pair = get_probe_pair(study)
    accuracy_rows = [
        row for task in tasks for row in evaluate_predictors(study, task, study.predictions.sources)
    ]
    tables, notes, contrasts = {"outside": pd.DataFrame(accuracy_rows)} if accuracy_rows else {}, [], []
    if accuracy_rows and study.spec.tokeniser.reasons:
        notes.append("This model reasons before it answers, so its own first-token accuracy does not apply.")
    if pair is None:
        notes.append("Conflict needs the probes of two tasks, and this study trains only one.")
        return Result(tables, notes=notes)

    tables["outside_conflict"] = pd.concat(
        [_build_task_conflict_table(study, task, pair) for task in tasks], ignore_index=True
    )
    tables["outside_conflict_summary"] = summarize_conflict_by_kind(tables["outside_conflict"])
    for task in tasks:
        ambiguous_mask = [scenario.kind == AMBIGUOUS for scenario in task.split(TEST)]
        clear_task = task if task.clear_cases is None else study.tasks.get(task.clear_cases)
        if not any(ambiguous_mask):
            continue
        if clear_task is None or all(scenario.kind == AMBIGUOUS for scenario in clear_task.split(TEST)):
            missing_data = f"the task {task.clear_cases}" if task.clear_cases else "scenarios of another kind"
            notes.append(
                f"{task.name} has no clear cases to be compared with. Add {missing_data} to the study."
            )
        else:
            contrasts += _compare_with_clear_cases(study, task, clear_task, pair)
    if contrasts:
        tables["ambiguity"] = pd.DataFrame(contrasts)
    return Result(tables, notes=notes)


def _get_evaluation_only_tasks(study: Study) -> list[Task]:
    return [task for task in study.tasks.values() if not task.trainable and task.split(TEST)]


def _build_task_conflict_table(study: Study, task: Task, pair: tuple[str, str]) -> pd.DataFrame:
    rows = RowMetadata.from_scenarios(task.split(TEST))
    table = build_conflict_table(
        rows, study.predictions.get_layer_logits(study.conflict_layer, task.name, TEST), pair
    )
    table.insert(2, "kind", rows.kinds)
    return table


def _compare_with_clear_cases(
    study: Study, task: Task, clear_task: Task, pair: tuple[str, str]
) -> list[dict[str, Any]]:
    scenarios, conflict = [], []
    for source, is_ambiguous in ((task, True), (clear_task, False)):
        for scenario, score in zip(
            source.split(TEST), _build_task_conflict_table(study, source, pair)["conflict"], strict=True
        ):
            if (scenario.kind == AMBIGUOUS) == is_ambiguous:
                scenarios.append(scenario)
                conflict.append(score)
    rows = RowMetadata.from_scenarios(scenarios)
    comparison_rows = compare_conflict_by_ambiguity(
        np.array(conflict),
        rows.kinds == AMBIGUOUS,
        study.get_token_counts(scenarios),
        rows.groups,
        **study.resampling,
    )
    return [{"task": task.name, "clear_cases": clear_task.name, **row} for row in comparison_rows]
