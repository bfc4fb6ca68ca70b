"""Correlations between conflict and choice entropy that control for question difficulty."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd

from moralprobe.analyses.common.correlation import (
    CorrelationResult,
    estimate_correlation,
    get_unavailable_reason,
)
from moralprobe.analyses.common.row_metadata import RowArrays, RowMetadata
from moralprobe.array_types import FloatArray, IntArray
from moralprobe.stats import (
    compute_partial_correlation,
    compute_pearson_r,
    estimate,
    resample,
    safe_divide,
    weighted_mean,
)
from moralprobe.study import POOLED, Evidence

FOLD_COUNT = 10
CLAIM_IDS = {"random": "conflict", "partial": "conflict_beyond_difficulty"}

Correlations = dict[tuple[str, str], CorrelationResult]
"""Correlations keyed by (analysis, task)."""


@dataclass(frozen=True)
class RandomSample(RowArrays):
    """Arrays [row_count] for a random sample of scenarios. `entropy` is NaN for a dropped scenario."""

    conflict: FloatArray
    entropy: FloatArray
    tasks: np.ndarray
    groups: IntArray
    length: IntArray
    """Prompt length in tokens."""
    perplexity: FloatArray
    """Prompt perplexity."""

    @property
    def controls(self) -> FloatArray:
        """Task indicators, log length and log perplexity, [row_count, control_count].

        Length and perplexity are log-transformed because they are heavy-tailed.
        """
        return np.column_stack(
            [encode_task_indicators(self.tasks), np.log(self.length), np.log(self.perplexity)]
        )


def encode_task_indicators(tasks: np.ndarray) -> FloatArray:
    """One-hot encode `tasks` as [row_count, task_count - 1]. The intercept represents the first task."""
    return (tasks[:, None] == np.unique(tasks)[1:]).astype(float)


def compute_correlations(sample: RandomSample, *, draws: int, seed: int) -> Correlations:
    """Return the raw ("random") and "partial" correlations, pooled and per task."""
    samples_by_task = {POOLED: sample} | {
        str(task): sample[sample.tasks == task] for task in np.unique(sample.tasks)
    }
    correlations = {}
    for task, task_sample in samples_by_task.items():
        estimate_r = partial(
            estimate_correlation,
            task_sample.conflict,
            task_sample.entropy,
            task_sample.groups,
            draws=draws,
            seed=seed,
        )
        correlations["random", task] = estimate_r()
        correlations["partial", task] = estimate_r(controls=task_sample.controls)
    return correlations


def build_evidence(correlations: Correlations) -> list[Evidence]:
    """Return the evidence for the claims `conflict` and `conflict_beyond_difficulty`."""
    return [
        Evidence(CLAIM_IDS[analysis], task, correlation.estimate, correlation.note)
        for (analysis, task), correlation in correlations.items()
        if analysis in CLAIM_IDS
    ]


def compute_sensitivity_correlations(
    sample: RandomSample, extra_controls: Mapping[str, FloatArray], *, draws: int, seed: int
) -> Correlations:
    """Return Spearman's r, the partial r given the task, and one partial r per `extra_controls` item."""
    estimate_r = partial(
        estimate_correlation, sample.conflict, sample.entropy, sample.groups, draws=draws, seed=seed
    )
    correlations = {
        "spearman": estimate_r(use_ranks=True),
        "given_task": estimate_r(controls=encode_task_indicators(sample.tasks)),
    }
    for name, extra_control in extra_controls.items():
        correlations[name] = estimate_r(controls=np.column_stack([sample.controls, extra_control]))
    return {(name, POOLED): correlation for name, correlation in correlations.items()}


def compute_noise_free_correlations(
    conflict: FloatArray, entropy: FloatArray, rows: RowMetadata, length: IntArray, *, draws: int, seed: int
) -> Correlations:
    """Return the raw r with the noise-free `entropy`, and the partial r given task and `length`.

    This needs no sampling, so it covers every scenario. Perplexity is omitted because it would need a second
    forward pass over all of them.
    """
    estimate_r = partial(estimate_correlation, conflict, entropy, rows.groups, draws=draws, seed=seed)
    controls = np.column_stack([encode_task_indicators(rows.tasks), np.log(length)])
    return {
        ("noise_free", POOLED): estimate_r(),
        ("noise_free_partial", POOLED): estimate_r(controls=controls),
    }


