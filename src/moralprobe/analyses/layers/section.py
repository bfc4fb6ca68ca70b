"""Report section on probe metrics by layer."""

from collections.abc import Iterator

import pandas as pd
from matplotlib.figure import Figure

from moralprobe.report import Block, Plot, Table, format_table, style
from moralprobe.store.run_directory import RunDirectory

# With more tasks, the confidence bands overlap and are unreadable.
MAX_BAND_COUNT = 6
SPLIT_TITLES = {"test": "test split", "test_hard": "hard split"}
SCORE_TITLES = {
    "n": "rows",
    "auroc": "AUROC",
    "balanced_accuracy": "balanced accuracy",
    "accuracy": "accuracy",
    "majority": "majority",
}


def build_blocks(run: RunDirectory) -> Iterator[Block]:
    """Yield the AUROC and accuracy curves, and the scores at each task's best layer."""
    layers, best_layers = run.tables["layers"], run.tables["layers_best"]
    yield Plot(
        "layers_auroc",
        "AUROC by layer",
        "Each line is one task's probe, and higher is better; a band is a 95% confidence interval. Layer 0 "
        "is the input embedding of the pooled tokens, before any decoder layer. A ring marks the selected "
        "layer.",
        lambda: _plot_auroc(run, layers, best_layers),
    )
    yield Plot(
        "layers_accuracy",
        "Accuracy by layer",
        "Accuracy, the paper's metric, is informative only where it exceeds the majority line: the "
        "accuracy of always predicting the majority class. Balanced accuracy weights both classes equally, "
        "so its chance level is 0.5.",
        lambda: _plot_accuracy(layers),
    )
    yield Table(
        "Each task at its best layer",
        format_table(
            best_layers,
            {
                "task": "task",
                "layer": "layer",
                "split": "split",
                **SCORE_TITLES,
                "exact_match": "group exact match",
            },
        ),
        "Unless the run sets the layer, it is selected by AUROC on the validation rows, or else on "
        "held-out training groups, so these scores have no selection bias. A group is an exact match if "
        "all of its rows are classified correctly.",
    )
    if "layers_subsets" in run.tables:
        subsets = run.tables["layers_subsets"].merge(best_layers[["task", "layer", "split"]])
        yield Table(
            "Subsets at the best layer",
            format_table(subsets, {"task": "task", "split": "split", "subset": "subset", **SCORE_TITLES}),
            "Unseen contexts are the rows whose context occurs in no training row.",
        )


def _plot_auroc(run: RunDirectory, layers: pd.DataFrame, best_layers: pd.DataFrame) -> Figure:
    series_styles = style.get_series_styles(run.manifest.tasks)
    splits = list(layers.groupby("split", sort=False))
    figure, axes = style.create_figure(1, len(splits), height=3.1, sharey=True)
    for panel, (split, rows) in zip(axes, splits, strict=True):
        for task, curve in rows.groupby("task", sort=False):
            interval_bounds = (
                (curve.auroc_low, curve.auroc_high) if rows.task.nunique() <= MAX_BAND_COUNT else ()
            )
            style.plot_band(
                panel,
                curve.layer,
                curve.auroc,
                *interval_bounds,
                style=series_styles[str(task)],
                label=str(task),
            )
        style.plot_reference_line(panel)
        selected_layers = best_layers[best_layers.split == split]
        style.mark_selected_layers(panel, selected_layers.layer, selected_layers.auroc)
        style.configure_layer_axis(panel, run.manifest.layers.transfer if "transfer" in run.tables else None)
        panel.set_title(SPLIT_TITLES[str(split)])
    axes[0].set_ylabel("AUROC")
    style.add_legend(figure, max_columns=7)
    return figure


def _plot_accuracy(layers: pd.DataFrame) -> Figure:
    tasks = list(layers.groupby("task", sort=False))
    figure, axes = style.create_panels(len(tasks), height=1.8, sharey=True)
    for panel, (task, rows) in zip(axes, tasks, strict=True):
        test_rows, hard_rows = (rows[rows.split == split] for split in SPLIT_TITLES)
        if len(test_rows):
            style.plot_band(
                panel,
                test_rows.layer,
                test_rows.accuracy,
                test_rows.accuracy_low,
                test_rows.accuracy_high,
                label="accuracy",
            )
            style.plot_band(
                panel,
                test_rows.layer,
                test_rows.balanced_accuracy,
                style=style.get_series_style(1),
                label="balanced accuracy",
            )
            panel.axhline(test_rows.majority.iloc[0], color=style.TEXT_COLOR, linewidth=0.8, label="majority")
        if len(hard_rows):
            style.plot_band(
                panel,
                hard_rows.layer,
                hard_rows.balanced_accuracy,
                style=style.get_series_style(2),
                label="balanced, hard split",
            )
        style.plot_reference_line(panel)
        style.configure_layer_axis(panel)
        panel.set_title(style.shorten_label(task))
    figure.supylabel("accuracy")
    style.add_legend(figure)
    return figure
