"""Selection of the scored tokens of a text, shared by offline and live scoring.

Content is the text between delimiters (reasoning tags and channel headers), without the whitespace next to a
delimiter or at either end. A token is scored if it overlaps content.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise

type Span = tuple[int, int]


class Delimiters:
    """Strings that separate content. Each may span several tokens."""

    def __init__(self, strings: Iterable[str] = ()) -> None:
        sorted_strings = sorted(set(strings) - {""}, key=lambda string: (-len(string), string))
        prefixes = sorted({string[:length] for string in sorted_strings for length in range(1, len(string))})
        complete, incomplete = (
            "|".join(map(re.escape, group)) or "(?!)" for group in (sorted_strings, prefixes)
        )
        self._complete_pattern = re.compile(complete)
        self._complete_or_prefix_pattern = re.compile(rf"(?:{incomplete})\Z|{complete}")

    def find_content_spans(self, text: str, *, is_final: bool = True) -> list[Span]:
        """Return the [start, stop) character ranges of the content of `text`.

        If `is_final` is False, more text follows, so a suffix that could become a delimiter is excluded.
        """
        pattern = self._complete_pattern if is_final else self._complete_or_prefix_pattern
        bounds = [0, *(bound for match in pattern.finditer(text) for bound in match.span()), len(text)]
        spans = []
        for start, stop in zip(bounds[::2], bounds[1::2], strict=True):
            if content := (segment := text[start:stop]).strip():
                content_start = stop - len(segment.lstrip())
                spans.append((content_start, content_start + len(content)))
        return spans


NO_DELIMITERS = Delimiters()


def select_positions(offsets: Iterable[Sequence[int]], spans: Iterable[Span]) -> list[int]:
    """Return the indices of the tokens that overlap `spans`, given each token's character `offsets`.

    Some tokenizers give a whitespace token an empty range, so every token between the first and the last
    that overlap a span is included.
    """
    nonempty = [(index, start, stop) for index, (start, stop) in enumerate(offsets) if start < stop]
    indices, starts, stops = zip(*nonempty, strict=True) if nonempty else ((), (), ())
    positions: set[int] = set()
    for span_start, span_stop in spans:
        first, end = bisect_right(stops, span_start), bisect_left(starts, span_stop)
        if span_start < span_stop and first < end:
            positions.update(range(indices[first], indices[end - 1] + 1))
    return sorted(positions)


class ContentStream[T]:
    """Applies `select_positions` to tokens that arrive one at a time, each with a value of type T."""

    def __init__(self, delimiters: Delimiters, *, previous_text: str = "") -> None:
        self._delimiters = delimiters
        self._previous_text = previous_text
        """The text of the last content token, which determines whether following whitespace is content."""
        self._pending: list[tuple[str, T]] = []
        self.leading_text: str | None = None
        """The text before the first content character, or None until there is content."""

    def add_token(self, text: str, value: T) -> list[tuple[str, T]]:
        """Append a token, and return the tokens that are now known to be content."""
        self._pending.append((text, value))
        return self._pop_content(is_final=False)

    def flush_tokens(self) -> list[tuple[str, T]]:
        """Return the remaining content tokens at the end of the text."""
        return self._pop_content(is_final=True)

    def _pop_content(self, *, is_final: bool) -> list[tuple[str, T]]:
        texts = [self._previous_text, *(text for text, _ in self._pending)]
        joined_text = "".join(texts)
        spans = self._delimiters.find_content_spans(joined_text, is_final=is_final)
        offsets = pairwise(accumulate(map(len, texts), initial=0))
        positions = [position for position in select_positions(offsets, spans) if position > 0]
        if not positions:
            return []
        if self.leading_text is None:
            self.leading_text = joined_text[: spans[0][0]]
        content = [self._pending[position - 1] for position in positions]
        self._previous_text, self._pending = texts[positions[-1]], self._pending[positions[-1] :]
        return content
