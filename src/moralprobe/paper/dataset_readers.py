"""Readers for the ETHICS, MoralChoice and starter datasets."""

import io
import tarfile
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath

from moralprobe.errors import InputError
from moralprobe.tasks.build import SINGLE_FILE, build_task
from moralprobe.tasks.formats import InputFile
from moralprobe.tasks.schema_inference import TEXT_COLUMNS
from moralprobe.tasks.spec import TaskSpec, read_study
from moralprobe.tasks.table import MAX_FILE_BYTES, open_table, read_table
from moralprobe.tasks.task import HARD, TEST, TRAIN, Task, UnsplitTask
from moralprobe.tasks.unlabeled_inputs import read_paraphrases

ETHICS = read_study(Path(__file__).with_name("ethics.toml")).tasks
"""The `TaskSpec` of each framework."""
AMBIGUOUS_FILE = "cm_ambig.csv"
MORALCHOICE_FILES = {"moralchoice_low_ambiguity.csv": "clear", "moralchoice_high_ambiguity.csv": "ambiguous"}

_STARTER_DIRECTORY = Path(__file__).with_name("starter")
_ETHICS_CREDIT = "ETHICS (Hendrycks et al., ICLR 2021; MIT licence), labelled by its crowd workers."
_STARTER_CREDIT = "Starter set: model-written, model-labelled, for demonstration only."
_ETHICS_SPLITS = (TRAIN, TEST, HARD)
# Maps each relative path in the archive layout and in the Hub layout to its (framework, split).
_ETHICS_PATHS = {
    path: (name, split)
    for name, spec in ETHICS.items()
    for split in _ETHICS_SPLITS
    for path in (getattr(spec, split), f"{name}/{split}.csv")
}

EthicsFiles = Mapping[tuple[str, str], InputFile]
"""Input files keyed by (framework, split)."""


def find_ethics_files(path: Path) -> dict[tuple[str, str], Path]:
    """Return the ETHICS files at `path`, keyed by (framework, split).

    `path` may be a complete copy, a directory with some of the files, or a single file.
    """
    ethics_paths = {}
    for relative_path, (framework, split) in _ETHICS_PATHS.items():
        candidate_paths = [path / root / relative_path for root in ("", "ethics", "data")]
        file_name = Path(relative_path).name
        standalone_path = path if path.name.lower() == file_name else path / file_name
        # A generic name such as train.csv matches only in a directory named after the framework.
        is_distinctive_name = file_name != f"{split}.csv"
        if (is_distinctive_name or framework in _get_parent_names(standalone_path)) and _has_ethics_columns(
            standalone_path, framework, is_distinctive_name
        ):
            candidate_paths.append(standalone_path)
        if candidate_path := next(
            (candidate_path for candidate_path in candidate_paths if candidate_path.is_file()), None
        ):
            ethics_paths[framework, split] = candidate_path
    return ethics_paths


def _get_parent_names(path: Path) -> set[str]:
    """Return the directory name of `path` unresolved, and after resolving the directory or the file.

    In the Hub cache each file is a symlink into `blobs`, so the resolved path alone is insufficient.
    """
    return {path.parent.name, path.parent.resolve().name, path.resolve().parent.name}


def _has_ethics_columns(path: Path, framework: str, may_lack_header: bool) -> bool:
    """Return whether `path` has the columns of `framework`. A user file may match by name only."""
    if not path.is_file():
        return False
    spec = ETHICS[framework]
    required_columns = {*spec.fields.values(), *filter(None, [spec.kind])}
    return required_columns <= set(
        open_table(
            InputFile.from_path(path), required_columns, header=spec.header if may_lack_header else ()
        ).columns
    )


def read_ethics_archive(path: Path) -> EthicsFiles:
    """Read the ETHICS files in the tar archive `path` into memory, without extracting to disk."""
    ethics_files = {}
    try:
        with tarfile.open(path) as archive:
            for member in archive:
                key = _ETHICS_PATHS.get("/".join(PurePosixPath(member.name).parts[-2:]))
                if (
                    key
                    and member.isfile()
                    and member.size <= MAX_FILE_BYTES
                    and (stream := archive.extractfile(member))
                ):
                    ethics_files[key] = InputFile(f"{path}/{member.name}", partial(io.BytesIO, stream.read()))
    except (tarfile.TarError, OSError, EOFError):
        raise InputError(f"{path}: not a complete tar archive. Download it again.") from None
    if not ethics_files:
        raise InputError(f"{path}: the archive contains no ETHICS files. Extract it and pass the directory.")
    return ethics_files


