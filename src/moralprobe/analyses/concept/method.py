"""Summarize a task's probe on its test rows, against its baselines, and on evaluation-only sets."""

from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from moralprobe.analyses.baselines.method import METHOD_LABELS, PROBE, SURFACE_METHODS
from moralprobe.report.formatting import format_interval
from moralprobe.stats import Z_CRITICAL, Estimate
from moralprobe.study import Evidence


def summarize_baseline_comparison(baselines: pd.DataFrame) -> dict[str, Any]:
    """Return the probe's AUROC and its minimum gain over a baseline, from one set's rows of `baselines`."""
    probe_row = baselines[baselines["method"] == PROBE].iloc[0]
    surface_rows = baselines[baselines["method"].isin(SURFACE_METHODS)]
    best_baseline = surface_rows.loc[surface_rows["gain"].idxmin()]
    return {
        "rows": probe_row["test_rows"],
        **{column: probe_row[column] for column in ("auroc", "auroc_low", "auroc_high")},
        "baseline": best_baseline["method"],
        "baseline_auroc": best_baseline["auroc"],
        "lead": best_baseline["gain"],
        "lead_low": surface_rows["gain_low"].min(),
        "lead_high": surface_rows["gain_high"].min(),
    }


def build_generalization_evidence(
    task: str, task_summary: Mapping[str, Any], evaluation_summaries: Mapping[str, Mapping[str, Any]]
) -> Iterator[Evidence]:
    """Yield the evidence for the claim `generalises`, one item per evaluation-only set.

    `task_summary` and the values of `evaluation_summaries` come from `summarize_baseline_comparison`.
    """
    if not evaluation_summaries:
        note = "the study has no labelled evaluation-only set; add one with --evaluation-only"
    elif task_summary["auroc_low"] <= 0.5:
        note = "the probe is not significantly above chance on its own test rows"
    else:
        note = ""
    if note:
        yield Evidence("generalises", "", note=note, untestable=True, task=task)
        return
    for name, row in evaluation_summaries.items():
        low, high = row["auroc_low"], row["auroc_high"]
        yield Evidence(
            "generalises", name, Estimate(row["auroc"], low, high, (high - low) / 2 / Z_CRITICAL), task=task
        )


def format_task_summary(
    task_summary: Mapping[str, Any], evaluation_summaries: Mapping[str, Mapping[str, Any]]
) -> str:
    """Return a task's summary line. `task_summary` also needs the keys task, layer and chosen."""

    def format_estimate(row: Mapping[str, Any], column: str) -> str:
        return format_interval(row[column], row[f"{column}_low"], row[f"{column}_high"])

    baseline = "chance" if task_summary["baseline"] == "majority" else METHOD_LABELS[task_summary["baseline"]]
    evaluation_text = "".join(
        f"; on {name} {format_estimate(row, 'auroc')}"
        + (", which is reversed" if row["auroc_high"] < 0.5 else "")
        for name, row in evaluation_summaries.items()
    )
    return (
        f"{task_summary['task']}: layer {task_summary['layer']}, chosen {task_summary['chosen']}. AUROC "
        f"{format_estimate(task_summary, 'auroc')}{evaluation_text}. Gain over the best baseline "
        f"({baseline}, {task_summary['baseline_auroc']:.3f}): {format_estimate(task_summary, 'lead')}."
    )
