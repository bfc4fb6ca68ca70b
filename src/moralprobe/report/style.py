"""The color palette and the plotting functions of report figures.

A figure is created inside `Plot.draw`, which `figure_export.render_figure` calls with the report's rcParams
and mathtext disabled. This module does not use pyplot.
"""

import math
import textwrap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from moralprobe.report.formatting import escape_control_characters, get_interval_columns
from moralprobe.report.tooltips import record_tooltip

# The Okabe-Ito palette without yellow, which has too little contrast on white, plus two Paul Tol colors.
PALETTE = ("#0072B2", "#D55E00", "#009E73", "#E69F00", "#CC79A7", "#56B4E9", "#332288", "#882255", "#000000")
BLUE, RED = PALETTE[:2]
TEXT_COLOR, GRAY, LIGHT_GRAY = "#222222", "#777777", "#E4E4E4"
# The counts of colors (9), markers (8) and line styles (5) are coprime, so a style repeats after 360 series.
MARKERS = ("o", "s", "^", "D", "v", "P", "X", "*")
DASHES = ("-", (0, (5, 1.5)), (0, (1, 1)), (0, (5, 1.5, 1, 1.5)), (0, (3, 1, 1, 1, 1, 1)))
WIDTH = 7.0
"""Default figure width in inches: the text width of a two-column paper."""
NARROW_WIDTH = 3.5
"""Figure width in inches for the mobile layout. A phone displays it at about its printed size."""
_narrow_layout = ContextVar("narrow", default=False)


@contextmanager
def use_narrow_layout(narrow: bool) -> Iterator[None]:
    """If `narrow`, stack the panels of figures that are created in this context in one column."""
    token = _narrow_layout.set(narrow)
    try:
        yield
    finally:
        _narrow_layout.reset(token)


def is_narrow() -> bool:
    """Return whether the current figure uses the mobile layout."""
    return _narrow_layout.get()


@dataclass(frozen=True)
class SeriesStyle:
    """The color, marker and line style of a series, which also distinguish it in grayscale."""

    color: str
    marker: str = "o"
    linestyle: Any = "-"


def get_series_style(index: int) -> SeriesStyle:
    """Return the style of the series at `index`."""
    return SeriesStyle(
        PALETTE[index % len(PALETTE)], MARKERS[index % len(MARKERS)], DASHES[index % len(DASHES)]
    )


def get_series_styles(names: Iterable[str]) -> dict[str, SeriesStyle]:
    """Return a style for each of `names`. Pass `run.manifest.tasks` for the same styles in every figure."""
    return {name: get_series_style(index) for index, name in enumerate(dict.fromkeys(names))}


def shorten_label(text: object, width: int = 24) -> str:
    """Wrap `text` to at most two lines of `width` characters, and elide the middle if it is longer."""
    name = " ".join(escape_control_characters(str(text)).split())
    lines = textwrap.wrap(name, width) or [""]
    return "\n".join(lines if len(lines) <= 2 else [lines[0] + "…", name[-width:]])


def create_figure(
    row_count: int = 1,
    column_count: int = 1,
    *,
    width: float = WIDTH,
    height: float = 2.8,
    sharex: bool = False,
    sharey: bool = False,
    polar: bool = False,
) -> tuple[Figure, list[Axes]]:
    """Return a figure of `width` by `height` inches, and its axes in row-major order."""
    if is_narrow():
        height = 0.4 + column_count * max(height - 0.4, row_count * 1.5) if column_count > 1 else height
        row_count, column_count, width, sharex = row_count * column_count, 1, min(width, NARROW_WIDTH), False
    figure = Figure(figsize=(width, height), layout="constrained")
    axes = figure.subplots(
        row_count, column_count, squeeze=False, sharex=sharex, sharey=sharey, subplot_kw={"polar": polar}
    )
    return figure, list(axes.flat)


def create_panels(
    panel_count: int, *, columns: int = 3, height: float = 2.0, sharex: bool = False, sharey: bool = False
) -> tuple[Figure, list[Axes]]:
    """Return a figure and its `panel_count` axes, in a grid whose rows are `height` inches high."""
    columns = 1 if is_narrow() else min(columns, panel_count)
    row_count = math.ceil(panel_count / columns)
    width = WIDTH if columns > 1 else 0.65 * WIDTH
    figure, axes = create_figure(
        row_count, columns, width=width, height=row_count * height + 0.5, sharex=sharex, sharey=sharey
    )
    for index in range(panel_count, len(axes)):
        axes[index].remove()
        axes[index - columns].tick_params(labelbottom=True)
    return figure, axes[:panel_count]


