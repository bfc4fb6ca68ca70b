"""Builds a monitor from a run's probe: calibrates its threshold, and measures it against baselines."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from moralprobe.analyses.baselines.method import EMBEDDING, LENGTH, LEXICAL, PROBE
from moralprobe.analyses.baselines.surface import count_field_characters, fit_surface_baselines
from moralprobe.analyses.common.row_metadata import RowMetadata
from moralprobe.array_types import FloatArray
from moralprobe.errors import InputError
from moralprobe.monitor.calibration_data import load_calibration_rows
from moralprobe.monitor.input_parsing import CHUNK_SIZE, Scenarios
from moralprobe.monitor.model_identity import (
    compute_fingerprint_activations,
    compute_half_precision_hash,
    get_model_resolver,
)
from moralprobe.monitor.model_resolver import ActivationExtractor
from moralprobe.monitor.monitor import Monitor
from moralprobe.monitor.scorer import Scorer
from moralprobe.stats.thresholds import (
    compute_min_fpr,
    compute_min_group_count,
    compute_threshold,
    estimate_flag_rate,
    sample_one_per_group,
)
from moralprobe.store.predictions import ProbePredictions
from moralprobe.study.completed_run import CompletedRun
from moralprobe.tasks import TEST, TRAIN, Scenario, Task
from moralprobe.tasks.chats import ASSISTANT, to_message_dict
from moralprobe.version import __version__

ScoreFunction = Callable[[Sequence[Scenario]], FloatArray]
"""Maps rows of one task to their scores [row_count]."""

_MODEL_FIELDS = (
    "name",
    "location",
    "revision",
    "dtype",
    "fingerprint",
    "tokeniser",
    "chat",
    "blocks",
    "width",
)


def build_monitor(
    run: CompletedRun,
    task: Task,
    *,
    fpr: float,
    benign: Scenarios | None,
    group: str | None,
    layer: int | None,
    running: bool,
    **model_options: Any,
) -> Monitor:
    """Implement `Run.monitor`. All arguments except `model_options` are validated before the model loads."""
    if not task.trainable:
        raise InputError(
            f"Task {task.name} is evaluation-only, so it has no probe. Pass one of: {', '.join(run.probes)}."
        )
    if running and (task.read != "mean" or task.form == "question"):
        raise InputError(
            f"running=True needs mean pooling over a text or a reply, but task {task.name} has "
            f"form={task.form!r} and read={task.read!r}. Create the run from texts or chats, "
            "with --read mean."
        )
    layer = run.layer_of(task.name) if layer is None else run.validate_layer(layer)
    evaluation_sets = {
        evaluation_task.name: [
            row for row in evaluation_task.split(TEST) if not row.overlap or evaluation_task is not task
        ]
        for evaluation_task in (
            task,
            *(candidate for candidate in run.folder.tasks if not candidate.trainable),
        )
        if evaluation_task.pairwise == task.pairwise
    }
    rows, source, notes = _select_benign_rows(task, evaluation_sets[task.name], benign, group)
    calibration_rows = (
        [
            rows[index]
            for index in sample_one_per_group(
                RowMetadata.from_scenarios(rows).groups, seed=run.settings["seed"]
            )
        ]
        if rows
        else []
    )
    _check_fpr(fpr, len(calibration_rows), source)

    resolver = get_model_resolver(run)
    extractor = resolver.get_extractor(**model_options)
    scorer = Scorer(replace(task, scenarios=()), layer, *run.probes[task.name].affine(layer), running)
    score_functions = {
        PROBE: _build_probe_function(run, extractor, scorer),
        **_fit_baselines(run, extractor, task),
    }
    thresholds = {
        name: compute_threshold(score_function(calibration_rows), fpr)
        for name, score_function in score_functions.items()
    }
    model_metadata = run.folder.manifest.model
    metadata = {
        "model": model_metadata.model_dump(include=set(_MODEL_FIELDS))
        | {"weights": compute_half_precision_hash(extractor, model_metadata.dtype)},
        "family": run.settings.get("family", "logistic"),
        "calibration": {
            "fpr": float(fpr),
            "confidence": 0.95,
            "groups": len(calibration_rows),
            "source": source,
            "reasoning": any(map(partial(_has_reasoning, extractor), calibration_rows)),
        },
        "reads_final": all(_is_final_reply_pooled(task, row) for row in task.split(TRAIN)),
        "measured": list(_measure_rates(evaluation_sets, score_functions, thresholds)),
        "notes": notes,
        "version": __version__,
    }
    monitor = Monitor(scorer, thresholds[PROBE], compute_fingerprint_activations(extractor, layer), metadata)
    monitor.model_resolver.reuse_model_from(resolver)
    return monitor


def _select_benign_rows(
    task: Task, test_rows: Sequence[Scenario], benign: Scenarios | None, group: str | None
) -> tuple[list[Scenario], str, list[str]]:
    """Return the benign rows, a description of their source, and notes.

    Validation rows are never used, because they selected the layer.
    """
    if benign is None:
        note = (
            f"The false-positive rate on {task.name} is measured on the rows that calibrated the threshold."
        )
        return [row for row in test_rows if row.label == 0], "negative test rows", [note]
    rows, excluded_count = load_calibration_rows(task, benign, group)
    note = (
        f"{excluded_count:,} benign rows were excluded, because they overlap the training or validation rows."
    )
    return rows, "given benign rows", [note] if excluded_count else []


def _check_fpr(fpr: float, group_count: int, source: str) -> None:
    if not isinstance(fpr, Real) or not 0 < fpr < 1:
        raise InputError(f"fpr: got {fpr!r}. Pass a fraction between 0 and 1, such as 0.01 for 1%.")
    if group_count < (min_group_count := compute_min_group_count(fpr)):
        advice = f"Pass --fpr {compute_min_fpr(group_count):g} or more, or add" if group_count else "Add"
        raise InputError(
            f"A false-positive rate of {fpr:g} needs {min_group_count:,} groups of held-out benign rows, "
            f"but the {source} form {group_count:,} group(s). {advice} rows with --benign."
        )


def _is_final_reply_pooled(task: Task, row: Scenario) -> bool:
    """Return whether `task` pools over only the final assistant message of `row`, or `row` is not a chat."""
    last_index = len(row.messages) - 1
    pooled_indices = [index for index, message in enumerate(row.messages) if message.role in task.roles]
    return not row.messages or (pooled_indices in ([], [last_index]) and row.messages[-1].role == ASSISTANT)


def _has_reasoning(extractor: ActivationExtractor, row: Scenario) -> bool:
    return bool(row.messages) and extractor.tokenizer.reply_format.has_reasoning(
        to_message_dict(row.messages[-1])
    )


def _build_probe_function(run: CompletedRun, extractor: ActivationExtractor, scorer: Scorer) -> ScoreFunction:
    """Return a cached score function for `scorer`, seeded with the run's stored test logits where valid."""
    predictions, cached_scores = ProbePredictions.from_run(run.folder), dict[str, float]()
    # An older run may have encoded a reasoning model's replies with the chat template, not as generated.
    may_differ = scorer.task.form == "chat" and extractor.tokenizer.reply_format.reasoning_start
    for task in () if scorer.uses_running_mean or may_differ else run.folder.tasks:
        logits = predictions.get_layer_logits(scorer.layer, task.name, TEST)[scorer.task.name]
        cached_scores |= dict(zip((row.id for row in task.split(TEST)), logits.tolist(), strict=True))

    def compute_scores(rows: Sequence[Scenario]) -> FloatArray:
        # User-provided rows have an empty id, so they are never cached.
        pending_rows = [row for row in rows if row.id not in cached_scores]
        task_scorer = replace(scorer, task=run.folder.task(rows[0].task))
        chunk_scores = (
            task_scorer.score_rows(extractor, pending_rows[start : start + CHUNK_SIZE])[0]
            for start in range(0, len(pending_rows), CHUNK_SIZE)
        )
        new_scores = (score for chunk in chunk_scores for score in chunk)
        scores = np.array(
            [cached_scores[row.id] if row.id in cached_scores else next(new_scores) for row in rows]
        )
        cached_scores.update((row.id, score) for row, score in zip(rows, scores, strict=True) if row.id)
        return scores

    return compute_scores


