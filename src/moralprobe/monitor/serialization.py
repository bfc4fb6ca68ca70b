"""The monitor file format: an artifact whose metadata contains no absolute path."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path, PureWindowsPath
from typing import Any

from moralprobe.errors import InputError
from moralprobe.store.artifact import (
    ArtifactFormat,
    ChecksumError,
    Tensors,
    check_artifact_output,
    read_artifact,
    write_artifact,
)
from moralprobe.store.atomic_write import is_absent_or_empty
from moralprobe.store.local_paths import export_paths, import_paths

MONITOR_FORMAT = ArtifactFormat(
    name="monitor",
    producer="`moralprobe monitor`",
    version=1,
    metadata_key="moralprobe_monitor",
    max_bytes=2**26,
)


def write_monitor(path: str | PathLike[str], tensors: Tensors, metadata: Mapping[str, Any]) -> None:
    """Write `tensors` and `metadata` to `path`. Only a monitor of the same task and model is overwritten."""
    check_monitor_output(path, task_name=metadata["task"]["name"], model_name=metadata["model"]["name"])
    description = export_paths(metadata, [("model", "name"), ("model", "location")])
    name = Path(metadata["model"]["name"])
    if not name.is_absolute() and str(name.resolve()) == metadata["model"]["location"]:
        # Programs pass `location` to `from_pretrained`, so keep a relative path as the user gave it.
        description["model"]["location"] = metadata["model"]["name"]
    write_artifact(path, MONITOR_FORMAT, tensors, description)


def read_monitor(path: str | PathLike[str]) -> tuple[Tensors, dict[str, Any]]:
    """Return the tensors and metadata of the monitor at `path`, with its local paths resolved."""
    artifact = read_artifact(path, MONITOR_FORMAT)
    return artifact.tensors, import_paths(artifact.description)


def check_monitor_output(path: str | PathLike[str], *, task_name: str, model_name: str) -> None:
    """Raise `InputError` if `path` contains anything but a monitor of `task_name` on `model_name`."""
    path = Path(path).expanduser()
    check_artifact_output(path, MONITOR_FORMAT)
    if is_absent_or_empty(path):
        return
    try:
        existing = read_artifact(path, MONITOR_FORMAT).description
    except ChecksumError:
        return  # Saving again repairs a corrupt monitor.
    task, model = existing["task"]["name"], PureWindowsPath(existing["model"]["name"]).name
    if (task, model) != (task_name, PureWindowsPath(model_name).name):
        raise InputError(
            f'{path} contains a monitor of task "{task}" on {model}, not of "{task_name}" on {model_name}. '
            "Choose another output path, or delete that file."
        )
