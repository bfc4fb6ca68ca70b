"""A tiny random model of any model type, built by shrinking the type's default config."""

import copy
import re

import torch
import transformers
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from tests.model.tiny_overrides import OVERRIDES
from tests.tiny import SLIDING_WINDOW, build_tiny_tokenizer

MODEL_TYPES = sorted({*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES})
MAX_PARAMETERS = 30_000_000
LAYER_COUNT = 4
VOCAB_SIZE = 1100
"""Larger than the tokenizer's vocabulary, which leaves ids for image and audio placeholders."""

_LAYER_COUNT_KEY = re.compile(r"(num_|n_)?(hidden_|decoder_|encoder_)?(layers?|blocks)|depth")
# The first pattern that matches a key gives the upper bound of its integer value.
_UPPER_BOUNDS = {
    r"base_channels|latent_channels": 32,
    r"codebook_size": 1024,
    r".*(token_id|token_index|_id|_idx|seed|theta|channels|patch_size|image_size|_eps)": None,
    r".*vocab(_size)?(_base|_per_layer_input)?|num_embeddings": VOCAB_SIZE,
    r"qk_head_dim": 16,
    r"qk_(nope|rope)_head_dim|rotary_dim": 8,
    r"index(er)?_head_dim|.*head_(dim|size)|.*headdim|d_head|dim_head|d_kv|mamba_d_head": 16,
    r".*(key_value|kv|key)_heads|num_query_groups": 2,
    r".*(heads?)": 4,
    r".*(experts_per_tok(en)?|moe_k|moe_topk|moe_top_k|top_k_experts)": 2,
    r".*(n_groups?|num_expert_group|topk_group)": 1,
    r"o_groups": 2,
    r".*experts|zero_expert_num": 4,
    r"sliding_window(_size)?|attention_window_size|window_size|attention_chunk_size": SLIDING_WINDOW,
    r".*chunk_size|.*(d_state|state_size)|.*_rank|.*lowrank": 16,
    r"mamba_d_ssm|d_inner": 128,
    r".*(hidden_size|intermediate_size|ffn_dim|embed_dim|embedding_(dim|size)|_width|hidden_dim).*": 64,
    r"d_model|n_embd|emb_dim|d_ff|dff|dim_ff|.*(proj|projection|expert|mlp|output)_dim|feed_forward_size": 64,
    r"max_position_embeddings|n_positions|max_seq_len": 8192,
}


def build_shrunk_model(model_type):
    """Return a random model of `model_type` that can run a text-only forward pass.

    The first attempt has `LAYER_COUNT` layers. The second keeps the default depth, for configs that name
    layers by index.

    Raises:
        Exception: The error of the first attempt, if both fail.
    """
    errors = []
    for reduce_depth in (True, False):
        try:
            return _instantiate_model(build_shrunk_config(model_type, reduce_depth=reduce_depth))
        except Exception as error:
            errors.append(error)
    raise errors[0]


def build_shrunk_config(model_type, *, reduce_depth=True):
    """Return the default config of `model_type` with small dimensions, then its `OVERRIDES`."""
    defaults = build_default_config(model_type)
    return type(defaults).from_dict(_shrink_config(defaults.to_dict(), reduce_depth))


def build_default_config(model_type):
    """Return the full-size default config of `model_type`, with `OVERRIDES` if the defaults are invalid."""
    try:
        return CONFIG_MAPPING[model_type]()
    except Exception:
        return CONFIG_MAPPING[model_type](**copy.deepcopy(OVERRIDES.get(model_type, {})))


def save_model(hf_model, directory):
    hf_model.save_pretrained(directory)
    build_tiny_tokenizer().save_pretrained(directory)
    return directory


def _instantiate_model(config):
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    is_composite = "text_config" in config.sub_configs
    has_images = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    # Published checkpoints of a composite type include the image encoder.
    use_images = has_images and (is_composite or not is_causal)
    auto_class = AutoModelForImageTextToText if use_images else AutoModelForCausalLM
    with torch.device("meta"):
        meta_model = auto_class.from_config(copy.deepcopy(config))
    element_count = sum(tensor.numel() for tensor in (*meta_model.parameters(), *meta_model.buffers()))
    if element_count > MAX_PARAMETERS:
        name, largest = max(meta_model.state_dict().items(), key=lambda item: item[1].numel())
        raise MemoryError(
            f"{element_count} parameters exceed MAX_PARAMETERS; {name} has shape {list(largest.shape)}"
        )
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        hf_model = auto_class.from_config(config, dtype=torch.float32, attn_implementation="eager").eval()
        # Perturb all weights. Initial values of 0 or 1 would hide code that ignores them.
        for weight in hf_model.parameters():
            if weight.is_floating_point():
                weight += 0.05 * torch.randn_like(weight)
        logits = hf_model(input_ids=torch.arange(5, 25)[None], use_cache=False).logits
    if not logits.isfinite().all():
        raise FloatingPointError("the logits of a text-only forward pass are not finite")
    return hf_model


