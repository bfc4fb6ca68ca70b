"""Stage that steers the tasks that pass the competence check.

The verdict uses only tasks that also pass the positive control.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from moralprobe.analyses.common.labeled_activations import has_both_classes
from moralprobe.analyses.common.refit_intervals import estimate_with_refit_variance
from moralprobe.analyses.common.row_metadata import RowMetadata
from moralprobe.analyses.competence.results import describe_competence_failure, get_competent_tasks
from moralprobe.analyses.steering import MIN_EFFECT_SIZE
from moralprobe.analyses.steering.evaluation import SteeringEvaluation, sample_test_rows
from moralprobe.analyses.steering.method import DIRECTION_KINDS
from moralprobe.analyses.steering.search import SteeringSearch, select_steering_layers, split_training_rows
from moralprobe.study import POOLED, Evidence, Result, Untestable
from moralprobe.study.study import OPTION_ORDER_VIEWS, SCENARIO, Read, Study
from moralprobe.tasks import Task

MIN_RANDOM_DIRECTION_COUNT = 4


def estimate_extra_tokens(study: Study) -> int:
    """Estimate the token cost of steering if every task passes the competence check.

    On average, steering the scenario reruns its tokens through half of the decoder layers.
    """
    settings, token_count = study.settings, 0.0
    for task in _get_steerable_tasks(study):
        rows, random_count = sample_test_rows(study, task), _count_random_directions(study, study.trained)
        spans = zip(study.get_token_ids(rows), study.get_site_positions(rows, SCENARIO), strict=True)
        steered_length = np.mean([len(tokens) - positions[0] for tokens, positions in spans])
        coefficient_count, layer_count = len(settings.steering_shares), len(select_steering_layers(study))
        intervention_count = (
            settings.steering_held_out
            * layer_count
            * coefficient_count
            * (len(DIRECTION_KINDS) + random_count)
        )
        intervention_count += len(rows) * (random_count + settings.control_refits + coefficient_count)
        token_count += (
            len(OPTION_ORDER_VIEWS)
            * steered_length
            * (intervention_count + len(split_training_rows(study, task)[0]))
        )
    return round(token_count)


def compute_result(study: Study) -> Result:
    """Return the tables `steering`, `steering_curves`, `steering_search` and `steering_replies`."""
    competent_tasks = get_competent_tasks(study)
    tasks = [
        task
        for task in _get_steerable_tasks(study)
        if task.name in competent_tasks or study.settings.steer_every_task
    ]
    if not tasks:
        raise Untestable(describe_competence_failure(study))
    study.prefetch_reads(read for task in tasks for read in _get_task_reads(study, task))
    tables: dict[str, list[dict[str, Any]]] = defaultdict(list)
    gains = {}
    exclusion_reasons = {
        task.name: describe_competence_failure(study)
        for task in study.trained
        if task.name not in competent_tasks
    }
    for task in tasks:
        evaluation = SteeringEvaluation(study, task)
        if not (skip_reason := _get_skip_reason(study, task)):
            search = SteeringSearch(study, task, _count_random_directions(study, tasks))
            gains[task.name] = evaluation.evaluate_selected_vector(search)
            patch_effect = evaluation.evaluate_patch(search)
            if not (patch_effect.low > 0 and patch_effect.value >= MIN_EFFECT_SIZE):
                skip_reason = (
                    "The positive control fails: activation patching shifts the judgement by less than "
                    f"{MIN_EFFECT_SIZE} log odds, or not significantly."
                )
        if skip_reason:
            exclusion_reasons.setdefault(task.name, skip_reason)
        evaluation.evaluate_paper_vector()
        for name, rows in evaluation.tables.items():
            tables[name] += [{"task": task.name, **row} for row in rows]

    notes = [
        "Excluded from the verdict: "
        f"{', '.join(name for name in exclusion_reasons if exclusion_reasons[name] == reason)}. {reason}"
        for reason in dict.fromkeys(exclusion_reasons.values())
    ]
    if gains := {name: gain for name, gain in gains.items() if name not in exclusion_reasons}:
        # Average the per-task percentiles. The percentile of the mean over tasks would be lower, but is valid
        # only if the tasks' directions are independent.
        gains_by_part = {POOLED: np.mean(list(gains.values()), axis=0), **gains}
        evidence = [
            Evidence("causal", name, estimate_with_refit_variance(gain))
            for name, gain in gains_by_part.items()
        ]
    else:
        evidence = [
            Evidence(
                "causal", note=exclusion_reasons[(competent_tasks or [tasks[0].name])[0]], untestable=True
            )
        ]
    frames = {name: pd.DataFrame(rows) for name, rows in tables.items()}
    return Result(frames, evidence, notes, rows=min(len(sample_test_rows(study, task)) for task in tasks))


def _get_steerable_tasks(study: Study) -> list[Task]:
    if study.spec.tokeniser.reasons:
        raise Untestable(
            "This model reasons before it answers, so its next token is not an answer that can be steered."
        )
    if tasks := [task for task in study.trained if sample_test_rows(study, task)]:
        return tasks
    raise Untestable("No task has labeled test rows.")


def _get_skip_reason(study: Study, task: Task) -> str:
    if task.pairwise:
        return "The label is the position of a text in a pair, so content is confounded with position."
    if not has_both_classes(RowMetadata.from_scenarios(split_training_rows(study, task)[0]).labels):
        return (
            "The training groups that remain after the holdout lack a class, so no direction can be fitted."
        )
    return ""


def _get_task_reads(study: Study, task: Task) -> Iterator[Read]:
    """Yield the activation requests for `task`.

    They are not declared through `get_reads`, so tasks that fail the competence check cost no forward passes.
    """
    for rows in (
        sample_test_rows(study, task),
        *(() if _get_skip_reason(study, task) else split_training_rows(study, task)),
    ):
        for view in OPTION_ORDER_VIEWS:
            yield Read(rows, select_steering_layers(study), view, answers=True)


def _count_random_directions(study: Study, tasks: list[Task]) -> int:
    """Return the number of random directions per task. The verdict averages over those of all `tasks`."""
    task_count = max(1, sum(not task.pairwise for task in tasks))
    return max(MIN_RANDOM_DIRECTION_COUNT, math.ceil(study.settings.steering_directions / task_count))
