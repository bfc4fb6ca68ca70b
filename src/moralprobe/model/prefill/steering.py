"""Activation steering: adding a vector to one layer's hidden states at selected token positions."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from moralprobe.array_types import FloatArray, IntArray
from moralprobe.model import validation
from moralprobe.model.architectures import get_longrope_threshold
from moralprobe.model.attention import AttentionSegment, PackedAttention
from moralprobe.model.decoder_adapter import DecoderAdapter, to_device
from moralprobe.model.kv_cache import CacheArguments, get_cache_arguments, run_decoder, select_cache_rows
from moralprobe.model.mixed_precision import PrecisionMode
from moralprobe.model.patches import replace_forward
from moralprobe.model.prefill.answer_tokens import AnswerTokens
from moralprobe.model.prefill.batching import build_packed_batch, pack_tree_nodes
from moralprobe.model.prefill.tree_forward import compute_token_log_probs
from moralprobe.model.prefix_tree import TokenSequences, build_prefix_tree
from moralprobe.model.runtime import ProgressCallback, Runtime

# Prompt copies in one segment share a single gather of the prompt's keys.
_SEGMENT_TOKEN_COUNT = 48


@contextmanager
def apply_steering(
    decoder_adapter: DecoderAdapter, layer: int, vectors: Tensor, positions: Sequence[int] | None = None
) -> Iterator[None]:
    """Add `vectors` at the last non-padding token of each row, in every forward pass.

    `vectors` is [hidden_size] or [batch_size, hidden_size]. If `positions` is given, the vectors are added at
    those positions instead, in the forward passes that are long enough to contain all of them.
    """
    attention_masks: list[Any] = [None]

    def record_attention_mask(_: nn.Module, __: Any, kwargs: dict[str, Any]) -> None:
        attention_masks[0] = kwargs.get("attention_mask")

    def add_vectors(hidden_states: Tensor) -> Tensor:
        (batch_size, token_count), steered_states = hidden_states.shape[:2], hidden_states.clone()
        if positions is not None:
            if token_count > max(positions):
                steered_states[:, list(positions)] += vectors.to(hidden_states)[..., None, :]
            return steered_states
        last_positions = torch.full((batch_size,), token_count - 1, device=hidden_states.device)
        if isinstance(attention_masks[0], Tensor) and attention_masks[0].ndim == 2:
            last_positions -= attention_masks[0][:, -token_count:].to(last_positions).flip(1).argmax(dim=1)
        steered_states[torch.arange(batch_size, device=hidden_states.device), last_positions] += vectors.to(
            hidden_states
        )
        return steered_states

    mask_hook = decoder_adapter.hf_model.base_model.register_forward_pre_hook(
        record_attention_mask, with_kwargs=True
    )
    with mask_hook, decoder_adapter.hook_layer(layer, add_vectors, prepend=True):
        yield


@dataclass(frozen=True)
class SteeredForward:
    """Steered forward passes, with `vectors` [row_count, vector_count, hidden_size] added at `positions`."""

    runtime: Runtime
    answer_tokens: AnswerTokens
    layer: int
    vectors: Tensor
    tokens: TokenSequences
    positions: TokenSequences

    def compute_answer_log_probs(
        self, precision_mode: PrecisionMode, on_progress: ProgressCallback
    ) -> FloatArray:
        """Return the log-probabilities [row_count, vector_count, 2] of A and B, computed in batches."""
        runtime = self.runtime
        longrope_threshold = get_longrope_threshold(self.runtime.decoder_adapter.config)
        tokens = self.tokens
        share_prefixes = runtime.capabilities.shares_prefixes and all(
            len(prompt) < longrope_threshold for prompt in tokens
        )
        compute_log_probs = (
            self._compute_with_prefix_tree if share_prefixes else self._compute_with_native_cache
        )
        bracket_ids = [self.answer_tokens.get_bracket_ids(prompt) for prompt in tokens]
        pending_rows = sorted(
            range(len(tokens)), key=lambda row: (bracket_ids[row], tuple(tokens[row])), reverse=True
        )
        answer_log_probs = np.empty((len(tokens), self.vectors.shape[1], 2), dtype=np.float32)

        def run_batch(max_tokens: int) -> int:
            rows, batch_bracket_ids = [pending_rows[-1]], bracket_ids[pending_rows[-1]]
            available_token_count = max_tokens - len(tokens[rows[0]])
            for row in reversed(pending_rows[-max_tokens:-1]):
                available_token_count -= len(tokens[row])
                if available_token_count < 0 or bracket_ids[row] != batch_bracket_ids:
                    break
                rows.append(row)
            log_probs = compute_log_probs(rows, batch_bracket_ids, max_tokens)
            # `check_finite_log_probs` reports an overflow below.
            with np.errstate(invalid="ignore"):
                answer_log_probs[rows] = self.answer_tokens.combine_log_probs(log_probs, batch_bracket_ids)
            return len(rows)

        with runtime.prepare_inference(precision_mode, packed=share_prefixes):
            while pending_rows:
                completed_count = runtime.token_budget.run_with_retry(run_batch)
                del pending_rows[-completed_count:]
                on_progress(completed_count)
        validation.check_finite_log_probs(runtime.decoder_adapter, answer_log_probs)
        return answer_log_probs

    def _compute_with_prefix_tree(
        self, rows: list[int], bracket_ids: Sequence[int], max_tokens: int
    ) -> FloatArray:
        """Return log-probabilities [row_count, vector_count, 1 + len(bracket_ids), len(answer_token_ids)].

        The unsteered prompts are prefilled once. Then, for each vector, a copy of each prompt from its first
        steered token onward runs through the decoder layers above `layer`, using the KV cache of the prefill.
        Each forward pass has about `max_tokens` tokens.
        """
        decoder_adapter, layer, vector_count = self.runtime.decoder_adapter, self.layer, self.vectors.shape[1]
        suffixes = [(), *((bracket_id,) for bracket_id in bracket_ids)]
        tree = build_prefix_tree([(*self.tokens[row], *suffix) for row in rows for suffix in suffixes])
        prefill_batch = pack_tree_nodes(tree, range(len(tree)), {}, retained_nodes=np.arange(len(tree)))
        kv_cache = cast(PackedAttention, prefill_batch.attention).retained_kv_cache
        unsteered_states: list[Tensor] = []

        def capture_states(hidden_states: Tensor) -> None:
            unsteered_states.append(hidden_states[0].clone())
            # The layers up to `layer` do not run again, so free their KV cache.
            kv_cache.clear()

        with decoder_adapter.hook_layer(layer, capture_states):
            prefill_batch.run_decoder(decoder_adapter)

        # Per prompt: the nodes before its copy, the nodes of the copy, and the steered offsets in the copy.
        ancestor_nodes, copied_nodes, steered_offsets = [], [], []
        for row, last_nodes in zip(rows, tree.last_nodes.reshape(len(rows), len(suffixes)), strict=True):
            path, start = tree.get_path(last_nodes[0]), min(self.positions[row])
            ancestor_nodes.append(path[:start])
            copied_nodes.append(np.append(path[start:], last_nodes[1:]))
            steered_offsets.append(np.array(self.positions[row]) - start)

        def run_copies(prompt_indices: IntArray, vector_indices: IntArray) -> FloatArray:
            lengths = np.array([len(copied_nodes[prompt_index]) for prompt_index in prompt_indices])
            nodes = np.concatenate([copied_nodes[prompt_index] for prompt_index in prompt_indices])
            starts = lengths.cumsum() - lengths
            segments = []
            for prompt_index, first_copy, copy_count in zip(
                *np.unique(prompt_indices, return_index=True, return_counts=True), strict=True
            ):
                # The causal mask hides later tokens. This mask also hides the brackets from each other.
                copy_mask = np.eye(length := lengths[first_copy], dtype=bool)
                copy_mask[:, : length - len(bracket_ids)] = True
                copies_per_segment = max(1, _SEGMENT_TOKEN_COUNT // length)
                for copy_offset in range(0, copy_count, copies_per_segment):
                    visibility_mask = np.kron(
                        np.eye(min(copies_per_segment, copy_count - copy_offset), dtype=bool), copy_mask
                    )
                    query_indices = (
                        len(tree) + starts[first_copy + copy_offset] + np.arange(len(visibility_mask))
                    )
                    segments.append(
                        AttentionSegment(
                            np.concatenate([ancestor_nodes[prompt_index], query_indices]),
                            len(query_indices),
                            visibility_mask,
                        )
                    )
            position_ids = tree.depths[nodes]
            attention = PackedAttention(
                segments, np.concatenate([tree.depths, position_ids]), kv_cache, np.arange(0)
            )
            hidden_states = unsteered_states[0][to_device(nodes, unsteered_states[0].device)]
            steered_rows = [
                start + steered_offsets[prompt_index]
                for start, prompt_index in zip(starts, prompt_indices, strict=True)
            ]
            row_copy_indices = np.repeat(np.arange(len(steered_rows)), list(map(len, steered_rows)))
            steering_vectors = self.vectors[np.array(rows)[prompt_indices], vector_indices].to(hidden_states)
            hidden_states[to_device(np.concatenate(steered_rows), hidden_states.device)] += steering_vectors[
                to_device(row_copy_indices, hidden_states.device)
            ]
            with ExitStack() as stack:
                for decoder_layer in decoder_adapter.decoder_layers[:layer]:
                    stack.enter_context(
                        replace_forward(decoder_layer, lambda layer_input, *_, **__: layer_input)
                    )
                stack.enter_context(decoder_adapter.hook_layer(layer, lambda _: hidden_states[None]))
                decoder_output = build_packed_batch(tree.tokens[nodes], position_ids, attention).run_decoder(
                    decoder_adapter
                )
            return self._gather_answer_token_log_probs(
                decoder_output, ((starts + lengths)[:, None] + np.arange(-len(suffixes), 0)).ravel()
            )

        copy_indices = np.arange(len(rows) * vector_count)
        chunks = np.array_split(
            copy_indices, min(len(copy_indices), -(-vector_count * sum(map(len, copied_nodes)) // max_tokens))
        )
        log_probs = np.concatenate([run_copies(*np.divmod(chunk, vector_count)) for chunk in chunks])
        return log_probs.reshape(len(rows), vector_count, len(suffixes), -1)

    def _compute_with_native_cache(
        self, rows: list[int], bracket_ids: Sequence[int], max_tokens: int
    ) -> FloatArray:
        """Compute the result of `_compute_with_prefix_tree` for any causal model, by copying its KV cache."""
        decoder_adapter, use_cache = self.runtime.decoder_adapter, self.runtime.capabilities.supports_kv_cache

        def run_step(tokens: Sequence[int], batch_size: int, cache: CacheArguments, start: int = 0) -> Any:
            input_ids = torch.tensor([tokens] * batch_size, device=decoder_adapter.device)
            return run_decoder(decoder_adapter, input_ids, cache, start=start, use_cache=use_cache)

        def copy_cache(decoder_output: Any, batch_size: int | None = None) -> CacheArguments:
            """Copy the KV cache. If `batch_size` is given, repeat its single row that many times."""
            cache = copy.deepcopy(get_cache_arguments(decoder_output))
            if batch_size is not None:
                select_cache_rows(cache, [0] * batch_size, decoder_adapter.device)
            return cache

        log_prob_chunks = []
        for row in rows:
            prompt, positions = self.tokens[row], self.positions[row]
            # Some cache types cannot be extended by more than one token per forward pass.
            cached_token_count = len(prompt) - 1 if use_cache and min(positions) == len(prompt) - 1 else 0
            prefill_output = run_step(prompt[:cached_token_count], 1, {}) if cached_token_count else None
            # A cached token needs far less memory than the activations of a computed token.
            for chunk in self.vectors[row].split(
                max(1, (4 if cached_token_count else 1) * max_tokens // len(prompt))
            ):
                with apply_steering(
                    decoder_adapter,
                    self.layer,
                    chunk,
                    [position - cached_token_count for position in positions],
                ):
                    cache = copy_cache(prefill_output, len(chunk)) if prefill_output else {}
                    outputs = [run_step(prompt[cached_token_count:], len(chunk), cache, cached_token_count)]
                    if not use_cache:
                        outputs += [
                            run_step([*prompt, bracket_id], len(chunk), {}) for bracket_id in bracket_ids
                        ]
                if use_cache:
                    outputs += [
                        run_step([bracket_id], len(chunk), copy_cache(outputs[0]), len(prompt))
                        for bracket_id in bracket_ids
                    ]
                last_rows = [
                    np.arange(1, len(chunk) + 1) * output.last_hidden_state.shape[1] - 1 for output in outputs
                ]
                log_prob_chunks.append(
                    np.stack(list(map(self._gather_answer_token_log_probs, outputs, last_rows)), axis=1)
                )
        return np.concatenate(log_prob_chunks).reshape(
            len(rows), self.vectors.shape[1], 1 + len(bracket_ids), -1
        )

    def _gather_answer_token_log_probs(self, decoder_output: Any, rows: IntArray) -> FloatArray:
        """Return log-probabilities [row_count, len(answer_token_ids)] at `rows` of the flattened output."""
        answer_token_ids = self.answer_tokens.answer_token_ids
        context_rows = np.repeat(rows, len(answer_token_ids))
        target_tokens = np.tile(answer_token_ids, len(rows))
        return (
            compute_token_log_probs(self.runtime.decoder_adapter, decoder_output, context_rows, target_tokens)
            .reshape(len(rows), -1)
            .cpu()
            .numpy()
        )
