"""Linear-layer matmuls, in the weight dtype or in higher precision."""

import math
from collections import Counter
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional

import moralprobe.onednn as onednn

HALF_DTYPES = (torch.float16, torch.bfloat16)
LinearFunction = Callable[[Tensor, Tensor, Tensor | None], Tensor]
MAX_PREPACKED_BYTES = 2**30
# Prepacking a weight costs about as much time as it saves in this many matmuls.
_PREPACK_BREAK_EVEN_CALLS = 3
# Few CPUs have float16 matmul instructions. AVX2 has none for bfloat16 either, but for a few rows torch's
# bfloat16 loop is faster than upcasting.
_MIN_UPCAST_ROWS = {
    torch.float16: 0,
    torch.bfloat16: 10 if torch.backends.cpu.get_cpu_capability() == "AVX2" else math.inf,
}


class PrepackedWeightCache:
    """Copies of the weights that one call uses repeatedly, prepacked in oneDNN's blocked layout.

    An instance must not outlive that call, since the caller may then modify the weights.
    """

    def __init__(self) -> None:
        self._available_bytes = MAX_PREPACKED_BYTES
        self._call_counts: Counter[nn.Module] = Counter()
        self._prepacked_weights: dict[nn.Module, Tensor] = {}

    def apply_linear(self, layer: nn.Module, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Compute the output of `layer`, prepacking its `weight` after `_PREPACK_BREAK_EVEN_CALLS` calls."""
        if not _is_onednn_faster(inputs):
            return apply_linear(inputs, weight, bias)
        self._call_counts[layer] += 1
        if (
            self._call_counts[layer] == _PREPACK_BREAK_EVEN_CALLS + 1
            and weight.nbytes <= self._available_bytes
        ):
            self._available_bytes -= weight.nbytes
            self._prepacked_weights[layer] = onednn.prepack_weight(weight)
        return onednn.apply_linear(inputs, self._prepacked_weights.get(layer, weight), bias)


def apply_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `torch.nn.functional.linear` with the fastest kernel for the device and shape of `inputs`."""
    if inputs.is_cpu and inputs.shape[:-1].numel() >= _MIN_UPCAST_ROWS.get(inputs.dtype, math.inf):
        # This matches a GPU, which also accumulates in float32 and rounds once.
        return apply_linear_in_float32(inputs, weight, bias).to(inputs.dtype)
    return (onednn.apply_linear if _is_onednn_faster(inputs) else functional.linear)(inputs, weight, bias)


def _is_onednn_faster(inputs: Tensor) -> bool:
    row_count = inputs.shape[:-1].numel()
    return inputs.is_cpu and inputs.dtype == torch.float32 and 0 < row_count < onednn.CROSSOVER_ROW_COUNT


def apply_linear_in_float32(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute a linear layer in float32, with a temporary upcast copy of `weight`."""
    return apply_linear(inputs.float(), weight.float(), None if bias is None else bias.float())


def apply_linear_in_weight_dtype(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute a linear layer with `inputs` and the output in `weight.dtype`."""
    return apply_linear(inputs.to(weight.dtype), weight, bias)


def apply_linear_with_float32_output(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute a linear layer with `inputs` in `weight.dtype`, and return the float32 accumulator."""
    inputs = inputs.to(weight.dtype)
    if not _has_float32_output_kernel(inputs.device, inputs.dtype):
        return apply_linear_in_float32(inputs, weight, bias)
    outputs = torch.mm(inputs.flatten(0, -2), weight.T, out_dtype=torch.float32).unflatten(
        0, inputs.shape[:-1]
    )
    return outputs if bias is None else outputs.add_(bias)


def apply_float16_linear_with_float32_output(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute a linear layer with float16 operands, and return the float32 accumulator.

    The cast of a bfloat16 `weight` is exact for values in the normal range of float16.
    """
    return apply_linear_with_float32_output(inputs, weight.half(), bias)


def recompute_overflowed_rows(outputs: Tensor, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return `outputs` in float32, with each non-finite row recomputed by a bfloat16 matmul."""
    outputs, overflow_mask = outputs.float(), ~outputs.isfinite().all(dim=-1)
    if overflow_mask.any():
        recomputed = apply_linear(inputs[overflow_mask].bfloat16(), weight.bfloat16()).float()
        outputs[overflow_mask] = recomputed if bias is None else recomputed + bias
    return outputs


@cache
def _has_float32_output_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether `torch.mm` supports `out_dtype=float32`, as it does on CUDA from torch 2.8."""
    ones = torch.ones(8, 8, device=device, dtype=dtype)
    try:
        return bool((torch.mm(ones, ones, out_dtype=torch.float32) == 8).all())
    except (RuntimeError, TypeError):
        return False
