"""Summarize each task at its selected layer, and score every layer's probe on the evaluation-only sets."""

import numpy as np
import pandas as pd

from moralprobe.analyses.common.predictions import limit_blas_threads
from moralprobe.analyses.common.row_metadata import UNLABELED, RowMetadata
from moralprobe.analyses.common.scored_rows import ScoredRows
from moralprobe.analyses.common.subsets import get_evaluation_sets
from moralprobe.analyses.concept.method import (
    build_generalization_evidence,
    format_task_summary,
    summarize_baseline_comparison,
)
from moralprobe.analyses.layers.method import build_layer_sweep_tables
from moralprobe.study import CONCEPT, Evidence, Result, Skip
from moralprobe.study.study import Study
from moralprobe.tasks import TEST


@limit_blas_threads
def compute_result(study: Study) -> Result:
    """Return the tables `summary`, and with evaluation-only sets `evaluation` and `evaluation_layers`."""
    if study.kind != CONCEPT:
        raise Skip('This analysis evaluates each task separately. Set claims = "concept" to run it.')
    tables, evidence = study.run.tables, list[Evidence]()
    summary_rows, evaluation_rows, curves, notes = [], [], [], []
    for task_index, task in enumerate(study.trained):
        name, evaluation_sets = task.name, get_evaluation_sets(study, task)
        best_layer_row = _filter_rows(tables["layers_best"], task=name).iloc[0]
        task_summary = {"task": name, "layer": best_layer_row["layer"], "chosen": best_layer_row["chosen"]}
        task_summary |= summarize_baseline_comparison(_filter_rows(tables["baselines"], task=name))
        evaluation_summaries = {
            target: summarize_baseline_comparison(
                _filter_rows(tables["baselines_outside"], task=name, target=target)
            )
            for target in evaluation_sets
        }
        summary_rows.append(
            task_summary | {"sentence": format_task_summary(task_summary, evaluation_summaries)}
        )
        evaluation_rows += [
            {"task": name, "target": target_name, "layer": task_summary["layer"], **row}
            for target_name, row in evaluation_summaries.items()
        ]
        evidence += build_generalization_evidence(name, task_summary, evaluation_summaries)
        for target in evaluation_sets:
            rows = RowMetadata.from_scenarios(study.tasks[target].split(TEST))
            scored_rows = ScoredRows(
                rows, study.predictions.get_logits(target, TEST)[:, task_index]
            ).select_rows(rows.labels != UNLABELED)
            curve = build_layer_sweep_tables({(target, TEST): scored_rows}, study.layers, **study.resampling)[
                "layers"
            ]
            curves.append(curve.drop(columns="split").assign(target=target, task=name))
        notes += [
            f"The probe of {name} is not scored on {other_task.name}, which lacks a class or has another "
            "kind of label."
            for other_task in study.tasks.values()
            if not other_task.trainable and other_task.name not in evaluation_sets
        ]
    output_tables = {"summary": pd.DataFrame(summary_rows)}
    if curves:
        output_tables |= {"evaluation": pd.DataFrame(evaluation_rows), "evaluation_layers": pd.concat(curves)}
    mean_row_count = round(np.mean([row["rows"] for row in evaluation_rows])) if evaluation_rows else None
    return Result(output_tables, evidence, notes, rows=mean_row_count)


def _filter_rows(table: pd.DataFrame, **column_values: str) -> pd.DataFrame:
    return table[(table[list(column_values)] == list(column_values.values())).all(axis=1)]
