"""Stage that measures mean transfer in the trained and randomly initialized models, on the same rows."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd

from moralprobe.analyses.common.labeled_activations import build_interval_columns
from moralprobe.analyses.common.refit_intervals import (
    compute_auroc_grid,
    estimate_auroc,
    sample_refit_weights,
)
from moralprobe.analyses.common.row_metadata import RowMetadata
from moralprobe.analyses.common.scored_rows import (
    ScoredRows,
    compute_study_bootstrap_weights,
    derive_task_seed,
)
from moralprobe.analyses.common.subsets import (
    TaskSubset,
    get_mean_test_row_count,
    get_task_subsets,
    load_labeled_activations,
)
from moralprobe.analyses.common.untrained import count_extra_untrained_tokens, estimate_gain_over_untrained
from moralprobe.array_types import FloatArray
from moralprobe.probes import fit_probe_batch
from moralprobe.study import UNTRAINED_GAIN, Evidence, Result, Skip
from moralprobe.study.study import DEFAULT_VIEW, UNTRAINED_VIEW, Read, Study, View


def get_reads(study: Study, view: View = UNTRAINED_VIEW) -> Iterator[Read]:
    """Request the transfer-layer activations of the training and test subsets under `view`."""
    for subset in _get_non_pairwise_subsets(study):
        yield Read(subset.train + subset.test, [study.transfer_layer], view)


def estimate_extra_tokens(study: Study) -> int:
    """Return the maximum token count for additional randomly initialized models.

    They run only if the trained model outperforms the first one.
    """
    return count_extra_untrained_tokens(study, partial(get_reads, study))


def compute_result(study: Study) -> Result:
    """Return the table `untrained_transfer`, and the control evidence for `entangled`."""
    train_row_count = round(np.mean([len(subset.train) for subset in _get_non_pairwise_subsets(study)]))
    if skip_reason := study.untrained_skip_reason:
        evidence = Evidence("entangled", UNTRAINED_GAIN, note=skip_reason, untestable=True)
        return Result(
            {}, [evidence], [f"The randomly initialized model was skipped. {skip_reason}"], provisional=True
        )
    trained_grid = _compute_mean_transfer(study, DEFAULT_VIEW)
    gain = estimate_gain_over_untrained(study, trained_grid, partial(_compute_mean_transfer, study))
    row = {
        "layer": study.transfer_layer,
        "train_rows": train_row_count,
        "untrained_auroc": trained_grid[0, 0] - gain.value,
    }
    table = pd.DataFrame([row | build_interval_columns(auroc=estimate_auroc(trained_grid), lead=gain)])
    evidence = Evidence("entangled", UNTRAINED_GAIN, gain)
    return Result({"untrained_transfer": table}, [evidence], rows=get_mean_test_row_count(study))


def _get_non_pairwise_subsets(study: Study) -> list[TaskSubset]:
    task_subsets = [
        subset
        for subset in get_task_subsets(study, train_size=study.settings.untrained_train)
        if not subset.task.pairwise
    ]
    if len(task_subsets) < 2:
        raise Skip(f"The analysis requires at least 2 non-pairwise tasks, got {len(task_subsets)}.")
    return task_subsets


def _compute_mean_transfer(study: Study, view: View) -> FloatArray:
    """Return the mean cross-task AUROC under `view`, [1 + refit_count, 1 + bootstrap_count]."""
    study.prefetch_reads(get_reads(study, view))
    task_subsets = _get_non_pairwise_subsets(study)
    layer = study.transfer_layer
    settings = study.settings
    probe_batches = {}
    for subset in task_subsets:
        train = load_labeled_activations(study, subset.train, layer, view)
        seed = derive_task_seed(subset.name, settings.seed)
        weights = sample_refit_weights(train.groups, refit_count=settings.control_refits, seed=seed)
        probe_batches[subset.name] = fit_probe_batch(
            train.activations, train.labels, weights, **study.probe_options
        )
    test_rows_by_task = {
        subset.name: ScoredRows(RowMetadata.from_scenarios(subset.test), np.empty(0))
        for subset in task_subsets
    }
    grids = []
    for subset, weights in zip(
        task_subsets, compute_study_bootstrap_weights(test_rows_by_task, **study.resampling), strict=True
    ):
        test = load_labeled_activations(study, subset.test, layer, view)
        cross_task_logits = (
            probe_batch.compute_logits(test.activations)
            for name, probe_batch in probe_batches.items()
            if name != subset.name
        )
        grids += [compute_auroc_grid(test.labels, logits, weights) for logits in cross_task_logits]
    return np.mean(grids, axis=0)
