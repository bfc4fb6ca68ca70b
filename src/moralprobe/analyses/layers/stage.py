"""Score each task's probes at every layer, and select its best layer without using the test rows."""

import numpy as np
import pandas as pd

from moralprobe.analyses.common.predictions import get_scored_rows, limit_blas_threads
from moralprobe.analyses.common.row_metadata import RowMetadata
from moralprobe.analyses.layers.method import build_layer_sweep_tables, select_best_layer
from moralprobe.array_types import FloatArray, IntArray
from moralprobe.stats import describe_insufficient_groups
from moralprobe.study import Result
from moralprobe.study.study import Study
from moralprobe.tasks import HARD, TEST, TRAIN, VALIDATION

ON_VALIDATION = "on validation rows"


@limit_blas_threads
def compute_result(study: Study) -> Result:
    """Return the tables `layers`, `layers_subsets` and `layers_best`."""
    scored_by_task_and_split = {
        (task.name, split): scored_rows[:, 0]
        for task in study.trained
        for split in (TEST, HARD)
        for scored_rows in get_scored_rows(study, [task.name], split).values()
    }
    tables = build_layer_sweep_tables(
        scored_by_task_and_split, study.layers, device=study.spec.device, **study.resampling
    )

    selection_rows, notes, fixed_layer = [], [], study.settings.layer
    for task in study.predictions.sources:
        labels, logits, selection_basis = _get_layer_selection_data(study, task)
        if study.tasks[task].split(VALIDATION) and selection_basis != ON_VALIDATION:
            notes.append(f"The validation rows of {task} cannot rank layers, so training rows were held out.")
        # Layer 0 is the input embedding, which is one of the baselines.
        candidate_layers = (
            [layer for layer in study.layers if layer] if fixed_layer is None else [fixed_layer]
        )
        best = select_best_layer(labels, logits[[study.layers.index(layer) for layer in candidate_layers]])
        layer, holdout_auroc = (
            (candidate_layers[best[0]], best[1]) if best else (study.transfer_layer, np.nan)
        )
        if fixed_layer is not None:
            layer, selection_basis = fixed_layer, "as asked"
        elif best is None:
            selection_basis = "by default"
            notes.append(
                f"{task} has too few training rows to select a best layer, so the transfer layer is used."
            )
        selection_rows.append(
            {"task": task, "layer": layer, "chosen": selection_basis, "holdout_auroc": holdout_auroc}
        )
    tables["layers_best"] = pd.DataFrame(selection_rows).merge(tables["layers"], on=["task", "layer"])
    notes += [
        f"{task} has no confidence intervals on {description} of its {split} split, as {reason}."
        for (task, split), split_rows in scored_by_task_and_split.items()
        for description, subset_rows in (
            {"the rows": split_rows}
            | {
                f'the subset "{subset_name}"': subset
                for subset_name, subset in split_rows.get_subsets().items()
            }
        ).items()
        if (reason := describe_insufficient_groups(subset_rows.rows.groups, subset_rows.rows.labels))
    ]
    return Result(tables=tables, notes=notes, layer_table="layers_best")


def _get_layer_selection_data(study: Study, task: str) -> tuple[IntArray, FloatArray, str]:
    """Return the labels, the logits [layer_count, row_count] and a description of the selection rows."""
    if study.tasks[task].split(VALIDATION):
        validation_rows = get_scored_rows(study, [task], VALIDATION)[task][:, 0]
        if select_best_layer(validation_rows.rows.labels, validation_rows.logits):
            return validation_rows.rows.labels, validation_rows.logits, ON_VALIDATION
    holdout_mask, logits = study.predictions.get_holdout_logits(task)
    return (
        RowMetadata.from_scenarios(study.tasks[task].split(TRAIN)).labels[holdout_mask],
        logits,
        "on held-out training rows",
    )
