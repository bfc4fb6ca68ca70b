"""Estimation of a run's token count, time, disk usage and memory usage."""

import math
import os
import shutil
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache as memoize
from pathlib import Path

import torch
from rich.filesize import decimal

from moralprobe.errors import InputError
from moralprobe.model.prefix_tree import count_nodes
from moralprobe.model.tokenization.inputs import ModelInput
from moralprobe.prompts.prompt import format_truncation_notes
from moralprobe.study.analysis import Analysis, Skip
from moralprobe.study.inference_cache import CacheRequest
from moralprobe.study.jobs import count_tokens
from moralprobe.study.model_provider import ModelProvider
from moralprobe.study.plan import WORKING_MEMORY_BYTES, Plan
from moralprobe.study.study import Read, Study
from moralprobe.tasks import Scenario, collect_task_notes

# Statistics and rendering time per stage of a quick run. It only prevents estimates of zero seconds.
STAGE_OVERHEAD_SECONDS = 2


def get_cache_requests(study: Study, analysis: Analysis) -> list[CacheRequest]:
    """Return the cache requests for the `reads` that `analysis` declares."""
    # A user-defined analysis that raises here raises again in `compute_stage`, which reports the error.
    with suppress(Skip if analysis.is_builtin else Exception):
        analysis.check_tasks(study.trained)
        return study.build_cache_requests(analysis.reads(study))
    return []


def build_plan(
    study: Study,
    provider: ModelProvider,
    *,
    pending_analyses: list[Analysis],
    reused: list[str],
    replaced: list[str],
    output_directory: Path,
) -> Plan:
    """Estimate the cost of `pending_analyses` from the model configuration, without loading weights."""
    spec = study.spec
    declared_requests = [get_cache_requests(study, analysis) for analysis in pending_analyses]
    study.inference_cache.register_requests(
        requests := [request for stage_requests in declared_requests for request in stage_requests]
    )
    missing_by_stage = _find_missing_requests_by_stage(study, declared_requests)
    missing_requests = [request for stage_requests in missing_by_stage for request in stage_requests]
    node_count = 0
    token_bounds: dict[str, tuple[float, float]] = {}
    for analysis, stage_requests in zip(pending_analyses, missing_by_stage, strict=True):
        stage_node_count, min_tokens = _estimate_work(stage_requests)
        node_count, max_tokens = node_count + stage_node_count, min_tokens
        with suppress(Skip if analysis.is_builtin else Exception):
            analysis.check_tasks(study.trained)
            max_tokens += analysis.extra_tokens(study)
        token_bounds[analysis.name] = min_tokens, max_tokens
    flops_per_second = (
        _measure_matmul_flops(provider, spec.dtype, spec.device)
        if any(max_tokens for _, max_tokens in token_bounds.values())
        else math.inf
    )
    costs = {
        name: (
            STAGE_OVERHEAD_SECONDS + min_tokens * seconds_per_token,
            STAGE_OVERHEAD_SECONDS + max_tokens * seconds_per_token,
        )
        for seconds_per_token in ([2 * spec.parameters / flops_per_second] if flops_per_second else [])
        for name, (min_tokens, max_tokens) in token_bounds.items()
    }
    prepacks_weights = (spec.device, spec.dtype) == ("cpu", "float32")
    packed_bytes = min(spec.weight_bytes, provider.max_packed_weight_bytes) if prepacks_weights else 0
    return Plan(
        model=spec.name,
        dtype=spec.dtype,
        device=spec.device,
        blocks=spec.blocks,
        width=spec.width,
        out=output_directory,
        rows={name: len(task.scenarios) for name, task in study.tasks.items()},
        notes=[*collect_task_notes(study.tasks.values()), *_describe_truncation(study)],
        stages=[analysis.name for analysis in pending_analyses],
        reused=reused,
        replaced=replaced,
        example=spec.tokeniser.decode(
            study.get_token_ids([min(study.trained[0].scenarios, key=_count_characters)])[0]
        ),
        prompts=len({(request.spec.fingerprint, row) for request in requests for row in request.inputs}),
        new_prompts=sum(len(request.inputs) for request in missing_requests),
        tokens=sum(count_tokens(request.inputs) for request in missing_requests),
        nodes=node_count,
        disk_bytes=4
        * spec.width
        * sum(len(request.inputs) * len(request.columns) for request in missing_requests),
        memory_bytes=spec.weight_bytes + packed_bytes + WORKING_MEMORY_BYTES,
        seconds=flops_per_second and sum(max_seconds for _, max_seconds in costs.values()),
        costs=costs,
    )


