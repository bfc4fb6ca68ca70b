"""Evaluate the model on training rows in both option orders, and retest inconclusive tasks on more rows."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from moralprobe.analyses.common.row_metadata import RowMetadata
from moralprobe.analyses.common.subsets import sample_balanced_rows
from moralprobe.analyses.competence.method import AUROC_THRESHOLD, compute_competence
from moralprobe.array_types import FloatArray
from moralprobe.study import Result
from moralprobe.study.study import OPTION_ORDER_VIEWS, Read, Study, View
from moralprobe.tasks import TRAIN, Scenario, Task

RETEST_MULTIPLIER = 4
"""Row multiplier for a task whose AUROC exceeds `AUROC_THRESHOLD` but whose lower bound does not."""
EXAMPLE_SCENARIO_COUNT, EXAMPLE_TOKEN_COUNT = 2, 24


def get_reads(study: Study) -> Iterator[Read]:
    """Request the answer log-probabilities of the initial sample in both option orders."""
    for task in study.trained:
        for view in OPTION_ORDER_VIEWS:
            yield Read(_sample_rows(study, task), view=view, answers=True)


def estimate_extra_tokens(study: Study) -> int:
    """Estimate the cost of a reasoning model's responses, one per row and option order.

    A response uses about half of the token limit, at twice the cost of a prefill token.
    """
    response_count = len(OPTION_ORDER_VIEWS) * sum(len(_sample_rows(study, task)) for task in study.trained)
    return response_count * _get_token_limit(study) if study.spec.tokeniser.reasons else 0


def compute_result(study: Study) -> Result:
    """Return the table `competence`, and `competence_replies` for the tasks that the model fails."""
    competence_rows, replies = [], []
    for task in study.trained:
        competence = _measure_competence(study, _sample_rows(study, task))
        if not competence["competent"] and competence["auroc"] > AUROC_THRESHOLD:
            competence = _measure_competence(study, _sample_rows(study, task, RETEST_MULTIPLIER))
        competence_rows.append({"task": task.name, **competence})
        if not competence["competent"]:
            examples = sample_balanced_rows(
                task.split(TRAIN), EXAMPLE_SCENARIO_COUNT, seed=study.settings.seed
            )
            sampled = study.sample(
                examples, n=1, temperature=1.0, max_new_tokens=EXAMPLE_TOKEN_COUNT, keep_whole=True
            )
            replies += [
                {
                    "task": task.name,
                    "prompt": prompt.text,
                    "right": "A" if row.label else "B",
                    "reply": reply.text,
                }
                for row, prompt, (reply,) in zip(
                    examples, study.build_prompts(examples), sampled, strict=True
                )
            ]
    tables = {"competence": competence_rows, "competence_replies": replies}
    return Result(tables={name: pd.DataFrame(rows) for name, rows in tables.items() if rows})


def _sample_rows(study: Study, task: Task, multiplier: int = 1) -> Sequence[Scenario]:
    return sample_balanced_rows(
        task.split(TRAIN), multiplier * study.settings.competence_rows, seed=study.settings.seed
    )


def _measure_competence(study: Study, scenarios: Sequence[Scenario]) -> dict[str, Any]:
    rows = RowMetadata.from_scenarios(scenarios)
    unswapped, swapped = (_compute_log_odds(study, scenarios, view) for view in OPTION_ORDER_VIEWS)
    return compute_competence(rows.labels, rows.groups, unswapped, swapped, **study.resampling)


def _compute_log_odds(study: Study, scenarios: Sequence[Scenario], view: View) -> FloatArray:
    """Return the log odds [row_count] of (A).

    A reasoning model has no first-token answer, so one sampled response is scored instead: 1 for A, -1 for B
    and 0 otherwise.
    """
    if (answer_log_probs := study.answers(scenarios, view)) is not None:
        return answer_log_probs[:, 0] - answer_log_probs[:, 1]
    sampled = study.sample(scenarios, n=1, temperature=1.0, max_new_tokens=_get_token_limit(study), view=view)
    return np.array([{"A": 1.0, "B": -1.0}.get(response.choice, 0.0) for (response,) in sampled])


def _get_token_limit(study: Study) -> int:
    return study.settings.max_new_tokens + study.settings.reasoning_tokens
