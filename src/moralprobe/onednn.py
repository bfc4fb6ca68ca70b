"""CPU matmuls through torch's private oneDNN operators, shared by the model and the probe solver."""

import logging
import math
import os

import torch
from torch import Tensor

logger = logging.getLogger(__name__)

# oneDNN and torch each cache kernels for 1,024 shapes, at about 0.5 MB per shape. Batch shapes vary without
# bound, but one forward pass needs only a few. Both libraries read these limits at the first matmul.
for _variable_name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_variable_name, "64")
_TYPICAL_ROW_COUNT = 256


def apply_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `torch.nn.functional.linear` on float32 CPU tensors."""
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


def prepack_weight(weight: Tensor) -> Tensor:
    """Return a copy of `weight` in oneDNN's blocked layout, which avoids a reorder in each `apply_linear`."""
    return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _TYPICAL_ROW_COUNT)


def is_available() -> bool:
    """Return whether the oneDNN operators exist and are correct for every weight memory layout."""
    matrix = torch.arange(64, dtype=torch.float32, device="cpu").sin().view(8, 8)
    try:
        return all(
            torch.allclose(
                apply_linear(matrix, weight_variant, matrix[0]), matrix @ weight.T + matrix[0], atol=1e-4
            )
            for weight in (matrix, matrix.T)
            for weight_variant in (weight, prepack_weight(weight))
        )
    except (AttributeError, RuntimeError, TypeError):
        return False


# On some AMD processors with AVX-512, MKL (torch's default) has less than half of oneDNN's throughput. With
# AVX2, oneDNN is up to 2x faster for small row counts and 10% to 20% slower for large ones.
_CROSSOVER_ROW_COUNTS = {"AVX2": 320, "AVX512": math.inf}


def _select_crossover_row_count() -> float:
    if not is_available():
        logger.info("oneDNN's matmul is missing or failed its startup check; using torch's default kernel.")
        return 0
    return _CROSSOVER_ROW_COUNTS.get(torch.backends.cpu.get_cpu_capability(), 0)


CROSSOVER_ROW_COUNT = _select_crossover_row_count()
"""oneDNN is faster than MKL for a matmul whose row count is below this value."""
