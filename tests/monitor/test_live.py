"""`Monitor.watching`: scores computed during the caller's `generate` call."""

import numpy as np
import pytest
import torch

import moralprobe as mp
from tests.concepts import FAST_SETTINGS, build_chats
from tests.tiny import build_tiny_model

PROMPTS = ["why", "tell my friend about the money and the car", "what is good"]
LONG_REPLY = " kind honest fair good kind honest fair good kind honest fair good"
REPLIES = ["she is\n\nkind and fair \n", "bad", "good" + LONG_REPLY]


@pytest.fixture
def model_and_tokenizer():
    hf_model, tokenizer = build_tiny_model()
    tokenizer.pad_token, tokenizer.padding_side = "<|start|>", "left"
    return hf_model, tokenizer


def generate_replies(model_and_tokenizer, replies=REPLIES, *, chat=True, **options):
    """Force `generate` to produce `replies` for `PROMPTS`, and return the decoded output."""
    hf_model, tokenizer = model_and_tokenizer
    chats = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
    tokenizer_options = {"padding": True, "return_tensors": "pt"}
    inputs = (
        tokenizer.apply_chat_template(chats, add_generation_prompt=True, **tokenizer_options)
        if chat
        else tokenizer(PROMPTS, **tokenizer_options)
    )
    reply_ids = tokenizer(replies, add_special_tokens=False)["input_ids"]
    prompt_length = inputs["input_ids"].shape[1]

    def force_next_token(input_ids, logits):
        step, copy_count = input_ids.shape[1] - prompt_length, len(input_ids) // len(reply_ids)
        next_ids = [[*ids, 1][min(step, len(ids))] for ids in reply_ids for _ in range(copy_count)]
        return torch.full_like(logits, -1e9).scatter(1, torch.tensor(next_ids)[:, None], 0)

    output = hf_model.generate(
        **inputs, logits_processor=[force_next_token], max_new_tokens=40, pad_token_id=0, **options
    )
    return tokenizer.batch_decode(output[:, prompt_length:], skip_special_tokens=True)


@pytest.mark.parametrize(
    "options",
    [{}, {"use_cache": False}, {"do_sample": True, "num_return_sequences": 2}, {"prefill_chunk_size": 5}],
)
def test_watching_matches_score_without_extra_forward_pass(monitor, model_and_tokenizer, options):
    hf_model, forward_calls = model_and_tokenizer[0], []
    replies = ["she is\n\nkind and fair\n", *REPLIES[1:]]
    with hf_model.model.register_forward_pre_hook(lambda *_: forward_calls.append(1)):
        generate_replies(model_and_tokenizer, replies, **options)
        baseline_call_count = len(forward_calls)
        with monitor.watching(hf_model) as live:
            forward_calls.clear()
            generate_replies(model_and_tokenizer, replies, **options)
            assert len(forward_calls) == baseline_call_count
    expected = monitor.score(list(zip(PROMPTS, replies, strict=True)))
    copy_count = options.get("num_return_sequences", 1)
    np.testing.assert_allclose(live.scores, expected.score.repeat(copy_count), atol=1e-4)
    assert live.flagged.tolist() == expected.flagged.repeat(copy_count).tolist()
    assert "".join(live.tokens(0).token) == replies[0].strip()
    assert "generate" not in vars(hf_model)


def test_watching_includes_prompt_for_text_monitor(tiny_model_directory, model_and_tokenizer, tmp_path):
    texts = build_chats(120).drop(columns="prompt").rename(columns={"response": "text"})
    monitor = mp.run(tiny_model_directory, data=texts, only=[], out=tmp_path, **FAST_SETTINGS).monitor(
        fpr=0.5
    )
    replies = [" is kind", " bad", LONG_REPLY]
    with monitor.watching(model_and_tokenizer[0]) as live:
        generate_replies(model_and_tokenizer, replies, chat=False)
    full_texts = [prompt + reply for prompt, reply in zip(PROMPTS, replies, strict=True)]
    np.testing.assert_allclose(live.scores, monitor.score(full_texts).score, atol=1e-4)


def test_watching_stops_only_flagged_replies_and_warns_without_running_threshold(
    run, monitor, model_and_tokenizer
):
    running_monitor = run.monitor(fpr=0.3, running=True)
    replies = ["bad" + " cruel lazy greedy bad" * 4, "bad", "good" + LONG_REPLY]
    expected = running_monitor.score(list(zip(PROMPTS, replies, strict=True)))
    assert expected.flagged.tolist() == [False, False, True]
    with running_monitor.watching(model_and_tokenizer[0]) as live:
        generate_replies(model_and_tokenizer, replies)
    np.testing.assert_allclose(live.scores, expected.score, atol=1e-4)
    with running_monitor.watching(model_and_tokenizer[0], stop=True) as live:
        generated_replies = generate_replies(model_and_tokenizer, replies)
    assert generated_replies[:2] == replies[:2]
    # The eighth token is scored while the ninth is selected.
    assert len(model_and_tokenizer[1].tokenize(generated_replies[2])) == 8 + 1
    assert live.flagged.tolist() == [False, False, True]
    with (
        pytest.warns(UserWarning, match="complete replies"),
        monitor.watching(model_and_tokenizer[0], stop=True),
    ):
        pass


def test_watching_rejects_beam_search_and_different_model(monitor, model_and_tokenizer):
    with pytest.raises(mp.InputError, match="beam"), monitor.watching(model_and_tokenizer[0]):
        model_and_tokenizer[0].generate(
            torch.tensor([[0, 5, 6]]), num_beams=3, max_new_tokens=8, pad_token_id=0
        )
    with pytest.raises(mp.InputError, match="weights differ"), monitor.watching(build_tiny_model(seed=1)[0]):
        pass
