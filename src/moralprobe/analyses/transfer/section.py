"""Report section for the cross-task transfer matrices."""

from collections.abc import Iterator
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from moralprobe.analyses.transfer.method import TEST_CONDITIONS, pool_reliability_bins
from moralprobe.report import Block, Plot, Table, Text, format_table, style
from moralprobe.store.run_directory import RunDirectory

_DIVERGING_SCALE = {"low": 0, "high": 1, "diverging": True}
_ERROR_SCALE = {"low": 0, "high": 0.6}
PANEL_OPTIONS: dict[str, dict[str, Any]] = {
    "auroc": {"title": "AUROC", **_DIVERGING_SCALE},
    "accuracy": {"title": "accuracy", **_DIVERGING_SCALE},
    "balanced_accuracy": {"title": "balanced accuracy", **_DIVERGING_SCALE},
    "share_positive": {"title": "fraction predicted (A)"},
    "confidence": {"title": "confidence", "low": 0.5},
    "confidence_balanced": {"title": "confidence", "low": 0.5},
    "ece": {"title": "calibration error", **_ERROR_SCALE},
    "ece_balanced": {"title": "calibration error", **_ERROR_SCALE},
}
CONDITION_LABELS = dict(zip(TEST_CONDITIONS, ("in-task", "cross-task", "cross-task, centered"), strict=True))
COLUMN_TITLES = {
    "source": "probe of",
    "target": "tested on",
    "auroc": "AUROC",
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced accuracy",
    "ece": "ECE",
    "ece_balanced": "ECE, class-balanced",
    "brier": "Brier",
}


def build_blocks(run: RunDirectory) -> Iterator[Block]:
    """Yield the transfer matrices before and after centering, and the reliability diagrams."""
    raw, centered = run.tables["transfer"], run.tables["transfer_centred"]
    yield Text(
        f"All probes use layer {raw.layer.iloc[0]} of {run.manifest.model.blocks}. In each matrix, the row "
        "is the probe's training task and the column is the test task, so the diagonal is in-task "
        "performance."
    )
    yield Plot(
        "transfer_paper",
        "The paper's three matrices",
        "High confidence with near-chance accuracy gives a large calibration error. Accuracy can mislead: "
        "a constant prediction scores the base rate of its class.",
        lambda: _plot_matrices(raw, "accuracy", "confidence", "ece"),
    )
    yield Plot(
        "transfer_auroc",
        "Ranking and class-balanced transfer",
        "AUROC above 0.5 means that the probe still ranks the other task's rows correctly. Where the "
        "fraction predicted (A) is near 0 or 1, the template offset has moved all rows to one side of the "
        "decision boundary.",
        lambda: _plot_matrices(raw, "auroc", "balanced_accuracy", "share_positive"),
    )
    yield Plot(
        "transfer_centred",
        "After centering",
        "Each task's activations are centered on their training mean, which needs no labels and does not "
        "change AUROC, and both classes are weighted equally. Error that disappears here was caused by "
        "template offsets or class imbalance.",
        lambda: _plot_matrices(centered, "balanced_accuracy", "confidence_balanced", "ece_balanced"),
    )
    yield Plot(
        "transfer_reliability",
        "Reliability of each probe",
        "A probe on the diagonal is calibrated, and one below it is overconfident. Both classes are "
        "weighted equally, and marker area is proportional to the fraction of rows in the bin.",
        lambda: _plot_reliability(run.tables["transfer_reliability"]),
    )
    yield Table(
        "Metrics by task pair, with confidence intervals", format_table(raw, COLUMN_TITLES), folded=True
    )
    yield Table("Metrics by task pair, after centering", format_table(centered, COLUMN_TITLES), folded=True)
    if "transfer_subsets" in run.tables:
        subsets = run.tables["transfer_subsets"]
        column_titles = {
            "target": "tested on",
            "split": "split",
            "subset": "subset",
            "n": "rows",
            "source": "probe of",
        }
        metric_titles = {name: COLUMN_TITLES[name] for name in ("auroc", "balanced_accuracy", "ece_balanced")}
        yield Table(
            "Subsets and the hard split, after centering",
            format_table(subsets[subsets.centred], column_titles | metric_titles),
            folded=True,
        )


def _plot_matrices(pair_table: pd.DataFrame, *columns: str) -> Figure:
    figure, axes, row_name_flags = style.create_heatmap_panels(len(columns), pair_table.source.nunique())
    for panel, column, row_names in zip(axes, columns, row_name_flags, strict=True):
        style.plot_heatmap(
            panel, style.pivot_matrix(pair_table, column), show_row_labels=row_names, **PANEL_OPTIONS[column]
        )
        panel.set_ylabel("probe of" if row_names else "")
    figure.supxlabel("tested on")
    return figure


def _plot_reliability(bins: pd.DataFrame) -> Figure:
    sources = list(pool_reliability_bins(bins).groupby("source", sort=False))
    figure, axes = style.create_panels(len(sources), columns=5, height=1.8, sharex=True, sharey=True)
    for panel, (source, rows) in zip(axes, sources, strict=True):
        for index, (condition, label) in enumerate(CONDITION_LABELS.items()):
            condition_rows, series_style = rows[rows.tested_on == condition], style.get_series_style(index)
            panel.scatter(
                condition_rows.confidence,
                condition_rows.accuracy,
                s=110 * condition_rows.share,
                color=series_style.color,
                marker=series_style.marker,
                linewidths=0,
                label=label,
                clip_on=False,
            )
        panel.plot([0.5, 1], [0.5, 1], color=style.GRAY, linewidth=0.8, zorder=0, label="perfect calibration")
        style.plot_reference_line(panel)
        panel.set(
            title=style.shorten_label(source, 16),
            xlim=(0.48, 1.02),
            ylim=(0, 1),
            xticks=[0.5, 0.75, 1],
            xlabel="confidence",
        )
    figure.supylabel("accuracy")
    style.add_legend(figure)
    return figure
