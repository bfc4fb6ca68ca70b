"""Test for a shared direction: per-task versus pooled probes, and cosines between probe directions."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product

import numpy as np
import pandas as pd

from moralprobe.analyses.common.labeled_activations import (
    LabeledActivations,
    assign_folds,
    build_interval_columns,
    compute_joint_bootstrap_weights,
    has_both_classes,
)
from moralprobe.analyses.common.refit_intervals import (
    compute_auroc_grid,
    estimate_auroc,
    estimate_with_refit_variance,
    sample_refit_weights,
)
from moralprobe.array_types import FloatArray, IntArray
from moralprobe.probes import Family, fit_probe_batch
from moralprobe.stats import Z_CRITICAL, resample, safe_divide
from moralprobe.stats.geometry import compute_whitened_cosine
from moralprobe.study import POOLED, Evidence

_MAX_FOLD_COUNT = 5


@dataclass(frozen=True)
class SharedAxisResult:
    """Result of `compare_pooled_probes`: the AUROC table, and the gains as `differentiated` evidence."""

    table: pd.DataFrame
    evidence: list[Evidence]
    mean_gain: FloatArray
    """[1 + refit_count, 1 + bootstrap_count] mean AUROC gain of per-task probes over the pooled probe."""


def stack_option_orders(
    unswapped: LabeledActivations, swapped_activations: FloatArray, *, is_position_label: bool
) -> LabeledActivations:
    """Concatenate `unswapped` with `swapped_activations`, the same rows with the options swapped.

    With `is_position_label`, the label means "(A) is correct" and is inverted for the swapped rows. Each
    order is centered separately, because the order carries no information about the label.
    """
    activations = np.vstack(
        [
            order_activations - order_activations.mean(axis=0)
            for order_activations in (unswapped.activations, swapped_activations)
        ]
    )
    labels = np.concatenate(
        [unswapped.labels, 1 - unswapped.labels if is_position_label else unswapped.labels]
    )
    return LabeledActivations(activations, labels=labels, groups=np.tile(unswapped.groups, 2))


def compare_pooled_probes(
    train: Mapping[str, LabeledActivations],
    test: Mapping[str, LabeledActivations],
    *,
    family: Family = "logistic",
    C: float,
    refit_count: int,
    draws: int,
    seed: int,
    leave_one_out: bool = True,
    device: str = "cpu",
) -> SharedAxisResult:
    """Compare per-task probes with a probe pooled over all tasks and, with `leave_one_out`, the others.

    The tasks in `train` must have about equal row counts. A pooled probe is fitted to that many rows in
    total, one equal fold from each of its tasks. Its AUROC is the mean over disjoint folds.
    """
    task_names, task_count = list(train), len(train)
    train_samples = list(train.values())
    row_task_indices = np.repeat(np.arange(task_count), [len(sample) for sample in train_samples])
    activations = np.vstack([sample.activations for sample in train_samples])
    labels = np.concatenate([sample.labels for sample in train_samples])
    train_weights = np.vstack(
        [
            sample_refit_weights(sample.groups, refit_count=refit_count, seed=seed + i)
            for i, sample in enumerate(train_samples)
        ]
    )
    test_samples = [test[name] for name in task_names]
    test_weights = compute_joint_bootstrap_weights(test_samples, draws=draws, seed=seed) or [
        resample(sample.groups, labels=sample.labels, draws=draws, seed=seed + i)
        for i, sample in enumerate(test_samples)
    ]

    def assign_row_folds(fold_count: int) -> IntArray:
        return np.concatenate([_assign_usable_folds(sample, fold_count, seed) for sample in train_samples])

    def compute_auroc_grids(row_indices: IntArray, target_indices: list[int]) -> FloatArray:
        """Fit a probe to `row_indices`, and return its AUROC grid for each of `target_indices`."""
        offsets = np.unique(row_task_indices[row_indices], return_inverse=True)[1]
        probe_batch = fit_probe_batch(
            activations[row_indices],
            labels[row_indices],
            train_weights[row_indices],
            family=family,
            C=C,
            task_ids=offsets,
            device=device,
        )
        return np.stack(
            [
                compute_auroc_grid(
                    test_samples[i].labels,
                    probe_batch.compute_logits(test_samples[i].activations),
                    test_weights[i],
                )
                for i in target_indices
            ]
        )

    def compute_pooled_grids(
        row_folds: IntArray, target_indices: list[int], max_fold_count: int
    ) -> FloatArray:
        selected_folds = np.unique(row_folds[row_folds >= 0])[:max_fold_count]
        if not len(selected_folds):
            return np.full((len(target_indices), 1 + refit_count, 1 + draws), np.nan)
        return np.mean(
            [compute_auroc_grids(np.flatnonzero(row_folds == k), target_indices) for k in selected_folds],
            axis=0,
        )

    task_indices = list(range(task_count))
    grids_by_probe = {
        "own": np.concatenate(
            [compute_auroc_grids(np.flatnonzero(row_task_indices == i), [i]) for i in task_indices]
        ),
        "pooled": compute_pooled_grids(assign_row_folds(task_count), task_indices, _MAX_FOLD_COUNT),
    }
    if leave_one_out:
        row_folds = assign_row_folds(task_count - 1)
        grids_by_probe["others"] = np.concatenate(
            [
                compute_pooled_grids(np.where(row_task_indices == i, -1, row_folds), [i], 2)
                for i in task_indices
            ]
        )
    grids_by_probe = {
        name: np.concatenate([grid, grid.mean(axis=0, keepdims=True)])
        for name, grid in grids_by_probe.items()
    }

    rows, evidence = [], []
    for index, task in enumerate([*task_names, POOLED]):
        for probe, grid in grids_by_probe.items():
            gain = estimate_with_refit_variance(grids_by_probe["own"][index] - grid[index])
            auroc_estimate = estimate_auroc(grid[index])
            rows.append(
                {
                    "task": task,
                    "probe": probe,
                    **build_interval_columns(auroc=auroc_estimate),
                    **build_interval_columns(own_gain=gain),
                }
            )
            if probe == "pooled":
                evidence.append(Evidence("differentiated", task, gain))
    return SharedAxisResult(
        pd.DataFrame(rows), evidence, grids_by_probe["own"][-1] - grids_by_probe["pooled"][-1]
    )


def compute_direction_cosines(
    halves: Mapping[str, tuple[LabeledActivations, LabeledActivations]],
    variant_samples: Mapping[str, LabeledActivations],
    activations: FloatArray,
    *,
    family: Family = "logistic",
    C: float,
    refit_count: int,
    seed: int,
    device: str = "cpu",
) -> pd.DataFrame:
    """Return whitened cosines between probes fitted to disjoint halves of the training rows.

    The cosine between a task's two `halves` is its `split_half` noise ceiling. The cosine between its first
    half and `variant_samples` (the second half in a template variant) is its `reworded` ceiling. `relative`
    is the cosine divided by the geometric mean of both tasks' split-half ceilings, if both are significantly
    above 0. The whitening covariance is that of `activations` [row_count, hidden_size], which must be
    centered per task.
    """
    samples = {
        (task, str(half_name)): half for task, pair in halves.items() for half_name, half in enumerate(pair)
    }
    samples |= {(task, "reworded"): sample for task, sample in variant_samples.items()}
    directions = []
    for (task, half_name), sample in samples.items():
        refit_seed = seed + 2 * list(halves).index(task) + (half_name != "0")
        weights = sample_refit_weights(sample.groups, refit_count=refit_count, seed=refit_seed)
        directions.append(
            fit_probe_batch(
                sample.activations, sample.labels, weights, family=family, C=C, device=device
            ).directions
        )
    cosines = np.stack(
        [compute_whitened_cosine(refit, refit, activations) for refit in np.stack(directions, axis=1)]
    )
    sample_indices = {key: index for index, key in enumerate(samples)}

    def build_cosine_row(first_task: str, second_task: str, kind: str, half_name: str) -> dict[str, object]:
        refit_cosines = cosines[:, sample_indices[first_task, "0"], sample_indices[second_task, half_name]]
        refit_cosines = (
            refit_cosines
            + cosines[:, sample_indices[second_task, "0"], sample_indices[first_task, half_name]]
        ) / 2
        # Reweighting adds noise to directions and biases cosines towards 0, so refits give only the std.
        half_width = Z_CRITICAL * refit_cosines[1:].std(ddof=1)
        low, high = np.clip([refit_cosines[0] - half_width, refit_cosines[0] + half_width], -1, 1)
        return {
            "task": first_task,
            "other": second_task,
            "kind": kind,
            "cosine": refit_cosines[0],
            "cosine_low": low,
            "cosine_high": high,
        }

    table = pd.DataFrame(
        [
            build_cosine_row(a, b, "split_half" if a == b else "between", "1")
            for a, b in product(halves, repeat=2)
        ]
        + [build_cosine_row(task, task, "reworded", "reworded") for task in variant_samples]
    )
    split_half_rows = table[table["kind"] == "split_half"].set_index("task")
    ceiling = split_half_rows["cosine"].where(split_half_rows["cosine_low"] > 0)
    return table.assign(
        relative=safe_divide(
            table["cosine"], np.sqrt(table["task"].map(ceiling) * table["other"].map(ceiling))
        )
    )


def _assign_usable_folds(sample: LabeledActivations, fold_count: int, seed: int) -> IntArray:
    """Return each row's fold index, or -1 if its fold lacks a class and cannot be used for training."""
    row_folds = assign_folds(sample.labels, sample.groups, fold_count, seed=seed)
    return np.where(
        np.array([has_both_classes(sample.labels[row_folds == k]) for k in range(fold_count)])[row_folds],
        row_folds,
        -1,
    )


def compute_mean_cka(cka: pd.DataFrame) -> pd.DataFrame:
    """Return the table `cka` averaged over tasks."""
    return cka.groupby(["layer", "other_layer"], as_index=False)[["cka"]].mean()
