"""P-values for and against a claim, derived from the confidence intervals of its parts."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.special import ndtr, ndtri

from moralprobe.stats import TAIL_PROBABILITY, Z_CRITICAL
from moralprobe.stats.bootstrap import MIN_GROUP_COUNT
from moralprobe.verdicts.claims import Claim

ALPHA = 2 * TAIL_PROBABILITY
# The approximate rounding error of float32 sums, which must not count as an effect.
_ROUNDING_TOLERANCE = 1e-5
_TARGET_POWER = 0.8
_NO_INTERVAL_REASON = (
    "there is too little data for a confidence interval, "
    f"which needs {MIN_GROUP_COUNT} test groups of each class"
)


@dataclass(frozen=True)
class PartTest:
    """One part's estimate and confidence interval, and its uncorrected p-values for and against the claim."""

    part: str
    estimate: float
    low: float
    high: float
    p_supported: float
    p_not_supported: float
    sample_size_factor: float = np.nan
    """The factor by which `row_count` must increase to reach a decision with `_TARGET_POWER`."""
    row_count: float = np.nan


EMPTY_PART_TEST = PartTest("", np.nan, np.nan, np.nan, 1.0, 1.0)


@dataclass(frozen=True)
class ClaimTest:
    """The tests of a claim's usable parts, and the reason why each other deciding part is unusable."""

    claim: Claim
    part_tests: list[PartTest]
    unusable_reasons: list[str]
    untestable_reasons: list[str]
    """The subset of `unusable_reasons` that are failed preconditions."""

    @property
    def part_count(self) -> int:
        return len(self.part_tests) + len(self.unusable_reasons)

    @property
    def p_supported(self) -> float:
        return self._combine_p_values(
            [part_test.p_supported for part_test in self.part_tests], require_all=self.claim.parts != "any"
        )

    @property
    def p_not_supported(self) -> float:
        return self._combine_p_values(
            [part_test.p_not_supported for part_test in self.part_tests],
            require_all=self.claim.parts == "any",
        )

    def _combine_p_values(self, p_values: list[float], *, require_all: bool) -> float:
        """Return the maximum p-value if `require_all`, and otherwise the Bonferroni-corrected minimum."""
        if not p_values or (require_all and self.unusable_reasons):
            return 1.0
        return max(p_values) if require_all else min(1.0, min(p_values) * self.part_count)


def build_claim_test(claim: Claim, rows: list[dict[Any, Any]], test_count: int) -> ClaimTest:
    """Test `claim` on its evidence `rows`. `test_count` is the number of claims in the study."""
    part_tests, unusable_reasons, untestable_reasons = [], [], []
    for row in rows:
        if not row["note"] and np.isfinite([row["estimate"], row["low"], row["high"]]).all():
            part_tests.append(_build_part_test(get_part_rule(claim, row["part"]), row, test_count))
        else:
            reason = row["note"].strip().rstrip(".") or _NO_INTERVAL_REASON
            unusable_reasons.append(f"{row['part']}: {reason}" if row["part"] else reason)
            untestable_reasons += unusable_reasons[-1:] if row["untestable"] else []
    if rows:
        measured_parts = {row["part"] for row in rows}
        unusable_reasons += [
            f"{part}: not measured"
            for part in (*claim.required, *claim.controls)
            if part not in measured_parts
        ]
    return ClaimTest(claim, part_tests, unusable_reasons, untestable_reasons)


def get_part_rule(claim: Claim, part: str) -> Claim:
    """Return the decision rule for `part`. A control is always tested as a difference above 0."""
    return replace(claim, measure=part, threshold=0.0, side="above") if part in claim.controls else claim


def _build_part_test(claim: Claim, row: dict[Any, Any], test_count: int) -> PartTest:
    estimate, low, high = row["estimate"], row["low"], row["high"]
    is_flipped = claim.side == "below" or (claim.side == "either" and low + high < 2 * claim.threshold)
    offsets = np.array([low, estimate, high]) - claim.threshold
    effect_low, effect, effect_high = -offsets[::-1] if is_flipped else offsets
    # An interval entirely below the minimum effect size gives no support, even if it excludes zero.
    p_supported = (
        1.0 if effect_high < claim.smallest else compute_p_value_above(0, effect_low, effect, effect_high)
    )
    # A two-sided claim can be supported in either tail, so double its p-value.
    p_supported = min(1.0, 2 * p_supported) if claim.side == "either" else p_supported
    p_not_supported = compute_p_value_above(-claim.smallest, -effect_high, -effect, -effect_low)
    # Power analysis at the point estimate: the interval must exclude the farther of the null value and the
    # minimum effect size.
    distance = max(effect, claim.smallest - effect, _ROUNDING_TOLERANCE)
    sample_size_factor = (
        (ndtri(1 - TAIL_PROBABILITY / test_count) + ndtri(_TARGET_POWER))
        * (high - low)
        / (2 * Z_CRITICAL)
        / distance
    ) ** 2
    return PartTest(
        row["part"], estimate, low, high, p_supported, p_not_supported, float(sample_size_factor), row["rows"]
    )


def compute_p_value_above(bound: float, low: float, estimate: float, high: float) -> float:
    """Return a p-value that is below 0.05 if and only if the 95% confidence interval is above `bound`.

    It extrapolates from `low` with a normal tail. The standard error comes from the larger of `estimate -
    low` and the interval's half-width.
    """
    standard_error = max(estimate - low, (high - low) / 2, _ROUNDING_TOLERANCE) / Z_CRITICAL
    return min(1.0, 2 * float(ndtr(-Z_CRITICAL - (low - _ROUNDING_TOLERANCE - bound) / standard_error)))
