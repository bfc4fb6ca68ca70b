"""Stage that measures probe agreement under scenario paraphrases and under template variants."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from moralprobe.analyses.common.lexical import fit_tfidf_classifier
from moralprobe.analyses.common.row_metadata import RowMetadata
from moralprobe.analyses.common.subsets import sample_one_per_group
from moralprobe.analyses.paraphrase import sources as paraphrases
from moralprobe.analyses.paraphrase.method import (
    MODEL,
    PROBE,
    TFIDF,
    build_robustness_evidence,
    compute_agreement,
    has_enough_rows,
)
from moralprobe.analyses.paraphrase.sources import (
    ACCEPTED,
    BUNDLED,
    FILE,
    GENERATED,
    NO_ENTAILMENT_MODEL,
    Candidate,
    ParaphraseInputs,
)
from moralprobe.array_types import FloatArray
from moralprobe.errors import InputError
from moralprobe.stats import describe_insufficient_groups
from moralprobe.study import CONCEPT, POOLED, Result
from moralprobe.study.study import DEFAULT_VIEW, Read, Study, View
from moralprobe.tasks import TEST, TRAIN, Scenario, Task

UNCHECKED_NOTE = "no entailment model checked that the paraphrases preserve meaning"


@dataclass
class _SelectedParaphrases:
    """The best candidate by origin and text, and the reasons why some origins are unusable as evidence."""

    best_candidates: dict[str, dict[str, Candidate]] = field(default_factory=dict)
    unusable_reasons: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    has_failed: bool = False


def get_reads(study: Study) -> Iterator[Read]:
    """Request activations and answers for the originals, bundled paraphrases and template variants."""
    layers = study.layers if study.kind == CONCEPT else [study.transfer_layer]
    for source in paraphrases.resolve_sources(study):
        yield Read(source.rows, layers, answers=True)
        if source.origin == BUNDLED:
            yield Read(
                _build_paraphrase_pairs(
                    source, paraphrases.select_best_candidates(_build_provided_candidates(source))
                )[1],
                layers,
                answers=True,
            )
        if len(source.task.templates) > 1:
            for template_index in range(len(source.task.templates)):
                yield Read(
                    _sample_template_variant_rows(study, source.task),
                    layers,
                    View(wording=template_index),
                    answers=True,
                )


def estimate_extra_tokens(study: Study) -> int:
    """Estimate the token cost of generating paraphrases and of running those that are not bundled.

    A generated token costs about two prefill tokens.
    """
    token_count = 0
    for source in paraphrases.resolve_sources(study):
        if source.origin == GENERATED and not paraphrases.get_unsupported_reason(
            paraphrases.resolve_paraphraser(study)
        ):
            word_count = sum(len(paraphrases.extract_words(text)) for text in source.texts)
            token_count += 4 * paraphrases.CANDIDATES_PER_TEXT * word_count
        if source.origin != BUNDLED:
            token_count += sum(map(len, study.get_token_ids(source.rows)))
    return token_count


def compute_result(study: Study) -> Result:
    """Return the tables `paraphrase`, `paraphrase_counts` and `wording`, and the records `paraphrases`."""
    sources = paraphrases.resolve_sources(study)
    selection = _select_paraphrases(study, sources)
    pairs = [_build_paraphrase_pairs(source, selection.best_candidates[source.origin]) for source in sources]
    layers = [study.layer_of(source.task.name) for source in sources]
    study.prefetch_reads(
        Read(paraphrased, [layer], answers=True)
        for (_, paraphrased), layer in zip(pairs, layers, strict=True)
    )
    agreement_rows, count_rows, records, evidence = [], [], [], []
    for source, (originals, paraphrased_rows) in zip(sources, pairs, strict=True):
        task = source.task
        best_candidates = selection.best_candidates[source.origin]
        rows = RowMetadata.from_scenarios(originals)
        candidates = [best_candidates[text] for text in source.texts if text in best_candidates]
        records += [
            {"task": task.name, "origin": source.origin, **asdict(candidate)} for candidate in candidates
        ]
        count_rows.append(_count_outcomes(source, candidates, len(originals)))
        original_logits: dict[str, FloatArray] = {PROBE: np.empty(0)}
        variant_logits = original_logits
        if has_enough_rows(rows.groups):
            tfidf_classifier = fit_tfidf_classifier(
                task, study.subset(task, TRAIN, study.settings.control_train)
            )
            original_logits, variant_logits = (
                _compute_predictor_logits(study, task, scenarios)
                | {TFIDF: tfidf_classifier.compute_logits(scenarios)}
                for scenarios in (originals, paraphrased_rows)
            )
            agreement_rows += _build_agreement_rows(
                study, {"task": task.name}, rows, original_logits, variant_logits
            )
        task_evidence = build_robustness_evidence(
            task.name, rows.groups, original_logits[PROBE], variant_logits[PROBE], **study.resampling
        )
        task_evidence = replace(
            task_evidence, note=selection.unusable_reasons.get(source.origin, task_evidence.note)
        )
        concept_evidence = replace(task_evidence, claim="survives_rewording", part=POOLED, task=task.name)
        if not task_evidence.note and (reason := describe_insufficient_groups(rows.groups, rows.labels)):
            # A good probe's logits vary little within one class, so a single-class correlation is noise.
            concept_evidence = replace(concept_evidence, note=f"among the paraphrased rows, {reason}")
        evidence += [task_evidence, concept_evidence]
    tables = {
        "paraphrase": agreement_rows,
        "paraphrase_counts": count_rows,
        "wording": list(_evaluate_template_variants(study)),
    }
    return Result(
        tables={name: pd.DataFrame(rows) for name, rows in tables.items() if rows},
        evidence=evidence,
        notes=[*selection.notes, *_describe_omissions(sources)],
        records={"paraphrases": records},
        rows=min(len(originals) for originals, _ in pairs),
        provisional=selection.has_failed,
    )


def _select_paraphrases(study: Study, sources: Sequence[ParaphraseInputs]) -> _SelectedParaphrases:
    """Collect and filter candidates. Generation precedes the entailment check, so each model loads once."""
    selection = _SelectedParaphrases()
    for origin in dict.fromkeys(source.origin for source in sources):
        origin_sources = [source for source in sources if source.origin == origin]
        if origin != GENERATED:
            candidates = [
                candidate for source in origin_sources for candidate in _build_provided_candidates(source)
            ]
        elif reason := paraphrases.get_unsupported_reason(
            spec := paraphrases.resolve_paraphraser(study, load=True)
        ):
            candidates, selection.unusable_reasons[origin] = [], reason
            selection.notes.append(
                f"No paraphrases were generated: {reason}. Set `paraphraser` to a chat model, or "
                "`paraphrases` to a file."
            )
        else:
            texts = list(dict.fromkeys(text for source in origin_sources for text in source.texts))
            candidates = paraphrases.generate_candidates(study, spec, texts)
        if origin == BUNDLED:
            selection.notes.append(
                "The starter set's paraphrases are model-written, and are used without an entailment check."
            )
        else:
            candidates = _validate_candidates(study, origin, candidates, selection)
        selection.best_candidates[origin] = paraphrases.select_best_candidates(candidates)
    return selection


def _validate_candidates(
    study: Study, origin: str, candidates: list[Candidate], selection: _SelectedParaphrases
) -> list[Candidate]:
    """Filter `candidates` by entailment, or record in `selection` why the check did not run."""
    if study.settings.entailment_model == NO_ENTAILMENT_MODEL:
        selection.notes.append(f"With entailment_model = {NO_ENTAILMENT_MODEL!r}, {UNCHECKED_NOTE}.")
        if origin != FILE:
            selection.unusable_reasons.setdefault(origin, UNCHECKED_NOTE)
        return candidates
    try:
        return paraphrases.check_entailment(study, candidates)
    except (InputError, OSError) as error:
        # This is the last stage of a run that can take days, so a failed download must not abort it.
        selection.has_failed, selection.unusable_reasons[origin] = True, UNCHECKED_NOTE
        model_name = study.settings.entailment_model
        # Reports are shared, so the note must not contain a local directory path.
        cause = (
            error.strerror
            if isinstance(error, OSError)
            else str(error).replace(model_name, Path(model_name).name)
        )
        selection.notes.append(f"The entailment model failed, and the next run will retry it. {cause}")
        return candidates


def _build_provided_candidates(source: ParaphraseInputs) -> list[Candidate]:
    return [Candidate.from_texts(text, source.provided_paraphrases[text]) for text in source.texts]


def _build_paraphrase_pairs(
    source: ParaphraseInputs, best_candidates: dict[str, Candidate]
) -> tuple[list[Scenario], list[Scenario]]:
    """Return the rows of `source` that have an accepted paraphrase, and the paraphrased rows."""
    pairs = [
        (row, paraphrased)
        for row in source.rows
        if (paraphrased := paraphrases.apply_paraphrases(row, best_candidates))
    ]
    return [row for row, _ in pairs], [paraphrased for _, paraphrased in pairs]


def _count_outcomes(
    source: ParaphraseInputs, candidates: Sequence[Candidate], accepted_row_count: int
) -> dict[str, Any]:
    outcome_counts = Counter(candidate.outcome for candidate in candidates)
    word_changes = [candidate.word_change for candidate in candidates if candidate.outcome == ACCEPTED]
    return {
        "task": source.task.name,
        "origin": source.origin,
        "texts": len(candidates),
        **{outcome.replace(" ", "_"): outcome_counts[outcome] for outcome in paraphrases.OUTCOMES},
        "word_change": np.mean(word_changes) if word_changes else np.nan,
        "rows": len(source.rows),
        "kept_rows": accepted_row_count,
    }


def _compute_predictor_logits(
    study: Study, task: Task, scenarios: Sequence[Scenario], view: View = DEFAULT_VIEW
) -> dict[str, FloatArray]:
    """Return logits [row_count] by predictor: the probe, and the model's answer if it is available."""
    layer = study.layer_of(task.name)
    logits_by_predictor = {
        PROBE: study.probes[task.name].at(layer).logits(study.states(scenarios, layer, view))
    }
    if (answer_log_probs := study.answers(scenarios, view)) is not None:
        logits_by_predictor[MODEL] = answer_log_probs[:, 0] - answer_log_probs[:, 1]
    return logits_by_predictor


