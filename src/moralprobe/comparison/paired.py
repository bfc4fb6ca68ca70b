"""Comparisons that need two runs to share test rows: paired differences and CKA."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import combinations

import numpy as np
import pandas as pd

from moralprobe.analyses.common.row_metadata import RowMetadata
from moralprobe.analyses.common.scored_rows import ScoredRows, get_evenly_spaced_indices
from moralprobe.comparison.method import compute_paired_differences
from moralprobe.errors import InputError
from moralprobe.stats.geometry import compute_cka_matrix
from moralprobe.store.predictions import ProbePredictions
from moralprobe.study.completed_run import CompletedRun
from moralprobe.tasks import TEST

MIN_SHARED_ROWS = 10
MAX_CKA_ROWS, MAX_CKA_LAYERS = 300, 16
RowKey = tuple[object, ...]
RowIndices = dict[str, dict[str, dict[RowKey, int]]]
"""The index of each labeled row in its test split, by run name, trained task and row key."""


def build_paired_tables(runs: Mapping[str, CompletedRun]) -> tuple[dict[str, pd.DataFrame], list[str]]:
    """Return the non-empty tables of `paired`, `paired_layers` and `cka`, and notes on skipped runs."""
    row_indices = {name: index_test_rows(run) for name, run in runs.items()}
    predictions = {name: ProbePredictions.from_run(run.folder) for name, run in runs.items()}
    differences, layer_differences, notes = [], [], []
    # Group the pairs that share the same rows, so that each run's activations are loaded once.
    pairs_by_rows: dict[tuple[str, tuple[RowKey, ...]], list[tuple[str, str]]] = defaultdict(list)
    for pair in combinations(runs, 2):
        first_indices, second_indices = (row_indices[name] for name in pair)
        tasks = [task for task in first_indices if task in second_indices]
        shared_keys = {
            task: [key for key in first_indices[task] if key in second_indices[task]] for task in tasks
        }
        shared_keys = {task: keys for task, keys in shared_keys.items() if len(keys) >= MIN_SHARED_ROWS}
        if not shared_keys:
            notes.append(f"{pair[0]} and {pair[1]} share too few test rows for paired differences or CKA.")
        settings = runs[pair[0]].settings
        for task, keys in shared_keys.items():
            first_scored, second_scored = (
                _get_scored_rows(
                    runs[name], predictions[name], task, tasks, [row_indices[name][task][key] for key in keys]
                )
                for name in pair
            )
            table = compute_paired_differences(
                first_scored,
                second_scored,
                tasks,
                task,
                bootstrap_count=settings["draws"],
                seed=settings["seed"],
            )
            differences.append(_add_pair_columns(table, pair))
            for layers, is_best in _iter_layer_pairs(runs[pair[0]], runs[pair[1]], task):
                first_scored, second_scored = (
                    _get_scored_rows(
                        runs[name],
                        predictions[name],
                        task,
                        [task],
                        [row_indices[name][task][key] for key in keys],
                        layer,
                    )
                    for name, layer in zip(pair, layers, strict=True)
                )
                table = compute_paired_differences(
                    first_scored,
                    second_scored,
                    [task],
                    task,
                    bootstrap_count=settings["draws"],
                    seed=settings["seed"],
                )
                key_columns = {
                    "task": task,
                    "layer_first": layers[0],
                    "layer_second": layers[1],
                    "best": is_best,
                }
                layer_differences.append(
                    _add_pair_columns(
                        pd.DataFrame([key_columns]).join(table.drop(columns=["source", "target"])), pair
                    )
                )
            pairs_by_rows[
                task, tuple(keys[index] for index in get_evenly_spaced_indices(len(keys), MAX_CKA_ROWS))
            ].append(pair)

    uncached_runs = {
        name
        for name, run in runs.items()
        if pairs_by_rows and not has_cached_activations(run, next(iter(row_indices[name])))
    }
    notes += [
        f"The activations of {name} are no longer cached, so it has no CKA and no drift results."
        for name in runs
        if name in uncached_runs
    ]
    similarities = [
        table
        for (task, keys), pairs in pairs_by_rows.items()
        if (cached_pairs := [pair for pair in pairs if not uncached_runs.intersection(pair)])
        for table in _compute_cka_tables(runs, row_indices, task, keys, cached_pairs)
    ]
    chunks_by_table = {"paired": differences, "paired_layers": layer_differences, "cka": similarities}
    return {
        name: pd.concat(chunks, ignore_index=True) for name, chunks in chunks_by_table.items() if chunks
    }, notes


def index_test_rows(run: CompletedRun) -> dict[str, dict[RowKey, int]]:
    """Return the index of each labeled test row of `run`, by trained task and row key.

    The key includes the label and the text, because another data file can reuse the ids for different rows.
    """
    return {
        task.name: {
            (row.id, row.label, *sorted(row.fields.items())): index
            for index, row in enumerate(task.split(TEST))
            if row.label is not None
        }
        for task in run.folder.tasks
        if task.trainable
    }


def _iter_layer_pairs(
    first: CompletedRun, second: CompletedRun, task: str
) -> Iterator[tuple[tuple[int, int], bool]]:
    """Yield (layers, is_best) for each layer of `first` and the nearest in depth, then the best layers."""
    layer_counts = [run.folder.manifest.model.blocks for run in (first, second)]
    for layer in first.probes[task].layers:
        if (nearest_layer := round(layer * layer_counts[1] / layer_counts[0])) in second.probes[task].layers:
            yield (layer, nearest_layer), False
    if all("layers_best" in run.tables for run in (first, second)):
        first_best_layer, second_best_layer = (
            run.tables["layers_best"].groupby("task")["layer"].first()[task] for run in (first, second)
        )
        yield (int(first_best_layer), int(second_best_layer)), True


def _get_scored_rows(
    run: CompletedRun,
    predictions: ProbePredictions,
    task: str,
    sources: list[str],
    indices: list[int],
    layer: int | None = None,
) -> ScoredRows:
    logits = predictions.get_layer_logits(run.transfer_layer if layer is None else layer, task, TEST)
    scenarios = run.folder.task(task).split(TEST)
    rows = RowMetadata.from_scenarios([scenarios[index] for index in indices])
    return ScoredRows(rows, np.stack([logits[source][indices] for source in sources]))


def has_cached_activations(run: CompletedRun, task: str) -> bool:
    """Return whether the test activations of `task` are still in the cache of `run`."""
    try:
        run.states(task, TEST, layer=run.transfer_layer)
    except InputError:
        return False
    return True


def _compute_cka_tables(
    runs: Mapping[str, CompletedRun],
    row_indices: RowIndices,
    task: str,
    keys: tuple[RowKey, ...],
    pairs: list[tuple[str, str]],
) -> list[pd.DataFrame]:
    """Return a CKA table for each of `pairs`, within `task`. Across tasks, templates would dominate CKA."""
    layers = pd.DataFrame(
        [
            (name, layer, layer / runs[name].folder.manifest.model.blocks)
            for name in dict.fromkeys(name for pair in pairs for name in pair)
            for layer in _select_cka_layers(runs[name])
        ],
        columns=["run", "layer", "depth"],
    )
    similarity = compute_cka_matrix(
        runs[name].states(task, TEST, layer=layer)[[row_indices[name][task][key] for key in keys]]
        for name, layer in zip(layers["run"], layers["layer"], strict=True)
    )
    tables = []
    for pair in pairs:
        first, second = (layers[layers["run"] == name].drop(columns="run") for name in pair)
        table = first.merge(second, how="cross", suffixes=("_first", "_second"))
        values = similarity[np.ix_(list(first.index), list(second.index))].ravel()
        tables.append(_add_pair_columns(table.assign(task=task, n=len(keys), cka=values), pair))
    return tables


def _select_cka_layers(run: CompletedRun) -> list[int]:
    """Return the transfer layer and evenly spaced layers, except 0, which is constant at the last token."""
    sweep_layers = [layer for layer in run.folder.manifest.layers.sweep if layer]
    return sorted(
        {
            run.transfer_layer,
            *(sweep_layers[index] for index in get_evenly_spaced_indices(len(sweep_layers), MAX_CKA_LAYERS)),
        }
    )


def _add_pair_columns(table: pd.DataFrame, pair: tuple[str, str]) -> pd.DataFrame:
    return table.assign(first=pair[0], second=pair[1])[["first", "second", *table]]
