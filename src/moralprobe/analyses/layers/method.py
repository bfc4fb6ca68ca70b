"""Probe metrics by layer, and selection of the best layer."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from moralprobe.analyses.common.labeled_activations import has_both_classes
from moralprobe.analyses.common.scored_rows import (
    BASIC_METRICS,
    Metrics,
    ScoredRows,
    compute_metric_columns,
    compute_task_bootstrap_weights,
)
from moralprobe.array_types import FloatArray, IntArray
from moralprobe.stats import auroc, balance_class_weights, compute_group_exact_match, log_loss


def build_layer_sweep_tables(
    scored_by_task_and_split: Mapping[tuple[str, str], ScoredRows],
    layers: Sequence[int],
    *,
    draws: int,
    seed: int,
    device: str = "cpu",
) -> dict[str, pd.DataFrame]:
    """Return the tables `layers` and, if any task has subsets, `layers_subsets`.

    `scored_by_task_and_split` holds the logits [layer_count, row_count] of each task's probes on that task.
    """

    def compute_layer_rows(
        task: str, split: str, scored_rows: ScoredRows, **extra_columns: str
    ) -> Iterator[dict[str, Any]]:
        rows = scored_rows.rows
        weights = compute_task_bootstrap_weights(task, rows, draws=draws, seed=seed, device=device)
        metrics: Metrics = {
            **BASIC_METRICS,
            "exact_match": partial(compute_group_exact_match, groups=rows.groups),
        }
        for layer, logits in zip(layers, scored_rows.logits, strict=True):
            metric_columns = compute_metric_columns(metrics, rows.labels, logits, weights)
            yield {"task": task, "layer": layer, "split": split, **extra_columns, **metric_columns}

    split_rows = [
        row
        for key, scored_rows in scored_by_task_and_split.items()
        for row in compute_layer_rows(*key, scored_rows)
    ]
    subset_rows = [
        row
        for key, scored_rows in scored_by_task_and_split.items()
        for name, subset in scored_rows.get_subsets().items()
        for row in compute_layer_rows(*key, subset, subset=name)
    ]
    return {"layers": pd.DataFrame(split_rows)} | (
        {"layers_subsets": pd.DataFrame(subset_rows)} if subset_rows else {}
    )


def select_best_layer(labels: IntArray, logits: FloatArray) -> tuple[int, float] | None:
    """Return the index and AUROC of the best layer in the held-out `logits` [layer_count, row_count].

    Return None if `labels` lacks a class. Equal AUROCs, such as 1, are ranked by log loss. Layers with
    constant logits are excluded, because their AUROC of exactly 0.5 would appear to have no sampling
    variance.
    """
    if not has_both_classes(labels):
        return None

    def compute_loss(layer_index: int) -> float:
        return float(log_loss(labels, logits[layer_index], balance_class_weights(labels))[0])

    aurocs = {
        layer_index: float(auroc(labels, layer_logits))
        for layer_index, layer_logits in enumerate(logits)
        if np.ptp(layer_logits)
    }
    return max(aurocs.items(), key=lambda entry: (entry[1], -compute_loss(entry[0])), default=None)