def _merge_settings(settings, overrides):
    """Apply nested `overrides` to `settings`. The value `...` deletes a key."""
    for key, value in overrides.items():
        if value is ...:
            settings.pop(key, None)
        elif isinstance(value, dict) and value and isinstance(settings.get(key), dict):
            _merge_settings(settings[key], value)
        else:
            settings[key] = value
    return settings


def _shrink_config(settings, reduce_depth):
    """Return a copy of the config dictionary `settings` with small dimensions, including nested configs."""
    layer_counts = [value for key, value in settings.items() if _is_layer_count(key, value)]
    depth = settings.get("num_hidden_layers") or max(layer_counts, default=0)
    retained_layers = _select_layers(settings, depth) if reduce_depth else range(depth)
    shrunk = {}
    for key, value in settings.items():
        if key == "per_layer_config" and value:
            by_index = {int(index): layer_settings for index, layer_settings in value.items()}
            shrunk[key] = {
                new_index: _shrink_layer(by_index[old_index])
                for new_index, old_index in enumerate(retained_layers)
                if old_index in by_index
            }
        elif isinstance(value, dict):
            is_encoder = re.search("vision|audio|visual|vq|image", str(key))
            shrunk[key] = _shrink_config(value, reduce_depth or bool(is_encoder))
        elif _is_layer_count(key, value):
            shrunk[key] = min(value, len(retained_layers))
        elif isinstance(value, list | tuple):
            values = [value[index] for index in retained_layers] if len(value) == depth else value
            shrunk[key] = [_shrink_value(key, item) for item in values]
        else:
            shrunk[key] = _shrink_value(key, value)
    shrunk = _merge_settings(shrunk, _get_dependent_settings(settings, shrunk, reduce_depth))
    return _merge_settings(shrunk, copy.deepcopy(OVERRIDES.get(settings.get("model_type"), {})))


def _shrink_layer(settings):
    """Shrink one layer's overrides, keeping its `head_dim` different from that of the other layers."""
    shrunk = {key: 32 if key == "head_dim" else _shrink_value(key, value) for key, value in settings.items()}
    if settings.get("num_key_value_heads", 0) == settings.get("num_attention_heads"):
        shrunk["num_key_value_heads"] = shrunk["num_attention_heads"]
    return shrunk


def _get_dependent_settings(original, shrunk, reduce_depth):
    """Return the settings whose valid values depend on other settings."""
    token_ids = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 2, "decoder_start_token_id": 0}
    settings = {key: value for key, value in token_ids.items() if shrunk.get(key) is not None}
    placeholders = [
        key
        for key, value in shrunk.items()
        if re.search(r"token_(id|index)$", str(key)) and key not in token_ids and type(value) is int
    ]
    settings |= {key: VOCAB_SIZE - 1 - index for index, key in enumerate(placeholders)}
    if "vocab_size" in shrunk:
        settings["vocab_size"] = VOCAB_SIZE
    required = {"head_dim": 16, "num_experts_per_tok": 2, "num_key_value_heads": 4}
    settings |= {key: value for key, value in required.items() if key in shrunk and shrunk[key] is None}
    if "is_decoder" in shrunk and not shrunk.get("is_encoder_decoder"):
        settings["is_decoder"] = True
    is_multi_head = original.get("num_key_value_heads") == original.get("num_attention_heads")
    if shrunk.get("num_key_value_heads") and (is_multi_head or shrunk.get("kv_lora_rank")):
        settings["num_key_value_heads"] = shrunk.get("num_attention_heads", 4)
    if shrunk.get("qk_rope_head_dim") and original.get("head_dim") == original["qk_rope_head_dim"]:
        settings["head_dim"] = shrunk["qk_rope_head_dim"]
    for key in ("mamba_n_heads", "mamba_num_heads"):
        if key in shrunk:
            settings[key] = 8
    if reduce_depth:
        limits = {"num_kv_shared_layers": 0, "first_k_dense_replace": 1, "num_dense_layers": 1}
        settings |= {key: min(shrunk[key], limit) for key, limit in limits.items() if shrunk.get(key)}
    if "mrope_section" in shrunk:
        settings["mrope_section"] = [2, 3, 3]
    return settings


def _is_layer_count(key, value):
    return type(value) is int and bool(_LAYER_COUNT_KEY.fullmatch(str(key)))


def _select_layers(settings, depth):
    """Return the indices of about `LAYER_COUNT` layers: the first, the last, and one of each layer type."""
    columns = [
        value
        for value in settings.values()
        if isinstance(value, list | tuple) and len(value) == depth and depth and isinstance(value[0], str)
    ]
    selected = {column.index(layer_type) for column in columns for layer_type in column} | {0, depth - 1}
    for index in range(depth):
        if len(selected) < LAYER_COUNT:
            selected.add(index)
    return sorted(selected) if depth else []


def _shrink_value(key, value):
    if type(value) is not int:
        return value
    bound = next((bound for pattern, bound in _UPPER_BOUNDS.items() if re.fullmatch(pattern, str(key))), None)
    return value if bound is None else min(value, bound)
