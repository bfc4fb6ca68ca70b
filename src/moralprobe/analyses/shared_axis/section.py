"""Report section for pooled probes, direction cosines and CKA between layers."""

from collections.abc import Iterator

import pandas as pd
from matplotlib.figure import Figure

from moralprobe.analyses.shared_axis.method import compute_mean_cka
from moralprobe.report import Block, Plot, Table, Text, format_intervals, style
from moralprobe.store.run_directory import RunDirectory
from moralprobe.study import POOLED

PROBE_LABELS = {
    "own": "per-task probe",
    "pooled": "pooled over all tasks",
    "others": "pooled over the other tasks",
}
SCOPE_TITLES = {"without_pairwise": "Without pairwise tasks", "all": "All tasks"}
CEILING_LABELS = {"split_half": "split half", "reworded": "split half, template variant"}


def build_blocks(run: RunDirectory) -> Iterator[Block]:
    """Yield the pooled-probe comparison, the direction cosines and the CKA heatmap."""
    table = run.tables["shared_axis"]
    table = table.assign(task=table["task"].replace(POOLED, "(mean)"), label=table["probe"].map(PROBE_LABELS))
    yield Text(
        f"Each probe is trained at layer {table['layer'].iloc[0]} on about {table['train_rows'].iloc[0]:,} "
        "scenarios in both option orders, so that it decodes the content and not the answer letter. A "
        "pairwise task's label is a position, which needs a separate direction in any model; the verdict "
        "excludes such tasks unless there are no others."
    )
    yield Plot(
        "shared_axis",
        "Per-task and pooled probes, with equal training row counts",
        "With one shared axis, pooled probes match the per-task probes. With separate axes they score "
        "lower, and the probe pooled over the other tasks is at chance. Lines are 95% confidence intervals "
        "over test groups and refits.",
        lambda: _plot_pooling(table),
    )
    per_task, pooled, leave_one_out = (table[table["probe"] == name].reset_index() for name in PROBE_LABELS)
    yield Table(
        "AUROC gain of the per-task probe",
        pd.DataFrame(
            {
                "Tasks pooled": per_task["scope"].map(SCOPE_TITLES),
                "Task": per_task["task"],
                "Per-task probe": format_intervals(per_task, "auroc"),
                "Gain over pooled": format_intervals(pooled, "own_gain"),
                "Gain over leave-one-task-out": format_intervals(leave_one_out, "own_gain"),
            }
        ),
    )
    if "cosines" in run.tables:
        yield from _build_cosine_blocks(run.tables["cosines"])
    if "cka" in run.tables:
        yield Plot(
            "cka",
            "Similarity between layers",
            "Debiased linear CKA between layers on the same test rows, averaged over tasks: 1 is identical "
            "geometry and 0 is unrelated geometry. A layer with constant activations is gray.",
            lambda: _plot_cka(run.tables["cka"]),
        )


def _build_cosine_blocks(table: pd.DataFrame) -> Iterator[Block]:
    yield Plot(
        "cosines",
        "Whitened cosines between the tasks' directions",
        "Each cosine compares probes trained on disjoint rows. Sampling noise keeps even the split-half "
        "cosines (the diagonal, and the second panel) below 1, so they are the noise ceiling. If they are "
        "near 0, there are too few rows to compare directions.",
        lambda: _plot_cosines(table),
    )
    unique_pairs = table[(table["kind"] != "between") | (table["task"] < table["other"])]
    yield Table(
        "Cosines by task pair",
        pd.DataFrame(
            {
                "Task": unique_pairs["task"],
                "Compared with": unique_pairs["kind"].map(CEILING_LABELS).fillna(unique_pairs["other"]),
                "Cosine": format_intervals(unique_pairs, "cosine"),
                "Fraction of the noise ceiling": unique_pairs["relative"],
            }
        ),
        "The noise ceiling is the geometric mean of both split-half cosines, if both are significantly "
        "above 0.",
        folded=True,
    )


def _plot_pooling(table: pd.DataFrame) -> Figure:
    scopes = list(table.groupby("scope", sort=False))
    figure, panels = style.create_figure(
        1, len(scopes), height=style.compute_dot_plot_height(table["task"].nunique(), 3), sharex=True
    )
    for axes, (scope, scope_rows) in zip(panels, scopes, strict=True):
        style.plot_dots(axes, scope_rows, "auroc", series="label", label="AUROC")
        style.plot_reference_line(axes, vertical=True)
        axes.set_title(SCOPE_TITLES[str(scope)])
    style.add_legend(figure)
    return figure


def _plot_cosines(table: pd.DataFrame) -> Figure:
    figure, (left, right) = style.create_figure(
        1, 2, height=max(3.0, style.compute_dot_plot_height(table["task"].nunique(), 2))
    )
    cosine_matrix = style.pivot_matrix(table[table["kind"] != "reworded"], "cosine", "task", "other")
    style.plot_heatmap(left, cosine_matrix, low=-1, high=1, diverging=True)
    ceiling_rows = table[table["kind"] != "between"]
    ceiling_rows = ceiling_rows.assign(label=ceiling_rows["kind"].map(CEILING_LABELS))
    style.plot_dots(right, ceiling_rows, "cosine", series="label", label="within-task cosine")
    style.plot_reference_line(right, 0, vertical=True, label=None)
    style.add_legend(figure)
    return figure


def _plot_cka(table: pd.DataFrame) -> Figure:
    figure, (axes,) = style.create_figure(width=4.2, height=3.5)
    cka_matrix = style.pivot_matrix(compute_mean_cka(table), "cka", "layer", "other_layer")
    style.plot_heatmap(axes, cka_matrix)
    tick_step = max(1, len(cka_matrix) // 8)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_ticks(range(0, len(cka_matrix), tick_step), cka_matrix.index[::tick_step], rotation=0)
    axes.set(xlabel="layer", ylabel="layer")
    return figure