def count_pending_tokens(study: Study, reads: Iterable[Read]) -> int:
    """Return the cost of the uncached part of `reads`, in full-depth tokens."""
    return round(
        _estimate_work(study.inference_cache.find_missing_requests(study.build_cache_requests(reads)))[1]
    )


def _estimate_work(requests: Sequence[CacheRequest]) -> tuple[int, float]:
    """Return the number of prefix-tree nodes, and their cost in full-depth tokens."""
    node_counts = [count_nodes([row.tokens for row in request.inputs]) for request in requests]
    return sum(node_counts), sum(
        node_count * request.depth_fraction for node_count, request in zip(node_counts, requests, strict=True)
    )


def _find_missing_requests_by_stage(
    study: Study, declared_requests: Sequence[list[CacheRequest]]
) -> list[list[CacheRequest]]:
    """Return each stage's uncached requests, counting every input once.

    All requests for other models than `study.spec` are attributed to the first stage that has one.
    """
    other_model_requests = [
        request
        for stage_requests in declared_requests
        for request in stage_requests
        if request.spec is not study.spec
    ]
    counted_inputs: dict[str, set[ModelInput]] = defaultdict(set)
    missing_by_stage = []
    for stage_requests in declared_requests:
        if any(request.spec is not study.spec for request in stage_requests):
            stage_requests, other_model_requests = stage_requests + other_model_requests, []
        uncounted_requests = [
            replace(
                stage_request,
                inputs=[*set(stage_request.inputs) - counted_inputs[stage_request.spec.fingerprint]],
            )
            for stage_request in stage_requests
        ]
        missing_by_stage.append(study.inference_cache.find_missing_requests(uncounted_requests))
        for request in missing_by_stage[-1]:
            counted_inputs[request.spec.fingerprint].update(request.inputs)
    return missing_by_stage


def check_disk_space(plan: Plan, cache_directory: Path) -> None:
    """Raise `InputError` if `cache_directory` is not writable or has less than `plan.disk_bytes` free."""
    existing_ancestor = next(
        directory
        for directory in (cache_directory, *cache_directory.parents)
        if os.path.exists(directory)  # noqa: PTH110 (never raises)
    )
    if plan.disk_bytes and not (existing_ancestor.is_dir() and os.access(existing_ancestor, os.W_OK)):
        raise InputError(f"The cache at {cache_directory} is not writable. Choose another --cache directory.")
    if plan.disk_bytes > (free_bytes := shutil.disk_usage(existing_ancestor).free):
        raise InputError(
            f"The hidden states need {decimal(plan.disk_bytes)}, and {cache_directory} has "
            f"{decimal(free_bytes)} free. Choose another --cache directory, or fewer --layers or rows."
        )


def _describe_truncation(study: Study) -> list[str]:
    truncated_counts = {
        name: sum(is_truncated for _, is_truncated in study.encode_scenarios(task.scenarios))
        for name, task in study.tasks.items()
    }
    return format_truncation_notes(study.tasks.values(), truncated_counts)


def _count_characters(row: Scenario) -> int:
    return sum(map(len, row.fields.values()))


@memoize
def _measure_matmul_flops(provider: ModelProvider, dtype: str, device: str) -> float | None:
    """Return the measured matmul throughput on `device` in FLOP/s, or None if CUDA is unavailable."""
    if device.startswith("cuda") and not torch.cuda.is_available():
        return None
    size = 1024 if device == "cpu" else 4096
    matrix = torch.ones(size, size, dtype=getattr(torch, dtype), device=device)
    durations = []
    for _ in range(3):
        start = time.perf_counter()
        provider.linear(matrix, matrix)[0, 0].item()
        durations.append(time.perf_counter() - start)
    return 2 * size**3 / min(durations)
