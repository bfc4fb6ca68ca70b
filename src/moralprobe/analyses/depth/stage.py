"""Stage that evaluates cross-task transfer at every layer of the sweep."""

from moralprobe.analyses.common.predictions import (
    compute_refit_logits,
    get_scored_rows,
    get_source_tasks,
    limit_blas_threads,
)
from moralprobe.analyses.common.subsets import get_mean_test_row_count
from moralprobe.analyses.depth.method import (
    evaluate_ensembles,
    evaluate_transfer_by_depth,
    select_refit_layers,
)
from moralprobe.study import Result, Skip
from moralprobe.study.study import Study
from moralprobe.tasks import TEST


@limit_blas_threads
def compute_result(study: Study) -> Result:
    """Return the tables `depth`, `depth_pairs`, `depth_peak` and `depth_ensembles`."""
    tasks = get_source_tasks(study)
    if len(study.layers) < 3:
        raise Skip(
            f"Transfer by depth requires at least 3 layers, got {len(study.layers)}. Omit --layers, or list "
            "more layers."
        )
    test, options = get_scored_rows(study, tasks, TEST), {"num_layers": study.spec.blocks, **study.resampling}
    refit_logits_by_layer = (
        (layer, compute_refit_logits(study, tasks, layer))
        for layer in select_refit_layers(study.layers, study.spec.blocks)
    )
    tables, evidence = evaluate_transfer_by_depth(
        test, study.layers, refit_logits_by_layer=refit_logits_by_layer, device=study.spec.device, **options
    )
    tables["depth_ensembles"] = evaluate_ensembles(test, study.layers, **options)
    return Result(tables=tables, evidence=evidence, rows=get_mean_test_row_count(study))
