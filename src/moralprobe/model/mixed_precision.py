"""Inference with half-precision weights and a float32 residual stream.

Hidden states of different prompts differ by a few percent of their norm, so rounding the residual stream
after every layer obscures the differences. Instead, the embedding output is upcast, and torch's type
promotion keeps each residual addition in float32. Operations that reject mixed dtypes are patched to cast
their operands.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from enum import Enum, auto
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from moralprobe.model import matmul, patches
from moralprobe.model.decoder_adapter import DecoderAdapter, get_weight_accessor
from moralprobe.model.matmul import HALF_DTYPES


class PrecisionMode(Enum):
    """The dtypes in which a forward pass is computed."""

    NATIVE = auto()
    """All operations use the weight dtype, as in transformers."""
    MIXED = auto()
    """Matmuls and their outputs use the weight dtype. The residual stream is float32."""
    CHECKED = auto()
    """Matmuls as in MIXED, with overflowed rows recomputed in bfloat16. All other operations use float32."""
    FLOAT32 = auto()
    """All operations use float32. This is slow, and is the reference for the other modes."""


_current_precision_mode: ContextVar[PrecisionMode] = ContextVar("arithmetic", default=PrecisionMode.NATIVE)

_MATMULS = frozenset({torch.matmul, Tensor.matmul, Tensor.__matmul__})
_SINGLE_DTYPE_OPERATIONS = _MATMULS | {
    *(getattr(owner, name) for owner in (torch, Tensor) for name in ("addmm", "baddbmm", "bmm", "mm")),
    torch.einsum,
    functional.conv1d,
    functional.group_norm,
    functional.layer_norm,
    functional.rms_norm,
    functional.scaled_dot_product_attention,
}


def get_precision_mode() -> PrecisionMode:
    """Return the precision mode of the forward pass on this thread."""
    return _current_precision_mode.get()


@contextmanager
def use_precision_mode(
    decoder_adapter: DecoderAdapter, precision_mode: PrecisionMode, *, packed: bool
) -> Iterator[None]:
    """Patch the model to run in `precision_mode`. `packed` means that its attention function is replaced."""
    with ExitStack() as stack:
        stack.callback(_current_precision_mode.reset, _current_precision_mode.set(precision_mode))
        if precision_mode is not PrecisionMode.NATIVE:
            accepts_float32 = [
                _patch_module(stack, decoder_adapter, module, precision_mode)
                for module in decoder_adapter.get_text_modules()
            ]
            # A `TorchFunctionMode` adds microseconds per operation, which is significant in a decode step.
            if not (packed and all(accepts_float32)):
                stack.enter_context(_DtypePromotionMode(precision_mode))
            if precision_mode is not PrecisionMode.MIXED:
                stack.enter_context(patches.use_eager_experts(decoder_adapter.config_modules))
        yield


def _patch_module(
    stack: ExitStack, decoder_adapter: DecoderAdapter, module: nn.Module, precision_mode: PrecisionMode
) -> bool:
    """Patch `module` for float32 inputs. Return whether it accepts them without `_DtypePromotionMode`."""
    has_custom_forward = patches.has_custom_forward(module)
    if isinstance(module, nn.Embedding):
        stack.enter_context(module.register_forward_hook(lambda _, __, output: output.float(), prepend=True))
        return True
    if not has_custom_forward and (forward := _build_mixed_forward(decoder_adapter, module, precision_mode)):
        stack.enter_context(patches.replace_forward(module, forward))
        return True
    weights = list(module.parameters(recurse=False))
    has_expert_weights = not isinstance(module, nn.Conv1d) and any(weight.ndim == 3 for weight in weights)
    if _is_quantized_linear(module) or (has_expert_weights and precision_mode is PrecisionMode.MIXED):
        stack.enter_context(module.register_forward_pre_hook(partial(_downcast_input, decoder_adapter.dtype)))
        return True
    return not weights or (not has_custom_forward and type(module).__name__.endswith("RMSNorm"))


def _build_mixed_forward(
    decoder_adapter: DecoderAdapter, module: Any, precision_mode: PrecisionMode
) -> Callable[[Tensor], Tensor] | None:
    if type(module) is nn.LayerNorm:
        return partial(_apply_layer_norm, module)
    if get_weight := get_weight_accessor(module):
        linear_function = _select_linear_function(decoder_adapter, module)
        return lambda hidden_states: _apply_linear(
            precision_mode, linear_function, hidden_states, get_weight(module), module.bias
        )
    return None


def _apply_layer_norm(norm: nn.LayerNorm, hidden_states: Tensor) -> Tensor:
    weight, bias = _upcast_tensors([norm.weight, norm.bias])
    return functional.layer_norm(hidden_states.float(), norm.normalized_shape, weight, bias, norm.eps)


def _select_linear_function(decoder_adapter: DecoderAdapter, layer: Any) -> matmul.LinearFunction:
    """Select the matmul for `layer`, avoiding the roundings that cause the largest error.

    The output is float32 for Q/K projections that have a bias or bfloat16 weights, and for biased bfloat16
    layers that write to the residual stream. This is slower on CPU and free on CUDA.
    """
    is_bfloat16, has_bias = decoder_adapter.dtype == torch.bfloat16, layer.bias is not None
    if layer in decoder_adapter.qk_projections:
        # Attention scores are exponentiated, and with a Q/K bias their magnitude can reach many thousands.
        return (
            matmul.apply_float16_linear_with_float32_output
            if has_bias
            else matmul.apply_linear_with_float32_output
            if is_bfloat16
            else matmul.apply_linear_in_weight_dtype
        )
    # With biases, the residual update is dominated by a component that is common to all prompts, and the
    # magnitude of that component sets the rounding error.
    writes_biased_residual = has_bias and layer.bias.shape == (decoder_adapter.hidden_size,)
    return (
        matmul.apply_linear_with_float32_output
        if is_bfloat16 and writes_biased_residual
        else matmul.apply_linear_in_weight_dtype
    )


def _apply_linear(
    precision_mode: PrecisionMode,
    linear_function: matmul.LinearFunction,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
) -> Tensor:
    if precision_mode is PrecisionMode.FLOAT32 or weight.dtype not in HALF_DTYPES:
        return matmul.apply_linear_in_float32(input, weight, bias)
    outputs = linear_function(input, weight, bias)
    if precision_mode is PrecisionMode.CHECKED:
        return matmul.recompute_overflowed_rows(outputs, input, weight, bias)
    return outputs


def _is_quantized_linear(module: nn.Module) -> bool:
    """Return whether `module` is a quantized linear layer, whose kernel expects half-precision inputs."""
    dtype = getattr(getattr(module, "weight", None), "dtype", None)
    return hasattr(module, "in_features") and dtype not in (*HALF_DTYPES, torch.float32)


def _downcast_input(dtype: torch.dtype, _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    return (args[0].to(dtype), *args[1:]) if args else None


def _is_half_tensor(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in HALF_DTYPES


def _upcast_tensors(values: Any) -> list[Any]:
    return [value.float() if _is_half_tensor(value) else value for value in values]


class _DtypePromotionMode(TorchFunctionMode):
    """Casts mixed-dtype operands in arbitrary model code. Torch applies it to the current thread only."""

    def __init__(self, arithmetic: PrecisionMode) -> None:
        super().__init__()
        self._precision_mode = arithmetic

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.linear and _has_mixed_dtypes([*args, *kwargs.values()]):
            # The calling module is unknown here, so treat any layer with a bias as a possible key projection.
            has_bias = kwargs.get("bias", args[2] if len(args) > 2 else None) is not None
            return _apply_linear(
                self._precision_mode,
                matmul.apply_linear_with_float32_output if has_bias else matmul.apply_linear_in_weight_dtype,
                *args,
                **kwargs,
            )
        if (
            func in _MATMULS
            and len(args) == 2
            and _is_half_tensor(args[1])
            and args[1].ndim == 2
            and _has_mixed_dtypes(args)
        ):
            # A linear layer implemented as an explicit matmul, as in Falcon.
            return _apply_linear(
                self._precision_mode, matmul.apply_linear_in_weight_dtype, args[0], args[1].T
            )
        if func in _SINGLE_DTYPE_OPERATIONS and _has_mixed_dtypes([*args, *kwargs.values()]):
            return func(
                *_upcast_tensors(args), **dict(zip(kwargs, _upcast_tensors(kwargs.values()), strict=True))
            )
        return func(*args, **kwargs)


def _has_mixed_dtypes(values: list[Any]) -> bool:
    return (
        len({value.dtype for value in values if isinstance(value, Tensor) and value.is_floating_point()}) > 1
    )