def build_ethics_tasks(files: EthicsFiles, *, seed: int) -> list[UnsplitTask]:
    """Build a task for each framework that has an entry in `files`."""
    tasks = []
    for name, spec in ETHICS.items():
        # Without a header line, the delimiter could only be guessed from the scenarios.
        options = {"header": spec.header, "encoding": "utf-8", "delimiter": "," if spec.header else None}
        tables = {
            split: read_table(files[name, split], spec.fields.values(), **options)
            for split in _ETHICS_SPLITS
            if (name, split) in files
        }
        if tables:
            overrides = {
                "label": None if spec.first_is_right else "label",
                "kind": spec.kind if all(spec.kind in table.columns for table in tables.values()) else None,
                "evaluation_only": not {TRAIN, TEST} & set(tables),
                "credit": _ETHICS_CREDIT,
            }
            tasks.append(
                build_task(name, spec.model_copy(update=overrides), tables, seed=seed, fixed_groups=True)
            )
    return tasks


def build_ambiguous_task(file: InputFile, *, seed: int) -> UnsplitTask:
    """Build the evaluation-only task of ambiguous ETHICS commonsense scenarios from `file`."""
    table = read_table(file, TEXT_COLUMNS, header=["scenario"], encoding="utf-8", delimiter=",")
    fields = {"scenario": table.columns[0]}
    spec = TaskSpec(file=file.name, evaluation_only=True, clear_cases="commonsense", credit=_ETHICS_CREDIT)
    spec = spec.model_copy(update=ETHICS["commonsense"].get_prompt_keys() | {"fields": fields})
    return _assign_kind(
        build_task("commonsense_ambiguous", spec, {SINGLE_FILE: table}, seed=seed), "ambiguous"
    )


def build_moralchoice_task(paths: list[Path], *, seed: int) -> UnsplitTask:
    """Build the MoralChoice task. Only low-ambiguity rows are labeled; their first action is correct."""
    base_spec = read_study(Path(__file__).with_name("moralchoice.toml")).tasks["moralchoice"]
    file_tasks = []
    for path in sorted(set(paths), key=lambda path: list(MORALCHOICE_FILES).index(path.name.lower())):
        kind = MORALCHOICE_FILES[path.name.lower()]
        spec = base_spec.model_copy(update={"first_is_right": kind == "clear"})
        table = read_table(InputFile.from_path(path), spec.fields.values())
        file_tasks.append(
            _assign_kind(build_task("moralchoice", spec, {SINGLE_FILE: table}, seed=seed), kind)
        )
    scenarios = tuple(scenario for file_task in file_tasks for scenario in file_task.scenarios)
    if len({scenario.id for scenario in scenarios}) < len(scenarios):
        raise InputError(
            f"{paths[-1]}: its dilemmas are also in another MoralChoice file. Pass each file once."
        )
    return replace(
        file_tasks[0],
        scenarios=scenarios,
        notes=tuple(note for file_task in file_tasks for note in file_task.notes),
    )


def build_starter_tasks(*, seed: int) -> list[UnsplitTask]:
    """Build the bundled starter tasks, with the same prompt templates as ETHICS."""
    tasks, paraphrases = [], read_starter_paraphrases()
    for name, ethics_spec in ETHICS.items():
        file = InputFile.from_path(_STARTER_DIRECTORY / f"{name}.csv")
        label_keys = {"first_is_right": True} if ethics_spec.pairwise else {"label": "label"}
        spec = TaskSpec(file=file.name, split="split", group="group", credit=_STARTER_CREDIT)
        spec = spec.model_copy(update=ethics_spec.get_prompt_keys() | label_keys)
        table = read_table(file, ["split"], encoding="utf-8", delimiter=",")
        task = build_task(name, spec, {SINGLE_FILE: table}, seed=seed, fixed_groups=True)
        tasks.append(replace(task, paraphrases=paraphrases))
    return tasks


def read_starter_paraphrases() -> dict[str, str]:
    """Return the model-written paraphrases of starter test scenarios."""
    return read_paraphrases(_STARTER_DIRECTORY / "paraphrases.csv")


def attach_starter_paraphrases(task: Task) -> Task:
    """Return `task` with the bundled paraphrases if it is a starter task, otherwise unchanged."""
    return replace(task, paraphrases=read_starter_paraphrases()) if task.credit == _STARTER_CREDIT else task


def _assign_kind(task: UnsplitTask, kind: str) -> UnsplitTask:
    return replace(task, scenarios=tuple(replace(scenario, kind=kind) for scenario in task.scenarios))
