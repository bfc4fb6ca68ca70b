"""Execution of a `RunConfig` into a run directory, reusing every stage that is still valid."""

import logging
import re
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, fields
from itertools import chain
from pathlib import Path
from typing import Any

from moralprobe.errors import InputError
from moralprobe.model.tokenization.chat_template import ChatOptions
from moralprobe.store.cache import Cache
from moralprobe.store.code_fingerprint import compute_code_fingerprint, get_library_versions
from moralprobe.store.hashing import compute_hash
from moralprobe.store.manifest import MANIFEST_FILE, LayersRecord, Manifest, ModelRecord, TaskRecord
from moralprobe.store.run_directory import RunDirectory
from moralprobe.store.run_writer import RunWriter, StageArtifacts, find_previous_run, lock_run_directory
from moralprobe.store.staging import (
    STAGING_DIRECTORY,
    commit_staging_directory,
    create_staging_directory,
    discard_staging_directory,
)
from moralprobe.study.analysis import Analysis
from moralprobe.study.cost_estimation import build_plan, check_disk_space, get_cache_requests
from moralprobe.study.executors import Executor, LocalExecutor
from moralprobe.study.inference_cache import InferenceCache
from moralprobe.study.input_defaults import apply_input_defaults
from moralprobe.study.invalidation import (
    LIBRARIES,
    StageFingerprinter,
    StageRecords,
    check_same_model_and_data,
    check_stages_replaced,
)
from moralprobe.study.model_provider import ModelProvider
from moralprobe.study.plan import Plan
from moralprobe.study.progress import Progress
from moralprobe.study.registry import VERDICTS
from moralprobe.study.request import RunConfig
from moralprobe.study.stage import compute_analysis_fingerprint, compute_stage
from moralprobe.study.stage_outputs import find_probe_stage
from moralprobe.study.study import Study
from moralprobe.study.verdicts_stage import build_verdicts_stage
from moralprobe.tasks import compute_task_fingerprint, sample_tasks, serialize_task
from moralprobe.verdicts.claims import (
    serialize_claim,
)
from moralprobe.verdicts.decisions import decide_verdicts
from moralprobe.version import __version__

logger = logging.getLogger(__name__)

ReportRenderer = Callable[[RunDirectory], object]
# A partial report is rendered before a slow stage, and when the previous one exceeds the maximum age.
SLOW_STAGE_SECONDS = 10
MAX_REPORT_AGE_SECONDS = 60


