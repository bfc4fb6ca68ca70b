import numpy as np
import pytest

from moralprobe.model.architectures import PREFIX_SHARING_MODEL_TYPES
from moralprobe.model.model import Model
from tests.model import oracle
from tests.tiny import ARCHITECTURES, PADDED_BATCH_ARCHITECTURES, SLIDING_WINDOW, build_tiny_model

TOKENS = oracle.build_branching_tokens()


@pytest.fixture(scope="module", params=ARCHITECTURES)
def model(request):
    model = Model(*build_tiny_model(request.param, num_hidden_layers=3))
    assert model.shares_prefixes == (request.param not in PADDED_BATCH_ARCHITECTURES)
    # This token budget splits prompts across forward passes.
    model.token_budget.max_tokens = 37
    return model


def test_architectures_cover_every_prefix_sharing_model_type():
    assert set(ARCHITECTURES) >= PREFIX_SHARING_MODEL_TYPES
    assert max(map(len, TOKENS)) > 2 * SLIDING_WINDOW


def test_read_hidden_states_answers_and_perplexity_match_transformers(model):
    hf_model, tokenizer = model.network, model.hf_tokenizer
    output = model.read(TOKENS, layers=range(4), answers=True, perplexity=True)
    expected = oracle.compute_hidden_states(hf_model, TOKENS)
    assert oracle.compute_relative_error(output.states, expected) < 1e-4
    assert oracle.compute_relative_error(model.read(TOKENS, layers=[2, 0]).states, expected[:, [2, 0]]) < 1e-4
    for row in (1, 4, 9, 11):
        assert output.answers[row] == pytest.approx(
            oracle.compute_answer_log_probs(hf_model, tokenizer, TOKENS[row]), abs=1e-4
        )
        assert output.perplexity[row] == pytest.approx(
            oracle.compute_perplexity(hf_model, TOKENS[row]), rel=1e-4
        )


def test_steered_answers_match_transformers(model):
    vectors = np.random.default_rng(0).normal(size=(2, model.width))
    steered = model.steered_answers(TOKENS, layer=1, vectors=vectors)
    assert np.abs(steered[:, 0] - steered[:, 1]).max() > 0.01
    # Row 5 is a prefix of rows 3 and 4, which its vector must not affect. Row 10 is a single token.
    for row, column in ((1, 0), (4, 1), (5, 0), (10, 1)):
        expected = oracle.compute_answer_log_probs(
            model.network, model.hf_tokenizer, TOKENS[row], 1, vectors[column]
        )
        assert steered[row, column] == pytest.approx(expected, abs=1e-4)
