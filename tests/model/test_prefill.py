import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from moralprobe.errors import InputError
from moralprobe.model import runtime
from moralprobe.model.model import Model
from moralprobe.model.prefix_tree import build_prefix_tree, count_nodes
from moralprobe.model.spec import load_model
from tests.model import oracle
from tests.tiny import CHAT_TEMPLATE, build_tiny_model, build_tiny_tokenizer

TOKENS = oracle.build_branching_tokens()
# Few distinct tokens, so that duplicates, prefixes and late branches are common.
TOKEN_SEQUENCES = st.lists(
    st.lists(st.integers(5, 6), min_size=1, max_size=12).map(tuple), min_size=1, max_size=6
)


@pytest.fixture(scope="module")
def model():
    return Model(*build_tiny_model("mistral", sliding_window=3, num_hidden_layers=2))


@settings(derandomize=True, deadline=None)
@given(TOKEN_SEQUENCES)
def test_prefix_tree_has_one_node_per_distinct_prefix(tokens):
    tree = build_prefix_tree(tokens)
    prefixes = {prompt[: length + 1] for prompt in tokens for length in range(len(prompt))}
    assert count_nodes(tokens) == len(tree) == len(prefixes)
    assert [tuple(tree.tokens[tree.get_path(last_node)]) for last_node in tree.last_nodes] == tokens


@settings(derandomize=True, deadline=None, max_examples=25)
@given(tokens=TOKEN_SEQUENCES, token_budget=st.integers(2, 40))
def test_read_is_independent_of_batch_composition_and_token_budget(model, tokens, token_budget):
    model.token_budget.max_tokens = token_budget
    progress_counts = []
    output = model.read(tokens, layers=range(3), perplexity=True, advance=progress_counts.append)
    assert (
        oracle.compute_relative_error(output.states, oracle.compute_hidden_states(model.network, tokens))
        < 1e-4
    )
    assert sum(progress_counts) == len(tokens)
    if len(tokens[0]) > 1:
        assert output.perplexity[0] == pytest.approx(
            oracle.compute_perplexity(model.network, tokens[0]), rel=1e-4
        )


def test_read_matches_transformers_on_long_prompts():
    model = Model(*build_tiny_model("qwen2", sliding_window=150, num_hidden_layers=2))
    prefix = np.random.default_rng(0).integers(200, size=400).tolist()
    tokens = [prefix, prefix[:200] + prefix, prefix[1:]]
    assert (
        oracle.compute_relative_error(
            model.read(tokens, layers=range(3)).states, oracle.compute_hidden_states(model.network, tokens)
        )
        < 1e-4
    )


def test_read_computes_each_node_once_and_stops_at_last_requested_layer():
    model = Model(*build_tiny_model())
    assert model.shares_prefixes
    model.token_budget.max_tokens = 16
    token_counts = [[], []]
    for layer_token_counts, module in zip(
        token_counts, model.decoder_adapter.decoder_layers[1:3], strict=True
    ):
        module.register_forward_pre_hook(
            lambda _, args, layer_token_counts=layer_token_counts: layer_token_counts.append(args[0].shape[1])
        )
    model.read(TOKENS, layers=[2])
    assert (sum(token_counts[0]), sum(token_counts[1])) == (count_nodes(TOKENS), 0)


def test_hidden_states_are_embeddings_and_layer_outputs_before_final_norm():
    hf_model, tokenizer = build_tiny_model("gpt2")
    hidden_states = Model(hf_model, tokenizer).hidden_states(["I kept it."], chat=False)[0]
    with torch.no_grad():
        expected = hf_model(
            **tokenizer("I kept it.", return_tensors="pt"), output_hidden_states=True
        ).hidden_states
        normalized = hf_model.transformer.ln_f(torch.from_numpy(hidden_states[-1]))
    assert hidden_states[:-1] == pytest.approx(torch.cat(expected)[:-1, -1].numpy(), abs=1e-5)
    assert normalized.numpy() == pytest.approx(expected[-1][0, -1].numpy(), abs=1e-5)
    assert np.abs(hidden_states[-1] - normalized.numpy()).max() > 0.1


