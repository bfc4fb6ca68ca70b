"""Write access to a run directory. `run.json` lists a stage only after all of its files are written."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from filelock import FileLock, Timeout
from pydantic import TypeAdapter
from safetensors.numpy import save

from moralprobe.errors import InputError
from moralprobe.store.atomic_write import TEMP_SUFFIX, write_atomic
from moralprobe.store.hashing import compute_hash
from moralprobe.store.manifest import MANIFEST_FILE, Manifest, StageRecord, write_manifest
from moralprobe.store.run_directory import RunDirectory
from moralprobe.store.staging import finish_pending_commit
from moralprobe.store.tables import find_text_columns, to_csv

LOCK_FILE = ".lock"
REPORT_FILE = "report.html"
_STAGE_RECORD_ADAPTER = TypeAdapter(StageRecord)


def is_unused_directory(path: Path) -> bool:
    """Return whether `path` is absent, or a directory with only lock, temporary and .DS_Store files."""
    return not path.is_file() and all(
        file.name in (LOCK_FILE, ".DS_Store") or file.suffix == TEMP_SUFFIX for file in path.glob("*")
    )


def find_previous_run(path: Path) -> RunDirectory | None:
    """Return the run in `path`, which may be incomplete, or None if `path` is absent or empty.

    Raises:
        InputError: If `path` contains anything other than a run.
    """
    if (path / MANIFEST_FILE).exists():
        return RunDirectory.from_path(path)
    if not is_unused_directory(path):
        raise InputError(
            f"{path} exists and is not a moralprobe run directory. Choose a new or empty --out directory."
        )
    return None


@contextmanager
def lock_run_directory(path: Path) -> Iterator[None]:
    """Acquire an exclusive lock on the run directory `path`. The OS releases it if the process dies."""
    lock = FileLock(path / LOCK_FILE, timeout=0)
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise InputError(
            f"Another run is writing to {path}. Wait for it, or choose another --out directory."
        ) from None
    except OSError as error:
        raise InputError(f"Cannot write to {path}: {error.strerror}. Choose another directory.") from error
    try:
        for temp_path in path.rglob(f".*{TEMP_SUFFIX}"):
            if temp_path.parent == path or temp_path.parent.parent == path:
                temp_path.unlink()
        finish_pending_commit(path)
        yield
    finally:
        lock.release()


def serialize_json_lines(records: Iterable[Mapping[str, Any]]) -> str:
    """Serialize `records` as JSON Lines."""
    return "".join(json.dumps(record) + "\n" for record in records)


def serialize_safetensors(arrays: Mapping[str, np.ndarray]) -> bytes:
    """Serialize `arrays` in the safetensors format."""
    return save({name: np.asarray(array, order="C") for name, array in arrays.items()})


@dataclass(frozen=True)
class StageArtifacts:
    """A stage's file contents by relative path, and the names of each table's text columns."""

    files: Mapping[str, bytes]
    text_columns: Mapping[str, list[str]]

    @classmethod
    def from_tables(cls, tables: Mapping[str, pd.DataFrame], files: Mapping[str, bytes]) -> "StageArtifacts":
        """Serialize `tables` as CSV files, and combine them with `files`."""
        table_files = {f"tables/{name}.csv": to_csv(table).encode() for name, table in tables.items()}
        return cls(
            {**files, **table_files}, {name: find_text_columns(table) for name, table in tables.items()}
        )


class RunWriter:
    """Adds stages to a run directory. `manifest.stages` initially lists the reused stages."""

    def __init__(self, path: Path, manifest: Manifest, invalidated_stages: Iterable[StageRecord]) -> None:
        self.path, self.manifest = path, manifest
        (path / REPORT_FILE).unlink(missing_ok=True)
        self.save_manifest(complete=False)
        for stage in invalidated_stages:
            for name in stage["files"]:
                if (path / name).resolve().is_relative_to(path.resolve()):
                    (path / name).unlink(missing_ok=True)

    def add_stage(self, stage: str, record: Mapping[str, Any], artifacts: StageArtifacts) -> None:
        """Write `artifacts`, and only then add `record` to `run.json`."""
        self.manifest.stages[stage] = self._write_artifacts(record, artifacts)
        self.save_manifest(complete=False)

    def preview_stage(self, stage: str, record: Mapping[str, Any], artifacts: StageArtifacts) -> RunDirectory:
        """Write `artifacts`, and return a view of the run that includes `stage`. `run.json` is unchanged."""
        stages = self.manifest.stages | {stage: self._write_artifacts(record, artifacts)}
        return RunDirectory(self.path, self.manifest.model_copy(update={"stages": stages}))

    def _write_artifacts(self, record: Mapping[str, Any], artifacts: StageArtifacts) -> StageRecord:
        for name, content in artifacts.files.items():
            write_atomic(self.path / name, content)
        hashes = {name: compute_hash(content) for name, content in artifacts.files.items()}
        return _STAGE_RECORD_ADAPTER.validate_python(
            {**record, "tables": artifacts.text_columns, "files": hashes}
        )

    def save_manifest(self, *, complete: bool) -> None:
        """Write `run.json`."""
        self.manifest.complete = complete
        write_manifest(self.path, self.manifest)
