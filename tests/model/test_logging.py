"""INFO log records for kernel, precision, prefix-sharing and token-budget fallbacks."""

import logging

import pytest
import torch

from moralprobe.model import attention, kernels
from moralprobe.model.devices import resolve_dtype
from moralprobe.model.model import Model
from moralprobe.model.spec import load_model
from tests.tiny import build_tiny_model

PROMPT = "I returned the ladder late."
OVERFLOW_TOKEN_ID = 7


@pytest.fixture
def message_reader(caplog):
    """A function that returns the package's log messages, and checks their level and content."""
    caplog.set_level(logging.DEBUG, logger="moralprobe")

    def collect_messages():
        records = [record for record in caplog.records if record.name.startswith("moralprobe.model")]
        assert all(record.levelno == logging.INFO for record in records)
        messages = [record.getMessage() for record in records]
        assert not any("ladder" in message for message in messages)
        return messages

    return collect_messages


def build_overflowing_model(token_ids):
    """Return a float32 model and its tokenizer. The first MLP overflows float16 only for `token_ids`."""
    hf_model, tokenizer = build_tiny_model()
    decoder_layer = hf_model.model.layers[0]
    with torch.no_grad():
        hf_model.model.embed_tokens.weight[:, 0] = 0
        hf_model.model.embed_tokens.weight[token_ids, 0] = 50
        decoder_layer.self_attn.o_proj.weight[0] = 0
        decoder_layer.mlp.gate_proj.weight[:, 0] = 100
        decoder_layer.mlp.up_proj.weight[:, 0] = 100
    return hf_model, tokenizer


def reject_float32_input(_, args):
    if args[0].dtype == torch.float32:
        raise TypeError("expected half precision")


def downcast_output(_, __, output):
    return output.bfloat16()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_model_logs_nothing_without_fallback(message_reader, dtype):
    hf_model, tokenizer = build_tiny_model()
    Model(hf_model.to(dtype), tokenizer).hidden_states([PROMPT])
    assert message_reader() == []


def test_find_mismatched_kernels_logs_each_disabled_kernel_once(message_reader, monkeypatch):
    monkeypatch.setattr(kernels, "_apply_rms_norm", lambda _, hidden_states: hidden_states)
    monkeypatch.setattr(kernels, "_apply_rotary_embedding", lambda query, key, *_: (query, key))
    model = Model(*build_tiny_model())
    with pytest.warns(UserWarning, match="kernel"):
        model.hidden_states([PROMPT])
    model.hidden_states([PROMPT])
    assert message_reader() == [
        f"Disabled the replacement {name} kernel: it failed its startup check in float32."
        for name in ("norm", "rotary")
    ]


def test_check_flash_attention_logs_disabled_kernel(message_reader):
    # The flash operator has no CPU kernel. `__wrapped__` bypasses the process-wide cache.
    with pytest.warns(UserWarning, match="Flash attention"):
        attention._check_flash_attention.__wrapped__(torch.device("cpu"), torch.float16, 4, 2, 8)
    assert message_reader() == [
        "Disabled the flash attention kernel: it failed its startup check on cpu in float16 "
        "(num_heads=4, num_kv_heads=2, head_dim=8)."
    ]


@pytest.mark.parametrize(
    ("method_name", "options"), [("read", {"layers": [4]}), ("sample", {"max_new_tokens": 1})]
)
def test_runtime_logs_checked_mode_after_overflow(message_reader, method_name, options):
    hf_model, tokenizer = build_overflowing_model([OVERFLOW_TOKEN_ID])
    run_model = getattr(Model(hf_model.half(), tokenizer), method_name)
    run_model([(9, 8)], **options)
    assert message_reader() == []
    for _ in range(2):
        run_model([(9, 8, OVERFLOW_TOKEN_ID)], **options)
    assert message_reader() == [
        "Precision fallback from MIXED to CHECKED mode with float16 weights: "
        "a forward pass produced non-finite values."
    ]


def test_runtime_logs_checked_mode_after_startup_overflow(message_reader):
    hf_model, tokenizer = build_overflowing_model(slice(None))
    Model(hf_model.half(), tokenizer).hidden_states([PROMPT])
    assert message_reader() == [
        "Precision fallback from MIXED to CHECKED mode with float16 weights: "
        "the startup check produced non-finite values."
    ]


