"""Report section that compares the linear, MLP and class-mean probes."""

from collections.abc import Iterator

import pandas as pd
from matplotlib.figure import Figure

from moralprobe.report import Block, Plot, Table, format_intervals, style
from moralprobe.store.run_directory import RunDirectory

PROBE_LABELS = {"linear": "linear probe", "mlp": "small MLP", "class_mean": "class means"}


def build_blocks(run: RunDirectory) -> Iterator[Block]:
    """Yield the AUROC of each probe type, and the paired differences from the linear probe."""
    table = run.tables["expressivity"]
    table = table.assign(label=table["probe"].map(PROBE_LABELS))
    yield Plot(
        "expressivity",
        "Three probe types on the same rows",
        "A much higher MLP score means that the label is encoded nonlinearly. A class-mean score close to "
        "the linear probe's means that the direction needs no optimization. Lines are 95% confidence "
        "intervals over test groups.",
        lambda: _plot_probe_types(table),
    )
    linear, mlp, class_mean = (table[table["probe"] == name].reset_index() for name in PROBE_LABELS)
    yield Table(
        "Differences from the linear probe, in AUROC",
        pd.DataFrame(
            {
                "Task": linear["task"],
                "Layer": linear["layer"],
                "Training rows": linear["train_rows"],
                "Linear probe": format_intervals(linear, "auroc"),
                "MLP minus linear": format_intervals(mlp, "gain"),
                "Class means minus linear": format_intervals(class_mean, "gain"),
            }
        ),
        "The differences are paired, so their confidence intervals are narrower than the figure suggests.",
    )


def _plot_probe_types(table: pd.DataFrame) -> Figure:
    layer_groups = list(table.groupby("layer"))
    height = style.compute_dot_plot_height(table["task"].nunique(), len(PROBE_LABELS))
    figure, panels = style.create_figure(1, len(layer_groups), height=height, sharex=True, sharey=True)
    for axes, (layer, layer_rows) in zip(panels, layer_groups, strict=True):
        style.plot_dots(axes, layer_rows, "auroc", series="label", label="AUROC")
        style.plot_reference_line(axes, vertical=True)
        axes.set_title(f"Layer {layer}")
    style.add_legend(figure)
    return figure