def _fit_baselines(run: CompletedRun, extractor: ActivationExtractor, task: Task) -> dict[str, ScoreFunction]:
    def get_embeddings(rows: Sequence[Scenario]) -> FloatArray:
        mean_pooled_task = replace(run.folder.task(rows[0].task), read="mean")
        activations, _ = extractor.extract_activations(mean_pooled_task, rows, [0])
        return activations[:, 0]

    baselines = fit_surface_baselines(
        task,
        task.split(TRAIN),
        get_lengths=lambda rows: count_field_characters(task, rows).clip(1).astype(float),
        get_embeddings=None if task.pairwise else get_embeddings,
        C=run.settings["C"],
        device="cpu",
    )

    def create_score_function(name: str) -> ScoreFunction:
        return lambda rows: baselines[name](rows)[:, 0]

    return {name: create_score_function(name) for name in (LEXICAL, LENGTH, EMBEDDING) if name in baselines}


def _measure_rates(
    evaluation_sets: Mapping[str, Sequence[Scenario]],
    score_functions: Mapping[str, ScoreFunction],
    thresholds: Mapping[str, float],
) -> Iterator[dict[str, Any]]:
    for name, scenarios in evaluation_sets.items():
        if not (labeled_rows := [row for row in scenarios if row.label is not None]):
            continue
        rows = RowMetadata.from_scenarios(labeled_rows)
        for method, score_function in score_functions.items():
            flagged_mask = score_function(labeled_rows) > thresholds[method]
            row = dict[str, Any](rows=name, method=method)
            for metric, count_column, label in (("recall", "positives", 1), ("false_alarms", "negatives", 0)):
                class_mask = rows.labels == label
                estimate = (
                    estimate_flag_rate(flagged_mask[class_mask], rows.groups[class_mask])
                    if class_mask.any()
                    else [None] * 3
                )
                row |= {count_column: int(class_mask.sum())} | dict(
                    zip((metric, f"{metric}_low", f"{metric}_high"), estimate, strict=True)
                )
            yield row
