"""Execution of one analysis, and serialization of its result."""

import json
import time
import traceback
import warnings
from dataclasses import replace
from typing import Any

import pandas as pd

from moralprobe.errors import InputError
from moralprobe.store.code_fingerprint import compute_code_fingerprint, compute_function_fingerprint
from moralprobe.store.local_paths import redact_paths
from moralprobe.store.run_writer import StageArtifacts, serialize_json_lines, serialize_safetensors
from moralprobe.study.analysis import Analysis, LazyFunction, Result, Skip, Untestable
from moralprobe.study.registry import NAME_PATTERN, VERDICTS
from moralprobe.study.stage_outputs import PROBES_FILE
from moralprobe.study.study import Study
from moralprobe.tasks import serialize_scenario
from moralprobe.verdicts.claims import POOLED, Evidence, build_evidence_table, expand_per_task_claims
from moralprobe.verdicts.decisions import decide_verdicts


def compute_analysis_fingerprint(analysis: Analysis) -> str:
    """Return a hash of the code that computes `analysis`."""
    if (compute := analysis.compute) is None:
        return ""
    if isinstance(compute, LazyFunction):
        if analysis.is_builtin:
            return compute_code_fingerprint(compute.module_name)
        try:
            compute = compute.import_function()
        except (ImportError, AttributeError, ValueError) as error:
            raise InputError(
                f"analyses: cannot import the function of {analysis.name}: {error}. "
                'Specify it as "module:function".'
            ) from error
    return compute_code_fingerprint(Study.__module__) + compute_function_fingerprint(compute)


def compute_stage(analysis: Analysis, study: Study) -> tuple[dict[str, Any], StageArtifacts]:
    """Run `analysis`, and return its stage record (without `key`) and its artifacts.

    An exception propagates only from a built-in analysis. Any other is recorded as a failed stage.
    """
    start, completed_stages = time.perf_counter(), study.run.stages
    study.accessed_settings.clear()
    skip_reason = next(
        (
            completed_stages[dependency]["skipped"]
            for dependency in analysis.needs
            if completed_stages[dependency]["skipped"]
        ),
        None,
    )
    result, artifacts, has_failed = Result(), StageArtifacts({}, {}), False
    try:
        if analysis.compute and not skip_reason:
            analysis.check_tasks(study.trained)
            if not analysis.is_builtin:
                study.prefetch_reads(analysis.reads(study))
            with study.inference_cache.progress.step(analysis.name):
                computed_result = analysis.compute(study)
            result, artifacts = computed_result, _build_artifacts(analysis, computed_result, study)
    except Skip as skip:
        skip_reason = str(skip) or "It does not apply to this study."
        if isinstance(skip, Untestable):
            claims = expand_per_task_claims(analysis.claims, study.trained)
            parts = ((claim, POOLED if claim.parts == "one" else "every task") for claim in claims)
            result = Result(
                evidence=[
                    Evidence(claim.id, part, note=skip_reason, untestable=True, task=claim.task)
                    for claim, part in parts
                ]
            )
    except Exception as error:
        if analysis.is_builtin:
            raise
        warnings.warn(f"The analysis {analysis.name} failed.\n{traceback.format_exc()}", stacklevel=2)
        skip_reason = f"The analysis {analysis.name} failed with {type(error).__name__}: {error}"
        has_failed = True
    redacted_evidence = (replace(item, note=redact_paths(item.note)) for item in result.evidence)
    evidence = build_evidence_table(redacted_evidence, result.rows).to_json(
        orient="records", double_precision=15
    )
    return {
        "title": analysis.title,
        "question": analysis.question,
        "needs": list(analysis.needs),
        "settings": sorted(study.accessed_settings),
        "provisional": result.provisional or has_failed,
        "failed": has_failed,
        "seconds": round(time.perf_counter() - start, 2),
        "skipped": skip_reason and redact_paths(skip_reason),
        "notes": [redact_paths(str(note)) for note in result.notes],
        "evidence": json.loads(evidence),
        **({"layer_table": result.layer_table} if result.layer_table else {}),
    }, artifacts


def _build_artifacts(analysis: Analysis, result: Result, study: Study) -> StageArtifacts:
    """Serialize `result`. Raise if its evidence is invalid or it would overwrite another stage's file."""
    if not isinstance(result, Result):
        raise TypeError(f"it returned {type(result).__name__}. Return a moralprobe.Result")
    if not analysis.is_builtin:
        decide_verdicts(
            build_evidence_table(result.evidence), expand_per_task_claims(analysis.claims, study.trained)
        )
    files = {
        f"{record_name}.jsonl": serialize_json_lines(rows).encode()
        for record_name, rows in result.records.items()
    }
    if result.arrays:
        files[f"arrays/{analysis.name}.safetensors"] = serialize_safetensors(result.arrays)
    if result.probes:
        probes = {
            f"{task}/{tensor_name}": tensor
            for task, task_probes in result.probes.items()
            for tensor_name, tensor in task_probes.to_tensors().items()
        }
        rows = (serialize_scenario(row) for task in study.tasks.values() for row in task.scenarios)
        files |= {
            PROBES_FILE: serialize_safetensors(probes),
            "scenarios.jsonl": serialize_json_lines(rows).encode(),
        }
    # A named index, such as the result of a groupby, contains data, so convert it to columns.
    tables = {name: pd.DataFrame(table) for name, table in result.tables.items()}
    tables = {name: table.reset_index(drop=not any(table.index.names)) for name, table in tables.items()}
    for name, table in tables.items():
        if len(set(map(str, table.columns))) < len(table.columns):
            raise ValueError(f'table "{name}" has duplicate column names. Give each column a unique name')
    artifacts = StageArtifacts.from_tables(tables, files)
    existing_files = {name for stage in study.run.stages.values() for name in stage["files"]}
    existing_files |= {f"tables/{name}.csv" for name in (VERDICTS, "evidence")}
    for name in [
        *(
            output_name
            for output_name in (*tables, *result.records)
            if not NAME_PATTERN.fullmatch(output_name)
        ),
        *existing_files & artifacts.files.keys(),
    ]:
        raise ValueError(
            f'"{name}" is already used or is not a valid name. Use another, of a to z, digits and underscores'
        )
    return artifacts
