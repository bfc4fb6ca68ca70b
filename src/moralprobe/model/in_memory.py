"""Specs of models that the caller has loaded. These may have been modified, so they are hashed by content."""

import hashlib
import json
import uuid
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from moralprobe.errors import InputError
from moralprobe.model import patches
from moralprobe.model.architectures import get_context_length
from moralprobe.model.loading.sources import CheckpointSource
from moralprobe.model.loading.weights import load_hf_model
from moralprobe.model.model import Model
from moralprobe.model.spec import ModelSpec, inspect_model
from moralprobe.model.tokenization.tokenizer import PromptTokenizer

_HASHABLE_LIBRARIES = ("torch", "transformers", "peft", "accelerate")
# Attributes with these substrings change when a model runs, but do not affect its outputs.
_IGNORED_ATTRIBUTE_SUBSTRINGS = ("training", "hook", "name_or_path", "initialized", "warn", "cached")


@dataclass(frozen=True, kw_only=True)
class InMemoryModelSpec(ModelSpec):
    """The spec of a loaded model, whose `version` is a content hash."""

    model: Model = field(repr=False, compare=False)

    @property
    def location(self) -> str:
        """An empty string, since the model cannot be reloaded."""
        return ""

    @cached_property
    def config(self) -> Any:
        """The Hugging Face config."""
        return self.model.decoder_adapter.hf_model.config

    @cached_property
    def quantized_bytes(self) -> int | None:
        """None, since the weights are already placed on their devices."""
        return None

    @cached_property
    def tokeniser(self) -> PromptTokenizer:
        """The model's tokenizer, with the chat options of this spec."""
        return PromptTokenizer(
            self.model.hf_tokenizer, self.chat, get_context_length(self.model.decoder_adapter.config)
        )

    def load_model(self, **_: Any) -> Model:
        """Wrap the caller's model, or build a randomly initialized one if `random_seed` is set."""
        is_random_init = self.random_seed is not None
        hf_model = load_hf_model(self) if is_random_init else self.model.network
        model = Model(hf_model, self.model.hf_tokenizer, **vars(self.chat))
        if not is_random_init:
            model.requested_precision, model.runtime = self.model.requested_precision, self.model.runtime
        return model


def to_model(model: Any, tokenizer: Any = None, fallback_model: Model | str | None = None) -> Model:
    """Return `model` if it is a `Model`. Otherwise, wrap the transformers model in one.

    The tokenizer is `tokenizer`, else the one saved at `model.name_or_path`, else that of `fallback_model`.
    """
    if isinstance(model, Model) and tokenizer is None:
        return model
    if not isinstance(model, nn.Module):
        raise InputError(
            f"model: got {type(model).__name__}. Pass a Hugging Face name, a directory, a moralprobe.Model "
            "or a transformers model. Only a transformers model accepts `tokenizer`."
        )
    if tokenizer is not None:
        return Model(model, tokenizer)
    source = getattr(model, "name_or_path", "") or fallback_model
    if not source:
        raise InputError(
            "model: name_or_path is empty, so its tokenizer cannot be loaded. Pass moralprobe.Model(model, "
            "tokenizer)."
        )
    saved_tokenizer = source.tokeniser if isinstance(source, Model) else inspect_model(source).tokeniser
    return Model(model, saved_tokenizer.hf_tokenizer, **vars(saved_tokenizer.options))


def build_in_memory_spec(model: Model, **chat: Any) -> InMemoryModelSpec:
    """Return the spec of a loaded `model`. `chat` overrides its chat options."""
    name = (
        getattr(model.decoder_adapter.hf_model, "name_or_path", "")
        or type(model.decoder_adapter.hf_model).__name__
    )
    return InMemoryModelSpec(
        name=str(name),
        source=CheckpointSource("", None),
        adapter=None,
        dtype=model.requested_precision.dtype,
        device=str(model.decoder_adapter.device),
        blocks=model.blocks,
        width=model.width,
        version=compute_model_hash(model.network),
        chat=model.tokeniser.with_chat_options(**chat).options,
        model=model,
    )


def compute_model_hash(hf_model: Any) -> str:
    """Return a hash of the weights, config and module attributes of `hf_model`, such as an adapter's scale.

    If part of it cannot be hashed, such as a user hook or offloaded weights, return a new random value.
    """
    config = {key: value for key, value in hf_model.config.to_dict().items() if "name_or_path" not in key}
    hasher = hashlib.sha256(json.dumps(config, sort_keys=True, default=str).encode())
    for name, module in hf_model.named_modules():
        if not all(map(_is_library_function, patches.get_forward_and_hooks(module))):
            return uuid.uuid4().hex
        settings = {
            key: value
            for key, value in vars(module).items()
            if _is_primitive_data(value)
            and value
            and not any(substring in key for substring in _IGNORED_ATTRIBUTE_SUBSTRINGS)
        }
        hasher.update(f"{name} {type(module).__name__} {sorted(settings.items())}".encode())
        for key, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            if (tensor_hash := _compute_tensor_hash(tensor)) is None:
                return uuid.uuid4().hex
            hasher.update(f"{key} {tensor_hash}".encode())
    return hasher.hexdigest()


def compute_weights_hash(hf_model: Any) -> str | None:
    """Return a hash of the parameter values, ignoring their names, or None if offloaded or quantized."""
    tensor_hashes = [_compute_tensor_hash(weight) for weight in hf_model.parameters()]
    return (
        None
        if None in tensor_hashes
        else hashlib.sha256("".join(sorted(map(str, tensor_hashes))).encode()).hexdigest()
    )


def _compute_tensor_hash(tensor: Tensor) -> str | None:
    if tensor.is_meta or type(tensor) not in (Tensor, nn.Parameter):
        return None
    hasher = hashlib.sha256(tensor.detach().reshape(-1).view(torch.uint8).cpu().numpy().data)
    return f"{tensor.dtype} {tuple(tensor.shape)} {hasher.hexdigest()}"


def _is_library_function(function: Any) -> bool:
    return str(getattr(function, "__module__", "")).partition(".")[0] in _HASHABLE_LIBRARIES


def _is_primitive_data(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return all(map(_is_primitive_data, value.values() if isinstance(value, dict) else value))
    return value is None or isinstance(value, bool | int | float | str)