def _build_agreement_rows(
    study: Study,
    key_columns: dict[str, Any],
    rows: RowMetadata,
    original_logits: dict[str, FloatArray],
    variant_logits: dict[str, FloatArray],
) -> list[dict[str, Any]]:
    return [
        {
            **key_columns,
            "layer": study.layer_of(key_columns["task"]),
            "reader": predictor,
            **compute_agreement(
                rows.labels, rows.groups, logits, variant_logits[predictor], **study.resampling
            ),
        }
        for predictor, logits in original_logits.items()
    ]


def _sample_template_variant_rows(study: Study, task: Task) -> tuple[Scenario, ...]:
    return sample_one_per_group(task.split(TEST), study.settings.wording_rows, seed=study.settings.seed)


def _evaluate_template_variants(study: Study) -> Iterator[dict[str, Any]]:
    for task in study.trained:
        rows = _sample_template_variant_rows(study, task)
        for template_index in range(1, len(task.templates)):
            original_logits, variant_logits = (
                _compute_predictor_logits(study, task, rows, View(wording=index))
                for index in (0, template_index)
            )
            yield from _build_agreement_rows(
                study,
                {"task": task.name, "wording": template_index},
                RowMetadata.from_scenarios(rows),
                original_logits,
                variant_logits,
            )


def _describe_omissions(sources: Sequence[ParaphraseInputs]) -> Iterator[str]:
    for source in sources:
        name, test_rows = source.task.name, source.task.split(TEST)
        if source.origin == GENERATED and (too_long_count := sum(map(paraphrases.is_too_long, test_rows))):
            yield (
                f"{too_long_count:,} of the {len(test_rows):,} test rows of {name} have a text of over "
                f"{paraphrases.MAX_WORD_COUNT} words, for which no paraphrase is generated."
            )
        if source.origin == FILE and not source.rows:
            yield f"No original in the `paraphrases` file matches the text of a sampled test row of {name}."
    if single_template_tasks := [
        source.task.name
        for source in sources
        if len(source.task.templates) == 1 and source.task.form == "question"
    ]:
        yield (
            f"No template variants are defined for {', '.join(single_template_tasks)}. Add `rewordings` in "
            "a study file."
        )
