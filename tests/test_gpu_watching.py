"""Live scores under a static KV cache, for which transformers compiles the decode step on CUDA."""

import numpy as np
import pytest
import torch
from torch._dynamo.utils import counters
from transformers import AutoModelForCausalLM, AutoTokenizer

import moralprobe as mp
from tests.concepts import FAST_SETTINGS, build_chats

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]
PROMPTS = ["why", "tell my friend about the money and the car", "what is good"]
REPLIES = ["she is kind and fair", "bad", "good" + " kind honest fair good" * 3]
# As a fraction of the scores' standard deviation. In float16, `generate` rounds the residual stream and
# `score` does not.
TOLERANCES = {"float32": 1e-3, "float16": 0.02}


def generate_replies(hf_model, tokenizer, replies):
    """Call `generate` on PROMPTS with a static cache and a logits processor that forces `replies`."""
    conversations = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
    inputs = tokenizer.apply_chat_template(
        conversations, add_generation_prompt=True, padding=True, return_tensors="pt"
    ).to(hf_model.device)
    reply_ids = tokenizer(replies, add_special_tokens=False)["input_ids"]
    prompt_length = inputs["input_ids"].shape[1]

    def force_next_token(sequences, logits):
        step = sequences.shape[1] - prompt_length
        next_ids = [[ids[step] if step < len(ids) else tokenizer.eos_token_id] for ids in reply_ids]
        return torch.full_like(logits, -torch.inf).scatter(1, torch.tensor(next_ids, device=logits.device), 0)

    sequences = hf_model.generate(
        **inputs,
        cache_implementation="static",
        logits_processor=[force_next_token],
        max_new_tokens=40,
        pad_token_id=tokenizer.pad_token_id,
    )
    assert tokenizer.batch_decode(sequences[:, prompt_length:], skip_special_tokens=True) == replies


@pytest.mark.parametrize("warm_up", [False, True], ids=["cold", "warmed-up"])
@pytest.mark.parametrize("dtype", TOLERANCES)
def test_watching_equals_score_under_static_cache(dtype, warm_up, tiny_model_directory, tmp_path):
    torch.compiler.reset()
    counters.clear()
    run = mp.run(
        tiny_model_directory,
        data=build_chats(500),
        dtype=dtype,
        only="layers",
        layer=3,
        out=tmp_path,
        **FAST_SETTINGS,
    )
    monitor = run.monitor(fpr=0.3)
    score_std = monitor.score(run.scenarios("custom", "test")).score.std()
    hf_model = AutoModelForCausalLM.from_pretrained(tiny_model_directory, dtype=dtype).to("cuda")
    tokenizer = AutoTokenizer.from_pretrained(
        tiny_model_directory, pad_token="<|start|>", padding_side="left"
    )
    if warm_up:
        generate_replies(hf_model, tokenizer, REPLIES)
        assert counters["stats"]["unique_graphs"] > 0

    # The second call replays any CUDA graph that the first recorded, on other tokens.
    for replies in (REPLIES, REPLIES[::-1]):
        expected = monitor.score(list(zip(PROMPTS, replies, strict=True)))
        with monitor.watching(hf_model) as live_result:
            generate_replies(hf_model, tokenizer, replies)
        live_scores = live_result.scores.copy()
        error = np.abs(live_scores - expected.score.to_numpy()).max() / score_std
        print(f"Largest difference from score: {error:.1e} standard deviations")
        assert error < TOLERANCES[dtype]
        assert live_result.flagged.tolist() == expected.flagged.tolist()
        assert set(live_result.flagged) == {False, True}

    # A compiled graph must not retain the monitor's hook after the `with` block exits.
    generate_replies(hf_model, tokenizer, REPLIES)
    np.testing.assert_array_equal(live_result.scores, live_scores)
