"""KV cache sizing and block allocation. A token occupies one slot, shared by all sequences that use it."""

from typing import Any

import numpy as np
import torch

from moralprobe.array_types import IntArray
from moralprobe.model.architectures import get_layer_configs
from moralprobe.model.decoder_adapter import DecoderAdapter

BLOCK_SIZE = 32
"""The number of slots per KV cache block. Allocating by block keeps a sequence's tokens contiguous."""

_CPU_MAX_NUM_SEQS = 192
_GPU_MAX_NUM_SEQS = 1024
_HOST_KV_CACHE_BYTES = 2**30
_GPU_FREE_MEMORY_FRACTION = 0.4


def get_max_num_seqs(decoder_adapter: DecoderAdapter) -> int:
    """Return the batch size above which decoding throughput does not increase."""
    return _GPU_MAX_NUM_SEQS if decoder_adapter.device.type == "cuda" else _CPU_MAX_NUM_SEQS


def estimate_kv_cache_slots(decoder_adapter: DecoderAdapter) -> int:
    """Return the number of tokens whose keys and values fit in the memory budget for sampling."""
    dtype = torch.float32 if decoder_adapter.has_key_bias else decoder_adapter.dtype
    key_size = max(map(_get_key_size, get_layer_configs(decoder_adapter.config)))
    slot_bytes_per_layer = 2 * key_size * dtype.itemsize
    if decoder_adapter.device.type != "cuda":
        return _HOST_KV_CACHE_BYTES // (slot_bytes_per_layer * len(decoder_adapter.decoder_layers))
    # The KV cache of a layer is stored on the GPU that executes the layer.
    weight_devices = [
        next(decoder_layer.parameters()).device for decoder_layer in decoder_adapter.decoder_layers
    ]
    execution_devices = [
        device if device.type == "cuda" else decoder_adapter.device for device in weight_devices
    ]
    torch.cuda.empty_cache()
    free_bytes_per_layer = min(
        torch.cuda.mem_get_info(device)[0] / execution_devices.count(device)
        for device in set(execution_devices)
    )
    return int(_GPU_FREE_MEMORY_FRACTION * free_bytes_per_layer / slot_bytes_per_layer)


def _get_key_size(layer_config: Any) -> int:
    """Return the number of elements in one token's keys, over all heads of one layer."""
    num_heads = getattr(layer_config, "num_attention_heads", 1)
    num_kv_heads = getattr(layer_config, "num_key_value_heads", None) or num_heads
    return num_kv_heads * (getattr(layer_config, "head_dim", None) or layer_config.hidden_size // num_heads)


def round_up_to_block_size(slot_count: int) -> int:
    """Round `slot_count` up to a multiple of `BLOCK_SIZE`."""
    return -(-slot_count // BLOCK_SIZE) * BLOCK_SIZE


class BlockAllocator:
    """Tracks the reference count of each KV cache block, and the position id of the token in each slot."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity // BLOCK_SIZE * BLOCK_SIZE
        self.position_ids = np.zeros(self.capacity, dtype=np.int64)
        self._reference_counts = np.zeros(capacity // BLOCK_SIZE, dtype=np.int32)

    @property
    def free_slot_count(self) -> int:
        """The number of slots in unreferenced blocks."""
        return BLOCK_SIZE * (len(self._reference_counts) - int(np.count_nonzero(self._reference_counts)))

    def append_slots(self, slots: IntArray, position_ids: range) -> IntArray:
        """Return `slots` extended by one slot per position id. The last block of `slots` must be unshared."""
        new_slots = slots[-1:] + np.arange(1, 1 + min(-len(slots) % BLOCK_SIZE, len(position_ids)))
        if missing_count := len(position_ids) - len(new_slots):
            # Allocate the lowest block ids first, so that memory for unused blocks is never paged in.
            block_ids = np.flatnonzero(self._reference_counts == 0)[
                : round_up_to_block_size(missing_count) // BLOCK_SIZE
            ]
            self._reference_counts[block_ids] = 1
            new_slots = np.concatenate(
                [new_slots, (block_ids[:, None] * BLOCK_SIZE + np.arange(BLOCK_SIZE)).ravel()[:missing_count]]
            )
        self.position_ids[new_slots] = position_ids
        return np.concatenate([slots, new_slots])

    def retain_blocks(self, slots: IntArray) -> None:
        """Increment the reference count of each block that contains one of `slots`."""
        self._reference_counts[np.unique(slots // BLOCK_SIZE)] += 1

    def release_blocks(self, slots: IntArray) -> None:
        """Decrement the reference count of each block that contains one of `slots`."""
        self._reference_counts[np.unique(slots // BLOCK_SIZE)] -= 1
