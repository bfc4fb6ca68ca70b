import os
import subprocess
import sys
import warnings

import pytest
import torch

import moralprobe.onednn as onednn
from moralprobe.model import attention, kernels
from moralprobe.model.matmul import apply_linear
from moralprobe.model.model import Model
from tests.model import oracle
from tests.tiny import build_tiny_model

TOKENS = oracle.build_branching_tokens()


def compute_hidden_state_error(model):
    hidden_states = model.read(TOKENS, layers=range(5)).states
    return oracle.compute_relative_error(hidden_states, oracle.compute_hidden_states(model.network, TOKENS))


def raise_missing_operator(*_):
    raise AttributeError("no such operator")


@pytest.mark.parametrize(
    ("architecture", "function", "faulty_kernel", "name"),
    [
        ("llama", "_apply_rms_norm", lambda _, hidden_states: hidden_states, "norm"),
        (
            "llama",
            "_apply_gated_mlp",
            lambda mlp, hidden_states: mlp.down_proj(mlp.up_proj(hidden_states)),
            "MLP",
        ),
        ("llama", "_apply_rotary_embedding", lambda query, key, *_: (query, key), "rotary"),
        ("gemma3", "_apply_offset_rms_norm", raise_missing_operator, "norm"),
        ("bloom", "apply_linear", lambda inputs, weight, _: inputs @ weight.T, "linear"),
    ],
)
def test_runtime_disables_only_mismatched_kernel(monkeypatch, architecture, function, faulty_kernel, name):
    monkeypatch.setattr(kernels, function, faulty_kernel)
    model = Model(*build_tiny_model(architecture))
    with pytest.warns(UserWarning) as caught_warnings:
        assert compute_hidden_state_error(model) < 1e-4
    assert [str(warning.message).split(" kernel")[0] for warning in caught_warnings] == [
        f"The replacement {name}"
    ]
    assert model.shares_prefixes == (architecture != "bloom")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("architecture", ["qwen3", "gemma2", "gpt2"])
def test_runtime_keeps_correct_kernels_enabled(architecture, dtype):
    hf_model, tokenizer = build_tiny_model(architecture)
    assert Model(hf_model.to(dtype), tokenizer).runtime.capabilities.disabled_kernels == set()


def test_kernels_skip_module_with_overridden_forward():
    hf_model, tokenizer = build_tiny_model()
    layer = hf_model.model.layers[1].mlp.up_proj
    layer.forward = lambda inputs: 2 * torch.nn.functional.linear(inputs, layer.weight)
    model = Model(hf_model, tokenizer)
    with warnings.catch_warnings(action="error"):
        assert compute_hidden_state_error(model) < 1e-4
    assert model.shares_prefixes


@pytest.mark.parametrize("operator", [raise_missing_operator, lambda inputs, weight, *_: inputs @ weight.T])
def test_onednn_startup_check_detects_faulty_operator(monkeypatch, operator):
    assert onednn.is_available() == torch.backends.mkldnn.is_available()
    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", operator, raising=False)
    assert not onednn.is_available()


def compute_varlen_attention(
    query, key, value, query_starts, key_starts, *_, scale, window_size_left=None, **__
):
    """Reference implementation of `torch.ops.aten._flash_attention_forward`."""
    outputs = []
    for index in range(len(query_starts) - 1):
        query_slice, key_slice = (
            slice(*query_starts[index : index + 2]),
            slice(*key_starts[index : index + 2]),
        )
        tensors = [
            tensor.transpose(0, 1).float()
            for tensor in (query[query_slice], key[key_slice], value[key_slice])
        ]
        key_positions = torch.arange(len(key[key_slice]))
        distance = key_positions[-len(query[query_slice]) :, None] - key_positions
        mask = (distance >= 0) & (distance <= (len(key) if window_size_left is None else window_size_left))
        attended = torch.nn.functional.scaled_dot_product_attention(
            *tensors, mask, scale=scale, enable_gqa=True
        )
        outputs.append(attended.transpose(0, 1))
    return (torch.cat(outputs).to(query.dtype),)


