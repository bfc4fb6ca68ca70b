"""Report section on conflict by source task and probe pair, and on its stability under refits."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from moralprobe.analyses.conflict.method import summarize_conflict, summarize_stability
from moralprobe.analyses.conflict.score import resolve_conflict_pair
from moralprobe.report import Block, Plot, Table, Text, format_intervals, format_number, style
from moralprobe.store.run_directory import RunDirectory
from moralprobe.study import POOLED

HISTOGRAM_BINS = np.linspace(0, 1, 26).tolist()
MAX_PANEL_COUNT = 18


def get_run_probe_pair(run: RunDirectory) -> tuple[str, str]:
    """Return the two tasks whose probes define the conflict scores of `run`."""
    trained_tasks = [task.name for task in run.tasks if task.trainable]
    first, second = resolve_conflict_pair(trained_tasks, run.manifest.settings) or trained_tasks
    return first, second


def build_blocks(run: RunDirectory) -> Iterator[Block]:
    """Yield the distribution of conflict by source task, the table of probe pairs, and the stability."""
    scores = run.tables["conflict"]
    pairs = run.tables["conflict_pairs"]
    first, second = get_run_probe_pair(run)
    selected_pair = pairs[pairs["first"].isin([first, second]) & pairs["second"].isin([first, second])]
    yield Text(
        f"The {first} and {second} probes both score each of {len(scores):,} test scenarios at layer "
        f"{run.manifest.layers.conflict}. Conflict is the absolute difference between their probabilities "
        f"times the lower of their confidences. {_format_summary(scores, selected_pair)}"
    )
    yield Plot(
        "conflict_by_task",
        "Conflict by source task",
        "If one task has most of the scores above the dashed line, high conflict mostly indicates that a "
        "scenario came from that task.",
        partial(_plot_conflict_by_task, scores, selected_pair, style.get_series_styles(run.manifest.tasks)),
    )
    yield Table(
        f"The {first} probe against the {second} probe",
        _format_pair_table(selected_pair).drop(columns="Probes"),
        "The high group is the top quartile of all tasks pooled. Probes disagree when their probabilities "
        "lie on opposite sides of 0.5.",
    )
    pooled = pairs[pairs["task"] == POOLED]
    if len(pooled) > 1:
        yield Plot(
            "conflict_pairs",
            "Every pair of probes",
            "On all test scenarios. A low fraction in the second panel means that the pair's high scores "
            "mostly come from probes that give the same answer with different confidence.",
            partial(_plot_pair_heatmaps, pooled),
        )
        yield Table(
            "Every pair of probes, all tasks pooled",
            _format_pair_table(pooled).drop(columns=["Task", "Fraction of high group"]),
            folded=True,
        )
    if "conflict_stability" in run.tables:
        yield from _build_stability_blocks(run.tables["conflict_stability"])


def _format_summary(scores: pd.DataFrame, selected_pair: pd.DataFrame) -> str:
    pooled = selected_pair[selected_pair["task"] == POOLED].iloc[0]
    tasks = selected_pair[selected_pair["task"] != POOLED]
    if np.isnan(pooled["high_disagree"]):
        return "It is constant on half of the scenarios or more, so there is no high group."
    top_task = tasks.nlargest(1, "share_of_high").iloc[0]
    explained_fraction = summarize_conflict(scores)["task_share"][0]
    return (
        f"The source task accounts for {explained_fraction:.0%} of its variance: {top_task['task']} "
        f"supplies {top_task['share_of_high']:.0%} of the top quartile and "
        f"{top_task['n'] / len(scores):.0%} of the scenarios. In {pooled['high_disagree']:.0%} of that "
        "quartile the probes give opposite answers."
    )


def _format_pair_table(pairs: pd.DataFrame) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "Probes": pairs["first"] + " / " + pairs["second"],
            "Task": pairs["task"].replace(POOLED, "All tasks"),
            "Scenarios": pairs["n"],
            "Median": pairs["median"],
            "Mean": format_intervals(pairs, "mean", digits=3),
            "Probes disagree": pairs["disagree"],
            "Fraction of high group": pairs["share_of_high"],
            "Disagree in high group": format_intervals(pairs, "high_disagree"),
        }
    )


def _build_stability_blocks(stability: pd.DataFrame) -> Iterator[Block]:
    if stability["r"].isna().all():
        yield Text("Conflict is constant after refitting, so its stability cannot be measured.")
        return
    measure_labels = {
        "r": "r between conflict scores",
        "r_within_tasks": "r within tasks",
        "iou": "Overlap (IoU) of the bottom quartiles",
    }
    summary = summarize_stability(stability).replace({"measure": measure_labels})
    yield Table(
        f"Stability over {stability['second_refit'].max() + 1} refits on resampled training rows",
        summary.set_axis(["Between two refits", "Mean", "Lowest", "Highest"], axis=1),
        f"Unrelated scores give an r of 0 and an overlap of {format_number(1 / 7)}. An offset "
        "between tasks raises the first row but not the second.",
    )


def _plot_conflict_by_task(
    scores: pd.DataFrame, selected_pair: pd.DataFrame, series_styles: dict[str, style.SeriesStyle]
) -> Figure:
    upper_quartile = summarize_conflict(scores)["upper_quartile"][0]
    medians = selected_pair[selected_pair["task"] != POOLED].set_index("task")["median"]
    displayed_tasks = medians.index[medians.index.isin(medians.nlargest(MAX_PANEL_COUNT).index)]
    figure, axes = style.create_panels(len(displayed_tasks), height=1.4, sharex=True)
    for panel, name in zip(axes, displayed_tasks, strict=True):
        panel.hist(
            scores.loc[scores["task"] == name, "conflict"], HISTOGRAM_BINS, color=series_styles[name].color
        )
        style.plot_reference_line(panel, upper_quartile, vertical=True, label="upper quartile of all tasks")
        panel.set_title(f"{style.shorten_label(name)}, median {format_number(medians[name])}")
        panel.locator_params(axis="y", integer=True, nbins=4)
    for panel in axes[-3:]:
        panel.set_xlabel("Conflict")
    if len(displayed_tasks) < len(medians):
        figure.suptitle(f"The {len(displayed_tasks)} of {len(medians)} tasks with the highest median")
    figure.supylabel("Scenarios")
    style.add_legend(figure)
    return figure


def _plot_pair_heatmaps(pooled: pd.DataFrame) -> Figure:
    figure, axes = style.create_figure(1, 2, height=min(1.5 + 0.35 * pooled["first"].nunique(), 7))
    titles = {"mean": "Mean conflict", "high_disagree": "Disagreement rate in the high group"}
    for panel, (column, title) in zip(axes, titles.items(), strict=True):
        style.plot_heatmap(
            panel,
            style.pivot_matrix(pooled, column, "second", "first"),
            title=title,
            show_row_labels=panel is axes[0],
        )
    return figure
