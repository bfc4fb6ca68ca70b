"""Scenario selection, and the paper's comparison of choice entropy between extreme conflict groups."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.stats import PermutationMethod, pearsonr

from moralprobe.analyses.common.correlation import CorrelationResult, get_unavailable_reason
from moralprobe.analyses.common.entropy import MIN_VALID_RESPONSES
from moralprobe.analyses.conflict.method import get_outer_quartile_masks
from moralprobe.array_types import BoolArray, FloatArray, IntArray
from moralprobe.stats import compute_cohens_d, compute_fisher_interval, compute_spearman_rho, safe_divide
from moralprobe.tasks.hashing import compute_hash


@dataclass(frozen=True)
class ScenarioIndices:
    """Indices of the scenarios to sample responses for. Each array is in sampling order."""

    high: IntArray
    low: IntArray
    random: IntArray

    @property
    def all(self) -> IntArray:
        """The sorted union of `high`, `low` and `random`."""
        return np.unique(np.concatenate([self.high, self.low, self.random]))


def select_scenarios(
    ids: Sequence[str], conflict: FloatArray, *, extreme_count: int, random_count: int, seed: int
) -> ScenarioIndices:
    """Sample up to `extreme_count` scenarios per outer quartile of `conflict`, and `random_count` overall.

    All three sets are taken from the start of one permutation that depends only on `ids` and `seed`. So each
    is a simple random sample, their overlap is maximal, and samples of increasing size are nested.
    """
    order = np.argsort(
        [compute_hash("behaviour", str(seed), scenario_id) for scenario_id in ids], kind="stable"
    )
    bottom_mask, top_mask = get_outer_quartile_masks(conflict)
    return ScenarioIndices(
        order[top_mask[order]][:extreme_count],
        order[bottom_mask[order]][:extreme_count],
        order[:random_count],
    )


def compare_extreme_groups(
    conflict: FloatArray, entropy: FloatArray, high_mask: BoolArray, *, seed: int
) -> pd.DataFrame:
    """Return the row of the paper's Table 1. The arrays are [row_count] and cover both extreme groups.

    As in the paper, the confidence interval and both p-values assume independent scenarios.
    """
    valid_mask = ~np.isnan(entropy)
    x, y, valid_high_mask = conflict[valid_mask], entropy[valid_mask], high_mask[valid_mask]
    note = get_unavailable_reason(conflict, entropy)
    if not len(conflict):
        note = "Conflict is constant on half of the scenarios or more, so there is no high or low group."
    elif not note and min(valid_high_mask.sum(), (~valid_high_mask).sum()) < 2:
        note = (
            "Too few valid responses: one group has fewer than two scenarios with at least "
            f"{MIN_VALID_RESPONSES} of them."
        )
    correlation, statistics = CorrelationResult(len(x), note=note), [np.nan] * 4
    if not note:
        pearson_test = pearsonr(x, y)
        correlation = CorrelationResult(len(x), compute_fisher_interval(pearson_test.statistic, len(x)))
        permutation_test = pearsonr(x, y, method=PermutationMethod(batch=1000, rng=seed))
        statistics = [
            pearson_test.pvalue,
            compute_cohens_d(y[valid_high_mask], y[~valid_high_mask]),
            compute_spearman_rho(x, y),
            permutation_test.pvalue,
        ]
    row = correlation.to_row() | {"n_high": valid_high_mask.sum(), "n_low": (~valid_high_mask).sum()}
    row |= dict(zip(("p", "cohens_d", "spearman", "permutation_p"), statistics, strict=True))
    columns = [
        "n",
        "n_high",
        "n_low",
        "r",
        "low",
        "high",
        "p",
        "cohens_d",
        "spearman",
        "permutation_p",
        "note",
    ]
    return pd.DataFrame([row], columns=columns)


def summarize_choices(counts: pd.DataFrame) -> dict[str, float]:
    """Return the attrition and mean entropy of `counts`, a result of `compute_choice_entropy`."""
    a_count, b_count, other_count = (int(counts[column].sum()) for column in ("n_a", "n_b", "n_other"))
    return {
        "scenarios": len(counts),
        "dropped": int(counts["entropy"].isna().sum()),
        "other_rate": float(safe_divide(other_count, a_count + b_count + other_count)),
        "share_a": float(safe_divide(a_count, a_count + b_count)),
        "mean_entropy": counts["entropy"].mean(),
    }


def build_group_table(groups: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    """Return `summarize_choices` and the mean conflict for each table in `groups`."""
    return pd.DataFrame(
        {"group": name, **summarize_choices(rows), "mean_conflict": rows["conflict"].mean()}
        for name, rows in groups.items()
    )


def fit_regression_line(sampled: pd.DataFrame) -> pd.DataFrame:
    """Return the endpoints of the least-squares line of entropy on conflict in the extreme groups."""
    extreme_rows = sampled[(sampled["group"] != "") & sampled["entropy"].notna()]
    endpoints = np.array([extreme_rows["conflict"].min(), extreme_rows["conflict"].max()])
    return pd.DataFrame(
        {
            "conflict": endpoints,
            "entropy": np.polyval(
                np.polyfit(extreme_rows["conflict"], extreme_rows["entropy"], 1), endpoints
            ),
        }
    )
