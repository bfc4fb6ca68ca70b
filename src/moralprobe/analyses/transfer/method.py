"""Cross-task transfer and calibration of probes at one layer.

`test` maps each target task to the logits [task_count, row_count] of every source task's probe. Sources and
targets are the same tasks in the same order.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from moralprobe.analyses.common.labeled_activations import LabeledActivations
from moralprobe.analyses.common.refit_intervals import (
    compute_metric_grid,
    estimate_auroc,
    estimate_with_refit_variance,
    sample_refit_weights,
)
from moralprobe.analyses.common.scored_rows import (
    BASIC_METRICS,
    Metrics,
    ScoredRows,
    compute_metric_columns,
    compute_study_bootstrap_weights,
    compute_task_bootstrap_weights,
    derive_task_seed,
)
from moralprobe.array_types import FloatArray, IntArray
from moralprobe.probes import Family, fit_probe_batch
from moralprobe.stats import (
    Estimate,
    Weights,
    accuracy,
    auroc,
    balance_class_weights,
    brier_score,
    compute_mean_confidence,
    compute_positive_rate,
    compute_reliability_curve,
    ece,
    safe_divide,
)
from moralprobe.study import POOLED, Evidence

METRICS: Metrics = {
    **BASIC_METRICS,
    "confidence": compute_mean_confidence,
    "ece": ece,
    "share_positive": compute_positive_rate,
    "brier": brier_score,
}
CLASS_BALANCED_METRICS: Metrics = {
    "confidence_balanced": compute_mean_confidence,
    "ece_balanced": ece,
    "brier_balanced": brier_score,
}
TEST_CONDITIONS = ("own task", "other tasks", "other tasks, centred")
Grids = dict[tuple[str, str], FloatArray]
"""A statistic [1 + refit_count, 1 + bootstrap_count] for each (source, target) pair."""


def build_transfer_tables(
    test: Mapping[str, ScoredRows],
    *,
    layer: int,
    draws: int,
    seed: int,
    hard: Mapping[str, ScoredRows] | None = None,
) -> dict[str, pd.DataFrame]:
    """Return the `transfer`, `transfer_centred` and reliability tables, and any `transfer_subsets`."""

    def compute_pair_rows(target: str, scored_rows: ScoredRows) -> Iterator[dict[str, Any]]:
        labels = scored_rows.rows.labels
        weights = compute_task_bootstrap_weights(target, scored_rows.rows, draws=draws, seed=seed)
        balanced_weights = balance_class_weights(labels, weights)
        for source, is_centered, logits in _iterate_source_logits(test, scored_rows):
            metric_columns = compute_metric_columns(
                METRICS, labels, logits, weights
            ) | compute_metric_columns(CLASS_BALANCED_METRICS, labels, logits, balanced_weights)
            yield {
                "source": source,
                "target": target,
                "layer": layer,
                "centred": is_centered,
                **metric_columns,
            }

    pair_table = pd.DataFrame(
        [
            pair_row
            for target, scored_rows in test.items()
            for pair_row in compute_pair_rows(target, scored_rows)
        ]
    )
    pair_table = pair_table.sort_values(
        "source", key=lambda names: names.map(list(test).index), kind="stable"
    )
    centered_mask = pair_table.pop("centred")
    tables = {
        "transfer": pair_table[~centered_mask].reset_index(drop=True),
        "transfer_centred": pair_table[centered_mask].reset_index(drop=True),
        "transfer_reliability": _build_reliability_table(test),
    }
    tables["transfer_reliability_pooled"] = pool_reliability_bins(tables["transfer_reliability"])
    subset_rows = [
        {"split": split, "subset": name, **pair_row}
        for split, targets in (("test", test), ("test_hard", hard or {}))
        for target, scored_rows in targets.items()
        for name, subset in (
            ({} if split == "test" else {"all": scored_rows}) | scored_rows.get_subsets()
        ).items()
        for pair_row in compute_pair_rows(target, subset)
    ]
    return tables | ({"transfer_subsets": pd.DataFrame(subset_rows)} if subset_rows else {})


def build_transfer_evidence(
    test: Mapping[str, ScoredRows],
    *,
    draws: int,
    seed: int,
    pairwise_tasks: Collection[str] = (),
    refit_logits: Mapping[str, FloatArray] | None = None,
) -> list[Evidence]:
    """Return the evidence for `entangled`, `asymmetric` and `overconfident`.

    A probe can align with another task's direction by chance, and resampling test rows does not capture that
    variance. `refit_logits` adds it to the intervals. It maps each target to the centered logits [task_count,
    refit_count, row_count] of probes fitted on reweighted training groups.
    """
    auroc_grids: Grids = {}
    ece_grids: Grids = {}
    gap_grids: Grids = {}
    for (target, scored_rows), weights in zip(
        test.items(), compute_study_bootstrap_weights(test, draws=draws, seed=seed), strict=True
    ):
        labels = scored_rows.rows.labels
        balanced_weights = balance_class_weights(labels, weights)
        for source_index, (source, logits) in enumerate(zip(test, scored_rows.centered_logits, strict=True)):
            source_refit_logits = refit_logits[target][source_index] if refit_logits else ()
            auroc_grids[source, target] = compute_metric_grid(
                auroc, labels, logits, source_refit_logits, weights
            )
            ece_grids[source, target] = compute_metric_grid(
                ece, labels, logits, source_refit_logits, balanced_weights
            )
            gap_grids[source, target] = compute_metric_grid(
                _compute_confidence_gap, labels, logits, source_refit_logits, balanced_weights
            )
    return [
        *_build_entanglement_evidence(auroc_grids, [task for task in test if task not in pairwise_tasks]),
        *_build_asymmetry_evidence(auroc_grids, list(test)),
        *_build_overconfidence_evidence(gap_grids, ece_grids, list(test)),
    ]


def compute_centered_refit_logits(
    train: Iterable[tuple[str, LabeledActivations]],
    test: Iterable[FloatArray],
    *,
    refit_count: int,
    seed: int,
    family: Family = "logistic",
    C: float = 0.01,
    device: str = "auto",
) -> dict[str, FloatArray]:
    """Return `refit_logits` for `build_transfer_evidence`, from `train` samples and `test` activations.

    Pass generators in the same task order, so that only one task's activations are in memory at a time.
    """
    directions, intercepts, means = [], [], {}
    for task, sample in train:
        weights = sample_refit_weights(
            sample.groups, refit_count=refit_count, seed=derive_task_seed(task, seed)
        )[:, 1:]
        probe_batch = fit_probe_batch(
            sample.activations, sample.labels, weights, family=family, C=C, device=device
        )
        directions.append(probe_batch.directions)
        intercepts.append(probe_batch.intercepts)
        means[task] = probe_batch.means[:, 0]
    stacked_directions = np.stack(directions)
    logits_by_target: dict[str, FloatArray] = {}
    for (task, refit_means), activations in zip(means.items(), test, strict=True):
        center = refit_means.mean(axis=0)
        offsets = np.stack(intercepts) - (stacked_directions * (refit_means - center)).sum(
            axis=-1, keepdims=True
        )
        logits_by_target[task] = stacked_directions @ (activations - center).T + offsets
    return logits_by_target


def _build_entanglement_evidence(auroc_grids: Grids, tasks: list[str]) -> Iterator[Evidence]:
    if len(tasks) < 2:
        yield Evidence(
            "entangled",
            note=f"The claim requires at least 2 non-pairwise tasks, got {len(tasks)}.",
            untestable=True,
        )
        return
    cross_task = {
        source: np.mean([auroc_grids[source, target] for target in tasks if target != source], axis=0)
        for source in tasks
    }
    yield Evidence("entangled", POOLED, estimate_auroc(np.mean(list(cross_task.values()), axis=0)))
    for source, mean_grid in cross_task.items():
        yield Evidence("entangled", f"probe of {source}", estimate_auroc(mean_grid))


def _build_asymmetry_evidence(auroc_grids: Grids, tasks: list[str]) -> Iterator[Evidence]:
    def compute_relative_skill(source: str, target: str) -> FloatArray:
        return safe_divide(auroc_grids[source, target] - 0.5, auroc_grids[target, target] - 0.5)

    # The ratio has an unbounded confidence interval if its denominator, in-task AUROC - 0.5, can be 0.
    chance_level_tasks = [
        task for task in tasks if not estimate_with_refit_variance(auroc_grids[task, task][:1]).low > 0.5
    ]
    for first_task, second_task in combinations(tasks, 2):
        part = f"{first_task} / {second_task}"
        if chance_level_members := [task for task in (first_task, second_task) if task in chance_level_tasks]:
            note = f"The in-task AUROC of {chance_level_members[0]} is not significantly above chance."
            yield Evidence("asymmetric", part, note=note, untestable=True)
        else:
            yield Evidence(
                "asymmetric",
                part,
                estimate_with_refit_variance(
                    compute_relative_skill(first_task, second_task)
                    - compute_relative_skill(second_task, first_task)
                ),
            )


def _build_overconfidence_evidence(
    gap_grids: Grids, ece_grids: Grids, tasks: list[str]
) -> Iterator[Evidence]:
    """Yield the `overconfident` evidence. The verdict uses `gap_grids`, confidence minus accuracy.

    `ece_grids` is only displayed: sampling noise inflates the ECE of a calibrated probe, which masks a real
    increase.
    """

    def average_cross_and_in_task(grids: Grids, sources: list[str]) -> tuple[FloatArray, FloatArray]:
        cross_task = [grids[source, target] for source in sources for target in tasks if target != source]
        return np.mean(cross_task, axis=0), np.mean([grids[source, source] for source in sources], axis=0)

    def estimate_gap_increase(sources: list[str]) -> Estimate:
        cross_task, in_task = average_cross_and_in_task(gap_grids, sources)
        # Clip at 0, because in-task underconfidence is not evidence of cross-task overconfidence.
        return estimate_with_refit_variance(cross_task - np.maximum(in_task, 0))

    yield Evidence("overconfident", POOLED, estimate_gap_increase(tasks))
    for source in tasks:
        yield Evidence("overconfident", f"probe of {source}", estimate_gap_increase([source]))
    yield Evidence(
        "overconfident",
        "rise in ECE",
        estimate_with_refit_variance(np.subtract(*average_cross_and_in_task(ece_grids, tasks))),
    )


def _compute_confidence_gap(labels: IntArray, logits: FloatArray, weights: Weights) -> FloatArray:
    return compute_mean_confidence(labels, logits, weights) - accuracy(labels, logits, weights)


def _build_reliability_table(test: Mapping[str, ScoredRows]) -> pd.DataFrame:
    rows = []
    for target, scored_rows in test.items():
        labels = scored_rows.rows.labels
        for is_balanced, weights in (
            (False, np.ones((1, len(labels)))),
            (True, balance_class_weights(labels)),
        ):
            for source, is_centered, logits in _iterate_source_logits(test, scored_rows):
                bins = compute_reliability_curve(labels, logits, weights)
                bin_values = np.column_stack(
                    [bins.edges[:-1], bins.edges[1:], bins.fraction, bins.confidence, bins.accuracy]
                )
                rows += [(source, target, is_centered, is_balanced, *row) for row in bin_values]
    columns = [
        "source",
        "target",
        "centred",
        "balanced",
        "bin_low",
        "bin_high",
        "share",
        "confidence",
        "accuracy",
    ]
    return pd.DataFrame(rows, columns=columns)


def _iterate_source_logits(
    sources: Collection[str], scored_rows: ScoredRows
) -> Iterator[tuple[str, bool, FloatArray]]:
    """Yield `(source, is_centered, logits)` for all `sources`, first uncentered and then centered."""
    for is_centered, logits in ((False, scored_rows.logits), (True, scored_rows.centered_logits)):
        for source, source_logits in zip(sources, logits, strict=True):
            yield source, is_centered, source_logits


def pool_reliability_bins(bins: pd.DataFrame) -> pd.DataFrame:
    """Return each probe's class-balanced reliability `bins`, in-task and pooled over the other tasks."""
    bins = bins[bins.balanced & (bins.share > 0) & ~(bins.centred & (bins.source == bins.target))]
    conditions = np.select(
        [bins.source == bins.target, bins.centred], TEST_CONDITIONS[::2], TEST_CONDITIONS[1]
    )
    weighted = bins.assign(
        tested_on=conditions, **{column: bins[column] * bins.share for column in ("confidence", "accuracy")}
    )
    sums = weighted.groupby(["source", "tested_on", "bin_low"], sort=False)[
        ["share", "confidence", "accuracy"]
    ].sum()
    total = sums.share.groupby(["source", "tested_on"]).transform("sum")
    return sums.div(sums.share, axis=0).assign(share=sums.share / total).reset_index()
