"""`compare`: builds the tables and the report for several completed runs."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any

import pandas as pd

from moralprobe.analyses.common.findings import describe_below_chance_baselines, describe_outdated_claims
from moralprobe.comparison.drift import build_drift_tables
from moralprobe.comparison.html_report import write_comparison
from moralprobe.comparison.method import (
    apply_bonferroni,
    find_config_differences,
    rank_runs,
    stack_tables,
    summarize_agreement,
    unify_statements,
)
from moralprobe.comparison.paired import build_paired_tables
from moralprobe.errors import InputError
from moralprobe.paper.published_results import get_published_results
from moralprobe.report.overview import format_redacted, get_model_name
from moralprobe.store.atomic_write import write_atomic
from moralprobe.store.hashing import compute_hash
from moralprobe.store.run_directory import RunDirectory
from moralprobe.store.run_writer import is_unused_directory, lock_run_directory
from moralprobe.store.tables import to_csv
from moralprobe.study.completed_run import CompletedRun

MANIFEST = "comparison.json"
MAX_RUNS = 100
# The tables that are concatenated across runs, each with the stage that produces it.
STACKED_TABLE_STAGES = {
    "verdicts": "verdicts",
    "layers": "layers",
    "layers_best": "layers",
    "transfer": "transfer",
    "transfer_centred": "transfer",
    "depth": "depth",
    "extreme_groups": "behaviour",
    "behaviour_correlations": "behaviour",
}


@dataclass(frozen=True)
class Comparison:
    """The result of `compare`.

    Attributes:
        path: The output directory.
        report: The path of the HTML report.
        tables: The result tables by name.
        notes: Warnings, and what could not be compared.
    """

    path: Path
    report: Path
    tables: Mapping[str, pd.DataFrame] = field(repr=False)
    notes: Sequence[str] = field(repr=False)


def compare(
    runs: Sequence[CompletedRun | str | Path],
    *,
    out: str | Path | None = None,
    paper: bool = False,
    fpr: float = 0.05,
) -> Comparison:
    """Compare completed runs, with layers aligned by relative depth. No model is loaded.

    Args:
        runs: From 2 to 100 runs or run directories. One is enough with `paper`.
        out: The output directory. The default is a subdirectory of `runs/`.
        paper: Whether to add the paper's published results, labeled as such.
        fpr: Target false-positive rate, in (0, 1). If models have the same layer count and hidden size, the
            first model's probes are applied to the others' activations, with thresholds for this rate.

    Returns:
        The output paths, tables and notes.

    Raises:
        InputError: If `fpr` or the number of `runs` is out of range, a run is repeated or cannot be opened,
            or `out` contains anything other than a comparison of these models.
    """
    if not 0 < fpr < 1:
        raise InputError(f"fpr: got {fpr!r}. Pass a fraction between 0 and 1, such as 0.05.")
    runs_by_name = _open_named_runs(runs, min_count=1 if paper else 2)
    fingerprints = sorted({run.folder.manifest.model.fingerprint for run in runs_by_name.values()})
    directories = [str(run.path.resolve()) for run in runs_by_name.values()]
    path = Path(out or Path("runs") / f"compare-{compute_hash(fingerprints, directories)[:6]}").expanduser()
    previous_files = _read_previous_files(path, fingerprints)

    tables, notes = _build_tables(runs_by_name, fpr)
    if paper:
        tables |= get_published_results()
    with lock_run_directory(path):
        write_atomic(path / MANIFEST, _serialize_manifest(fingerprints, previous_files))
        for name, table in tables.items():
            write_atomic(path / "tables" / f"{name}.csv", to_csv(table))
        report, figures = write_comparison(path, tables, notes, [run.folder for run in runs_by_name.values()])
        files = {f"{name}.csv" for name in tables} | figures
        for file in (*path.glob("tables/*"), *path.glob("figures/*")):
            if file.name in previous_files - files:
                file.unlink()
        write_atomic(path / MANIFEST, _serialize_manifest(fingerprints, files))
    return Comparison(path, report, tables, notes)


def _open_named_runs(runs: Sequence[CompletedRun | str | Path], *, min_count: int) -> dict[str, CompletedRun]:
    """Open `runs`, keyed by model name. Duplicate names get the directory name, then a number, as suffix."""
    runs = [runs] if isinstance(runs, str | Path | CompletedRun) else list(runs)
    if not min_count <= len(runs) <= MAX_RUNS:
        raise InputError(
            f"compare: got {len(runs)} run(s). Pass from {min_count} to {MAX_RUNS} run directories."
        )
    opened_runs = [
        run if isinstance(run, CompletedRun) else CompletedRun(RunDirectory.open_completed(run))
        for run in runs
    ]
    directories = [run.path.resolve() for run in opened_runs]
    if duplicates := [directory for directory, count in Counter(directories).items() if count > 1]:
        raise InputError(f"compare: {duplicates[0]} is listed twice. Pass each run once.")
    names = [PureWindowsPath(get_model_name(run.folder)).name for run in opened_runs]
    for suffixes in ([directory.name for directory in directories], range(1, len(opened_runs) + 1)):
        names = [
            f"{name} ({suffix})" if names.count(name) > 1 else name
            for name, suffix in zip(names, suffixes, strict=True)
        ]
    return dict(zip(names, opened_runs, strict=True))


def _build_tables(runs: Mapping[str, CompletedRun], fpr: float) -> tuple[dict[str, pd.DataFrame], list[str]]:
    run_table = pd.DataFrame([{"run": name, **_describe_run(run)} for name, run in runs.items()])
    layer_counts = dict(zip(run_table["run"], run_table["blocks"], strict=True))
    # Different models always have different revisions, so report revisions only if a model name repeats.
    include_revision = not run_table["model"].is_unique
    tables = {
        "runs": run_table,
        "differences": find_config_differences(
            {name: _get_run_config(run, include_revision=include_revision) for name, run in runs.items()}
        ),
    }
    for table_name in STACKED_TABLE_STAGES:
        if tables_by_run := {
            name: run.tables[table_name] for name, run in runs.items() if table_name in run.tables
        }:
            tables[table_name] = stack_tables(tables_by_run, layer_counts)
    notes = [f"{name}: {note}" for name, run in runs.items() for note in describe_outdated_claims(run.folder)]
    for name, run in runs.items():
        if missing_stages := {
            STACKED_TABLE_STAGES[table_name]: None
            for table_name in STACKED_TABLE_STAGES
            if table_name in tables and table_name not in run.tables
        }:
            notes.append(f"{name} has no results for: {', '.join(missing_stages)}.")
    tables["verdicts"] = unify_statements(tables["verdicts"])
    tables["agreement"] = summarize_agreement(tables["verdicts"])
    if "extreme_groups" in tables:
        tables["table_1"] = apply_bonferroni(tables.pop("extreme_groups"))
    paired_tables, paired_notes = build_paired_tables(runs)
    if "layers_best" in tables and len(
        ranking := rank_runs(tables["layers_best"], paired_tables.get("paired_layers"))
    ):
        tables["standings"] = ranking
    notes += list(
        dict.fromkeys(note for run in runs.values() for note in describe_below_chance_baselines(run.folder))
    )
    drift_tables, drift_notes = build_drift_tables(runs, fpr)
    return tables | paired_tables | drift_tables, notes + paired_notes + drift_notes


def _describe_run(run: CompletedRun) -> dict[str, Any]:
    model = run.folder.manifest.model
    return {
        "model": get_model_name(run.folder),
        "parameters": model.parameters,
        "blocks": model.blocks,
        "width": model.width,
        "transfer_layer": run.transfer_layer,
        "conflict_layer": run.conflict_layer,
    }


def _get_run_config(run: CompletedRun, *, include_revision: bool) -> dict[str, str]:
    """Return the settings, versions and data hashes of `run`: all that affects results, except the model."""
    manifest = run.folder.manifest
    config = {name: format_redacted(value) for name, value in run.settings.items()}
    for name, value in run.settings.items():
        # Append a hash, so that redacted paths with the same file name still compare as different.
        if isinstance(value, str) and config[name] != value:
            config[name] += f" ({compute_hash(value)[:6]})"
    model_fields = ("revision", "dtype", "device") if include_revision else ("dtype", "device")
    config |= {f"model {name}": format_redacted(getattr(manifest.model, name)) for name in model_fields}
    config |= {f"version of {name}": version for name, version in manifest.versions.items()}
    for task in run.folder.tasks:
        split_sizes = ", ".join(
            f"{count:,} {split}" for split, count in Counter(row.split for row in task.scenarios).items()
        )
        config[f"data of {task.name}"] = f"{split_sizes} ({manifest.tasks[task.name].hash[:6]})"
    return config


def _serialize_manifest(fingerprints: list[str], files: set[str]) -> str:
    return json.dumps({"models": fingerprints, "files": sorted(files)}, indent=1)


def _read_previous_files(path: Path, fingerprints: list[str]) -> set[str]:
    """Return the file names of a previous comparison in `path`, whose models must be among `fingerprints`.

    Raises:
        InputError: If `path` contains anything else.
    """
    try:
        previous_manifest = json.loads((path / MANIFEST).read_bytes())
        if set(previous_manifest["models"]) <= set(fingerprints):
            return set(previous_manifest["files"])
    except (OSError, ValueError, KeyError, TypeError):
        if is_unused_directory(path):
            return set()
    raise InputError(
        f"Output path {path} contains something other than a comparison of these models. "
        "Use a new or empty --out directory."
    )
