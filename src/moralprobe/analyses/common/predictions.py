"""Load the probes' stored logits on labeled rows, and compute the logits of refitted probes."""

import numpy as np
from threadpoolctl import threadpool_limits

from moralprobe.analyses.common.row_metadata import UNLABELED, RowMetadata
from moralprobe.analyses.common.scored_rows import ScoredRows
from moralprobe.analyses.common.subsets import load_labeled_activations
from moralprobe.analyses.transfer.method import compute_centered_refit_logits
from moralprobe.array_types import FloatArray
from moralprobe.study import Skip
from moralprobe.study.study import Study
from moralprobe.tasks import TEST, TRAIN

# Layer sweeps alternate small numpy matmuls with torch operations. Each library's idle threads busy-wait on
# the cores that the other needs, which made these stages four times slower.
limit_blas_threads = threadpool_limits.wrap(limits=1, user_api="blas")


def get_source_tasks(study: Study) -> list[str]:
    """Return the names of the trained tasks. Raise `Skip` if there are fewer than two."""
    if len(study.trained) < 2:
        raise Skip("Transfer needs two or more tasks with training rows.")
    return [task.name for task in study.trained]


def get_scored_rows(study: Study, tasks: list[str], split: str) -> dict[str, ScoredRows]:
    """Return the logits [layer_count, task_count, row_count] on each of `tasks` with labels in `split`."""
    predictions, scored_by_task = study.predictions, {}
    source_indices = [predictions.sources.index(task) for task in tasks]
    for task in tasks:
        rows = RowMetadata.from_scenarios(study.tasks[task].split(split))
        if np.any(labeled_mask := rows.labels != UNLABELED):
            all_scored_rows = ScoredRows(
                rows, predictions.get_logits(task, split), predictions.compute_centering_offsets(task)
            )
            scored_by_task[task] = all_scored_rows[:, source_indices].select_rows(labeled_mask)
    return scored_by_task


def compute_refit_logits(study: Study, tasks: list[str], layer: int) -> dict[str, FloatArray]:
    """Return, by task, the centered test logits [task_count, refit_count, row_count] of refitted probes."""
    test_rows_by_task = (
        [row for row in study.tasks[task].split(TEST) if row.label is not None] for task in tasks
    )
    return compute_centered_refit_logits(
        ((task, load_labeled_activations(study, study.tasks[task].split(TRAIN), layer)) for task in tasks),
        (study.states(rows, layer) for rows in test_rows_by_task),
        refit_count=study.settings.transfer_refits,
        seed=study.settings.seed,
        **study.probe_options,
    )
