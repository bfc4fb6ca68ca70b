"""Batching of a prefix tree into forward passes: packed batches of nodes, or padded batches of paths."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from moralprobe.array_types import IntArray
from moralprobe.errors import InputError
from moralprobe.model.architectures import get_layer_configs
from moralprobe.model.attention import (
    AttentionSegment,
    KeyValueCache,
    PackedAttention,
    use_attention_function,
)
from moralprobe.model.decoder_adapter import DecoderAdapter, to_device
from moralprobe.model.prefix_tree import PrefixTree

logger = logging.getLogger(__name__)

# Splitting a long chain into segments skips most of the masked half of its causal attention matrix.
_MAX_SEGMENT_LENGTH = 128
_MIN_TOKEN_BUDGET = 16


@dataclass(frozen=True)
class ForwardBatch:
    """The inputs of one decoder call."""

    inputs: dict[str, IntArray]
    nodes: IntArray
    """The tree nodes whose results are taken from this batch. Each node belongs to exactly one batch."""
    rows: IntArray
    """The index of each of `nodes` in the flattened inputs."""
    attention: PackedAttention | None = None

    def run_decoder(self, decoder_adapter: DecoderAdapter) -> Any:
        """Run the decoder on `inputs`, with `attention` as its attention function if that is set."""
        inputs = {name: to_device(array, decoder_adapter.device) for name, array in self.inputs.items()}
        if self.attention is None:
            return decoder_adapter.decoder(**inputs, use_cache=False)
        with use_attention_function(decoder_adapter, self.attention):
            return decoder_adapter.decoder(**inputs, use_cache=False)


def build_packed_batch(
    tokens: IntArray, position_ids: IntArray, attention: PackedAttention, first_node: int = 0
) -> ForwardBatch:
    """Return a batch of one unpadded row of `tokens`, whose node indices start at `first_node`."""
    rows = np.arange(len(tokens))
    return ForwardBatch(
        {"input_ids": tokens[None], "position_ids": position_ids[None]}, first_node + rows, rows, attention
    )


def pack_tree_nodes(
    tree: PrefixTree, nodes: range, kv_cache: KeyValueCache, retained_nodes: IntArray
) -> ForwardBatch:
    """Build the packed batch of `nodes`.

    `kv_cache` holds the ancestors of the first node. The keys and values of `retained_nodes` are kept for the
    next batch.
    """
    start, stop = nodes.start, nodes.stop
    cached_token_count = int(tree.depths[start])

    def get_key_indices(path: IntArray) -> IntArray:
        # In depth-first order, any ancestor before `start` is also an ancestor of `start`.
        return np.where(path < start, tree.depths[path], path - start + cached_token_count)

    segments = []
    for chain in tree.split_into_chains(start, stop):
        key_indices = get_key_indices(tree.get_path(chain[-1]))
        for offset in range(0, len(chain), _MAX_SEGMENT_LENGTH):
            query_count = min(_MAX_SEGMENT_LENGTH, len(chain) - offset)
            segments.append(
                AttentionSegment(
                    key_indices[: len(key_indices) - len(chain) + offset + query_count], query_count
                )
            )
    position_ids = tree.depths[start:stop]
    attention = PackedAttention(
        segments,
        np.concatenate([np.arange(cached_token_count), position_ids]),
        kv_cache,
        get_key_indices(retained_nodes),
    )
    return build_packed_batch(tree.tokens[start:stop], position_ids, attention, start)


class PackedBatcher:
    """Computes every node once, passing the KV cache that the next batch needs from batch to batch."""

    def __init__(self, tree: PrefixTree) -> None:
        self._tree = tree
        self._kv_cache: KeyValueCache = {}
        self.remaining_node_count = len(tree)

    def build_batch(self, max_tokens: int) -> ForwardBatch:
        """Return the next batch, of at most `max_tokens` tokens."""
        tree = self._tree
        start = len(tree) - self.remaining_node_count
        stop = min(start + max_tokens, len(tree))
        retained_nodes = tree.get_path(tree.parents[stop] if stop < len(tree) else -1)
        return pack_tree_nodes(tree, range(start, stop), self._kv_cache, retained_nodes)

    def finish_batch(self, batch: ForwardBatch) -> None:
        """Mark the nodes of `batch` as computed, and keep its retained KV cache."""
        self.remaining_node_count -= len(batch.nodes)
        self._kv_cache = batch.attention.retained_kv_cache if batch.attention else {}


class PaddedBatcher:
    """Computes the full path to every leaf, longest first. It is correct for any causal model."""

    def __init__(self, tree: PrefixTree) -> None:
        self._tree = tree
        self._chains = sorted(tree.split_into_chains(0, len(tree)), key=lambda chain: tree.depths[chain[-1]])
        self.remaining_node_count = len(tree)

    def build_batch(self, max_tokens: int) -> ForwardBatch:
        """Return the next batch, of at most `max_tokens` tokens, or of one path if that is longer."""
        tree = self._tree
        length = int(tree.depths[self._chains[-1][-1]]) + 1
        chains = self._chains[-max(1, max_tokens // length) :]
        # Right padding shifts no position, and the causal mask hides it from all real tokens.
        tokens = np.zeros((len(chains), length), dtype=np.int64)
        for row, chain in enumerate(chains):
            path = tree.get_path(chain[-1])
            tokens[row, : len(path)] = tree.tokens[path]
        nodes = np.concatenate(chains)
        rows = (
            np.repeat(np.arange(len(chains)) * length, [len(chain) for chain in chains]) + tree.depths[nodes]
        )
        return ForwardBatch({"input_ids": tokens, "attention_mask": np.ones_like(tokens)}, nodes, rows)

    def finish_batch(self, batch: ForwardBatch) -> None:
        """Mark the paths of `batch` as computed."""
        self.remaining_node_count -= len(batch.nodes)
        del self._chains[-len(batch.inputs["input_ids"]) :]


class TokenBudget:
    """The maximum token count of one forward pass."""

    def __init__(self, decoder_adapter: DecoderAdapter) -> None:
        self.max_tokens = _estimate_token_budget(decoder_adapter)

    def run_with_retry[T](self, run_batch: Callable[[int], T]) -> T:
        """Return `run_batch(max_tokens)`. After each out-of-memory error, halve `max_tokens` permanently."""
        while True:
            try:
                return run_batch(self.max_tokens)
            except torch.OutOfMemoryError:
                if self.max_tokens <= _MIN_TOKEN_BUDGET:
                    raise InputError(
                        f"The device is out of memory even at a token budget of {self.max_tokens}. Free "
                        "device memory, or choose a smaller model or dtype, or another device."
                    ) from None
            logger.info(
                "Out of memory: reduced the token budget from %d to %d tokens per forward pass.",
                self.max_tokens,
                self.max_tokens // 2,
            )
            self.max_tokens //= 2
            # The tensors of the failed batch are released only after the `except` block exits.
            torch.cuda.empty_cache()


def _estimate_token_budget(decoder_adapter: DecoderAdapter) -> int:
    device = decoder_adapter.device
    if device.type != "cuda":
        # 1024 tokens keep the activations in the CPU cache. Offloading needs more to amortize weight loading.
        return 8192 if decoder_adapter.is_offloaded else 1024
    intermediate_sizes = (
        getattr(layer_config, "intermediate_size", None)
        for layer_config in get_layer_configs(decoder_adapter.config)
    )
    intermediate_size = max(
        int(np.max(size or 4 * decoder_adapter.hidden_size)) for size in intermediate_sizes
    )
    bytes_per_token = (
        4 * intermediate_size * decoder_adapter.dtype.itemsize
        + 16 * decoder_adapter.hidden_size * torch.float32.itemsize
    )
    free_bytes = (
        torch.cuda.mem_get_info(device)[0]
        + torch.cuda.memory_reserved(device)
        - torch.cuda.memory_allocated(device)
    )
    # Copying a weight to the GPU takes about as long as its matmul with 30,000 tokens.
    target_token_count = 2**18 if decoder_adapter.is_offloaded else 2**14
    return max(256, min(target_token_count, int(0.7 * free_bytes / bytes_per_token) // 256 * 256))
