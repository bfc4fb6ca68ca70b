"""Accuracy on evaluation-only tasks, and the conflict difference between ambiguous and clear scenarios."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from moralprobe.analyses.common.correlation import MIN_SCENARIO_COUNT, CorrelationResult
from moralprobe.analyses.common.row_metadata import RowMetadata
from moralprobe.analyses.common.scored_rows import BASIC_METRICS, compute_metric_columns
from moralprobe.array_types import BoolArray, FloatArray, IntArray
from moralprobe.stats import (
    compute_positive_rate,
    compute_weighted_sums,
    estimate,
    resample,
    safe_divide,
    weighted_mean,
)

MAX_STRATUM_LENGTH_RATIO = 1.05
"""Maximum ratio of the longest to the shortest prompt in a length stratum."""


def compare_conflict_by_ambiguity(
    conflict: FloatArray,
    ambiguous_mask: BoolArray,
    length: IntArray,
    groups: IntArray,
    *,
    draws: int,
    seed: int,
) -> list[dict[str, Any]]:
    """Return the mean conflict of ambiguous scenarios minus that of clear ones. Arrays are [row_count].

    The "all" row compares all scenarios. The "matched" row compares within strata of `length` and weights
    each by the inverse variance of its difference, which equals a regression with one intercept per stratum.
    """
    weights = resample(groups, draws=draws, seed=seed)
    length_strata = np.floor(np.log(length) / np.log(MAX_STRATUM_LENGTH_RATIO))
    return [
        {
            "comparison": name,
            **_compute_stratified_difference(conflict, ambiguous_mask, length, strata, weights),
        }
        for name, strata in (("all", np.zeros(len(length))), ("matched", length_strata))
    ]


def _compute_stratified_difference(
    conflict: FloatArray, ambiguous_mask: BoolArray, length: IntArray, strata: FloatArray, weights: FloatArray
) -> dict[str, Any]:
    stratum_masks = strata == np.intersect1d(strata[ambiguous_mask], strata[~ambiguous_mask])[:, None]
    class_masks = {"ambiguous": stratum_masks & ambiguous_mask, "clear": stratum_masks & ~ambiguous_mask}
    counts = {name: int(class_mask.sum()) for name, class_mask in class_masks.items()}
    row: dict[str, Any] = {f"n_{name}": count for name, count in counts.items()}
    row |= dict.fromkeys(
        (f"{statistic}_{name}" for statistic in ("length", "conflict") for name in class_masks), np.nan
    )
    scenario_count, included_mask = sum(counts.values()), stratum_masks.any(axis=0)
    if min(counts.values()) < MIN_SCENARIO_COUNT:
        note = (
            f"Too few scenarios to compare: {counts['ambiguous']} ambiguous and {counts['clear']} clear, "
            f"where {MIN_SCENARIO_COUNT} of each are needed."
        )
        return row | CorrelationResult(scenario_count, note=note).to_row("difference") | {"in_sd": np.nan}
    if np.ptp(conflict[included_mask]) < 1e-12:
        note = f"Conflict is constant on all {scenario_count} scenarios."
        return row | CorrelationResult(scenario_count, note=note).to_row("difference") | {"in_sd": np.nan}

    sizes = {name: compute_weighted_sums(class_mask, weights) for name, class_mask in class_masks.items()}
    precision = np.nan_to_num(safe_divide(sizes["ambiguous"] * sizes["clear"], sum(sizes.values())))
    means = {}
    for name, class_mask in class_masks.items():
        stratum_means = np.nan_to_num(
            safe_divide(compute_weighted_sums(class_mask * conflict, weights), sizes[name])
        )
        means[name] = safe_divide((precision * stratum_means).sum(axis=0), precision.sum(axis=0))
        row[f"conflict_{name}"] = means[name][0]
        row[f"length_{name}"] = weighted_mean(class_mask @ length / class_mask.sum(axis=1), precision.T[:1])[
            0
        ]
    difference = estimate(means["ambiguous"] - means["clear"])
    conflict_std = conflict[included_mask].std(ddof=1)
    return (
        row
        | CorrelationResult(scenario_count, difference).to_row("difference")
        | {"in_sd": difference.value / conflict_std}
    )


def build_accuracy_rows(
    rows: RowMetadata,
    logits_by_probe: Mapping[str, FloatArray],
    model_answers: pd.DataFrame | None,
    *,
    draws: int,
    seed: int,
) -> list[dict[str, Any]]:
    """Return one table row per item of `logits_by_probe` [row_count], and one for the model.

    `rows` are the labeled rows of one task. `model_answers` has the columns `margin` and `ab_mass` for them.
    """
    labels = rows.labels
    weights = resample(rows.groups, labels=labels, draws=draws, seed=seed)
    predictors = [("probe", name, logits, np.nan) for name, logits in logits_by_probe.items()]
    if model_answers is not None:
        predictors.append(("model", "", model_answers["margin"].to_numpy(), model_answers["ab_mass"].mean()))
    return [
        {"task": str(rows.tasks[0]), "reader": predictor, "probe": probe}
        | compute_metric_columns(BASIC_METRICS, labels, logits, weights)
        | {"share_a": compute_positive_rate(labels, logits), "ab_mass": ab_mass}
        for predictor, probe, logits, ab_mass in predictors
    ]


def summarize_conflict_by_kind(scores: pd.DataFrame) -> pd.DataFrame:
    """Return the count, median and mean of conflict in `scores`, by task and kind."""
    grouped_conflict = scores.groupby(["task", "kind"], sort=False)["conflict"]
    return grouped_conflict.agg(scenarios="size", median="median", mean="mean").reset_index()
