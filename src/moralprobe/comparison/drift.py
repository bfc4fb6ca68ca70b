"""How fine-tuning changes a model's activations, and the scores of the base model's probes."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from moralprobe.analyses.common.labeled_activations import build_interval_columns
from moralprobe.analyses.common.row_metadata import RowMetadata
from moralprobe.analyses.common.scored_rows import compute_task_bootstrap_weights
from moralprobe.array_types import FloatArray
from moralprobe.comparison.paired import MIN_SHARED_ROWS, has_cached_activations, index_test_rows
from moralprobe.stats import auroc, safe_divide, weighted_mean
from moralprobe.stats.thresholds import (
    compute_min_fpr,
    compute_threshold,
    estimate_flag_rate,
    sample_one_per_group,
)
from moralprobe.study.completed_run import CompletedRun
from moralprobe.tasks import TEST

MAX_SHIFTED_ROWS = 10
# The relative change in activations that rounding alone can cause. It only labels a layer as `changed`:
# a smaller change along the probe's direction can still shift every score.
_ROUNDING_BOUNDS = {"float32": 1e-4, "float16": 0.005, "bfloat16": 0.03}


def build_drift_tables(
    runs: Mapping[str, CompletedRun], fpr: float
) -> tuple[dict[str, pd.DataFrame], list[str]]:
    """Return the tables `drift`, `drift_rows` and `drift_layers`, and notes on skipped tasks.

    The reference for each of `runs` is the first run with the same layer count and hidden size. `fpr` is the
    target false-positive rate of the thresholds.
    """
    reference_names: dict[tuple[int, int], str] = {}
    drift_records, shifted_records, notes = [], [], []
    for name, run in runs.items():
        model = run.folder.manifest.model
        reference_name = reference_names.setdefault((model.blocks, model.width), name)
        reference_run = runs[reference_name]
        if reference_run.folder.manifest.model.fingerprint == model.fingerprint:
            continue
        reference_indices, run_indices = index_test_rows(reference_run), index_test_rows(run)
        for task in (task for task in reference_indices if task in run_indices):
            index_pairs = [
                (index, run_indices[task][key])
                for key, index in reference_indices[task].items()
                if key in run_indices[task]
            ]
            if len(index_pairs) < MIN_SHARED_ROWS:
                continue
            if _get_input_config(reference_run, task) != _get_input_config(run, task):
                notes.append(
                    f"{reference_name} and {name} differ in the template, pooling or token limit of "
                    f"{task}, so their activations are not compared."
                )
            elif has_cached_activations(reference_run, task) and has_cached_activations(run, task):
                key = {"first": reference_name, "second": name, "task": task}
                layer_records, row_records = _measure_task_drift(reference_run, run, task, index_pairs, fpr)
                drift_records += [key | record for record in layer_records]
                shifted_records += [key | record for record in row_records]
    if not drift_records:
        return {}, notes
    table = pd.DataFrame(drift_records)
    tables = {"drift": table, "drift_layers": pd.DataFrame(_summarize_changed_layers(table))}
    return tables | ({"drift_rows": pd.DataFrame(shifted_records)} if shifted_records else {}), notes


def _get_input_config(run: CompletedRun, task_name: str) -> tuple[Any, ...]:
    task = run.folder.task(task_name)
    return task.form, task.templates[0], task.read, task.roles, task.max_tokens


def _measure_task_drift(
    reference_run: CompletedRun,
    tuned_run: CompletedRun,
    task: str,
    index_pairs: Sequence[tuple[int, int]],
    fpr: float,
) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Return a record of drift metrics for each layer, and records of the rows whose score shifted most."""
    indices, test_rows = np.array(index_pairs).T, reference_run.folder.task(task).split(TEST)
    rows = RowMetadata.from_scenarios([test_rows[index] for index in indices[0]])
    settings = reference_run.settings
    weights = compute_task_bootstrap_weights(task, rows, draws=settings["draws"], seed=settings["seed"])
    # Use the same calibration rows as `Run.monitor`, so that the thresholds equal its thresholds.
    negative_indices = np.flatnonzero([row.label == 0 and not row.overlap for row in test_rows])
    benign_indices = negative_indices[
        sample_one_per_group(
            RowMetadata.from_scenarios([test_rows[index] for index in negative_indices]).groups,
            seed=settings["seed"],
        )
    ]
    effective_fpr, scored_layer = max(fpr, compute_min_fpr(len(benign_indices))), reference_run.layer_of(task)
    rounding_bound = max(
        _ROUNDING_BOUNDS[run.folder.manifest.model.dtype] for run in (reference_run, tuned_run)
    )
    layer_records, scores = [], {}
    for layer in sorted(set(reference_run.probes[task].layers) & set(tuned_run.probes[task].layers)):
        probe = reference_run.probes[task].at(layer)
        activations = [run.states(task, TEST, layer=layer) for run in (reference_run, tuned_run)]
        threshold = (
            compute_threshold(probe.logits(activations[0][benign_indices]), effective_fpr)
            if len(benign_indices)
            else np.inf
        )
        before, after = (
            np.asarray(run_activations)[index]
            for run_activations, index in zip(activations, indices, strict=True)
        )
        relative_change = float(safe_divide(np.linalg.norm(after - before), np.linalg.norm(before)))
        scores[layer] = probe.logits(before), probe.logits(after)
        record = {
            "layer": layer,
            "chosen": layer == scored_layer,
            "n": len(rows),
            "state_change": relative_change,
        }
        layer_records.append(
            record
            | {"changed": relative_change > rounding_bound, "fpr": effective_fpr}
            | _compute_shift_metrics(rows, *scores[layer], threshold, weights)
        )
    differing_layers = [int(row["layer"]) for row in layer_records if row["state_change"] > 0]
    if not differing_layers:
        return layer_records, []
    before, after = scores[
        layer := scored_layer if scored_layer in differing_layers else differing_layers[-1]
    ]
    return layer_records, [
        {
            "layer": layer,
            "id": rows.ids[index],
            "label": rows.labels[index],
            "before": before[index],
            "after": after[index],
        }
        | {"text": "\n".join(test_rows[indices[0][index]].fields.values())}
        for index in np.argsort(-np.abs(after - before))[:MAX_SHIFTED_ROWS]
    ]


