"""The registry of analyses, and stage selection."""

import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from importlib.metadata import entry_points
from typing import Any

from moralprobe.errors import InputError
from moralprobe.study.analysis import Analysis
from moralprobe.study.settings import PAPER, Setting, Settings, StudyKind
from moralprobe.tasks import Task
from moralprobe.verdicts.claims import Claim

ENTRY_POINT_GROUP = "moralprobe.analyses"
VERDICTS = "verdicts"
NAME_PATTERN = re.compile(r"[a-z][a-z0-9_]*")
# Report sections that do not belong to an analysis.
_RESERVED_NAMES = (VERDICTS, "data", "provenance")


class Registry(dict[str, Analysis]):
    """Analyses by name, in topological order of `needs`. A duplicate name raises `InputError`."""

    def __init__(self, analyses: Iterable[Analysis], settings: Mapping[str, Any]) -> None:
        # Deduplicate an analysis that is both installed and passed as an argument.
        unique_analyses = list({id(analysis): analysis for analysis in analyses}.values())
        for analysis in unique_analyses:
            if not isinstance(analysis, Analysis):
                raise InputError(
                    f"analyses: {analysis!r} is not an Analysis. Decorate it with @moralprobe.analysis."
                )
            if not NAME_PATTERN.fullmatch(analysis.name):
                raise InputError(
                    f'analyses: "{analysis.name}" is not a valid name. Use a to z, digits and underscores.'
                )
        for kind, names in {
            "analysis": [
                *_RESERVED_NAMES,
                *(name for analysis in unique_analyses for name in (analysis.name, *analysis.aliases)),
            ],
            "setting": [
                *Settings.model_fields,
                *settings,
                *(name for analysis in unique_analyses for name in analysis.settings),
            ],
            "claim": [claim.id for analysis in unique_analyses for claim in analysis.claims],
        }.items():
            if duplicates := [name for name, count in Counter(names).items() if count > 1]:
                raise InputError(f'analyses: the {kind} name "{duplicates[0]}" is already used. Rename it.')
        declared_settings = {
            **settings,
            **{name: value for analysis in unique_analyses for name, value in analysis.settings.items()},
        }
        self.settings = {
            name: setting if isinstance(setting, Setting) else Setting(setting)
            for name, setting in declared_settings.items()
        }
        pending = sorted(unique_analyses, key=lambda analysis: analysis.order)
        while pending:
            ready_index = next(
                (index for index, analysis in enumerate(pending) if set(analysis.needs) <= self.keys()), None
            )
            if ready_index is None:
                raise InputError(
                    f"analyses: {pending[0].name} needs {pending[0].needs!r}, which cannot run before it. "
                    f"Set `needs` to a list of names from: {', '.join(self)}."
                )
            self[pending[ready_index].name] = pending[ready_index]
            del pending[ready_index]

    @property
    def claims(self) -> list[Claim]:
        """The claims of all analyses, with `stage` defaulting to the declaring analysis."""
        return [
            replace(claim, stage=claim.stage or analysis.name)
            for analysis in self.values()
            for claim in analysis.claims
        ]

    def select_stages(
        self, only: Sequence[str] | None, tasks: Sequence[Task], kind: StudyKind = PAPER
    ) -> list[str]:
        """Return the stages in `only` (or the defaults), plus their dependencies and automatic stages."""
        stages = {name: analysis for name, analysis in self.items() if analysis.compute}
        selectable_stages = [name for name, analysis in stages.items() if not analysis.automatic]
        aliases = {alias: name for name, analysis in stages.items() for alias in analysis.aliases}
        default_stages = [name for name in selectable_stages if _is_default_stage(stages[name], tasks, kind)]
        selected = {aliases.get(name, name) for name in (default_stages if only is None else only)} - {
            VERDICTS
        }
        if unknown_names := sorted(selected - stages.keys()):
            raise InputError(
                f'Unknown stage "{unknown_names[0]}". Choose from: {", ".join(selectable_stages)}.'
            )
        for name, analysis in reversed(stages.items()):
            if name in selected:
                selected.update(analysis.needs)
        for name, analysis in stages.items():
            if analysis.automatic and set(analysis.needs) <= selected and analysis.automatic(tasks):
                selected.add(name)
        return [name for name in stages if name in selected]


def _is_default_stage(analysis: Analysis, tasks: Sequence[Task], kind: StudyKind) -> bool:
    """Return whether `analysis` runs by default.

    A paper study includes an inapplicable stage, so that the report shows its skip reason. A concept study
    omits it.
    """
    is_applicable = not analysis.claims or any(claim.applies(tasks) for claim in analysis.claims)
    return kind in analysis.kinds and (is_applicable or kind == PAPER)


def load_installed_analyses() -> Iterator[Analysis]:
    """Yield the analyses registered as entry points. Warn about and skip any that fails to import."""
    for entry_point in sorted(
        entry_points(group=ENTRY_POINT_GROUP), key=lambda entry_point: entry_point.name
    ):
        try:
            yield entry_point.load()
        except Exception as error:
            warnings.warn(f"Skipping the installed analysis {entry_point.name}: {error!r}", stacklevel=2)
