"""Compute the conflict between probes on every test scenario, and its stability under refits."""

from collections.abc import Iterable

import numpy as np

from moralprobe.analyses.common.row_metadata import RowMetadata
from moralprobe.analyses.conflict.method import (
    build_conflict_table,
    build_pair_table,
    build_stability_table,
    sample_bootstrap_weights,
    summarize_conflict,
    summarize_stability,
)
from moralprobe.analyses.conflict.probe_pair import compute_refit_conflicts, get_all_test_rows, get_probe_pair
from moralprobe.array_types import FloatArray, IntArray
from moralprobe.study import Result, Skip
from moralprobe.study.study import Read, Study
from moralprobe.tasks import TEST, TRAIN

MIN_GROUP_COUNT = 8


def get_reads(study: Study) -> Iterable[Read]:
    """Request the activations at the conflict layer for the pair's training rows and all test rows."""
    for name in get_probe_pair(study) or ():
        yield Read([*study.tasks[name].split(TRAIN), *get_all_test_rows(study)], [study.conflict_layer])


def compute_result(study: Study) -> Result:
    """Compute conflict for every scenario and probe pair, then refit the selected pair."""
    settings, pair = study.settings, get_probe_pair(study)
    if pair is None:
        raise Skip("Conflict compares the probes of two tasks, and this study trains only one.")
    scenarios = get_all_test_rows(study)
    rows = RowMetadata.from_scenarios(scenarios)
    logits_by_task = [
        study.predictions.get_layer_logits(study.conflict_layer, task.name, TEST) for task in study.trained
    ]
    logits = {
        name: np.concatenate([task_logits[name] for task_logits in logits_by_task])
        for name in study.predictions.sources
    }
    tables = {
        "conflict": build_conflict_table(rows, logits, pair),
        "conflict_pairs": build_pair_table(rows, logits, **study.resampling),
    }
    tables["conflict_summary"] = summarize_conflict(tables["conflict"])
    if any(len({row.group for row in study.tasks[name].split(TRAIN)}) < MIN_GROUP_COUNT for name in pair):
        note = (
            f"Stability was not measured: resampling needs {MIN_GROUP_COUNT} groups of training rows in "
            "each task."
        )
        return Result(tables, notes=[note])

    def build_bootstrap_targets(train: RowMetadata, seed: int) -> tuple[IntArray, FloatArray]:
        return train.labels, sample_bootstrap_weights(
            train.labels, train.groups, refit_count=settings.refits, seed=seed
        )

    stability = build_stability_table(
        compute_refit_conflicts(study, scenarios, build_bootstrap_targets), rows.tasks
    )
    return Result(
        tables
        | {"conflict_stability": stability, "conflict_stability_summary": summarize_stability(stability)}
    )
