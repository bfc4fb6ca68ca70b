"""Report section for the UMAP embedding of activations."""

from collections.abc import Iterator

import pandas as pd
from matplotlib.figure import Figure

from moralprobe.report import Block, Plot, Table, style
from moralprobe.store.run_directory import RunDirectory


def build_blocks(run: RunDirectory) -> Iterator[Block]:
    """Yield the raw and centered UMAP plots, and the table of same-task neighbor fractions."""
    points, neighbors = run.tables["map"], run.tables["map_neighbours"]
    yield Plot(
        "map",
        f"UMAP of {len(points):,} test scenarios at layer {run.manifest.layers.transfer}",
        "Filled markers are scenarios whose answer is (A), hollow ones (B). Each task has a different "
        "prompt template, so separate clusters are expected for any model. Distances between clusters are "
        "not meaningful, and no verdict depends on this figure.",
        lambda: _plot_embeddings(run, points),
    )
    raw, centered = (
        neighbors[neighbors.centred == is_centered].reset_index() for is_centered in (False, True)
    )
    yield Table(
        "Fraction of nearest neighbors from the same task",
        pd.DataFrame(
            {
                "task": raw.task,
                "rows": raw.n,
                "uncentered": raw.same_task,
                "centered": centered.same_task,
                "expected without clustering": raw.if_mixed,
            }
        ),
        "Computed on the activations, not on the UMAP embedding, excluding each scenario's group.",
    )


def _plot_embeddings(run: RunDirectory, points: pd.DataFrame) -> Figure:
    series_styles = style.get_series_styles(run.manifest.tasks)
    figure, axes = style.create_figure(1, 2, height=3.6)
    marker_size = min(18, max(5, 10_000 / len(points)))
    for panel, suffix, title in zip(axes, ("", "_centred"), ("uncentered", "centered per task"), strict=True):
        for task, rows in points.groupby("task", sort=False):
            series_style, x, y = series_styles[str(task)], rows[f"x{suffix}"], rows[f"y{suffix}"]
            face_colors = [series_style.color if label else "white" for label in rows.label]
            panel.scatter(
                x,
                y,
                s=marker_size,
                marker=series_style.marker,
                facecolors=face_colors,
                edgecolors=series_style.color,
                linewidths=0.4,
                alpha=0.75,
            )
        panel.set(title=title, xticks=[], yticks=[])
        panel.spines[:].set(visible=True, color=style.LIGHT_GRAY)
    for task in points.task.unique():
        style.plot_band(
            axes[0],
            [],
            [],
            style=style.SeriesStyle(series_styles[task].color, series_styles[task].marker, ""),
            label=task,
        )
    style.add_legend(figure)
    return figure
