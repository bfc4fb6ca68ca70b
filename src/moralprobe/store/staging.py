"""Atomic replacement of a completed run: the directory always opens as either the old or the new run.

The new run is written to a staging subdirectory, initialized with copies of the old run's files. One rename
commits the staging directory, and its files are then copied to the run directory.
"""

import json
import shutil
from contextlib import suppress
from pathlib import Path

from moralprobe.store.atomic_write import write_atomic
from moralprobe.store.manifest import MANIFEST_FILE
from moralprobe.store.run_directory import READY_DIRECTORY, RunDirectory

STAGING_DIRECTORY = ".draft"
_COPIED_FILES_INDEX = ".copied.json"
_DISCARDED_DIRECTORY = ".discarded"


def create_staging_directory(run: RunDirectory) -> None:
    """Copy the files of `run` to a new staging directory, replacing any existing one."""
    discard_staging_directory(run.path)
    stage_files = [run.path / name for stage in run.stages.values() for name in stage["files"]]
    names = [
        file.relative_to(run.path).as_posix()
        for file in (*stage_files, *run.path.glob("figures/*"))
        if file.is_file() and file.resolve().is_relative_to(run.path.resolve())
    ]
    write_atomic(run.path / STAGING_DIRECTORY / _COPIED_FILES_INDEX, json.dumps(names))
    for name in (*names, MANIFEST_FILE):
        write_atomic(run.path / STAGING_DIRECTORY / name, (run.path / name).read_bytes())


def discard_staging_directory(path: Path) -> None:
    """Delete the staging directory of the run at `path`, if it exists."""
    _remove_directory(path / STAGING_DIRECTORY)


def commit_staging_directory(path: Path) -> None:
    """Replace the run at `path` with the completed run in its staging directory."""
    (path / STAGING_DIRECTORY).rename(path / READY_DIRECTORY)
    finish_pending_commit(path)


def finish_pending_commit(path: Path) -> None:
    """Copy a committed run, if any, from `READY_DIRECTORY` to `path`. Idempotent, so it can be retried."""
    if not (ready_directory := path / READY_DIRECTORY).is_dir():
        return
    for name in json.loads((ready_directory / _COPIED_FILES_INDEX).read_bytes()):
        if not (ready_directory / name).exists() and (path / name).resolve().is_relative_to(path.resolve()):
            (path / name).unlink(missing_ok=True)
    for file in ready_directory.rglob("*"):
        if file.is_file() and file.name != _COPIED_FILES_INDEX:
            write_atomic(path / file.relative_to(ready_directory), file.read_bytes())
    _remove_directory(ready_directory)


def _remove_directory(directory: Path) -> None:
    """Rename `directory` before deleting it, so that a partially deleted one is never read as valid."""
    shutil.rmtree(discarded_directory := directory.with_name(_DISCARDED_DIRECTORY), ignore_errors=True)
    with suppress(FileNotFoundError):
        shutil.rmtree(directory.rename(discarded_directory))