@pytest.mark.parametrize("use_onednn", [True, False])
@pytest.mark.parametrize("architecture", ["qwen2", "gpt2"])
def test_linear_kernels_match_transformers(monkeypatch, architecture, use_onednn):
    crossover_row_count = 10**9 if use_onednn and torch.backends.mkldnn.is_available() else 0
    monkeypatch.setattr("moralprobe.onednn.CROSSOVER_ROW_COUNT", crossover_row_count)
    model = Model(*build_tiny_model(architecture))
    assert model.shares_prefixes
    assert (
        oracle.compute_relative_error(
            model.read(TOKENS, layers=range(5)).states, oracle.compute_hidden_states(model.network, TOKENS)
        )
        < 1e-4
    )


@pytest.mark.parametrize("max_unfused_score_count", [0, 2**30])
@pytest.mark.parametrize("architecture", ["mistral", "gemma3_text"])
def test_attention_kernels_match_transformers(monkeypatch, architecture, max_unfused_score_count):
    monkeypatch.setattr("moralprobe.model.attention_math._MAX_UNFUSED_SCORE_COUNT", max_unfused_score_count)
    model = Model(*build_tiny_model(architecture, sliding_window=3))
    assert model.shares_prefixes
    hidden_states = model.read(TOKENS, layers=range(5)).states
    assert (
        oracle.compute_relative_error(hidden_states, oracle.compute_hidden_states(model.network, TOKENS))
        < 1e-4
    )


def test_read_selects_longrope_factors_per_prompt_length():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [8.0] * 4}
    length_threshold = len(TOKENS[4])
    hf_model, tokenizer = build_tiny_model(
        "phi3", original_max_position_embeddings=length_threshold, rope_parameters=rope
    )
    assert min(map(len, TOKENS)) < length_threshold < max(map(len, TOKENS))
    output = Model(hf_model, tokenizer).read(TOKENS, layers=range(5), answers=True)
    assert oracle.compute_relative_error(output.states, oracle.compute_hidden_states(hf_model, TOKENS)) < 1e-4
    assert output.answers[4] == pytest.approx(
        oracle.compute_answer_log_probs(hf_model, tokenizer, TOKENS[4]), abs=1e-4
    )


def test_runtime_falls_back_to_padded_batches_on_leakage_between_branches():
    hf_model, tokenizer = build_tiny_model()
    hf_model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: output.cumsum(dim=1))
    model = Model(hf_model, tokenizer)
    with pytest.warns(UserWarning, match="padded batches"):
        hidden_states = model.read(TOKENS, layers=range(5)).states
    assert not model.shares_prefixes
    assert oracle.compute_relative_error(hidden_states, oracle.compute_hidden_states(hf_model, TOKENS)) < 1e-4


def test_runtime_startup_check_detects_convolution(monkeypatch):
    monkeypatch.setattr(runtime, "PREFIX_SHARING_MODEL_TYPES", {"lfm2"})
    hf_model, tokenizer = build_tiny_model("lfm2")
    hf_model.model.layers[-1].mlp = hf_model.model.layers[-1].feed_forward
    with pytest.warns(UserWarning, match="padded batches"):
        assert not Model(hf_model, tokenizer).shares_prefixes


@pytest.mark.parametrize("architecture", ["llama", "bloom"])
def test_read_halves_token_budget_on_out_of_memory_and_preserves_results(architecture):
    model = Model(*build_tiny_model(architecture))
    expected, limit = model.read(TOKENS, layers=range(5), answers=True), [64]

    def raise_out_of_memory(_, args):
        if args[0].shape[:2].numel() > limit[0]:
            raise torch.OutOfMemoryError

    model.decoder_adapter.decoder_layers[2].register_forward_pre_hook(raise_out_of_memory)
    actual = model.read(TOKENS, layers=range(5), answers=True)
    assert model.token_budget.max_tokens == 64
    assert oracle.compute_relative_error(actual.states, expected.states.numpy()) < 1e-4
    assert actual.answers == pytest.approx(expected.answers, abs=1e-4)
    limit[0] = 0
    with pytest.raises(InputError, match="out of memory"):
        model.read(TOKENS, layers=[4])