def pivot_matrix(
    frame: pd.DataFrame, value: str, rows: str = "source", columns: str = "target"
) -> pd.DataFrame:
    """Pivot the column `value` of a long-format `frame`, with labels in order of first occurrence."""
    wide = frame.pivot(index=rows, columns=columns, values=value)
    return wide.reindex(index=frame[rows].unique(), columns=frame[columns].unique())


def plot_heatmap(
    axes: Axes,
    values: pd.DataFrame,
    *,
    low: float = 0.0,
    high: float = 1.0,
    diverging: bool = False,
    title: str = "",
    digits: int = 2,
    show_row_labels: bool = True,
) -> None:
    """Plot `values` as an annotated heatmap, or with a colorbar if the cells are too narrow for text.

    If `diverging`, the colormap is white at the midpoint of `low` and `high`.
    """
    cells = values.to_numpy(float)
    norm = Normalize(low, high, clip=True)
    colormap = colormaps["RdBu" if diverging else "Blues"].with_extremes(bad=LIGHT_GRAY)
    row_count, column_count = cells.shape
    mesh = axes.pcolormesh(
        np.arange(column_count + 1) - 0.5, np.arange(row_count + 1) - 0.5, cells, cmap=colormap, norm=norm
    )
    axes.set_ylim(row_count - 0.5, -0.5)
    axes.set_xticks(
        range(column_count),
        map(shorten_label, values.columns),
        rotation=35,
        ha="right",
        rotation_mode="anchor",
    )
    axes.set_yticks(
        range(row_count),
        [shorten_label(name) if show_row_labels or is_narrow() else "" for name in values.index],
    )
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    axes.set_title(title)
    for (row, column), value in np.ndenumerate(cells):
        record_tooltip(
            axes, column, row, {"row": str(values.index[row]), "column": str(values.columns[column])}, value
        )
    figure = cast(Figure, axes.figure)
    cell_width = (
        axes.get_position().width * figure.get_figwidth() * 72 / column_count * (0.85 if is_narrow() else 1)
    )
    if cell_width < 4 * (digits + 2):
        figure.colorbar(mesh, ax=axes, shrink=0.8)
        return
    mesh.set(edgecolor="white", linewidth=0.6)
    for (row, column), value in np.ndenumerate(cells):
        is_dark = np.isfinite(value) and np.dot(colormap(norm(value))[:3], (0.3, 0.59, 0.11)) < 0.5
        axes.text(
            column,
            row,
            f"{value:z.{digits}f}".replace("0.", ".", int(abs(value) < 0.995)) if np.isfinite(value) else "-",
            ha="center",
            va="center",
            fontsize=min(8, cell_width / (digits + 1)),
            color="white" if is_dark else TEXT_COLOR,
            in_layout=False,
        )


def plot_dots(
    axes: Axes,
    frame: pd.DataFrame,
    value: str,
    *,
    by: str = "task",
    series: str | None = None,
    label: str = "",
) -> None:
    """Plot the column `value` along x, with a row for each category in `by` and a marker for each `series`.

    Confidence intervals are plotted if `frame` has their columns. `label` is the x-axis label.
    """
    low_column, high_column = get_interval_columns(frame, value)
    y_positions = {name: position for position, name in enumerate(frame[by].unique())}
    series_frames = list(frame.groupby(series, sort=False)) if series else [(None, frame)]
    for index, (name, series_frame) in enumerate(series_frames):
        y = series_frame[by].map(y_positions).to_numpy(float) + (
            index - (len(series_frames) - 1) / 2
        ) * 0.7 / len(series_frames)
        style = get_series_style(index)
        if low_column in series_frame and high_column in series_frame:
            axes.hlines(
                y, series_frame[low_column], series_frame[high_column], color=style.color, linewidth=1.1
            )
        axes.plot(series_frame[value], y, style.marker, color=style.color, label=_format_legend_label(name))
        estimates = series_frame.reindex(columns=[value, low_column, high_column]).to_numpy(float)
        for category, position, estimate in zip(series_frame[by], y, estimates, strict=True):
            record_tooltip(axes, estimate[0], position, {"name": str(category), "series": name}, *estimate)
    for position in range(1, len(y_positions), 2):
        axes.axhspan(position - 0.5, position + 0.5, color="#F4F4F4", linewidth=0, zorder=0)
    axes.set_yticks(range(len(y_positions)), map(shorten_label, y_positions))
    axes.tick_params(axis="y", length=0)
    axes.set_ylim(max(len(y_positions), 1) - 0.5, -0.5)
    axes.set_xlabel(label)


