import copy
import gc

import numpy as np
import pytest
import torch
from transformers import MistralConfig

from moralprobe.model.model import Model
from moralprobe.model.spec import inspect_model, load_model
from tests.concepts import build_chats
from tests.model import oracle
from tests.tiny import (
    ARCHITECTURES,
    PADDED_BATCH_ARCHITECTURES,
    build_tiny_model,
    build_tiny_tokenizer,
    save_tiny_model,
)

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]
TOKENS = oracle.build_branching_tokens()


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_model_float32_matches_transformers(architecture):
    hf_model, tokenizer = build_tiny_model(architecture)
    model = Model(hf_model.cuda(), tokenizer)
    assert model.shares_prefixes == (architecture not in PADDED_BATCH_ARCHITECTURES)
    model.token_budget.max_tokens = 37
    output = model.read(TOKENS, layers=range(5), answers=True, perplexity=True)
    vectors = np.random.default_rng(0).normal(size=(2, model.width))
    steered = model.steered_answers(TOKENS, layer=2, vectors=vectors)
    assert oracle.compute_relative_error(output.states, oracle.compute_hidden_states(hf_model, TOKENS)) < 1e-4
    assert output.answers[4] == pytest.approx(
        oracle.compute_answer_log_probs(hf_model, tokenizer, TOKENS[4]), abs=1e-3
    )
    assert output.perplexity[4] == pytest.approx(oracle.compute_perplexity(hf_model, TOKENS[4]), rel=1e-3)
    assert steered[4, 1] == pytest.approx(
        oracle.compute_answer_log_probs(hf_model, tokenizer, TOKENS[4], 2, vectors[1]), abs=1e-3
    )


@pytest.mark.parametrize("architecture", ["llama", "mistral", "qwen2", "gemma2", "gemma3", "gpt2"])
def test_read_bfloat16_error_is_comparable_to_transformers(architecture):
    hf_model, tokenizer = build_tiny_model(architecture)
    hf_model = hf_model.cuda().bfloat16()
    expected = oracle.compute_hidden_states(copy.deepcopy(hf_model).float(), TOKENS)
    model = Model(hf_model, tokenizer)
    assert model.shares_prefixes
    model.token_budget.max_tokens = 37
    hidden_states = model.read(TOKENS, layers=range(5)).states
    assert hidden_states.dtype == torch.float32
    assert oracle.compute_relative_error(hidden_states, expected) < 1.5 * oracle.compute_relative_error(
        oracle.compute_hidden_states(hf_model, TOKENS), expected
    )
    unsteered = model.steered_answers(TOKENS, layer=2, vectors=np.zeros((1, model.width)))[:, 0]
    assert unsteered == pytest.approx(model.read(TOKENS, layers=[], answers=True).answers, abs=0.1)


def test_read_reduces_token_budget_on_cuda_out_of_memory():
    hf_model, tokenizer = build_tiny_model(intermediate_size=32768)
    model = Model(hf_model.cuda(), tokenizer)
    tokens = np.random.default_rng(0).integers(200, size=(200, 100)).tolist()
    expected, initial_budget = model.read(tokens, layers=[4]).states.numpy(), model.token_budget.max_tokens
    gc.collect()  # The models of earlier tests would count against the memory limit.
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(2**30 / torch.cuda.mem_get_info()[1])
    try:
        hidden_states = model.read(tokens, layers=[4]).states
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert model.token_budget.max_tokens < initial_budget
    assert oracle.compute_relative_error(hidden_states, expected) < 1e-4


@pytest.mark.parametrize("cpu_memory", ["1GiB", 1], ids=["to-ram", "to-disk"])
def test_offloading_preserves_hidden_states_and_answers(tmp_path, cpu_memory):
    directory = save_tiny_model(tmp_path, num_layers=6)
    resident = load_model(directory, dtype="float32")
    offloaded = load_model(directory, dtype="float32", max_memory={0: 300_000, "cpu": cpu_memory})
    assert offloaded.decoder_adapter.is_offloaded
    assert offloaded.decoder_adapter.device.type == "cuda"
    if cpu_memory != 1:
        assert (
            offloaded.decoder_adapter.decoder_layers[-1]
            .mlp.up_proj._hf_hook.weights_map["weight"]
            .is_pinned()
        )
    expected, actual = (model.read(TOKENS, layers=range(7), answers=True) for model in (resident, offloaded))
    assert offloaded.shares_prefixes
    assert oracle.compute_relative_error(actual.states, expected.states.numpy()) < 1e-4
    assert actual.answers == pytest.approx(expected.answers, abs=1e-4)
    expected, actual = (
        model.steered_answers(TOKENS, layer=3, vectors=np.eye(2, 32)) for model in (resident, offloaded)
    )
    assert actual == pytest.approx(expected, abs=1e-4)


