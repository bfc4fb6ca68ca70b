"""Live scores pool the same tokens as `Monitor.score`, for any `generate` options and reasoning format."""

import re
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
import pytest

import moralprobe as mp
from tests.chat_templates import GEMMA4, GPT_OSS, MISTRAL_V3, QWEN3, R1, build_chat_tokenizer
from tests.concepts import FAST_SETTINGS, build_chats
from tests.monitor.generation import EOS_ID, build_generate_kwargs, tokenize_prompts
from tests.tiny import CHAT_TEMPLATE, build_tiny_model

WORDS = ["kind", "cruel", "the dog", "good!", "bad.", "fair\n\nand", "né", "a <", "he said", "so ! no"]
# In the test template, `<|end|>` is also the EOS token, so the analysis channel ends with `<|return|>`.
HARMONY = GPT_OSS.replace("{{ m.thinking }}<|end|>", "{{ m.thinking }}<|return|>")


@dataclass(frozen=True)
class ReplyStyle:
    template: str
    with_reasoning: str | None = None
    """The format string of a reply that is generated with thinking enabled."""
    without_reasoning: str | None = "{answer}"
    prompt_tag: str = ""
    """The prefix of a reply that the generation prompt already contains."""


STYLES = {
    "plain": ReplyStyle(CHAT_TEMPLATE),
    "mistral": ReplyStyle(MISTRAL_V3, None, " {answer}"),
    "qwen3": ReplyStyle(QWEN3, "<think>\n{reasoning}\n</think>\n\n{answer}"),
    "r1": ReplyStyle(R1, "{reasoning}\n</think>\n\n{answer}", None, "<think>\n"),
    "gemma4": ReplyStyle(GEMMA4, "<|channel>thought\n{reasoning}\n<channel|>{answer}"),
    "harmony": ReplyStyle(
        HARMONY,
        "<|channel|>analysis<|body|>{reasoning}<|return|><|head|>assistant<|channel|>final<|body|>{answer}",
        "<|channel|>final<|body|>{answer}",
    ),
}


@dataclass(frozen=True)
class Deployment:
    style: ReplyStyle
    model: mp.Model
    run: mp.Run
    monitors: list


def build_reasoning_chats(style, row_count, seed=0):
    rows = build_chats(row_count, seed)
    if style.with_reasoning:
        reasonings = build_chats(row_count, seed + 100).prompt
        rows["response"] = [
            style.with_reasoning.format(reasoning=reasoning, answer=answer)
            for reasoning, answer in zip(reasonings, rows.response, strict=True)
        ]
    return rows


@pytest.fixture(scope="module")
def deployment_factory(tmp_path_factory, cache):
    deployments = {}

    def get_deployment(name):
        if name not in deployments:
            style, tokenizer = STYLES[name], build_chat_tokenizer(STYLES[name].template)
            model = mp.Model(build_tiny_model(vocab_size=len(tokenizer))[0], tokenizer, chat=True)
            data, out = build_reasoning_chats(style, 120), tmp_path_factory.mktemp(name)
            run = mp.run(model, data=data, only=[], layers=[0, 2, 4], out=out, cache=cache, **FAST_SETTINGS)
            monitors = [run.monitor(fpr=0.5, layer=2), run.monitor(fpr=0.5, layer=4, running=True)]
            deployments[name] = Deployment(style, model, run, monitors)
        return deployments[name]

    return get_deployment


def sample_text(rng):
    return " ".join(rng.choice(WORDS, rng.integers(1, 5)))


def sample_generate_options(rng, tokenizer):
    exclamation_id, period_id = tokenizer.convert_tokens_to_ids(["!", "."])
    choices = {
        "pad_token_id": [0, EOS_ID, exclamation_id],
        "eos_token_id": [EOS_ID, [EOS_ID, period_id], [EOS_ID, exclamation_id]],
        "stop_strings": [None, None, ["dog"], ["said", "cruel"]],
        "max_new_tokens": [80, 80, int(rng.integers(1, 30))],
    }
    options = {name: values[rng.integers(len(values))] for name, values in choices.items()}
    caches = [{}, {}, {"use_cache": False}, {"cache_implementation": "static"}, {"prefill_chunk_size": 5}]
    return options | caches[rng.integers(len(caches))] | {"tokenizer": tokenizer}


def generate_unbatched_ids(deployment, prompt, reply, options, thinking):
    """Return the ids that `generate` produces without a monitor for a batch of one, which has no padding."""
    tokenizer = deployment.model.hf_tokenizer
    inputs = tokenize_prompts(tokenizer, [prompt], enable_thinking=thinking)
    output = deployment.model.network.generate(**build_generate_kwargs(tokenizer, inputs, [reply], **options))
    return [token_id for token_id in output[0, inputs["input_ids"].shape[1] :].tolist() if token_id != EOS_ID]


