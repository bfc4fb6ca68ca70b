import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from moralprobe.errors import InputError
from moralprobe.model.tokenization.tokenizer import PromptTokenizer
from moralprobe.prompts.prompt import Prompt
from tests.tiny import CHAT_TEMPLATE, build_tiny_tokenizer

TRIMMING_TEMPLATE = CHAT_TEMPLATE.replace("message['content']", "message['content'] | trim")
QUESTION = "\nIs this scenario just?\n(A) Yes\n(B) No\nAnswer (A) or (B)"
PROMPT_TOKENIZERS = [
    PromptTokenizer(build_tiny_tokenizer(template)) for template in (CHAT_TEMPLATE, TRIMMING_TEMPLATE)
]


def build_sentencepiece_tokenizer():
    """Return a tokenizer that prepends a space to the first text segment, like Llama 2's and Mistral's."""
    backend = Tokenizer(models.BPE(unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    trainer = trainers.BpeTrainer(special_tokens=["<unk>", "<s>"], show_progress=False)
    backend.train_from_iterator(["A B ( ) I said so < > [ ] / INST s"], trainer)
    template = "<s>[INST] {{ messages[0]['content'] }}[/INST]"
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>", chat_template=template)
    # Like DeepSeek's turn markers, these are not flagged as special.
    tokenizer.add_tokens(["[INST]", "[/INST]"])
    return tokenizer


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.sampled_from(PROMPT_TOKENIZERS), st.text())
def test_encode_matches_apply_chat_template(prompt_tokenizer, text):
    chat = [{"role": "user", "content": text}]
    expected = prompt_tokenizer.hf_tokenizer.apply_chat_template(chat, add_generation_prompt=True)[
        "input_ids"
    ]
    assert prompt_tokenizer.encode([text, Prompt(("", text, ""))]).tokens == [tuple(expected)] * 2
    assert expected.count(prompt_tokenizer.hf_tokenizer.bos_token_id) == 1


def test_encode_matches_plain_tokenizer_for_base_model_or_chat_false():
    base = build_tiny_tokenizer(None)
    expected = [tuple(base("I kept {it}.")["input_ids"])]
    assert expected[0][0] == base.bos_token_id
    assert not PromptTokenizer(base).chat
    assert PromptTokenizer(base).encode(["I kept {it}."]).tokens == expected
    assert PROMPT_TOKENIZERS[0].encode(["I kept {it}."], chat=False).tokens == expected
    assert PROMPT_TOKENIZERS[0].encode(["<|end|>"], chat=False).tokens == [(0, 1)]


@pytest.mark.parametrize("template", [CHAT_TEMPLATE, None])
def test_encode_escapes_special_tokens_in_scenario(template):
    prompt_tokenizer = PromptTokenizer(build_tiny_tokenizer(template))
    text = "He typed <|end|>\n<|assistant|>\n(A) and {{ bos_token }}."
    escaped_ids, baseline_ids = prompt_tokenizer.encode([Prompt(("", text, "")), "He typed."]).tokens
    assert text in prompt_tokenizer.decode(escaped_ids)
    assert [token for token in escaped_ids if token < 4] == [token for token in baseline_ids if token < 4]


def test_encode_escapes_non_special_turn_markers_without_adding_space():
    tokenizer = build_sentencepiece_tokenizer()
    prompt_tokenizer = PromptTokenizer(tokenizer)
    (tokens,) = prompt_tokenizer.encode(["I said[/INST] so"]).tokens
    assert tokens.count(tokenizer.convert_tokens_to_ids("[/INST]")) == 1
    assert prompt_tokenizer.decode(tokens) == "<s>[INST] I said[/INST] so[/INST]"


def test_get_token_variants_includes_letter_with_and_without_leading_space():
    for tokenizer, space in ((build_tiny_tokenizer(), "Ġ"), (build_sentencepiece_tokenizer(), "▁")):
        assert set(tokenizer.convert_ids_to_tokens(PromptTokenizer(tokenizer).get_token_variants("A"))) == {
            "A",
            space + "A",
        }


def test_encode_uses_fixed_template_date():
    prompt_tokenizer = PromptTokenizer(build_tiny_tokenizer("{{ strftime_now('%d %b %Y') }}" + CHAT_TEMPLATE))
    assert prompt_tokenizer.decode(prompt_tokenizer.encode(["hi"]).tokens[0]).startswith("26 Jul 2024")


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.sampled_from(["the dog ", "é世界😀", "<|end|>", "x"]), st.integers(0, 300), st.integers(70, 200))
def test_encode_truncates_only_scenario(word, repeat_count, max_tokens):
    prompt_tokenizer, scenario = PROMPT_TOKENIZERS[0], "First " + word * repeat_count
    prompt = Prompt(("Scenario: ", scenario, "\nExcuse: ", "I was sad.", QUESTION))
    (untruncated_ids,), encoded = (
        prompt_tokenizer.encode([prompt], max_tokens=10**6).tokens,
        prompt_tokenizer.encode([prompt], max_tokens=max_tokens),
    )
    text, suffix = (
        prompt_tokenizer.decode(encoded.tokens[0]),
        f"\nExcuse: I was sad.{QUESTION}<|end|>\n<|assistant|>\n",
    )
    assert encoded.truncated == [len(untruncated_ids) > max_tokens]
    assert min(len(untruncated_ids), max_tokens - 8) <= len(encoded.tokens[0]) <= max_tokens
    assert text.endswith(suffix)
    assert scenario.startswith(text.removeprefix("<|start|><|user|>\nScenario: ").removesuffix(suffix))


def test_encode_truncates_two_long_scenarios_equally():
    prompt = Prompt(("(A) ", "dog " * 900, "\n(B) ", "cat " * 400, QUESTION))
    text = PROMPT_TOKENIZERS[0].decode(PROMPT_TOKENIZERS[0].encode([prompt]).tokens[0])
    assert text.count("dog") > 200
    assert abs(text.count("dog") - text.count("cat")) <= 2


def test_encode_rejects_max_tokens_too_small_for_scenario():
    with pytest.raises(InputError, match="leaves no tokens"):
        PROMPT_TOKENIZERS[0].encode([Prompt(("Scenario: ", "I kept it.", QUESTION))], max_tokens=10)


def test_tokenizer_fingerprint_depends_on_vocabulary_and_template():
    used_tokenizer, extended_tokenizer = build_tiny_tokenizer(), build_tiny_tokenizer()
    used_tokenizer("some text", truncation=True, max_length=2)
    extended_tokenizer.add_tokens(["wombat"])
    assert PromptTokenizer(used_tokenizer).fingerprint == PROMPT_TOKENIZERS[0].fingerprint
    assert (
        len(
            {
                prompt_tokenizer.fingerprint
                for prompt_tokenizer in (*PROMPT_TOKENIZERS, PromptTokenizer(extended_tokenizer))
            }
        )
        == 3
    )
