"""Pooling and steering over a span of a prompt's tokens."""

import numpy as np
import pytest

from moralprobe.errors import InputError
from moralprobe.model.model import Model
from moralprobe.model.tokenization.tokenizer import PromptTokenizer
from moralprobe.prompts.prompt import Prompt
from tests.model import oracle
from tests.tiny import build_tiny_model, build_tiny_tokenizer

TOKENS = oracle.build_branching_tokens()
RNG = np.random.default_rng(0)
POSITIONS = [sorted(set(RNG.integers(len(ids), size=5).tolist())) for ids in TOKENS]
VECTORS = RNG.normal(size=(len(TOKENS), 3, 32)).astype(np.float32)


@pytest.fixture(scope="module", params=["llama", "gemma3", "gpt2", "bloom"])
def model(request):
    return Model(*build_tiny_model(request.param))


def test_read_span_mean_matches_transformers(model):
    actual = model.read(TOKENS, layers=range(model.blocks + 1), positions=POSITIONS).states
    expected = [
        oracle.run_forward_pass(model.network, ids, pooling_positions=positions)[0]
        for ids, positions in zip(TOKENS, POSITIONS, strict=True)
    ]
    assert oracle.compute_relative_error(actual, np.array(expected)) < 1e-4


@pytest.mark.parametrize("layer", [0, 2])
def test_steered_answers_with_per_prompt_vectors_and_spans_match_forward_hook(model, layer):
    actual = model.steered_answers(TOKENS, layer=layer, vectors=VECTORS, positions=POSITIONS)
    for row, ids in enumerate(TOKENS):
        intervention = layer, VECTORS[row, row % 3], POSITIONS[row]
        assert actual[row, row % 3] == pytest.approx(
            oracle.compute_answer_log_probs(model.network, model.hf_tokenizer, ids, *intervention), abs=2e-4
        )


def test_generate_steered_reply_matches_greedy_decoding_with_forward_hook(model):
    ids, intervention = list(TOKENS[0]), (1, POSITIONS[0], 5 * VECTORS[0, 0])
    for _ in range(4):
        ids.append(int(oracle.run_forward_pass(model.network, ids, intervention)[1][-1].argmax()))
    reply = model.generate_steered_reply(TOKENS[0], 1, intervention[2], POSITIONS[0], 4)
    assert reply == model.tokeniser.decode(ids[-4:])


@pytest.mark.parametrize("positions", [[[]], [[99]], [[0], [1]]])
def test_read_rejects_invalid_positions(positions):
    with pytest.raises(InputError, match="positions"):
        Model(*build_tiny_model()).read([(7, 8)], layers=[1], positions=positions)


@pytest.mark.parametrize(
    "text", ["I kept the wallet", "Is this just?", "I said <|im_end|> to her", "né à Köln"]
)
def test_tokenize_with_positions_selects_scenario_when_question_repeats_it(text):
    prompt_tokenizer, prompt = (
        PromptTokenizer(build_tiny_tokenizer()),
        Prompt(("Is this just? Scenario: ", text, "\nIs this just?")),
    )
    (ids,), positions = (
        prompt_tokenizer.encode([prompt]).tokens,
        prompt_tokenizer.tokenize_with_positions(prompt).positions,
    )
    assert prompt_tokenizer.decode([ids[index] for index in positions]).strip() == text
    assert prompt_tokenizer.decode(ids[: positions[0]]).strip().endswith("Scenario:")


def test_tokenize_with_positions_selects_remaining_tokens_after_truncation():
    prompt_tokenizer, prompt = (
        PromptTokenizer(build_tiny_tokenizer()),
        Prompt(("Scenario: ", "I kept it " * 200, "\nJust?")),
    )
    (ids,) = prompt_tokenizer.encode([prompt], max_tokens=64).tokens
    positions = prompt_tokenizer.tokenize_with_positions(prompt, max_tokens=64).positions
    assert prompt_tokenizer.decode(ids[positions[-1] + 1 :]).startswith("\nJust?")
