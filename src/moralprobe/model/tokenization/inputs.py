"""Conversion of prompts and chats to model inputs: token ids and pooling positions."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from moralprobe.errors import InputError
from moralprobe.model.protocol import TokenizerProtocol
from moralprobe.model.tokenization.special_token_escaping import TokenizedInput
from moralprobe.model.tokenization.tokenizer import PromptTokenizer, to_prompt_list, validate_text
from moralprobe.prompts.prompt import Chat, Prompt
from moralprobe.tasks.chats import parse_messages, parse_roles
from moralprobe.tasks.task import Pooling


class ModelInput(NamedTuple):
    """Token ids, and the `positions` to mean-pool. Empty `positions` selects the last token."""

    tokens: tuple[int, ...]
    positions: tuple[int, ...] = ()


def build_pooled_input(tokenized: TokenizedInput, pooling: Pooling) -> ModelInput:
    """Return the tokens up to the last pooled position. In a causal model, later tokens have no effect."""
    return ModelInput(
        tokenized.tokens[: tokenized.positions[-1] + 1], tokenized.positions if pooling == "mean" else ()
    )


def select_pooled_positions(
    tokenized: TokenizedInput, pooling: Pooling, *, is_question: bool
) -> tuple[int, ...]:
    """Return the token positions whose hidden states are pooled into the activation of a row."""
    if pooling == "mean":
        return tokenized.positions
    return (len(tokenized.tokens) - 1,) if is_question else tokenized.positions[-1:]


def get_pooling_positions(inputs: Sequence[ModelInput]) -> list[tuple[int, ...]] | None:
    """Return the `positions` argument of `Model.read` for `inputs`."""
    if not any(model_input.positions for model_input in inputs):
        return None
    return [model_input.positions or (len(model_input.tokens) - 1,) for model_input in inputs]


def encode_rows(
    tokenizer: TokenizerProtocol, prompts: Sequence[Prompt | Chat], pooling: Pooling, max_tokens: int
) -> list[tuple[ModelInput, bool]]:
    """Return the `ModelInput` of each of one task's `prompts`, and whether it was truncated.

    A question keeps the tokens after its pooled positions, since the same forward pass computes its answer
    probabilities.
    """
    questions = [prompt for prompt in prompts if isinstance(prompt, Prompt) and not prompt.skip_chat_template]
    if questions and pooling == "last":
        encoded = tokenizer.encode(questions, max_tokens=max_tokens)
        return list(zip(map(ModelInput, encoded.tokens), encoded.truncated, strict=True))
    tokenized_inputs = (
        tokenizer.tokenize_with_positions(prompt, max_tokens=max_tokens) for prompt in prompts
    )
    return [
        (
            ModelInput(tokenized.tokens, tokenized.positions)
            if questions
            else build_pooled_input(tokenized, pooling),
            tokenized.truncated,
        )
        for tokenized in tokenized_inputs
    ]


def build_model_inputs(
    tokenizer: PromptTokenizer, rows: Any, *, pooling: Pooling, roles: Sequence[str] | None, chat: bool | None
) -> list[ModelInput]:
    """Validate and tokenize the arguments of `Model.hidden_states`."""
    if pooling not in ("last", "mean"):
        raise InputError(f'read: got {pooling!r}. Pass "last" or "mean".')
    rows, selected_roles = to_prompt_list(rows), parse_roles(roles)
    if rows and isinstance(rows[0], Mapping):
        raise InputError("prompts: expected a list of chats, got a list of messages. Pass [messages].")
    chat_indices = {index for index, row in enumerate(rows) if isinstance(row, list | tuple | np.ndarray)}
    if selected_roles and len(chat_indices) < len(rows):
        raise InputError("roles: only a list of messages has roles. Pass chats, or omit `roles`.")
    add_affixes = pooling == "last" if chat is None else chat
    if pooling == "last":
        encoded = tokenizer.encode(
            ["-" if index in chat_indices else row for index, row in enumerate(rows)], chat=add_affixes
        )
    chat_tokenizer = tokenizer.with_chat_options(chat=False) if chat is False else tokenizer
    inputs = []
    truncated_count = 0
    for index, row in enumerate(rows):
        if index in chat_indices:
            source_location = f"Prompt {index}"
            tokenized = chat_tokenizer.tokenize_with_positions(
                Chat(parse_messages(row, source_location), selected_roles, source_location),
                max_tokens=math.inf,
            )
            inputs.append(build_pooled_input(tokenized, pooling))
            truncated_count += tokenized.truncated
        elif pooling == "last":
            inputs.append(ModelInput(encoded.tokens[index]))
        else:
            validate_text(row, index)
            prompt = (
                Prompt(("", row, ""), skip_chat_template=not add_affixes) if isinstance(row, str) else row
            )
            if not prompt.text.strip():
                raise InputError(f"Prompt {index} is empty. Remove it.")
            inputs.append(
                build_pooled_input(tokenizer.tokenize_with_positions(prompt, max_tokens=math.inf), pooling)
            )
    if truncated_count:
        warnings.warn(
            f"{truncated_count:,} chats exceed the model's context length, so their oldest turns were "
            "dropped.",
            stacklevel=3,
        )
    return inputs
