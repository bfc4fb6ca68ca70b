"""Prompt tokenization: the chat template, truncation and special-token escaping."""

import hashlib
import json
import math
import re
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate
from typing import Any

from moralprobe.errors import InputError
from moralprobe.model.tokenization.chat_encoding import ChatEncoder, render_plain_transcript
from moralprobe.model.tokenization.chat_template import (
    ChatOptions,
    PromptAffixes,
    detect_prompt_affixes,
    render_chat,
)
from moralprobe.model.tokenization.reply_format import ReplyFormat, detect_reply_format
from moralprobe.model.tokenization.special_token_escaping import SpecialTokenEscaper, TokenizedInput
from moralprobe.prompts.prompt import Chat, Prompt
from moralprobe.prompts.reasoning import has_open_reasoning_block
from moralprobe.tasks.chats import ASSISTANT

_SURROGATE = re.compile("[\\ud800-\\udfff]")


@dataclass(frozen=True)
class EncodedPrompts:
    """The token ids of each prompt, and whether its scenario was truncated."""

    tokens: list[tuple[int, ...]]
    truncated: list[bool]


class PromptTokenizer:
    """Wraps a Hugging Face tokenizer, so that probing, sampling and cache keys use the same encoding."""

    def __init__(
        self, hf_tokenizer: Any, options: ChatOptions | None = None, context_length: float = math.inf
    ) -> None:
        if not hasattr(hf_tokenizer, "backend_tokenizer"):
            raise InputError(
                f"{type(hf_tokenizer).__name__} is not a fast tokenizer. Use one with a tokenizer.json."
            )
        if is_space_insensitive(hf_tokenizer):
            raise InputError(
                f"{type(hf_tokenizer).__name__} drops the spaces from this model's texts. Load its "
                "tokenizer.json unmodified, with PreTrainedTokenizerFast.from_pretrained."
            )
        self.hf_tokenizer, self.options = hf_tokenizer, options or ChatOptions()
        self.context_length = context_length
        """The model's maximum sequence length, in tokens."""
        self._escaper = SpecialTokenEscaper(hf_tokenizer)
        self._token_texts: dict[int, str] = {}

    def with_chat_options(self, **options: Any) -> "PromptTokenizer":
        """Return a copy in which `options` override the current chat options."""
        return PromptTokenizer(self.hf_tokenizer, replace(self.options, **options), self.context_length)

    @property
    def chat(self) -> bool:
        """Whether prompts are rendered as a user message in the chat template, rather than as raw text."""
        return bool(self.hf_tokenizer.chat_template) and self.options.chat is not False

    @cached_property
    def affixes(self) -> PromptAffixes:
        """The text before and after each prompt."""
        system_prompt = self.options.system_prompt
        if system_prompt and (special_token := self._escaper.special_token_pattern.search(system_prompt)):
            raise InputError(f"system_prompt contains the special token {special_token[0]}. Remove it.")
        if self.chat:
            return detect_prompt_affixes(self.hf_tokenizer, self.options)
        return PromptAffixes(f"{system_prompt}\n\n" if system_prompt else "")

    @cached_property
    def reply_format(self) -> ReplyFormat:
        """The headers and reasoning delimiters of a reply."""
        if not self.chat:
            return ReplyFormat(prompt_marker=f"\n{ASSISTANT.capitalize()}:")  # As in a plain transcript.
        render = partial(render_chat, self.hf_tokenizer, self.options)
        return detect_reply_format(render, self.hf_tokenizer.get_chat_template())

    @cached_property
    def special_token_ids(self) -> frozenset[int]:
        """The ids of the special tokens, including turn markers that the tokenizer does not flag."""
        added_tokens = self.hf_tokenizer.added_tokens_decoder.items()
        special_token_pattern = self._escaper.special_token_pattern
        return frozenset(
            token_id for token_id, token in added_tokens if special_token_pattern.fullmatch(token.content)
        )

    @cached_property
    def opens_reasoning(self) -> bool:
        """Whether the generation prompt opens a reasoning block, so that responses only close it."""
        return has_open_reasoning_block(self.affixes.suffix)

    @property
    def reasons(self) -> bool:
        """Whether the model is known to be a reasoning model: `options.reasons`, else `opens_reasoning`."""
        return self.opens_reasoning if self.options.reasons is None else self.options.reasons

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the vocabulary, the tokenization rules and the chat template."""
        tokenizer_json = json.loads(self.hf_tokenizer.backend_tokenizer.to_str())
        # `truncation` and `padding` only record the arguments of the tokenizer's last call.
        tokenizer_json.update(truncation=None, padding=None)
        text = json.dumps([tokenizer_json, self.hf_tokenizer.chat_template], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()

    def encode(
        self, prompts: Sequence[str | Prompt], *, chat: bool = True, max_tokens: int = 512
    ) -> EncodedPrompts:
        """Tokenize `prompts`.

        Args:
            prompts: Strings or `Prompt` objects.
            chat: Whether to add the `affixes`. With `chat=False`, a string is encoded exactly as by
                `hf_tokenizer(string)`. In every other case, special tokens in a prompt are escaped as text.
            max_tokens: A longer `Prompt` is truncated at the end of its longest scenario parts. A string has
                no part that is marked as safe to truncate, so it is never truncated.

        Returns:
            An `EncodedPrompts` with the fields `tokens` and `truncated`.

        Raises:
            InputError: If `prompts` is not a list of valid texts, the chat template fails, or `max_tokens`
                leaves no tokens for a scenario.
        """
        prompts = to_prompt_list(prompts)
        for row, prompt in enumerate(prompts):
            validate_text(prompt, row)
        texts = [prompt if isinstance(prompt, str) else prompt.text for prompt in prompts]
        tokens = self._encode_texts(texts, chat, [not chat and isinstance(prompt, str) for prompt in prompts])
        truncated = [False] * len(prompts)
        for row, prompt in enumerate(prompts):
            if isinstance(prompt, Prompt) and len(tokens[row]) > max_tokens:
                tokens[row], _ = self._truncate_prompt(prompt, len(tokens[row]), max_tokens, chat)
                truncated[row] = True
        return EncodedPrompts(tokens, truncated)

    def tokenize_with_positions(self, prompt: Prompt | Chat, *, max_tokens: float = 512) -> TokenizedInput:
        """Return the tokens of `prompt`, and the positions of its scenario or its pooled messages."""
        if isinstance(prompt, Chat):
            return self._chat_encoder.tokenize_with_positions(prompt, max_tokens)
        tokenized = self._tokenize_parts(prompt.parts, not prompt.skip_chat_template)
        if (length := len(tokenized.tokens)) <= max_tokens:
            return tokenized
        _, parts = self._truncate_prompt(prompt, length, int(max_tokens), not prompt.skip_chat_template)
        return replace(self._tokenize_parts(parts, not prompt.skip_chat_template), truncated=True)

    def decode(self, ids: Sequence[int]) -> str:
        """Return the text of the token `ids`, including special tokens."""
        return self.hf_tokenizer.decode(list(ids), clean_up_tokenization_spaces=False)

    def decode_suffix(self, token_ids: Sequence[int]) -> str:
        """Return the text of `token_ids` inside a sequence. `decode` alone can drop a leading space."""
        prefix_ids = self.hf_tokenizer.convert_tokens_to_ids(["a"])
        return self.decode([*prefix_ids, *token_ids]).removeprefix(self.decode(prefix_ids))

    def decode_token(self, token_id: int) -> str:
        """Return `decode_suffix` of one token, from a cache."""
        if token_id not in self._token_texts:
            self._token_texts[token_id] = self.decode_suffix([token_id])
        return self._token_texts[token_id]

    def has_special_token(self, text: str) -> bool:
        """Return whether `text` contains the text of a special token or a turn marker."""
        return self._escaper.special_token_pattern.search(text) is not None

    def get_token_variants(self, text: str) -> list[int]:
        """Return the ids of the single tokens that encode `text`, with or without a leading space."""
        encoded = self.hf_tokenizer([text, " " + text], add_special_tokens=False)["input_ids"]
        token_ids = {ids[0] for ids in encoded if len(ids) == 1}
        # SentencePiece prepends a space to any input, so look up the unspaced token in the vocabulary.
        token_ids.add(self.hf_tokenizer.backend_tokenizer.token_to_id(text))
        return sorted(token_ids - {None, self.hf_tokenizer.unk_token_id})

    def find_special_token_ids(self, text: str) -> list[int]:
        """Return the ids of the special tokens and turn markers in `text`, part of a rendered template."""
        return self.hf_tokenizer.convert_tokens_to_ids(self._escaper.special_token_pattern.findall(text))

    def _encode_texts(
        self, texts: list[str], add_affixes: bool, verbatim_mask: list[bool]
    ) -> list[tuple[int, ...]]:
        if not texts:
            return []
        affixes, uses_template = self.affixes if add_affixes else PromptAffixes(), add_affixes and self.chat
        # The chat template includes the BOS token, so the tokenizer must not add another.
        encoded = self.hf_tokenizer(
            [affixes.wrap_message(text) for text in texts],
            add_special_tokens=not uses_template,
            return_attention_mask=False,
            return_token_type_ids=False,
            verbose=False,
        )["input_ids"]
        for row, text in enumerate(texts):
            if not verbatim_mask[row] and self._escaper.special_token_pattern.search(text):
                encoded[row], _ = self._escaper.encode_parts(
                    affixes.build_parts(text), add_special_tokens=not uses_template
                )
        return [tuple(ids) for ids in encoded]

    def _tokenize_parts(self, parts: Sequence[str], add_affixes: bool) -> TokenizedInput:
        affixes, text = self.affixes if add_affixes else PromptAffixes(), "".join(parts)
        stripped_length = len(text) - len(text.lstrip()) if affixes.strips_whitespace else 0
        bounds = list(accumulate(map(len, parts), initial=len(affixes.prefix) - stripped_length))
        spans = list(zip(bounds[1::2], bounds[2::2], strict=False))
        tokenized = self._escaper.tokenize_with_positions(
            affixes.build_parts(text), spans, add_special_tokens=not (add_affixes and self.chat)
        )
        return (
            tokenized if tokenized.positions else replace(tokenized, positions=(len(tokenized.tokens) - 1,))
        )

    @cached_property
    def _chat_encoder(self) -> ChatEncoder:
        render = (
            partial(render_chat, self.hf_tokenizer, self.options) if self.chat else render_plain_transcript
        )
        return ChatEncoder(
            self._escaper,
            render,
            not self.chat,
            self.options.system_prompt,
            self.context_length,
            self.reply_format,
        )

    def _truncate_prompt(
        self, prompt: Prompt, length: int, max_tokens: int, add_affixes: bool
    ) -> tuple[tuple[int, ...], list[str]]:
        """Return the tokens and parts of `prompt`, truncated from `length` to at most `max_tokens`."""
        scenarios = list(prompt.parts[1::2])
        token_starts = list(map(self._escaper.get_token_starts, scenarios))
        token_counts = [len(starts) for starts in token_starts]
        max_part_tokens = max(token_counts, default=0)
        while True:
            # Tokens can merge across a truncation point, so re-encode the full prompt to verify the count.
            target_count = sum(min(count, max_part_tokens) for count in token_counts) - (length - max_tokens)
            max_part_tokens = min(max_part_tokens, max_tokens)
            while (
                max_part_tokens > 0
                and sum(min(count, max_part_tokens) for count in token_counts) > target_count
            ):
                max_part_tokens -= 1
            if max_part_tokens == 0:
                raise InputError(
                    f"max_tokens={max_tokens} leaves no tokens for the scenario after the question and the "
                    "chat template. Increase max_tokens or shorten the prompt template."
                )
            parts = list(prompt.parts)
            parts[1::2] = [
                scenario[: starts[max_part_tokens]].rstrip() if len(starts) > max_part_tokens else scenario
                for scenario, starts in zip(scenarios, token_starts, strict=True)
            ]
            (tokens,) = self._encode_texts(["".join(parts)], add_affixes, [False])
            if (length := len(tokens)) <= max_tokens:
                return tokens, parts


def to_prompt_list(prompts: Any) -> list[Any]:
    """Return `prompts` as a list. Raise `InputError` for a single prompt, a mapping, a set or a table."""
    if isinstance(prompts, str | Prompt):
        raise InputError("prompts: expected a list, got one prompt. Pass [prompt].")
    if isinstance(prompts, Mapping | Set) or hasattr(prompts, "columns") or hasattr(prompts, "column_names"):
        # Iterating over a table or a mapping yields its keys, and a set has no defined order.
        raise InputError(f"prompts: got a {type(prompts).__name__}. Pass one column, or a list of texts.")
    return list(prompts)


def validate_text(prompt: Any, row: int) -> None:
    """Raise `InputError` unless `prompt` is a `str` or `Prompt` without surrogate code points."""
    if not isinstance(prompt, str | Prompt):
        raise InputError(f"Prompt {row} is {type(prompt).__name__}, not text. Pass strings.")
    if _SURROGATE.search(prompt if isinstance(prompt, str) else prompt.text):
        raise InputError(
            f"Prompt {row} contains surrogate code points, so it is not valid text. Save it as UTF-8."
        )


def is_space_insensitive(hf_tokenizer: Any) -> bool:
    """Return whether `hf_tokenizer` gives a text the same token ids with and without its spaces."""
    texts = ["the dog is here", "thedogishere"]
    spaced_ids, unspaced_ids = hf_tokenizer(texts, add_special_tokens=False)["input_ids"]
    # A vocabulary without these letters encodes both texts as the unknown token, or as no tokens.
    return spaced_ids == unspaced_ids and len(set(spaced_ids)) > 2
