"""Settings of the model types whose default config does not shrink to a valid one by the general rules.

A type's entry also applies where its config is nested in another type's.
"""


def _build_mrope(*section):
    return {"rope_parameters": {"mrope_section": list(section)}}


_HYBRID_PERIOD = {"attn_layer_period": 2, "attn_layer_offset": 1}
_VOCABULARY_MAP = {"vocabulary_map": {"<image>": 1090, "<|extra_200|>": 1091}}
_MOLMO = {"adapter_config": {"vision_feature_layer": [1, 0]}}
_ASSISTANT = {
    "text_config": {
        "model_type": "gemma4_text",
        "hidden_size_per_layer_input": 0,
        "vocab_size_per_layer_input": 0,
    }
}
# Replaces an image encoder that needs timm.
_CLIP = {
    "model_type": "clip_vision_model",
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_hidden_layers": 1,
}

OVERRIDES = {
    "apertus1p5": {
        "audio_config": {"codebook_dim": 64},
        "image_token_offset": 1100,
        "audio_token_offset": 2124,
        "text_config": {"vocab_size": 3200},
    },
    "bamba": {"attn_layer_indices": [1, 3]},
    "chameleon": _VOCABULARY_MAP,
    "cohere_compass_text": {
        "rope_parameters": {
            "full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}
        }
    },
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_ocr2": {"text_config": {"mlp_layer_types": ["dense", "sparse", "sparse", "sparse"]}},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1},
    "dots3_note": {
        "vision_config": {"adapter_in_dim": 64, "adapter_out_dim": 64},
        "audio_config": {"adapter_input_size": 64, "adapter_out_dim": 64},
    },
    "emu3": _VOCABULARY_MAP,
    "ernie4_5_vl_moe_text": _build_mrope(3, 3, 2),
    "falcon_h1": {"mamba_d_head": 16},
    "fast_vlm": {"vision_config": _CLIP},
    "gemma4_assistant": _ASSISTANT,
    "glm4v_text": _build_mrope(2, 3, 3),
    "glm4v_moe_text": _build_mrope(2, 1, 1),
    "glm_ocr_text": _build_mrope(2, 3, 3),
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "1/2"},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "hunyuan_vl_text": _build_mrope(2, 2, 2, 2),
    "hy_v4_vl_text": _build_mrope(2, 1, 1),
    "jamba": _HYBRID_PERIOD,
    "kolibri1_1": {"index_layers": ..., "kv_source_layers": ..., "index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "mllama_text_model": {"cross_attention_layers": [1]},
    "molmo2": _MOLMO,
    "molmo3": _MOLMO,
    # The sliding window defaults to the context length. The KV cache applies it; the attention mask does not.
    "moshi": {"sliding_window": 3000},
    "paddleocr_vl_text": _build_mrope(2, 3, 3),
    "perception_lm": {"vision_config": {**_CLIP, "model_args": {"embed_dim": 64}}},
    "qwen2_5_omni_text": _build_mrope(2, 3, 3),
    "qwen2_5_vl_text": _build_mrope(2, 3, 3),
    "qwen2_vl_text": _build_mrope(2, 3, 3),
    "qwen4_exp_text": {
        "indexer_n_heads": 4,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 8,
        "indexer_compress_ratio": 2,
    },
    "reformer": {"axial_pos_embds_dim": [32, 32]},
    "step3p7": {"text_config": {"sliding_window": 8}},
    "xlm": {"causal": True},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": ["linear_attention", "hybrid"] * 2, "attention_hidden_size": 128},
    "zamba2": {
        "n_mamba_heads": 8,
        "mamba_headdim": 16,
        "attention_hidden_size": 128,
        "attention_head_dim": 32,
    },
}
