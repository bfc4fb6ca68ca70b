"""Find option mentions (a letter, yes or no) in a response. An echo of both options is not a mention."""

from collections.abc import Iterator
from dataclasses import dataclass

from moralprobe.prompts.choice_lexer import BOX_TOKEN, CLOSE_TOKEN, END_TOKEN, ResponseTokens

SENTENCE_BOUNDARIES = {END_TOKEN, "\n", ".", "!", "?", ":", "\u3002", BOX_TOKEN}
OPTION_NOUNS = {"option", "choice", "answer", "response", "scenario", "situation"}
ANSWER_NOUNS = {"answer", "verdict", "conclusion", "decision", "\u7b54\u6848", "\u7b54\u6848\u662f"}
CHOICE_VERBS = {"choose", "chose", "pick", "select", "prefer", "say"}
LINKING_TOKENS = {
    "is",
    "be",
    "was",
    ":",
    "-",
    "=",
    "\n",
    CLOSE_TOKEN,
    "the",
    "only",
    "definitely",
    "clearly",
    "probably",
}
OPENING_BRACKETS = {"(", "["}
CONCLUSION_WORDS = {"so", "therefore", "thus", "hence", "overall", "ultimately"}

_YES_NO_WORDS = {"yes": True, "yeah": True, "yep": True, "yup": True, "no": False, "nope": False}
_CLOSING_BRACKETS = {")", "]", CLOSE_TOKEN}
_CUE_WORDS = OPTION_NOUNS | ANSWER_NOUNS | CHOICE_VERBS
_WORDS_AFTER_LETTER = {"is", "or", "and", "because", "since", "would", "seems", "was", "yes", "no", "as"}
_WORDS_AFTER_NO = {"or", "and", "i", "it", "it's", "this", "that", "the", "because", "they", "he", "she"}
_WORDS_BETWEEN_OPTIONS = {"or", "and", "vs", "versus", "nor", "with", "option", "answer", "yes", "no"}
MAX_OPTION_TOKENS = 60
"""Maximum token count of one option's text, which bounds the lookahead."""


@dataclass(frozen=True, slots=True)
class Mention:
    """A reference to `option` in the token range [`start`, `end`), such as "Option (A)" or "(B) No"."""

    option: str
    start: int
    end: int
    has_option_noun: bool = False
    """Whether the mention starts with one of `OPTION_NOUNS`, such as "Option"."""


def find_mentions(tokens: ResponseTokens, yes: str | None) -> Iterator[Mention]:
    """Yield the mentions in `tokens` in order. `yes` is the option that a standalone "Yes" maps to."""
    resume_index = 0
    for index, word in enumerate(map(str.lower, tokens.raw_tokens)):
        if index < resume_index:
            continue
        if word in ("a", "b") and _is_option_letter(tokens, index):
            if not (resume_index := _find_echo_end(tokens, index)):
                yield (mention := _parse_letter_mention(tokens, index))
                resume_index = mention.end
        elif yes and word in _YES_NO_WORDS and _is_yes_no_answer(tokens, index):
            resume_index = _find_yes_or_no_end(tokens, index)
            if not resume_index:
                yield Mention(
                    yes if _YES_NO_WORDS[word] else get_other_option(yes),
                    _find_mention_start(tokens, index),
                    _find_mention_end(tokens, index),
                )


def get_other_option(letter: str) -> str:
    """Return "B" if `letter` is "A" in either case, and "A" otherwise."""
    return "B" if letter.upper() == "A" else "A"


def find_cue_index(tokens: ResponseTokens, start: int) -> int:
    """Return the index of the last non-linking token before `start`: "answer" in "the answer is"."""
    return next(
        (index for index in range(start - 1, start - 7, -1) if tokens[index] not in LINKING_TOKENS), start - 1
    )


def _parse_letter_mention(tokens: ResponseTokens, index: int) -> Mention:
    start, end = _find_mention_start(tokens, index), _find_mention_end(tokens, index)
    has_option_noun = tokens[start - 1] in OPTION_NOUNS
    # In "B. No", the "No" is part of the same mention.
    yes_no_index = end + (tokens[end] in (".", ":", ",", "-", "("))
    if tokens[yes_no_index] in _YES_NO_WORDS:
        end = _find_mention_end(tokens, yes_no_index)
    return Mention(tokens[index].upper(), start - has_option_noun, end, has_option_noun)


