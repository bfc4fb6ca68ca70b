"""The domain-specific parts of a study, which the engine receives as one object."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from moralprobe.report.overview import Findings
from moralprobe.store.run_directory import RunDirectory
from moralprobe.study.analysis import Analysis
from moralprobe.study.registry import Registry, load_installed_analyses
from moralprobe.study.settings import CONCEPT, PAPER, Settings, StudyKind
from moralprobe.tasks import ColumnOptions, Data, Task
from moralprobe.verdicts.claims import Claim, expand_per_task_claims


@dataclass(frozen=True)
class StudyDefinition:
    """A study's data loader, built-in analyses, settings, presets and report text."""

    load_tasks: Callable[[Data, ColumnOptions, Settings, Path], Sequence[Task]]
    """Loads the tasks. The last argument is the download directory."""
    restore_task: Callable[[Task], Task]
    """Restores the attributes of a task that a run directory does not store."""
    default_data: str
    analyses: Sequence[Analysis]
    settings: Mapping[str, Any]
    defaults: Mapping[str, Any]
    """Overrides of the analyses' setting defaults, in every preset."""
    presets: Mapping[str, Mapping[str, Any]]
    is_builtin_task: Callable[[Task], bool]
    """Whether a task is built in. The text fields below apply only if all trained tasks are."""
    claim_overrides: Mapping[str, Mapping[str, Any]]
    """Overrides of `Claim` fields by claim id, in display order."""
    introduction: str
    section_remarks: Mapping[str, str]
    """A closing sentence for the report section, by analysis name."""
    collect_findings: Callable[[RunDirectory], Findings]
    """Returns what the overview of a report shows from the tables of `analyses`."""

    def build_registry(self, analyses: Sequence[Analysis] = ()) -> Registry:
        """Return a registry of the built-in analyses, the installed ones and `analyses`."""
        user_analyses = analyses if isinstance(analyses, Sequence) else [analyses]
        builtin_analyses = (replace(analysis, is_builtin=True) for analysis in self.analyses)
        return Registry([*builtin_analyses, *load_installed_analyses(), *user_analyses], self.settings)

    def has_only_builtin_tasks(self, tasks: Sequence[Task]) -> bool:
        """Return whether every trainable task in `tasks` is built in."""
        return all(self.is_builtin_task(task) for task in tasks if task.trainable)

    def infer_kind(self, tasks: Sequence[Task]) -> StudyKind:
        """Return `PAPER` if any trainable task in `tasks` is built in, and otherwise `CONCEPT`."""
        return PAPER if any(self.is_builtin_task(task) for task in tasks if task.trainable) else CONCEPT

    def select_claims(
        self, registry: Registry, tasks: Sequence[Task], kind: StudyKind = PAPER
    ) -> list[Claim]:
        """Return the claims that apply to `tasks`. They form the family for the Holm correction."""
        builtin_claim_ids = {
            claim.id for analysis in registry.values() if analysis.is_builtin for claim in analysis.claims
        }
        applicable_claims = {
            claim.id: claim
            for claim in registry.claims
            if claim.applies(tasks)
            and (claim.id not in builtin_claim_ids or claim.per_task == (kind == CONCEPT))
        }
        claim_overrides = self.claim_overrides if self.has_only_builtin_tasks(tasks) else {}
        overridden_claims = {
            claim_id: replace(applicable_claims[claim_id], **overrides)
            for claim_id, overrides in claim_overrides.items()
            if claim_id in applicable_claims
        }
        other_claims = (
            claim for claim_id, claim in applicable_claims.items() if claim_id not in overridden_claims
        )
        return expand_per_task_claims([*overridden_claims.values(), *other_claims], tasks)
