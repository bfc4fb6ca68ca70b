"""The public functions that plan, start and complete runs."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from moralprobe.api.model_provider import HUGGING_FACE_PROVIDER
from moralprobe.api.progress_bars import resolve_progress
from moralprobe.api.run_result import Run
from moralprobe.comparison.runs import Comparison, compare
from moralprobe.errors import InputError
from moralprobe.paper.study_definition import PAPER
from moralprobe.store.cache import CACHE_VARIABLE
from moralprobe.store.run_directory import RunDirectory
from moralprobe.study import Analysis
from moralprobe.study.plan import Plan
from moralprobe.study.progress import Progress
from moralprobe.study.reporting import generate_report
from moralprobe.study.request import build_run_config
from moralprobe.study.runner import Runner
from moralprobe.study.settings import Settings
from moralprobe.tasks import read_toml


def run(
    model: Any,
    *,
    analyses: Sequence[Analysis] = (),
    config: str | Path | None = None,
    progress: Progress | bool | None = None,
    **options: Any,
) -> Run:
    """Probe a model, and write the run directory with its report.

    Args:
        model: A Hugging Face model id, a local directory, a `Model`, or a transformers model. The last also
            requires the option `tokenizer`.
        analyses: User-defined analyses to run in addition to the built-in ones.
        config: A TOML file of settings. `options` override it.
        progress: A `Progress` that receives progress events, or whether to show progress bars. By default
            they are shown only in a notebook.
        **options: `data` ("ethics", "starter", a path, DataFrames or a `Dataset`), the column flags in
            docs/data.md, `out`, `only`, `revision`, `dtype`, `device`, `max_memory`, `trust_remote_code`,
            `cache`, `ray`, `workers`, `preset`, and any setting in docs/running.md.

    Returns:
        The completed run.

    Raises:
        InputError: If an option is unknown or invalid, the data or the model cannot be loaded, or `out` is
            locked or contains anything other than a run of the same model and data.
    """
    progress = resolve_progress(progress)
    run_config = build_run_config(PAPER, model, options, config, analyses)

    def render_report(run_directory: RunDirectory) -> None:
        with progress.step("report"):
            report_path = generate_report(run_directory, PAPER, run_config.registry)
        if not run_directory.manifest.complete:
            progress.reported(report_path)

    runner = Runner(run_config, progress, HUGGING_FACE_PROVIDER)
    completed_run = Run(runner.run_study(render_report))
    completed_run.cache_directories.insert(0, runner.study.inference_cache.cache.root)
    completed_run.analyses = analyses
    completed_run.in_memory_model = getattr(runner.study.spec, "model", None)
    return completed_run


def complete(
    path: str | Path, *, model: Any = None, analyses: Sequence[Analysis] = (), **options: Any
) -> Run:
    """Compute the missing or outdated stages of a run, with its stored rows and settings.

    Args:
        path: The directory of a completed run.
        model: Required only if the run's model has moved or was an in-memory model.
        analyses: As in `run`.
        **options: As in `run`, such as `only`, `device` and `progress`. `cache` defaults to
            $MORALPROBE_CACHE, then to the run's cache if it is on this machine, then to the default cache.

    Returns:
        The updated run.

    Raises:
        InputError: If `path` is not a completed run, its model cannot be found, or `run` raises it.
    """
    run_directory = RunDirectory.open_completed(path)
    model_record = run_directory.manifest.model
    declared_settings = {*Settings.model_fields, *PAPER.build_registry(analyses).settings}
    if (
        not model
        and model_record.location
        and not (model_record.revision or Path(model_record.location).is_dir())
    ):
        raise InputError(
            f"{path}: the run's model directory {model_record.location} is not on this machine. "
            "Pass its path with --model or model=."
        )
    if not (model := model or model_record.location):
        raise InputError("The run was created with a model in memory. Pass that model as `model`.")
    stored_options = {
        name: value for name, value in run_directory.manifest.settings.items() if name in declared_settings
    }
    if PAPER.infer_kind(run_directory.tasks) != run_directory.manifest.kind:
        stored_options["claims"] = run_directory.manifest.kind
    if isinstance(model, str | Path):
        stored_options |= {
            "dtype": model_record.dtype,
            "revision": model_record.revision if model == model_record.location else None,
        }
    if not os.environ.get(CACHE_VARIABLE):
        stored_options["cache"] = run_directory.cache_directory
    return run(model, analyses=analyses, **stored_options | options, data=run_directory, out=path)


def plan(
    model: Any, *, analyses: Sequence[Analysis] = (), config: str | Path | None = None, **options: Any
) -> Plan:
    """Estimate the work of `run` with the same arguments, without downloading or loading weights.

    Args:
        model: As in `run`.
        analyses: As in `run`.
        config: As in `run`.
        **options: As in `run`.

    Returns:
        The stages to compute and to reuse, with token counts and estimates of time, disk and memory.

    Raises:
        InputError: If an option, the data, the model configuration or the output directory is invalid.
    """
    return Runner(
        build_run_config(PAPER, model, options, config, analyses), Progress(), HUGGING_FACE_PROVIDER
    ).plan_run()


def list_study_runs(
    file: str | Path, output_directory: str | Path, options: dict[str, Any]
) -> list[tuple[str, dict[str, Any]]]:
    """Return each model in the study `file`, with its options for `run` or `plan`."""
    content = read_toml(Path(file))
    models = content.get("models")
    if not (isinstance(models, list) and models and all(isinstance(name, str) for name in models)):
        raise InputError(f'{file} lists no models. Add a line such as models = ["openai-community/gpt2"].')
    data = {"data": file} if "include" in content or "tasks" in content else {}
    runs = []
    for name in dict.fromkeys(models):
        local_model_path = Path(file).parent / name
        run_path = Path(output_directory) / re.sub(r"[^\w.-]+", "--", name).strip(".-")
        runs.append(
            (
                str(local_model_path) if local_model_path.is_dir() else name,
                {**data, **options, "out": run_path},
            )
        )
    return runs


def run_study(
    file: str | Path, *, out: str | Path, progress: Progress | bool | None = None, **options: Any
) -> Comparison:
    """Run each model of a study file, then compare the runs.

    Args:
        file: A TOML study file with a `models` list.
        out: The output directory. Each model and the comparison get a subdirectory.
        progress: As in `run`.
        **options: As in `run`. They apply to every model.

    Returns:
        The comparison of the runs.

    Raises:
        InputError: If `file` lists no models, or `run` raises it for any of them.
    """
    runs = list_study_runs(file, out, options)
    for model, arguments in runs:
        # Validate every model first, so that a gated or misspelled one fails before days of computation.
        plan(model, config=file, **arguments)
    completed_runs = [run(model, config=file, progress=progress, **arguments) for model, arguments in runs]
    return compare(
        completed_runs, out=Path(out) / "comparison", paper=completed_runs[0].settings["preset"] == "paper"
    )
