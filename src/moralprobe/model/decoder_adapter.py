"""Architecture-independent access to the modules of a causal language model, and temporary hooks."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from moralprobe.array_types import IntArray
from moralprobe.errors import InputError
from moralprobe.model.architectures import get_layer_count
from moralprobe.model.patches import get_execution_device, replace_forward, unwrap_compiled_module
from moralprobe.model.support import require_supported_adapter, require_supported_model

HiddenStateHook = Callable[[Tensor], Tensor | None]

_QK_PROJECTION_NAMES = frozenset({"q_proj", "k_proj", "qkv_proj", "query_key_value", "c_attn", "Wqkv"})


class StopForward(Exception):
    """Raised from a hook to skip the rest of a forward pass."""


def get_weight_accessor(module: nn.Module) -> Callable[[Any], Tensor] | None:
    """Return a function that gets the [out_features, in_features] weight of a `Linear` or `Conv1D`.

    Return None for any other type of `module`, including subclasses.
    """
    if type(module) is nn.Linear:
        return lambda layer: layer.weight
    return (lambda layer: layer.weight.T) if type(module) is Conv1D else None


def _find_head_modules(hf_model: Any) -> list[nn.Module]:
    """Return the output embeddings and their sibling modules, such as BERT's transform, or an empty list.

    They belong to `hf_model` or to a language model nested in it.
    """
    for model in hf_model.modules():
        if (
            isinstance(model, PreTrainedModel)
            and (output_embeddings := model.get_output_embeddings()) is not None
        ):
            siblings = (child for child in model.children() if not isinstance(child, PreTrainedModel))
            return [
                module for head_module in (output_embeddings, *siblings) for module in head_module.modules()
            ]
    return []


def _find_decoder(hf_model: Any) -> Any:
    """Return the innermost model that owns the token embeddings. It maps token ids to final hidden states.

    `get_decoder` relies on attribute names, so it can return the head, or a model that includes the head.
    """
    embeddings = hf_model.get_input_embeddings()
    _, *models = (module for module in hf_model.modules() if isinstance(module, PreTrainedModel))
    owners = [model for model in models if embeddings in model.modules()]
    if owners:
        return owners[-1]
    decoder = hf_model.get_decoder()
    return getattr(hf_model, "model", hf_model) if decoder is hf_model else decoder


def _find_decoder_layers(module: nn.Module, layer_count: int) -> nn.ModuleList | None:
    """Return the first `ModuleList` of length `layer_count` outside any nested model, such as an encoder."""
    if isinstance(module, nn.ModuleList) and len(module) == layer_count:
        return module
    children = (child for child in module.children() if not isinstance(child, PreTrainedModel))
    return next(filter(None, (_find_decoder_layers(child, layer_count) for child in children)), None)


class DecoderAdapter:
    """Locates the decoder, the decoder layers and the LM head without architecture-specific code."""

    def __init__(self, hf_model: Any) -> None:
        hf_model = unwrap_compiled_module(hf_model)
        peft_configs = getattr(hf_model, "peft_config", {})
        if hasattr(hf_model, "get_base_model"):
            hf_model = hf_model.get_base_model()
        class_name = type(hf_model).__name__
        for peft_config in peft_configs.values():
            require_supported_adapter(vars(peft_config), class_name)
        self._head_modules = _find_head_modules(hf_model)
        if not self._head_modules:
            raise InputError(f"{class_name} has no language-model head. Load it with AutoModelForCausalLM.")
        require_supported_model(hf_model.config, class_name, has_head=True)
        self.hf_model = hf_model
        self.decoder = _find_decoder(hf_model)
        self.config = hf_model.config.get_text_config()
        self.hidden_size: int = self.config.hidden_size
        self.vocab_size: int = hf_model.get_input_embeddings().weight.shape[0]
        self.dtype: torch.dtype = hf_model.dtype
        decoder_layers = _find_decoder_layers(self.decoder, get_layer_count(self.config))
        if decoder_layers is None:
            raise InputError(f"{class_name} has no single stack of decoder layers. Use another architecture.")
        self.decoder_layers: list[nn.Module] = list(decoder_layers)

    @property
    def device(self) -> torch.device:
        """The device on which input tensors must be placed."""
        return get_execution_device(self.hf_model.get_input_embeddings())

    def get_text_modules(self) -> list[nn.Module]:
        """Return the submodules of the decoder and the LM head, without those of any image encoder."""
        return list(dict.fromkeys([*self.decoder.modules(), *self._head_modules]))

    @cached_property
    def config_modules(self) -> list[nn.Module]:
        """The modules whose `config` attribute is the decoder's config."""
        return [module for module in self.decoder.modules() if vars(module).get("config") is self.config]

    @cached_property
    def qk_projections(self) -> frozenset[nn.Module]:
        """The query and key projections of all attention modules."""
        return frozenset(
            module
            for name, module in self.decoder.named_modules()
            if name.removesuffix(".base_layer").rpartition(".")[2] in _QK_PROJECTION_NAMES
        )

    @cached_property
    def has_key_bias(self) -> bool:
        """Whether a Q/K projection has a bias. In Pythia and Qwen2 it far exceeds the variation of keys."""
        return any(getattr(module, "bias", None) is not None for module in self.qk_projections)

    @cached_property
    def has_rotary_positions(self) -> bool:
        """Whether the decoder takes `position_ids` and encodes them by rotation."""
        accepts_position_ids = "position_ids" in inspect.signature(type(self.decoder).forward).parameters
        return accepts_position_ids and any(
            "Rotary" in type(module).__name__ for module in self.decoder.modules()
        )

    @cached_property
    def is_offloaded(self) -> bool:
        """Whether some weights are copied from RAM or disk in every forward pass."""
        return any(parameter.is_meta for parameter in self.decoder.parameters())

    @contextmanager
    def use_eval_mode(self) -> Iterator[None]:
        """Temporarily disable gradients and dropout."""
        training_modules = [module for module in self.hf_model.modules() if module.training]
        for module in training_modules:
            module.training = False
        try:
            # `inference_mode` would cache inference tensors (rotary tables) that training cannot use.
            with torch.no_grad():
                yield
        finally:
            for module in training_modules:
                module.training = True

    @contextmanager
    def hook_layer(self, layer: int, hook: HiddenStateHook, *, prepend: bool = False) -> Iterator[None]:
        """Call `hook` with the hidden states [batch_size, token_count, hidden_size] of `layer`.

        If `hook` returns a tensor, it replaces the hidden states. Layer 0 is the input of the first decoder
        layer, and layer k is the output of decoder layer k. With `prepend`, existing hooks receive the
        replaced hidden states. A decoder layer that text inputs skip, such as Mllama's cross-attention, is
        treated as the identity.
        """

        def apply_to_input(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
            replacement = hook(args[0])
            return None if replacement is None else (replacement, *args[1:])

        def apply_to_output(_: nn.Module, __: Any, output: Any) -> Any:
            if isinstance(output, Tensor):
                return hook(output)
            replacement = hook(output[0])
            return None if replacement is None else (replacement, *output[1:])

        skipped_indices = getattr(self.config, "cross_attention_layers", None) or ()
        executed_indices = [
            index for index in range(len(self.decoder_layers)) if index not in skipped_indices
        ]
        if preceding_indices := [index for index in executed_indices if index < layer]:
            handle = self.decoder_layers[preceding_indices[-1]].register_forward_hook(
                apply_to_output, prepend=prepend
            )
        else:
            handle = self.decoder_layers[executed_indices[0]].register_forward_pre_hook(
                apply_to_input, prepend=prepend
            )
        with handle:
            yield

    def compute_logits(self, decoder_output: Any, hidden_states: Tensor) -> Tensor:
        """Return float32 logits [row_count, vocab_size] for final `hidden_states` [row_count, hidden_size].

        `decoder_output` is any output of the decoder; only its type is used. The model's forward method runs
        with a stubbed decoder, so that its logit scaling and soft-capping apply.
        """
        output = type(decoder_output)(last_hidden_state=hidden_states[:, None])
        input_ids = torch.zeros(len(hidden_states), 1, dtype=torch.long, device=self.device)
        with replace_forward(self.decoder, lambda *_, **__: output):
            return self.hf_model(input_ids=input_ids, use_cache=False).logits[:, 0].float()


def to_device(array: IntArray, device: torch.device) -> Tensor:
    """Copy `array` to `device` without synchronizing with queued CUDA work."""
    return torch.from_numpy(np.ascontiguousarray(array)).to(device, non_blocking=device.type == "cuda")
