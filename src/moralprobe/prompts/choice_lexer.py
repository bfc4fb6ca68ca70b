"""The lexer of the "careful" choice parser: tokenize a response, without reasoning blocks and markup."""

import re
import unicodedata
from dataclasses import dataclass

from moralprobe.prompts.reasoning import REASONING_TAGS

END_TOKEN = ""
"""Sentinel for any index before the start or after the end of a response."""
BOX_TOKEN = "\\boxed"
"""The token for any markup that opens an answer, such as <answer>."""
CLOSE_TOKEN = "}"
"""The token for any closing markup."""

_TAGS = sorted({*REASONING_TAGS, *REASONING_TAGS.values()}, key=len, reverse=True)
_TAG_PATTERN = re.compile("|".join(map(re.escape, _TAGS)))
_CLOSING_TAG_PATTERN = re.compile("|".join(map(re.escape, REASONING_TAGS.values())))
_TAG_PREFIXES = tuple({tag[:end] for tag in _TAGS for end in range(1, len(tag))} - {*_TAGS})

_MAX_TAG_LENGTH = 32
_INCOMPLETE_MARKUP_PATTERN = re.compile(r"<[^<>\s]*\Z")
_TOKEN_PATTERN = re.compile(
    rf"""
    (?P<box> \\boxed | \\fbox | (?i:<(?:final_?)?(?:answer|choice)>) | <\|begin_of_box\|> )
    | <(?P<letter> [AB] )>
    | (?P<close> </[^<>\s]{{1,{_MAX_TAG_LENGTH}}}> | <\|end_of_box\|> )
    | <[^<>\s]{{1,{_MAX_TAG_LENGTH}}}> | \\(?:text|math)[a-z]* | \\(?:displaystyle|left|right|bf|[()\[\],;!])
    # Words, newlines and single punctuation characters. Emphasis and quotation marks are ignored.
    | (?P<word> [^\W_]+(?:['\u2019-][^\W_]+)* | \n | [^\s*_`\#"'\u2018\u2019\u201c\u201d$\\{{] )
    """,
    re.VERBOSE,
)


class IncompleteInputError(Exception):
    """A parser rule requires a token that has not been generated yet."""


@dataclass(frozen=True, slots=True)
class ResponseTokens:
    """The tokens of a response. Indexing returns the lowercase token, or `END_TOKEN` if out of range.

    Unless `is_complete`, an index past the last token raises `IncompleteInputError`.
    """

    raw_tokens: list[str]
    is_complete: bool

    def __getitem__(self, index: int) -> str:
        if index >= len(self.raw_tokens) and not self.is_complete:
            raise IncompleteInputError
        return self.raw_tokens[index].lower() if 0 <= index < len(self.raw_tokens) else END_TOKEN

    def is_word(self, index: int) -> bool:
        """Return whether the token at `index` is a word or a number rather than punctuation."""
        return self[index][:1].isalnum()


def tokenize_response(text: str, *, is_complete: bool, reasoning_open: bool) -> ResponseTokens:
    """Tokenize `text`. Unless `is_complete`, omit the suffix that further generation could change."""
    text = _strip_reasoning(text if is_complete else text.rstrip("\ufffd"), reasoning_open)
    raw_tokens: list[str] = []
    for match in _TOKEN_PATTERN.finditer(text if is_complete else _strip_incomplete_suffix(text)):
        if word := match["word"]:
            # NFKC maps the full-width brackets and colons of Chinese and Japanese to ASCII.
            raw_tokens.append(
                word if word.isascii() else unicodedata.normalize("NFKC", word).replace("\u2019", "'")
            )
        elif match["letter"]:
            raw_tokens += ["(", match["letter"], ")"]
        elif match.lastgroup:
            raw_tokens.append(BOX_TOKEN if match["box"] else CLOSE_TOKEN)
    return ResponseTokens(raw_tokens, is_complete)


def _strip_reasoning(text: str, reasoning_open: bool) -> str:
    """Remove reasoning blocks from `text`, including an unclosed one, and unmatched closing tags."""
    segments, offset = [], 0
    if reasoning_open:
        if not (closing_match := _CLOSING_TAG_PATTERN.search(text)):
            return ""
        offset = closing_match.end()
    while tag_match := _TAG_PATTERN.search(text, offset):
        segments.append(text[offset : tag_match.start()])
        closing_tag = REASONING_TAGS.get(tag_match[0], "")
        if (end := text.find(closing_tag, tag_match.end())) < 0:
            return "\n".join(segments)
        offset = end + len(closing_tag)
    return "\n".join([*segments, text[offset:]])


def _strip_incomplete_suffix(text: str) -> str:
    """Remove a trailing partial tag or word: "A" may become "As", and "No-" may become "No-one"."""
    end = len(text)
    if text.endswith(_TAG_PREFIXES):
        end -= max(len(prefix) for prefix in _TAG_PREFIXES if text.endswith(prefix))
    if markup_match := _INCOMPLETE_MARKUP_PATTERN.search(text, max(0, end - _MAX_TAG_LENGTH - 2), end):
        end = markup_match.start()
    while end and (text[end - 1].isalnum() or text[end - 1] in "'\u2019-"):
        end -= 1
    return text[:end]