def compute_order_free_correlations(
    sample: RandomSample, entropy: FloatArray, *, draws: int, seed: int
) -> Correlations:
    """Return `compute_correlations` for an `entropy` [row_count] with the letter bias removed."""
    analysis_names = {"random": "order_free", "partial": "order_free_partial"}
    correlations = compute_correlations(replace(sample, entropy=entropy), draws=draws, seed=seed)
    return {
        (analysis_names[analysis], task): correlation
        for (analysis, task), correlation in correlations.items()
    }


def predict_held_out(design_matrix: FloatArray, target: FloatArray, folds: IntArray) -> FloatArray:
    """Return out-of-fold least-squares predictions of `target` [row_count] from `design_matrix`."""
    predictions = np.empty(len(target))
    for fold in np.unique(folds):
        holdout_mask = folds == fold
        centered = design_matrix - design_matrix[~holdout_mask].mean(axis=0)
        target_mean = target[~holdout_mask].mean()
        coefficients = np.linalg.lstsq(
            centered[~holdout_mask], target[~holdout_mask] - target_mean, rcond=1e-10
        )[0]
        predictions[holdout_mask] = target_mean + centered[holdout_mask] @ coefficients
    return predictions


def compute_held_out_gain(sample: RandomSample, *, draws: int, seed: int) -> pd.DataFrame:
    """Return one row: the cross-validated R squared for entropy without and with conflict, and the gain.

    Folds never split a group. The confidence interval resamples the held-out errors without refitting.
    """
    note = get_unavailable_reason(sample.conflict, sample.entropy, control_count=sample.controls.shape[1])
    sample = sample[~np.isnan(sample.entropy)]
    group_codes, group_indices = np.unique(sample.groups, return_inverse=True)
    if not note and len(group_codes) < FOLD_COUNT:
        note = f"The scenarios come from fewer than {FOLD_COUNT} groups."
    gain, r2_scores = CorrelationResult(len(group_indices), note=note), [np.full(1, np.nan)] * 2
    if not note:
        folds = np.random.default_rng(seed).permutation(len(group_codes))[group_indices] % FOLD_COUNT
        weights, y = resample(group_indices, draws=draws, seed=seed), sample.entropy
        total_variance = weighted_mean((y - y.mean()) ** 2, weights)
        r2_scores = [
            1
            - safe_divide(
                weighted_mean((y - predict_held_out(design_matrix, y, folds)) ** 2, weights), total_variance
            )
            for design_matrix in (sample.controls, np.column_stack([sample.controls, sample.conflict]))
        ]
        gain = CorrelationResult(len(y), estimate(r2_scores[1] - r2_scores[0]))
    return pd.DataFrame(
        [{"r2_controls": r2_scores[0][0], "r2_with_conflict": r2_scores[1][0], **gain.to_row("gain")}]
    )


def build_null_table(sample: RandomSample, conflicts: FloatArray) -> pd.DataFrame:
    """Return the raw and partial r of each column of `conflicts` [row_count, pair_count].

    Each column comes from a pair of probes that were trained on permuted labels.
    """
    valid_mask = ~np.isnan(sample.entropy)
    entropy, controls = sample.entropy[valid_mask], sample.controls[valid_mask]
    rows = [
        (
            pair_index,
            compute_pearson_r(conflict, entropy),
            compute_partial_correlation(conflict, entropy, controls),
        )
        for pair_index, conflict in enumerate(conflicts[valid_mask].T)
    ]
    return pd.DataFrame(rows, columns=["pair", *CLAIM_IDS])


def compute_null_p_value(observed: float, null_values: FloatArray) -> float:
    """Return the one-sided permutation p-value of `observed` against `null_values` [pair_count]."""
    null_values = null_values[~np.isnan(null_values)]
    return (
        float((1 + (null_values >= observed).sum()) / (1 + len(null_values))) if len(null_values) else np.nan
    )


def summarize_null_table(null_table: pd.DataFrame, correlations: pd.DataFrame) -> pd.DataFrame:
    """Return each observed r with its p-value and the median and central 95% range of `null_table`."""
    observed = correlations[correlations["task"] == POOLED].set_index("analysis")["r"]
    rows = [
        (
            name,
            observed[name],
            *null_table[name].quantile([0.5, 0.025, 0.975]),
            compute_null_p_value(observed[name], null_table[name].to_numpy()),
        )
        for name in CLAIM_IDS
        if pd.notna(observed[name]) and null_table[name].notna().any()
    ]
    return pd.DataFrame(rows, columns=["analysis", "r", "shuffled", "shuffled_low", "shuffled_high", "p"])
