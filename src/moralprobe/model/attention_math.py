"""Masked attention on dense tensors, with logit soft-capping and attention sinks."""

import torch
from torch import Tensor
from torch.nn import functional

# While the scores fit in the CPU cache, two float32 matmuls are faster than torch's fused attention.
_MAX_UNFUSED_SCORE_COUNT = 2**20


def compute_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """Return the attention output [segment_count, num_heads, query_count, head_dim], the shape of `query`."""
    if query.is_cpu and query.dtype == torch.float16:
        # Few CPUs have float16 matmul instructions.
        return compute_attention(
            query.float(), key.float(), value.float(), mask.float(), scale, softcap, sinks
        ).half()
    fits_cpu_cache = query.is_cpu and mask.numel() * query.shape[1] <= _MAX_UNFUSED_SCORE_COUNT
    if softcap is None and sinks is None and not fits_cpu_cache:
        if not query.is_cpu:
            # On a GPU, grouped-query attention with a mask would select the slowest kernel.
            key, value = (
                tensor.repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value)
            )
        return functional.scaled_dot_product_attention(
            query, key, value, mask, scale=scale, enable_gqa=query.is_cpu
        )
    dtype = value.dtype
    if fits_cpu_cache:
        query, key, value = query.float(), key.float(), value.float()
    # The query heads that share a KV head form the rows of one matmul.
    scores = query.reshape(*key.shape[:2], -1, key.shape[3]) @ key.mT
    scores_by_head = scores.view(*query.shape[:3], -1)
    if softcap is None:
        torch.add(mask, scores_by_head, alpha=scale, out=scores_by_head)
    else:
        scores_by_head.mul_(scale / softcap).tanh_().mul_(softcap).add_(mask)
    weights = compute_attention_weights(scores_by_head, sinks).view_as(scores).to(value.dtype)
    return (weights @ value).view(*query.shape[:3], -1).to(dtype)


def compute_attention_weights(scores: Tensor, sinks: Tensor | None) -> Tensor:
    """Return the softmax of `scores` [batch_size, num_heads, ..., key_count] over the keys.

    `sinks` [num_heads] adds one logit per head to the normalizer, without a corresponding value vector.
    """
    weights = scores.softmax(dim=-1, dtype=torch.float32)
    if sinks is None:
        return weights
    log_normalizer = scores.float().logsumexp(dim=-1, keepdim=True)
    return weights.mul_((log_normalizer - sinks.view(-1, *[1] * (scores.ndim - 2))).sigmoid())
