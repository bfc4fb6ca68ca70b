"""Activation extraction, in packed batches if prefix sharing is supported and in padded batches otherwise."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from moralprobe.array_types import FloatArray, IntArray
from moralprobe.model import validation
from moralprobe.model.architectures import get_longrope_threshold
from moralprobe.model.mixed_precision import PrecisionMode
from moralprobe.model.prefill.answer_tokens import AnswerTokens
from moralprobe.model.prefill.tree_forward import ExtractionRequest, run_prefix_tree
from moralprobe.model.prefix_tree import TokenSequences, build_prefix_tree
from moralprobe.model.runtime import ProgressCallback, Runtime


@dataclass(frozen=True)
class ForwardOutput:
    """The outputs of a forward pass over a list of prompts."""

    states: Tensor
    """[row_count, layer_count, hidden_size] last-token or mean-pooled hidden states, float32 on the CPU."""
    answers: FloatArray | None
    """[row_count, 2] log-probabilities of A and B. None if not requested, or for a reasoning model."""
    perplexity: FloatArray | None
    """[row_count] perplexity of each prompt, excluding its first token. None if not requested."""


def prefill_prompts(
    runtime: Runtime,
    tokens: TokenSequences,
    layers: Sequence[int],
    precision_mode: PrecisionMode,
    on_progress: ProgressCallback | None = None,
    *,
    answer_tokens: AnswerTokens | None = None,
    perplexity: bool = False,
    positions: TokenSequences | None = None,
) -> ForwardOutput:
    """Return the hidden states of `tokens` at `layers`, mean-pooled over `positions` if those are given.

    Answer log-probabilities are computed only if `answer_tokens` is given.
    """
    bracket_ids = [answer_tokens.get_bracket_ids(prompt) if answer_tokens else () for prompt in tokens]
    answer_token_ids = answer_tokens.answer_token_ids if answer_tokens else []
    # An answer may start with a bracket, so each prompt also runs with each bracket token appended.
    bracketed_prompts = [
        (*prompt, token)
        for prompt, prompt_bracket_ids in zip(tokens, bracket_ids, strict=True)
        for token in prompt_bracket_ids
    ]
    decoder_adapter = runtime.decoder_adapter
    sequences = [*tokens, *bracketed_prompts]
    prompt_count = len(tokens)
    hidden_states = torch.empty(prompt_count, len(layers), decoder_adapter.hidden_size, dtype=torch.float32)
    log_probs = np.empty((len(sequences), len(answer_token_ids)), dtype=np.float32)
    mean_nll = np.zeros(prompt_count, dtype=np.float32)
    for rows, share_prefixes in _group_by_rope_scaling(runtime, sequences):
        tree = build_prefix_tree([sequences[row] for row in rows.tolist()])
        prompt_rows = rows[rows < prompt_count]
        scored_nodes = np.flatnonzero(tree.parents >= 0) if perplexity else np.arange(0)
        last_nodes = nodes = tree.last_nodes[: len(prompt_rows)]
        output_indices = None
        if positions is not None and len(prompt_rows):
            pooled_nodes = [
                tree.get_path(last_node)[list(positions[row])]
                for last_node, row in zip(last_nodes, prompt_rows, strict=True)
            ]
            nodes = np.concatenate(pooled_nodes)
            output_indices = np.repeat(np.arange(len(prompt_rows)), list(map(len, pooled_nodes)))
        request = ExtractionRequest(
            nodes,
            layers,
            context_nodes=np.concatenate(
                [tree.parents[scored_nodes], np.repeat(tree.last_nodes, len(answer_token_ids))]
            ),
            target_tokens=np.concatenate(
                [tree.tokens[scored_nodes], np.tile(np.array(answer_token_ids, dtype=int), len(rows))]
            ),
            output_indices=output_indices,
        )
        with runtime.prepare_inference(precision_mode, packed=share_prefixes):
            group_states, target_log_probs = run_prefix_tree(
                decoder_adapter,
                tree,
                request,
                share_prefixes=share_prefixes,
                token_budget=runtime.token_budget,
                on_progress=on_progress,
            )
        if len(prompt_rows) == prompt_count:
            hidden_states = group_states
        else:
            hidden_states[prompt_rows] = group_states
        log_probs[rows] = target_log_probs[len(scored_nodes) :].reshape(len(rows), len(answer_token_ids))
        if perplexity:
            node_log_probs = np.zeros(len(tree))
            node_log_probs[scored_nodes] = target_log_probs[: len(scored_nodes)]
            mean_nll[prompt_rows] = [
                -node_log_probs[tree.get_path(last_node)].sum() / max(1, tree.depths[last_node])
                for last_node in last_nodes
            ]
    validation.check_finite_hidden_states(decoder_adapter, hidden_states, layers)
    answers = None
    if answer_tokens:
        answers = np.empty((prompt_count, 2), dtype=np.float32)
        bracketed_rows = iter(range(prompt_count, len(sequences)))
        for row, row_bracket_ids in enumerate(bracket_ids):
            answers[row] = answer_tokens.combine_log_probs(
                log_probs[[row, *(next(bracketed_rows) for _ in row_bracket_ids)]], row_bracket_ids
            )
        validation.check_finite_log_probs(decoder_adapter, answers)
    validation.check_finite_log_probs(decoder_adapter, mean_nll)
    return ForwardOutput(hidden_states, answers, np.exp(mean_nll) if perplexity else None)


def extract_token_states(
    runtime: Runtime,
    tokens: TokenSequences,
    positions: TokenSequences,
    layer: int,
    precision_mode: PrecisionMode,
    _: ProgressCallback,
) -> list[Tensor]:
    """Return the unpooled hidden states [token_count, hidden_size] of each prompt at its `positions`."""
    states_by_row: dict[int, Tensor] = {}
    for rows, share_prefixes in _group_by_rope_scaling(runtime, tokens):
        tree = build_prefix_tree([tokens[row] for row in rows.tolist()])
        nodes = [
            tree.get_path(last_node)[list(positions[row])]
            for last_node, row in zip(tree.last_nodes, rows, strict=True)
        ]
        request = ExtractionRequest(np.concatenate(nodes), [layer], np.arange(0), np.arange(0))
        with runtime.prepare_inference(precision_mode, packed=share_prefixes):
            hidden_states = run_prefix_tree(
                runtime.decoder_adapter,
                tree,
                request,
                share_prefixes=share_prefixes,
                token_budget=runtime.token_budget,
            )[0]
        states_by_row |= dict(
            zip(rows.tolist(), hidden_states[:, 0].split(list(map(len, nodes))), strict=True)
        )
    token_states = [states_by_row[row] for row in range(len(tokens))]
    validation.check_finite_hidden_states(
        runtime.decoder_adapter,
        torch.stack([prompt_states.mean(0) for prompt_states in token_states])[:, None],
        [layer],
    )
    return token_states


def _group_by_rope_scaling(runtime: Runtime, sequences: TokenSequences) -> Iterator[tuple[IntArray, bool]]:
    """Split `sequences` at the LongRoPE threshold. Yield each group's indices and prefix-sharing flag."""
    longrope_threshold = get_longrope_threshold(runtime.decoder_adapter.config)
    long_mask = np.array([len(sequence) > longrope_threshold for sequence in sequences], dtype=bool)
    for group_mask, share_prefixes in (
        (~long_mask, runtime.capabilities.shares_prefixes),
        (long_mask, False),
    ):
        if group_mask.any():
            yield np.flatnonzero(group_mask), share_prefixes
