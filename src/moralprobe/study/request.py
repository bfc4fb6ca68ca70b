"""The run configuration, built from keyword arguments and TOML files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from moralprobe.errors import InputError
from moralprobe.model.memory_limits import MaxMemory
from moralprobe.study.analysis import Analysis
from moralprobe.study.registry import Registry
from moralprobe.study.settings import Settings, build_settings
from moralprobe.study.study_definition import StudyDefinition
from moralprobe.tasks import ColumnOptions, read_toml

DATA_KEYS = ("include", "tasks", "models")


@dataclass(frozen=True)
class RunConfig:
    """A run's model, data, settings and execution options."""

    model: Any
    """A Hugging Face model id, a directory, a loaded model or a `ModelSpecProtocol`."""
    settings: Settings
    study_definition: StudyDefinition
    registry: Registry
    column_options: ColumnOptions
    data: Any
    tokenizer: Any = None
    out: str | Path | None = None
    only: Sequence[str] | None = None
    revision: str | None = None
    dtype: str = "auto"
    device: str = "auto"
    trust_remote_code: bool = False
    max_memory: MaxMemory | None = None
    cache: str | Path | None = None
    ray: str | bool | None = None
    workers: int | None = None


def _read_file_options(path: str | Path, file_settings: Sequence[str]) -> dict[str, Any]:
    """Return the top-level and [settings] options of a TOML file.

    The values of `data`, `evaluation_only` and `file_settings` are resolved relative to it, if they exist
    there.
    """
    content = read_toml(Path(path))
    table = content.pop("settings", {})
    if not isinstance(table, dict):
        raise InputError(f"{path}: settings must be a table. Write [settings] on a line of its own.")
    options = {name: value for name, value in content.items() if name not in DATA_KEYS} | table
    # The file is untrusted input, so it must not enable remote code or choose hosts or output paths.
    for name in ("trust_remote_code", "ray", "out", "cache"):
        if name in options:
            raise InputError(f"{path}: a file cannot set {name}. Pass --{name.replace('_', '-')} instead.")
    for name in ("data", "evaluation_only", *file_settings):
        if (
            isinstance(options.get(name), str)
            and (resolved_path := Path(path).parent / options[name]).exists()
        ):
            options[name] = resolved_path
    return options


def build_run_config(
    study_definition: StudyDefinition,
    model: Any,
    options: Mapping[str, Any],
    config: str | Path | None = None,
    analyses: Sequence[Analysis] = (),
) -> RunConfig:
    """Merge a study file's settings, the `config` file and `options`, in increasing precedence."""
    registry = study_definition.build_registry(analyses)
    file_settings = [name for name, setting in registry.settings.items() if setting.names == "file"]
    overrides = {
        "data": study_definition.default_data,
        **(_read_file_options(config, file_settings) if config else {}),
        **options,
    }
    data = overrides["data"]
    if isinstance(data, str | Path) and str(data).lower().endswith(".toml"):
        overrides = _read_file_options(data, file_settings) | overrides
    run_options = {
        field.name: overrides.pop(field.name) for field in fields(RunConfig)[5:] if field.name in overrides
    }
    column_option_names = (
        field.name for field in fields(ColumnOptions) if field.name not in registry.settings
    )
    column_options = ColumnOptions(
        **{name: overrides.pop(name) for name in column_option_names if name in overrides}
    )
    if isinstance(run_options.get("only"), str):
        run_options["only"] = [name.strip() for name in run_options["only"].split(",") if name.strip()]
    if isinstance(memory_limits := run_options.get("max_memory"), str):
        run_options["max_memory"] = dict(
            memory_limit.partition("=")[::2] for memory_limit in memory_limits.replace(" ", "").split(",")
        )
    if run_options.get("workers") is not None:
        if not run_options.get("ray"):
            raise InputError("--workers requires --ray. Add --ray, or omit --workers.")
        if not isinstance(run_options["workers"], int) or run_options["workers"] < 1:
            raise InputError(f"--workers is {run_options['workers']!r}. Pass an integer of at least 1.")
    for analysis in registry.values():
        if {analysis.name, *analysis.aliases}.intersection(run_options.get("only") or ()):
            overrides = {**analysis.defaults_when_named, **overrides}
    settings = build_settings(
        {**study_definition.defaults, **overrides}, registry.settings, study_definition.presets
    )
    return RunConfig(
        str(model) if isinstance(model, Path) else model,
        settings,
        study_definition,
        registry,
        column_options,
        **run_options,
    )
