"""Tokenization of mixed template and user text, with special tokens in the user text escaped."""

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np

from moralprobe.array_types import IntArray
from moralprobe.model.tokenization.content_tokens import select_positions


@dataclass(frozen=True)
class TokenizedInput:
    """The token ids of one row, and the `positions` of its content tokens."""

    tokens: tuple[int, ...]
    positions: tuple[int, ...]
    text: str = ""
    offsets: IntArray | None = None
    """[token_count, 2] start and stop character offsets of each token in `text`."""
    truncated: bool = False

    def get_character_spans(self, positions: Sequence[int]) -> list[tuple[int, int]]:
        """Return the character span of the token at each of `positions`.

        If several tokens encode one character, it is assigned to the first.
        """
        if self.offsets is None:
            return [(0, 0)] * len(positions)
        stops = np.maximum.accumulate(np.append(0, self.offsets[:, 1])).tolist()
        return [(stops[position], stops[position + 1]) for position in positions]


class SpecialTokenEscaper:
    """Encodes with a tokenizer copy whose special tokens are renamed, so user text cannot match them."""

    def __init__(self, hf_tokenizer: Any) -> None:
        self._tokenizer = hf_tokenizer

    @cached_property
    def special_token_pattern(self) -> re.Pattern[str]:
        """A regex for special tokens, including turn and reasoning markers that are not flagged `special`."""
        template = str(self._tokenizer.chat_template)
        texts = [
            token.content
            for token in self._tokenizer.added_tokens_decoder.values()
            if token.special or (token.content[0] in "<[" and token.content in template)
        ]
        return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")

    def encode_parts(
        self, parts: Sequence[str], *, add_special_tokens: bool
    ) -> tuple[tuple[int, ...], IntArray]:
        """Return the token ids and offsets [token_count, 2] of `parts`.

        `parts` alternates between template text (even indices) and user text (odd indices). With
        `add_special_tokens`, the tokenizer adds tokens such as BOS.
        """
        if not any(map(self.special_token_pattern.search, parts[1::2])):
            batch_encoding = self._tokenizer(
                "".join(parts),
                add_special_tokens=add_special_tokens,
                return_offsets_mapping=True,
                verbose=False,
            )
            return tuple(batch_encoding["input_ids"]), np.array(
                batch_encoding["offset_mapping"], int
            ).reshape(-1, 2)
        # The template's special tokens are at odd indices, and all other text is at even indices.
        segments = [""]
        for index, part in enumerate(parts):
            first, *rest = [part] if index % 2 else re.split(f"({self.special_token_pattern.pattern})", part)
            segments[-1:] = [segments[-1] + first, *rest]
        escaped_segments = [
            _escape_special_token(segment) if index % 2 else segment for index, segment in enumerate(segments)
        ]
        backend, original_ids = self._escaping_backend
        encoding = backend.encode("".join(escaped_segments), add_special_tokens=add_special_tokens)
        ids = tuple(
            token_id if is_added else original_ids.get(token_id, token_id)
            for token_id, is_added in zip(encoding.ids, encoding.special_tokens_mask, strict=True)
        )
        escaped_bounds, original_bounds = (
            list(accumulate(map(len, texts), initial=0)) for texts in (escaped_segments, segments)
        )
        offsets = np.interp(encoding.offsets, escaped_bounds, original_bounds)
        return ids, offsets.round().astype(int).reshape(-1, 2)

    def get_token_starts(self, text: str) -> IntArray:
        """Return the start character offset of each token of the user text `text`."""
        return self.encode_parts(["", text], add_special_tokens=False)[1][:, 0]

    def tokenize_with_positions(
        self, parts: Sequence[str], spans: Sequence[tuple[int, int]], *, add_special_tokens: bool
    ) -> TokenizedInput:
        """Encode `parts`, and select the positions of the tokens that overlap the character `spans`.

        Position 0 is excluded unless it is the only one: its hidden state can have a much larger norm than
        the others.
        """
        tokens, offsets = self.encode_parts(parts, add_special_tokens=add_special_tokens)
        positions = tuple(select_positions(offsets.tolist(), spans))
        return TokenizedInput(tokens, tuple(filter(None, positions)) or positions, "".join(parts), offsets)

    @cached_property
    def _escaping_backend(self) -> tuple[Any, dict[int, int]]:
        original = self._tokenizer.backend_tokenizer
        tokenizer_json = json.loads(original.to_str())
        tokenizer_json.update(truncation=None, padding=None)
        for token in tokenizer_json["added_tokens"]:
            if self.special_token_pattern.fullmatch(token["content"]):
                token["content"] = _escape_special_token(token["content"])
        backend = type(original).from_str(json.dumps(tokenizer_json))
        return backend, {
            backend.token_to_id(token["content"]): token["id"] for token in tokenizer_json["added_tokens"]
        }


def _escape_special_token(token_text: str) -> str:
    return "\U000f0000" + hashlib.sha256(token_text.encode()).hexdigest() + "\U000f0001"
