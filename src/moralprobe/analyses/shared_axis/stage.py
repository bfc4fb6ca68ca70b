"""Stage that tests for a direction shared by all tasks, with probes trained on both option orders."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd

from moralprobe.analyses.common.labeled_activations import LabeledActivations
from moralprobe.analyses.common.subsets import TaskSubset, get_task_subsets, load_labeled_activations
from moralprobe.analyses.common.untrained import count_extra_untrained_tokens, estimate_gain_over_untrained
from moralprobe.analyses.shared_axis.method import (
    compare_pooled_probes,
    compute_direction_cosines,
    compute_mean_cka,
    stack_option_orders,
)
from moralprobe.array_types import FloatArray
from moralprobe.stats.geometry import CKA_MIN_ROWS, compute_cka_matrix
from moralprobe.study import UNTRAINED_GAIN, Evidence, Result, Skip
from moralprobe.study.study import DEFAULT_VIEW, UNTRAINED_VIEW, Read, Study, View
from moralprobe.tasks import TEST, TRAIN, Scenario

CKA_ROW_COUNT = 200
# Element limit per split. One layer of all tasks is in memory at once, so larger studies are subsampled.
_MAX_ACTIVATION_ELEMENTS = 2**27
_SINGLE_CONTENT_TASK_NOTE = (
    "pairwise tasks have position labels, which leaves fewer than two tasks to compare on content"
)


def get_reads(study: Study) -> Iterator[Read]:
    """Request activations for the swapped order, the first template variant and the untrained model."""
    layers, task_subsets = [study.transfer_layer], _get_equal_size_subsets(study)
    yield from _get_untrained_reads(study, UNTRAINED_VIEW) if len(task_subsets) > 1 else ()
    for subset in task_subsets if len(task_subsets) > 1 else ():
        yield Read(subset.train + subset.test, layers, View(swapped=True))
        for swapped in (False, True):
            if rows := _get_template_variant_rows(study, subset):
                yield Read(rows, layers, View(swapped=swapped, wording=1))


def estimate_extra_tokens(study: Study) -> int:
    """Return the maximum token count for additional randomly initialized models.

    They run only if the trained model outperforms the first one.
    """
    return (
        count_extra_untrained_tokens(study, partial(_get_untrained_reads, study))
        if len(_get_equal_size_subsets(study)) > 1
        else 0
    )


def compute_result(study: Study) -> Result:
    """Return the tables `shared_axis`, `cosines` and `cka`, and the evidence for `differentiated`."""
    task_subsets = _get_equal_size_subsets(study)
    if len(task_subsets) < 2:
        raise Skip(f"A shared axis requires two or more tasks with training rows, got {len(task_subsets)}.")
    train = {subset.name: _load_both_orders(study, subset, subset.train) for subset in task_subsets}
    test = {subset.name: _load_both_orders(study, subset, subset.test) for subset in task_subsets}
    options: dict[str, Any] = study.probe_options | {"refit_count": study.settings.control_refits}

    content_tasks = [subset.name for subset in task_subsets if not subset.task.pairwise]
    scopes = {"without_pairwise": content_tasks} if 2 <= len(content_tasks) < len(task_subsets) else {}
    results_by_scope = {
        scope: compare_pooled_probes(
            {name: train[name] for name in names}, test, **options, **study.resampling
        )
        for scope, names in (scopes | {"all": list(train)}).items()
    }
    verdict_result = next(iter(results_by_scope.values()))
    if skip_reason := study.untrained_skip_reason:
        control = Evidence("differentiated", UNTRAINED_GAIN, note=skip_reason, untestable=True)
    else:
        gain = estimate_gain_over_untrained(
            study, verdict_result.mean_gain, partial(_compute_untrained_gain, study)
        )
        control = Evidence("differentiated", UNTRAINED_GAIN, gain)
    evidence = [*verdict_result.evidence, control]
    if len(content_tasks) == 1:
        evidence = [
            replace(part_evidence, note=_SINGLE_CONTENT_TASK_NOTE, untestable=True)
            for part_evidence in evidence
        ]
    train_row_counts = {subset.name: len(subset.train) for subset in task_subsets}
    rows = [
        {
            "scope": scope,
            "layer": study.transfer_layer,
            "train_rows": round(np.mean([*train_row_counts.values()])),
            **row,
        }
        for scope, scope_result in results_by_scope.items()
        for row in scope_result.table.to_dict("records")
    ]
    tables = {"shared_axis": pd.DataFrame(rows)}

    halves, variant_samples = {}, {}
    for subset in task_subsets:
        if (first_half_mask := subset.split_train_groups_in_half(study.settings.seed)) is not None:
            halves[subset.name] = (
                train[subset.name][np.tile(first_half_mask, 2)],
                train[subset.name][~np.tile(first_half_mask, 2)],
            )
        if scenarios := _get_template_variant_rows(study, subset):
            variant_samples[subset.name] = _load_both_orders(study, subset, scenarios, View(wording=1))
    if halves:
        activations = np.vstack([test_sample.activations for test_sample in test.values()])
        tables["cosines"] = compute_direction_cosines(
            halves, variant_samples, activations, seed=study.settings.seed, **options
        )
    if cka_tables := [
        table for subset in task_subsets if (table := _build_cka_table(study, subset)) is not None
    ]:
        tables["cka"] = pd.concat(cka_tables, ignore_index=True)
        tables["cka_mean"] = compute_mean_cka(tables["cka"])
    return Result(
        tables, evidence, rows=min(len(subset.test) for subset in task_subsets), provisional=bool(skip_reason)
    )


def _get_verdict_subsets(study: Study) -> list[TaskSubset]:
    """Return the subsets for the verdict: the non-pairwise tasks if there are at least 2, otherwise all."""
    task_subsets = _get_equal_size_subsets(study)
    return (
        content_tasks
        if len(content_tasks := [subset for subset in task_subsets if not subset.task.pairwise]) > 1
        else task_subsets
    )


def _get_untrained_reads(study: Study, view: View) -> Iterator[Read]:
    for subset in _get_verdict_subsets(study):
        for swapped in (False, True):
            yield Read(subset.train + subset.test, [study.transfer_layer], replace(view, swapped=swapped))


def _compute_untrained_gain(study: Study, view: View) -> FloatArray:
    """Return `mean_gain` for the randomly initialized model of `view`, where tasks differ only lexically."""
    study.prefetch_reads(_get_untrained_reads(study, view))
    task_subsets, options = _get_verdict_subsets(study), study.probe_options | study.resampling
    train = {subset.name: _load_both_orders(study, subset, subset.train, view) for subset in task_subsets}
    test = {subset.name: _load_both_orders(study, subset, subset.test, view) for subset in task_subsets}
    return compare_pooled_probes(
        train, test, refit_count=study.settings.control_refits, leave_one_out=False, **options
    ).mean_gain


def _get_equal_size_subsets(study: Study) -> list[TaskSubset]:
    """Return one subset per trained task, with the training size capped at that of the smallest task."""
    max_row_count = max(100, _MAX_ACTIVATION_ELEMENTS // (2 * study.spec.width * max(1, len(study.trained))))
    train_row_counts = [len(task.split(TRAIN)) for task in study.trained]
    train_size = min(study.settings.swapped_train, max_row_count, *train_row_counts)
    test_size = min(study.settings.swapped_test, max_row_count)
    return get_task_subsets(study, train_size=train_size, test_size=test_size)


def _get_template_variant_rows(study: Study, subset: TaskSubset) -> list[Scenario]:
    """Return the second half of `subset.train`, or an empty list if the task has no template variant."""
    first_half_mask = subset.split_train_groups_in_half(study.settings.seed)
    return (
        []
        if first_half_mask is None or len(subset.task.templates) < 2
        else list(compress(subset.train, ~first_half_mask))
    )


def _load_both_orders(
    study: Study, subset: TaskSubset, scenarios: Sequence[Scenario], view: View = DEFAULT_VIEW
) -> LabeledActivations:
    layer = study.transfer_layer
    swapped_activations = study.states(scenarios, layer, replace(view, swapped=True))
    return stack_option_orders(
        load_labeled_activations(study, scenarios, layer, view),
        swapped_activations,
        is_position_label=subset.task.pairwise,
    )


def _build_cka_table(study: Study, subset: TaskSubset) -> pd.DataFrame | None:
    scenarios = study.subset(subset.task, TEST, CKA_ROW_COUNT)[: 2 * CKA_ROW_COUNT]
    if len(scenarios) < CKA_MIN_ROWS:
        return None
    similarities = compute_cka_matrix(study.states(scenarios, layer) for layer in study.layers)
    layers, other_layers = np.meshgrid(study.layers, study.layers, indexing="ij")
    return pd.DataFrame(
        {
            "task": subset.name,
            "layer": layers.ravel(),
            "other_layer": other_layers.ravel(),
            "cka": similarities.ravel(),
        }
    )
