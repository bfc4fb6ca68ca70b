"""Forward passes over a prefix tree that collect hidden states and token log-probabilities."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from moralprobe.array_types import FloatArray, IntArray
from moralprobe.model.decoder_adapter import DecoderAdapter, StopForward, to_device
from moralprobe.model.prefill.batching import ForwardBatch, PackedBatcher, PaddedBatcher, TokenBudget
from moralprobe.model.prefix_tree import PrefixTree


@dataclass(frozen=True)
class ExtractionRequest:
    """The hidden states and log-probabilities to extract from a prefix tree.

    Hidden states are extracted for `nodes` at `layers`. The log-probability of `target_tokens[i]` is computed
    at `context_nodes[i]`.
    """

    nodes: IntArray
    layers: Sequence[int]
    context_nodes: IntArray
    target_tokens: IntArray
    output_indices: IntArray | None = None
    """The non-decreasing output row into which each of `nodes` is mean-pooled. None gives one row per node.
    """


def run_prefix_tree(
    decoder_adapter: DecoderAdapter,
    tree: PrefixTree,
    request: ExtractionRequest,
    *,
    share_prefixes: bool,
    token_budget: TokenBudget,
    on_progress: Callable[[int], None] | None = None,
) -> tuple[Tensor, FloatArray]:
    """Return float32 hidden states [row_count, layer_count, hidden_size] and log-probabilities [token_count].

    Each batch adds its partial sums to the pooled rows, so per-token hidden states are not kept between
    batches.
    """
    output_indices = (
        np.arange(len(request.nodes)) if request.output_indices is None else request.output_indices
    )
    pooled_counts = np.bincount(output_indices)
    remaining_counts = pooled_counts.copy()
    hidden_states = torch.zeros(
        len(pooled_counts), len(request.layers), decoder_adapter.hidden_size, dtype=torch.float32
    )
    log_probs = np.empty(len(request.target_tokens), dtype=np.float32)
    batcher = PackedBatcher(tree) if share_prefixes else PaddedBatcher(tree)
    state_index, context_index = _NodeIndex(request.nodes), _NodeIndex(request.context_nodes)

    def launch_batch(max_tokens: int) -> Callable[[], None]:
        """Enqueue a forward pass, and return a function that waits for its results and stores them."""
        batch = batcher.build_batch(max_tokens)
        node_indices, rows = state_index.find_entries(batch)
        target_indices, context_rows = context_index.find_entries(batch)
        batch_output_indices, counts = np.unique(output_indices[node_indices], return_counts=True)
        bags = rows[np.argsort(node_indices)], counts.cumsum() - counts
        results = _run_batch(
            decoder_adapter, batch, request, bags, context_rows, request.target_tokens[target_indices]
        )
        (state_sums, batch_log_probs), copy_events = _copy_to_host(*results)
        batcher.finish_batch(batch)

        def store_results() -> None:
            for event in copy_events:
                event.synchronize()
            if state_sums is not None:
                hidden_states.index_add_(0, torch.from_numpy(batch_output_indices), state_sums)
            if batch_log_probs is not None:
                log_probs[target_indices] = batch_log_probs.numpy()
            remaining_counts[batch_output_indices] -= counts
            if on_progress and (finished_count := int((remaining_counts[batch_output_indices] == 0).sum())):
                on_progress(finished_count)

        return store_results

    # Store the results of a batch after the next batch is enqueued, so that the GPU never waits for the host.
    store_previous = token_budget.run_with_retry(launch_batch)
    while batcher.remaining_node_count:
        store_current = token_budget.run_with_retry(launch_batch)
        store_previous()
        store_previous = store_current
    store_previous()
    if request.output_indices is not None:
        hidden_states /= torch.from_numpy(pooled_counts)[:, None, None]
    return hidden_states, log_probs


def compute_token_log_probs(
    decoder_adapter: DecoderAdapter, decoder_output: Any, rows: IntArray, tokens: IntArray
) -> Tensor:
    """Return the log-probability of `tokens[i]` at row `rows[i]` of the flattened `decoder_output`."""
    final_states = decoder_output.last_hidden_state.flatten(0, 1)
    unique_rows, inverse_indices = np.unique(rows, return_inverse=True)
    # Compute logits in chunks, since [row_count, vocab_size] could exhaust memory.
    chunk_size = max(64, (2**27 if final_states.is_cuda else 6 * 2**20) // decoder_adapter.vocab_size)
    index_chunks, log_prob_chunks = [], []
    for start in range(0, len(unique_rows), chunk_size):
        logits = decoder_adapter.compute_logits(
            decoder_output,
            final_states[to_device(unique_rows[start : start + chunk_size], final_states.device)],
        )
        (chunk_indices,) = np.nonzero((inverse_indices >= start) & (inverse_indices < start + chunk_size))
        logit_rows, token_ids = to_device(
            np.stack([inverse_indices[chunk_indices] - start, tokens[chunk_indices]]), logits.device
        )
        target_logits = logits.sub_(logits.amax(dim=1, keepdim=True))[logit_rows, token_ids]
        log_prob_chunks.append(target_logits - logits.exp_().sum(dim=1).log_()[logit_rows])
        index_chunks.append(chunk_indices)
    return torch.cat(log_prob_chunks)[
        to_device(np.argsort(np.concatenate(index_chunks)), log_prob_chunks[0].device)
    ]


class _NodeIndex:
    """A sorted index of `nodes`, which finds the entries that a batch computes without a linear scan."""

    def __init__(self, nodes: IntArray) -> None:
        self._order = np.argsort(nodes, kind="stable")
        self._sorted_nodes = nodes[self._order]

    def find_entries(self, batch: ForwardBatch) -> tuple[IntArray, IntArray]:
        """Return the indices of the entries that `batch` computes, and their rows in `batch`."""
        first_indices = np.searchsorted(self._sorted_nodes, batch.nodes)
        counts = np.searchsorted(self._sorted_nodes, batch.nodes, side="right") - first_indices
        sorted_indices = np.repeat(first_indices - (counts.cumsum() - counts), counts) + np.arange(
            counts.sum()
        )
        return self._order[sorted_indices], np.repeat(batch.rows, counts)


def _run_batch(
    decoder_adapter: DecoderAdapter,
    batch: ForwardBatch,
    request: ExtractionRequest,
    bags: tuple[IntArray, IntArray],
    context_rows: IntArray,
    target_tokens: IntArray,
) -> tuple[Tensor | None, Tensor | None]:
    """Return the hidden-state sum of each bag, and the log-probabilities of `target_tokens`.

    `bags` is the (indices, offsets) pair of `embedding_bag`. Its indices and `context_rows` are rows of the
    flattened `batch`.
    """
    state_rows, (rows, bag_offsets) = bags[0], (to_device(array, decoder_adapter.device) for array in bags)
    sums_by_layer: dict[int, Tensor] = {}
    # This depends on `request`, not on `batch`: a later batch may need this one's KV cache at every layer.
    last_layer = (
        len(decoder_adapter.decoder_layers) if len(request.target_tokens) else max(request.layers, default=0)
    )

    def accumulate_states(layer: int, hidden_states: Tensor) -> None:
        flat_states, device = hidden_states.flatten(0, 1).float(), hidden_states.device
        sums = functional.embedding_bag(rows.to(device), flat_states, bag_offsets.to(device), mode="sum")
        sums_by_layer[layer] = sums.to(rows.device)

    def stop_forward(_: Tensor) -> None:
        raise StopForward

    state_sums = log_probs = None
    with ExitStack() as stack, suppress(StopForward):
        for layer in set(request.layers):
            stack.enter_context(decoder_adapter.hook_layer(layer, partial(accumulate_states, layer)))
        if not len(target_tokens):
            stack.enter_context(decoder_adapter.hook_layer(last_layer, stop_forward))
        if batch.attention and last_layer:
            last_mlp = decoder_adapter.decoder_layers[last_layer - 1].get_submodule("mlp")
            _restrict_mlp_to_rows(stack, last_mlp, np.union1d(state_rows, context_rows))
        log_probs = compute_token_log_probs(
            decoder_adapter, batch.run_decoder(decoder_adapter), context_rows, target_tokens
        )
    if sums_by_layer:
        state_sums = torch.stack([sums_by_layer[layer] for layer in request.layers], dim=1)
    return state_sums, log_probs


def _restrict_mlp_to_rows(stack: ExitStack, mlp: nn.Module, rows: IntArray) -> None:
    """Run the last executed layer's `mlp` on `rows` only, since no later layer uses its other outputs."""
    rows = rows if len(rows) else np.arange(1)
    input_and_rows: list[Tensor] = []

    def gather_rows(_: nn.Module, args: tuple[Tensor]) -> Tensor:
        input_and_rows[:] = args[0], to_device(rows, args[0].device)
        return args[0][:, input_and_rows[1]]

    def scatter_rows(module: nn.Module, args: Any, output: Any) -> Any:
        if isinstance(output, tuple):  # gpt-oss also returns its router scores.
            return scatter_rows(module, args, output[0]), *output[1:]
        return output.new_zeros(input_and_rows[0].shape).index_copy_(
            1, input_and_rows[1].to(output.device), output
        )

    stack.enter_context(mlp.register_forward_pre_hook(gather_rows))
    stack.enter_context(mlp.register_forward_hook(scatter_rows))


def _copy_to_host(*tensors: Tensor | None) -> tuple[list[Tensor | None], list[Any]]:
    """Start asynchronous copies of `tensors` to the CPU. Return the copies and their CUDA events."""
    copies = [None if tensor is None else tensor.to("cpu", non_blocking=tensor.is_cuda) for tensor in tensors]
    devices = {tensor.device for tensor in tensors if tensor is not None and tensor.is_cuda}
    return copies, [torch.cuda.current_stream(device).record_event() for device in devices]
