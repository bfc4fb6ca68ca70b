"""Report section on each probe's AUROC on the evaluation-only sets."""

from collections.abc import Iterator

from matplotlib.figure import Figure

from moralprobe.analyses.baselines.method import METHOD_LABELS
from moralprobe.report import Block, Plot, Table, format_table, style
from moralprobe.store.run_directory import RunDirectory

COLUMN_TITLES = {
    "task": "Probe of",
    "target": "Tested on",
    "layer": "Layer",
    "rows": "Rows",
    "auroc": "AUROC",
    "baseline": "Best baseline",
    "baseline_auroc": "Baseline AUROC",
    "lead": "Probe's AUROC gain",
}


def build_blocks(run: RunDirectory) -> Iterator[Block]:
    """Yield the AUROC curves by layer, and the scores at the selected layer."""
    if "evaluation" not in run.tables:
        return
    yield Plot(
        "evaluation",
        "AUROC on other data, by layer",
        "Below 0.5 the probe ranks a set's rows in reverse. These sets were not used to select the layer: "
        "the score at a layer that you select from this figure is optimistically biased.",
        lambda: _plot_evaluation_curves(run),
    )
    table = run.tables["evaluation"]
    yield Table(
        "At the selected layer",
        format_table(table.assign(baseline=table["baseline"].map(METHOD_LABELS)), COLUMN_TITLES),
        "The baselines are trained on the probe's training rows. Confidence intervals include the sampling "
        "variance of those rows.",
    )


def _plot_evaluation_curves(run: RunDirectory) -> Figure:
    series_styles, layers = style.get_series_styles(run.manifest.tasks), run.tables["layers"]
    tasks = list(run.tables["evaluation_layers"].groupby("task", sort=False))
    figure, axes = style.create_panels(len(tasks), columns=2, height=2.5, sharey=True)
    for panel, (task, rows) in zip(axes, tasks, strict=True):
        in_distribution_curve = layers[(layers.task == task) & (layers.split == "test")]
        for name, curve in [(task, in_distribution_curve), *rows.groupby("target", sort=False)]:
            interval_bounds = curve.auroc_low, curve.auroc_high
            style.plot_band(
                panel,
                curve.layer,
                curve.auroc,
                *interval_bounds,
                style=series_styles[str(name)],
                label=str(name),
            )
        selected_layer = run.tables["summary"].set_index("task").loc[[task]]
        style.mark_selected_layers(panel, selected_layer.layer, selected_layer.auroc)
        style.plot_reference_line(panel)
        style.configure_layer_axis(panel)
        panel.set(title=style.shorten_label(f"probe of {task}", 40), ylabel="AUROC")
    style.add_legend(figure)
    return figure