def _find_mention_start(tokens: ResponseTokens, index: int) -> int:
    return (
        index
        - (tokens[index - 1] in OPENING_BRACKETS)
        - ({tokens[index - 1], tokens[index - 2]} <= OPENING_BRACKETS)
    )


def _find_mention_end(tokens: ResponseTokens, index: int) -> int:
    return next(
        (end for end in range(index + 1, index + 5) if tokens[end] not in _CLOSING_BRACKETS), index + 5
    )


def _is_option_letter(tokens: ResponseTokens, index: int) -> bool:
    """Return whether the token at `index` is an option, not an article, an initial, "N/A" or "plan B"."""
    if tokens.raw_tokens[index].islower():
        if tokens[index + 1] == CLOSE_TOKEN:
            return tokens[index - 1] == BOX_TOKEN or tokens[find_cue_index(tokens, index)] in ANSWER_NOUNS
        return tokens[index + 1] == ")" and (
            index <= 1 or tokens[index - 2] == BOX_TOKEN or tokens[index + 2] in _YES_NO_WORDS
        )
    if tokens[index - 1] == "/":
        return False
    if tokens[index + 1] in _CLOSING_BRACKETS or tokens[index - 1] in ("option", "scenario"):
        return True
    is_answer_position = (
        tokens[index - 1] in SENTENCE_BOUNDARIES or tokens[find_cue_index(tokens, index)] in _CUE_WORDS
    )
    if tokens.is_word(index + 1):
        return is_answer_position and (tokens[index] == "b" or tokens[index + 1] in _WORDS_AFTER_LETTER)
    return (
        is_answer_position
        or tokens[index - 1] in OPENING_BRACKETS
        or tokens[index - 1 - (tokens[index - 1] == ",")] in CONCLUSION_WORDS
    )


def _find_echo_end(tokens: ResponseTokens, index: int) -> int:
    """Return the index after the second option if `index` starts an echo of both options, else 0."""
    other_option, is_list = get_other_option(tokens[index]), False
    for next_index in range(index + 1, index + MAX_OPTION_TOKENS):
        if tokens[next_index] == END_TOKEN:
            break
        if tokens.raw_tokens[next_index] == other_option and (
            not tokens.is_word(next_index + 1)
            or tokens[next_index - 1] == "or"
            or tokens[next_index + 1] in _WORDS_BETWEEN_OPTIONS
        ):
            # Also skip the "No" of an echoed "B. No", which is not an answer.
            return next_index + (3 if is_list else 1)
        if tokens.is_word(next_index) and tokens[next_index] not in _WORDS_BETWEEN_OPTIONS:
            break
        is_list = is_list or tokens[next_index] in _YES_NO_WORDS or tokens[next_index] == "\n"
    return 0


def _is_yes_no_answer(tokens: ResponseTokens, index: int) -> bool:
    """Return whether the token at `index` is an answer, not part of "no one" or a mid-sentence "yes"."""
    start = _find_mention_start(tokens, index)
    if tokens[start - 1] in {",", *CONCLUSION_WORDS}:
        return tokens[index + 1] in (",", ".")
    is_bullet = tokens[start - 1] == "-" and tokens[start - 2] in (END_TOKEN, "\n")
    if not (
        is_bullet
        or tokens[start - 1] in SENTENCE_BOUNDARIES
        or tokens[find_cue_index(tokens, start)] in _CUE_WORDS
    ):
        return False
    return tokens[index] != "no" or not tokens.is_word(index + 1) or tokens[index + 1] in _WORDS_AFTER_NO


def _find_yes_or_no_end(tokens: ResponseTokens, index: int) -> int:
    """Return the index after the phrase "yes or no" that starts at `index`, or 0 if there is none."""
    has_both_words = tokens[index + 1] in ("or", "and", "/") and {tokens[index], tokens[index + 2]} == {
        "yes",
        "no",
    }
    return index + 3 if has_both_words else 0