def compute_attention_without_window(*args, window_size_left=None, **options):
    return compute_varlen_attention(*args, **options)


@pytest.mark.parametrize("operator", [compute_varlen_attention, compute_attention_without_window, None])
def test_flash_attention_is_used_only_if_startup_check_passes(monkeypatch, operator):
    # The real operator has no CPU kernel.
    if operator:
        monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", operator)
    monkeypatch.setattr(attention, "_is_flash_available", lambda _: True)
    hf_model, tokenizer = build_tiny_model("qwen2")
    expected = oracle.compute_hidden_states(hf_model.half().float(), TOKENS)
    model = Model(hf_model.half(), tokenizer)
    with warnings.catch_warnings(record=True, action="always") as caught_warnings:
        hidden_states = model.read(TOKENS, layers=range(5)).states
    attention._check_flash_attention.cache_clear()
    assert model.shares_prefixes
    assert oracle.compute_relative_error(hidden_states, expected) < 0.005
    assert len(caught_warnings) == (operator is not compute_varlen_attention)


@pytest.mark.skipif(not onednn.CROSSOVER_ROW_COUNT, reason="oneDNN is not used on this processor")
def test_onednn_memory_is_bounded_across_batch_sizes():
    script = (
        "import psutil, torch; from moralprobe.onednn import apply_linear\n"
        "for row_count in range(1, 801):\n"
        "    apply_linear(torch.ones(row_count, 32), torch.ones(64, 32))\n"
        "    if row_count in (200, 800): print(psutil.Process().memory_info().rss)"
    )
    environment = {name: value for name, value in os.environ.items() if "CACHE_CAPACITY" not in name}
    early_rss, late_rss = map(
        int, subprocess.check_output([sys.executable, "-c", script], env=environment).split()
    )
    assert late_rss - early_rss < 50e6


@pytest.mark.skipif(not onednn.CROSSOVER_ROW_COUNT, reason="oneDNN is not used on this processor")
@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_prepacked_weight_cache_respects_byte_limit_and_expires_after_each_call(architecture, monkeypatch):
    prepacked_bytes, original_prepack = [], onednn.prepack_weight
    monkeypatch.setattr(
        onednn,
        "prepack_weight",
        lambda weight: prepacked_bytes.append(weight.nbytes) or original_prepack(weight),
    )
    hf_model, tokenizer = build_tiny_model(architecture)
    model = Model(hf_model, tokenizer)
    model.read(TOKENS[:1], layers=[4])
    assert not prepacked_bytes
    model.token_budget.max_tokens = 4
    for byte_limit in (2**30, 20_000):
        monkeypatch.setattr("moralprobe.model.matmul.MAX_PREPACKED_BYTES", byte_limit)
        prepacked_bytes.clear()
        hidden_states = model.read(TOKENS, layers=range(5)).states
        assert (
            oracle.compute_relative_error(hidden_states, oracle.compute_hidden_states(hf_model, TOKENS))
            < 1e-5
        )
        assert 0 < sum(prepacked_bytes) <= byte_limit
        for weight in hf_model.parameters():
            weight.data *= 1.1


def test_apply_linear_dispatches_to_onednn_only_below_row_threshold(monkeypatch):
    dispatched_shapes = []
    monkeypatch.setattr(onednn, "CROSSOVER_ROW_COUNT", 6)
    monkeypatch.setattr(
        onednn, "apply_linear", lambda inputs, *_: dispatched_shapes.append(inputs.shape[:-1])
    )
    for batch_shape in ((0,), (5,), (6,), (1, 5), (2, 3)):
        apply_linear(torch.ones(*batch_shape, 8), torch.ones(4, 8))
    assert dispatched_shapes == [(5,), (1, 5)]
