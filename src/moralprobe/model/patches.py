"""All model patches, and all uses of private torch, transformers and accelerate APIs.

A patch changes the module instances of one model, inside a `with` block, on the thread that holds the model's
lock. No class, Python module or config object is modified, since other models share those. The startup checks
in `runtime` compare the patched model with the unpatched one. The only other use of a private API is in
`moralprobe.onednn`.
"""

import copy
import inspect
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache, partial, update_wrapper
from types import FunctionType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.utils.versions import require_version

from moralprobe.errors import InputError

_ATTENTION_IMPLEMENTATION = "moralprobe"
_attention_function: ContextVar[Callable[..., Any]] = ContextVar("attention")
# No mask function is registered under this name, so the model builds no attention mask.
AttentionInterface.register(
    _ATTENTION_IMPLEMENTATION, lambda *args, **kwargs: _attention_function.get()(*args, **kwargs)
)


@dataclass
class ModelLock:
    """The lock that is held while a model is patched. All wrappers of the model share it."""

    lock: threading.RLock = field(default_factory=threading.RLock)
    is_steered: bool = False


_locks: WeakKeyDictionary[nn.Module, ModelLock] = WeakKeyDictionary()


def get_model_lock(decoder: nn.Module) -> ModelLock:
    """Return the `ModelLock` of `decoder`, creating it on first use."""
    return _locks.setdefault(decoder, ModelLock())


def get_current_forward(module: nn.Module) -> Callable[..., Any]:
    """Return the forward function of `module`, inside accelerate's offloading wrapper if it has one."""
    return getattr(module, _get_forward_attribute(module))


def has_custom_forward(module: nn.Module) -> bool:
    """Return whether `module` overrides the forward method of its class, as quantizers make it do."""
    return getattr(get_current_forward(module), "__func__", None) is not type(module).forward


def replace_forward(module: nn.Module, forward: Callable[..., Any]) -> AbstractContextManager[None]:
    """Temporarily set the `forward` of `module`, inside accelerate's offloading wrapper if it has one."""
    return _override_attribute(module, _get_forward_attribute(module), forward)


@cache
def copy_forward_with_global(
    module_class: Any, name: str, function: Callable[..., Any]
) -> Callable[..., Any]:
    """Return a copy of `module_class.forward` in which the global `name` is bound to `function`."""
    forward = inspect.unwrap(module_class.forward)
    forward_copy = FunctionType(
        forward.__code__,
        forward.__globals__ | {name: function},
        None,
        forward.__defaults__,
        forward.__closure__,
    )
    forward_copy.__kwdefaults__ = forward.__kwdefaults__
    return forward_copy


@contextmanager
def replace_attention(modules: Iterable[nn.Module], attention_function: Callable[..., Any]) -> Iterator[None]:
    """Temporarily set the transformers attention function of `modules`, which share one config."""
    reset_token = _attention_function.set(attention_function)
    try:
        with _override_config(modules, _attn_implementation_internal=_ATTENTION_IMPLEMENTATION):
            yield
    finally:
        _attention_function.reset(reset_token)


def use_eager_experts(modules: Iterable[nn.Module]) -> AbstractContextManager[None]:
    """Select the eager mixture-of-experts implementation, since the fused kernels choose their own dtype."""
    return _override_config(modules, _experts_implementation_internal="eager")


def run_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    varlen_arguments: Iterable[Any],
    scale: float,
    window: int | None,
) -> Tensor:
    """Run variable-length flash attention. The causal mask aligns the last query with the last key.

    `varlen_arguments` is (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k).
    """
    window_arguments = {} if window is None else {"window_size_left": window - 1, "window_size_right": 0}
    return torch.ops.aten._flash_attention_forward(
        query, key, value, *varlen_arguments, 0.0, True, False, scale=scale, **window_arguments
    )[0]


def get_execution_device(module: Any) -> torch.device:
    """Return the device on which `module` runs. For a weight on "meta", accelerate's hook records it."""
    return torch.device(module._hf_hook.execution_device) if module.weight.is_meta else module.weight.device


