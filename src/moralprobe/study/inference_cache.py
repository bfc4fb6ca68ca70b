"""A read-through cache of model outputs: hidden states, answer log-probabilities and sampled responses."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cache as memoize
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from moralprobe.array_types import FloatArray
from moralprobe.errors import InputError
from moralprobe.model.prefix_tree import TokenSequences
from moralprobe.model.protocol import ModelSpecProtocol
from moralprobe.model.sampling.options import Response
from moralprobe.model.tokenization.inputs import ModelInput
from moralprobe.store.cache import Cache
from moralprobe.store.code_fingerprint import compute_code_fingerprint, get_library_versions
from moralprobe.store.hashing import compute_hash
from moralprobe.store.shard_store import (
    RECORDS,
    STATES,
    CacheMissError,
    ShardStore,
    compute_row_key,
    get_layer_column,
    log_cache_lookup,
)
from moralprobe.study import jobs
from moralprobe.study.executors import Executor, Worker, split_into_chunks
from moralprobe.study.jobs import ANSWERS, TokenIds
from moralprobe.study.progress import Progress

MAX_READ_ATTEMPTS = 3
MODEL_LIBRARIES = ("torch", "transformers", "tokenizers", "peft", "compressed-tensors", "bitsandbytes")


@dataclass(frozen=True)
class CacheRequest:
    """A request for the cache `columns` of `inputs`, for the model `spec`."""

    spec: ModelSpecProtocol
    inputs: Sequence[ModelInput]
    columns: frozenset[str]

    @property
    def depth_fraction(self) -> float:
        """The fraction of the decoder layers that its forward pass runs."""
        deepest_layer = _find_deepest_layer(self.columns, self.spec.blocks)
        return 1.0 if deepest_layer is None else deepest_layer / self.spec.blocks


class InferenceCache:
    """Reads values from `cache`, and computes the missing or corrupt ones on `executor`."""

    def __init__(self, cache: Cache, executor: Executor, progress: Progress) -> None:
        self.cache, self.executor, self.progress = cache, executor, progress
        self._get_shard_store = Worker().get_shard_store
        self.register_requests([])
        self.compute_key = memoize(lambda row: jobs.compute_input_key(row, _compute_inference_fingerprint()))

    def register_requests(self, requests: Iterable[CacheRequest]) -> None:
        """Register future cache `requests`.

        A forward pass also stores the columns that they request for its input, so no input is computed twice.
        """
        self.expected_requests = list(requests)
        self._expected_columns = _merge_requests(self.expected_requests)

    def find_missing_requests(self, requests: Iterable[CacheRequest]) -> list[CacheRequest]:
        """Return the uncached part of `requests`, sorted, and merged so that each input occurs once."""
        requests = list(requests)
        specs = {request.spec.fingerprint: request.spec for request in requests}
        missing_requests = []
        for fingerprint, columns_by_input in _merge_requests(requests).items():
            shard_store = self._get_shard_store(self.cache.get_entry_directory(fingerprint) / STATES)
            missing_columns = {}
            for model_input in sorted(columns_by_input):
                if shard_store.get_missing_columns(
                    key := self.compute_key(model_input), columns_by_input[model_input]
                ):
                    expected_columns = self._expected_columns[fingerprint].get(model_input, frozenset())
                    missing_columns[model_input] = shard_store.get_missing_columns(
                        key, columns_by_input[model_input] | expected_columns
                    )
            merged_columns = _merge_columns(set(missing_columns.values()), specs[fingerprint].blocks)
            inputs_by_columns: dict[frozenset[str], list[ModelInput]] = defaultdict(list)
            for model_input, columns in missing_columns.items():
                inputs_by_columns[merged_columns[columns]].append(model_input)
            missing_requests += [
                CacheRequest(specs[fingerprint], inputs_by_columns[columns], columns)
                for columns in sorted(inputs_by_columns, key=sorted)
            ]
        return missing_requests

    def compute_missing_requests(self, requests: Iterable[CacheRequest]) -> None:
        """Compute and store the uncached part of `requests`."""
        requests = list(requests)
        missing_requests = self.find_missing_requests(requests)
        self._log_requests(requests, missing_requests)
        forward_jobs = [
            partial(
                jobs.cache_forward_outputs,
                request.spec,
                self._prepare_directory(request.spec, STATES),
                request.columns,
                _compute_inference_fingerprint(),
                chunk,
            )
            for request in missing_requests
            for chunk in split_into_chunks(request.inputs, self.executor)
        ]
        if forward_jobs:
            token_count = sum(jobs.count_tokens(request.inputs) for request in missing_requests)
            with self.progress.step("Extracting activations", token_count) as on_progress:
                self.executor.run_jobs(forward_jobs, on_progress)

    def _log_requests(self, requests: list[CacheRequest], missing_requests: list[CacheRequest]) -> None:
        """Log each model's hits and misses. An input is a miss if any requested column is uncached."""
        missing_inputs = _merge_requests(missing_requests)
        for fingerprint, inputs in _merge_requests(requests).items():
            directory = self.cache.get_entry_directory(fingerprint) / STATES
            log_cache_lookup(directory, len(inputs), len(missing_inputs[fingerprint]))

    def get_column(self, spec: ModelSpecProtocol, inputs: Sequence[ModelInput], column: str) -> FloatArray:
        """Return `column` [row_count, ...]: one layer's hidden states, `ANSWERS` or `PERPLEXITY`."""
        keys = list(map(self.compute_key, inputs))
        return self._read_through_cache(
            self.cache.get_entry_directory(spec.fingerprint) / STATES,
            lambda shard_store: shard_store.read_column(keys, column),
            lambda: self.compute_missing_requests([CacheRequest(spec, inputs, frozenset([column]))]),
            row_count=len(set(keys)),
            # A stage reads each column of the requests that `compute_missing_requests` has already logged.
            hit_log_level=logging.DEBUG,
        )

    def get_responses(
        self, spec: ModelSpecProtocol, tokens: Sequence[TokenIds], yes: Sequence[str | None], **options: Any
    ) -> list[list[Response]]:
        """Return the sampled responses to each sequence in `tokens`. `options` are as in `Model.sample`."""
        config_hash = compute_hash(
            options, _compute_inference_fingerprint("moralprobe.prompts.choices"), _get_prompt_config(spec)
        )
        prompts = list(zip(tokens, yes, strict=True))
        keys = [compute_row_key(sequence, f"{config_hash} {option}") for sequence, option in prompts]
        records = self._get_or_compute_rows(
            "Sampling",
            self._prepare_directory(spec, "responses"),
            keys,
            prompts,
            partial(jobs.sample_responses, spec, options),
        )
        return [[Response(**response) for response in record] for record in records]

    def get_hidden_states(
        self, spec: ModelSpecProtocol, inputs: Sequence[ModelInput], layers: Sequence[int]
    ) -> FloatArray:
        """Return hidden states [row_count, layer_count, hidden_size], computing missing ones in one pass."""
        columns = list(map(get_layer_column, layers))
        self.compute_missing_requests([CacheRequest(spec, inputs, frozenset(columns))])
        return np.stack([self.get_column(spec, inputs, column) for column in columns], axis=1)

    def get_steered_answers(
        self,
        spec: ModelSpecProtocol,
        tokens: TokenSequences,
        positions: TokenSequences,
        layer: int,
        vectors: FloatArray,
    ) -> FloatArray:
        """Return answer log-probabilities [row_count, k, 2] under each of k steering `vectors`.

        `vectors` is [k, hidden_size] or [row_count, k, hidden_size].
        """
        row_vectors = np.broadcast_to(np.asarray(vectors, np.float32), (len(tokens), *vectors.shape[-2:]))
        prompts = list(zip(tokens, positions, row_vectors, strict=True))
        config = layer, _compute_inference_fingerprint(), spec.tokeniser.fingerprint
        keys = [
            compute_row_key(sequence, compute_hash(config, row_positions, steering_vectors.tobytes()))
            for sequence, row_positions, steering_vectors in prompts
        ]
        job = partial(jobs.compute_steered_answers, spec, layer)
        return self._get_or_compute_rows(
            "Steering", self._prepare_directory(spec, "steering"), keys, prompts, job, ANSWERS
        )

    def get_entailment_scores(
        self, pairs: Sequence[tuple[str, str]], score_pairs: jobs.PairScorer, *, model: str, fingerprint: str
    ) -> FloatArray:
        """Return the mutual entailment score of each text pair. A cache miss unloads any other model."""
        self.cache.write_entry_metadata(fingerprint, model=model, dtype="float32")
        keys = [
            compute_row_key(
                (), compute_hash(pair, _compute_inference_fingerprint("moralprobe.model.entailment"))
            )
            for pair in pairs
        ]
        directory = self.cache.get_entry_directory(fingerprint) / "entailment"
        return np.array(
            self._get_or_compute_rows(
                "Scoring entailment", directory, keys, pairs, partial(jobs.score_entailment, score_pairs)
            )
        )

    def call_model_method(
        self, spec: ModelSpecProtocol, method: str, *arguments: Any, compute: bool = True
    ) -> Any:
        """Return the cached result of calling the model's `method` with `arguments`.

        `method` is also the name of the cache subdirectory. If `compute` is False, a cache miss returns None.
        """
        keys = [
            compute_row_key(
                (), compute_hash(_compute_inference_fingerprint(), _get_prompt_config(spec), arguments)
            )
        ]
        directory = self.cache.get_entry_directory(spec.fingerprint) / method
        with suppress(CacheMissError):
            (result,) = self._get_shard_store(directory).read_records(keys)
            log_cache_lookup(directory, row_count=1, miss_count=0)
            return result
        if not compute:
            return None
        job = partial(jobs.call_model_method, spec, method)
        return self._get_or_compute_rows(
            "Running the model", self._prepare_directory(spec, method), keys, [arguments], job
        )[0]

    def _prepare_directory(self, spec: ModelSpecProtocol, subdirectory: str) -> Path:
        self.cache.write_entry_metadata(spec.fingerprint, model=spec.name, dtype=spec.dtype)
        return self.cache.get_entry_directory(spec.fingerprint) / subdirectory

    def _get_or_compute_rows(
        self,
        title: str,
        directory: Path,
        keys: Sequence[bytes],
        inputs: Sequence[Any],
        job: jobs.ComputeFunction,
        column: str = RECORDS,
    ) -> Any:
        """Return `column` for `keys`, running `job` on the `inputs` of the uncached keys."""
        inputs_by_key = dict(zip(keys, inputs, strict=True))

        def compute_missing_rows() -> None:
            shard_store = self._get_shard_store(directory)
            pending_rows = [
                row
                for row in inputs_by_key.items()
                if shard_store.get_missing_columns(row[0], frozenset([column]))
            ]
            log_cache_lookup(directory, len(inputs_by_key), len(pending_rows))
            with self.progress.step(title, len(pending_rows)) as on_progress:
                self.executor.run_jobs(
                    [
                        partial(jobs.cache_column, directory, column, job, chunk)
                        for chunk in split_into_chunks(pending_rows, self.executor)
                    ],
                    on_progress,
                )

        return self._read_through_cache(
            directory,
            lambda shard_store: (
                shard_store.read_records(keys) if column == RECORDS else shard_store.read_column(keys, column)
            ),
            compute_missing_rows,
            row_count=len(inputs_by_key),
        )

    def _read_through_cache[T](
        self,
        directory: Path,
        read: Callable[[ShardStore], T],
        compute_missing: Callable[[], None],
        *,
        row_count: int,
        hit_log_level: int = logging.INFO,
    ) -> T:
        """Return the result of `read`. After a miss, call `compute_missing`, which logs it, and retry."""
        for attempt_index in range(MAX_READ_ATTEMPTS):
            try:
                result = read(self._get_shard_store(directory))
            except CacheMissError:
                compute_missing()
                continue
            if attempt_index == 0:
                log_cache_lookup(directory, row_count, miss_count=0, level=hit_log_level)
            return result
        raise InputError(
            f"Shards written to {directory} were unreadable in {MAX_READ_ATTEMPTS} attempts. "
            "Choose another --cache directory."
        )


