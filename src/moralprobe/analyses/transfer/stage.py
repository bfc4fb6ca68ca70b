"""Stage that evaluates every task's probe on every task at the transfer layer."""

from moralprobe.analyses.common.predictions import (
    compute_refit_logits,
    get_scored_rows,
    get_source_tasks,
    limit_blas_threads,
)
from moralprobe.analyses.common.subsets import get_mean_test_row_count
from moralprobe.analyses.transfer.method import build_transfer_evidence, build_transfer_tables
from moralprobe.study import Result
from moralprobe.study.study import Study
from moralprobe.tasks import HARD, TEST


@limit_blas_threads
def compute_result(study: Study) -> Result:
    """Return the transfer tables, and the evidence for `entangled`, `asymmetric` and `overconfident`."""
    tasks, notes = get_source_tasks(study), []
    layer = study.transfer_layer
    test, hard = (
        {
            task: all_layers[study.layers.index(layer)]
            for task, all_layers in get_scored_rows(study, tasks, split).items()
        }
        for split in (TEST, HARD)
    )
    pairwise_tasks = [task for task in tasks if study.tasks[task].pairwise]
    if pairwise_tasks:
        notes.append(
            f"The label of {', '.join(pairwise_tasks)} is a position in a pair, not a judgement of one "
            "scenario, so the verdict on shared features excludes it."
        )
    return Result(
        tables=build_transfer_tables(test, hard=hard, layer=layer, **study.resampling),
        evidence=build_transfer_evidence(
            test,
            pairwise_tasks=pairwise_tasks,
            refit_logits=compute_refit_logits(study, tasks, layer),
            **study.resampling,
        ),
        notes=notes,
        rows=get_mean_test_row_count(study),
    )
