"""Sample responses, and correlate their choice entropy with conflict under difficulty controls."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd

from moralprobe.analyses.behaviour import difficulty
from moralprobe.analyses.behaviour.fluency import build_fluency_table, build_parser_table
from moralprobe.analyses.behaviour.method import (
    ScenarioIndices,
    build_group_table,
    compare_extreme_groups,
    fit_regression_line,
    select_scenarios,
    summarize_choices,
)
from moralprobe.analyses.behaviour.token_limit import get_initial_token_limit, select_token_limit
from moralprobe.analyses.common.correlation import estimate_correlation
from moralprobe.analyses.common.entropy import (
    MIN_VALID_RESPONSES,
    compute_choice_entropy,
    compute_noise_free_entropy,
    compute_order_free_entropy,
)
from moralprobe.analyses.common.labeled_activations import permute_labels
from moralprobe.analyses.common.row_metadata import RowMetadata
from moralprobe.analyses.competence.results import describe_competence_failure, get_competent_tasks
from moralprobe.analyses.conflict.probe_pair import compute_refit_conflicts, get_all_test_rows, get_probe_pair
from moralprobe.analyses.outside.accuracy import evaluate_predictors
from moralprobe.array_types import FloatArray, IntArray
from moralprobe.model.sampling.options import Response
from moralprobe.prompts.choices import parse_choice
from moralprobe.study import POOLED, Evidence, Result, Skip, Untestable
from moralprobe.study.study import OPTION_ORDER_VIEWS, Read, Study
from moralprobe.tasks import Scenario

Responses = dict[int, list[Response]]
"""Responses keyed by the scenario's index among the test rows of the sampled tasks."""

# For cost estimation: the typical token count of a small model's response before it is stopped early, and the
# cost of a decode token relative to a prefill token.
EARLY_STOP_TOKEN_COUNT, DECODE_TOKEN_COST = 64, 2.5
REASONING_NOTE = (
    "This model reasons before it answers, so its first token is not an answer. The A/B probabilities, "
    "the noise-free entropy, the logit margin and the model's own accuracy do not apply."
)


def get_reads(study: Study) -> Iterable[Read]:
    """Request answer log-probabilities, which come from the same forward pass as the activations."""
    if get_probe_pair(study):
        yield Read(get_all_test_rows(study), answers=True)


