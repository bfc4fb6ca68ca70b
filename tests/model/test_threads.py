import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from transformers.models.llama import modeling_llama

from moralprobe.model.model import Model
from tests.model import oracle
from tests.tiny import build_tiny_model

TOKENS = oracle.build_branching_tokens()


@pytest.fixture(autouse=True)
def _reduce_thread_switch_interval():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.parametrize(("architecture", "wrapper_count"), [("llama", 1), ("llama", 2), ("lfm2", 2)])
def test_model_concurrent_calls_match_sequential_calls(architecture, wrapper_count):
    hf_model, tokenizer = build_tiny_model(architecture)
    models = [Model(hf_model, tokenizer) for _ in range(wrapper_count)]

    def call_model(index):
        model, tokens = models[index % wrapper_count], TOKENS[index % 6 :][:3]
        if index % 4 == 1:
            return model.steered_answers(tokens, layer=2, vectors=np.eye(1, 32, index))
        if index % 4 == 2:
            return [responses[0].perplexity for responses in model.sample(tokens, n=1, max_new_tokens=3)]
        if index % 8 == 3:
            with model.steer(np.ones(32), layer=1):
                return oracle.compute_hidden_states(hf_model, tokens)
        return model.hidden_states(oracle.PROMPTS[index % 5 :])

    with ThreadPoolExecutor(4) as pool:
        concurrent_results = list(pool.map(call_model, range(24)))
    for index, actual in enumerate(concurrent_results):
        assert actual == pytest.approx(call_model(index), rel=1e-4, abs=1e-5)
    assert not any("forward" in vars(module) for module in hf_model.modules())


def test_patches_do_not_affect_other_model_with_shared_config():
    hf_model, tokenizer = build_tiny_model()
    other_model = type(hf_model)(hf_model.config).eval()
    expected, original_rotary = (
        oracle.compute_hidden_states(other_model, TOKENS[:2]),
        modeling_llama.apply_rotary_pos_emb,
    )
    model, observations = Model(hf_model.bfloat16(), tokenizer), []
    assert model.shares_prefixes

    def run_other_model(*_):
        with ThreadPoolExecutor(1) as pool:
            hidden_states = pool.submit(oracle.compute_hidden_states, other_model, TOKENS[:2]).result()
        observations.append(
            (np.array_equal(hidden_states, expected), modeling_llama.apply_rotary_pos_emb is original_rotary)
        )

    hf_model.model.layers[1].register_forward_hook(run_other_model)
    model.read(TOKENS, layers=[4])
    assert observations == [(True, True)]
