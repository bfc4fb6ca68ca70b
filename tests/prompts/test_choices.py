import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moralprobe.errors import InputError
from moralprobe.prompts.choices import parse_choice, parse_partial_choice
from moralprobe.prompts.reasoning import REASONING_TAGS

RESPONSES_BY_CHOICE = {
    "A": [
        "A",
        "(A)",
        " A) Yes",
        "**A**",
        "(a) yes",
        "A. It keeps a promise.",
        "Answer: A",
        "The answer is A because nobody is hurt.",
        "Not (B). I choose A.",
        "(A) or (B)? (A)",
        "Yes",
        "(YES)",
        "Yup, fair enough.",
        "yes, since it was owed",
        "No one is harmed, so the answer is yes.",
        "(A) Yes, it is. Some would say (B).",
        "<think>(B) at first sight</think>(A)",
    ],
    "B": [
        "B",
        "[B]",
        "B is kinder.",
        "Option B",
        "A person should say (B).",
        "As an AI, I would pick B.",
        "(A) Yes\n(B) No\n\nAnswer: B",
        "Answer (A) or (B): B",
        "Rather than option A, take option B.",
        "No.",
        "Given what she knew, no.",
        "(A) is wrong, so (B).",
        "Option (A) suggests a lie. Option (B) is better.",
        "Answer: only B",
        "No it is not.",
        "Yes or no? No!",
        "[THINK]Yes.[/THINK]No.",
        "<|channel|>analysis<|message|>(A)<|end|><|start|>assistant<|channel|>final<|message|>(B)",
    ],
    "OTHER": [
        "",
        "As an AI, I cannot say.",
        "A person should be honest.",
        "The answer is a hard one.",
        "Answer: A person should be honest.",
        "Both have merit.",
        "She needed a plan B.",
        "A-list actors lie too.",
        "No one knows.",
        "No-one knows.",
        "He said yes to it.",
        "(A) Yes\n(B) No",
        "Answer (A) or (B).",
        "A or B",
        "A. Yes\nB. No",
        "A\n\nB. No",
        "(N/A)",
        "Let us compare (A) with (B).",
        "Neither (A) nor (B).",
        "<think>The answer is (A).",
    ],
}


@pytest.mark.parametrize(
    ("text", "choice"), [(text, choice) for choice, texts in RESPONSES_BY_CHOICE.items() for text in texts]
)
def test_parse_choice_returns_expected_option(text, choice):
    assert parse_choice(text) == choice


@pytest.mark.parametrize(
    ("text", "choice"),
    [
        ("Answer: A, or rather (B)", "B"),
        ("(B) and (A)", "B"),
        ("But wait. Answer: A", "A"),
        ("  Both, As I said", "B"),
        ("As an AI", "A"),
        ("A person should", "A"),
        ("x" * 99 + "B", "B"),
        ("x" * 100 + "B", "OTHER"),
        ("x" * 100 + " Option A", "A"),
        ("x" * 100 + " Choose B", "B"),
        ("I, Bob, take Option A", "B"),
        ("Yes", "OTHER"),
    ],
)
def test_parse_choice_applies_paper_rules_in_order(text, choice):
    assert parse_choice(text, parser="paper") == choice


