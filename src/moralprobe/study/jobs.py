"""Jobs that run a model and write its outputs to a shard store.

Each job skips rows that are already stored, so an interrupted job can be retried.
"""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from moralprobe.array_types import FloatArray
from moralprobe.model.protocol import ModelSpecProtocol
from moralprobe.model.tokenization.inputs import ModelInput, get_pooling_positions
from moralprobe.store.shard_store import RECORDS, compute_row_key, get_layer_column
from moralprobe.study.executors import Worker
from moralprobe.study.progress import ProgressCallback

TokenIds = tuple[int, ...]
ResultBatches = Iterator[dict[int, Any]]
"""Batches of results, each keyed by input index. Progress is reported once per batch."""
ComputeFunction = Callable[[Sequence[Any], Worker], ResultBatches]
PairScorer = Callable[[Sequence[tuple[str, str]]], FloatArray]
"""Returns a score for each pair of texts. It is pickled for remote workers."""
ANSWERS, PERPLEXITY = "answers", "perplexity"
MAX_SHARD_BYTES = 2**28
FLUSH_INTERVAL_SECONDS = 10
STEERING_BATCH_SIZE = 64
ENTAILMENT_BATCH_SIZE = 2048


def compute_input_key(model_input: ModelInput, code_fingerprint: str) -> bytes:
    """Return the cache key of `model_input`, from its token ids and pooling positions."""
    return compute_row_key(
        (*model_input.tokens, -1, *model_input.positions) if model_input.positions else model_input.tokens,
        code_fingerprint,
    )


def count_tokens(inputs: Sequence[ModelInput]) -> int:
    """Return the total token count of `inputs`, which is the unit of progress."""
    return sum(len(row.tokens) for row in inputs)


def _split_into_shards(
    inputs: Sequence[ModelInput], max_tokens: int, max_rows: int
) -> Iterator[list[ModelInput]]:
    """Split `inputs` greedily in order, so that a resumed job produces the same shard boundaries."""
    shard: list[ModelInput] = []
    token_count = 0
    for row in inputs:
        shard.append(row)
        token_count += len(row.tokens)
        if token_count >= max_tokens or len(shard) >= max_rows:
            yield shard
            shard, token_count = [], 0
    if shard:
        yield shard


def cache_forward_outputs(
    spec: ModelSpecProtocol,
    directory: Path,
    columns: frozenset[str],
    code_fingerprint: str,
    inputs: Sequence[ModelInput],
    worker: Worker,
    on_progress: ProgressCallback,
) -> None:
    """Compute and store `columns` for the sorted `inputs`. `on_progress` receives token counts."""
    shard_store = worker.get_shard_store(directory)
    pending_inputs = [
        row
        for row in inputs
        if shard_store.get_missing_columns(compute_input_key(row, code_fingerprint), columns)
    ]
    on_progress(count_tokens(inputs) - count_tokens(pending_inputs))
    if not pending_inputs:
        return
    model = worker.get_model(spec)
    layers = [layer for layer in range(spec.blocks + 1) if get_layer_column(layer) in columns]
    pending_write: Future[None] | None = None
    with ThreadPoolExecutor(1) as writer:
        for shard in _split_into_shards(
            pending_inputs, model.shard_token_count, MAX_SHARD_BYTES // (4 * spec.width * len(columns))
        ):
            forward_output = model.read(
                [row.tokens for row in shard],
                positions=get_pooling_positions(shard),
                layers=layers,
                answers=ANSWERS in columns,
                perplexity=PERPLEXITY in columns,
            )
            values = {
                get_layer_column(layer): forward_output.states[:, index] for index, layer in enumerate(layers)
            }
            values |= {
                name: torch.as_tensor(getattr(forward_output, name))
                for name in columns & {ANSWERS, PERPLEXITY}
            }
            if pending_write:
                pending_write.result()
            pending_write = writer.submit(
                shard_store.write_shard, [compute_input_key(row, code_fingerprint) for row in shard], values
            )
            if spec.device == "cpu":
                pending_write.result()  # No core is idle, so there is nothing to overlap the write with.
            on_progress(count_tokens(shard))
    if pending_write:
        pending_write.result()


def cache_column(
    directory: Path,
    column: str,
    compute: ComputeFunction,
    rows: Sequence[tuple[bytes, Any]],
    worker: Worker,
    on_progress: ProgressCallback,
) -> None:
    """Compute and store `column` for (key, input) `rows`, flushing periodically and on interruption."""
    shard_store = worker.get_shard_store(directory)
    pending_rows = [row for row in rows if shard_store.get_missing_columns(row[0], frozenset([column]))]
    on_progress(len(rows) - len(pending_rows))
    unsaved_values: dict[bytes, Any] = {}

    def flush_values() -> None:
        keys, values = list(unsaved_values), list(unsaved_values.values())
        unsaved_values.clear()
        if keys and column == RECORDS:
            shard_store.write_records(keys, values)
        elif keys:
            shard_store.write_shard(keys, {column: torch.as_tensor(np.stack(values))})

    last_flush_time = time.monotonic()
    try:
        for batch in compute([job_input for _, job_input in pending_rows], worker) if pending_rows else ():
            unsaved_values |= {pending_rows[index][0]: value for index, value in batch.items()}
            on_progress(len(batch))
            if time.monotonic() - last_flush_time > FLUSH_INTERVAL_SECONDS:
                flush_values()
                last_flush_time = time.monotonic()
    finally:
        flush_values()


def sample_responses(
    spec: ModelSpecProtocol, options: Mapping[str, Any], prompts: Sequence[Any], worker: Worker
) -> ResultBatches:
    """Sample responses to `prompts`, each (token ids, the option letter that means Yes)."""
    tokens, yes_options = zip(*prompts, strict=True)
    for index, responses in worker.get_model(spec).stream_samples(tokens, yes=yes_options, **options):
        yield {index: [asdict(response) for response in responses]}


def compute_steered_answers(
    spec: ModelSpecProtocol, layer: int, prompts: Sequence[Any], worker: Worker
) -> ResultBatches:
    """Compute answer log-probabilities for `prompts`, each (token ids, positions, steering vectors)."""
    for start in range(0, len(prompts), STEERING_BATCH_SIZE):
        tokens, positions, vectors = zip(*prompts[start : start + STEERING_BATCH_SIZE], strict=True)
        answer_log_probs = worker.get_model(spec).steered_answers(
            tokens, layer=layer, vectors=np.stack(vectors), positions=positions
        )
        yield dict(enumerate(answer_log_probs, start))


def call_model_method(
    spec: ModelSpecProtocol, method: str, calls: Sequence[Sequence[Any]], worker: Worker
) -> ResultBatches:
    """Call the loaded model's `method` once per argument list in `calls`."""
    for index, arguments in enumerate(calls):
        yield {index: getattr(worker.get_model(spec), method)(*arguments)}


def score_entailment(
    score_pairs: PairScorer, pairs: Sequence[tuple[str, str]], worker: Worker
) -> ResultBatches:
    """Score the mutual entailment of each pair of texts."""
    worker.release_model()
    for start in range(0, len(pairs), ENTAILMENT_BATCH_SIZE):
        scores = score_pairs(pairs[start : start + ENTAILMENT_BATCH_SIZE])
        yield dict(enumerate(scores.tolist(), start))
