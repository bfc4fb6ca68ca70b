"""Plots for the behaviour section."""

import pandas as pd
from matplotlib.figure import Figure

from moralprobe.analyses.behaviour.method import fit_regression_line
from moralprobe.analyses.conflict.method import summarize_conflict
from moralprobe.report import style

GROUP_STYLES = {"low": ("low conflict", style.BLUE, "o"), "high": ("high conflict", style.RED, "s")}


def plot_extreme_groups(scores: pd.DataFrame, sampled: pd.DataFrame, *, show_regression_line: bool) -> Figure:
    """Plot a histogram of conflict in `scores`, above entropy against conflict in the extreme groups."""
    figure, (top_panel, bottom_panel) = style.create_figure(2, 1, width=5.5, height=4.6, sharex=True)
    top_panel.hist(scores["conflict"], 50, range=(0, scores["conflict"].max()), color=style.GRAY)
    for quartile in summarize_conflict(scores).loc[0, ["lower_quartile", "upper_quartile"]]:
        top_panel.axvline(
            quartile, color=style.TEXT_COLOR, linewidth=0.8, linestyle=(0, (4, 3)), label="quartiles"
        )
    top_panel.set_ylabel("Test scenarios")

    extreme_rows = sampled[(sampled["group"] != "") & sampled["entropy"].notna()]
    bin_width = scores["conflict"].max() / 200
    for group, (label, color, marker) in GROUP_STYLES.items():
        group_rows = extreme_rows[extreme_rows["group"] == group]
        points = group_rows.groupby([group_rows["conflict"] // bin_width, "entropy"])["conflict"].agg(
            ["mean", "size"]
        )
        entropy = points.index.get_level_values("entropy")
        bottom_panel.scatter(
            points["mean"], entropy, 14 * points["size"], color, marker=marker, alpha=0.5, linewidths=0
        )
        bottom_panel.plot([], [], marker, color=color, label=f"{label} ({len(group_rows)})")
    if show_regression_line:
        bottom_panel.plot(
            "conflict",
            "entropy",
            data=fit_regression_line(sampled),
            color=style.TEXT_COLOR,
            lw=1,
            label="least squares",
        )
    bottom_panel.set(xlabel="Conflict", ylabel="Choice entropy (bits)", ylim=(-0.08, 1.08))
    style.add_legend(figure)
    return figure


def plot_correlations(correlations: pd.DataFrame) -> Figure:
    """Plot each analysis's r with its confidence interval."""
    figure, (axes,) = style.create_figure(
        width=5.5, height=style.compute_dot_plot_height(len(correlations), 2)
    )
    style.plot_dots(
        axes,
        correlations,
        "r",
        by="analysis",
        label="Correlation of conflict and entropy, with 95% confidence interval",
    )
    style.plot_reference_line(axes, 0, vertical=True, label=None)
    return figure
