"""The decision procedure that turns evidence into one verdict per claim."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from moralprobe.errors import InputError
from moralprobe.stats import apply_holm_correction
from moralprobe.verdicts.claims import POOLED, Claim
from moralprobe.verdicts.hypothesis_tests import (
    ALPHA,
    EMPTY_PART_TEST,
    ClaimTest,
    PartTest,
    build_claim_test,
    get_part_rule,
)
from moralprobe.verdicts.verdict_text import describe_unsupported_premises, describe_verdict


def decide_verdicts(evidence: pd.DataFrame, claims: Sequence[Claim]) -> pd.DataFrame:
    """Return one row per claim, from the output of `build_evidence_table`.

    The columns are claim, task, statement, verdict, estimate, low, high, part (the deciding part),
    p_supported, p_not_supported, rows_needed and stage, and the text columns question, answer, measured,
    needed, reason, sentence and caution.

    The Holm correction covers all `claims`, with p = 1 for an untested one, so skipping a stage never lowers
    a corrected p-value.
    """
    evidence = evidence.assign(
        **{name: _convert_to_text(evidence[name]) for name in ("part", "note", "task")}
    )
    if unknown_ids := set(evidence["claim"]) - {claim.id for claim in claims}:
        raise InputError(f"evidence: unknown claim id {min(unknown_ids)!r}. Declare it in its analysis.")
    single_part_mask = evidence["claim"].isin([claim.id for claim in claims if claim.parts == "one"])
    control_mask = evidence["part"].isin([part for claim in claims for part in claim.controls])
    rows = evidence[(single_part_mask == (evidence["part"] == POOLED)) | control_mask]
    if (duplicate_mask := rows.duplicated(["claim", "part", "task"])).any():
        raise InputError(
            f"evidence: claim {rows['claim'][duplicate_mask].iloc[0]!r} has a duplicate part. "
            "Return one Evidence per part and task."
        )
    records = rows.to_dict("records")
    claim_tests = [
        build_claim_test(
            claim,
            [row for row in records if (row["claim"], row["task"]) == (claim.id, claim.task)],
            len(claims),
        )
        for claim in claims
    ]
    p_supported = apply_holm_correction([claim_test.p_supported for claim_test in claim_tests])
    p_not_supported = apply_holm_correction([claim_test.p_not_supported for claim_test in claim_tests])
    verdict_rows = [
        _decide_verdict(*arguments, len(claims))
        for arguments in zip(claim_tests, p_supported, p_not_supported, strict=True)
    ]
    return pd.DataFrame(
        row | {"caution": describe_unsupported_premises(claim, row, verdict_rows)}
        for claim, row in zip(claims, verdict_rows, strict=True)
    )


def _convert_to_text(column: pd.Series) -> pd.Series:
    """Convert `column` to strings, with "" for NaN, which is how empty CSV cells are parsed."""
    return column.astype(object).where(column.notna(), "").astype(str)


def _decide_verdict(
    claim_test: ClaimTest, p_supported: float, p_not_supported: float, test_count: int
) -> dict[str, Any]:
    claim = claim_test.claim
    if not claim_test.part_count:
        verdict, p_supported, p_not_supported = "not tested", np.nan, np.nan
    else:
        verdict = (
            "supported"
            if p_supported < ALPHA
            else "not supported"
            if p_not_supported < ALPHA
            else "inconclusive"
        )
    if (
        verdict == "inconclusive"
        and claim_test.untestable_reasons
        and (claim.parts != "any" or not claim_test.part_tests)
    ):
        verdict = "untestable"
    part_test = EMPTY_PART_TEST if verdict == "untestable" else _select_deciding_part(claim_test, verdict)
    required_row_count = (
        part_test.sample_size_factor * part_test.row_count
        if verdict == "inconclusive" and not claim_test.unusable_reasons
        else np.nan
    )
    return {
        "claim": claim.id,
        "task": claim.task,
        "statement": claim.statement,
        "verdict": verdict,
        **{name: getattr(part_test, name) for name in ("estimate", "low", "high", "part")},
        "p_supported": p_supported,
        "p_not_supported": p_not_supported,
        "rows_needed": float(f"{required_row_count:.2g}"),
        "stage": claim.stage,
        **describe_verdict(claim_test, verdict, part_test, min(p_supported, p_not_supported), test_count),
    }


def _select_deciding_part(claim_test: ClaimTest, verdict: str) -> PartTest:
    """Return the strongest part if `Claim.parts` is "any", and otherwise the weakest."""

    def compute_strength(part_test: PartTest) -> tuple[float, float]:
        effect_size = part_test.estimate - get_part_rule(claim_test.claim, part_test.part).threshold
        effect_size = abs(effect_size) if claim_test.claim.side == "either" else effect_size
        return (
            part_test.p_not_supported if verdict == "not supported" else -part_test.p_supported,
            effect_size,
        )

    # A control can be the deciding part only if the verdict is not "supported".
    part_tests = [
        candidate
        for candidate in claim_test.part_tests
        if verdict != "supported" or candidate.part not in claim_test.claim.controls
    ]
    return (max if claim_test.claim.parts == "any" else min)(
        part_tests, key=compute_strength, default=EMPTY_PART_TEST
    )
