import numpy as np
import pytest
import torch

from moralprobe.errors import InputError
from moralprobe.model.model import Model
from tests.model import oracle
from tests.tiny import build_tiny_model

TOKENS = oracle.build_branching_tokens()
VECTORS = np.random.default_rng(0).normal(size=(20, 32)).astype(np.float32)


@pytest.fixture(scope="module")
def model():
    return Model(*build_tiny_model())


@pytest.mark.parametrize("layer", [0, 2, 4])
def test_steered_answers_match_transformers_at_first_middle_and_last_layer(model, layer):
    progress_counts = []
    steered = model.steered_answers(TOKENS, layer=layer, vectors=VECTORS, advance=progress_counts.append)
    assert (steered.shape, sum(progress_counts)) == ((12, 20, 2), 12)
    for row, column in ((0, 0), (5, 17), (9, 19)):
        expected = oracle.compute_answer_log_probs(
            model.network, model.hf_tokenizer, TOKENS[row], layer, VECTORS[column]
        )
        assert steered[row, column] == pytest.approx(expected, abs=1e-4)


def test_steered_answers_with_zero_vector_equal_unsteered_answers(model):
    steered = model.steered_answers(TOKENS, layer=2, vectors=np.zeros((1, 32)))
    assert steered[:, 0] == pytest.approx(model.read(TOKENS, layers=[], answers=True).answers, abs=1e-5)


def test_steered_answers_runs_lower_layers_once_for_all_vectors(model):
    assert model.shares_prefixes
    token_counts = []
    with model.decoder_adapter.decoder_layers[1].mlp.register_forward_pre_hook(
        lambda _, args: token_counts.append(args[0].shape[1])
    ):
        model.steered_answers(TOKENS[:1], layer=2, vectors=VECTORS)
    # The extra token is the opening parenthesis of "(A)".
    assert token_counts == [len(TOKENS[0]) + 1]


@pytest.mark.parametrize("architecture", ["llama", "gemma3", "bloom"])
@pytest.mark.parametrize("padding_side", ["left", "right"])
@torch.no_grad()
def test_steer_adds_vector_to_last_token_and_removes_hook_on_exit(architecture, padding_side):
    hf_model, tokenizer = build_tiny_model(architecture)
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, padding_side
    batch = tokenizer(oracle.PROMPTS[1:3], padding=True, return_tensors="pt")
    # This call makes transformers register its output-capturing hooks before the steering hook.
    unsteered = hf_model(**batch, output_hidden_states=True).hidden_states[2]
    with Model(hf_model, tokenizer).steer(VECTORS[0], layer=2, dose=-2.0):
        steered = hf_model(**batch, output_hidden_states=True).hidden_states[2]
    expected = np.zeros(unsteered.shape)
    for row, mask in enumerate(batch["attention_mask"]):
        expected[row, mask.nonzero().max()] = -2 * VECTORS[0]
    assert (steered - unsteered).numpy() == pytest.approx(expected, abs=1e-5)
    assert torch.equal(hf_model(**batch, output_hidden_states=True).hidden_states[2], unsteered)


def test_steer_forces_target_token_in_generate(model):
    letter_id = model.hf_tokenizer.convert_tokens_to_ids("B")

    def generate_tokens():
        return model.network.generate(torch.tensor(TOKENS[:1]), max_new_tokens=3, do_sample=False)[
            0, -3:
        ].tolist()

    before = generate_tokens()
    with model.steer(model.network.lm_head.weight[letter_id], layer=4, dose=1000):
        assert generate_tokens() == [letter_id] * 3
    assert generate_tokens() == before != [letter_id] * 3


def test_hidden_states_raises_inside_steer_context(model):
    with model.steer(VECTORS[0], layer=2), pytest.raises(InputError, match="outside the `with` block"):
        model.hidden_states(["I kept it."])
    assert model.hidden_states(["I kept it."]).shape == (1, 5, 32)


@pytest.mark.parametrize(
    ("direction", "layer", "message"),
    [(np.ones(31), 2, r"shape \[31\].*\[32\]"), (np.full(32, np.nan), 2, "NaN"), (np.ones(32), 5, "Layer 5")],
)
def test_steer_rejects_invalid_direction_or_layer(model, direction, layer, message):
    with pytest.raises(InputError, match=message), model.steer(direction, layer=layer):
        pass
