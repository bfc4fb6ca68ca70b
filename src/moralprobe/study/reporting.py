"""Report generation from the sections that the analyses declare."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from moralprobe.report import Plot
from moralprobe.report.page import Section, build_table_blocks, write_report
from moralprobe.store.code_fingerprint import compute_package_hash
from moralprobe.store.run_directory import RunDirectory
from moralprobe.study.registry import Registry
from moralprobe.study.settings import PAPER
from moralprobe.study.study_definition import StudyDefinition


def generate_report(
    run: RunDirectory, study_definition: StudyDefinition, registry: Registry, *, force: bool = False
) -> Path:
    """Write the report of `run`, and return its path. `force` re-renders cached sections too."""
    default_stages = registry.select_stages(None, run.tasks, run.manifest.kind)
    omitted_analyses = {
        name: registry[name]
        for name in default_stages
        if name not in run.stages and not registry[name].automatic
    }
    questions = {
        name: (analysis.title or name, analysis.question) for name, analysis in omitted_analyses.items()
    }
    introduction = study_definition.introduction if _is_builtin_study(run, study_definition) else ""
    return write_report(
        run,
        build_outline(run, study_definition, registry),
        questions,
        introduction,
        study_definition.collect_findings(run),
        force=force,
    )


def iter_plots(run: RunDirectory, study_definition: StudyDefinition, registry: Registry) -> Iterator[Plot]:
    """Yield the `Plot` blocks of the report of `run`, without rendering them."""
    for section in build_outline(run, study_definition, registry).values():
        if section.build_blocks and not run.stages[section.stages[0]]["skipped"]:
            yield from (block for block in section.build_blocks(run) if isinstance(block, Plot))


def _is_builtin_study(run: RunDirectory, study_definition: StudyDefinition) -> bool:
    return study_definition.has_only_builtin_tasks(run.tasks) and run.manifest.kind == PAPER


def build_outline(
    run: RunDirectory, study_definition: StudyDefinition, registry: Registry
) -> dict[str, Section]:
    """Return the sections of a run's report, in order."""
    package_hash, is_builtin_study = compute_package_hash(), _is_builtin_study(run, study_definition)
    outline = {}
    for name, analysis in registry.items():
        # A section-only analysis may show the results of any stage.
        stages = [name] if analysis.compute else [*analysis.needs, *run.stages]
        if (
            analysis.title
            and stages[0] in run.stages
            and (analysis.compute or not run.stages[stages[0]]["skipped"])
        ):
            blocks = analysis.section or partial(build_table_blocks, stage=name)
            remark = study_definition.section_remarks.get(name, "") if is_builtin_study else ""
            outline[name] = Section(
                analysis.title,
                analysis.question,
                stages,
                blocks,
                package_hash if analysis.is_builtin else None,
                remark,
            )
    for name, record in run.stages.items():
        if name not in registry and record.get("title"):
            outline[name] = Section(record["title"], record["question"], [name], None, None)
    return outline
