"""The figures of a comparison report."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from moralprobe.analyses.transfer.section import PANEL_OPTIONS
from moralprobe.array_types import FloatArray
from moralprobe.report import style

SeriesStyles = Mapping[str, style.SeriesStyle]


def plot_layer_curves(
    layers: pd.DataFrame,
    column: str,
    series_styles: SeriesStyles,
    paper_scores: pd.DataFrame | None = None,
    best_layers: pd.DataFrame | None = None,
) -> Figure:
    """Plot `column` against relative depth, with a panel for each task and a line for each run."""
    tasks = list(layers.groupby("task", sort=False))
    figure, axes = style.create_panels(len(tasks), height=1.8, sharex=True, sharey=True)
    for panel, (task, rows) in zip(axes, tasks, strict=True):
        _plot_run_curves(panel, rows, column, series_styles)
        if best_layers is not None:
            style.mark_selected_layers(
                panel,
                100 * best_layers.depth[best_layers.task == task],
                best_layers.loc[best_layers.task == task, column],
            )
        if column == "accuracy":
            for majority in rows.majority.unique():
                panel.axhline(majority, color=style.TEXT_COLOR, linewidth=0.8, label="majority")
        if paper_scores is not None:
            for paper_row in paper_scores[
                (paper_scores.source == task) & (paper_scores.target == task)
            ].to_dict("records"):
                label = f"the paper's {paper_row['model']}, highest"
                panel.axhline(paper_row["value"], color=style.TEXT_COLOR, linestyle=":", label=label)
        panel.set_title(style.shorten_label(task))
    figure.supylabel(PANEL_OPTIONS[column]["title"])
    style.add_legend(figure)
    return figure


def plot_depth_curves(depth: pd.DataFrame, series_styles: SeriesStyles) -> Figure:
    """Plot each run's mean transfer AUROC against relative depth."""
    figure, (panel,) = style.create_figure()
    _plot_run_curves(panel, depth, "auroc", series_styles)
    panel.set_ylabel("mean AUROC on other tasks")
    style.add_legend(figure)
    return figure


def plot_transfer_matrices(transfer: pd.DataFrame, column: str) -> Figure:
    """Plot each run's transfer matrix of `column` over all tasks. Tasks that a run lacks are gray."""
    runs, tasks = list(transfer.groupby("run", sort=False)), transfer.source.unique()
    figure, axes, row_label_flags = style.create_heatmap_panels(len(runs), len(tasks))
    for panel, (run, rows), show_row_labels in zip(axes, runs, row_label_flags, strict=True):
        values = style.pivot_matrix(rows, column).reindex(index=tasks, columns=tasks)
        style.plot_heatmap(panel, values, show_row_labels=show_row_labels, **PANEL_OPTIONS[column])
        panel.set_title(style.shorten_label(run, 28))
    return figure


def plot_correlations(correlations: pd.DataFrame) -> Figure:
    """Plot each run's correlations between conflict and choice entropy."""
    figure, (panel,) = style.create_figure(
        height=style.compute_dot_plot_height(correlations.run.nunique(), 3)
    )
    style.plot_dots(panel, correlations, "r", by="run", series="analysis", label="Pearson's r")
    style.plot_reference_line(panel, 0, vertical=True, label="no correlation")
    style.add_legend(figure)
    return figure


def plot_paired_differences(differences: pd.DataFrame) -> Figure:
    """Plot the paired difference in each task's in-task AUROC, with a panel for each pair of runs."""
    pairs = list(differences.groupby(["first", "second"], sort=False))
    figure, axes = style.create_panels(
        len(pairs), columns=2, height=style.compute_dot_plot_height(differences.task.nunique()), sharex=True
    )
    for panel, (_, rows) in zip(axes, pairs, strict=True):
        style.plot_dots(panel, rows, "auroc", label="difference in AUROC")
        style.plot_reference_line(panel, 0, vertical=True, label=None)
        first, second = (style.shorten_label(rows[column].iloc[0], 36) for column in ("first", "second"))
        panel.set_title(f"{second}\nminus {first}")
    return figure


def plot_cka(cka: pd.DataFrame) -> Figure:
    """Plot the CKA of one pair of runs against both relative depths, with a panel for each task."""
    tasks = list(cka.groupby("task", sort=False))
    figure, axes = style.create_panels(len(tasks), height=1.9, sharex=True, sharey=True)
    for panel, (task, rows) in zip(axes, tasks, strict=True):
        values = style.pivot_matrix(rows, "cka", "depth_second", "depth_first")
        x_edges, y_edges = (
            _compute_cell_edges(100 * depths.to_numpy(float)) for depths in (values.columns, values.index)
        )
        mesh = panel.pcolormesh(x_edges, y_edges, values.to_numpy(), cmap="Blues", vmin=0, vmax=1)
        panel.set_title(style.shorten_label(task))
    figure.colorbar(mesh, ax=axes, label="CKA", shrink=0.8)
    figure.supxlabel(f"depth (%) in {style.shorten_label(cka['first'].iloc[0], 60)}")
    figure.supylabel(f"depth (%) in {style.shorten_label(cka['second'].iloc[0], 36)}")
    return figure


def _compute_cell_edges(depths: FloatArray) -> FloatArray:
    """Return heatmap cell edges: the midpoints of `depths`, and 3 percentage points beyond each end."""
    return np.concatenate([depths[:1] - 3, (depths[1:] + depths[:-1]) / 2, depths[-1:] + 3])


def _plot_run_curves(panel: Axes, rows: pd.DataFrame, column: str, series_styles: SeriesStyles) -> None:
    for run, curve in rows.groupby("run", sort=False):
        values = (curve[column + suffix] for suffix in ("", "_low", "_high"))
        style.plot_band(panel, 100 * curve.depth, *values, style=series_styles[str(run)], label=str(run))
    style.plot_reference_line(panel)
    panel.set_xlabel("depth (%)")
