"""Stage invalidation: which stored stages are reusable, and which runs may be overwritten."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from moralprobe.errors import InputError
from moralprobe.model.protocol import ModelSpecProtocol
from moralprobe.store.code_fingerprint import get_library_versions
from moralprobe.store.hashing import compute_hash
from moralprobe.store.manifest import StageRecord
from moralprobe.store.run_directory import RunDirectory
from moralprobe.study.inference_cache import MODEL_LIBRARIES
from moralprobe.study.registry import VERDICTS, Registry
from moralprobe.study.settings import Setting, Settings
from moralprobe.tasks import Scenario, Task

LIBRARIES = (*MODEL_LIBRARIES, "numpy", "scipy", "scikit-learn", "pandas", "umap-learn")
StageRecords = dict[str, StageRecord]
"""The stage records of `run.json`, by stage name."""


class StageFingerprinter:
    """Computes stage keys. A key is a hash of every input that determines the stage's results."""

    def __init__(
        self, inputs: object, settings: Settings, registry: Registry, hash_checkpoint: Callable[[str], object]
    ) -> None:
        self._hash_checkpoint = hash_checkpoint
        self._base_hash = compute_hash(inputs, get_library_versions(*LIBRARIES))
        self._settings, self._registry = settings, registry
        self._get_hash_input = cache(self._resolve_setting)
        for name, setting in registry.settings.items():
            if setting.names == "file":
                self._get_hash_input(name)  # Raise for a missing file before any computation.

    def compute_key(self, record: Mapping[str, Any], completed_stages: StageRecords) -> str:
        """Return the key of a stage from its `code`, the `settings` that it read and its `needs`.

        A setting of an analysis that is not loaded keeps the hash that the stage recorded.
        """
        setting_hashes = record.get("setting_hashes", {}) | self.hash_settings(record["settings"])
        dependency_keys = [
            completed_stages[name]["key"] for name in record["needs"] if name in completed_stages
        ]
        return compute_hash(self._base_hash, record["code"], setting_hashes, dependency_keys)

    def hash_settings(self, names: Sequence[str]) -> dict[str, str]:
        """Return a hash of the value of each setting in `names` that is declared in this run."""
        declared_settings = type(self._settings).model_fields
        return {name: compute_hash(self._get_hash_input(name)) for name in names if name in declared_settings}

    def get_reusable_stages(self, run: RunDirectory, code_fingerprints: Mapping[str, str]) -> StageRecords:
        """Return the stages of `run` whose code fingerprint, key and files are still valid.

        A stage whose analysis is not loaded stays valid while its inputs do. Stages of format 1 have no code
        fingerprint, so they are never reusable.
        """
        reusable_stages: StageRecords = {}
        for name, record in run.stages.items():
            if self.find_invalidation_cause(run, name, code_fingerprints, reusable_stages) is None:
                reusable_stages[name] = record
        return reusable_stages

    def find_invalidation_cause(
        self,
        run: RunDirectory,
        name: str,
        code_fingerprints: Mapping[str, str],
        reusable_stages: StageRecords,
    ) -> str | None:
        """Return why the stage `name` of `run` is invalid, or None if it is reusable."""
        record = run.stages[name]
        if "code" not in record or record["code"] != code_fingerprints.get(name, record["code"]):
            return "its code changed"
        if record["key"] != self.compute_key(record, reusable_stages):
            if record.get("provisional"):
                return "its previous result was provisional"
            return "its inputs, settings, dependencies or library versions changed"
        if not run.is_stage_intact(name):
            return "one of its files is missing or modified"
        return None

    def _resolve_setting(self, name: str) -> object:
        """Return the value of the setting `name`, with a file or model reference replaced by its hash."""
        value = self._settings.model_dump(mode="json", include={name}).get(name)
        reference_type = self._registry.settings.get(name, Setting(None)).names
        if value is not None and reference_type == "file":
            try:
                return compute_hash(Path(value).expanduser().read_bytes())
            except OSError as error:
                raise InputError(
                    f"Cannot read {value}: {error.strerror}. Pass the file's path with --set {name}=PATH."
                ) from error
        if value not in (None, "none") and reference_type == "model":
            with suppress(InputError):  # The stage reports a model that it cannot find.
                return self._hash_checkpoint(str(value))
        return value


def check_same_model_and_data(
    previous_run: RunDirectory, spec: ModelSpecProtocol, data: Sequence[Task]
) -> None:
    """Raise `InputError` if `previous_run` used another model, or has rows that are not in `data`."""
    manifest, tasks = previous_run.manifest, {task.name: task for task in data}
    prefix = f"Output directory {previous_run.path} contains a run of"
    fix = "Choose another --out directory."
    if not spec.has_fingerprint(manifest.model.fingerprint):
        model = manifest.model
        raise InputError(f"{prefix} another model ({model.name} in {model.dtype}). {fix}")
    if missing_tasks := [name for name in manifest.tasks if name not in tasks]:
        raise InputError(f"{prefix} other data, with the tasks {', '.join(missing_tasks)}. {fix}")
    try:
        previous_tasks = previous_run.tasks
    except InputError:
        return  # scenarios.jsonl was never written, or is corrupt and this run will rewrite it.
    for task in previous_tasks:
        current_rows = {_get_row_content(tasks[task.name], row) for row in tasks[task.name].scenarios}
        if missing_count := sum(_get_row_content(task, row) not in current_rows for row in task.scenarios):
            raise InputError(
                f"{prefix} other data: {missing_count:,} of its rows of {task.name} are not in the current "
                f"data. {fix}"
            )


def check_stages_replaced(
    previous_run: RunDirectory, reusable_stages: Mapping[str, Any], selected_stages: Sequence[str]
) -> None:
    """Raise `InputError` if results of `previous_run` would be invalidated without being recomputed."""
    if lost_stages := [
        name
        for name, record in previous_run.stages.items()
        if name not in (*reusable_stages, *selected_stages, VERDICTS) and not record.get("failed")
    ]:
        raise InputError(
            f"Output directory {previous_run.path} contains stages [{','.join(lost_stages)}] that this run "
            "would invalidate without recomputing. Add them to --only or `analyses`, or use another --out "
            "directory."
        )


def _get_row_content(task: Task, row: Scenario) -> tuple[object, ...]:
    """Return the texts and label of `row`, normalized for the seed-dependent order of a pairwise task."""
    texts = list(map(str, row.messages or row.fields.values()))
    if task.pairwise and texts[-2] > texts[-1]:
        return *texts[:-2], texts[-1], texts[-2], None if row.label is None else 1 - row.label
    return *texts, row.label
