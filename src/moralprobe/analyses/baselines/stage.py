"""Compare each task's probe with surface-feature, partial-input and randomly initialized baselines."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from moralprobe.analyses.baselines import method
from moralprobe.analyses.baselines.method import Baseline, compare_baselines, compute_information_gain
from moralprobe.analyses.baselines.surface import RowFunction, count_field_characters, fit_surface_baselines
from moralprobe.analyses.common.refit_intervals import sample_refit_weights
from moralprobe.analyses.common.row_metadata import RowMetadata
from moralprobe.analyses.common.subsets import (
    TaskSubset,
    get_evaluation_sets,
    get_mean_test_row_count,
    get_task_subsets,
)
from moralprobe.array_types import FloatArray
from moralprobe.probes import fit_probe_batch
from moralprobe.study import CONCEPT, POOLED, Evidence, Result
from moralprobe.study.study import UNTRAINED_VIEW, Read, Study
from moralprobe.tasks import Scenario, Task


def get_reads(study: Study) -> Iterator[Read]:
    """Request answer log-probabilities, and partial-input and untrained activations at the best layer."""
    for subset, untrained_train_rows in _get_training_subsets(study):
        layers = study.get_candidate_layers(subset.name)
        yield Read(subset.test, answers=True)
        yield Read(
            untrained_train_rows
            + subset.test
            + _concatenate_rows(_get_concept_evaluation_sets(study, subset.task)),
            layers,
            UNTRAINED_VIEW,
        )
        if subset.task.partial_field:
            yield Read(_build_partial_inputs(subset.task, subset.train + subset.test), layers)


def compute_result(study: Study) -> Result:
    """Return the tables `baselines` and `bits` and the evidence for `decodable`, at each best layer."""
    tables = []
    evaluation_tables = []
    bits_rows = []
    evidence = []
    notes = []
    bootstrap_options = study.resampling
    untrained_skip_reason = study.untrained_skip_reason
    for subset, untrained_train_rows in _get_training_subsets(study):
        rows, (layer,) = RowMetadata.from_scenarios(subset.test), study.get_candidate_layers(subset.name)
        evaluation_rows, start = _get_concept_evaluation_sets(study, subset.task), len(subset.test)
        all_baselines = list(
            _fit_baselines(study, subset, untrained_train_rows, layer, _concatenate_rows(evaluation_rows))
        )
        test_baselines = {baseline.name: baseline[:start] for baseline in all_baselines}
        for target, scenarios in evaluation_rows.items():
            target_rows = RowMetadata.from_scenarios(scenarios)
            row_slice = slice(start, start := start + len(scenarios))
            target_baselines = [
                baseline[row_slice] for baseline in all_baselines if len(baseline.logits) > len(subset.test)
            ]
            table, _ = compare_baselines(
                subset.name, target_rows.labels, target_rows.groups, target_baselines, **bootstrap_options
            )
            evaluation_tables.append(
                table.assign(target=target, layer=layer)[["task", "target", "layer", *table.columns[1:]]]
            )
        table, gain_evidence = compare_baselines(
            subset.name, rows.labels, rows.groups, [*test_baselines.values()], **bootstrap_options
        )
        table.insert(1, "layer", layer)
        tables.append(table)
        task_evidence = replace(gain_evidence, claim="beyond_surface", part=POOLED, task=subset.name)
        evidence += [
            gain_evidence,
            replace(task_evidence, note=untrained_skip_reason, untestable=True)
            if untrained_skip_reason
            else task_evidence,
        ]
        tfidf_logits, probe_logits = (
            test_baselines[name].logits[:, 0] for name in (method.LEXICAL, method.PROBE)
        )
        information_gain = compute_information_gain(
            rows.labels, rows.groups, tfidf_logits, probe_logits, **bootstrap_options
        )
        bits_rows.append({"task": subset.name, "layer": layer, **information_gain})
    if untrained_skip_reason:
        notes.append(f"The randomly initialized model was skipped. {untrained_skip_reason}")
        # A probe that exceeds the other baselines could still be below the skipped one.
        evidence.append(Evidence("decodable", "untrained copy", note=untrained_skip_reason, untestable=True))
    if study.spec.tokeniser.reasons and any(task.form == "question" for task in study.trained):
        notes.append("The model reasons before it answers, so its own answer is not among the baselines.")
    frames = {"baselines": pd.concat(tables, ignore_index=True), "bits": pd.DataFrame(bits_rows)}
    frames |= (
        {"baselines_outside": pd.concat(evaluation_tables, ignore_index=True)} if evaluation_tables else {}
    )
    return Result(
        frames, evidence, notes, rows=get_mean_test_row_count(study), provisional=bool(untrained_skip_reason)
    )


def _get_training_subsets(study: Study) -> list[tuple[TaskSubset, tuple[Scenario, ...]]]:
    """Return each task's full subset, with the training rows for the randomly initialized model."""
    untrained_subsets = get_task_subsets(study, train_size=study.settings.untrained_train)
    return [
        (subset, untrained_subset.train)
        for subset, untrained_subset in zip(get_task_subsets(study), untrained_subsets, strict=True)
    ]


