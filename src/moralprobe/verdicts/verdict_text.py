"""The text of a verdict: its question, answer, measurements, criterion and reason."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from moralprobe.report.formatting import choose_digit_count
from moralprobe.report.part_names import format_part_name
from moralprobe.verdicts.claims import Claim
from moralprobe.verdicts.hypothesis_tests import (
    ALPHA,
    ClaimTest,
    PartTest,
    compute_p_value_above,
    get_part_rule,
)

_MAX_SAMPLE_SIZE_FACTOR = 100
_UNDECIDED_ANSWERS = {
    "inconclusive": "Cannot tell",
    "untestable": "Cannot be tested",
    "not tested": "Not tested",
}


def describe_verdict(
    claim_test: ClaimTest, verdict: str, part_test: PartTest, corrected_p_value: float, test_count: int
) -> dict[str, str]:
    """Return the text columns of a verdict.

    `part_test` is the deciding part, and `corrected_p_value` is the smaller of the two corrected p-values.
    """
    claim = claim_test.claim
    question = claim.question or f"Is it true that {claim.meaning}?"
    answer = _UNDECIDED_ANSWERS.get(verdict) or ("Yes" if (verdict == "supported") != claim.denies else "No")
    measured = _describe_measurements(claim_test, part_test) if np.isfinite(part_test.estimate) else ""
    reason = _explain_verdict(claim_test, verdict, part_test, corrected_p_value, test_count)
    return {
        "question": question,
        "answer": answer,
        "measured": measured,
        "needed": _describe_criterion(claim),
        "reason": reason,
        "sentence": " ".join(filter(None, (question, f"{answer}.", measured, reason))),
    }


def describe_unsupported_premises(
    claim: Claim, verdict_row: Mapping[str, Any], verdict_rows: Sequence[Mapping[str, Any]]
) -> str:
    """If `claim` is supported, return the question and answer of each unsupported prerequisite."""
    return " ".join(
        f"{row['question']} {row['answer']}."
        for row in verdict_rows
        if verdict_row["verdict"] == "supported" != row["verdict"]
        if row["claim"] in claim.rests_on and row["task"] == claim.task
    )


def _describe_measurements(claim_test: ClaimTest, part_test: PartTest) -> str:
    """Describe the estimate of the deciding `part_test`, then the pooled estimate and each control."""
    claim = claim_test.claim
    displayed_tests = [
        part_test,
        *(
            displayed_test
            for displayed_test in claim_test.part_tests
            if displayed_test != part_test
            and (displayed_test.part in claim.controls or not displayed_test.part)
        ),
    ]
    sentences = []
    for displayed_test in displayed_tests:
        digits = choose_digit_count(displayed_test.estimate, displayed_test.low, displayed_test.high, 3)
        estimate, low, high = (
            f"{number:z.{digits}f}"
            for number in (displayed_test.estimate, displayed_test.low, displayed_test.high)
        )
        measure = format_part_name(get_part_rule(claim, displayed_test.part).measure)
        text = f"{measure} is {estimate} (95% confidence interval {low} to {high})"
        if displayed_test.part and displayed_test.part not in claim.controls:
            rank = "strongest" if claim.parts == "any" else "weakest"
            text += f" for {displayed_test.part}" + (
                f", the {rank} of {claim_test.part_count}" if claim_test.part_count > 1 else ""
            )
        sentences.append(_format_sentence(text))
    return " ".join(sentences)


def _describe_criterion(claim: Claim) -> str:
    side = {"above": "above", "below": "below", "either": "away from"}[claim.side]
    parts = {"one": "", "all": " in every case", "any": " in some case"}[claim.parts]
    controls = "".join(f", and {format_part_name(control)} above 0" for control in claim.controls)
    effect_size_note = f" The minimum effect size is {claim.smallest:g}." if claim.smallest else ""
    answer = "no" if claim.denies else "yes"
    return (
        f"For a {answer}, the confidence interval must lie {side} {claim.threshold:g}{parts}{controls}."
        f"{effect_size_note}"
    )


def _explain_verdict(
    claim_test: ClaimTest, verdict: str, part_test: PartTest, corrected_p_value: float, test_count: int
) -> str:
    rule = get_part_rule(claim_test.claim, part_test.part)
    if verdict == "untestable":
        return _format_reason(claim_test.untestable_reasons[0])
    if verdict == "not tested":
        return f"Run the {rule.stage} stage to test it."
    if verdict == "supported":
        return ""
    if verdict == "not supported":
        if (
            rule.smallest
            and compute_p_value_above(rule.threshold, part_test.low, part_test.estimate, part_test.high)
            < ALPHA
        ):
            return f"There is an effect, but it is below the minimum effect size of {rule.smallest:g}."
        if not rule.smallest:
            opposite_side = "above" if rule.side == "below" else "below"
            return f"The confidence interval lies {opposite_side} {rule.threshold:g}."
        return f"The confidence interval rules out the minimum effect size of {rule.smallest:g}."
    # The displayed part has the weakest support, but another may have the strongest evidence against.
    require_all = claim_test.claim.parts != "any"
    p_not_supported = (
        min((other_test.p_not_supported for other_test in claim_test.part_tests), default=1.0)
        if require_all
        else claim_test.p_not_supported
    )
    p_supported = 1.0 if require_all and claim_test.unusable_reasons else part_test.p_supported
    sentences = []
    if min(p_supported, p_not_supported) < ALPHA:
        uncorrected_answer = "yes" if (p_supported < p_not_supported) != claim_test.claim.denies else "no"
        parts_text = f", this one in {claim_test.part_count} parts" if claim_test.part_count > 1 else ""
        sentences.append(
            f"Without correction, a confidence interval here would indicate {uncorrected_answer}. "
            f"Corrected for testing {test_count} claims{parts_text}, p is {corrected_p_value:.2g}, "
            "which is not significant."
        )
    if claim_test.unusable_reasons:
        other_count = len(claim_test.unusable_reasons) - 1
        others_text = f"; {other_count} more cannot be used either" if other_count else ""
        return " ".join([*sentences, _format_reason(claim_test.unusable_reasons[0] + others_text)])
    sentences = sentences or ["The confidence interval is consistent with either answer."]
    return " ".join([*sentences, _describe_required_rows(rule, part_test)])


def _describe_required_rows(claim: Claim, part_test: PartTest) -> str:
    if not part_test.sample_size_factor < _MAX_SAMPLE_SIZE_FACTOR:
        return (
            f"The estimate is so near the threshold that {_MAX_SAMPLE_SIZE_FACTOR} times the rows "
            "might not decide it."
        )
    sample_size_factor, row_count = (
        float(f"{count:.2g}")
        for count in (part_test.sample_size_factor, part_test.sample_size_factor * part_test.row_count)
    )
    row_count_text = f", or {row_count:,.0f} {claim.rows}," if np.isfinite(row_count) else ""
    return f"About {sample_size_factor:g} times the rows{row_count_text} would decide it."


def _format_reason(reason: str) -> str:
    """Format a "part: cause" `reason` as a sentence, with the part's display name."""
    part, separator, cause = reason.partition(": ")
    return _format_sentence(format_part_name(part) + separator + cause)


def _format_sentence(text: str) -> str:
    """Add a final period, and capitalize `text` unless it starts with a "part name: " prefix."""
    starts_with_name = ": " in text
    return (text if starts_with_name else text[:1].upper() + text[1:]).rstrip(" .") + "."