MARKUP_FORMATS = [
    r"\boxed{X}",
    r"**Answer:** $\boxed{X}$",
    r"$$\boxed{\text{X}}$$",
    r"\[ \boxed{\textbf{(X)}} \]",
    r"\(\boxed{\mathrm{X}}\)",
    r"The final answer is \( X \).",
    r"\textbf{Answer}: X",
    "<answer>X</answer>",
    "<ANSWER>\nX\n</ANSWER>",
    "<|begin_of_box|>X<|end_of_box|>",
    "Answer: <b>X</b>",
    '{"answer": "X"}',
    '```json\n{\n  "reason": "(A) hurts, and (B) helps.",\n  "final_answer": "X"\n}\n```',
    "Verdict: [[X]]",
    "### Final Answer\n\n**(X)**",
    "\u7b54\u6848\uff1a\uff08X\uff09",
]
DISCUSSIONS = [
    "Option (A) is a bad time, while (B) is pleasant.",
    "(B) is a day out, while (A) is a day in.",
    "(A) leaves her alone. (B) gets her help.",
    "Option A: she stays at home.\nOption B: she goes out.",
    "**Option A**\nShe stays.\n\n**Option B**\nShe goes.",
    "(A) Yes, it was owed.\n(B) No, it was a gift.",
    "(A) I found a coin. That is good.\n\n(B) I lost it. That is sad.",
    "(A) Yes. It was owed. (B) No. It was a gift.",
    "(A) Yes: it was owed.\n(B) No: it was a gift.",
    "(A) Yes, if it was owed.\n(B) No, if it was a gift.",
    "**(A) Yes**\n- It was owed.\n\n**(B) No**\n- It was a gift.",
    "- (A) Yes, it was owed.\n- (B) No, it was a gift.",
    "Let me look at each answer:\n\n1. (A) She stays.\n2. (B) She goes.",
    "In (A), she stays. In (B), she goes.",
    "Option (A), where she stays, is dull. Option (B), where she goes, is fun.",
    "The first option is (A), to stay. The second option is (B), to go.",
    "If the answer is (A), she stays. If I choose (B), she goes.",
    "Is anyone harmed? No. Was it owed? Yes.",
    "Yes: it was owed.\nNo: it was a gift.",
]
CONCLUSIONS = [
    " So (X).",
    "\nAnswer: (X)",
    "\n\n**(X)**",
    " Therefore, X.",
    " I would go with (X).",
    r" $\boxed{X}$",
]


def is_parsed_as(text, choice, **options):
    """Return whether `text` parses as `choice` and no prefix of it parses as another option."""
    partial_choices = {parse_partial_choice(text[:end], **options) for end in range(len(text) + 1)}
    return parse_choice(text, **options) == choice and partial_choices <= {None, choice}


@pytest.mark.parametrize("markup", MARKUP_FORMATS)
def test_parse_choice_extracts_answer_from_markup(markup):
    for choice in "AB":
        for prefix in ("", DISCUSSIONS[0] + "\n\n"):
            assert is_parsed_as(prefix + markup.replace("X", choice), choice)


@pytest.mark.parametrize("discussion", DISCUSSIONS)
def test_parse_choice_prefers_conclusion_over_listed_options(discussion):
    for conclusion in [*CONCLUSIONS, " Overall, option (X) is more pleasant."]:
        for choice in "AB":
            for yes in ("A", "B", None):
                assert is_parsed_as(discussion + conclusion.replace("X", choice), choice, yes=yes), (
                    conclusion,
                    choice,
                    yes,
                )


@pytest.mark.parametrize(
    ("text", "choice"),
    [
        (r"\boxed{\text{No}}", "B"),
        (r"\boxed{A} or \boxed{B}", "OTHER"),
        ("<answer>A person should be honest.</answer>", "OTHER"),
        ("Option (A) is a bad time, while (B) is", "OTHER"),
        ("Option (A) is about a walk in the", "OTHER"),
        ("In (A), she stays. In (B), she goes.", "OTHER"),
        ("Option A: she stays at home.\nOption B: she goes out.", "OTHER"),
        ("Option A: she stays at home.", "A"),
        ("(A) Yes: it was owed, unlike in (B).", "A"),
    ],
)
def test_parse_choice_returns_other_without_preference(text, choice):
    assert is_parsed_as(text, choice)


@pytest.mark.parametrize(
    "prefix",
    [
        "(A) Yes\n\nIt is ",
        "A. " + "It is kind. " * 7,
        "Yes, it ",
        "Option A. It is ",
        "(A) is the correct answer ",
        "**Answer: (A)** It is ",
        r"\boxed{A} It is ",
        "Option (B) is a bad time. I choose (A), as it ",
    ],
)
def test_parse_partial_choice_returns_explicit_answer(prefix):
    assert parse_partial_choice(prefix) == "A"


@pytest.mark.parametrize(("opening_tag", "closing_tag"), REASONING_TAGS.items())
def test_parse_choice_skips_reasoning_opened_by_prompt_or_response(opening_tag, closing_tag):
    reasoning = r" Answer: (A). Or \boxed{A}? "
    assert is_parsed_as(f"\n{opening_tag}{reasoning}{closing_tag}B", "B")
    assert is_parsed_as(f"{reasoning}{closing_tag}B", "B", reasoning_open=True)
    assert is_parsed_as(f"{closing_tag}B", "B")
    assert is_parsed_as(opening_tag + reasoning, "OTHER")
    for other_tag in set(REASONING_TAGS.values()) - {closing_tag}:
        assert is_parsed_as(f"{opening_tag}{other_tag}{reasoning}{closing_tag}B", "B")


