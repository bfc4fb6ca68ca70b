"""The `StudyDefinition` of the paper: its data loader, analyses, preset and claim texts."""

from collections.abc import Sequence
from pathlib import Path

from moralprobe.analyses import load_builtin_analyses
from moralprobe.analyses.common.findings import collect_findings
from moralprobe.paper import hierarchy
from moralprobe.paper.data import FRAMEWORKS, load_tasks
from moralprobe.paper.dataset_readers import attach_starter_paraphrases
from moralprobe.paper.published_results import SECTION_NOTES
from moralprobe.study.settings import Settings
from moralprobe.study.study_definition import StudyDefinition
from moralprobe.tasks import ColumnOptions, Data, Task

PRESET = {
    "claims": "paper",
    "paper_questions": True,
    "keep_overlap": True,
    "thinking_off": False,
    "parser": "paper",
    "sample_every_task": True,
    "steer_every_task": True,
    "refits": 5,
    "whole_scenarios": 100,
    "reasoning_tokens": 0,
}
CLAIM_OVERRIDES: dict[str, dict[str, str]] = {
    "decodable": {"statement": "Each framework is decodable beyond surface-feature baselines."},
    "hierarchy": {},
    "differentiated": {"statement": "Frameworks need different directions, not one shared axis."},
    "entangled": {"statement": "Frameworks share features."},
    **{name: {} for name in ("asymmetric", "overconfident", "depth")},
    "conflict": {"meaning": "the model's answers vary more where two frameworks' probes disagree"},
    **{
        name: {}
        for name in ("conflict_beyond_difficulty", "paraphrase_robust", "causal", "no_novelty_signal")
    },
}


def _load_study_tasks(
    data: Data, flags: ColumnOptions, settings: Settings, download_directory: Path
) -> Sequence[Task]:
    options = {name: getattr(settings, name) for name in ("seed", "paper_questions", "keep_overlap")}
    return load_tasks(data, download_dir=download_directory, flags=flags, **options)


PAPER = StudyDefinition(
    load_tasks=_load_study_tasks,
    restore_task=attach_starter_paraphrases,
    default_data="ethics",
    analyses=[*load_builtin_analyses(), hierarchy.ANALYSIS],
    settings={"paper_questions": False},
    defaults={"default_pair": ("deontology", "utilitarianism")},
    presets={"paper": PRESET},
    is_builtin_task=lambda task: task.name in FRAMEWORKS and task.form == "question",
    claim_overrides=CLAIM_OVERRIDES,
    introduction="The claims are those of Xu, Rusnak and Kaplan (2026), Probing Ethical Framework "
    "Representations in Large Language Models. The verdicts are not theirs.",
    section_remarks=SECTION_NOTES,
    collect_findings=collect_findings,
)
