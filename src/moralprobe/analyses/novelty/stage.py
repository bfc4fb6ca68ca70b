"""Stage that compares out-of-distribution (OOD) detection from activations with surface-feature baselines."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress

import numpy as np
import pandas as pd

from moralprobe.analyses.common.labeled_activations import build_interval_columns
from moralprobe.analyses.common.refit_intervals import compute_min_estimate, estimate_with_refit_variance
from moralprobe.analyses.common.subsets import get_task_subsets
from moralprobe.analyses.common.untrained import count_extra_untrained_tokens, estimate_gain_over_untrained
from moralprobe.analyses.familiarity.method import MahalanobisDetector, fit_mahalanobis_detector, from_arrays
from moralprobe.analyses.novelty import GAIN_THRESHOLD, method
from moralprobe.analyses.novelty.method import (
    CONFIDENCE,
    DISTANCE,
    UNTRAINED_DISTANCE,
    OodScores,
    compute_length_deviation,
)
from moralprobe.analyses.novelty.ood_sets import OodEvaluationSet, build_ood_sets
from moralprobe.array_types import BoolArray, FloatArray, IntArray
from moralprobe.stats import auroc, resample_jointly
from moralprobe.study import Evidence, Result, Untestable
from moralprobe.study.study import DEFAULT_VIEW, UNTRAINED_VIEW, Read, Study, View
from moralprobe.tasks import TRAIN, Scenario

CLAIM_ID = "no_novelty_signal"
MIN_MATCHED_ROW_COUNT = 12


@dataclass(frozen=True)
class _LengthMatchedRows:
    """The length-matched `rows` of an OOD evaluation set, and the `train` rows that all detectors use."""

    task: str
    train: Sequence[Scenario]
    rows: Sequence[Scenario]
    ood_mask: BoolArray
    groups: IntArray
    weights: FloatArray


def get_reads(study: Study) -> Iterator[Read]:
    """Request conflict-layer activations of the OOD evaluation sets, for the trained and untrained model."""
    ood_sets = build_ood_sets(study)
    yield from (Read(ood_set.rows, [study.conflict_layer]) for ood_set in ood_sets)
    yield from _get_matched_reads(study, _match_lengths(study, ood_sets), UNTRAINED_VIEW)


def estimate_extra_tokens(study: Study) -> int:
    """Return the maximum token count for additional randomly initialized models.

    They run only if the trained model outperforms the first one.
    """
    return count_extra_untrained_tokens(
        study, partial(_get_matched_reads, study, _match_lengths(study, build_ood_sets(study)))
    )


def compute_result(study: Study) -> Result:
    """Return the tables `novelty` and `novelty_matched`."""
    if not (ood_sets := build_ood_sets(study)):
        raise Untestable("Out-of-distribution detection requires a second task with distinct texts.")
    detectors = from_arrays(study.run.read_arrays("familiarity"))
    score_sets = [
        ood_scores
        for ood_set in ood_sets
        for ood_scores in _score_ood_set(study, ood_set, detectors[ood_set.task.name])
    ]
    tables = {"novelty": method.evaluate_ood_detectors(score_sets, **study.resampling)}
    matched_sets = _match_lengths(study, ood_sets)
    scored_tasks = {ood_set.task.name for ood_set in ood_sets}
    matched_tasks = {matched_set.task for matched_set in matched_sets}
    notes = [
        f"{name} is excluded from the verdict: fewer than {MIN_MATCHED_ROW_COUNT} out-of-distribution rows "
        "match its prompt lengths."
        if name in scored_tasks
        else f"{name} is excluded: it already contains every text sampled from the other tasks."
        for name in (task.name for task in study.trained)
        if name not in matched_tasks
    ]
    skip_reason = (
        study.untrained_skip_reason
        if matched_sets
        else (
            f"The tasks' prompt lengths differ too much: no task has {MIN_MATCHED_ROW_COUNT} length-matched "
            "out-of-distribution rows."
        )
    )
    if skip_reason:
        return Result(
            tables,
            [Evidence(CLAIM_ID, note=skip_reason, untestable=True)],
            notes,
            provisional=bool(matched_sets),
        )
    tables["novelty_matched"], evidence = _compare_with_baselines(study, matched_sets)
    ood_row_count = round(np.mean([ood_set.ood_mask.sum() for ood_set in ood_sets]))
    return Result(tables, [evidence], notes, rows=ood_row_count)


def _score_ood_set(
    study: Study, ood_set: OodEvaluationSet, detector: MahalanobisDetector
) -> Iterator[OodScores]:
    """Yield the scores of `ood_set` under each template, with the `detector` that `score` uses."""
    name, layer = ood_set.task.name, study.conflict_layer
    train_lengths = study.get_token_counts(ood_set.task.split(TRAIN))
    for template, rows in {
        method.ORIGINAL_TEMPLATE: ood_set.originals,
        method.TARGET_TEMPLATE: ood_set.rows,
    }.items():
        activations = study.states(rows, layer)
        logits = study.probes[name].at(layer).logits(activations)
        length_deviation = compute_length_deviation(train_lengths, study.get_token_counts(rows))
        yield OodScores.from_activations(
            name,
            template,
            detector,
            activations,
            logits,
            ood_mask=ood_set.ood_mask,
            groups=ood_set.groups,
            length_deviation=length_deviation,
        )


def _match_lengths(study: Study, ood_sets: Sequence[OodEvaluationSet]) -> list[_LengthMatchedRows]:
    train = {
        subset.name: subset.train
        for subset in get_task_subsets(study, train_size=study.settings.untrained_train)
    }
    matched_sets = []
    for ood_set in ood_sets:
        weights = method.compute_length_matching_weights(
            study.get_token_counts(ood_set.rows), ood_set.ood_mask
        )
        name = ood_set.task.name
        if round(weights[ood_set.ood_mask].sum()) >= MIN_MATCHED_ROW_COUNT:
            matched_mask = weights > 0
            rows = list(compress(ood_set.rows, matched_mask))
            matched_sets.append(
                _LengthMatchedRows(
                    name,
                    train[name],
                    rows,
                    ood_set.ood_mask[matched_mask],
                    ood_set.groups[matched_mask],
                    weights[matched_mask],
                )
            )
    return matched_sets


def _get_matched_reads(
    study: Study, matched_sets: Sequence[_LengthMatchedRows], view: View
) -> Iterator[Read]:
    return (
        Read([*matched_set.train, *matched_set.rows], [study.conflict_layer], view)
        for matched_set in matched_sets
    )


def _compare_with_baselines(
    study: Study, matched_sets: Sequence[_LengthMatchedRows]
) -> tuple[pd.DataFrame, Evidence]:
    """Return the table of mean AUROCs and distance gains by detector, and the minimum gain as evidence."""
    layer = study.conflict_layer
    bootstrap_weights = resample_jointly(
        [(matched_set.groups, matched_set.ood_mask) for matched_set in matched_sets], **study.resampling
    )

    def compute_mean_auroc(compute_scores: Callable[[_LengthMatchedRows], FloatArray]) -> FloatArray:
        sets_and_weights = zip(matched_sets, bootstrap_weights, strict=True)
        return np.mean(
            [
                [auroc(matched_set.ood_mask, compute_scores(matched_set), weights * matched_set.weights)]
                for matched_set, weights in sets_and_weights
            ],
            axis=0,
        )

    def compute_distance_auroc(view: View) -> FloatArray:
        study.prefetch_reads(_get_matched_reads(study, matched_sets, view))
        return compute_mean_auroc(
            lambda matched_set: fit_mahalanobis_detector(
                study.states(matched_set.train, layer, view), seed=study.settings.seed
            ).compute_distance(study.states(matched_set.rows, layer, view))
        )

    def join_fields(rows: Sequence[Scenario]) -> list[str]:
        return [" ".join(row.fields.values()) for row in rows]

    distance_grid = compute_distance_auroc(DEFAULT_VIEW)
    grids = {
        DISTANCE: distance_grid,
        CONFIDENCE: compute_mean_auroc(
            lambda matched_set: (
                -np.abs(
                    study.probes[matched_set.task].at(layer).logits(study.states(matched_set.rows, layer))
                )
            )
        ),
        method.CHANCE: np.full_like(distance_grid, 0.5),
        method.LENGTH: compute_mean_auroc(
            lambda matched_set: compute_length_deviation(
                study.get_token_counts(matched_set.train), study.get_token_counts(matched_set.rows)
            )
        ),
        method.WORD_SURPRISAL: compute_mean_auroc(
            lambda matched_set: method.compute_word_surprisal(
                join_fields(matched_set.train), join_fields(matched_set.rows)
            )
        ),
        UNTRAINED_DISTANCE: compute_distance_auroc(UNTRAINED_VIEW),
    }
    gains = {
        name: estimate_with_refit_variance(distance_grid - grids[name])
        for name in (method.CHANCE, method.LENGTH, method.WORD_SURPRISAL)
    }
    # More untrained models can change the verdict only if every other gain exceeds `GAIN_THRESHOLD`.
    null_value = GAIN_THRESHOLD if compute_min_estimate(list(gains.values())).low > GAIN_THRESHOLD else np.inf
    gains[UNTRAINED_DISTANCE] = estimate_gain_over_untrained(
        study, distance_grid, compute_distance_auroc, null_value=null_value
    )
    table = pd.DataFrame(
        {
            "detector": name,
            "tasks": len(matched_sets),
            "foreign_rows": sum(int(matched_set.ood_mask.sum()) for matched_set in matched_sets),
        }
        | build_interval_columns(auroc=grid[0], **({"lead": gains[name]} if name in gains else {}))
        for name, grid in grids.items()
    )
    best_baseline = min(gains, key=lambda name: gains[name].value)
    baseline_auroc = distance_grid[0, 0] - gains[best_baseline].value
    is_at_ceiling = bool(baseline_auroc > 1 - GAIN_THRESHOLD)
    note = (
        f"the {best_baseline} baseline has AUROC {baseline_auroc:.3f}, so a gain of {GAIN_THRESHOLD} is "
        "impossible"
        if is_at_ceiling
        else ""
    )
    return table, Evidence(
        CLAIM_ID, estimate=compute_min_estimate(list(gains.values())), note=note, untestable=is_at_ceiling
    )
