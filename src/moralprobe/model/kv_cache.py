"""Helpers for the transformers `Cache`, which is used when prefix sharing is disabled."""

from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from moralprobe.model.decoder_adapter import DecoderAdapter

CacheArguments = dict[str, Any]
"""The keyword argument that passes a cache to the decoder. Its name differs between architectures."""


def run_decoder(
    decoder_adapter: DecoderAdapter, input_ids: Tensor, cache: CacheArguments, *, start: int, use_cache: bool
) -> Any:
    """Run the decoder on `input_ids` [batch_size, token_count], which follow `start` tokens in `cache`."""
    position_arguments = {}
    # Bamba does not infer positions from its cache. Learned positions may have an offset; rotary ones do not.
    if start and decoder_adapter.has_rotary_positions:
        offsets = torch.arange(input_ids.shape[1], device=input_ids.device)
        position_arguments["position_ids"] = (start + offsets).expand_as(input_ids)
    return decoder_adapter.decoder(input_ids=input_ids, use_cache=use_cache, **cache, **position_arguments)


def get_cache_arguments(decoder_output: Any) -> CacheArguments:
    """Return the `Cache` fields of `decoder_output` by name. The result is empty if there are none."""
    return {name: cache for name, cache in decoder_output.items() if isinstance(cache, Cache)}


def select_cache_rows(arguments: CacheArguments, rows: list[int], device: torch.device) -> None:
    """Replace the cache's batch, in place, by its `rows`. A row may be repeated or omitted."""
    for cache in arguments.values():
        cache.reorder_cache(torch.tensor(rows, device=device))
