"""Labeled rows with their probe logits, bootstrap weights, and metrics as table columns."""

import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from moralprobe.analyses.common.labeled_activations import (
    build_interval_columns,
    compute_joint_bootstrap_weights,
)
from moralprobe.analyses.common.refit_intervals import Metric
from moralprobe.analyses.common.row_metadata import RowMetadata
from moralprobe.array_types import BoolArray, FloatArray, IntArray
from moralprobe.stats import Weights, accuracy, auroc, balanced_accuracy, resample

Metrics = Mapping[str, Metric]
BASIC_METRICS: Metrics = {"accuracy": accuracy, "balanced_accuracy": balanced_accuracy, "auroc": auroc}
UNSEEN_SUBSET = "unseen contexts"


@dataclass(frozen=True)
class ScoredRows:
    """One task's labeled `rows` and their `logits` [..., row_count]. The caller defines the leading axes.

    Adding `centering_shifts` [...] to the logits centers each probe on this task's training mean.
    """

    rows: RowMetadata
    logits: FloatArray
    centering_shifts: FloatArray | None = None

    def __getitem__(self, index: Any) -> "ScoredRows":
        """Index the leading (probe) axes of `logits` and `centering_shifts`."""
        return ScoredRows(
            self.rows,
            self.logits[index],
            None if self.centering_shifts is None else self.centering_shifts[index],
        )

    def select_rows(self, row_mask: BoolArray) -> "ScoredRows":
        """Return the rows where `row_mask` [row_count] is true."""
        return ScoredRows(self.rows[row_mask], self.logits[..., row_mask], self.centering_shifts)

    @property
    def centered_logits(self) -> FloatArray:
        """`logits` plus `centering_shifts`, if there are any."""
        return (
            self.logits
            if self.centering_shifts is None
            else self.logits + np.expand_dims(self.centering_shifts, -1)
        )

    def get_subsets(self) -> dict[str, "ScoredRows"]:
        """Return the non-empty proper subsets by name: one per row kind, and the unseen contexts."""
        masks = {str(kind): self.rows.kinds == kind for kind in dict.fromkeys(self.rows.kinds) if kind}
        masks[UNSEEN_SUBSET] = ~self.rows.seen
        return {name: self.select_rows(mask) for name, mask in masks.items() if mask.any() and not mask.all()}


def derive_task_seed(task: str, seed: int) -> int:
    """Return a seed that depends only on `task` and `seed`, and not on the study's other tasks."""
    return zlib.crc32(task.encode(), seed)


def compute_task_bootstrap_weights(
    task: str, rows: RowMetadata, *, draws: int, seed: int, device: str = "cpu"
) -> Weights:
    """Return bootstrap weights for `rows`. They are seeded by `task`, so all tables use the same ones."""
    return resample(
        rows.groups,
        labels=rows.labels,
        draws=draws,
        seed=derive_task_seed(task, seed),
        device=_get_metric_device(device),
    )


def compute_study_bootstrap_weights(
    test_rows: Mapping[str, ScoredRows], *, draws: int, seed: int, device: str = "cpu"
) -> Iterable[Weights]:
    """Return the bootstrap weights of each task in `test_rows`, for a statistic that combines tasks."""
    rows_by_task = {task: scored_rows.rows for task, scored_rows in test_rows.items()}
    return compute_joint_bootstrap_weights(
        list(rows_by_task.values()), draws=draws, seed=seed, device=_get_metric_device(device)
    ) or (
        compute_task_bootstrap_weights(task, task_rows, draws=draws, seed=seed, device=device)
        for task, task_rows in rows_by_task.items()
    )


def _get_metric_device(device: str) -> str:
    # The metrics return float64, which MPS does not support.
    return "cpu" if device == "mps" else device


def compute_metric_columns(
    metrics: Metrics, labels: IntArray, logits: FloatArray, weights: Weights
) -> dict[str, float]:
    """Return the columns n, majority (the majority-class accuracy), and each metric with its interval."""
    replicates = {name: metric(labels, logits, weights) for name, metric in metrics.items()}
    return {"n": len(labels), "majority": max(labels.mean(), 1 - labels.mean())} | build_interval_columns(
        **replicates
    )


def get_evenly_spaced_indices(item_count: int, max_count: int) -> list[int]:
    """Return at most `max_count` evenly spaced indices from 0 to `item_count - 1`, inclusive."""
    return np.linspace(0, item_count - 1, min(item_count, max_count)).round().astype(int).tolist()
