"""Matmuls that dispatch to the faster of torch's two CPU backends, oneDNN and MKL."""

import numpy as np
import torch
from torch import Tensor

import moralprobe.onednn as onednn

# Below this multiplication count, oneDNN's setup overhead exceeds its speedup.
_MIN_ONEDNN_MULTIPLICATIONS = 2**21
_FLOATS_PER_CACHE_LINE = 16


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right` for float32 matrices."""
    row_count = min(len(left), right.shape[1])
    if (
        left.is_cpu
        and row_count < onednn.CROSSOVER_ROW_COUNT
        and left.numel() * right.shape[1] >= _MIN_ONEDNN_MULTIPLICATIONS
    ):
        return onednn.apply_linear(left, right.T)
    return left @ right


def compute_gram_matrix(rows: Tensor) -> Tensor:
    """Return `rows @ rows.T`. Only the lower triangle is guaranteed to be filled."""
    rows = rows.contiguous()
    result = rows.new_zeros(len(rows), len(rows))
    chunk_size = max(128, len(rows) // 4) if rows.is_cpu else len(rows)
    for end in range(chunk_size, len(rows) + chunk_size, chunk_size):
        result[end - chunk_size : end, :end] = matmul(rows[end - chunk_size : end], rows[:end].T)
    return result


def allocate_aligned_matrix(row_count: int, column_count: int, device: torch.device) -> Tensor:
    """Allocate an uninitialized [row_count, column_count] matrix, zero-padded to align rows to cache lines.

    Matmuls with a small number of vectors are up to 1.6x faster on an aligned matrix.
    """
    padded_column_count = column_count + -column_count % _FLOATS_PER_CACHE_LINE
    if device.type == "cpu":
        # NumPy requests huge pages from the kernel, so its buffers fill several times faster than torch's.
        buffer = torch.from_numpy(
            np.empty(row_count * padded_column_count + _FLOATS_PER_CACHE_LINE, np.float32)
        )
        start = -buffer.data_ptr() // 4 % _FLOATS_PER_CACHE_LINE
        matrix = buffer[start : start + row_count * padded_column_count].view(row_count, padded_column_count)
    else:
        matrix = torch.empty(row_count, padded_column_count, dtype=torch.float32, device=device)
    matrix[:, column_count:] = 0
    return matrix
