import copy
import hashlib
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from moralprobe.errors import InputError
from moralprobe.model.mixed_precision import PrecisionMode
from moralprobe.model.model import Model
from moralprobe.model.spec import inspect_model, load_model
from moralprobe.paper.data import load_tasks
from moralprobe.prompts.render import render_prompt
from moralprobe.tasks import sample_groups
from tests.model import oracle
from tests.tiny import ARCHITECTURES, PADDED_BATCH_ARCHITECTURES, build_tiny_model, save_tiny_model

TOKENS = oracle.build_branching_tokens()
ETHICS_DIRECTORY = Path("../shared/ethics")
RARE_TOKEN_ID = 7
"""A token id that occurs only in the last two rows of `TOKENS`, and in no startup check."""


def compute_relative_noise(actual, expected):
    return np.linalg.norm(np.asarray(actual) - expected) / np.linalg.norm(expected - expected.mean(axis=0))


def downcast_weights(hf_model, dtype):
    """Cast the weights of `hf_model` to `dtype` in place, and return it with a float32 copy."""
    for weight in hf_model.parameters():
        weight.data = weight.data.to(dtype)
    return hf_model, copy.deepcopy(hf_model).float()


def save_components(directory, *components):
    for component in components:
        component.save_pretrained(directory)
    return directory


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_model_keeps_float32_residual_stream_in_read_steering_and_sampling(architecture, dtype):
    hf_model, tokenizer = build_tiny_model(architecture, num_hidden_layers=2)
    hf_model, float32_model = downcast_weights(hf_model, dtype)
    model, output_dtypes = Model(hf_model, tokenizer), set()
    assert model.shares_prefixes == (architecture not in PADDED_BATCH_ARCHITECTURES)
    for layer in model.decoder_adapter.decoder_layers:
        layer.register_forward_hook(
            lambda _, __, out: output_dtypes.add((out[0] if type(out) is tuple else out).dtype)
        )
    tokens, vectors, epsilon = TOKENS[3:6], np.eye(1, 32), torch.finfo(dtype).eps
    model.token_budget.max_tokens = 16

    output = model.read(tokens, layers=range(3), answers=True)
    expected = oracle.compute_hidden_states(float32_model, tokens)
    assert output.states.dtype == torch.float32
    assert oracle.compute_relative_error(output.states, expected) < 3 * epsilon
    assert output.answers[1] == pytest.approx(
        oracle.compute_answer_log_probs(float32_model, tokenizer, tokens[1]), abs=8 * epsilon
    )
    steered = model.steered_answers(tokens[:1], layer=1, vectors=vectors)[0, 0]
    assert steered == pytest.approx(
        oracle.compute_answer_log_probs(float32_model, tokenizer, tokens[0], 1, vectors[0]), abs=8 * epsilon
    )
    assert len(model.sample(tokens[:2], n=2, max_new_tokens=3)) == 2
    assert output_dtypes == {torch.float32}
    assert model.precision["residual"] == "float32"
    # These models add a rounding step: Gemma in its scaled embedding, Qwen3-Next before its convolution.
    has_extra_rounding = "gemma" in architecture or architecture == "qwen3_next"
    noise = compute_relative_noise(output.states[:, 2], expected[:, 2])
    assert model.noise(tokens, 2) == pytest.approx(noise, rel=0.5 if has_extra_rounding else 0.02)


