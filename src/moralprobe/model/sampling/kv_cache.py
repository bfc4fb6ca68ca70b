"""Contiguous and paged KV caches, with their attention functions.

A forward pass is described by segments whose `key_indices` are KV cache slots. The slots of a segment's own
tokens come last.
"""

import math
import mmap
from collections.abc import Callable, Sequence
from functools import cache
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from moralprobe.array_types import IntArray
from moralprobe.model.attention import (
    AttentionSegment,
    KeyValueCache,
    PackedAttention,
)
from moralprobe.model.attention_math import compute_attention_weights
from moralprobe.model.decoder_adapter import to_device
from moralprobe.model.sampling.block_allocator import BLOCK_SIZE, BlockAllocator

AttentionFunction = Callable[..., tuple[Tensor, None]]


class ContiguousKVCache:
    """A [slot_count, num_kv_heads, head_dim] cache that is gathered per segment. For any device and dtype."""

    def __init__(self, block_allocator: BlockAllocator, max_batch_tokens: int) -> None:
        self._block_allocator, self._row_count = block_allocator, block_allocator.capacity + max_batch_tokens
        self._kv_cache: KeyValueCache = {}

    def build_attention(self, segments: Sequence[AttentionSegment], slots: IntArray) -> AttentionFunction:
        """Return the attention function for a forward pass that writes its keys and values to `slots`."""
        block_allocator = self._block_allocator
        attend = _build_packed_attention(
            segments,
            lambda cached_slots: cached_slots,
            block_allocator.position_ids,
            block_allocator.position_ids[slots],
            {},
        )
        get_device_slots = cache(lambda device: to_device(slots, device))

        def write_to_cache(cache_tensor: Tensor, new_states: Tensor) -> Tensor:
            new_states = new_states[0].transpose(0, 1)
            cache_tensor.index_copy_(0, get_device_slots(cache_tensor.device), new_states)
            # Copying the batch to spare rows after the slots avoids concatenating it with the cache.
            cache_tensor[block_allocator.capacity : block_allocator.capacity + len(slots)] = new_states
            return cache_tensor.transpose(0, 1)[None]

        def store_and_attend(
            module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
        ) -> tuple[Tensor, None]:
            if module not in self._kv_cache:
                self._kv_cache[module] = self._allocate_tensor(key), self._allocate_tensor(value)
            keys, values = self._kv_cache[module]
            return attend(
                module, query, write_to_cache(keys, key), write_to_cache(values, value), *args, **kwargs
            )

        return store_and_attend

    def _allocate_tensor(self, new_states: Tensor) -> Tensor:
        return new_states.new_empty(self._row_count, new_states.shape[1], new_states.shape[3])