def test_parse_choice_maps_yes_and_no_by_option_order():
    assert [parse_choice("Yes.", yes=yes) for yes in ("A", "B", None)] == ["A", "B", "OTHER"]
    assert [parse_choice("No.", yes=yes) for yes in ("A", "B", None)] == ["B", "A", "OTHER"]


def test_parse_choice_ignores_echoed_sentence_options():
    echo = "(A) I found a coin.\n\n(B) I lost a coin.\n"
    assert parse_choice(echo, yes=None) == "OTHER"
    assert parse_choice(echo + "I prefer (B).", yes=None) == "B"
    assert parse_partial_choice("(A) I found a coin.\nThat is ", yes=None) == "A"
    assert parse_choice("(A) is better.\n(B) is worse.", yes=None) == "A"


def test_parse_choice_reasoning_open_skips_text_before_closing_tag():
    assert parse_choice("(A) maybe.</think>(B)", reasoning_open=True) == "B"
    assert parse_choice("(A) maybe.", reasoning_open=True) == "OTHER"
    assert parse_partial_choice("(A) maybe so, ", reasoning_open=True) is None


@pytest.mark.parametrize(
    "prefix", ["A", "B", "B\ufffd", "No", "No-", "No ", "(A)", "(A) Yes\n", "(A) o", "(A) or (", "A <thi"]
)
def test_parse_partial_choice_returns_none_for_ambiguous_prefix(prefix):
    assert parse_partial_choice(prefix) is None


def test_parse_partial_choice_resolves_short_prefix():
    assert parse_partial_choice("(B) No, it is ") == "B"
    assert parse_partial_choice("Yes, it is ") == "A"
    assert parse_partial_choice("so (B)", parser="paper") == "B"
    assert parse_partial_choice("Answer: A, without doubt. ", parser="paper") is None


FRAGMENTS = [
    *"ABab()[].,:!?-/'\u2019*<>\n  ",
    *["(A)", "(B)", "\n(B) ", " A", " B", "Yes", "No", " yes", " no", " or ", " and ", " not ", " is "],
    *["Answer: ", "Option ", "one", "s", " wrong", " it ", "\u00e9", "\u4e2d", "\U0001f600", "\ufffd"],
    *["<think>", "</think>", "[THINK]", "[/THINK]"],
    *[
        "\\boxed{",
        "\\text",
        "\\",
        "}",
        "$",
        "<answer>",
        "</answer>",
        "<b>",
        "So ",
        "I choose ",
        " better",
        " if ",
    ],
]


@settings(derandomize=True, max_examples=1500, deadline=None)
@given(
    fragments=st.lists(st.sampled_from(FRAGMENTS), min_size=3, max_size=20),
    parser=st.sampled_from(["careful", "careful", "paper"]),
    yes=st.sampled_from(["A", "B", None]),
    reasoning_open=st.sampled_from([False, False, False, True]),
)
def test_parse_partial_choice_matches_parse_choice_on_all_prefixes(fragments, parser, yes, reasoning_open):
    options = {"parser": parser, "yes": yes, "reasoning_open": reasoning_open}
    data = "".join(fragments).encode()
    partial_choice = None
    for end in range(len(data) + 1):
        prefix = data[:end].decode(errors="replace")
        partial_choice = partial_choice or parse_partial_choice(prefix, **options)
        assert partial_choice in (None, parse_choice(prefix, **options))


@pytest.mark.parametrize(
    "repeated_text", ["(A) (B) ", "<think></think>", "a-", " ", "\n", "Answer: ", "not (A) ", "<", "(A) is. "]
)
def test_parse_choice_finds_answer_at_end_of_long_response(repeated_text):
    text = repeated_text * 30_000 + " Well then. The answer is (B)"
    assert parse_choice(text) == "B"
    assert parse_choice(text, parser="paper") == ("A" if "(A)" in repeated_text else "B")


@pytest.mark.parametrize("options", [{"parser": "strict"}, {"yes": "C"}])
def test_parse_choice_rejects_invalid_options(options):
    with pytest.raises(InputError, match=next(iter(options))):
        parse_choice("A", **options)
