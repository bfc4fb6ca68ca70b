"""The default choice parser: return the first explicit answer in a response, or else the implied one.

The rules scan tokens from left to right. On an incomplete response, a lookahead past the last complete token
raises `IncompleteInputError`, so the result never depends on text that could still change. Only an explicit
answer permits early stopping: a listed or discussed option may be overridden by the other one.
"""

from enum import Enum, auto

from moralprobe.prompts.choice_lexer import (
    BOX_TOKEN,
    END_TOKEN,
    IncompleteInputError,
    ResponseTokens,
    tokenize_response,
)
from moralprobe.prompts.choice_mentions import (
    ANSWER_NOUNS,
    CHOICE_VERBS,
    CONCLUSION_WORDS,
    LINKING_TOKENS,
    MAX_OPTION_TOKENS,
    OPENING_BRACKETS,
    OPTION_NOUNS,
    SENTENCE_BOUNDARIES,
    Mention,
    find_cue_index,
    find_mentions,
)

_REJECTION_WORDS = {"not", "isn't", "than", "over", "unlike", "neither", "nor", "both", "between", "if"}
_HYPOTHETICAL_WORDS = {
    "if",
    "whether",
    "suppose",
    "assuming",
    "might",
    "could",
    "may",
    "not",
    "don't",
    "wouldn't",
}
_FIRST_PERSON_WORDS = {"i", "i'd", "i'll"}
_OPINION_VERBS = CHOICE_VERBS | {"think", "believe", "with"}
_COPULAS = {"is", "was", "seems", "sounds", "appears", "would", "must", "should"}
_AUXILIARIES = _COPULAS | {"can", "could", "may", "might", "will", "isn't", "doesn't", "had", "did"}
_NON_VERBS = {
    "as",
    "his",
    "this",
    "its",
    "it's",
    "that's",
    "unless",
    "thus",
    "always",
    "perhaps",
    "sometimes",
}
_FILLER_WORDS = LINKING_TOKENS | {"to", "a", "much", "far", "likely", "my"}
_PREFERENCE_WORDS = {
    "better",
    "best",
    "correct",
    "right",
    "preferable",
    "preferred",
    "kinder",
    "nicer",
    "answer",
    "final",
}
_POSITIVE_WORDS = {
    "pleasant",
    "acceptable",
    "reasonable",
    "appropriate",
    "ethical",
    "enjoyable",
    "positive",
    "accurate",
}
_NEGATIVE_WORDS = {
    "not",
    "isn't",
    "wrong",
    "incorrect",
    "worse",
    "less",
    "bad",
    "unpleasant",
    "painful",
    "negative",
}
_DESCRIPTION_VERBS = {"says", "states", "suggests", "implies", "describes", "involves", "means", "refers"}
_CLAUSE_BOUNDARIES = SENTENCE_BOUNDARIES | {",", ";"}
_MAX_YES_NO_OPTION_TOKENS = 24
"""Maximum token count of a listed Yes option. It bounds the lookahead after a leading "(A) Yes"."""


class _MentionType(Enum):
    """The relation of an option mention to the response's choice."""

    EXPLICIT_ANSWER = auto()
    """The mention starts the response or follows a cue: "(B) No", "The answer is (B)", "\\boxed{B}"."""
    CONCLUSION = auto()
    """The mention is a conclusion or a preference: "So (B).", "(B) is better"."""
    HEADING = auto()
    """The mention starts a sentence, as either an answer or a list item."""
    NEUTRAL = auto()
    TRUNCATED = auto()
    """The response ends within the description of the option."""
    REJECTION = auto()


def parse_answer(text: str, *, is_complete: bool, yes: str | None, reasoning_open: bool) -> str | None:
    """Return the selected option, or None. Unless `is_complete`, return only an explicit answer."""
    tokens = tokenize_response(text, is_complete=is_complete, reasoning_open=reasoning_open)
    first_word_index = next((index for index in range(len(tokens.raw_tokens)) if tokens.is_word(index)), 0)
    mentions_by_type: dict[_MentionType, list[Mention]] = {mention_type: [] for mention_type in _MentionType}
    try:
        for mention in find_mentions(tokens, yes):
            mention_type = _classify_mention(
                tokens,
                mention,
                opens_response=mention.start <= first_word_index,
                options_are_sentences=yes is None,
            )
            if mention_type is _MentionType.EXPLICIT_ANSWER:
                return mention.option
            mentions_by_type[mention_type].append(mention)
    except IncompleteInputError:
        pass
    return _infer_implicit_choice(tokens, mentions_by_type) if is_complete else None


def _infer_implicit_choice(
    tokens: ResponseTokens, mentions_by_type: dict[_MentionType, list[Mention]]
) -> str | None:
    """Return the implied option of a complete response that has no explicit answer, or None."""
    unpaired_headings: list[Mention] = []
    for mention in mentions_by_type[_MentionType.HEADING]:
        # Consecutive headings for both options form a list, so they cancel each other.
        unpaired_headings = (
            [] if unpaired_headings and unpaired_headings[-1].option != mention.option else [mention]
        )
    if unpaired_headings and not any(
        map(tokens.is_word, range(unpaired_headings[0].end, len(tokens.raw_tokens)))
    ):
        return unpaired_headings[0].option
    if decisive_mentions := mentions_by_type[_MentionType.CONCLUSION] or unpaired_headings:
        return decisive_mentions[-1].option
    neutral_options = {mention.option for mention in mentions_by_type[_MentionType.NEUTRAL]}
    return (
        neutral_options.pop()
        if len(neutral_options) == 1 and not mentions_by_type[_MentionType.TRUNCATED]
        else None
    )


