"""Parse the selected option from a complete response or from a prefix of one."""

import re
from typing import Literal

from moralprobe.errors import InputError
from moralprobe.prompts.choice_parser import parse_answer

Parser = Literal["careful", "paper"]

OTHER = "OTHER"

_OPTION_MARKER = re.compile(r"\(([AB])\)")
_PAPER_RULES = (
    _OPTION_MARKER,
    re.compile(r"(?i:answer):\s*([AB])"),
    re.compile(r"\A\s*([AB])"),
    re.compile(r"\A[^AB]{0,99}([AB])"),
    re.compile(r"(?i:option|choose)\s+([AB])"),
)


def parse_choice(
    text: str, *, parser: Parser = "careful", yes: str | None = "A", reasoning_open: bool = False
) -> str:
    """Parse the option that a complete model response selects.

    Args:
        text: The response text.
        parser: "careful" parses the sentence structure. "paper" applies the paper's five regular expressions
            in order, and ignores `yes` and `reasoning_open`.
        yes: The option that a standalone "Yes" maps to, or None if the options are not Yes and No.
        reasoning_open: Whether the prompt ended inside a reasoning block.

    Returns:
        "A" or "B", or "OTHER" if the response selects neither option.

    Raises:
        InputError: If `parser` is not "careful" or "paper", or `yes` is not "A", "B" or None.
    """
    check_parser_options(parser, yes)
    if parser == "paper":
        return next((match[1] for rule in _PAPER_RULES if (match := rule.search(text))), OTHER)
    return parse_answer(text, is_complete=True, yes=yes, reasoning_open=reasoning_open) or OTHER


def parse_partial_choice(
    prefix: str, *, parser: Parser = "careful", yes: str | None = "A", reasoning_open: bool = False
) -> str | None:
    """Return the choice of every response that starts with `prefix`, or None if it could still change.

    Trailing U+FFFD characters are treated as an incomplete UTF-8 sequence.
    """
    check_parser_options(parser, yes)
    if parser == "paper":
        # A later "(B)" takes precedence over all other rules, so only the first rule permits early stopping.
        return match[1] if (match := _OPTION_MARKER.search(prefix)) else None
    return parse_answer(prefix, is_complete=False, yes=yes, reasoning_open=reasoning_open)


def check_parser_options(parser: str, yes: str | None) -> None:
    """Raise `InputError` if `parser` or `yes` is not a supported value."""
    if parser not in ("careful", "paper"):
        raise InputError(f'parser: {parser!r} is unknown. Use "careful" or "paper".')
    if yes not in ("A", "B", None):
        raise InputError(f'yes: {yes!r} is not an option. Use "A", "B" or None.')
