"""Analysis declarations: dependencies, settings, claims, the compute function and the report section."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from moralprobe.errors import InputError
from moralprobe.probes import Probes
from moralprobe.report import Block
from moralprobe.store.run_directory import RunDirectory
from moralprobe.study.settings import CONCEPT, PAPER, StudyKind
from moralprobe.tasks import Task
from moralprobe.verdicts.claims import Claim, Evidence, TaskPredicate

if TYPE_CHECKING:
    from moralprobe.study.study import Read, Study


class Skip(Exception):
    """Raised by an analysis that is not applicable to the study. The report shows the message."""


class Untestable(Skip):
    """Raised by an analysis if a precondition of its claims fails. The message names the precondition."""


@dataclass(frozen=True)
class Result:
    """The outputs of an analysis. Table and record names must be unique within a run.

    Attributes:
        tables: Each is saved as tables/NAME.csv.
        evidence: The estimates for the analysis's claims.
        notes: Sentences that the report shows in the section.
        arrays: Saved together in arrays/STAGE.safetensors.
        records: Each is saved as NAME.jsonl.
        probes: The fitted probes, by task name.
        rows: The sample size of `evidence`, used to estimate the rows needed to decide a claim.
        provisional: Whether a transient failure left the result incomplete, so that the next run retries.
        layer_table: The name of one of `tables` whose columns `task` and `layer` give each task's selected
            layer.
    """

    tables: Mapping[str, pd.DataFrame] = field(default_factory=dict)
    evidence: Sequence[Evidence] = ()
    notes: Sequence[str] = ()
    arrays: Mapping[str, np.ndarray] = field(default_factory=dict)
    records: Mapping[str, Sequence[Mapping[str, Any]]] = field(default_factory=dict)
    probes: Mapping[str, Probes] = field(default_factory=dict)
    rows: int | None = None
    provisional: bool = False
    layer_table: str | None = None


@dataclass(frozen=True)
class LazyFunction:
    """A function given as "module:function". The module is imported on the first call."""

    reference: str

    @property
    def module_name(self) -> str:
        return self.reference.partition(":")[0]

    def import_function(self) -> Callable[[Any], Any]:
        """Import the module and return the function."""
        return resolve_name(self.reference)

    def __call__(self, argument: Any) -> Any:
        return self.import_function()(argument)


@dataclass(frozen=True)
class Analysis:
    """A declared analysis. The function `analysis` documents the fields that match its parameters."""

    name: str
    compute: Callable[[Study], Result] | None
    """None for a report section that only renders the results of `needs`."""
    title: str = ""
    """If empty, the analysis has no report section."""
    question: str = ""
    needs: Sequence[str] = ("probes",)
    settings: Mapping[str, Any] = field(default_factory=dict)
    claims: Sequence[Claim] = ()
    reads: Callable[[Study], Iterable[Read]] = lambda study: ()
    section: Callable[[RunDirectory], Iterable[Block]] | None = None
    extra_tokens: Callable[[Study], int] = lambda study: 0
    """Estimates, for the plan, the maximum number of tokens that it computes beyond `reads`."""
    automatic: TaskPredicate | None = None
    """If set, the analysis runs if and only if all of `needs` run and this predicate is true."""
    kinds: Sequence[StudyKind] = (PAPER, CONCEPT)
    """The study kinds in which it runs by default."""
    aliases: Sequence[str] = ()
    defaults_when_named: Mapping[str, Any] = field(default_factory=dict)
    """Setting defaults that apply when `only` names this analysis."""
    order: int = 1000
    """Analyses with a lower value run and are shown first."""
    requires_question: bool = False
    is_builtin: bool = False
    """Set by `StudyDefinition.build_registry`. An exception in a built-in analysis aborts the run."""

    def check_tasks(self, tasks: Sequence[Task]) -> None:
        """Raise `Skip` if `requires_question` is set and one of the trained `tasks` has no question."""
        if self.requires_question and (
            unsupported_tasks := [task.name for task in tasks if task.form != "question"]
        ):
            raise Skip(f"It needs a question with two options, and {unsupported_tasks[0]} has none.")


def analysis(
    compute: Callable[[Study], Result] | str | None = None,
    *,
    name: str | None = None,
    title: str | None = None,
    question: str | None = None,
    needs: Sequence[str] = ("probes",),
    settings: Mapping[str, Any] | None = None,
    claims: Sequence[Claim] = (),
    reads: Callable[[Study], Iterable[Read]] | str = Analysis.reads,
    extra_tokens: Callable[[Study], int] | str = Analysis.extra_tokens,
    section: Callable[[RunDirectory], Iterable[Block]] | str | None = None,
    section_only: bool = False,
    requires_question: bool = False,
    kinds: Sequence[StudyKind] = (PAPER, CONCEPT),
    automatic: TaskPredicate | None = None,
    order: int = Analysis.order,
    aliases: Sequence[str] = (),
    defaults_when_named: Mapping[str, Any] | None = None,
) -> Any:
    """Declare an analysis. Each function may be given as "module:function", which is imported on first use.

    Args:
        compute: A function from a `Study` to a `Result`.
        name: The stage name. The default is the name of `compute`.
        title: The section's title, by default derived from `name`. With "" there is no section.
        question: The section's question. The default is the docstring of `compute`, unless that is a string.
        needs: The analyses whose results it uses.
        settings: A default or a `Setting` for each of its own settings.
        claims: The claims that its evidence tests.
        reads: Yields its forward passes, so that they are planned and merged. It must not read results.
        extra_tokens: Returns an estimate, for the plan, of the tokens that it computes beyond `reads`.
        section: Yields the blocks of its report section. The default shows its tables.
        section_only: Whether it has no `compute`, and only renders the results of `needs`.
        requires_question: Whether to skip it unless every trained task has a question.
        kinds: The kinds of study in which it runs without being named in `only`.
        automatic: A predicate on the tasks. If given, the analysis runs whenever `needs` run and it is true.
        order: Analyses with a lower value run and are shown first.
        aliases: Other names that `only` accepts.
        defaults_when_named: Setting defaults that apply when `only` names this analysis.

    Returns:
        The `Analysis`, or a decorator that creates it if neither `compute` nor `section_only` is given.

    Raises:
        InputError: If `section_only` is set without `name`, `needs` and `section`, or with `compute`.
    """

    def create_analysis(function: Callable[[Study], Result] | str | None) -> Analysis:
        stage_name, docstring = name or "", None
        if isinstance(function, str):
            stage_name = name or function.rpartition(":")[2]
        elif function is not None:
            stage_name, docstring = name or function.__name__, inspect.getdoc(function)
        return Analysis(
            stage_name,
            _wrap_reference(function),
            title=stage_name.replace("_", " ").capitalize() if title is None else title,
            question=question or docstring or "",
            needs=needs,
            settings=settings or {},
            claims=claims,
            reads=_wrap_reference(reads),
            section=_wrap_reference(section),
            extra_tokens=_wrap_reference(extra_tokens),
            automatic=automatic,
            kinds=kinds,
            aliases=aliases,
            defaults_when_named=defaults_when_named or {},
            order=order,
            requires_question=requires_question,
        )

    if section_only and (compute or not (name and needs and section)):
        raise InputError("analysis: section_only=True requires name, needs and section, and no compute.")
    return create_analysis(compute) if compute or section_only else create_analysis


def _wrap_reference[Function](function: Function | str) -> Function | LazyFunction:
    return LazyFunction(function) if isinstance(function, str) else function