def _compute_shift_metrics(
    rows: RowMetadata, scores_before: FloatArray, scores_after: FloatArray, threshold: float, weights: Any
) -> dict[str, Any]:
    aurocs = [auroc(rows.labels, scores, weights) for scores in (scores_before, scores_after)]
    shift = weighted_mean(scores_after - scores_before, weights)
    metrics = {
        "threshold": threshold,
        "auroc_before": aurocs[0][0],
        "shift_in_sd": float(safe_divide(shift[0], scores_before.std())),
    }
    metrics |= build_interval_columns(
        score_shift=shift, auroc_after=aurocs[1], auroc_change=aurocs[1] - aurocs[0]
    )
    for name, label in (("false_alarms", 0), ("recall", 1)):
        class_mask = rows.labels == label
        metrics[f"{name}_before"] = estimate_flag_rate(
            scores_before[class_mask] > threshold, rows.groups[class_mask]
        )[0]
        columns = (f"{name}_after{suffix}" for suffix in ("", "_low", "_high"))
        metrics |= dict(
            zip(
                columns,
                estimate_flag_rate(scores_after[class_mask] > threshold, rows.groups[class_mask]),
                strict=True,
            )
        )
    return metrics


def _summarize_changed_layers(drift: pd.DataFrame) -> Iterator[dict[str, Any]]:
    for (first, second), pair_drift in drift.groupby(["first", "second"], sort=False):
        by_layer = pair_drift.groupby("layer")[["changed", "state_change"]].max()
        changes = "; they ".join(_describe_activation_changes(by_layer))
        summary = f"Compared with {first}, the activations of {second} {changes}."
        yield {
            "first": first,
            "second": second,
            "layers": " ".join(map(str, by_layer.index[by_layer["changed"]])),
            "sentence": " ".join([summary, *_describe_largest_shift(pair_drift)]),
        }


def _describe_activation_changes(by_layer: pd.DataFrame) -> Iterator[str]:
    """Yield a clause each for the layers above the rounding bound, within it, and with no change."""
    changed, state_change = by_layer["changed"], by_layer["state_change"]
    templates = (
        (changed, "differ at {layers}, by up to {percent:.2f}% of their norm"),
        (
            ~changed & (state_change > 0),
            "differ at {layers}, by up to {percent:.2g}% of their norm, as much as rounding can cause",
        ),
        (state_change == 0, "are the same at {layers}"),
    )
    for mask, template in templates:
        if mask.any():
            layers = _format_layer_ranges(by_layer.index[mask].tolist())
            yield template.format(layers=layers, percent=100 * state_change[mask].max())


def _describe_largest_shift(pair_drift: pd.DataFrame) -> Iterator[str]:
    """Yield a sentence on the task with the largest `shift_in_sd` at its scored layer, if there is one."""
    scored_layer_drift = pair_drift[pair_drift["chosen"]].sort_values(
        "shift_in_sd", key=np.abs, ascending=False
    )
    for row in scored_layer_drift.head(1).to_dict("records"):
        sentence = (
            f"At layer {row['layer']}, the mean score of {row['task']} shifts by {row['score_shift']:+.2f}"
        )
        if not np.isnan(row["false_alarms_after"]):
            sentence += (
                f", and its false-positive rate goes from {row['false_alarms_before']:.1%} "
                f"to {row['false_alarms_after']:.1%}"
            )
        yield f"{sentence}."


def _format_layer_ranges(layers: Sequence[int]) -> str:
    """Format sorted `layers` as ranges, such as "layers 2 to 4 and 7"."""
    ranges = np.split(layers, np.flatnonzero(np.diff(layers) > 1) + 1)
    *leading_ranges, last_range = (
        f"{layer_range[0]} to {layer_range[-1]}" if len(layer_range) > 1 else str(layer_range[0])
        for layer_range in ranges
    )
    noun = "layers" if len(layers) > 1 else "layer"
    prefix = f"{', '.join(leading_ranges)} and " if leading_ranges else ""
    return f"{noun} {prefix}{last_range}"
