"""Report section for cross-task concept erasure."""

from collections.abc import Iterator

import pandas as pd
from matplotlib.figure import Figure

from moralprobe.analyses.erasure import SHUFFLED_CONTROL
from moralprobe.report import Block, Plot, Table, Text, format_intervals, style
from moralprobe.store.run_directory import RunDirectory


def build_blocks(run: RunDirectory) -> Iterator[Block]:
    """Yield the heatmap and table of the AUROC drop for each erased label and target task."""
    table = run.tables["erasure"]
    diagonal_rows = table[table["erased"] == table["target"]]
    table = table.assign(erased=table["erased"].replace(SHUFFLED_CONTROL, "(shuffled labels)"))
    yield Plot(
        "erasure",
        f"AUROC drop after erasing a label at layer {table['layer'].iloc[0]}",
        "LEACE erases the row's label, fitted on half of that task's training rows; the column's probe is "
        "then refitted on its other half. A drop close to the diagonal's indicates shared features. The "
        "last row is the control: the drop from erasing shuffled labels.",
        lambda: _plot_erasure(table),
    )
    if unaffected_tasks := list(diagonal_rows.loc[~(diagonal_rows["drop_low"] > 0), "target"]):
        yield Text(
            "Erasing the task's label does not significantly reduce its probe's AUROC for: "
            f"{', '.join(unaffected_tasks)}. There are too few rows or too little signal to estimate the "
            "direction, so a small drop in those rows or columns is uninformative."
        )
    yield Table(
        "AUROC by erased label and probe",
        pd.DataFrame(
            {
                "Probe": table["target"],
                "Label erased": table["erased"],
                "AUROC before": table["auroc_before"],
                "AUROC after": format_intervals(table, "auroc"),
                "Drop": format_intervals(table, "drop", digits=3),
            }
        ),
        "95% confidence intervals over test groups.",
        folded=True,
    )


def _plot_erasure(table: pd.DataFrame) -> Figure:
    drops = style.pivot_matrix(table, "drop", "erased", "target")
    figure, (axes,) = style.create_figure(
        width=min(style.WIDTH, 2.2 + 0.55 * len(drops)), height=1.4 + 0.32 * len(drops)
    )
    color_limit = max(0.1, float(table["drop"].abs().max()))
    style.plot_heatmap(axes, drops, low=-color_limit, high=color_limit, diverging=True)
    axes.set(xlabel="probe refitted", ylabel="label erased")
    return figure
