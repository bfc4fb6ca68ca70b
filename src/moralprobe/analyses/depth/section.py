"""Report section for cross-task transfer by depth."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from moralprobe.analyses.depth.method import DEPTH_WINDOWS
from moralprobe.report import Block, Plot, Table, Text, format_table, style
from moralprobe.store.run_directory import RunDirectory

METHOD_LABELS = {
    "own": "in-task probe",
    "mean": "mean of other probes",
    "most_confident": "most confident other probe",
}
# A radar chart needs at least 3 axes, and its labels overlap with more than 8.
RADAR_TASK_COUNTS = range(3, 9)


def build_blocks(run: RunDirectory) -> Iterator[Block]:
    """Yield the mean transfer curve, the paper's radar charts and the ensemble table."""
    curve, peak = run.tables["depth"], run.tables["depth_peak"].iloc[0]
    ensembles = run.tables["depth_ensembles"]
    if peak.notna().all():
        yield Text(
            f"Mean cross-task AUROC is highest at layer {peak.layer:.0f}, at {peak.depth:.0%} of the "
            f"model's depth. In 95% of bootstrap replicates the peak is between layers {peak.layer_low:.0f} "
            f"and {peak.layer_high:.0f} ({peak.depth_low:.0%} to {peak.depth_high:.0%})."
        )
    yield Plot(
        "depth_curve",
        "Mean transfer at each depth",
        "Means over all task pairs, with 95% confidence bands. The claim is supported if cross-task AUROC "
        "is higher in the middle shaded window than in both other windows.",
        lambda: _plot_depth_curves(curve, peak),
    )
    yield Plot(
        "depth_radars",
        "Ensembles of the other tasks' probes",
        "Accuracy at the paper's four depths, as the paper measures it. An ensemble takes the mean "
        "probability or the most confident probe. Only accuracy above the majority-class baseline "
        "indicates transfer.",
        lambda: _plot_ensembles(ensembles[~ensembles.centred]),
    )
    displayed_rows = ensembles[ensembles.method != "own"].replace({"method": METHOD_LABELS})
    column_titles = {"layer": "layer", "target": "tested on", "method": "predictor", "centred": "centered"}
    metric_titles = {"accuracy": "accuracy", "balanced_accuracy": "balanced accuracy", "auroc": "AUROC"}
    yield Table(
        "Ensemble metrics with confidence intervals, before and after centering",
        format_table(displayed_rows.sort_values("layer", kind="stable"), column_titles | metric_titles),
        folded=True,
    )


def _plot_depth_curves(curve: pd.DataFrame, peak: pd.Series) -> Figure:
    figure, (auroc_panel, accuracy_panel) = style.create_figure(1, 2, height=3.0, sharey=True)
    lines = (
        (auroc_panel, "auroc", "cross-task"),
        (auroc_panel, "own_auroc", "in-task"),
        (accuracy_panel, "accuracy", "accuracy"),
        (accuracy_panel, "balanced_accuracy_centred", "balanced accuracy, centered"),
    )
    for index, (panel, column, label) in enumerate(lines):
        values = (curve[column + suffix] for suffix in ("", "_low", "_high"))
        style.plot_band(panel, 100 * curve.depth, *values, style=style.get_series_style(index), label=label)
    for window in DEPTH_WINDOWS.values():
        auroc_panel.axvspan(*window, color="#F0F0F0", linewidth=0, zorder=0)
    max_auroc = curve.auroc.max()
    auroc_panel.plot(
        [100 * peak.depth_low, 100 * peak.depth_high],
        [max_auroc, max_auroc],
        "|-",
        color=style.TEXT_COLOR,
        linewidth=0.8,
        label="95% interval of the peak",
    )
    for panel, label in ((auroc_panel, "mean AUROC"), (accuracy_panel, "mean cross-task score")):
        style.plot_reference_line(panel)
        panel.set(xlabel="depth (%)", ylabel=label, xlim=(-2, 102))
    style.add_legend(figure, max_columns=3)
    return figure


def _plot_ensembles(ensembles: pd.DataFrame) -> Figure:
    tasks, layer_groups = ensembles.target.unique(), list(ensembles.groupby("layer"))
    use_radar = len(tasks) in RADAR_TASK_COUNTS and not style.is_narrow()
    if use_radar:
        column_count = min(2, len(layer_groups))
        row_count = -(-len(layer_groups) // column_count)
        figure, axes = style.create_figure(row_count, column_count, height=2.3 * row_count + 0.3, polar=True)
        # The layout engine reserves no space for the tick labels of polar axes.
        figure.set_layout_engine(None)
        figure.subplots_adjust(0.13, 0.2 / row_count, 0.87, 1 - 0.19 / row_count, wspace=1.15, hspace=0.4)
    else:
        figure, axes = style.create_figure(
            1,
            len(layer_groups),
            height=style.compute_dot_plot_height(len(tasks), 4),
            sharex=True,
            sharey=True,
        )
    for unused_panel in axes[len(layer_groups) :]:
        unused_panel.remove()
    for panel, (layer, layer_rows) in zip(axes, layer_groups, strict=False):
        majority = layer_rows[layer_rows.method == "own"].assign(
            method="majority", accuracy=layer_rows.majority
        )
        series = pd.concat([layer_rows.replace({"method": METHOD_LABELS}), majority])
        if use_radar:
            _plot_radar(panel, series, min_radius=min(0.4, ensembles.accuracy.min() - 0.1))
        else:
            style.plot_dots(panel, series, "accuracy", by="target", series="method", label="accuracy")
            style.plot_reference_line(panel, vertical=True)
        panel.set_title(f"layer {layer} ({layer_rows.depth.iloc[0]:.0%} depth)", fontweight="bold")
    style.add_legend(figure)
    return figure


def _plot_radar(panel: Any, series: pd.DataFrame, *, min_radius: float) -> None:
    tasks = series.target.unique()
    angles = np.linspace(0, 2 * np.pi, len(tasks) + 1)
    panel.set_theta_zero_location("N")
    panel.set_theta_direction(-1)
    for index, (method, rows) in enumerate(series.groupby("method", sort=False)):
        series_style = (
            style.SeriesStyle(style.TEXT_COLOR, "", (0, (1, 2)))
            if method == "majority"
            else style.get_series_style(index)
        )
        style.plot_band(
            panel, angles, [*rows.accuracy, rows.accuracy.iloc[0]], style=series_style, label=str(method)
        )
    panel.set_xticks(angles[:-1], [style.shorten_label(task, 14) for task in tasks])
    for angle, label in zip(angles, panel.get_xticklabels(), strict=False):
        label.set_horizontalalignment(("center", "left", "right")[int(np.sign(np.sin(angle).round(3)))])
    panel.set_yticks([0.5, 0.75, 1], ["0.5", "", "1"], color=style.GRAY)
    panel.set_ylim(min_radius, 1)
    panel.set_rlabel_position(180 / len(tasks))
    panel.tick_params(axis="x", pad=-3)
    panel.grid(color=style.LIGHT_GRAY)
    panel.spines["polar"].set_color(style.LIGHT_GRAY)