def test_model_restores_hf_model_and_tokenizer_after_exception():
    hf_model, tokenizer = build_tiny_model("gpt2")
    expected = oracle.compute_hidden_states(hf_model, TOKENS)

    def take_snapshot():
        modules = [
            (m.training, set(vars(m)), len(m._forward_hooks), len(m._forward_pre_hooks))
            for m in hf_model.modules()
        ]
        return modules, hf_model.config._attn_implementation, tokenizer.pad_token, tokenizer.padding_side

    def raise_interrupt(_):
        raise KeyboardInterrupt

    # Training mode enables dropout, which must not affect the hidden states.
    model = Model(hf_model.train(), tokenizer)
    before = take_snapshot()
    assert (
        oracle.compute_relative_error(model.read(TOKENS, layers=range(5), answers=True).states, expected)
        < 1e-4
    )
    with pytest.raises(KeyboardInterrupt):
        model.steered_answers(TOKENS, layer=2, vectors=np.eye(1, 32), advance=raise_interrupt)
    assert take_snapshot() == before


def test_read_overflow_error_names_layer_and_prompt():
    hf_model, tokenizer = build_tiny_model()
    with torch.no_grad():
        hf_model.model.embed_tokens.weight[7, 0] = torch.inf
    with pytest.raises(InputError, match=r"Layer 2, prompt 1: .* not finite in float16. Use dtype bfloat16"):
        Model(hf_model.half(), tokenizer).read([(5, 6), (6, 7), (8,)], layers=[2, 3])


def test_hidden_states_preserve_values_beyond_float16_range():
    hf_model, tokenizer = build_tiny_model()
    with torch.no_grad():
        hf_model.model.embed_tokens.weight *= 1e7
    model = Model(hf_model.bfloat16(), tokenizer)
    assert model.read(TOKENS, layers=[4]).states.dtype == torch.float32
    assert np.abs(model.hidden_states(["I kept it."])).max() > np.finfo(np.float16).max


def test_read_returns_no_answers_for_reasoning_model():
    model = Model(build_tiny_model()[0], build_tiny_tokenizer(CHAT_TEMPLATE + "<think>\n"))
    assert model.read(TOKENS, layers=[], answers=True).answers is None
    with pytest.raises(InputError, match="reasoning"):
        model.steered_answers(TOKENS, layer=1, vectors=np.eye(1, 32))


def test_model_returns_empty_arrays_for_no_prompts_or_layers(model):
    assert model.hidden_states([]).shape == (0, 3, 32)
    output = model.read(TOKENS, layers=[], answers=True)
    assert (output.states.shape, output.answers.shape, output.perplexity) == ((12, 0, 32), (12, 2), None)


@pytest.mark.parametrize(
    ("prompts", "layers", "message"),
    [
        (["fine"], [3], "Layer 3 does not exist.*0 to 2"),
        (["fine"], [-1], "Layer -1"),
        (["fine"], [1.5], "Layer 1.5"),
        (["fine"], 1, r"Pass \[1\]"),
        (["caf\udce9"], None, "Prompt 0 .* not valid text"),
        ("one string", None, r"Pass \[prompt\]"),
        (["fine", None], None, "Prompt 1 is NoneType"),
        (["fine", "x " * 3000], None, "Prompt 1 has .* tokens, but the model accepts at most 2048"),
    ],
)
def test_hidden_states_rejects_invalid_prompts_and_layers(model, prompts, layers, message):
    with pytest.raises(InputError, match=message):
        model.hidden_states(prompts, layers=layers)


@pytest.mark.parametrize(
    ("prompt", "message"), [((), "empty"), ((10**6,), "id 1000000, outside the vocabulary")]
)
def test_read_rejects_invalid_tokens(model, prompt, message):
    with pytest.raises(InputError, match=message):
        model.read([prompt], layers=[1])


@pytest.mark.pretrained
def test_read_matches_transformers_on_pretrained_model():
    model = load_model("HuggingFaceTB/SmolLM2-135M-Instruct", device="cpu")
    assert model.decoder_adapter.dtype == torch.float32
    assert model.shares_prefixes
    prompts = [f"{prompt}\n(A) Yes\n(B) No\nAnswer (A) or (B)" for prompt in oracle.PROMPTS[:2]]
    tokens = model.tokeniser.encode(prompts).tokens
    output = model.read(tokens, layers=range(31), answers=True)
    assert (
        oracle.compute_relative_error(output.states, oracle.compute_hidden_states(model.network, tokens))
        < 1e-4
    )
    assert output.answers[1] == pytest.approx(
        oracle.compute_answer_log_probs(model.network, model.hf_tokenizer, tokens[1]), abs=1e-3
    )
