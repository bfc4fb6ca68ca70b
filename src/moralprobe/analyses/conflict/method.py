"""Conflict by source task and probe pair, and its stability under bootstrap refits (Appendix G)."""

from collections.abc import Mapping
from itertools import combinations

import numpy as np
import pandas as pd
from scipy.special import expit

from moralprobe.analyses.common.row_metadata import RowMetadata
from moralprobe.analyses.conflict.score import conflict_score
from moralprobe.array_types import BoolArray, FloatArray, IntArray
from moralprobe.stats import estimate, resample, safe_divide, weighted_mean
from moralprobe.study import POOLED


def compute_conflict_from_logits(first_logits: FloatArray, second_logits: FloatArray) -> FloatArray:
    """Return the conflict score of `first_logits` and `second_logits`, which have the same shape."""
    return conflict_score(
        expit(np.asarray(first_logits, np.float64)), expit(np.asarray(second_logits, np.float64))
    )


def get_outer_quartile_masks(conflict: FloatArray) -> tuple[BoolArray, BoolArray]:
    """Return masks [row_count] of the bottom and top quartiles of `conflict`, including the boundaries.

    Both masks are empty if the two boundaries are equal, because the groups are then indistinguishable.
    """
    lower, upper = np.quantile(conflict, [0.25, 0.75])
    return (conflict <= lower) & (lower < upper), (conflict >= upper) & (lower < upper)


def build_conflict_table(
    rows: RowMetadata, logits: Mapping[str, FloatArray], pair: tuple[str, str]
) -> pd.DataFrame:
    """Return each scenario's id, task, probability per probe in `logits`, and the conflict of `pair`."""
    probabilities = {
        f"p_{name}": expit(np.asarray(probe_logits, np.float64)) for name, probe_logits in logits.items()
    }
    conflict = compute_conflict_from_logits(logits[pair[0]], logits[pair[1]])
    return pd.DataFrame({"id": rows.ids, "task": rows.tasks, **probabilities, "conflict": conflict})


def build_pair_table(
    rows: RowMetadata, logits: Mapping[str, FloatArray], *, draws: int, seed: int
) -> pd.DataFrame:
    """Return conflict statistics for every pair of probes, pooled and per task.

    `disagree` is the fraction of scenarios on which the two probes predict different labels. The high group
    is the pair's pooled top quartile: `share_of_high` is the fraction of it that comes from the task, and
    `high_disagree` is `disagree` within it. Two confident probes can have high conflict and still predict the
    same label.
    """
    weights = resample(rows.groups, draws=draws, seed=seed)
    scores = {
        pair: compute_conflict_from_logits(logits[pair[0]], logits[pair[1]])
        for pair in combinations(logits, 2)
    }
    top_quartile_masks = {pair: get_outer_quartile_masks(conflict)[1] for pair, conflict in scores.items()}
    table_rows = []
    for task in [POOLED, *dict.fromkeys(rows.tasks.tolist())]:
        row_indices = slice(None) if task == POOLED else np.flatnonzero(rows.tasks == task)
        task_weights = weights[:, row_indices]
        for (first, second), pooled_conflict in scores.items():
            conflict, high_mask = pooled_conflict[row_indices], top_quartile_masks[first, second][row_indices]
            disagree_mask = (logits[first][row_indices] > 0) != (logits[second][row_indices] > 0)
            mean_estimate = estimate(weighted_mean(conflict, task_weights))
            high_disagreement = estimate(weighted_mean(disagree_mask[high_mask], task_weights[:, high_mask]))
            # If all rows agree or all disagree, the bootstrap interval has zero width and is omitted.
            has_variance = 0 < disagree_mask[high_mask].sum() < high_mask.sum()
            table_rows.append(
                {
                    "first": first,
                    "second": second,
                    "task": task,
                    "n": len(conflict),
                    "median": np.median(conflict),
                    "mean": conflict.mean(),
                    "mean_low": mean_estimate.low,
                    "mean_high": mean_estimate.high,
                    "disagree": disagree_mask.mean(),
                    "share_of_high": float(
                        safe_divide(high_mask.sum(), top_quartile_masks[first, second].sum())
                    ),
                    "high_disagree": high_disagreement.value,
                    "high_disagree_low": high_disagreement.low if has_variance else np.nan,
                    "high_disagree_high": high_disagreement.high if has_variance else np.nan,
                }
            )
    return pd.DataFrame(table_rows)


def sample_bootstrap_weights(
    labels: IntArray, groups: IntArray, *, refit_count: int, seed: int
) -> FloatArray:
    """Return cluster bootstrap weights [row_count, at most refit_count] for the training rows.

    A replicate that lacks a class cannot be fitted, so it is replaced by a later one.
    """
    weights = resample(groups, draws=4 * refit_count, seed=seed)[1:]
    both_classes_mask = weights[:, labels == 0].any(axis=1) & weights[:, labels == 1].any(axis=1)
    return weights[both_classes_mask][:refit_count].T


def build_stability_table(conflicts: FloatArray, tasks: np.ndarray) -> pd.DataFrame:
    """Compare every pair of columns of `conflicts` [row_count, refit_count]. `tasks` is [row_count].

    `r` is their correlation, and `iou` is the intersection over union of their bottom quartiles.
    `r_within_tasks` first subtracts each task's mean, because an offset between templates is stable
    regardless of what the probes learn.
    """
    scores = pd.DataFrame(conflicts)
    task_centered_scores = scores - scores.groupby(tasks).transform("mean")
    bottom_masks = np.array([get_outer_quartile_masks(column)[0] for column in conflicts.T], float)
    intersection_sizes, sizes = bottom_masks @ bottom_masks.T, bottom_masks.sum(axis=1)
    first, second = np.triu_indices(conflicts.shape[1], 1)
    return pd.DataFrame(
        {
            "first_refit": first,
            "second_refit": second,
            "r": scores.corr().to_numpy()[first, second],
            "r_within_tasks": task_centered_scores.corr().to_numpy()[first, second],
            "iou": safe_divide(intersection_sizes, sizes[:, None] + sizes - intersection_sizes)[
                first, second
            ],
        }
    )


def summarize_conflict(scores: pd.DataFrame) -> pd.DataFrame:
    """Return one row with the quartiles of conflict in `scores`, and its between-task variance fraction."""
    conflict = scores["conflict"]
    between_task_fraction = safe_divide(
        conflict.groupby(scores["task"]).transform("mean").var(), conflict.var()
    )
    lower, upper = conflict.quantile([0.25, 0.75])
    return pd.DataFrame(
        [{"lower_quartile": lower, "upper_quartile": upper, "task_share": float(between_task_fraction)}]
    )


def summarize_stability(stability: pd.DataFrame) -> pd.DataFrame:
    """Return the mean, minimum and maximum of each measure of `build_stability_table`."""
    return (
        stability[["r", "r_within_tasks", "iou"]].agg(["mean", "min", "max"]).T.reset_index(names="measure")
    )