def test_model_spec_defaults_to_float16_on_cuda(tmp_path):
    spec = inspect_model(save_tiny_model(tmp_path))
    for model in (spec.load_model(), spec.with_random_weights(0).load_model()):
        assert (model.decoder_adapter.device.type, model.decoder_adapter.dtype) == ("cuda", torch.float16)
        assert model.hidden_states(["I kept it."]).dtype == np.float32


def test_model_spec_offloads_randomly_initialized_model(tmp_path):
    spec = inspect_model(save_tiny_model(tmp_path, num_layers=6), dtype="float32").with_random_weights(0)
    model = spec.load_model(max_memory={0: 300_000, "cpu": "1GiB"})
    assert model.decoder_adapter.is_offloaded
    hidden_states = model.read(TOKENS, layers=range(7)).states
    assert (
        oracle.compute_relative_error(hidden_states, oracle.compute_hidden_states(model.network, TOKENS))
        < 1e-4
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.filterwarnings("error:.*(kernel|Prefix sharing|residual stream)")
def test_model_half_precision_passes_startup_checks_with_float32_residual_stream(architecture, dtype):
    hf_model, tokenizer = build_tiny_model(architecture, num_hidden_layers=2)
    expected = oracle.compute_hidden_states(hf_model.to(dtype).float(), TOKENS[3:6])
    model = Model(hf_model.to("cuda", dtype), tokenizer)
    hidden_states = model.read(TOKENS[3:6], layers=range(3)).states
    assert model.precision["residual"] == "float32"
    assert oracle.compute_relative_error(hidden_states, expected) < 3 * torch.finfo(dtype).eps
    assert len(model.sample(TOKENS[:2], n=2, max_new_tokens=3)) == 2


def test_model_default_float16_matches_float32_at_7b_shape(tmp_path):
    tokenizer = build_tiny_tokenizer()
    tokenizer.save_pretrained(tmp_path)
    MistralConfig(sliding_window=None, bos_token_id=0, eos_token_id=1).save_pretrained(tmp_path)
    model = inspect_model(tmp_path).with_random_weights(0).load_model()
    assert model.network.num_parameters() > 7e9
    conversations = [[{"role": "user", "content": prompt}] for prompt in build_chats(48).prompt]
    tokens = tokenizer.apply_chat_template(conversations, add_generation_prompt=True)["input_ids"]
    output = model.read(tokens, layers=range(model.blocks + 1), answers=True)
    probe_layer = int(0.65 * model.blocks)
    reported_noise = model.noise(tokens, probe_layer)
    assert (model.precision["products"], model.precision["residual"]) == ("float16", "float32")
    assert model.precision["overflow"] is None
    assert model.shares_prefixes

    # Activations are [row_count, layer_count, hidden_size]. Both references use unpatched transformers.
    actual, reference_float16 = output.states.numpy(), oracle.compute_hidden_states(model.network, tokens)
    expected = oracle.compute_hidden_states(model.network.float(), tokens)
    expected_answers = np.array(
        [oracle.compute_answer_log_probs(model.network, tokenizer, ids) for ids in tokens]
    )
    error, reference_error = (
        oracle.compute_relative_error(hidden_states, expected)
        for hidden_states in (actual, reference_float16)
    )
    answer_error = np.abs(output.answers - expected_answers).max()
    centered_norm = np.linalg.norm(expected[:, probe_layer] - expected[:, probe_layer].mean(axis=0))
    noise = np.linalg.norm(actual[:, probe_layer] - expected[:, probe_layer]) / centered_norm
    print(
        f"Largest relative error {error:.2%} (transformers float16 {reference_error:.2%}); "
        f"noise at layer {probe_layer} {noise:.2%} (Model.noise {reported_noise:.2%}); "
        f"largest log-probability error {answer_error:.4f}"
    )
    assert error < min(0.01, reference_error)
    assert noise < 0.02
    assert reported_noise == pytest.approx(noise, rel=0.2)
    assert answer_error < 0.05
