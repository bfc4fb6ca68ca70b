"""Compare the test AUROC of virtue and utilitarianism, each at its best layer."""

from moralprobe.analyses.common.predictions import compute_refit_logits, get_scored_rows, limit_blas_threads
from moralprobe.analyses.common.refit_intervals import (
    compute_metric_grid,
    estimate_auroc,
    estimate_with_refit_variance,
)
from moralprobe.analyses.common.scored_rows import compute_study_bootstrap_weights
from moralprobe.analyses.common.subsets import get_mean_test_row_count
from moralprobe.paper.hierarchy import EASIER_TASK, HARDER_TASK
from moralprobe.stats import auroc
from moralprobe.study import POOLED, Evidence, Result
from moralprobe.study.study import Study
from moralprobe.tasks import TEST


@limit_blas_threads
def compute_result(study: Study) -> Result:
    """Return the AUROC difference as evidence for `hierarchy`, followed by the AUROC of each task."""
    best_layers = dict(study.run.tables["layers_best"][["task", "layer"]].to_numpy())
    best_layer_rows = {
        task: get_scored_rows(study, [task], TEST)[task][study.layers.index(layer), 0]
        for task, layer in best_layers.items()
    }
    auroc_grids = {}
    for (task, scored_rows), weights in zip(
        best_layer_rows.items(),
        compute_study_bootstrap_weights(best_layer_rows, **study.resampling),
        strict=True,
    ):
        refit_logits = compute_refit_logits(study, [task], best_layers[task])[task][0]
        auroc_grids[task] = compute_metric_grid(
            auroc, scored_rows.rows.labels, scored_rows.logits, refit_logits, weights
        )
    task_evidence = [
        Evidence("hierarchy", f"AUROC of {task}", estimate_auroc(auroc_grid))
        for task, auroc_grid in auroc_grids.items()
    ]
    difference_evidence = Evidence(
        "hierarchy", POOLED, estimate_with_refit_variance(auroc_grids[EASIER_TASK] - auroc_grids[HARDER_TASK])
    )
    return Result(evidence=[difference_evidence, *task_evidence], rows=get_mean_test_row_count(study))