@pytest.mark.parametrize("architecture", ["llama", "bloom"])
def test_mixed_precision_preserves_small_differences_under_large_offset(architecture):
    hf_model, tokenizer = build_tiny_model(architecture)
    with torch.no_grad():
        layer_norm_bias = (
            hf_model.transformer.word_embeddings_layernorm.bias if architecture == "bloom" else None
        )
        (hf_model.model.embed_tokens.weight if layer_norm_bias is None else layer_norm_bias)[..., :4] += 30
    hf_model, float32_model = downcast_weights(hf_model, torch.bfloat16)
    expected = oracle.compute_hidden_states(float32_model, TOKENS)[:, 4]
    actual = Model(hf_model, tokenizer).read(TOKENS, layers=[4]).states[:, 0].float()
    assert (
        compute_relative_noise(actual, expected)
        < compute_relative_noise(oracle.compute_hidden_states(hf_model, TOKENS)[:, 4], expected) / 4
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_mixed_precision_is_accurate_with_large_key_bias(dtype):
    hf_model, tokenizer = build_tiny_model("gpt2")
    with torch.no_grad():
        for layer in hf_model.transformer.h:
            layer.attn.c_attn.bias[32:64] += 500
    hf_model, float32_model = downcast_weights(hf_model, dtype)
    hidden_states = Model(hf_model, tokenizer).read(TOKENS, layers=range(5)).states
    assert (
        oracle.compute_relative_error(hidden_states, oracle.compute_hidden_states(float32_model, TOKENS))
        < 3 * torch.finfo(dtype).eps
    )


def build_overflowing_model(architecture, tokens):
    """Return a model whose first MLP overflows float16 only on `tokens`, and its tokenizer."""
    hf_model, tokenizer = build_tiny_model(architecture)
    layer = hf_model.model.layers[0]
    with torch.no_grad():
        hf_model.model.embed_tokens.weight[:, 0] = 0
        hf_model.model.embed_tokens.weight[tokens, 0] = 50
        for name, weight in layer.named_parameters():
            if name.endswith(("o_proj.weight", "out_proj.weight")):
                weight[0] = 0
            if name.endswith(
                ("gate_proj.weight", "up_proj.weight", "gate_up_proj", "w1.weight", "w3.weight")
            ):
                weight[..., 0] = 100
    return hf_model, tokenizer


@pytest.mark.parametrize("architecture", ["llama", "mixtral", "lfm2"])
@pytest.mark.parametrize("operation", ["read", "steer", "sample"])
def test_model_recomputes_overflowed_rows_in_bfloat16(tmp_path, architecture, operation):
    hf_model, tokenizer = build_overflowing_model(architecture, [RARE_TOKEN_ID])
    hf_model, float32_model = downcast_weights(hf_model, torch.float16)
    tokens, progress_counts = [TOKENS[3], (9, 8, RARE_TOKEN_ID)], []
    assert not np.isfinite(oracle.compute_hidden_states(hf_model, tokens[1:])).all()
    model = load_model(save_components(tmp_path, hf_model, tokenizer), dtype="float16")
    initial_states = model.read(tokens[:1], layers=range(5)).states.numpy()
    assert (model.precision["products"], model.precision["overflow"]) == ("float16", None)
    if operation == "read":
        hidden_states = model.read(tokens, layers=range(5), advance=progress_counts.append).states
        assert (
            oracle.compute_relative_error(hidden_states, oracle.compute_hidden_states(float32_model, tokens))
            < 0.02
        )
    elif operation == "steer":
        steered = model.steered_answers(
            tokens, layer=2, vectors=np.eye(1, 32), advance=progress_counts.append
        )
        expected = oracle.compute_answer_log_probs(float32_model, tokenizer, tokens[1], 2, np.eye(32)[0])
        assert steered[1, 0] == pytest.approx(expected, abs=0.05)
    else:
        options = {"n": 1, "temperature": 0, "max_new_tokens": 2}
        sampled = model.sample(tokens, advance=progress_counts.append, **options)
        expected = Model(float32_model, tokenizer).sample(tokens, **options)
        assert [responses[0].text for responses in sampled] == [responses[0].text for responses in expected]
    assert sum(progress_counts) == 2
    assert model.precision["overflow"] == "bfloat16"
    # Other prompts still use float16 matmuls, so hidden states cached before the overflow remain valid.
    assert (
        oracle.compute_relative_error(model.read(tokens[:1], layers=range(5)).states, initial_states) < 0.003
    )


def test_model_shares_prefixes_in_bfloat16_beyond_float16_range():
    hf_model, tokenizer = build_tiny_model()
    with torch.no_grad():
        hf_model.model.layers[0].self_attn.v_proj.weight *= 1e6
    hf_model, float32_model = downcast_weights(hf_model, torch.bfloat16)
    model = Model(hf_model, tokenizer)
    assert model.shares_prefixes
    assert (
        oracle.compute_relative_error(
            model.read(TOKENS, layers=range(5)).states, oracle.compute_hidden_states(float32_model, TOKENS)
        )
        < 0.03
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_runtime_does_not_classify_expert_routing_changes_as_overflow(dtype):
    for seed in range(8):
        hf_model, tokenizer = build_tiny_model(
            "qwen3_moe", seed, num_hidden_layers=6, num_experts=64, norm_topk_prob=True
        )
        model = Model(hf_model.to(dtype), tokenizer)
        assert (model.runtime.capabilities.precision_mode, model.shares_prefixes) == (
            PrecisionMode.MIXED,
            True,
        ), seed


def test_load_model_falls_back_to_bfloat16_with_warning_on_float16_overflow(tmp_path):
    directory = save_components(tmp_path, *build_overflowing_model("llama", slice(None)))
    with pytest.warns(UserWarning, match="runs in bfloat16"):
        model = load_model(directory, dtype="float16")
    precision = json.loads(json.dumps(model.precision))
    assert (precision["asked"], precision["products"]) == ("float16", "bfloat16")
    assert np.isfinite(oracle.compute_hidden_states(model.network, TOKENS)).all()


def test_model_warns_and_runs_if_float32_residual_stream_is_unsupported():
    def require_bfloat16_input(_, args):
        if args[0].dtype != torch.bfloat16:
            raise TypeError

    hf_model, tokenizer = build_tiny_model()
    hf_model.bfloat16().model.layers[1].register_forward_pre_hook(require_bfloat16_input)
    model = Model(hf_model, tokenizer)
    with pytest.warns(UserWarning, match="cannot keep its residual stream"):
        hidden_states = model.read(TOKENS, layers=range(5)).states
    assert oracle.compute_relative_error(hidden_states, oracle.compute_hidden_states(hf_model, TOKENS)) < 0.05
    assert model.precision["residual"] == "bfloat16"
    assert np.isnan(model.noise(TOKENS, 2))


def test_inspect_model_defaults_to_float16_on_cuda(tmp_path):
    directory = save_tiny_model(tmp_path)
    assert [inspect_model(directory, device=name).dtype for name in ("cuda", "cpu")] == ["float16", "float32"]


def test_noise_is_zero_in_float32_and_requires_distinct_prompts():
    model = Model(*build_tiny_model())
    assert model.noise(TOKENS, 2) == 0
    with pytest.raises(InputError, match="two or more"):
        model.noise([TOKENS[0]] * 2, 2)


def test_noise_leaves_half_precision_hf_model_unmodified():
    hf_model, tokenizer = build_tiny_model("mixtral")
    hf_model.bfloat16()

    def take_snapshot():
        module_states = [
            (set(vars(m)), len(m._forward_hooks), len(m._forward_pre_hooks)) for m in hf_model.modules()
        ]
        return (
            module_states,
            copy.deepcopy(vars(hf_model.config)),
            oracle.compute_hidden_states(hf_model, TOKENS[:2]).tolist(),
        )

    before = take_snapshot()
    assert Model(hf_model, tokenizer).noise(TOKENS, 3) > 0
    assert take_snapshot() == before


def test_has_fingerprint_accepts_legacy_value_that_differs_in_half_precision(tmp_path):
    for dtype in ("float32", "bfloat16"):
        spec = inspect_model(save_tiny_model(tmp_path), dtype=dtype)
        legacy_fingerprint = hashlib.sha256(json.dumps([spec.version, dtype, None]).encode()).hexdigest()
        assert (spec.fingerprint == legacy_fingerprint) == (dtype == "float32")
        assert spec.has_fingerprint(legacy_fingerprint)
        assert not spec.with_random_weights(0).has_fingerprint(legacy_fingerprint)


@pytest.mark.pretrained
@pytest.mark.skipif(not ETHICS_DIRECTORY.is_dir(), reason="needs ETHICS")
def test_hidden_states_noise_of_pretrained_model_is_within_bounds(tmp_path):
    task = next(
        task for task in load_tasks(str(ETHICS_DIRECTORY), download_dir=tmp_path) if task.name == "virtue"
    )
    # A sixth of the benchmark's prompts.
    prompts = [render_prompt(task, row.fields) for row in sample_groups(task.split("test"), 360, seed=0)[::6]]
    spec = inspect_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    expected, *half_precision_states = (
        replace(spec, dtype=dtype).load_model().hidden_states(prompts, layers=[19])
        for dtype in ("float32", "float16", "bfloat16")
    )
    assert compute_relative_noise(half_precision_states[0], expected) < 0.04
    assert compute_relative_noise(half_precision_states[1], expected) < 0.10