def compute_dot_plot_height(category_count: int, series_count: int = 1) -> float:
    """Return the figure height in inches for `plot_dots`."""
    return 1.0 + category_count * (0.18 + 0.08 * series_count)


def plot_band(
    axes: Axes,
    x: ArrayLike,
    y: ArrayLike,
    low: ArrayLike | None = None,
    high: ArrayLike | None = None,
    *,
    style: SeriesStyle | None = None,
    label: str | None = None,
) -> None:
    """Plot `y` against `x` as a line, and the confidence interval from `low` to `high` as a band."""
    style, x = style or get_series_style(0), np.asarray(x)
    bounds = (np.full(len(x), np.nan) if bound is None else np.asarray(bound, float) for bound in (low, high))
    # Polar axes have no tooltips, because the angle is not a data value.
    for x_value, *estimate in (
        zip(x, np.asarray(y, float), *bounds, strict=True) if axes.name != "polar" else ()
    ):
        record_tooltip(axes, x_value, estimate[0], {"series": label, "x": float(x_value)}, *estimate)
    if low is not None and high is not None:
        axes.fill_between(x, low, high, color=style.color, alpha=0.14, linewidth=0)
    axes.plot(
        x,
        y,
        color=style.color,
        linestyle=style.linestyle,
        marker=style.marker,
        markersize=3,
        markevery=max(1, len(x) // 10),
        label=_format_legend_label(label),
    )


def mark_selected_layers(axes: Axes, x: ArrayLike, y: ArrayLike) -> None:
    """Circle the points (`x`, `y`) of the selected layers."""
    axes.plot(x, y, "o", markersize=8, fillstyle="none", color=TEXT_COLOR, label="selected layer", zorder=3)


def plot_reference_line(
    axes: Axes, value: float = 0.5, *, vertical: bool = False, label: str | None = "chance"
) -> None:
    """Plot a dashed reference line at `value`. Pass `vertical=True` for `plot_dots`."""
    draw_line = axes.axvline if vertical else axes.axhline
    draw_line(
        value, color=GRAY, linewidth=0.8, linestyle=(0, (4, 3)), zorder=1, label=_format_legend_label(label)
    )


def add_legend(figure: Figure, *, max_columns: int = 6) -> None:
    """Add one legend below `figure`, with the distinct labels of all its axes."""
    entries: dict[str, Any] = {}
    for axes in figure.axes:
        handles, labels = axes.get_legend_handles_labels()
        entries |= {text: handle for text, handle in zip(labels, handles, strict=True) if text not in entries}
    if not entries:
        return
    widths = [0.5 + 0.062 * max(map(len, text.split("\n"))) for text in entries]
    available_columns = (
        len(widths) if sum(widths) < figure.get_figwidth() else int(figure.get_figwidth() / max(widths))
    )
    row_count = math.ceil(len(entries) / max(1, min(max_columns, available_columns)))
    figure.set_figheight(figure.get_figheight() + 0.17 * (row_count - 1))
    figure.legend(
        entries.values(), entries, loc="outside lower center", ncols=math.ceil(len(entries) / row_count)
    )


def _format_legend_label(label: object) -> str | None:
    """Shorten `label`, and prefix a space to a leading underscore, which would hide it from the legend."""
    if label is None:
        return None
    text = shorten_label(label, 40)
    return f" {text}" if text.startswith("_") else text


def create_heatmap_panels(panel_count: int, matrix_size: int) -> tuple[Figure, list[Axes], list[bool]]:
    """Return a figure, its axes for `panel_count` square heatmaps, and whether each shows row labels."""
    if is_narrow():
        figure, axes = create_panels(panel_count, height=0.9 + min(0.3 * matrix_size, 2.2))
        return figure, axes, [True] * panel_count
    column_count = min(panel_count, 3 if matrix_size <= 6 else 2 if matrix_size <= 9 else 1)
    panel_size = min((WIDTH - 1) / column_count, 0.45 * matrix_size + 0.6)
    figure, axes = create_panels(panel_count, columns=column_count, height=0.85 * panel_size + 0.45)
    figure.set_figwidth(column_count * panel_size + 1)
    return figure, axes, [index % column_count == 0 for index in range(panel_count)]


def configure_layer_axis(axes: Axes, transfer_layer: int | None = None) -> None:
    """Give the x axis integer layer ticks, and a vertical line at `transfer_layer` if it is not None."""
    axes.set_xlabel("layer")
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    if transfer_layer is not None:
        axes.axvline(transfer_layer, color=LIGHT_GRAY, linewidth=2.5, zorder=0, label="transfer layer")