class Runner:
    """Validates and executes a `RunConfig`. Construction writes no run files and loads no weights."""

    study: Study

    def __init__(self, run_config: RunConfig, progress: Progress, provider: ModelProvider) -> None:
        self._provider = provider
        settings = self._settings = run_config.settings
        self._progress, self._registry, self._cache = progress, run_config.registry, Cache(run_config.cache)
        # Reject an unknown stage or an invalid output directory before loading the data.
        self._registry.select_stages(run_config.only, [])
        if run_config.out is not None:
            find_previous_run(Path(run_config.out).expanduser())
        uses_stored_rows = isinstance(run_config.data, RunDirectory)
        self._data = (
            list(map(run_config.study_definition.restore_task, run_config.data.tasks))
            if uses_stored_rows
            else run_config.study_definition.load_tasks(
                run_config.data, run_config.column_options, settings, self._cache.download_directory
            )
        )
        if not any(task.trainable for task in self._data):
            raise InputError("The data has no labeled rows to train a probe on. Add a labeled task.")
        sampling_options = settings.model_dump(
            include={"train", "test", "seed", "short_only", "keep_overlap"}
        )
        sampled_tasks = self._data if uses_stored_rows else sample_tasks(self._data, **sampling_options)
        self._kind = settings.claims or run_config.study_definition.infer_kind(sampled_tasks)
        self._selected_stages = self._registry.select_stages(run_config.only, sampled_tasks, self._kind)
        self._claims = run_config.study_definition.select_claims(self._registry, sampled_tasks, self._kind)
        self._code_fingerprints = {
            name: compute_analysis_fingerprint(analysis) for name, analysis in self._registry.items()
        }
        self._code_fingerprints[VERDICTS] = compute_hash(
            compute_code_fingerprint(decide_verdicts.__module__), repr(self._claims)
        )
        chat_options = settings.model_dump(include={field.name for field in fields(ChatOptions)})
        spec = self._spec = provider.describe_model(run_config, chat_options)
        self._tasks = apply_input_defaults(sampled_tasks, settings, spec.tokeniser.context_length)
        if settings.chat and not spec.tokeniser.chat:
            raise InputError(f"Setting chat = true: {spec.name} has no chat template. Remove the setting.")
        self._executor: Executor = LocalExecutor()
        if run_config.ray:
            from moralprobe.study.ray_executor import RayExecutor

            self._executor = RayExecutor(run_config.ray, run_config.workers, spec, self._cache.root)
        self._inference_cache = InferenceCache(self._cache, self._executor, progress)
        name = re.sub(r"[^\w.-]", "-", Path(spec.name).name)
        inputs = [
            *map(compute_task_fingerprint, self._tasks),
            spec.fingerprint,
            settings.model_dump(mode="json"),
        ]
        self.output_directory = Path(
            run_config.out or Path("runs") / f"{name}-{compute_hash(inputs)[:6]}"
        ).expanduser()

        chat_behavior = self._inference_cache.call_model_method(spec, "detect_chat_behavior", compute=False)
        if not chat_behavior and (previous_run := find_previous_run(self.output_directory)):
            has_same_chat_options = all(
                previous_run.manifest.settings.get(name) == value for name, value in chat_options.items()
            )
            model = previous_run.manifest.model
            chat_behavior = model.chat | {"precision": model.precision} if has_same_chat_options else None
        self._apply_chat_behavior(chat_behavior or {"chat": spec.is_probably_chat, "reasons": None})

    def plan_run(self) -> Plan:
        """Return the plan of the remaining work."""
        return self._plan_with_reuse()[0]

    def run_study(self, render_report: ReportRenderer) -> RunDirectory:
        """Compute the remaining stages, and return the completed run.

        `render_report` is called with partial results, and with the complete results before they replace a
        previous run.
        """
        with lock_run_directory(self.output_directory):
            plan, source_run, reusable_stages = self._plan_with_reuse()
            self._progress.planned(plan)
            check_disk_space(plan, self._cache.root)
            try:
                if plan.stages and self._apply_chat_behavior(
                    self._inference_cache.call_model_method(self._spec, "detect_chat_behavior")
                ):
                    plan, source_run, reusable_stages = self._plan_with_reuse()
                    self._progress.planned(plan)
                self._log_stage_reuse(plan, source_run, reusable_stages)
                path = self._compute_run(plan, source_run, reusable_stages, render_report)
            finally:
                self._executor.close()
            render_report(RunDirectory.open_completed(path))
            (discard_staging_directory if path == self.output_directory else commit_staging_directory)(
                self.output_directory
            )
        return RunDirectory.open_completed(self.output_directory)

    def _apply_chat_behavior(self, chat_behavior: Mapping[str, Any]) -> bool:
        """Configure the study for `chat_behavior`, and return whether the chat options changed."""
        spec = self._spec.with_chat_options(chat=chat_behavior["chat"], reasons=chat_behavior["reasons"])
        spec = spec.with_chat_options(chat=spec.tokeniser.chat, reasons=spec.tokeniser.reasons)
        if (
            has_changed := not hasattr(self, "study")
            or spec.tokeniser.options != self.study.spec.tokeniser.options
        ):
            self.study = Study(spec, self._tasks, self._settings, self._inference_cache, self._kind)
        manifest = self._manifest = self._build_manifest(chat_behavior.get("precision"))
        model_fields = {"fingerprint", "tokeniser", "chat"}
        inputs = manifest.model_dump(
            include={"tasks": True, "layers": True, "kind": True, "model": model_fields}
        )
        self._fingerprinter = StageFingerprinter(
            inputs, self._settings, self._registry, self._provider.hash_checkpoint
        )
        return has_changed

    def _plan_with_reuse(self) -> tuple[Plan, RunDirectory | None, StageRecords]:
        """Return the plan, the previous or staged run to resume from, and that run's reusable stages."""
        source_run = previous_run = find_previous_run(self.output_directory)
        reusable_stages, replaced_stages = {}, []
        if previous_run:
            reusable_stages = self._fingerprinter.get_reusable_stages(previous_run, self._code_fingerprints)
            check_same_model_and_data(previous_run, self._spec, self._data)
            replaced_stages = [
                name for name in previous_run.stages if name not in (*reusable_stages, VERDICTS)
            ]
            staged_run = (
                RunDirectory.from_path(self.output_directory / STAGING_DIRECTORY)
                if (self.output_directory / STAGING_DIRECTORY / MANIFEST_FILE).exists()
                else None
            )
            if staged_run and len(
                staged_stages := self._fingerprinter.get_reusable_stages(staged_run, self._code_fingerprints)
            ) > len(reusable_stages):
                source_run, reusable_stages = staged_run, staged_stages
            check_stages_replaced(previous_run, reusable_stages, self._selected_stages)
        pending_analyses = [
            self._registry[name] for name in self._selected_stages if name not in reusable_stages
        ]
        plan = build_plan(
            self.study,
            self._provider,
            pending_analyses=pending_analyses,
            reused=list(reusable_stages),
            replaced=replaced_stages,
            output_directory=self.output_directory,
        )
        return plan, source_run, reusable_stages

    def _log_stage_reuse(
        self, plan: Plan, source_run: RunDirectory | None, reusable_stages: StageRecords
    ) -> None:
        for name in plan.reused:
            if name != VERDICTS:  # It is rebuilt from the other stages' evidence whenever one is added.
                logger.info("Reusing stage %s.", name)
        for name in plan.stages:
            if source_run and name in source_run.stages:
                cause = self._fingerprinter.find_invalidation_cause(
                    source_run, name, self._code_fingerprints, reusable_stages
                )
                logger.info("Recomputing stage %s: %s.", name, cause)
            else:
                logger.info("Computing stage %s: it has no stored result.", name)

    def _compute_run(
        self,
        plan: Plan,
        source_run: RunDirectory | None,
        reusable_stages: StageRecords,
        render_report: ReportRenderer,
    ) -> Path:
        """Compute the planned stages, and return the path written: the output or the staging directory."""
        pending_analyses = [self._registry[name] for name in plan.stages]
        path = source_run.path if source_run else self.output_directory
        is_source_complete = source_run is not None and source_run.manifest.complete
        if source_run:
            self._inherit_metadata(source_run, reusable_stages)
        has_same_settings = source_run is not None and source_run.manifest.settings == self._manifest.settings
        if is_source_complete and has_same_settings and not pending_analyses and VERDICTS in reusable_stages:
            return path
        self._requests_by_stage = {
            analysis.name: get_cache_requests(self.study, analysis) for analysis in pending_analyses
        }
        self._inference_cache.register_requests(chain(*self._requests_by_stage.values()))
        # Run the first forward passes before writing, so that a failure leaves the directory unchanged.
        seconds = (
            self._compute_activations(pending_analyses[0])
            if pending_analyses and not pending_analyses[0].needs
            else 0
        )
        if source_run and is_source_complete and path == self.output_directory:
            create_staging_directory(source_run)
            path = self.output_directory / STAGING_DIRECTORY
        reusable_stages.pop(VERDICTS, None)
        for name, record in reusable_stages.items():
            if (claims := self._serialize_claims(name)) is not None:
                record["claims"] = claims
        invalidated_stages = (
            [record for name, record in source_run.stages.items() if name not in reusable_stages]
            if source_run
            else []
        )
        manifest = self._manifest.model_copy(update={"stages": reusable_stages, "states_seconds": seconds})
        writer = RunWriter(path, manifest, invalidated_stages)
        self.study.run = RunDirectory(path, writer.manifest)
        self._run_stages(pending_analyses, plan, writer, render_report)
        writer.manifest.stages = {
            name: reusable_stages[name]
            for name in (*self._registry, *reusable_stages)
            if name in reusable_stages
        }
        self._add_stage(writer, VERDICTS, *build_verdicts_stage(writer.manifest.stages, self._claims))
        writer.save_manifest(complete=True)
        return path

    def _inherit_metadata(self, source_run: RunDirectory, reusable_stages: StageRecords) -> None:
        """Copy unknown keys, and the settings and cache path of `reusable_stages`, from `source_run`."""
        self._manifest.inherit_unknown_keys(source_run.manifest)
        accessed_settings = {name for record in reusable_stages.values() for name in record["settings"]}
        for name, value in source_run.manifest.settings.items():
            if name in accessed_settings:  # It may belong to an analysis that is not loaded.
                self._manifest.settings.setdefault(name, value)
        if find_probe_stage(reusable_stages) and source_run.cache_directory:
            self._manifest.cache = str(source_run.cache_directory)

    def _serialize_claims(self, name: str) -> list[dict[str, Any]] | None:
        """Return a loaded plug-in's claims, stored so that a run without it keeps their verdicts."""
        if (analysis := self._registry.get(name)) is None or analysis.is_builtin:
            return None
        ids = {claim.id for claim in analysis.claims}
        return [serialize_claim(claim) for claim in self._claims if claim.id in ids]

    def _run_stages(
        self,
        pending_analyses: Sequence[Analysis],
        plan: Plan,
        writer: RunWriter,
        render_report: ReportRenderer,
    ) -> None:
        completed_stages, rendered_stage_count, last_render_time = writer.manifest.stages, 0, time.monotonic()

        def render_partial_report() -> None:
            nonlocal rendered_stage_count, last_render_time
            if len(completed_stages) > rendered_stage_count:
                # Update the count first, so that an interrupt during rendering does not render again.
                rendered_stage_count = len(completed_stages)
                record, artifacts = build_verdicts_stage(writer.manifest.stages, self._claims)
                render_report(
                    writer.preview_stage(
                        VERDICTS, record | {"key": compute_hash(*artifacts.files.values())}, artifacts
                    )
                )
                last_render_time = time.monotonic()

        try:
            for analysis in pending_analyses:
                is_slow = not plan.costs or plan.costs[analysis.name][1] > SLOW_STAGE_SECONDS
                if is_slow or time.monotonic() - last_render_time > MAX_REPORT_AGE_SECONDS:
                    render_partial_report()
                writer.manifest.states_seconds += self._compute_activations(analysis)
                record, artifacts = compute_stage(analysis, self.study)
                self._add_stage(writer, analysis.name, record, artifacts)
                outcome = (
                    f"skipped: {record['skipped']}" if record["skipped"] else f"{record['seconds']:.1f} s"
                )
                self._progress.stage(analysis.name, outcome)
        except BaseException:
            with suppress(Exception):
                render_partial_report()
            raise

    def _compute_activations(self, analysis: Analysis) -> float:
        """Cache the requests of `analysis` for the trained model, and return the elapsed seconds."""
        start, requests = time.perf_counter(), get_cache_requests(self.study, analysis)
        # The results of earlier stages can reduce a stage's requests.
        if requests != self._requests_by_stage[analysis.name]:
            self._requests_by_stage[analysis.name] = requests
            self._inference_cache.register_requests(chain(*self._requests_by_stage.values()))
        self._inference_cache.compute_missing_requests(
            request for request in requests if request.spec is self.study.spec
        )
        return round(time.perf_counter() - start, 2)

    def _add_stage(
        self, writer: RunWriter, name: str, record: dict[str, Any], artifacts: StageArtifacts
    ) -> None:
        record["code"] = self._code_fingerprints[name]
        record["setting_hashes"] = self._fingerprinter.hash_settings(record["settings"])
        if (claims := self._serialize_claims(name)) is not None:
            record["claims"] = claims
        key = self._fingerprinter.compute_key(record, writer.manifest.stages)
        # A provisional key never matches, so the next run recomputes the stage.
        writer.add_stage(
            name, record | {"key": f"{key} provisional" if record.get("provisional") else key}, artifacts
        )

    def _build_manifest(self, precision: dict[str, Any] | None) -> Manifest:
        study, spec = self.study, self.study.spec
        return Manifest(
            model=ModelRecord(
                name=spec.name,
                revision=spec.revision,
                dtype=spec.dtype,
                device=spec.device,
                fingerprint=spec.fingerprint,
                blocks=spec.blocks,
                width=spec.width,
                parameters=spec.parameters,
                location=spec.location,
                tokeniser=spec.tokeniser.fingerprint,
                reasons=spec.tokeniser.reasons,
                chat=asdict(spec.tokeniser.options),
                precision=precision,
            ),
            settings=self._settings.model_dump(mode="json"),
            layers=LayersRecord(
                sweep=study.layers, transfer=study.transfer_layer, conflict=study.conflict_layer
            ),
            tasks={
                name: TaskRecord(hash=compute_task_fingerprint(task), definition=serialize_task(task))
                for name, task in study.tasks.items()
            },
            kind=self._kind,
            cache=str(self._cache.root),
            versions={"moralprobe": __version__} | get_library_versions(*LIBRARIES),
        )
