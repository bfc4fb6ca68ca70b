"""Records the values of a figure while it is plotted, for the report's tooltips and CSV downloads."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from moralprobe.report.formatting import Interval


class TooltipPoint(NamedTuple):
    """A tooltip's `text`, its CSV `row`, and its position as fractions of the figure from the top left."""

    text: str
    row: dict[str, Any]
    x: float
    y: float


def record_tooltip(
    axes: Axes,
    x: float,
    y: float,
    labels: dict[str, Any],
    value: float,
    low: float = math.nan,
    high: float = math.nan,
) -> None:
    """Record that `value`, with the confidence interval [`low`, `high`], is plotted at (`x`, `y`).

    The key "x" of `labels` is later replaced by the x-axis label. A non-finite `value` is skipped.
    """
    if math.isfinite(value):
        vars(axes).setdefault("tooltip_records", []).append(
            (x, y, labels, (float(value), float(low), float(high)))
        )


def collect_tooltips(figure: Figure) -> Iterator[TooltipPoint]:
    """Yield the points that `record_tooltip` recorded on `figure`, whose layout must be final."""
    to_figure_coordinates = figure.transFigure.inverted()
    default_x_label = next((axes.get_xlabel() for axes in figure.axes if axes.get_xlabel()), "x")
    for axes in figure.axes:
        records = vars(axes).get("tooltip_records", ())
        positions = (
            (axes.transData + to_figure_coordinates).transform([record[:2] for record in records])
            if records
            else ()
        )
        for (_, _, recorded_labels, estimate), (x, y) in zip(records, positions, strict=True):
            labels = {"panel": axes.get_title() or axes.get_ylabel() or axes.get_xlabel()} | recorded_labels
            row = {
                (axes.get_xlabel() or default_x_label) if key == "x" else key: label
                for key, label in labels.items()
                if label not in (None, "")
            }
            label_text = ", ".join(
                f"{key} {label:.4g}" if isinstance(label, float) else " ".join(str(label).split())
                for key, label in row.items()
            )
            yield TooltipPoint(
                f"{label_text}: {Interval(estimate[0], estimate[1], estimate[2], 4)}",
                row | dict(zip(("value", "low", "high"), estimate, strict=True)),
                x,
                1 - y,
            )
