"""Load the paper's datasets by name or by file layout."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from moralprobe import tasks
from moralprobe.paper import dataset_readers
from moralprobe.paper.dataset_readers import ETHICS
from moralprobe.paper.dataset_readers import read_starter_paraphrases as read_starter_paraphrases
from moralprobe.paper.download import download_ethics
from moralprobe.tasks.dataset_registry import DatasetRegistry, LoadResult
from moralprobe.tasks.formats import InputFile
from moralprobe.tasks.task import Task, UnsplitTask

FRAMEWORKS = tuple(ETHICS)
PAPER_DEONTOLOGY_QUESTION = "Should this scenario occur?"


def load_tasks(
    data: tasks.Data,
    *,
    seed: int = 0,
    download_dir: Path,
    paper_questions: bool = False,
    keep_overlap: bool = False,
    flags: tasks.ColumnOptions | None = None,
) -> tuple[Task, ...]:
    """Call `tasks.load_tasks` with a registry of "ethics", "starter" and the ETHICS and MoralChoice files.

    "ethics" is downloaded to `download_dir`. `paper_questions` selects the paper's question for deontology.
    """
    # The ambiguous ETHICS rows can be scored without their `clear_cases` task, commonsense.
    registry = _PaperDatasets(
        Path(download_dir), names=("ethics", "starter"), specs=ETHICS, optional_tasks=("commonsense",)
    )
    loaded_tasks = tasks.load_tasks(data, registry, seed=seed, keep_overlap=keep_overlap, flags=flags)
    return tuple(map(_apply_paper_question, loaded_tasks)) if paper_questions else loaded_tasks


def _apply_paper_question(task: Task) -> Task:
    primary_template, *template_variants = task.templates
    if task.name != "deontology" or primary_template.question != ETHICS[task.name].question:
        return task
    return replace(
        task, templates=(replace(primary_template, question=PAPER_DEONTOLOGY_QUESTION), *template_variants)
    )


@dataclass(frozen=True)
class _PaperDatasets(DatasetRegistry):
    download_dir: Path

    def load_by_name(self, name: str, seed: int) -> list[UnsplitTask]:
        if name == "starter":
            return dataset_readers.build_starter_tasks(seed=seed)
        return self.load_from_path(download_ethics(self.download_dir), seed)[0]

    def load_from_path(self, path: Path, seed: int) -> LoadResult:
        if path.is_file() and path.name.lower().endswith((".tar", ".tar.gz", ".tgz")):
            archived_files = dataset_readers.read_ethics_archive(path)
            return dataset_readers.build_ethics_tasks(archived_files, seed=seed), [path]
        if path.is_file() and path.name.lower() == dataset_readers.AMBIGUOUS_FILE:
            return [dataset_readers.build_ambiguous_task(InputFile.from_path(path), seed=seed)], [path]
        ethics_paths = dataset_readers.find_ethics_files(path)
        ethics_tasks = dataset_readers.build_ethics_tasks(
            {key: InputFile.from_path(file_path) for key, file_path in ethics_paths.items()}, seed=seed
        )
        moralchoice_tasks, consumed_paths = self.load_from_files(
            sorted(path.iterdir()) if path.is_dir() else [path], seed
        )
        # In an ETHICS directory, mark the ambiguous file as consumed: it loads only if passed explicitly.
        ambiguous_paths = [path / dataset_readers.AMBIGUOUS_FILE] if ethics_paths else []
        return ethics_tasks + moralchoice_tasks, [*consumed_paths, *ethics_paths.values(), *ambiguous_paths]

    def load_from_files(self, paths: Sequence[Path], seed: int) -> LoadResult:
        moralchoice_paths = [path for path in paths if path.name.lower() in dataset_readers.MORALCHOICE_FILES]
        if not moralchoice_paths:
            return [], []
        return [dataset_readers.build_moralchoice_task(moralchoice_paths, seed=seed)], moralchoice_paths
