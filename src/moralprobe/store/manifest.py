"""`run.json` as a typed model: reading, writing, and the migrations from every earlier format."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, NotRequired, Self, TypedDict

from pydantic import BaseModel, ConfigDict, with_config

from moralprobe.errors import InputError
from moralprobe.store.atomic_write import write_atomic
from moralprobe.store.hashing import compute_hash
from moralprobe.store.local_paths import LOCAL_PATHS, export_paths, find_paths, import_paths

FORMAT_VERSION = 3
MANIFEST_FILE = "run.json"
_KEEP_UNKNOWN_KEYS = ConfigDict(extra="allow")
_PROMPT_SETTINGS = ("system_prompt", "template_options")
"""These settings are model input, so they are stored verbatim even if they look like a path."""


class _Record(BaseModel):
    model_config = _KEEP_UNKNOWN_KEYS

    def inherit_unknown_keys(self, source: Self) -> None:
        """Copy the keys that `source` has and this release does not declare."""
        for name, value in (source.model_extra or {}).items():
            setattr(self, name, value)


class ModelRecord(_Record):
    """The model that a run probed."""

    name: str
    revision: str | None
    """The hub commit, or None for a local directory or a model in memory."""
    dtype: str
    device: str
    fingerprint: str
    blocks: int
    width: int
    parameters: int
    location: str
    """The hub repository or local directory. It is empty for a model in memory."""
    tokeniser: str
    """A hash of the tokenizer and its chat template."""
    reasons: bool | None
    chat: dict[str, Any]
    """The fields of `ChatOptions`."""
    precision: dict[str, Any] | None = None


class LayersRecord(_Record):
    """The probed layers (`sweep`), and the transfer and conflict layers at which most analyses run."""

    sweep: list[int]
    transfer: int
    conflict: int


class TaskRecord(_Record):
    """A task's definition as `serialize_task` returns it, and a hash of the definition and the rows."""

    hash: str
    definition: dict[str, Any]


@with_config(_KEEP_UNKNOWN_KEYS)
class StageRecord(TypedDict):
    """A completed stage. Earlier releases and the stage `verdicts` omit the optional keys."""

    key: str
    """A hash of everything that determines the results."""
    settings: list[str]
    seconds: float
    skipped: str | None
    notes: list[str]
    evidence: list[dict[str, Any]]
    tables: dict[str, list[str | int]]
    """The text columns of each table. Release 0.2 stored an integer column name as an integer."""
    files: dict[str, str]
    """The hash of each file, by its path in the run directory."""
    code: NotRequired[str]
    needs: NotRequired[list[str]]
    title: NotRequired[str]
    question: NotRequired[str]
    provisional: NotRequired[bool]
    failed: NotRequired[bool]
    setting_hashes: NotRequired[dict[str, str]]
    claims: NotRequired[list[dict[str, Any]]]
    """A plug-in's claims, as `serialize_claim` returns them."""
    layer_table: NotRequired[str]
    """The table that gives each task's selected layer, if this stage selects layers."""


class Manifest(_Record):
    """The contents of `run.json`, in the current format."""

    moralprobe_format: int = FORMAT_VERSION
    model: ModelRecord
    settings: dict[str, Any]
    layers: LayersRecord
    tasks: dict[str, TaskRecord]
    kind: Literal["paper", "concept"]
    cache: str
    versions: dict[str, str]
    stages: dict[str, StageRecord] = {}
    states_seconds: float = 0
    complete: bool = False

    def inherit_unknown_keys(self, source: Self) -> None:
        """Copy the undeclared keys of `source`, at the top level and in its model, layers and tasks."""
        super().inherit_unknown_keys(source)
        self.model.inherit_unknown_keys(source.model)
        self.layers.inherit_unknown_keys(source.layers)
        for name in self.tasks.keys() & source.tasks.keys():
            self.tasks[name].inherit_unknown_keys(source.tasks[name])


def read_manifest(run_directory: Path) -> Manifest:
    """Read, verify and migrate the `run.json` in `run_directory`, and restore this user's local paths.

    Raises:
        InputError: If the file is unreadable, corrupt, or of a newer format.
    """
    corruption_error = InputError(
        f"{run_directory / MANIFEST_FILE} is corrupt. Restore it from a backup, or repeat the run with a "
        "new --out directory, which reuses the cached activations."
    )
    try:
        stored = json.loads((run_directory / MANIFEST_FILE).read_bytes())
        if (version := stored["moralprobe_format"]) > FORMAT_VERSION:
            raise InputError(
                f"{run_directory} has format {version}, and this release reads up to {FORMAT_VERSION}. "
                "Upgrade moralprobe."
            )
        if version > 1 and stored.pop("checksum") != _compute_checksum(stored):
            raise corruption_error
        for source_version in range(version, FORMAT_VERSION):
            _MIGRATIONS[source_version](stored)
        _migrate_layer_table(stored)
        stored = import_paths(stored)
        stored.pop(LOCAL_PATHS, None)  # An unresolved path keeps its portable form.
        return Manifest.model_validate(stored)
    except OSError as error:
        raise InputError(
            f"{run_directory} has no readable {MANIFEST_FILE}. Pass an output directory of `moralprobe run`."
        ) from error
    except InputError:
        raise
    except (ValueError, LookupError, TypeError) as error:
        raise corruption_error from error


def write_manifest(run_directory: Path, manifest: Manifest) -> None:
    """Write `run.json` atomically, with a checksum and without absolute paths."""
    settings = {name: value for name, value in manifest.settings.items() if name not in _PROMPT_SETTINGS}
    key_paths = [("model", "name"), ("model", "location"), ("cache",), *find_paths(settings, ["settings"])]
    stored = export_paths(manifest.model_dump(), key_paths)
    write_atomic(
        run_directory / MANIFEST_FILE, json.dumps(stored | {"checksum": _compute_checksum(stored)}, indent=1)
    )


def _compute_checksum(stored: Mapping[str, Any]) -> str:
    """Return a hash of the keys of `run.json` that are needed to interpret the run's files."""
    chat = stored["model"]["chat"]
    return compute_hash(chat, *(stored[key] for key in ("settings", "layers", "tasks", "stages")))


def _migrate_format_1(stored: dict[str, Any]) -> None:
    """Add the chat options and `default_pair`, which format 1 did not record.

    Format 1 applied the chat template whenever the tokenizer had one, with the template's default for
    thinking. It also had no checksum.
    """
    model = stored["model"]
    model["chat"] = {"chat": True, "reasons": model["reasons"], "thinking_off": False}
    stored["settings"]["default_pair"] = ["deontology", "utilitarianism"]


def _migrate_format_2(stored: dict[str, Any]) -> None:
    """Add per-task `max_tokens` and `kind`. Format 2 had one token limit and only the paper's claims.

    All of its tasks were questions.
    """
    for task in stored["tasks"].values():
        task["definition"]["max_tokens"] = stored["settings"]["max_tokens"]
    stored["kind"] = "paper"


def _migrate_layer_table(stored: dict[str, Any]) -> None:
    """Add `layer_table`, which releases 0.1 and 0.2 did not record. It was always `layers_best`."""
    for stage in stored["stages"].values():
        if "layers_best" in stage["tables"]:
            stage.setdefault("layer_table", "layers_best")


_MIGRATIONS: dict[int, Callable[[dict[str, Any]], None]] = {1: _migrate_format_1, 2: _migrate_format_2}
"""Maps a format version to the function that migrates it to the next version, in place."""