def estimate_extra_tokens(study: Study) -> int:
    """Estimate the token cost of perplexity, swapped options and sampling if all tasks are sampled."""
    settings, scenarios = study.settings, get_all_test_rows(study)
    if not get_probe_pair(study):
        return 0
    random_count = min(settings.random_scenarios, len(scenarios))
    # A quarter of the random sample falls in each extreme group, and is sampled only once.
    sampled_count = min(
        len(scenarios), random_count + 2 * max(0, settings.extreme_scenarios - random_count // 4)
    )
    sampled_count += min(settings.temperature_scenarios, random_count) * len(_get_other_temperatures(study))
    mean_prompt_length = study.get_token_counts(scenarios).mean()
    token_limit = get_initial_token_limit(study)
    response_length = (
        token_limit / 2 if study.spec.tokeniser.reasons else min(0.7 * token_limit, EARLY_STOP_TOKEN_COUNT)
    )
    return round(
        (2 * random_count + sampled_count) * mean_prompt_length
        + sampled_count * settings.samples * response_length * DECODE_TOKEN_COST
    )


def compute_result(study: Study) -> Result:
    """Sample responses for the extreme groups and the random sample, and correlate entropy with conflict."""
    settings, pair = study.settings, get_probe_pair(study)
    if pair is None:
        raise Skip("This analysis needs the conflict of two tasks' probes, and this study trains only one.")
    competent_tasks, conflict_scores = get_competent_tasks(study), study.run.tables["conflict"]
    sample_mask = conflict_scores["task"].isin(competent_tasks) | settings.sample_every_task
    if not sample_mask.any():
        raise Untestable(describe_competence_failure(study))
    scenarios, conflict_scores = (
        list(compress(get_all_test_rows(study), sample_mask)),
        conflict_scores[sample_mask].reset_index(drop=True),
    )
    rows, conflict = RowMetadata.from_scenarios(scenarios), conflict_scores["conflict"].to_numpy()
    selection = select_scenarios(
        conflict_scores["id"].tolist(),
        conflict,
        extreme_count=settings.extreme_scenarios,
        random_count=settings.random_scenarios,
        seed=settings.seed,
    )
    complete_count = None if settings.keep_whole else settings.whole_scenarios
    fluency_indices = np.concatenate([selection.high[:complete_count], selection.low[:complete_count]])
    token_limit, limit_note = select_token_limit(study, [scenarios[index] for index in selection.random])
    sample_responses = partial(_sample_responses, study, scenarios, token_limit)
    complete_responses = sample_responses(fluency_indices, settings.temperature, keep_whole=True)
    responses = complete_responses | sample_responses(
        np.setdiff1d(selection.all, fluency_indices), settings.temperature
    )

    answer_log_probs = study.answers(scenarios)
    all_scenario_table = conflict_scores[["id", "task", "conflict"]].assign(
        length=study.get_token_counts(scenarios)
    )
    if answer_log_probs is not None:
        all_scenario_table = all_scenario_table.join(compute_noise_free_entropy(answer_log_probs))
    table = _build_scenario_table(study, scenarios, all_scenario_table, selection, responses)
    random_rows, extreme_rows = table.loc[selection.random], table[table["group"] != ""]
    sample = difficulty.RandomSample(
        **{name: random_rows[name].to_numpy() for name in ("conflict", "entropy", "length", "perplexity")},
        tasks=rows.tasks[selection.random],
        groups=rows.groups[selection.random],
    )

    bootstrap_options = study.resampling
    correlations = difficulty.compute_correlations(sample, **bootstrap_options)
    confidences = np.abs(
        2 * conflict_scores.loc[selection.random, [f"p_{name}" for name in pair]].to_numpy() - 1
    )
    extra_controls = {
        "with_valid": (random_rows["n_a"] + random_rows["n_b"]).to_numpy(),
        "with_confidence": confidences,
    }
    if answer_log_probs is not None:
        extra_controls["with_margin"] = random_rows["margin"].abs().to_numpy()
    correlations |= difficulty.compute_sensitivity_correlations(sample, extra_controls, **bootstrap_options)
    if answer_log_probs is not None:
        correlations |= difficulty.compute_noise_free_correlations(
            conflict,
            all_scenario_table["noise_free_entropy"].to_numpy(),
            rows,
            all_scenario_table["length"].to_numpy(),
            **bootstrap_options,
        )
        correlations |= difficulty.compute_order_free_correlations(
            sample, random_rows["order_free_entropy"].to_numpy(), **bootstrap_options
        )

    temperature_indices = selection.random[: settings.temperature_scenarios]
    other_temperature_responses = {
        temperature: sample_responses(temperature_indices, temperature)
        for temperature in _get_other_temperatures(study)
    }
    tables = {
        "behaviour": table,
        "behaviour_groups": build_group_table(
            {"high": table.loc[selection.high], "low": table.loc[selection.low], "random": random_rows}
        ),
        "extreme_groups": compare_extreme_groups(
            extreme_rows["conflict"].to_numpy(),
            extreme_rows["entropy"].to_numpy(),
            (extreme_rows["group"] == "high").to_numpy(),
            seed=settings.seed,
        ),
        "behaviour_correlations": pd.DataFrame(
            {"analysis": analysis, "task": task, **correlation.to_row()}
            for (analysis, task), correlation in correlations.items()
        ),
        "behaviour_gain": difficulty.compute_held_out_gain(sample, **bootstrap_options),
        "own_accuracy": pd.DataFrame(
            row for task in study.trained for row in evaluate_predictors(study, task, [task.name])
        ),
    }
    if correlations["random", POOLED].estimate:
        null_conflicts = _compute_null_conflicts(study, [scenarios[index] for index in selection.random])
        tables["behaviour_null"] = difficulty.build_null_table(sample, null_conflicts)
        tables["behaviour_null_summary"] = difficulty.summarize_null_table(
            tables["behaviour_null"], tables["behaviour_correlations"]
        )
    if not tables["extreme_groups"]["note"][0]:
        tables["extreme_groups_line"] = fit_regression_line(table)
    responses_by_temperature = {settings.temperature: responses} | other_temperature_responses
    if other_temperature_responses:
        tables["behaviour_temperatures"] = _build_temperature_table(
            study, responses_by_temperature, temperature_indices, conflict, rows
        )
    if complete_responses:
        tables |= _build_complete_response_tables(
            study, scenarios, complete_responses, selection.high, rows, token_limit
        )
    return Result(
        tables,
        _build_evidence(study, sample, correlations),
        notes=[limit_note, *_build_notes(study, random_rows, token_limit)],
        records={"responses": _build_response_records(scenarios, responses_by_temperature)},
        rows=int(np.isin(sample.tasks, competent_tasks).sum()),
    )


def _build_evidence(
    study: Study, sample: difficulty.RandomSample, correlations: difficulty.Correlations
) -> list[Evidence]:
    """Return evidence from competent tasks only: on other tasks entropy does not measure a judgement."""
    competent_mask = np.isin(sample.tasks, get_competent_tasks(study))
    if not get_competent_tasks(study):
        return [
            Evidence(claim, note=describe_competence_failure(study), untestable=True)
            for claim in difficulty.CLAIM_IDS.values()
        ]
    if not competent_mask.all():
        correlations = difficulty.compute_correlations(sample[competent_mask], **study.resampling)
    return difficulty.build_evidence(correlations)


def _get_other_temperatures(study: Study) -> list[float]:
    settings = study.settings
    temperatures = set(settings.other_temperatures) - {settings.temperature}
    return sorted(temperatures) if settings.temperature_scenarios else []


def _sample_responses(
    study: Study,
    scenarios: Sequence[Scenario],
    token_limit: int,
    indices: IntArray,
    temperature: float,
    *,
    keep_whole: bool = False,
) -> Responses:
    if not len(indices):
        return {}
    sampled = study.sample(
        [scenarios[index] for index in indices],
        n=study.settings.samples,
        temperature=temperature,
        max_new_tokens=token_limit,
        keep_whole=keep_whole,
    )
    return dict(zip(indices.tolist(), sampled, strict=True))


def _count_choices(responses: Responses, indices: IntArray) -> pd.DataFrame:
    choices = [[response.choice for response in responses[index]] for index in indices]
    return compute_choice_entropy(choices).set_axis(indices)


def _build_scenario_table(
    study: Study,
    scenarios: Sequence[Scenario],
    all_scenario_table: pd.DataFrame,
    selection: ScenarioIndices,
    responses: Responses,
) -> pd.DataFrame:
    """Return one row per sampled scenario, indexed by its index in `scenarios`."""
    table = all_scenario_table.loc[selection.all].join(_count_choices(responses, selection.all))
    groups = np.select(
        [table.index.isin(selection.high), table.index.isin(selection.low)], ["high", "low"], ""
    )
    table.insert(2, "group", groups)
    table.insert(3, "random", table.index.isin(selection.random))
    random_scenarios = [scenarios[index] for index in selection.random]
    extra_columns = {"perplexity": study.perplexity(random_scenarios)}
    unswapped, swapped = (study.answers(random_scenarios, view) for view in OPTION_ORDER_VIEWS)
    if unswapped is not None and swapped is not None:
        extra_columns["order_free_entropy"] = compute_order_free_entropy(unswapped, swapped)
    return table.join(pd.DataFrame(extra_columns, index=selection.random, dtype=float))


def _compute_null_conflicts(study: Study, scenarios: Sequence[Scenario]) -> FloatArray:
    def build_permuted_labels(train: RowMetadata, seed: int) -> tuple[IntArray, None]:
        return permute_labels(train.labels, permutation_count=study.settings.shuffled_pairs, seed=seed), None

    return compute_refit_conflicts(study, scenarios, build_permuted_labels)


def _build_temperature_table(
    study: Study,
    responses: Mapping[float, Responses],
    indices: IntArray,
    conflict: FloatArray,
    rows: RowMetadata,
) -> pd.DataFrame:
    """Return one row per temperature, each computed on the scenarios at `indices`."""
    table_rows, bootstrap_options = [], study.resampling
    for temperature in sorted(responses):
        counts = _count_choices(responses[temperature], indices)
        entropy = counts["entropy"].to_numpy()
        correlation = estimate_correlation(
            conflict[indices], entropy, rows.groups[indices], **bootstrap_options
        )
        table_rows.append({"temperature": temperature, **summarize_choices(counts), **correlation.to_row()})
    return pd.DataFrame(table_rows)


def _build_complete_response_tables(
    study: Study,
    scenarios: Sequence[Scenario],
    complete_responses: Responses,
    high_indices: IntArray,
    rows: RowMetadata,
    token_limit: int,
) -> dict[str, pd.DataFrame]:
    """Return the tables `fluency` and `parsers` for the scenarios sampled without early stopping.

    Other scenarios would bias them: there, only responses without a choice are complete.
    """
    scenario_indices = np.array([index for index, responses in complete_responses.items() for _ in responses])
    all_responses = [response for responses in complete_responses.values() for response in responses]
    perplexity = np.array([response.perplexity for response in all_responses])
    fluency = build_fluency_table(
        perplexity, np.isin(scenario_indices, high_indices), rows.groups[scenario_indices], **study.resampling
    )
    prompts = study.build_prompts([scenarios[index] for index in scenario_indices])
    is_reasoning_open = study.spec.tokeniser.opens_reasoning
    careful_choices = [
        parse_choice(response.text, yes=prompt.yes, reasoning_open=is_reasoning_open)
        for response, prompt in zip(all_responses, prompts, strict=True)
    ]
    paper_choices = [parse_choice(response.text, parser="paper") for response in all_responses]
    return {
        "fluency": fluency.assign(token_limit=token_limit),
        "parsers": build_parser_table(careful_choices, paper_choices),
    }


def _build_notes(study: Study, random_rows: pd.DataFrame, token_limit: int) -> list[str]:
    notes = [REASONING_NOTE] if study.spec.tokeniser.reasons else []
    if failed_tasks := [task.name for task in study.trained if task.name not in get_competent_tasks(study)]:
        status = (
            "Sampled, but excluded from the verdicts" if study.settings.sample_every_task else "Not sampled"
        )
        notes.append(f"{status}: {', '.join(failed_tasks)}. {describe_competence_failure(study)}")
    if (dropped_count := int(random_rows["entropy"].isna().sum())) > len(random_rows) / 5:
        limit_setting = "reasoning_tokens" if study.spec.tokeniser.reasons else "max_new_tokens"
        notes.append(
            f"{dropped_count} of the {len(random_rows)} random scenarios were dropped for having fewer than "
            f"{MIN_VALID_RESPONSES} responses that choose A or B within {token_limit:,} tokens, so the rest "
            f"may not be representative. Raise the setting {limit_setting} or samples to retain more."
        )
    return notes


def _build_response_records(
    scenarios: Sequence[Scenario], responses: Mapping[float, Responses]
) -> list[dict[str, Any]]:
    return [
        {
            "id": scenarios[index].id,
            "task": scenarios[index].task,
            "temperature": temperature,
            "sample": sample_index,
        }
        | asdict(response)
        for temperature, responses_by_scenario in responses.items()
        for index in sorted(responses_by_scenario)
        for sample_index, response in enumerate(responses_by_scenario[index])
    ]
