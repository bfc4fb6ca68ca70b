"""Architecture properties that are derived from a model's config."""

import math
from typing import Any

# In these model types, tokens interact only in the attention function, and positions come only from
# `position_ids`. That excludes recurrent layers, convolutional layers and ALiBi. Each type has a test.
PREFIX_SHARING_MODEL_TYPES = frozenset(
    {
        "gemma",
        "gemma2",
        "gemma3_text",
        "gpt2",
        "gpt_neox",
        "gpt_oss",
        "granite",
        "llama",
        "mistral",
        "mixtral",
        "olmo2",
        "phi",
        "phi3",
        "qwen2",
        "qwen3",
        "qwen3_moe",
        "smollm3",
    }
)


def get_layer_count(text_config: Any) -> int:
    """Return the number of decoder layers.

    `num_hidden_layers` counts the encoder's layers in the BART family, and attention sublayers in LongCat.
    """
    counts = (getattr(text_config, key, None) for key in ("decoder_layers", "num_layers"))
    return next(filter(None, counts), None) or text_config.num_hidden_layers


def get_layer_configs(text_config: Any) -> list[Any]:
    """Return one config per decoder layer.

    A heterogeneous `text_config` raises an error when a setting that varies by layer is accessed globally.
    """
    if getattr(text_config, "is_heterogeneous", False):
        return list(text_config.per_layer_config)
    return [text_config] * get_layer_count(text_config)


def get_auto_class(config: Any) -> Any:
    """Return the auto class for `config`. Some language models load only with their image encoder."""
    import transformers

    config_class = type(config)
    # Emu3ForCausalLM does not map the weight names of a checkpoint that includes the image tokenizer.
    has_text_class = config_class in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and config.model_type != "emu3"
    is_multimodal = config_class in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not has_text_class
    return transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM


def get_context_length(config: Any) -> float:
    """Return the maximum sequence length in `config`, or infinity if it declares none."""
    length = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    return length if length and length > 0 else math.inf


def get_longrope_threshold(config: Any) -> float:
    """Return the sequence length above which LongRoPE rescales all positions of a batch, or infinity."""
    rope_parameters = getattr(config, "rope_parameters", None) or {}
    return (
        rope_parameters["original_max_position_embeddings"]
        if rope_parameters.get("rope_type") == "longrope"
        else math.inf
    )
