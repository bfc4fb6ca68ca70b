"""Attention over a packed batch: one unpadded row in which each token attends only to its own prefix."""

import logging
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from moralprobe.array_types import BoolArray, IntArray
from moralprobe.model import patches
from moralprobe.model.attention_math import compute_attention
from moralprobe.model.decoder_adapter import DecoderAdapter, to_device
from moralprobe.model.devices import get_dtype_name
from moralprobe.model.matmul import HALF_DTYPES
from moralprobe.model.mixed_precision import PrecisionMode, get_precision_mode
from moralprobe.model.numerics import matches_reference

logger = logging.getLogger(__name__)

KeyValueCache = dict[nn.Module, tuple[Tensor, Tensor]]
"""The keys and values [token_count, num_kv_heads, head_dim] of each attention module."""


def use_attention_function(
    decoder_adapter: DecoderAdapter, attention_function: Callable[..., Any]
) -> AbstractContextManager[None]:
    """Patch the model to call `attention_function` with queries, keys and values of one dtype.

    MIXED mode computes attention in float16 for any weight dtype. Keys with a bias stay in float32 until
    `_center_and_downcast` centers them.
    """
    precision_mode = get_precision_mode()
    if precision_mode is PrecisionMode.NATIVE:
        return patches.replace_attention(decoder_adapter.config_modules, attention_function)
    dtype = (
        torch.float16
        if precision_mode is PrecisionMode.MIXED and not decoder_adapter.has_key_bias
        else torch.float32
    )

    def cast_and_attend(
        module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        return attention_function(module, query.to(dtype), key.to(dtype), value.to(dtype), *args, **kwargs)

    return patches.replace_attention(decoder_adapter.config_modules, cast_and_attend)


@dataclass(frozen=True)
class AttentionSegment:
    """Consecutive queries of a packed batch, and their keys: the ancestors, then the segment's own tokens."""

    key_indices: IntArray
    """Indices into the concatenation of the cached tokens and the packed batch."""
    query_count: int
    visibility_mask: BoolArray | None = None
    """[query_count, query_count] mask within the segment, in addition to the causal mask. None allows all."""


@dataclass(frozen=True)
class _Bucket:
    """Segments of similar shape, padded to a common shape."""

    query_indices: Tensor
    key_indices: Tensor
    mask: Tensor


class PackedAttention:
    """The attention function for one forward pass. `segments` cover the packed batch in order.

    `position_ids` holds the positions of the tokens in `kv_cache`, then those of the batch. The keys and
    values at `retained_indices` are stored in `retained_kv_cache` for a later forward pass.
    """

    def __init__(
        self,
        segments: Sequence[AttentionSegment],
        position_ids: IntArray,
        kv_cache: KeyValueCache,
        retained_indices: IntArray,
    ) -> None:
        self._segments = segments
        self._position_ids = position_ids
        self._kv_cache = kv_cache
        self._retained_indices = retained_indices
        self._is_causal_only = all(segment.visibility_mask is None for segment in segments)
        self._max_position = int(position_ids.max())
        self._layout_cache: dict[tuple[Any, ...], Any] = {}
        self.retained_kv_cache: KeyValueCache = {}

    def __call__(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: None,
        *,
        scaling: float | None = None,
        sliding_window: int | None = None,
        softcap: float | None = None,
        s_aux: Tensor | None = None,
        **_: Any,
    ) -> tuple[Tensor, None]:
        query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
        if module in self._kv_cache:
            cached_key, cached_value = self._kv_cache[module]
            key, value = torch.cat([cached_key, key]), torch.cat([cached_value, value])
        if len(self._retained_indices):
            retained_indices = self._get_cached_layout(self._copy_retained_indices, key.device)
            self.retained_kv_cache[module] = (
                key.index_select(0, retained_indices),
                value.index_select(0, retained_indices),
            )
        window = sliding_window if sliding_window and sliding_window <= self._max_position else None
        scale = query.shape[-1] ** -0.5 if scaling is None else scaling
        # Key centering and the fused kernel both require a softmax without soft-capping or sinks.
        is_standard_softmax = softcap is None and s_aux is None
        if (
            value.dtype == torch.float32
            and is_standard_softmax
            and get_precision_mode() is PrecisionMode.MIXED
        ):
            query = query.half()
        kernel_signature = query.device, query.dtype, query.shape[1], *key.shape[1:]
        if (
            self._is_causal_only
            and is_standard_softmax
            and _is_flash_available(query)
            and _check_flash_attention(*kernel_signature)
        ):
            return self._compute_flash_attention(query, key, value, scale, window)[None], None
        return self._compute_bucketed_attention(query, key, value, scale, window, softcap, s_aux)[None], None

    def _get_cached_layout(self, build: Callable[..., Any], *args: Any) -> Any:
        """Memoize `build(*args)`, so that all decoder layers share the indices and masks."""
        cache_key = (build.__name__, *args)
        if cache_key not in self._layout_cache:
            self._layout_cache[cache_key] = build(*args)
        return self._layout_cache[cache_key]

    def _copy_retained_indices(self, device: torch.device) -> Tensor:
        return to_device(self._retained_indices, device)

    def _compute_flash_attention(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        """Compute all segments in one variable-length flash attention call, without padding."""
        key_indices, first_key_indices, *varlen_arguments = self._get_cached_layout(
            self._build_flash_layout, query.device
        )
        key, value = key.index_select(0, key_indices), value.index_select(0, key_indices)
        if key.dtype != query.dtype:
            key, value = _center_and_downcast(key, key.index_select(0, first_key_indices), value, query.dtype)
        return patches.run_flash_attention(query, key, value, varlen_arguments, scale, window)

    def _build_flash_layout(self, device: torch.device) -> tuple[Any, ...]:
        lengths = np.array(
            [(0, 0), *((segment.query_count, len(segment.key_indices)) for segment in self._segments)]
        ).T
        key_indices = np.concatenate([segment.key_indices for segment in self._segments])
        cu_seqlens = to_device(lengths.cumsum(axis=1).astype(np.int32), device)
        first_key_indices = to_device(np.repeat(lengths[1].cumsum()[:-1], lengths[1, 1:]), device)
        return (
            to_device(key_indices, device),
            first_key_indices,
            cu_seqlens[0],
            cu_seqlens[1],
            *lengths.max(axis=1).tolist(),
        )

    def _compute_bucketed_attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        buckets, output_indices = self._get_cached_layout(
            self._build_buckets, query.device, query.dtype, window
        )
        outputs = []
        for bucket in buckets:
            queries, keys, values = [
                tensor.index_select(0, index).unflatten(0, (len(bucket.mask), -1)).transpose(1, 2)
                for tensor, index in (
                    (query, bucket.query_indices),
                    (key, bucket.key_indices),
                    (value, bucket.key_indices),
                )
            ]
            if keys.dtype != queries.dtype:
                keys, values = _center_and_downcast(keys, keys[:, :, :1], values, queries.dtype)
            output = compute_attention(queries, keys, values, bucket.mask, scale, softcap, sinks)
            outputs.append(output.transpose(1, 2).flatten(0, 1))
        return torch.cat(outputs).index_select(0, output_indices)

    def _build_buckets(
        self, device: torch.device, dtype: torch.dtype, window: int | None
    ) -> tuple[list[_Bucket], Tensor]:
        """Return the buckets, and the index of each token of the batch in their concatenated outputs."""
        cached_token_count = len(self._position_ids) - sum(segment.query_count for segment in self._segments)
        output_indices = np.empty(len(self._position_ids) - cached_token_count, dtype=np.int64)
        buckets, output_offset = [], 0
        for segments in _group_segments_by_shape(self._segments):
            # The kernels are fastest when the key count is a multiple of 16.
            padded_key_count = -(-max(len(segment.key_indices) for segment in segments) // 16) * 16
            shape = len(segments), max(segment.query_count for segment in segments), padded_key_count
            query_indices = np.zeros(shape[:2], dtype=np.int64)
            key_indices = np.zeros(shape[::2], dtype=np.int64)
            visibility_mask = np.zeros(shape, dtype=bool)
            for row, segment in enumerate(segments):
                segment_query_indices = segment.key_indices[-segment.query_count :] - cached_token_count
                # Pad with the segment's own key: a non-finite key of another prompt would pass through the
                # mask.
                key_indices[row] = segment.key_indices[0]
                query_indices[row, : segment.query_count] = segment_query_indices
                key_indices[row, : len(segment.key_indices)] = segment.key_indices
                visibility_mask[row, : segment.query_count, : len(segment.key_indices)] = (
                    self._build_visibility_mask(segment, window)
                )
                # A fully masked padding query would produce NaN.
                visibility_mask[row, segment.query_count :, 0] = True
                output_indices[segment_query_indices] = output_offset + np.arange(segment.query_count)
                output_offset += shape[1]
            mask = to_device(np.where(visibility_mask, np.float32(0), np.float32(-np.inf)), device).to(dtype)
            buckets.append(
                _Bucket(
                    to_device(query_indices.ravel(), device),
                    to_device(key_indices.ravel(), device),
                    mask[:, None],
                )
            )
        return buckets, to_device(output_indices, device)

    def _build_visibility_mask(self, segment: AttentionSegment, window: int | None) -> BoolArray:
        position_ids = self._position_ids[segment.key_indices]
        distance = position_ids[-segment.query_count :, None] - position_ids
        visibility_mask = distance >= 0 if window is None else (distance >= 0) & (distance < window)
        if segment.visibility_mask is not None:
            visibility_mask[:, -segment.query_count :] &= segment.visibility_mask
        return visibility_mask


def _group_segments_by_shape(segments: Sequence[AttentionSegment]) -> list[list[AttentionSegment]]:
    """Group `segments` so that padding increases the score count of each group by at most 25%."""
    groups: list[list[AttentionSegment]] = []
    total_score_count = max_key_count = 0
    for segment in sorted(segments, key=lambda segment: (-segment.query_count, -len(segment.key_indices))):
        score_count = segment.query_count * len(segment.key_indices)
        total_score_count += score_count
        max_key_count = max(max_key_count, len(segment.key_indices))
        if (
            groups
            and (len(groups[-1]) + 1) * groups[-1][0].query_count * max_key_count <= 1.25 * total_score_count
        ):
            groups[-1].append(segment)
        else:
            groups.append([segment])
            total_score_count, max_key_count = score_count, len(segment.key_indices)
    return groups


def _center_and_downcast(
    key: Tensor, first_key: Tensor, value: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Subtract `first_key` from `key`, then downcast. The softmax is invariant to this shift."""
    return (key - first_key).to(dtype), value.to(dtype)


def _is_flash_available(query: Tensor) -> bool:
    return (
        query.is_cuda
        and query.dtype in HALF_DTYPES
        and query.shape[-1] in range(8, 257, 8)
        and torch.version.hip is None
        and torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(query.device) >= (8, 0)
    )


@cache
def _check_flash_attention(
    device: torch.device, dtype: torch.dtype, num_heads: int, num_kv_heads: int, head_dim: int
) -> bool:
    """Check the private flash operator for this head shape on a prefix tree, with and without a window."""
    segments = [AttentionSegment(np.arange(6), 6), AttentionSegment(np.array([0, 1, 2, 6, 7]), 2)]
    attention = PackedAttention(segments, np.array([0, 1, 2, 3, 4, 5, 3, 4]), {}, np.arange(0))
    random_values = (
        np.random.default_rng(0).normal(size=(8, num_heads + 2 * num_kv_heads, head_dim)).astype(np.float32)
    )
    query, key, value = (
        torch.from_numpy(random_values).to(device, dtype).split([num_heads, num_kv_heads, num_kv_heads], 1)
    )
    is_correct = all(
        matches_reference(
            partial(attention._compute_flash_attention, query, key, value, 0.1, window),
            attention._compute_bucketed_attention(query, key, value, 0.1, window),
            dtype,
        )
        for window in (None, 3)
    )
    if not is_correct:
        logger.info(
            "Disabled the flash attention kernel: it failed its startup check on %s in %s "
            "(num_heads=%d, num_kv_heads=%d, head_dim=%d).",
            device,
            get_dtype_name(dtype),
            num_heads,
            num_kv_heads,
            head_dim,
        )
        warnings.warn(
            "Flash attention is unavailable or failed its startup check, so a slower kernel is used.",
            stacklevel=2,
        )
    return is_correct
