"""The correlation between conflict and choice entropy, with a confidence interval."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from moralprobe.analyses.common.entropy import MIN_VALID_RESPONSES
from moralprobe.array_types import FloatArray, IntArray
from moralprobe.stats import (
    Estimate,
    compute_fisher_interval,
    compute_partial_correlation,
    compute_pearson_r,
    compute_spearman_rho,
    estimate,
    resample,
)

MIN_SCENARIO_COUNT = 15
"""Minimum sample size for a correlation. Each control variable requires one more scenario."""
MIN_NON_MODAL_COUNT = 5
"""A variable is treated as constant unless this many values differ from its mode."""
_MAX_CHUNK_ELEMENTS = 2**21


@dataclass(frozen=True)
class CorrelationResult:
    """An estimate from `n` scenarios. If `estimate` is None, `note` gives the reason as a sentence."""

    n: int
    estimate: Estimate | None = None
    note: str = ""

    def to_row(self, estimate_column: str = "r") -> dict[str, Any]:
        """Return a table row with the columns n, `estimate_column`, low, high and note."""
        correlation = self.estimate or Estimate(np.nan, np.nan, np.nan, np.nan)
        return {
            "n": self.n,
            estimate_column: correlation.value,
            "low": correlation.low,
            "high": correlation.high,
            "note": self.note,
        }


def get_unavailable_reason(conflict: FloatArray, entropy: FloatArray, *, control_count: int = 0) -> str:
    """Return the reason why the correlation cannot be estimated, or "" if it can.

    `conflict` and `entropy` are [row_count]. `entropy` is NaN for a dropped scenario.
    """
    valid_mask = ~np.isnan(entropy)
    required_count = MIN_SCENARIO_COUNT + control_count
    if len(entropy) < required_count:
        return f"Too few scenarios: {len(entropy)}, where {required_count} are needed."
    if valid_mask.sum() < required_count:
        return (
            f"Too few valid responses: {valid_mask.sum()} of {len(entropy)} scenarios have at least "
            f"{MIN_VALID_RESPONSES} that choose A or B, and {required_count} such scenarios are needed."
        )
    for name, values in (("Entropy", entropy[valid_mask]), ("Conflict", conflict[valid_mask])):
        # If only a few scenarios determine the correlation, its bootstrap interval is much too narrow.
        non_modal_count = len(values) - np.unique(values.round(12), return_counts=True)[1].max()
        if non_modal_count < MIN_NON_MODAL_COUNT:
            extent = f"all but {non_modal_count} of the" if non_modal_count else "all"
            return f"{name} is constant on {extent} {len(values)} scenarios, so it cannot be correlated."
    return ""


def estimate_correlation(
    conflict: FloatArray,
    entropy: FloatArray,
    groups: IntArray,
    *,
    controls: FloatArray | None = None,
    use_ranks: bool = False,
    draws: int,
    seed: int,
) -> CorrelationResult:
    """Return Pearson's r, the partial r given `controls`, or Spearman's r if `use_ranks` is set.

    `conflict`, `entropy` and `groups` are [row_count], and `controls` is [row_count, control_count]. The
    confidence interval is the wider of the cluster bootstrap interval over `groups` and the Fisher z
    interval.
    """
    valid_mask = ~np.isnan(entropy)
    valid_count = int(valid_mask.sum())
    control_count = 0 if controls is None else controls.shape[1]
    if note := get_unavailable_reason(conflict, entropy, control_count=control_count):
        return CorrelationResult(valid_count, note=note)
    x, y = conflict[valid_mask], entropy[valid_mask]
    weights = resample(groups[valid_mask], draws=draws, seed=seed)
    # Chunk the replicates to bound memory: each correlation allocates several arrays of the size of its
    # weights.
    weight_chunks = np.array_split(weights, min(len(weights), 1 + weights.size // _MAX_CHUNK_ELEMENTS))
    if controls is None:
        replicates = [
            (compute_spearman_rho if use_ranks else compute_pearson_r)(x, y, chunk) for chunk in weight_chunks
        ]
    else:
        replicates = [
            compute_partial_correlation(x, y, controls[valid_mask], chunk) for chunk in weight_chunks
        ]
    bootstrap_estimate = estimate(np.concatenate(replicates))
    if np.isnan(bootstrap_estimate.value):
        return CorrelationResult(
            valid_count, note="The controls account for all of the variation in conflict or in entropy."
        )
    if np.isnan(bootstrap_estimate.low):
        return CorrelationResult(
            valid_count, note="The scenarios come from too few groups for a confidence interval."
        )
    # Conflict is right-skewed and entropy is left-skewed. If no sampled scenario lies in both tails, the
    # bootstrap interval is much too narrow and lies above zero.
    fisher_estimate = compute_fisher_interval(
        bootstrap_estimate.value, valid_count, control_count=control_count
    )
    return CorrelationResult(
        valid_count,
        max(bootstrap_estimate, fisher_estimate, key=lambda candidate: candidate.high - candidate.low),
    )