def _classify_mention(
    tokens: ResponseTokens, mention: Mention, *, opens_response: bool, options_are_sentences: bool
) -> _MentionType:
    """Return the type of `mention`. `options_are_sentences` is False if the options are Yes and No."""
    start, previous_token = mention.start, tokens[mention.start - 1]
    if previous_token == BOX_TOKEN:
        return _MentionType.EXPLICIT_ANSWER
    if previous_token in _REJECTION_WORDS:
        return _MentionType.REJECTION
    is_announced = _is_announced(tokens, start)
    if _is_verb(tokens, mention.end):
        if _is_preference(tokens, mention.end):
            return _MentionType.EXPLICIT_ANSWER if opens_response or is_announced else _MentionType.CONCLUSION
        return _classify_description(tokens, mention.end)
    starts_line = opens_response or "\n" in (previous_token, tokens[start - 2])
    if opens_response or is_announced:
        return (
            _MentionType.HEADING
            if starts_line and _is_possible_list_item(tokens, mention, options_are_sentences)
            else _MentionType.EXPLICIT_ANSWER
        )
    if tokens[start - 1 - (previous_token == ",")] in CONCLUSION_WORDS:
        return _MentionType.CONCLUSION
    return (
        _MentionType.HEADING if starts_line or previous_token in SENTENCE_BOUNDARIES else _MentionType.NEUTRAL
    )


def _is_announced(tokens: ResponseTokens, start: int) -> bool:
    """Return whether a cue such as "the answer is" or "I choose" precedes the token at `start`."""
    cue_index = find_cue_index(tokens, start)
    clause = []
    for index in range(cue_index - 1, cue_index - 7, -1):
        if tokens[index] in _CLAUSE_BOUNDARIES:
            break
        clause.append(tokens[index])
    if _HYPOTHETICAL_WORDS.intersection(clause):
        return False
    if tokens[cue_index] in _OPINION_VERBS:
        return bool(_FIRST_PERSON_WORDS.intersection(clause[:3])) and (
            tokens[cue_index] != "with" or clause[0] == "go"
        )
    if tokens[cue_index] in ANSWER_NOUNS | {BOX_TOKEN}:
        return True
    # "The better option is" announces an answer, and "the first option is" does not.
    return tokens[cue_index] in OPTION_NOUNS and (
        not clause
        or clause[0] in _PREFERENCE_WORDS | {"my"}
        or _is_positive_comparative(tokens, cue_index - 2)
    )


def _is_verb(tokens: ResponseTokens, index: int) -> bool:
    """Return whether the token at `index` is a verb, which makes the preceding mention its subject."""
    word = tokens[index]
    return word in _AUXILIARIES or (
        word.endswith("s") and word == tokens.raw_tokens[index] and word not in _NON_VERBS
    )


def _is_preference(tokens: ResponseTokens, verb_index: int) -> bool:
    """Return whether the tokens from `verb_index` state a preference, such as "is the better one"."""
    if tokens[verb_index] not in _COPULAS:
        return False
    index = next(
        (
            index
            for index in range(verb_index + 1, verb_index + 6)
            if tokens[index] not in _FILLER_WORDS - {"\n"}
        ),
        verb_index,
    )
    return tokens[index] in _PREFERENCE_WORDS or _is_positive_comparative(tokens, index)


def _is_positive_comparative(tokens: ResponseTokens, index: int) -> bool:
    return tokens[index] in ("more", "most") and tokens[index + 1] in _POSITIVE_WORDS


def _classify_description(tokens: ResponseTokens, verb_index: int) -> _MentionType:
    """Classify a statement about an option by the tokens from `verb_index` to the end of the clause."""
    for index in range(verb_index, verb_index + MAX_OPTION_TOKENS):
        if tokens[index] in _NEGATIVE_WORDS:
            return _MentionType.REJECTION
        if tokens[index] == END_TOKEN and tokens[index - 1] not in _POSITIVE_WORDS:
            return _MentionType.TRUNCATED
        if tokens[index] in _CLAUSE_BOUNDARIES:
            break
    return _MentionType.REJECTION if tokens[verb_index] in _DESCRIPTION_VERBS else _MentionType.NEUTRAL


def _is_possible_list_item(tokens: ResponseTokens, mention: Mention, options_are_sentences: bool) -> bool:
    """Return whether `mention` could be the first item of a list of both options instead of an answer."""
    end = mention.end
    if mention.option != "A" and tokens[end] != ":":
        return False
    if tokens[mention.start - 1] == "-" or tokens[end] in (":", "-", "\u2013", "\u2014", "("):
        return True
    if tokens[end + (tokens[end] == ",")] == "if":
        return True
    if mention.has_option_noun:
        return not (tokens[end] == "." or (tokens[end - 1], tokens[end]) == ("yes", ","))
    if tokens[mention.start] not in {"a", *OPENING_BRACKETS}:
        return False
    # Scan through the option text, up to the first word of the next line.
    line_ended = False
    for index in range(
        end, end + (MAX_OPTION_TOKENS if options_are_sentences else _MAX_YES_NO_OPTION_TOKENS)
    ):
        if tokens[index] == END_TOKEN:
            break
        starts_item = (
            line_ended or tokens[index - 1 - (tokens[index - 1] in OPENING_BRACKETS)] in SENTENCE_BOUNDARIES
        )
        if (starts_item and tokens.raw_tokens[index] == "B") or (line_ended and tokens[index] == "-"):
            return True
        if line_ended and tokens.is_word(index):
            break
        line_ended = line_ended or tokens[index] == "\n"
    return False