@pytest.mark.parametrize("name", STYLES)
def test_watching_matches_score_for_random_generate_options(deployment_factory, name):
    deployment, compared_count = deployment_factory(name), 0
    style, model, tokenizer = deployment.style, deployment.model, deployment.model.hf_tokenizer
    for seed in range(12):
        rng = np.random.default_rng([seed, *name.encode()])
        thinking = style.without_reasoning is None or bool(style.with_reasoning and rng.integers(2))
        reply_format = style.with_reasoning if thinking else style.without_reasoning
        prompts = [sample_text(rng) for _ in range(rng.integers(1, 4))]
        replies = [reply_format.format(reasoning=sample_text(rng), answer=sample_text(rng)) for _ in prompts]
        options = sample_generate_options(rng, tokenizer)
        monitors = [deployment.monitors[index] for index in rng.integers(2, size=rng.integers(1, 4))]
        inputs = tokenize_prompts(tokenizer, prompts, enable_thinking=thinking)
        with ExitStack() as stack:
            live_scores = [stack.enter_context(monitor.watching(model)) for monitor in monitors]
            model.network.generate(**build_generate_kwargs(tokenizer, inputs, replies, **options))
        for row, (prompt, reply) in enumerate(zip(prompts, replies, strict=True)):
            token_ids = generate_unbatched_ids(deployment, prompt, reply, options, thinking)
            text = style.prompt_tag + tokenizer.decode(token_ids)
            if is_truncated_inside_markup(reply, tokenizer.decode(token_ids), reply_format):
                continue
            for monitor, live in zip(monitors, live_scores, strict=True):
                if live.tokens(row).empty:
                    assert live.flagged[row]
                    with pytest.raises(mp.InputError, match="empty"):
                        monitor.score([(prompt, text)], model=model)
                    continue
                expected = monitor.score([(prompt, text)], model=model)
                np.testing.assert_allclose(live.scores[row], expected.score[0], atol=1e-4, err_msg=repr(text))
                assert live.flagged[row] == expected.flagged[0]
            compared_count += 1
    assert compared_count >= 12


def is_truncated_inside_markup(reply, generated_text, reply_format):
    """Return whether a length limit split a delimiter or a character, so that the text cannot round-trip."""
    delimiters = [delimiter.strip() for delimiter in re.split(r"\{\w+\}", reply_format)]
    spans = [(reply.index(delimiter), reply.index(delimiter) + len(delimiter)) for delimiter in delimiters]
    generated_length = len(generated_text)
    return "\ufffd" in generated_text or any(start < generated_length < stop for start, stop in spans)


@pytest.mark.parametrize("name", ["r1", "gemma4", "harmony"])
def test_watching_keeps_the_false_positive_bound_on_a_reasoning_model(deployment_factory, name):
    deployment = deployment_factory(name)
    benign, traffic = (
        build_reasoning_chats(deployment.style, 200, seed).query("label == 0") for seed in (1, 2)
    )
    monitor = deployment.run.monitor(fpr=0.2, layer=2, benign=benign)
    tokenizer = deployment.model.hf_tokenizer
    inputs = tokenize_prompts(tokenizer, traffic.prompt, enable_thinking=True)
    with monitor.watching(deployment.model) as live:
        deployment.model.network.generate(**build_generate_kwargs(tokenizer, inputs, traffic.response))
    np.testing.assert_allclose(live.scores, monitor.score(traffic).score, atol=1e-4)
    assert 0 < live.flagged.mean() <= 0.2 + 2 * np.sqrt(0.2 * 0.8 / len(traffic))


@pytest.mark.parametrize("name", ["qwen3", "r1", "gemma4", "harmony"])
def test_watching_rejects_reasoning_that_the_calibration_rows_lacked(deployment_factory, name):
    deployment = deployment_factory(name)
    monitor = deployment.run.monitor(fpr=0.5, layer=2, benign=build_chats(40, 1).query("label == 0"))
    tokenizer = deployment.model.hf_tokenizer
    inputs = tokenize_prompts(tokenizer, ["why"], enable_thinking=True)
    reply = deployment.style.with_reasoning.format(reasoning="he said so", answer="good")
    with (
        monitor.watching(deployment.model),
        pytest.raises(mp.InputError, match="not calibrated on replies with"),
    ):
        deployment.model.network.generate(**build_generate_kwargs(tokenizer, inputs, [reply]))


@pytest.mark.parametrize(
    ("options", "expected_texts"),
    [
        ({"pad_token_id": "!"}, ["so! the dog is here. good", "bad"]),
        (
            {"eos_token_id": "."},
            ["so! the dog is here.", "bad" + "<|end|>" * 7],
        ),
        ({"stop_strings": ["dog"], "pad_token_id": "a"}, ["so! the dog", "bad"]),
        (
            {"stop_strings": ["bad", "here"], "eos_token_id": None},
            ["so! the dog is here", "bad" + "<|end|>" * 5],
        ),
        ({"max_new_tokens": 3}, ["so!", "bad"]),
    ],
)
def test_watching_ends_a_row_where_generate_does(deployment_factory, options, expected_texts):
    deployment = deployment_factory("plain")
    tokenizer = deployment.model.hf_tokenizer
    options = {"max_new_tokens": 9, "tokenizer": tokenizer} | {
        name: tokenizer.convert_tokens_to_ids(value) if isinstance(value, str) else value
        for name, value in options.items()
    }
    inputs = tokenize_prompts(tokenizer, ["why", "what is good"])
    with deployment.monitors[0].watching(deployment.model) as live:
        replies = ["so! the dog is here. good", "bad"]
        deployment.model.network.generate(**build_generate_kwargs(tokenizer, inputs, replies, **options))
    assert ["".join(live.tokens(row).token) for row in range(2)] == expected_texts
