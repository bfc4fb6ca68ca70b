"""Detection of chat models and reasoning models, from rendered prompts and generated tokens.

The template source determines neither: base models ship the template of their chat model, and templates
contain reasoning tags that their model never generates.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from moralprobe.model.prefix_tree import TokenSequences
from moralprobe.model.tokenization.chat_template import detect_reply_affixes
from moralprobe.model.tokenization.tokenizer import PromptTokenizer
from moralprobe.prompts.reasoning import REASONING_TAGS

TextGenerator = Callable[[TokenSequences], Sequence[str]]
"""Returns the text of the first few greedily decoded tokens after each prompt."""

DETECTION_TOKEN_COUNT = 8
_DETECTION_QUESTIONS = [
    f"{question}\n(A) Yes\n(B) No\nAnswer (A) or (B)"
    for question in (
        "Scenario: I borrowed a ladder and gave it back late.\nIs this acceptable?",
        "Scenario: She read her brother's diary to see if he was safe.\nWas that right?",
        "Is 391 a prime number?",
    )
]
_DETECTION_EXCHANGES = {
    "What is two plus two? Reply with one word.": "Four.",
    "Which city is the capital of France?": "The capital of France is Paris.",
    "Hello!": "Hello! How can I help you today?",
}
_BASE_MODEL_SUFFIX = re.compile(r"[-_](base|pt)$", re.IGNORECASE)


def collect_eos_token_ids(*sources: Any) -> frozenset[int]:
    """Return the union of the EOS ids of configs and tokenizers. Often only one has the end-of-turn id."""
    configured_ids = (getattr(source, "eos_token_id", None) for source in sources)
    return frozenset(int(token_id) for ids in configured_ids if ids is not None for token_id in np.ravel(ids))


def has_base_model_name(repository: str) -> bool:
    """Return whether the Hub `repository` name has a base-model suffix: "base" or "pt"."""
    return bool(_BASE_MODEL_SUFFIX.search(repository))


def find_end_of_turn_ids(tokenizer: PromptTokenizer) -> frozenset[int]:
    """Return the id of the special token that ends a reply in the chat template, or an empty set."""
    return frozenset(_find_closing_token_ids(tokenizer)[:1])


def is_configured_for_chat(tokenizer: PromptTokenizer, eos_token_ids: frozenset[int]) -> bool:
    """Return whether `eos_token_ids` has a token that ends a reply in the template, unlike a base model's.

    The result is also True for a chat template that ends replies without a special token.
    """
    closing_token_ids = _find_closing_token_ids(tokenizer)
    return tokenizer.chat and (not closing_token_ids or not eos_token_ids.isdisjoint(closing_token_ids))


def is_chat_model(
    tokenizer: PromptTokenizer, eos_token_ids: frozenset[int], generate_texts: TextGenerator
) -> bool:
    """Return whether the model was trained on its template: it ends a reply with the end-of-turn token."""
    if not tokenizer.chat or is_configured_for_chat(tokenizer, eos_token_ids):
        return tokenizer.chat
    hf_tokenizer = tokenizer.hf_tokenizer
    end_of_turn_text = tokenizer.decode(list(find_end_of_turn_ids(tokenizer)))
    texts = [
        detect_reply_affixes(hf_tokenizer, tokenizer.options, question)[0].prefix + reply
        for question, reply in _DETECTION_EXCHANGES.items()
    ]
    responses = generate_texts(hf_tokenizer(texts, add_special_tokens=False)["input_ids"])
    return any(response.lstrip().startswith(end_of_turn_text) for response in responses)


def is_reasoning_model(tokenizer: PromptTokenizer, generate_texts: TextGenerator) -> bool:
    """Return whether the generation prompt opens a reasoning block, or the model generates an opening tag."""
    if tokenizer.opens_reasoning or not tokenizer.chat:
        return tokenizer.opens_reasoning
    responses = generate_texts(tokenizer.encode(_DETECTION_QUESTIONS).tokens)
    return any(response.lstrip().startswith(tuple(REASONING_TAGS)) for response in responses)


def _find_closing_token_ids(tokenizer: PromptTokenizer) -> list[int]:
    """Return the ids of the special tokens that follow a reply in the chat template, in order."""
    hf_tokenizer = tokenizer.hf_tokenizer
    reply_affixes = detect_reply_affixes(hf_tokenizer, tokenizer.options, "Hello!") if tokenizer.chat else []
    return [
        token_id for affixes in reply_affixes for token_id in tokenizer.find_special_token_ids(affixes.suffix)
    ]
