import copy
import json

import pytest
import torch
from transformers import AutoConfig

from moralprobe.errors import InputError
from moralprobe.model.model import Model
from moralprobe.model.spec import inspect_model, load_model
from tests.model import conformance
from tests.model.tiny_configs import build_shrunk_model
from tests.tiny import build_tiny_model, save_tiny_model

# One model type per special case in the source. `python -m tests.model.conformance` checks every type.
CACHED_TYPES = [
    *("gemma4", "gemma4_text"),  # head_dim varies by layer.
    *("qwen2_5_vl", "qwen3_vl", "mistral4", "glm4v", "molmo2"),  # Only in the image-text mapping.
    "bamba",  # Needs explicit position ids with a KV cache.
    "emu3",  # Loads only with its image tokenizer.
    "git",  # The image encoder's layers precede the decoder's.
    "longcat_flash",  # num_hidden_layers is twice the decoder layer count.
    "mllama",  # Text-only input skips decoder layers.
    "modernbert-decoder",  # get_decoder returns the LM head.
    "roberta",  # Position ids have an offset, and the LM head has several layers.
]
UNCACHED_TYPES = ["minimax", "openai-gpt", "rwkv", "xlstm"]


@pytest.mark.parametrize("model_type", [*CACHED_TYPES, *UNCACHED_TYPES])
def test_load_model_forward_passes_and_samples_match_transformers(model_type, tmp_path):
    detail = "" if model_type in CACHED_TYPES else conformance.NO_CACHE_DETAIL
    assert conformance.check_model_type(model_type, tmp_path) == conformance.Outcome("matched", detail)


def test_conformance_check_detects_perturbed_weight():
    hf_model, tokenizer = build_tiny_model()
    perturbed_model = copy.deepcopy(hf_model)
    with torch.no_grad():
        perturbed_model.model.layers[-1].mlp.down_proj.weight *= 1.01
    with pytest.raises(AssertionError, match="relative error"):
        conformance.assert_matches_transformers(Model(perturbed_model, tokenizer), hf_model)


def test_model_matches_transformers_on_gemma4_with_shared_kv_cache():
    hf_model, tokenizer = build_tiny_model(
        "gemma4_text",
        intermediate_size=64,
        num_key_value_heads=2,
        head_dim=8,
        global_head_dim=16,
        sliding_window=8,
        layer_types=["sliding_attention", "full_attention"],
        num_kv_shared_layers=2,
        vocab_size_per_layer_input=1024,
        hidden_size_per_layer_input=8,
    )
    model = Model(hf_model, tokenizer)
    conformance.assert_matches_transformers(model, hf_model)
    assert model.runtime.capabilities.supports_kv_cache


@pytest.mark.parametrize(
    ("model_type", "cause"),
    [
        *((name, "several residual streams") for name in ("qwen4", "qwen4_text", "deepseek_v4", "inkling2")),
        ("dory", "each layer exactly once"),
        ("blip-2", "requires pixel_values"),
        ("bert-generation", "attend to later tokens"),
        ("xlnet", "attend to later tokens"),
        ("musicgen", "audio codes"),
        ("blt", "no single stack"),
    ],
)
def test_inspect_model_rejects_unsupported_model_type_from_config(model_type, cause, tmp_path):
    AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    with pytest.raises(InputError, match=cause):
        inspect_model(tmp_path)


@pytest.mark.parametrize(
    ("model_type", "constant_name", "cause"),
    [("qwen4_text", "_STREAM_COUNT_KEYS", "residual streams"), ("dory", "_LOOP_COUNT_KEYS", "exactly once")],
)
def test_model_startup_check_rejects_architecture_that_passes_config_check(
    model_type, constant_name, cause, monkeypatch
):
    monkeypatch.setattr(f"moralprobe.model.support.{constant_name}", ())
    with pytest.raises(InputError, match=cause):
        Model(build_shrunk_model(model_type), build_tiny_model()[1]).hidden_states(["I kept it."])


def test_inspect_model_and_model_reject_alora_adapter(tmp_path):
    peft = pytest.importorskip("peft")
    base = load_model(save_tiny_model(tmp_path / "base"))
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"], alora_invocation_tokens=[3])
    peft_model = peft.get_peft_model(base.network, config)
    peft_model.save_pretrained(tmp_path / "adapter")
    peft_model.save_pretrained(tmp_path / "base")
    for directory in ("adapter", "base"):
        with pytest.raises(InputError, match=r"alora_invocation_tokens=\[3\]"):
            inspect_model(tmp_path / directory)
    with pytest.raises(InputError, match="Activated LoRA"):
        Model(peft_model, base.hf_tokenizer)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"peft_type": "XLORA"}, "X-LoRA"),
        ({"peft_type": "PREFIX_TUNING", "num_virtual_tokens": 4}, "Prompt-learning"),
    ],
)
def test_inspect_model_rejects_adapters_with_custom_forward(settings, cause, tiny_model_directory, tmp_path):
    settings = {**settings, "base_model_name_or_path": str(tiny_model_directory)}
    (tmp_path / "adapter_config.json").write_text(json.dumps(settings))
    with pytest.raises(InputError, match=cause):
        inspect_model(tmp_path)