class PagedKVCache:
    """A block-structured KV cache that attention reads in place, for float32 on a CPU.

    Keys are [block_count, num_kv_heads, head_dim, BLOCK_SIZE], and values are [block_count, num_kv_heads,
    BLOCK_SIZE, head_dim]. On a CPU, gathering the keys of a long sequence costs more than all of the model's
    matmuls. In this layout, both the scores and the output are weighted sums of rows, which `embedding_bag`
    computes at memory bandwidth.
    """

    def __init__(self, block_allocator: BlockAllocator) -> None:
        self._block_allocator = block_allocator
        self._kv_cache: KeyValueCache = {}

    def build_attention(self, segments: Sequence[AttentionSegment], slots: IntArray) -> AttentionFunction:
        """Return the attention function for a forward pass that writes its keys and values to `slots`."""
        decode_segments = list(takewhile(lambda segment: segment.query_count == 1, segments))
        decode_count, position_ids = len(decode_segments), self._block_allocator.position_ids
        get_paged_attention = cache(lambda *shape: _PagedAttention(decode_segments, *shape))
        write_indices = _to_block_indices(slots)
        gathered_kv_cache: KeyValueCache = {}
        if prefill_segments := segments[decode_count:]:
            cached_slots = np.unique(
                np.concatenate([segment.key_indices[: -segment.query_count] for segment in prefill_segments])
            )
            attend = _build_packed_attention(
                prefill_segments,
                cached_slots.searchsorted,
                position_ids[cached_slots],
                position_ids[slots[decode_count:]],
                gathered_kv_cache,
            )
            gather_indices = _to_block_indices(cached_slots)

        def store_and_attend(
            module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
        ) -> tuple[Tensor, None]:
            keys, values = self._get_layer_cache(module, key, value)
            slot_views = keys.permute(0, 3, 1, 2), values.transpose(1, 2)
            slot_views[0][write_indices] = key[0].transpose(0, 1)
            slot_views[1][write_indices] = value[0].transpose(0, 1)
            outputs = []
            if decode_segments:
                paged_attention = get_paged_attention(
                    query.shape[1], *keys.shape[1:3], kwargs.get("sliding_window")
                )
                queries = query[0, :, :decode_count].transpose(0, 1)
                outputs.append(
                    paged_attention(queries, keys, values, *map(kwargs.get, ("scaling", "softcap", "s_aux")))
                )
            if prefill_segments:
                gathered_kv_cache[module] = slot_views[0][gather_indices], slot_views[1][gather_indices]
                prefill_tensors = (tensor[:, :, decode_count:] for tensor in (query, key, value))
                outputs.append(attend(module, *prefill_tensors, *args, **kwargs)[0][0])
                gathered_kv_cache.clear()
            return torch.cat(outputs)[None], None

        return store_and_attend

    def _get_layer_cache(self, module: nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        if module not in self._kv_cache:
            block_count, num_kv_heads = self._block_allocator.capacity // BLOCK_SIZE, key.shape[1]
            self._kv_cache[module] = (
                _allocate_mmap_tensor(block_count, num_kv_heads, key.shape[3], BLOCK_SIZE),
                _allocate_mmap_tensor(block_count, num_kv_heads, BLOCK_SIZE, value.shape[3]),
            )
        return self._kv_cache[module]


def _allocate_mmap_tensor(*shape: int) -> Tensor:
    """Allocate a float32 tensor with mmap, so that freeing it releases memory without heap fragmentation."""
    buffer = mmap.mmap(-1, 4 * math.prod(shape), access=mmap.ACCESS_COPY)
    return torch.frombuffer(buffer, dtype=torch.float32).view(shape)


class _PagedAttention:
    """Single-query attention over KV cache blocks. The indices are built once and shared by all layers."""

    def __init__(
        self,
        segments: Sequence[AttentionSegment],
        num_heads: int,
        num_kv_heads: int,
        head_dim: int,
        window: int | None,
    ) -> None:
        visible_slots = [
            segment.key_indices[-window:] if window else segment.key_indices for segment in segments
        ]
        slots = np.concatenate(visible_slots)
        segment_ids = np.repeat(
            np.arange(len(visible_slots)), [len(segment_slots) for segment_slots in visible_slots]
        )
        # The block table has one row per segment, padded with -1 to the maximum block count.
        block_start_mask = (np.diff(slots // BLOCK_SIZE, prepend=-1) != 0) | (
            np.diff(segment_ids, prepend=-1) != 0
        )
        block_counts = np.bincount(segment_ids[block_start_mask])
        columns = block_start_mask.cumsum() - 1 - (block_counts.cumsum() - block_counts)[segment_ids]
        block_table = np.full((len(visible_slots), block_counts.max()), -1, dtype=np.int32)
        block_table[segment_ids, columns] = slots // BLOCK_SIZE
        padding_mask = np.ones((*block_table.shape, BLOCK_SIZE), dtype=bool)
        padding_mask[segment_ids, columns, slots % BLOCK_SIZE] = False

        # One item per (token, query head, block).
        used_mask = (block_table >= 0)[:, None].repeat(num_heads, axis=1)
        token, head, column = used_mask.nonzero()
        head_block_ids = (
            block_table[token, column] * num_kv_heads + head // (num_heads // num_kv_heads)
        ).astype(np.int32)[:, None]
        # An uninitialized slot may hold NaN, which a zero weight does not cancel. Read a valid slot instead.
        offsets = np.where(
            padding_mask, padding_mask.argmin(axis=2)[..., None], np.arange(BLOCK_SIZE)
        ).astype(np.int32)
        self._padding_mask = torch.from_numpy(padding_mask).view(len(visible_slots), 1, -1)
        self._query_indices = torch.from_numpy(token * num_heads + head)
        self._item_indices = torch.from_numpy(np.flatnonzero(used_mask))
        key_rows = np.add(head_block_ids * head_dim, np.arange(head_dim), dtype=np.int32)
        self._key_bags = _build_bags(key_rows, used_mask * head_dim)
        self._value_bags = _build_bags(
            head_block_ids * BLOCK_SIZE + offsets[token, column], used_mask.sum(axis=2) * BLOCK_SIZE
        )

    def __call__(
        self,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        scaling: float | None,
        softcap: float | None,
        sinks: Tensor | None,
    ) -> Tensor:
        """Return the attention output [token_count, num_heads, head_dim], the shape of `query`."""
        token_count, num_heads, head_dim = query.shape
        scaled_query = (query * (head_dim**-0.5 if scaling is None else scaling)).reshape(-1, head_dim)
        scores = _compute_weighted_sums(
            keys, self._key_bags, scaled_query.index_select(0, self._query_indices)
        )
        if softcap is not None:
            scores.div_(softcap).tanh_().mul_(softcap)
        scores = scores.view(token_count, num_heads, -1).masked_fill_(self._padding_mask, -torch.inf)
        weights = (
            compute_attention_weights(scores, sinks).view(-1, BLOCK_SIZE).index_select(0, self._item_indices)
        )
        return _compute_weighted_sums(values, self._value_bags, weights).view(token_count, num_heads, -1)


def _build_bags(rows: IntArray, sizes: IntArray) -> tuple[Tensor, Tensor]:
    return torch.from_numpy(rows.ravel()), torch.from_numpy(np.append(0, sizes.cumsum()).astype(np.int32))


def _compute_weighted_sums(table: Tensor, bags: tuple[Tensor, Tensor], weights: Tensor) -> Tensor:
    rows, offsets = bags
    return functional.embedding_bag(
        rows,
        table.flatten(0, -2),
        offsets,
        mode="sum",
        per_sample_weights=weights.view(-1),
        include_last_offset=True,
    )


def _to_block_indices(slots: IntArray) -> tuple[Tensor, Tensor]:
    return torch.from_numpy(slots // BLOCK_SIZE), torch.from_numpy(slots % BLOCK_SIZE)


def _build_packed_attention(
    segments: Sequence[AttentionSegment],
    get_cache_indices: Callable[[IntArray], IntArray],
    cached_position_ids: IntArray,
    position_ids: IntArray,
    kv_cache: KeyValueCache,
) -> AttentionFunction:
    """Build a `PackedAttention` from `segments`, whose `key_indices` are slots.

    `PackedAttention` indexes the cached tokens first and then the batch. `get_cache_indices` maps slots to
    the indices of cached tokens.
    """
    reindexed_segments, start = [], len(cached_position_ids)
    for segment in segments:
        query_indices = np.arange(start, start := start + segment.query_count)
        reindexed_segments.append(
            AttentionSegment(
                np.concatenate(
                    [get_cache_indices(segment.key_indices[: -segment.query_count]), query_indices]
                ),
                segment.query_count,
            )
        )
    return PackedAttention(
        reindexed_segments, np.concatenate([cached_position_ids, position_ids]), kv_cache, np.arange(0)
    )
