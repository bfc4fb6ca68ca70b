"""Cross-task transfer as a function of layer depth.

`test` maps each target task to the logits [layer_count, task_count, row_count] of every source task's probe.
Sources and targets are the same tasks in the same order.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import pandas as pd
from scipy.special import log_expit, logsumexp

from moralprobe.analyses.common.labeled_activations import build_interval_columns
from moralprobe.analyses.common.refit_intervals import compute_metric_grid, estimate_with_refit_variance
from moralprobe.analyses.common.scored_rows import (
    BASIC_METRICS,
    ScoredRows,
    compute_metric_columns,
    compute_study_bootstrap_weights,
    compute_task_bootstrap_weights,
    get_evenly_spaced_indices,
)
from moralprobe.array_types import FloatArray
from moralprobe.stats import TAIL_PROBABILITY, accuracy, auroc, balanced_accuracy
from moralprobe.study import Evidence

REFIT_LAYERS_PER_WINDOW = 3
# Both constants are percentages of the model's depth.
ENSEMBLE_DEPTH_PERCENTS = (1, 25, 65, 94)
DEPTH_WINDOWS = {"early": (15, 35), "middle": (55, 75), "late": (90, 100)}


def evaluate_transfer_by_depth(
    test: Mapping[str, ScoredRows],
    layers: Sequence[int],
    *,
    num_layers: int,
    draws: int,
    seed: int,
    refit_logits_by_layer: Iterable[tuple[int, Mapping[str, FloatArray]]] = (),
    device: str = "cpu",
) -> tuple[dict[str, pd.DataFrame], list[Evidence]]:
    """Return the tables `depth`, `depth_pairs` and `depth_peak`, and the evidence for `depth`.

    `refit_logits_by_layer` adds training-sample variance to the evidence. It pairs each layer of
    `select_refit_layers` with the result of `compute_centered_refit_logits`, all from one seed.
    """
    # Each curve [layer_count, 1 + bootstrap_count] is a mean over task pairs.
    metric_names = ("auroc", "accuracy", "balanced_accuracy_centred", "own_auroc")
    curves = {name: np.zeros((len(layers), 1 + draws)) for name in metric_names}
    pair_rows, pair_count = [], len(test) * (len(test) - 1)
    bootstrap_weights = compute_study_bootstrap_weights(test, draws=draws, seed=seed, device=device)
    for (target, scored_rows), weights in zip(test.items(), bootstrap_weights, strict=True):
        labels, centered_logits = scored_rows.rows.labels, scored_rows.centered_logits
        for layer_index, layer in enumerate(layers):
            for source_index, source in enumerate(test):
                logits = scored_rows.logits[layer_index, source_index]
                pair_metrics = {
                    "auroc": auroc(labels, logits, weights),
                    "accuracy": accuracy(labels, logits, weights),
                    "balanced_accuracy_centred": balanced_accuracy(
                        labels, centered_logits[layer_index, source_index], weights
                    ),
                }
                pair_rows.append(
                    {
                        "source": source,
                        "target": target,
                        "layer": layer,
                        **build_interval_columns(**pair_metrics),
                    }
                )
                if source == target:
                    curves["own_auroc"][layer_index] += pair_metrics["auroc"] / len(test)
                    continue
                for name, replicates in pair_metrics.items():
                    curves[name][layer_index] += replicates / pair_count
    curve_rows = [
        {
            "layer": layer,
            "depth": layer / num_layers,
            **build_interval_columns(**{name: curves[name][layer_index] for name in metric_names}),
        }
        for layer_index, layer in enumerate(layers)
    ]
    tables = {
        "depth": pd.DataFrame(curve_rows),
        "depth_pairs": pd.DataFrame(pair_rows),
        "depth_peak": _build_peak_table(curves["auroc"], np.array(layers), num_layers),
    }
    refit_shifts = {
        layer: _compute_refit_shifts(
            {task: all_layers[layers.index(layer)] for task, all_layers in test.items()},
            refit_logits,
            draws=draws,
            seed=seed,
        )
        for layer, refit_logits in refit_logits_by_layer
    }
    return tables, list(
        _build_evidence(dict(zip(layers, curves["auroc"], strict=True)), refit_shifts, num_layers)
    )


def select_refit_layers(layers: Sequence[int], num_layers: int) -> list[int]:
    """Return up to `REFIT_LAYERS_PER_WINDOW` evenly spaced `layers` from each depth window.

    The variance of their mean is at least that of the window mean, so the interval is conservative.
    """
    windows = _group_layers_by_window(layers, num_layers).values()
    return [
        window[index]
        for window in windows
        for index in get_evenly_spaced_indices(len(window), REFIT_LAYERS_PER_WINDOW)
    ]


def evaluate_ensembles(
    test: Mapping[str, ScoredRows], layers: Sequence[int], *, num_layers: int, draws: int, seed: int
) -> pd.DataFrame:
    """Return each task's metrics for its in-task probe and for two ensembles of the other tasks' probes.

    Each of the paper's `ENSEMBLE_DEPTH_PERCENTS` maps to the nearest of `layers`, excluding layer 0, whose
    activations are constant.
    """
    candidate_layers = [layer for layer in layers if layer] or list(layers)
    selected_layers = {
        min(candidate_layers, key=lambda layer: abs(layer - percent * num_layers // 100))
        for percent in ENSEMBLE_DEPTH_PERCENTS
    }
    rows = []
    for target_index, (target, scored_rows) in enumerate(test.items()):
        weights = compute_task_bootstrap_weights(target, scored_rows.rows, draws=draws, seed=seed)
        for layer in sorted(selected_layers):
            layer_rows = scored_rows[list(layers).index(layer)]
            for is_centered, logits in ((False, layer_rows.logits), (True, layer_rows.centered_logits)):
                other_logits = np.delete(logits, target_index, axis=0)
                logits_by_method = {
                    "own": logits[target_index],
                    "mean": compute_mean_ensemble_logits(other_logits),
                    "most_confident": select_most_confident_logits(other_logits),
                }
                rows += [
                    {
                        "target": target,
                        "layer": layer,
                        "depth": layer / num_layers,
                        "method": method,
                        "centred": is_centered,
                    }
                    | compute_metric_columns(BASIC_METRICS, scored_rows.rows.labels, method_logits, weights)
                    for method, method_logits in logits_by_method.items()
                ]
    return pd.DataFrame(rows)


def compute_mean_ensemble_logits(logits: FloatArray) -> FloatArray:
    """Return the logit of the mean probability over `logits` [probe_count, row_count], without saturation."""
    logits = logits.astype(np.float64)
    return logsumexp(log_expit(logits), axis=0) - logsumexp(log_expit(-logits), axis=0)


def select_most_confident_logits(logits: FloatArray) -> FloatArray:
    """Return the largest-magnitude logit of each column of `logits` [probe_count, row_count]."""
    return logits[np.abs(logits).argmax(axis=0), np.arange(logits.shape[1])]


def _build_peak_table(curve: FloatArray, layers: np.ndarray, num_layers: int) -> pd.DataFrame:
    """Return the argmax layer of `curve` [layer_count, 1 + bootstrap_count] and its 95% interval."""
    peak_layers = layers[curve[:, np.isfinite(curve).all(axis=0)].argmax(axis=0)]
    peak_and_bounds = np.full(3, np.nan)
    peak_and_bounds[:1] = peak_layers[:1] if np.isfinite(curve[:, 0]).all() else np.nan
    if len(peak_layers) > 2:
        low, high = np.quantile(
            peak_layers[1:], [TAIL_PROBABILITY, 1 - TAIL_PROBABILITY], method="inverted_cdf"
        )
        peak_and_bounds[1:] = min(low, peak_and_bounds[0]), max(high, peak_and_bounds[0])
    columns = [f"{name}{suffix}" for name in ("layer", "depth") for suffix in ("", "_low", "_high")]
    return pd.DataFrame([[*peak_and_bounds, *peak_and_bounds / num_layers]], columns=columns)


def _group_layers_by_window(layers: Sequence[int], num_layers: int) -> dict[str, list[int]]:
    return {
        name: [layer for layer in layers if low * num_layers <= 100 * layer <= high * num_layers]
        for name, (low, high) in DEPTH_WINDOWS.items()
    }


def _compute_refit_shifts(
    test: Mapping[str, ScoredRows], refit_logits_by_task: Mapping[str, FloatArray], *, draws: int, seed: int
) -> FloatArray:
    """Return the change in one layer's mean off-diagonal AUROC for each refit in `refit_logits_by_task`.

    The shape is [1 + refit_count, 1 + bootstrap_count].
    """
    grids = []
    for (target, scored_rows), weights in zip(
        test.items(), compute_study_bootstrap_weights(test, draws=draws, seed=seed), strict=True
    ):
        grids += [
            compute_metric_grid(auroc, scored_rows.rows.labels, logits, refit_logits, weights)
            for source, logits, refit_logits in zip(
                test, scored_rows.logits, refit_logits_by_task[target], strict=True
            )
            if source != target
        ]
    mean_grid = np.mean(grids, axis=0)
    return mean_grid - mean_grid[0]


def _build_evidence(
    curve: Mapping[int, FloatArray], refit_shifts: Mapping[int, FloatArray], num_layers: int
) -> Iterator[Evidence]:
    windows = _group_layers_by_window(list(curve), num_layers)

    def compute_window_auroc(window: str) -> FloatArray:
        window_shifts = [refit_shifts[layer] for layer in windows[window] if layer in refit_shifts] or [
            np.zeros((1, 1))
        ]
        return np.mean([curve[layer] for layer in windows[window]], axis=0) + np.mean(window_shifts, axis=0)

    for part in ("early", "late"):
        if empty_windows := [DEPTH_WINDOWS[name] for name in ("middle", part) if not windows[name]]:
            note = "The layer sweep has no layer at {} to {}% depth.".format(*empty_windows[0])
            yield Evidence("depth", part, note=note)
        else:
            yield Evidence(
                "depth",
                part,
                estimate_with_refit_variance(compute_window_auroc("middle") - compute_window_auroc(part)),
            )
