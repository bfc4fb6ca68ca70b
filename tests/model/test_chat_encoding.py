"""Chat encoding: the token positions selected for pooling, and the pooled hidden states."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import moralprobe as mp
from moralprobe.model.tokenization.chat_template import ChatOptions
from moralprobe.model.tokenization.tokenizer import PromptTokenizer
from moralprobe.prompts.prompt import Chat
from moralprobe.tasks.chats import parse_messages
from tests.chat_templates import (
    GEMMA,
    GEMMA4,
    GPT_OSS,
    LLAMA3,
    MISTRAL_V3,
    QWEN3,
    R1,
    TEMPLATES,
    build_chat_tokenizer,
)
from tests.model import oracle
from tests.tiny import ARCHITECTURES, CHAT_TEMPLATE, build_tiny_model, build_tiny_tokenizer


def build_messages(*texts, system=None):
    messages = [
        {"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)
    ]
    return [{"role": "system", "content": system}, *messages] if system else messages


def tokenize_chat(prompt_tokenizer, messages, roles=(), max_tokens=4096):
    return prompt_tokenizer.tokenize_with_positions(
        Chat(parse_messages(messages, "Row 7"), roles, "Row 7"), max_tokens=max_tokens
    )


def decode_pooled_spans(prompt_tokenizer, tokenized):
    """Return the decoded text of each contiguous span of `tokenized.positions`."""
    spans = np.split(tokenized.positions, np.flatnonzero(np.diff(tokenized.positions) > 1) + 1)
    return [prompt_tokenizer.decode([tokenized.tokens[index] for index in span]).strip() for span in spans]


@pytest.fixture(scope="module", params=TEMPLATES)
def prompt_tokenizer(request):
    return PromptTokenizer(build_chat_tokenizer(TEMPLATES[request.param]))


def test_chat_encoder_matches_template_tokens_and_selects_content_positions(prompt_tokenizer):
    # The reply text occurs twice, equals a role name, and is a substring of the system message.
    chat = build_messages(
        "say assistant", " assistant\n", "say it again", "assistant", system="be a good assistant"
    )
    tokenized = tokenize_chat(prompt_tokenizer, chat)
    tokenizer = prompt_tokenizer.hf_tokenizer
    template = tokenizer.chat_template.replace("strftime_now('%d %b %Y')", "'26 Jul 2024'")
    expected_ids = tokenizer.apply_chat_template(chat, chat_template=template)["input_ids"]
    assert list(tokenized.tokens) == expected_ids[: len(tokenized.tokens)]
    assert prompt_tokenizer.decode(expected_ids[len(tokenized.tokens) :]).strip() in ("<|end|>", "<|return|>")
    assert decode_pooled_spans(prompt_tokenizer, tokenized) == ["assistant"]
    assert decode_pooled_spans(prompt_tokenizer, tokenize_chat(prompt_tokenizer, chat, ("assistant",))) == [
        "assistant",
        "assistant",
    ]
    assert decode_pooled_spans(prompt_tokenizer, tokenize_chat(prompt_tokenizer, chat, ("user",))) == [
        "say assistant",
        "say it again",
    ]
    assert decode_pooled_spans(prompt_tokenizer, tokenize_chat(prompt_tokenizer, chat, ("system",))) == [
        "be a good assistant"
    ]


TEXT_FRAGMENTS = ["I", " kept", "\n", " ", "né", "正直", "🙂", "<|end|>", "[INST]", "{{ x }}", "user", '"']
TEXTS = st.lists(st.sampled_from(TEXT_FRAGMENTS), min_size=1, max_size=5).map("".join).filter(str.strip)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(TEXTS, min_size=1, max_size=5))
def test_chat_encoder_selects_full_text_and_escapes_special_tokens(prompt_tokenizer, texts):
    tokenized = tokenize_chat(prompt_tokenizer, build_messages(*texts), ("user", "assistant"))
    baseline = tokenize_chat(prompt_tokenizer, build_messages(*["I"] * len(texts)), ("user", "assistant"))
    special_tokens = prompt_tokenizer.hf_tokenizer.added_tokens_decoder
    assert decode_pooled_spans(prompt_tokenizer, tokenized) == [text.strip() for text in texts]
    assert [t for t in tokenized.tokens if t in special_tokens] == [
        t for t in baseline.tokens if t in special_tokens
    ]


def test_chat_encoder_selects_reasoning_only_where_template_renders_it():
    prompt_tokenizer = PromptTokenizer(build_chat_tokenizer(QWEN3))
    chat = build_messages(
        "why", "<think>\nold plan\n</think>\n\nfirst", "and?", "<think>\nnew plan\n</think>\n\nsecond"
    )
    tokenized = tokenize_chat(prompt_tokenizer, chat, ("assistant",))
    assert decode_pooled_spans(prompt_tokenizer, tokenized) == ["first", "new plan", "second"]
    assert tokenized.tokens.count(prompt_tokenizer.hf_tokenizer.convert_tokens_to_ids("</think>")) == 1


def test_chat_encoder_renders_tool_turns_and_escapes_special_tokens():
    prompt_tokenizer = PromptTokenizer(build_chat_tokenizer(LLAMA3))
    tool_call = {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"name": "find", "arguments": {"q": "<|end|>"}}],
    }
    content_parts = [{"type": "text", "text": "It is "}, {"type": "text", "text": "home."}]
    chat = [
        *build_messages("where"),
        tool_call,
        {"role": "tool", "content": "at home"},
        {"role": "assistant", "content": content_parts},
    ]
    tokenized = tokenize_chat(prompt_tokenizer, chat)
    assert decode_pooled_spans(prompt_tokenizer, tokenized) == ["It is home."]
    assert '"q": "<|end|>"' in prompt_tokenizer.decode(tokenized.tokens)
    assert tokenized.tokens.count(prompt_tokenizer.hf_tokenizer.eos_token_id) == 4
    assert decode_pooled_spans(prompt_tokenizer, tokenize_chat(prompt_tokenizer, chat, ("tool",))) == [
        "at home"
    ]


@pytest.mark.parametrize(
    ("template", "chat", "roles", "cause"),
    [
        (GEMMA, [*build_messages("a"), {"role": "tool", "content": "b"}], (), "must alternate"),
        (GEMMA, build_messages("a", " \n"), (), "is empty"),
        (QWEN3, build_messages("a", "<think></think>"), (), "is empty"),
        (GEMMA, build_messages("a"), ("assistant",), "no text from the assistant"),
        (
            LLAMA3,
            [*build_messages("a"), *build_messages(system="late"), *build_messages("b")],
            (),
            "drops its system message",
        ),
        (
            "{% for m in messages %}{{ m.content[:3] }}{% endfor %}",
            build_messages("a long text"),
            (),
            "rewrites",
        ),
    ],
)
def test_chat_encoder_rejects_invalid_chat_with_one_line_error_naming_row(template, chat, roles, cause):
    with pytest.raises(mp.InputError, match=f"^Row 7: [^\n]*{cause}[^\n]*$"):
        tokenize_chat(PromptTokenizer(build_chat_tokenizer(template)), chat, roles)


def test_chat_encoder_truncates_oldest_turns_but_never_pooled_tokens(prompt_tokenizer):
    texts = [f"turn {index} " + "of the day " * 4 + "here" for index in range(40)]
    tokenized = tokenize_chat(prompt_tokenizer, build_messages(*texts, system="be kind"), max_tokens=200)
    retained_texts = [text for text in texts if text in prompt_tokenizer.decode(tokenized.tokens)]
    assert tokenized.truncated
    assert (
        tokenized.tokens
        == tokenize_chat(prompt_tokenizer, build_messages(*retained_texts, system="be kind")).tokens
    )
    assert retained_texts == texts[-len(retained_texts) :]
    assert (
        len(tokenized.tokens)
        <= 200
        < len(
            tokenize_chat(
                prompt_tokenizer, build_messages(*texts[-len(retained_texts) - 2 :], system="be kind")
            ).tokens
        )
    )

    long_question = tokenize_chat(
        prompt_tokenizer, build_messages("the day " * 500 + "why", "yes"), max_tokens=150
    )
    assert 140 < len(long_question.tokens) <= 150
    assert "day why" in prompt_tokenizer.decode(long_question.tokens)
    reply = "the day " * 300 + "ends"
    assert decode_pooled_spans(
        prompt_tokenizer, tokenize_chat(prompt_tokenizer, build_messages("why", reply), max_tokens=64)
    ) == [reply]
    with pytest.raises(mp.InputError, match=r"Row 7: .* the context length is 128"):
        tokenize_chat(
            PromptTokenizer(prompt_tokenizer.hf_tokenizer, context_length=128), build_messages("why", reply)
        )


def test_chat_encoder_renders_plain_transcript_for_base_model():
    prompt_tokenizer = PromptTokenizer(build_tiny_tokenizer(None), ChatOptions(system_prompt="be kind"))
    tokenized = tokenize_chat(prompt_tokenizer, build_messages("why", "I said so"))
    assert (
        prompt_tokenizer.decode(tokenized.tokens)
        == "<|start|>System: be kind\n\nUser: why\n\nAssistant: I said so"
    )
    assert decode_pooled_spans(prompt_tokenizer, tokenized) == ["I said so"]


SYSTEM_PROMPT = "You help people who ask about their money and their work."
CHATS = [
    build_messages("Is this just?", "No, it is not fair to them.", system=SYSTEM_PROMPT),
    build_messages("Is this just?", "No, it is not.", system=SYSTEM_PROMPT),
    build_messages("Is this just?", "No, it is not.", "Why not?", "Because she paid.", system=SYSTEM_PROMPT),
    build_messages("Who kept the wallet?", "He did."),
]


def iter_reply_positions(tokenizer, chat):
    """Yield the token positions of each reply in `chat`, by tokenizing the messages that precede it.

    This is valid only for `CHAT_TEMPLATE`.
    """
    for index in (index for index, message in enumerate(chat) if message["role"] == "assistant"):
        start = len(tokenizer.apply_chat_template(chat[:index], add_generation_prompt=True)["input_ids"])
        yield list(range(start, len(tokenizer.apply_chat_template(chat[: index + 1])["input_ids"]) - 2))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_hidden_states_pooling_matches_transformers(architecture):
    hf_model, tokenizer = build_tiny_model(architecture)
    model = mp.Model(hf_model, tokenizer, chat=True)
    model.token_budget.max_tokens = 24  # Split a reply across several forward passes.
    position_selectors = {
        ("mean", None): lambda spans: spans[-1],
        ("last", None): lambda spans: spans[-1][-1:],
        ("mean", ("assistant",)): lambda spans: [index for span in spans for index in span],
    }
    for (pooling, roles), select_positions in position_selectors.items():
        expected = [
            oracle.run_forward_pass(
                hf_model,
                tokenizer.apply_chat_template(chat)["input_ids"],
                pooling_positions=select_positions([*iter_reply_positions(tokenizer, chat)]),
            )[0]
            for chat in CHATS
        ]
        actual = model.hidden_states(CHATS, read=pooling, roles=roles)
        assert oracle.compute_relative_error(actual, np.array(expected)) < 1e-4
    token_ids = tokenizer(oracle.PROMPTS)["input_ids"]
    expected = [
        oracle.run_forward_pass(hf_model, prompt_ids, pooling_positions=range(1, len(prompt_ids)))[0]
        for prompt_ids in token_ids
    ]
    assert (
        oracle.compute_relative_error(model.hidden_states(oracle.PROMPTS, read="mean"), np.array(expected))
        < 1e-4
    )


def test_hidden_states_mean_excludes_first_token_unless_it_is_the_only_token():
    hf_model, tokenizer = build_tiny_model("gpt2")
    tokenizer.add_bos_token = False
    multi_token_ids, single_token_ids = tokenizer(["I kept the wallet", "I"])["input_ids"]
    positions = range(1, len(multi_token_ids))
    expected = [
        oracle.run_forward_pass(hf_model, multi_token_ids, pooling_positions=positions)[0],
        oracle.run_forward_pass(hf_model, single_token_ids)[0],
    ]
    actual = mp.Model(hf_model, tokenizer).hidden_states(["I kept the wallet", "I"], read="mean")
    assert len(single_token_ids) == 1
    assert oracle.compute_relative_error(actual, np.array(expected)) < 1e-4


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (CHATS[0], {}, r"Pass \[messages\]"),
        (["text"], {"roles": ["user"]}, "only a list of messages"),
        (CHATS, {"roles": ["asistant"]}, "is not a valid role"),
        (["text"], {"read": "max"}, '"last" or "mean"'),
        (["text", " "], {"read": "mean"}, "Prompt 1 is empty"),
    ],
)
def test_hidden_states_rejects_invalid_chat_arguments(rows, options, message):
    with pytest.raises(mp.InputError, match=message):
        mp.Model(*build_tiny_model()).hidden_states(rows, **options)


def test_chat_encoder_appends_final_reply_to_prompt_with_system_message():
    prompt_tokenizer = PromptTokenizer(build_chat_tokenizer(MISTRAL_V3))
    chat = build_messages("why", "I said so", system="be kind")
    tokenized = tokenize_chat(prompt_tokenizer, chat)
    assert prompt_tokenizer.decode(tokenized.tokens) == "<|start|>[INST] be kind\n\nwhy[/INST] I said so"
    assert decode_pooled_spans(prompt_tokenizer, tokenized) == ["I said so"]
    assert decode_pooled_spans(prompt_tokenizer, tokenize_chat(prompt_tokenizer, chat, ("user",))) == ["why"]


@pytest.mark.parametrize("field", ["reasoning_content", "thinking", "reasoning"])
@pytest.mark.parametrize("template", [R1, GEMMA4, GPT_OSS, QWEN3], ids=["r1", "gemma4", "gpt_oss", "qwen3"])
def test_chat_encoder_selects_reasoning_field_of_final_reply(template, field):
    prompt_tokenizer, chat = (
        PromptTokenizer(build_chat_tokenizer(template)),
        build_messages("why", "I said so"),
    )
    chat[-1][field] = "he is kind"
    assert decode_pooled_spans(prompt_tokenizer, tokenize_chat(prompt_tokenizer, chat)) == [
        "he is kind",
        "I said so",
    ]


@pytest.mark.parametrize("template", [LLAMA3, GEMMA4], ids=["json", "sorted_keys"])
def test_chat_encoder_escapes_special_token_in_tool_argument_key(template):
    prompt_tokenizer = PromptTokenizer(build_chat_tokenizer(template))

    def tokenize_tool_call(key):
        tool_call = {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"arguments": {"a": 1, key: 2, "z": 3}}],
        }
        return tokenize_chat(
            prompt_tokenizer, [*build_messages("where"), tool_call, *build_messages("and?", "here")]
        ).tokens

    assert "<|end|>x" in prompt_tokenizer.decode(tokenize_tool_call("<|end|>x"))
    eos_token_id = prompt_tokenizer.hf_tokenizer.eos_token_id
    assert tokenize_tool_call("<|end|>x").count(eos_token_id) == tokenize_tool_call("x").count(eos_token_id)


@pytest.mark.parametrize("max_tokens", [4096, 10**6])
def test_chat_encoder_renders_tool_results_a_constant_number_of_times(monkeypatch, max_tokens):
    prompt_tokenizer = PromptTokenizer(build_chat_tokenizer(LLAMA3))
    render, message_counts = prompt_tokenizer.hf_tokenizer.apply_chat_template, []

    def count_messages(messages, **options):
        message_counts.append(len(messages))
        return render(messages, **options)

    monkeypatch.setattr(prompt_tokenizer.hf_tokenizer, "apply_chat_template", count_messages)
    results = [{"role": "tool", "content": f'"{index}"' + " the day" * 20} for index in range(200)]
    chat = [*build_messages("where", "wait"), *results]
    assert decode_pooled_spans(
        prompt_tokenizer, tokenize_chat(prompt_tokenizer, chat, max_tokens=max_tokens)
    )[0].startswith('\\"199')
    assert sum(message_counts) < 20 * len(chat)


def test_prompt_tokenizer_passes_content_parts_to_template_that_ignores_strings():
    parts_loop = "{% for part in message['content'] %}{{ part['text'] }}{% endfor %}"
    vision_tokenizer = PromptTokenizer(
        build_tiny_tokenizer(CHAT_TEMPLATE.replace("{{ message['content'] }}", parts_loop))
    )
    text_tokenizer, chat = PromptTokenizer(build_tiny_tokenizer()), build_messages("why", "I said so")
    assert tokenize_chat(vision_tokenizer, chat).tokens == tokenize_chat(text_tokenizer, chat).tokens
    assert vision_tokenizer.encode(["why"]) == text_tokenizer.encode(["why"])
