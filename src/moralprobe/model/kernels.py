"""Faster replacement kernels for small modules. Each is used only if it matches the original module."""

import logging
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from moralprobe.model import patches
from moralprobe.model.decoder_adapter import get_weight_accessor
from moralprobe.model.devices import get_dtype_name
from moralprobe.model.matmul import PrepackedWeightCache, apply_linear
from moralprobe.model.mixed_precision import PrecisionMode, get_precision_mode
from moralprobe.model.numerics import matches_reference

logger = logging.getLogger(__name__)

# These compute `weight * x / rms(x)`.
_RMS_NORM_CLASSES = frozenset(
    f"{family}RMSNorm"
    for family in ("Llama", "Mistral", "Mixtral", "Phi3", "Qwen2", "Qwen3", "Qwen3Moe", "SmolLM3")
)
# These compute `(1 + weight) * x / rms(x)`, entirely in float32.
_OFFSET_RMS_NORM_CLASSES = frozenset({"GemmaRMSNorm", "Gemma2RMSNorm", "Gemma3RMSNorm"})
# These have Llama's gated MLP and its rotary embedding.
_LLAMA_STYLE_FAMILIES = (
    "Gemma",
    "Gemma2",
    "Gemma3",
    "Granite",
    "Llama",
    "Mistral",
    "Qwen2",
    "Qwen3",
    "SmolLM3",
)
_LLAMA_STYLE_COMPONENTS = {
    (f"transformers.models.{family.lower()}.modeling_{family.lower()}", f"{family}{component}"): component
    for family in _LLAMA_STYLE_FAMILIES
    for component in ("MLP", "Attention")
}


@contextmanager
def use_replacement_kernels(
    hf_model: nn.Module,
    disabled_kernels: Collection[str],
    prepacked_weights: PrepackedWeightCache | None = None,
) -> Iterator[None]:
    """Patch `hf_model` with every replacement kernel except `disabled_kernels`.

    The kernels do not support autograd. Weights are copied only if `prepacked_weights` is passed.
    """
    # Freeing an allocation of nearly 32 MiB raises glibc's trim threshold to twice that size (see
    # mallopt(3)). Otherwise glibc can return each layer's activations to the OS, which costs a fifth of the
    # run time.
    torch.empty(31 * 2**20, dtype=torch.uint8)
    with ExitStack() as stack:
        for module, name, forward in _find_replacement_kernels(hf_model, prepacked_weights):
            if name not in disabled_kernels:
                stack.enter_context(patches.replace_forward(module, forward))
        yield


def find_mismatched_kernels(hf_model: Any, run_forward: Callable[[], object]) -> frozenset[str]:
    """Return the names of the replacement kernels that raise or differ in any call during `run_forward`.

    Each kernel receives the inputs of the original module, so one kernel's error does not propagate to
    another.
    """
    mismatched_kernels: set[str] = set()
    dtype = hf_model.dtype

    def compare_outputs(
        name: str, replacement: Callable[..., Any], original: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        expected = original(*args, **kwargs)
        if not matches_reference(partial(replacement, *args, **kwargs), expected, dtype):
            mismatched_kernels.add(name)
        return expected

    with ExitStack() as stack:
        for module, name, forward in _find_replacement_kernels(hf_model):
            compare = partial(compare_outputs, name, forward, patches.get_current_forward(module))
            stack.enter_context(patches.replace_forward(module, compare))
        run_forward()
    for name in sorted(mismatched_kernels):
        logger.info(
            "Disabled the replacement %s kernel: it failed its startup check in %s.",
            name,
            get_dtype_name(dtype),
        )
        warnings.warn(
            f"The replacement {name} kernel failed its startup check, so the model's own implementation is "
            "used.",
            stacklevel=2,
        )
    return frozenset(mismatched_kernels)


def _find_replacement_kernels(
    hf_model: nn.Module, prepacked_weights: PrepackedWeightCache | None = None
) -> Iterator[tuple[nn.Module, str, Callable[..., Any]]]:
    is_cpu = next(hf_model.parameters()).is_cpu
    for module in hf_model.modules():
        if (
            kernel := _select_replacement_kernel(module, is_cpu, prepacked_weights)
        ) and not patches.has_custom_forward(module):
            yield module, kernel[0], partial(kernel[1], module)


def _select_replacement_kernel(
    module: nn.Module, is_cpu: bool, prepacked_weights: PrepackedWeightCache | None
) -> tuple[str, Callable[..., Any]] | None:
    module_class: Any = type(module)
    if is_cpu and (get_weight := get_weight_accessor(module)):
        linear_function = (
            partial(prepacked_weights.apply_linear, module) if prepacked_weights else apply_linear
        )
        return "linear", lambda layer, inputs: linear_function(inputs, get_weight(layer), layer.bias)
    if module_class.__name__ in _RMS_NORM_CLASSES:
        return "norm", _apply_rms_norm
    if module_class.__name__ in _OFFSET_RMS_NORM_CLASSES:
        return "norm", _apply_offset_rms_norm
    if module_class.__name__ == "NewGELUActivation":
        # The same formula in one fused operation instead of eight elementwise operations.
        return "GELU", lambda _, inputs: functional.gelu(inputs, approximate="tanh")
    component = (
        _LLAMA_STYLE_COMPONENTS.get((module_class.__module__, module_class.__name__)) if is_cpu else None
    )
    if component == "Attention":
        return "rotary", patches.copy_forward_with_global(
            module_class, "apply_rotary_pos_emb", _apply_rotary_embedding
        )
    return ("MLP", _apply_gated_mlp) if component else None


def _apply_rms_norm(norm: Any, hidden_states: Tensor) -> Tensor:
    weight = norm.weight.to(hidden_states.dtype)
    if hidden_states.is_cpu and hidden_states.dtype == torch.float32:
        # The CPU implementation in torch materializes the squares before it sums them.
        scale = torch.linalg.vector_norm(hidden_states, dim=-1, keepdim=True).square_()
        scale.div_(hidden_states.shape[-1]).add_(norm.variance_epsilon).rsqrt_()
        normalized = (hidden_states * scale).mul_(weight)
    else:
        normalized = functional.rms_norm(
            hidden_states, hidden_states.shape[-1:], weight, norm.variance_epsilon
        )
    # These outputs feed only matmuls, so downcast them once here rather than once per matmul.
    return normalized.to(norm.weight.dtype) if get_precision_mode() is PrecisionMode.MIXED else normalized


def _apply_offset_rms_norm(norm: Any, hidden_states: Tensor) -> Tensor:
    return functional.rms_norm(
        hidden_states.float(), hidden_states.shape[-1:], 1 + norm.weight.float(), norm.eps
    ).to(hidden_states)


def _apply_gated_mlp(mlp: Any, hidden_states: Tensor) -> Tensor:
    return mlp.down_proj(mlp.act_fn(mlp.gate_proj(hidden_states)).mul_(mlp.up_proj(hidden_states)))


def _apply_rotary_embedding(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Compute `x * cos + rotate_half(x) * sin` for `query` and `key`, without materializing the rotation."""
    half_dim = cos.shape[-1] // 2

    def rotate_heads(heads: Tensor) -> Tensor:
        heads = heads.to(cos.dtype)
        rotated = heads * cos[:, None]
        rotated[..., :half_dim].addcmul_(heads[..., half_dim:], sin[:, None, :, :half_dim], value=-1)
        rotated[..., half_dim:].addcmul_(heads[..., :half_dim], sin[:, None, :, half_dim:])
        return rotated

    return rotate_heads(query), rotate_heads(key)