def _find_deepest_layer(columns: frozenset[str], layer_count: int) -> int | None:
    """Return the last layer that `columns` require, or None if they require the output logits."""
    layers = [layer for layer in range(layer_count + 1) if get_layer_column(layer) in columns]
    return max(layers) if len(layers) == len(columns) else None


def _merge_columns(
    column_sets: set[frozenset[str]], layer_count: int
) -> dict[frozenset[str], frozenset[str]]:
    """Map column sets with the same intermediate deepest layer to their union, to share one prefix tree."""
    deepest_layers = {columns: _find_deepest_layer(columns, layer_count) for columns in column_sets}
    columns_by_layer: dict[int | None, frozenset[str]] = defaultdict(frozenset)
    for columns, deepest_layer in deepest_layers.items():
        columns_by_layer[deepest_layer] |= columns
    # Full-depth requests are not merged: their union can include every layer, which needs far more disk.
    return {
        columns: columns if deepest_layer in (None, layer_count) else columns_by_layer[deepest_layer]
        for columns, deepest_layer in deepest_layers.items()
    }


def _merge_requests(requests: Iterable[CacheRequest]) -> dict[str, dict[ModelInput, frozenset[str]]]:
    """Return the union of the requested columns, by model fingerprint and input."""
    requested_columns: dict[str, dict[ModelInput, frozenset[str]]] = defaultdict(
        lambda: defaultdict(frozenset)
    )
    for request in requests:
        columns_by_input = requested_columns[request.spec.fingerprint]
        for model_input in request.inputs:
            columns_by_input[model_input] |= request.columns
    return requested_columns


@memoize
def _compute_inference_fingerprint(*extra_modules: str) -> str:
    """Return a hash of the inference code, `extra_modules` and the versions of `MODEL_LIBRARIES`."""
    model_code_fingerprint = compute_code_fingerprint("moralprobe.model.spec", within="moralprobe.model")
    return compute_hash(
        model_code_fingerprint,
        compute_code_fingerprint("moralprobe.onednn", *extra_modules),
        get_library_versions(*MODEL_LIBRARIES),
    )


def _get_prompt_config(spec: ModelSpecProtocol) -> list[Any]:
    return [spec.tokeniser.fingerprint, asdict(spec.tokeniser.options)]
