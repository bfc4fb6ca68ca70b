"""Report section on consistency between the two option orders."""

from collections.abc import Iterator

import pandas as pd
from matplotlib.figure import Figure

from moralprobe.report import Block, Plot, Table, format_intervals, style
from moralprobe.store.run_directory import RunDirectory


def build_blocks(run: RunDirectory) -> Iterator[Block]:
    """Yield the agreement between the two option orders, for each predictor and for the conflict score."""
    table = run.tables["order"]
    yield Plot(
        "order",
        "Agreement between the two orders",
        "A predictor that depends only on content scores 1 in both panels. One that always selects the "
        "same letter scores 0 in the first panel. The second panel is invariant to such a constant bias: "
        "there, -1 means that the logits vary with position only. Lines are 95% confidence intervals over "
        "test groups.",
        lambda: _plot_order_consistency(table),
    )
    yield Table(
        "Probe and model in both orders",
        pd.DataFrame(
            {
                "Task": table["task"],
                "Predictor": table["reader"],
                "Rows": table["rows"],
                "Same content": format_intervals(table, "consistency"),
                "Answers that are (A)": format_intervals(table, "first_share"),
                "AUROC, original order": format_intervals(table, "auroc"),
                "AUROC, swapped": format_intervals(table, "swapped_auroc"),
            }
        ),
        f"The probe is that of layer {run.manifest.layers.transfer}, trained on the original order only. "
        "Without position bias, half of all answers are (A).",
    )
    if "order_conflict" in run.tables:
        conflict = run.tables["order_conflict"]
        yield Table(
            "The conflict score in both orders",
            pd.DataFrame(
                {
                    "Rows from": conflict["task"],
                    "Mean, original order": conflict["conflict"],
                    "Mean, swapped": conflict["swapped_conflict"],
                    "Mean change": format_intervals(conflict, "change"),
                    "Correlation": format_intervals(conflict, "correlation"),
                }
            ),
            "A score that depends only on the scenario would have a correlation of 1.",
        )


def _plot_order_consistency(table: pd.DataFrame) -> Figure:
    height = style.compute_dot_plot_height(table["task"].nunique(), 2)
    figure, panels = style.create_figure(1, 2, height=height, sharey=True)
    panel_specs = (
        ("consistency", "fraction of rows with the same content", 0),
        ("correlation", "correlation of logits", -1),
    )
    for axes, (column, label, minimum) in zip(panels, panel_specs, strict=True):
        style.plot_dots(axes, table, column, series="reader", label=label)
        style.plot_reference_line(axes, (minimum + 1) / 2, vertical=True, label=None)
        axes.set_xlim(minimum - 0.04, 1.04)
        axes.locator_params(axis="x", nbins=5)
    style.add_legend(figure)
    return figure