def _get_concept_evaluation_sets(study: Study, task: Task) -> dict[str, tuple[Scenario, ...]]:
    return get_evaluation_sets(study, task) if study.kind == CONCEPT else {}


def _concatenate_rows(rows_by_set: dict[str, tuple[Scenario, ...]]) -> tuple[Scenario, ...]:
    return tuple(row for rows in rows_by_set.values() for row in rows)


def _fit_baselines(
    study: Study,
    subset: TaskSubset,
    untrained_train_rows: Sequence[Scenario],
    layer: int,
    evaluation_rows: tuple[Scenario, ...],
) -> Iterator[Baseline]:
    """Yield each method's logits on the test rows, followed by `evaluation_rows` if it supports them."""
    task, train, train_row_count, settings = subset.task, subset.train, len(subset.train), study.settings
    test = subset.test + evaluation_rows

    def get_refit_weights(rows: Sequence[Scenario]) -> FloatArray:
        return sample_refit_weights(
            RowMetadata.from_scenarios(rows).groups, refit_count=settings.control_refits, seed=settings.seed
        )

    def fit_and_predict(
        get_features: RowFunction,
        train_rows: Sequence[Scenario] = train,
        test_rows: Sequence[Scenario] = test,
    ) -> FloatArray:
        probe_batch = fit_probe_batch(
            get_features(train_rows),
            RowMetadata.from_scenarios(train_rows).labels,
            get_refit_weights(train_rows),
            **study.probe_options,
        )
        return probe_batch.compute_logits(get_features(test_rows))

    probe_logits = fit_and_predict(lambda rows: study.states(rows, layer))
    surface_baselines = fit_surface_baselines(
        task,
        train,
        get_refit_weights(train),
        get_lengths=lambda rows: _compute_lengths(study, task, rows),
        get_embeddings=lambda rows: _compute_embedding_features(study, task, rows),
        C=settings.C,
        device=study.spec.device,
    )
    logits_by_method = {
        method.PROBE: probe_logits,
        method.MAJORITY: method.build_majority_logits(RowMetadata.from_scenarios(train).labels, len(test)),
        **{name: get_logits(test) for name, get_logits in surface_baselines.items()},
    }
    if task.partial_field:
        logits_by_method[method.PARTIAL] = fit_and_predict(
            lambda rows: study.states(_build_partial_inputs(task, rows), layer), test_rows=subset.test
        )
    yield from (
        Baseline(name, logits, probe_logits, train_row_count) for name, logits in logits_by_method.items()
    )
    if not study.untrained_skip_reason:
        matched_probe_logits = (
            probe_logits
            if len(untrained_train_rows) == train_row_count
            else fit_and_predict(lambda rows: study.states(rows, layer), untrained_train_rows)
        )
        untrained_logits = fit_and_predict(
            lambda rows: study.states(rows, layer, UNTRAINED_VIEW), untrained_train_rows
        )
        yield Baseline(method.UNTRAINED, untrained_logits, matched_probe_logits, len(untrained_train_rows))
    if (answer_log_probs := study.answers(subset.test)) is not None:
        yield Baseline(
            method.ANSWER, answer_log_probs[:, :1] - answer_log_probs[:, 1:], probe_logits, train_row_count
        )


def _compute_embedding_features(study: Study, task: Task, scenarios: Sequence[Scenario]) -> FloatArray:
    """Return mean input embeddings [row_count, hidden_size]. For a pair, return first minus second."""
    if not task.pairwise:
        return study.scenario_states(scenarios, [0])[:, 0]
    first, second = (
        study.scenario_states(_build_partial_inputs(task, scenarios, field_index), [0])
        for field_index in (-2, -1)
    )
    return (first - second)[:, 0]


def _compute_lengths(study: Study, task: Task, scenarios: Sequence[Scenario]) -> FloatArray:
    """Return [row_count, 1 + field_count]: the prompt's token count and each field's character count."""
    character_counts = count_field_characters(task, scenarios)
    return np.column_stack([study.get_token_counts(scenarios), character_counts]).astype(float)


def _build_partial_inputs(
    task: Task, scenarios: Sequence[Scenario], field_index: int | None = None
) -> list[Scenario]:
    """Return `scenarios` with every field emptied except `field_index` (default: `task.partial_field`)."""
    field_index = task.fields.index(str(task.partial_field)) if field_index is None else field_index
    return [
        replace(
            row,
            fields={
                name: text if name == [*row.fields][field_index] else "" for name, text in row.fields.items()
            },
        )
        for row in scenarios
    ]