def get_offloaded_weights(hf_model: nn.Module) -> dict[str, Tensor]:
    """Return the state dict in RAM from which accelerate copies weights to a GPU, or an empty dict."""
    for module in hf_model.modules():
        hook: Any = getattr(module, "_hf_hook", None)
        if getattr(hook, "offload", False) and torch.device(hook.execution_device).type == "cuda":
            weights = hook.weights_map
            while hasattr(weights, "dataset"):
                weights = weights.dataset
            return getattr(weights, "state_dict", None) or {}
    return {}


def decompress_weights(hf_model: Any) -> None:
    """Decompress compressed-tensors weights now, rather than in its hook on the top-level model.

    Calling the decoder directly bypasses that hook, and on a multi-device model the hook breaks the forward
    pass that triggers it.
    """
    if not hasattr(hf_model, "ct_decompress_hook"):
        return
    if any(weight.is_meta for weight in hf_model.parameters()):
        try:
            require_version("compressed-tensors>=0.19")
        except ImportError as error:
            raise InputError(
                "compressed-tensors before 0.19 decompresses offloaded weights incorrectly. Upgrade it."
            ) from error
    hf_model.hf_quantizer.compressor.decompress_model(hf_model)


def get_no_split_classes(hf_model: Any) -> list[str]:
    """Return the names of the module classes whose weights must be on one device."""
    return list(getattr(hf_model, "_no_split_modules", None) or ())


def _get_forward_attribute(module: nn.Module) -> str:
    return "_old_forward" if {"_hf_hook", "_old_forward"} <= vars(module).keys() else "forward"


@contextmanager
def _override_config(modules: Iterable[nn.Module], **overrides: Any) -> Iterator[None]:
    """Temporarily give `modules` a copy of their shared config with `overrides` applied."""
    config = None
    with ExitStack() as stack:
        for module in modules:
            if config is None:
                config = copy.copy(module.config)
                vars(config).update(overrides)
            stack.enter_context(_override_attribute(module, "config", config))
        yield


@contextmanager
def _override_attribute(module: nn.Module, name: str, value: Any) -> Iterator[None]:
    attributes = vars(module)
    previous = attributes.get(name)
    attributes[name] = value
    try:
        yield
    finally:
        if previous is None:
            del attributes[name]
        else:
            attributes[name] = previous


def get_forward_and_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """Return the functions that run when `module` is called: its forward and all forward hooks."""
    torch_module = torch.nn.modules.module
    hook_registries = (
        module._forward_pre_hooks,
        module._forward_hooks,
        torch_module._global_forward_pre_hooks,
        torch_module._global_forward_hooks,
    )
    return [
        get_current_forward(module),
        *(hook for registry in hook_registries for hook in registry.values()),
    ]


GENERATE_METHODS = {
    "generate": "generate",
    "forward": "forward",
    "start_call": "_get_logits_processor",
    "wrap_criteria": "_get_stopping_criteria",
    "finish_forward": "_update_model_kwargs_for_generation",
    "continuous_batching": "init_continuous_batching",
}
"""The methods that are wrapped to observe a `generate` call.

`generate` looks up the inner methods on the instance, so they also observe a call through a wrapper model, or
through a reference to `generate` that was taken before it was wrapped.
"""


@contextmanager
def wrap_method(module: nn.Module, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Route `module.name(...)` to `wrapper(original, ...)`.

    A replacement that the caller installs meanwhile is left in place on exit.
    """
    attributes, original = vars(module), getattr(module, name)
    previous = attributes.get(name)
    attributes[name] = replacement = update_wrapper(partial(wrapper, original), original)
    try:
        yield
    finally:
        if attributes.get(name) is replacement:
            del attributes[name]
            if previous is not None:
                attributes[name] = previous


def is_supplied_by_caller(cache: Any) -> bool:
    """Return whether the caller passed this KV `cache` to `generate`."""
    return getattr(cache, "_is_user_defined", False)


def unwrap_compiled_module(module: Any) -> Any:
    """Return the module that `torch.compile(module)` wraps, or `module` itself."""
    return getattr(module, "_orig_mod", module)
