"""The CLI commands. Each imports its dependencies lazily, so that --help is fast."""

import json
import tomllib
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import moralprobe
from moralprobe.cli.options import (
    CacheOption,
    DataOption,
    DeviceOption,
    DryRunOption,
    EvaluationOnlyOption,
    FieldsOption,
    GroupOption,
    JsonOption,
    LabelOption,
    LayerOption,
    MaxMemoryOption,
    ModelOption,
    NegativeOption,
    PositiveOption,
    QuestionOption,
    RayOption,
    RunArgument,
    SettingOption,
    TaskOption,
    TrustRemoteCodeOption,
    VerboseOption,
    WorkersOption,
)
from moralprobe.cli.summary import print_run_summary, print_selftest_summary
from moralprobe.cli.terminal import format_plan, format_size, print_result, print_status, print_table
from moralprobe.errors import InputError

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

app = typer.Typer(
    no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)
cache_app = typer.Typer(
    no_args_is_help=True, rich_markup_mode=None, help="List or remove cached forward passes."
)
app.add_typer(cache_app, name="cache")


def _filter_provided_options(**options: Any) -> dict[str, Any]:
    """Drop the options that are None, so that a config file or a preset can supply them."""
    if options.get("data") and len(options["data"]) == 1:
        options["data"] = options["data"][0]
    return {name: value for name, value in options.items() if value is not None}


def _create_progress() -> Any:
    from moralprobe.cli.progress import TerminalProgress

    return TerminalProgress()


