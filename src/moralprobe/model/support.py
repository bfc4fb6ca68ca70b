"""Config-based rejection of models and adapters whose activations cannot be extracted."""

import inspect
from collections.abc import Mapping
from typing import Any

from moralprobe.errors import InputError

_NOT_CAUSAL = "is not a causal language model"
_NO_LAYER_STACK = "has no single stack of decoder layers"
MULTIPLE_STREAMS = (
    "has several residual streams per token, so a layer has no single activation to extract or steer"
)
REPEATED_LAYERS = (
    "does not run each layer exactly once per token, so a layer has no single activation to extract"
)

_STREAM_COUNT_KEYS = ("altup_num_inputs", "hc_count", "hc_mult")
_LOOP_COUNT_KEYS = ("n_recurrent_loops", "loop_num_passes", "H_cycles", "L_cycles")

# The configs of these model types have no field that indicates the cause.
_UNSUPPORTED_TYPES = {
    model_type: cause
    for cause, model_types in {
        f"{_NOT_CAUSAL}: its tokens attend to later tokens": ("cpmant", "diffusion_gemma", "xlnet"),
        "cannot run on text alone: it requires an image": ("idefics", "kosmos-2"),
        "generates audio codes, not text": ("musicgen", "musicgen_melody"),
        "is an image classifier": ("shieldgemma2",),
        "generates robot actions, not text": ("pi0", "pi05"),
        "is a draft model, which runs only on another model's activations": (
            "gemma4_assistant",
            "gemma4_unified_assistant",
        ),
        f"{_NO_LAYER_STACK}: it has separate stacks for bytes and for patches": ("blt",),
        "has several residual streams per token: one for each predicted n-gram": ("prophetnet",),
        "has several residual streams per token: two, in reversible layers": ("reformer",),
    }.items()
    for model_type in model_types
}


def require_supported_model(config: Any, name: str, *, has_head: bool = False) -> None:
    """Raise `InputError` unless `config` describes a causal decoder with one activation per token and layer.

    Args:
        config: The Hugging Face config.
        name: The model's name, for the error message.
        has_head: Whether the model is loaded and has an LM head, even if no auto class maps its type.
    """
    if cause := _find_unsupported_cause(config, has_head):
        raise build_unsupported_model_error(f"{name} ({config.model_type})", cause)


def build_unsupported_model_error(name: str, cause: str) -> InputError:
    """Return the error for an unsupported model. `cause` is a predicate whose subject is `name`."""
    return InputError(f"{name} {cause}. Use another model, such as HuggingFaceTB/SmolLM2-135M-Instruct.")


def require_supported_adapter(adapter_config: Mapping[str, Any], name: str) -> None:
    """Raise `InputError` for a PEFT adapter that needs `PeftModel.forward`, which decoder calls bypass.

    Args:
        adapter_config: The fields of the adapter's config, as in adapter_config.json.
        name: The model's name, for the error message.
    """
    if adapter_config.get("num_virtual_tokens"):
        cause = "Prompt-learning adapters are not supported: they insert virtual tokens"
    elif invocation_tokens := adapter_config.get("alora_invocation_tokens"):
        cause = (
            f"Activated LoRA adapters (alora_invocation_tokens={invocation_tokens}) are not supported: they "
            "apply from the last invocation in a sequence, so a token's activation depends on later tokens"
        )
    elif adapter_config.get("peft_type") == "XLORA":
        cause = "X-LoRA adapters are not supported: they compute their scalings in a separate forward pass"
    else:
        return
    raise InputError(f"{name}: {cause}. Use a plain LoRA-style adapter.")


def _find_unsupported_cause(config: Any, has_head: bool) -> str | None:
    if config.model_type in _UNSUPPORTED_TYPES:
        return _UNSUPPORTED_TYPES[config.model_type]
    if config.is_encoder_decoder:
        return f"{_NOT_CAUSAL}: it is an encoder-decoder model"
    if cause := _find_head_cause(config, has_head):
        return cause
    text_config = config.get_text_config()
    if _is_bidirectional(text_config):
        return f"{_NOT_CAUSAL}: its tokens attend to later tokens"
    # With attention residuals, a layer's input combines the outputs of several earlier groups of layers.
    if _has_count_above_one(text_config, _STREAM_COUNT_KEYS) or getattr(
        text_config, "n_layers_per_attn_res_block", None
    ):
        return MULTIPLE_STREAMS
    return REPEATED_LAYERS if _has_count_above_one(text_config, _LOOP_COUNT_KEYS) else None


def _find_head_cause(config: Any, has_head: bool) -> str | None:
    """Return why transformers has no class that maps this model's token ids alone to logits, or None."""
    import transformers
    from transformers.models.auto import modeling_auto

    has_custom_code = "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or {})
    if has_custom_code or config.model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        return None
    class_name = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(config.model_type)
    if class_name is None:
        has_causal_text = (
            config.get_text_config().model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        )
        return None if has_head or has_causal_text else _NOT_CAUSAL
    _, *parameters = inspect.signature(getattr(transformers, class_name).forward).parameters.values()
    required_names = [
        parameter.name
        for parameter in parameters
        if parameter.default is parameter.empty
        and parameter.kind is parameter.POSITIONAL_OR_KEYWORD
        and parameter.name != "input_ids"
    ]
    return f"cannot run on text alone: it requires {' and '.join(required_names)}" if required_names else None


def _is_bidirectional(text_config: Any) -> bool:
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    model_type = text_config.model_type
    if model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES or model_type == "bert-generation":
        # XLM names the `is_decoder` setting `causal`.
        return not getattr(text_config, "causal", getattr(text_config, "is_decoder", False))
    return getattr(text_config, "use_bidirectional_attention", None) in (True, "all")


def _has_count_above_one(config: Any, keys: tuple[str, ...]) -> bool:
    return any((getattr(config, key, None) or 1) > 1 for key in keys)