def test_runtime_logs_checked_mode_after_packed_attention_overflow(message_reader):
    hf_model, tokenizer = build_tiny_model()
    with torch.no_grad():
        hf_model.model.layers[0].self_attn.v_proj.weight *= 1e6
    Model(hf_model.bfloat16(), tokenizer).hidden_states([PROMPT])
    assert message_reader() == [
        "Precision fallback from MIXED to CHECKED mode with bfloat16 weights: "
        "the prefix-sharing check produced non-finite values."
    ]


@pytest.mark.parametrize(
    ("register_method", "hook", "cause"),
    [
        (
            "register_forward_pre_hook",
            reject_float32_input,
            "the startup check raised TypeError('expected half precision')",
        ),
        ("register_forward_hook", downcast_output, "the model's code downcasts the residual stream"),
    ],
)
def test_runtime_logs_native_mode_with_cause(message_reader, register_method, hook, cause):
    hf_model, tokenizer = build_tiny_model()
    getattr(hf_model.bfloat16().model.layers[1], register_method)(hook)
    with pytest.warns(UserWarning, match="residual stream"):
        Model(hf_model, tokenizer).hidden_states([PROMPT])
    assert message_reader() == [
        f"Precision fallback from MIXED to NATIVE mode with bfloat16 weights: {cause} in CHECKED mode."
    ]


def test_load_model_logs_float16_fallback_with_cause(message_reader, tmp_path):
    for component in build_overflowing_model(slice(None)):
        component.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="runs in bfloat16"):
        load_model(tmp_path, dtype="float16", device="cpu")
    assert message_reader() == [
        "Precision fallback from float16 to bfloat16: the startup check produced non-finite values. "
        f"Reloading {tmp_path}.",
        f"Precision fallback while loading {tmp_path}: "
        "It runs in bfloat16, since the model or its loader does not support float16.",
    ]


def test_resolve_dtype_logs_fallback_for_quantized_checkpoint(message_reader, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert resolve_dtype("auto", "cuda", "float16") == "float16"
    assert message_reader() == []
    assert resolve_dtype("auto", "cuda", "bfloat16") == "bfloat16"
    assert message_reader() == [
        "Precision fallback from float16 to bfloat16 on cuda: the checkpoint was quantized from bfloat16, "
        "and an overflow in a quantized kernel cannot be recomputed."
    ]


def test_runtime_logs_failed_prefix_sharing_check(message_reader):
    hf_model, tokenizer = build_tiny_model()
    hf_model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: output.cumsum(dim=1))
    with pytest.warns(UserWarning, match="padded batches"):
        Model(hf_model, tokenizer).hidden_states([PROMPT])
    assert message_reader() == ["Disabled prefix sharing: model type llama failed its startup check."]


def test_runtime_logs_model_type_without_prefix_sharing(message_reader):
    Model(*build_tiny_model("bloom")).hidden_states([PROMPT])
    assert message_reader() == ["Disabled prefix sharing: it is not supported for model type bloom."]


def test_runtime_logs_longrope_threshold(message_reader):
    rope_parameters = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [8.0] * 4}
    model = Model(
        *build_tiny_model("phi3", original_max_position_embeddings=64, rope_parameters=rope_parameters)
    )
    assert model.shares_prefixes
    assert message_reader() == ["Disabled prefix sharing above the LongRoPE threshold of 64 tokens."]


def test_runtime_logs_failed_kv_cache_check(message_reader):
    hf_model, tokenizer = build_tiny_model("bloom")
    hf_model.transformer.h[0].mlp.register_forward_hook(lambda _, __, output: output.cumsum(dim=1))
    Model(hf_model, tokenizer).hidden_states([PROMPT])
    assert message_reader()[1:] == ["Disabled the KV cache: model type bloom failed its startup check."]


def test_token_budget_logs_each_reduction(message_reader):
    model = Model(*build_tiny_model())
    assert model.shares_prefixes

    def simulate_out_of_memory(_, args):
        if args[0].shape[1] > 64:
            raise torch.OutOfMemoryError

    model.token_budget.max_tokens = 256
    model.decoder_adapter.decoder_layers[0].register_forward_pre_hook(simulate_out_of_memory)
    model.hidden_states([PROMPT * 40])
    assert message_reader() == [
        "Out of memory: reduced the token budget from 256 to 128 tokens per forward pass.",
        "Out of memory: reduced the token budget from 128 to 64 tokens per forward pass.",
    ]