def _parse_setting(text: str) -> tuple[str, Any]:
    name, separator, value = (part.strip() for part in text.partition("="))
    if not separator:
        raise InputError(f'--set "{text}" has no value. Write --set NAME=VALUE.')
    with suppress(tomllib.TOMLDecodeError):
        return name, tomllib.loads(f"value = {value}")["value"]
    return name, value


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print_result(moralprobe.__version__)
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Probe a language model for ethical frameworks or any concept, and test the findings."""


@app.command("demo")
def run_demo(
    out: Annotated[Path, Option(metavar="DIR", help="The output directory.")] = Path("runs/demo"),
    cache: CacheOption = None,
    verbose: VerboseOption = False,
) -> None:
    """Probe a small model on the built-in starter dataset."""
    print_run_summary(
        moralprobe.run(DEMO_MODEL, data="starter", out=out, cache=cache, progress=_create_progress())
    )


@app.command("run")
def probe_model(
    model: Annotated[str, Argument(help="A Hugging Face model id or a local directory.")],
    data: DataOption = None,
    fields: FieldsOption = None,
    label: LabelOption = None,
    positive: PositiveOption = None,
    negative: NegativeOption = None,
    group: GroupOption = None,
    question: QuestionOption = None,
    evaluation_only: EvaluationOnlyOption = None,
    read: Annotated[
        str | None, Option(metavar="last|mean", help="Token pooling. [default: last for a question]")
    ] = None,
    roles: Annotated[
        str | None, Option(metavar="ROLE,...", help="Chat roles to pool over. [default: the final message]")
    ] = None,
    family: Annotated[str | None, Option(metavar="F", help="logistic, mean_difference or lda.")] = None,
    layer: LayerOption = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="The output directory. [default: under runs/]")
    ] = None,
    preset: Annotated[str | None, Option(metavar="quick|full|paper", help="[default: quick]")] = None,
    train: Annotated[int | None, Option(metavar="N", help="Training rows per task.")] = None,
    test: Annotated[int | None, Option(metavar="N", help="Test rows per task.")] = None,
    only: Annotated[
        str | None, Option(metavar="STAGE,...", help="Stages to run, such as layers,transfer.")
    ] = None,
    seed: Annotated[int | None, Option(metavar="N", help="[default: 0]")] = None,
    device: DeviceOption = None,
    dtype: Annotated[
        str | None, Option(metavar="T", help="float32, bfloat16 or float16. [default: by device]")
    ] = None,
    max_memory: MaxMemoryOption = None,
    layers: Annotated[
        str | None, Option(metavar="K,...", help="Probe only these, plus the transfer and conflict layers.")
    ] = None,
    revision: Annotated[
        str | None, Option(metavar="REV", help="A branch, tag or commit of the model.")
    ] = None,
    trust_remote_code: TrustRemoteCodeOption = False,
    cache: CacheOption = None,
    config: Annotated[Path | None, Option(metavar="FILE.toml", help="A TOML file of settings.")] = None,
    setting: SettingOption = None,
    dry_run: DryRunOption = False,
    ray: RayOption = None,
    workers: WorkersOption = None,
    verbose: VerboseOption = False,
) -> None:
    """Probe a model and write a report."""
    options = _filter_provided_options(
        **locals() | {"layers": layers and layers.split(","), "model": None, "dry_run": None, "verbose": None}
    )
    options = dict(map(_parse_setting, options.pop("setting", ()))) | options
    if dry_run:
        print_result(format_plan(moralprobe.plan(model, **options)))
    else:
        print_run_summary(moralprobe.run(model, progress=_create_progress(), **options))


@app.command("complete")
def complete_run(
    run: RunArgument,
    only: Annotated[
        str | None, Option(metavar="STAGE,...", help="Stages to add. [default: all missing]")
    ] = None,
    model: ModelOption = None,
    device: DeviceOption = None,
    max_memory: MaxMemoryOption = None,
    trust_remote_code: TrustRemoteCodeOption = False,
    cache: CacheOption = None,
    setting: SettingOption = None,
    verbose: VerboseOption = False,
) -> None:
    """Compute the missing or outdated stages of a run, with its stored rows and settings."""
    options = _filter_provided_options(**locals() | {"run": None, "verbose": None})
    options = dict(map(_parse_setting, options.pop("setting", ()))) | options
    print_run_summary(moralprobe.complete(run, progress=_create_progress(), **options))


@app.command("study")
def run_study_file(
    file: Annotated[Path, Argument(metavar="FILE.toml", help="A study file that lists models.")],
    out: Annotated[Path | None, Option(metavar="DIR", help="[default: runs/ and the file's name]")] = None,
    data: DataOption = None,
    device: DeviceOption = None,
    max_memory: MaxMemoryOption = None,
    trust_remote_code: TrustRemoteCodeOption = False,
    cache: CacheOption = None,
    dry_run: DryRunOption = False,
    ray: RayOption = None,
    workers: WorkersOption = None,
    verbose: VerboseOption = False,
) -> None:
    """Run every model of a study file, then compare them."""
    from moralprobe.api.entry_points import list_study_runs

    out = out or Path("runs") / file.stem
    options = _filter_provided_options(
        data=data,
        device=device,
        max_memory=max_memory,
        trust_remote_code=trust_remote_code,
        cache=cache,
        ray=ray,
        workers=workers,
    )
    if dry_run:
        for model, arguments in list_study_runs(file, out, options):
            print_result(format_plan(moralprobe.plan(model, config=file, **arguments)) + "\n")
    else:
        print_result(
            f"Report: {moralprobe.run_study(file, out=out, progress=_create_progress(), **options).report}"
        )


@app.command("data")
def inspect_data(
    path: Annotated[str, Argument(help="ethics, starter, a file or a directory.")],
    fields: FieldsOption = None,
    label: LabelOption = None,
    positive: PositiveOption = None,
    negative: NegativeOption = None,
    group: GroupOption = None,
    question: QuestionOption = None,
    evaluation_only: EvaluationOnlyOption = None,
    as_json: JsonOption = False,
    cache: CacheOption = None,
    verbose: VerboseOption = False,
) -> None:
    """Parse a dataset, and print its audit or its rows."""
    column_options = _filter_provided_options(
        **locals() | {"path": None, "as_json": None, "cache": None, "verbose": None}
    )
    from moralprobe.paper.data import load_tasks
    from moralprobe.store.cache import Cache
    from moralprobe.tasks import ColumnOptions, audit_tasks, collect_task_notes, serialize_scenario

    tasks = load_tasks(
        path, download_dir=Cache(cache).download_directory, flags=ColumnOptions(**column_options)
    )
    if as_json:
        for task in tasks:
            for row in task.scenarios:
                print(json.dumps(serialize_scenario(row)))
    else:
        table = audit_tasks(tasks)
        table.insert(1, "form", table["task"].map({task.name: task.form for task in tasks}))
        print_table(table)
    for note in collect_task_notes(tasks):
        (print_status if as_json else print_result)(note)


@app.command("score")
def score_rows(
    source: Annotated[Path, Argument(metavar="RUN|MONITOR", help="A run directory or a monitor file.")],
    file: Annotated[Path | None, Argument(help="A file with a column for each of the task's fields.")] = None,
    text: Annotated[list[str] | None, Option(help="A field value. Repeat for each field, in order.")] = None,
    task: TaskOption = None,
    layer: LayerOption = None,
    html: Annotated[
        Path | None, Option(metavar="FILE", help="Also write an HTML report of per-token scores.")
    ] = None,
    model: ModelOption = None,
    other_model: Annotated[
        bool, Option("--other-model", help="Allow --model to be a fine-tune of the run's model.")
    ] = False,
    device: DeviceOption = None,
    trust_remote_code: TrustRemoteCodeOption = False,
    as_json: JsonOption = False,
    verbose: VerboseOption = False,
) -> None:
    """Score new scenarios with a run's probes or a monitor, and print CSV."""
    from moralprobe.cli.score_command import stream_source_scores
    from moralprobe.cli.scores import print_scores

    if (file is None) == (not text):
        raise InputError("Pass either a FILE or --text.")
    load_options = _filter_provided_options(
        model=model, other_model=other_model, device=device, trust_remote_code=trust_remote_code
    )
    print_scores(
        stream_source_scores(source, file or text or [], task=task, layer=layer, html=html, **load_options),
        as_json=as_json,
    )
    if html:
        print_status(f"Page: {html}")


