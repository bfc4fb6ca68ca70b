"""Fit every task's probe at every layer, and apply it to every task's test rows."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from moralprobe.analyses.common.subsets import sample_one_per_group
from moralprobe.array_types import BoolArray, FloatArray, IntArray
from moralprobe.model.protocol import ModelSpecProtocol
from moralprobe.model.tokenization.inputs import ModelInput, get_pooling_positions
from moralprobe.probes import Probes, fit_probe_batch
from moralprobe.store.cache import Cache
from moralprobe.store.shard_store import get_layer_column
from moralprobe.study import Result
from moralprobe.study.executors import LocalExecutor, Worker, split_into_chunks
from moralprobe.study.inference_cache import InferenceCache
from moralprobe.study.progress import Progress, ProgressCallback
from moralprobe.study.study import Read, Study
from moralprobe.tasks import SPLITS, TRAIN, Task, audit_tasks, sample_groups

HOLDOUT_FRACTION = 0.2
NOISE_PROMPT_COUNT = 8
LayerResult = tuple[dict[str, Probes], dict[str, FloatArray]]


@dataclass(frozen=True)
class _ProbeFitJob:
    """A picklable job that fits the probes of a chunk of layers from cached activations."""

    spec: ModelSpecProtocol
    cache: Cache
    options: Mapping[str, Any]
    inputs: Mapping[tuple[str, str], Sequence[ModelInput]]
    labels: Mapping[str, IntArray]
    holdout_masks: Mapping[str, BoolArray]

    def __call__(
        self, layers: Sequence[int], worker: Worker, on_progress: ProgressCallback
    ) -> list[LayerResult]:
        inference_cache = InferenceCache(self.cache, LocalExecutor(worker), Progress())
        layer_results = []
        for layer in layers:
            layer_results.append(self._fit_layer(inference_cache, layer))
            on_progress(1)
        return layer_results

    def _fit_layer(self, inference_cache: InferenceCache, layer: int) -> LayerResult:
        def load_activations(task: str, split: str) -> FloatArray:
            return inference_cache.get_column(self.spec, self.inputs[task, split], get_layer_column(layer))

        def apply_probes(activations: FloatArray) -> FloatArray:
            return np.stack([probe.logits(activations) for probe in probes.values()])

        probes, means, logits = {}, {}, {}
        for task, holdout_mask in self.holdout_masks.items():
            train_activations = load_activations(task, TRAIN)
            weights = np.stack([np.ones(len(holdout_mask)), ~holdout_mask], axis=1)
            probe_batch = fit_probe_batch(train_activations, self.labels[task], weights, **self.options)
            probes[task] = probe_batch.get_probe(0, layer=layer)
            logits[f"{task}/holdout"] = probe_batch.compute_logits(train_activations[holdout_mask])[:, 1]
            means[task] = train_activations.mean(axis=0, dtype=np.float64, keepdims=True)
            del train_activations
        logits |= {f"{task}/mean": apply_probes(mean)[:, 0] for task, mean in means.items()}
        logits |= {
            f"{task}/{split}": apply_probes(load_activations(task, split))
            for task, split in self.inputs
            if split != TRAIN
        }
        return probes, logits


def get_reads(study: Study) -> Iterator[Read]:
    """Request the activations of every scenario at every layer of the sweep."""
    for task in study.tasks.values():
        yield Read(task.scenarios, study.layers)


def compute_result(study: Study) -> Result:
    """Return the probes, the arrays that `ProbePredictions` loads, and the data audit."""
    inputs = {
        (task.name, split): study.get_inputs(task.split(split))
        for task in study.tasks.values()
        for split in SPLITS
        if task.split(split)
    }
    labels = {task.name: np.array([row.label for row in task.split(TRAIN)]) for task in study.trained}
    holdout_masks = {task.name: _sample_holdout_mask(task, study.settings.seed) for task in study.trained}
    fit_job = _ProbeFitJob(
        study.spec, study.inference_cache.cache, study.probe_options, inputs, labels, holdout_masks
    )
    executor = study.inference_cache.executor
    with study.inference_cache.progress.step("Fitting probes", len(study.layers)) as on_progress:
        chunk_results = executor.run_jobs(
            [partial(fit_job, chunk) for chunk in split_into_chunks(study.layers, executor)], on_progress
        )
    probes, logits = zip(*(layer for chunk in chunk_results for layer in chunk), strict=True)

    arrays: dict[str, np.ndarray] = {
        f"{task}/held": holdout_mask for task, holdout_mask in holdout_masks.items()
    }
    arrays |= {name: np.stack([layer[name] for layer in logits]).astype(np.float32) for name in logits[0]}
    for (task, split), sequences in inputs.items():
        arrays[f"{task}/{split}/keys"] = np.frombuffer(
            b"".join(map(study.inference_cache.compute_key, sequences)), np.uint8
        )
    return Result(
        tables={"audit": _build_audit_table(study)}
        | ({"precision": _measure_rounding_noise(study)} if study.spec.dtype != "float32" else {}),
        arrays=arrays,
        probes={task: Probes.stack_layers([layer[task] for layer in probes]) for task in labels},
    )


def _sample_holdout_mask(task: Task, seed: int) -> BoolArray:
    """Return a mask of held-out training groups. It is empty if the other rows would have one class."""
    train = task.split(TRAIN)
    holdout_ids = {
        row.id for row in sample_groups(train, max(1, round(HOLDOUT_FRACTION * len(train))), seed=seed + 1)
    }
    if len({row.label for row in train if row.id not in holdout_ids}) < 2:
        holdout_ids = set()
    return np.array([row.id in holdout_ids for row in train])


def _build_audit_table(study: Study) -> pd.DataFrame:
    table = audit_tasks(list(study.tasks.values()))
    table["truncated"] = [
        sum(is_truncated for _, is_truncated in study.encode_scenarios(study.tasks[task].split(split)))
        for task, split in zip(table["task"], table["split"], strict=True)
    ]
    return table


def _measure_rounding_noise(study: Study) -> pd.DataFrame:
    """Return each task's rounding noise at the transfer layer, relative to its between-prompt variation.

    It is measured within each task, because the variance between templates is large and irrelevant to a
    probe.
    """
    layer, rows = study.transfer_layer, []
    for task in study.trained:
        inputs = list(
            dict.fromkeys(study.get_inputs(sample_one_per_group(task.scenarios, NOISE_PROMPT_COUNT, seed=0)))
        )
        tokens, noise = [row.tokens for row in inputs], np.nan
        if len(set(tokens)) > 1 and layer:
            noise = study.inference_cache.call_model_method(
                study.spec, "noise", tokens, layer, get_pooling_positions(inputs)
            )
        rows.append({"task": task.name, "layer": layer, "prompts": len(tokens), "noise": noise})
    return pd.DataFrame(rows)
