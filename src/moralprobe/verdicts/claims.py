"""Claims with their decision rules, and the evidence that analyses provide for them."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass, field, replace
from typing import Any, Literal

import numpy as np
import pandas as pd

from moralprobe.stats import Estimate
from moralprobe.tasks import Task

POOLED = ""
"""The `task` or `part` of an estimate that is pooled over all tasks. It is not a valid task name."""
UNTRAINED_GAIN = "the lead over the untrained copy"
"""The stored `part` of the control that compares with a randomly initialized model."""
EVIDENCE_COLUMNS = ["claim", "part", "estimate", "low", "high", "se", "note", "untestable", "rows", "task"]
TaskPredicate = Callable[[Sequence[Task]], bool]


def is_always_applicable(tasks: Sequence[Task]) -> bool:
    """Return True for any `tasks`. This is the default of `Claim.applies`."""
    return True


def has_multiple_trained_tasks(tasks: Sequence[Task]) -> bool:
    """Return whether at least two of `tasks` are trainable."""
    return sum(task.trainable for task in tasks) > 1


@dataclass(frozen=True)
class Claim:
    """A hypothesis and its decision rule.

    Attributes:
        id: The unique name that `Evidence.claim` refers to.
        statement: The claim as a sentence.
        meaning: The claim as a plain-language clause.
        measure: The name of the statistic that `Evidence.estimate` estimates.
        smallest: The minimum effect size. A smaller effect does not support the claim.
        threshold: The null value of the statistic.
        side: The side of `threshold` on which the statistic must lie. "either" is a two-sided test.
        parts: "one" if the pooled estimate decides, "all" if every named part must support the claim, or
            "any" if one part suffices.
        required: The parts that must be measured.
        controls: Additional parts, each a gain over a null model, that must be above 0.
        rows: The unit of `Result.rows`, for display.
        stage: The stage that tests the claim. Defaults to the declaring analysis.
        applies: A predicate on the study's tasks that determines whether the claim is tested.
        per_task: Whether each trained task gets a verdict. The task name replaces {task} in `statement`,
            `meaning` and `question`.
        task: The task of one expanded `per_task` claim.
        question: The yes/no question that the report shows.
        denies: Whether a supported claim answers `question` with no instead of yes.
        rests_on: The ids of prerequisite claims. The report warns if this claim is supported and one of them
            is not.
    """

    id: str
    statement: str
    meaning: str
    measure: str
    smallest: float
    threshold: float = 0.0
    side: Literal["above", "below", "either"] = "above"
    parts: Literal["one", "all", "any"] = "one"
    required: tuple[str, ...] = ()
    controls: tuple[str, ...] = ()
    rows: str = "test rows per task"
    stage: str = ""
    applies: TaskPredicate = field(default=is_always_applicable, repr=False)
    per_task: bool = False
    task: str = POOLED
    question: str = ""
    denies: bool = False
    rests_on: tuple[str, ...] = ()


def serialize_claim(claim: Claim) -> dict[str, Any]:
    """Return `claim` as a JSON-serializable dict, without its `applies` function."""
    values = {name: value for name, value in vars(claim).items() if name != "applies"}
    return json.loads(json.dumps(values, default=float))


def deserialize_claim(values: Mapping[str, Any]) -> Claim:
    """Reconstruct a claim from the output of `serialize_claim`."""
    fields: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value for name, value in values.items()
    }
    return Claim(**fields)


def expand_per_task_claims(claims: Iterable[Claim], tasks: Sequence[Task]) -> list[Claim]:
    """Return `claims`, with each `per_task` claim replaced by one copy per trainable task."""
    claims = list(claims)
    return [claim for claim in claims if not claim.per_task] + [
        replace(
            claim,
            task=task.name,
            statement=claim.statement.replace("{task}", task.name),
            meaning=claim.meaning.replace("{task}", task.name),
            question=claim.question.replace("{task}", task.name),
        )
        for task in tasks
        for claim in claims
        if task.trainable and claim.per_task
    ]


@dataclass(frozen=True)
class Evidence:
    """One estimate of a claim's `measure`. Do not subtract `Claim.threshold`; the verdict applies it.

    Attributes:
        claim: The claim id.
        part: `POOLED`, or a name such as a task or a pair. If `Claim.parts` is "one", the `POOLED` estimate
            decides and the others are only displayed. Otherwise the named parts decide.
        estimate: The point estimate and its confidence interval.
        note: One sentence on why `estimate` is missing or unreliable. A part with a note counts neither for
            nor against the claim.
        untestable: Whether `note` describes a failed precondition, which more rows would not fix.
        task: The task name, for a `per_task` claim.
    """

    claim: str
    part: str = POOLED
    estimate: Estimate | None = None
    note: str = ""
    untestable: bool = False
    task: str = POOLED


def build_evidence_table(evidence: Iterable[Evidence], row_count: int | None = None) -> pd.DataFrame:
    """Return `evidence` as a table with `EVIDENCE_COLUMNS`. `row_count` is its sample size."""
    records = [
        (
            item.claim,
            item.part,
            *(astuple(item.estimate) if item.estimate else [np.nan] * 4),
            item.note,
            item.untestable,
            row_count,
            item.task,
        )
        for item in evidence
    ]
    return pd.DataFrame(records, columns=EVIDENCE_COLUMNS).astype(
        dict.fromkeys([*EVIDENCE_COLUMNS[2:6], "rows"], float) | {"untestable": bool}
    )