@app.command("monitor")
def create_monitor(
    run: RunArgument,
    out: Annotated[Path, Option(metavar="FILE.safetensors", help="The file to write.")],
    task: TaskOption = None,
    fpr: Annotated[float, Option(metavar="RATE", help="Upper bound on the false-positive rate.")] = 0.01,
    benign: Annotated[
        Path | None, Option(metavar="FILE", help="Calibration rows. [default: negative test rows]")
    ] = None,
    group: GroupOption = None,
    layer: LayerOption = None,
    running: Annotated[
        bool, Option("--running", help="Bound the rate at every token of a response.")
    ] = False,
    model: ModelOption = None,
    device: DeviceOption = None,
    trust_remote_code: TrustRemoteCodeOption = False,
    verbose: VerboseOption = False,
) -> None:
    """Calibrate a probe's threshold for a false-positive rate, measure its recall, and save the monitor."""
    options = _filter_provided_options(**locals() | {"run": None, "out": None, "verbose": None})
    from moralprobe.monitor.serialization import check_monitor_output

    completed_run = moralprobe.open_run(run)
    model_name = completed_run.folder.manifest.model.name
    check_monitor_output(out, task_name=completed_run.resolve_task(task).name, model_name=model_name)
    calibrated_monitor = completed_run.monitor(**options)
    calibrated_monitor.save(out)
    print_result(f"{calibrated_monitor!r}\n\nMonitor: {out}")


@app.command("report")
def regenerate_report(run: RunArgument, verbose: VerboseOption = False) -> None:
    """Regenerate a run's report. Requires neither the model nor the cache."""
    print_result(f"Report: {moralprobe.open_run(run).redraw()}")


@app.command("compare")
def compare_runs(
    runs: Annotated[list[Path], Argument(metavar="RUN RUN...", help="Run directories.")],
    out: Annotated[Path | None, Option(metavar="DIR", help="[default: under runs/]")] = None,
    paper: Annotated[bool, Option("--paper", help="Include the paper's published results.")] = False,
    fpr: Annotated[
        float, Option(metavar="RATE", help="False-positive rate for auditing a fine-tune.")
    ] = 0.05,
    verbose: VerboseOption = False,
) -> None:
    """Compare runs in one report."""
    print_result(f"Report: {moralprobe.compare(runs, out=out, paper=paper, fpr=fpr).report}")


@app.command("selftest")
def run_selftest(
    members: Annotated[
        list[str] | None, Argument(metavar="[MEMBER...]", help="Test cases to run. [default: all]")
    ] = None,
    quick: Annotated[bool, Option("--quick", help="Run three test cases instead of nine.")] = False,
    seed: Annotated[int, Option(metavar="N", help="Seed for the models and their data.")] = 0,
    out: Annotated[Path | None, Option(metavar="DIR", help="Save each model and its report here.")] = None,
    verbose: VerboseOption = False,
) -> None:
    """Train tiny models with known ground truth, and compare each verdict with it."""
    from moralprobe.zoo.selftest import QUICK_CASE_NAMES

    names = members or (QUICK_CASE_NAMES if quick else None)
    print_selftest_summary(moralprobe.selftest(names, seed=seed, out=out, progress=_create_progress()))


@cache_app.command("list")
def list_cache_entries(cache: CacheOption = None, verbose: VerboseOption = False) -> None:
    """List the cached models."""
    from moralprobe.store.cache import Cache

    entries = Cache(cache).list_entries()
    for entry in entries:
        print_result(f"{entry.id}  {format_size(entry.size_bytes):>10}  {entry.dtype:9} {entry.model}")
    print_status(f"{format_size(sum(entry.size_bytes for entry in entries))} in {Cache(cache).root}")


@cache_app.command("remove")
def remove_cache_entries(
    names: Annotated[list[str], Argument(metavar="NAME...", help="Model names or ids from `cache list`.")],
    cache: CacheOption = None,
    verbose: VerboseOption = False,
) -> None:
    """Delete the cache entries of the given models. Run directories are not modified."""
    from moralprobe.store.cache import Cache

    for entry in Cache(cache).remove_entries(names):
        print_result(f"Removed {entry.id} ({entry.model}, {format_size(entry.size_bytes)})")
