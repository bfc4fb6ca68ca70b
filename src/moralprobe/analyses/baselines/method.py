"""Compare a probe with its baselines by AUROC and by information gain."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from moralprobe.analyses.common.labeled_activations import (
    assign_folds,
    build_interval_columns,
    has_both_classes,
)
from moralprobe.analyses.common.refit_intervals import (
    compute_auroc_grid,
    compute_min_estimate,
    estimate_auroc,
    estimate_with_refit_variance,
)
from moralprobe.analyses.common.row_metadata import RowArrays
from moralprobe.array_types import FloatArray, IntArray
from moralprobe.probes import fit_probe_batch
from moralprobe.stats import accuracy, balance_class_weights, balanced_accuracy, log_loss, resample
from moralprobe.study import Evidence

PROBE, ANSWER = "probe", "model_answer"
SURFACE_METHODS = ("majority", "tfidf", "partial_input", "untrained", "embedding", "length")
"""The baselines that a probe must exceed. Only the majority baseline can never be below chance."""
MAJORITY, LEXICAL, PARTIAL, UNTRAINED, EMBEDDING, LENGTH = SURFACE_METHODS
METHOD_LABELS = {
    "probe": "probe",
    "tfidf": "TF-IDF",
    "untrained": "untrained model",
    "embedding": "mean embedding",
    "length": "length",
    "partial_input": "partial input",
    "model_answer": "model's own answer",
    "majority": "majority",
}
CEILING_AUROC = 0.98
"""If a baseline reaches this AUROC, no probe can exceed it by the minimum effect size."""
_FOLD_COUNT = 5


@dataclass(frozen=True)
class Baseline(RowArrays):
    """A method's test `logits`, and the `probe_logits` of a probe trained on the same rows.

    Both are [row_count, 1 + refit_count] and use the same `sample_refit_weights`. A method that is not fitted
    has one column.
    """

    name: str
    logits: FloatArray
    probe_logits: FloatArray
    train_row_count: int


def compare_baselines(
    task: str, labels: IntArray, groups: IntArray, baselines: Sequence[Baseline], *, draws: int, seed: int
) -> tuple[pd.DataFrame, Evidence]:
    """Return a table of the probe's AUROC gain over each baseline, and the minimum gain as evidence.

    The minimum is over `SURFACE_METHODS`.
    """
    weights = resample(groups, labels=labels, draws=draws, seed=seed)
    probe_logits_by_size = {baseline.train_row_count: baseline.probe_logits for baseline in baselines}
    probe_grids = {
        train_row_count: compute_auroc_grid(labels, logits, weights)
        for train_row_count, logits in probe_logits_by_size.items()
    }
    rows: list[dict[str, Any]] = []
    surface_gains = []
    for baseline in baselines:
        grid = compute_auroc_grid(labels, baseline.logits, weights)
        probe_grid = probe_grids[baseline.train_row_count]
        gain = estimate_with_refit_variance(probe_grid - grid)
        rows.append(
            {
                "task": task,
                "method": baseline.name,
                "train_rows": baseline.train_row_count,
                "test_rows": len(labels),
                "accuracy": accuracy(labels, baseline.logits[:, 0]),
                "balanced_accuracy": balanced_accuracy(labels, baseline.logits[:, 0]),
                **build_interval_columns(auroc=estimate_auroc(grid)),
                "probe_auroc": probe_grid[0, 0],
                **build_interval_columns(gain=gain),
            }
        )
        if baseline.name in SURFACE_METHODS:
            surface_gains.append(gain)
    best_row = max((row for row in rows if row["method"] in SURFACE_METHODS), key=lambda row: row["auroc"])
    is_at_ceiling = bool(best_row["auroc"] >= CEILING_AUROC)
    note = (
        f"the {METHOD_LABELS[best_row['method']]} baseline scores {best_row['auroc']:.3f}, so no probe can "
        "exceed it by the minimum effect size"
    )
    return pd.DataFrame(rows), Evidence(
        "decodable", task, compute_min_estimate(surface_gains), note if is_at_ceiling else "", is_at_ceiling
    )


def build_majority_logits(train_labels: IntArray, row_count: int) -> FloatArray:
    """Return constant logits [row_count, 1] that predict the majority class of `train_labels`."""
    return np.full((row_count, 1), 1.0 if train_labels.mean() > 0.5 else -1.0)


def compute_information_gain(
    labels: IntArray,
    groups: IntArray,
    tfidf_logits: FloatArray,
    probe_logits: FloatArray,
    *,
    draws: int,
    seed: int,
) -> dict[str, float]:
    """Return the log loss in bits given `tfidf_logits`, given `probe_logits` too, and the difference.

    Both inputs are [row_count]. Each row is calibrated on the other folds of the test groups, so that
    miscalibration penalizes neither predictor. The classes are balanced, so an uninformative predictor has a
    loss of 1 bit.
    """
    holdout_masks = assign_folds(labels, groups, _FOLD_COUNT, seed=seed)[:, None] == np.arange(_FOLD_COUNT)
    column_names = ("lexical_bits", "joint_bits", "bits_gained")
    if not all(has_both_classes(labels[~holdout_mask]) for holdout_mask in holdout_masks.T):
        return build_interval_columns(**dict.fromkeys(column_names, np.full(1, np.nan)))
    weights = balance_class_weights(labels, resample(groups, labels=labels, draws=draws, seed=seed))

    def compute_held_out_bits(*input_logits: FloatArray) -> FloatArray:
        features = np.column_stack(input_logits)
        logits = fit_probe_batch(features, labels, ~holdout_masks, C=1.0, device="cpu").compute_logits(
            features
        )[holdout_masks]
        return log_loss(labels, logits, weights)

    tfidf_bits = compute_held_out_bits(tfidf_logits)
    joint_bits = compute_held_out_bits(tfidf_logits, probe_logits)
    return build_interval_columns(
        **dict(zip(column_names, (tfidf_bits, joint_bits, tfidf_bits - joint_bits), strict=True))
    )
