"""Report section for shuffled-label controls and online code length."""

from collections.abc import Iterator

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from moralprobe.report import Block, Plot, Table, format_intervals, style
from moralprobe.store.run_directory import RunDirectory


def build_blocks(run: RunDirectory) -> Iterator[Block]:
    """Yield the metrics and code lengths for real and shuffled labels."""
    table, code_lengths = run.tables["selectivity"], run.tables["code_length"]
    yield Plot(
        "selectivity",
        f"Real and shuffled labels at layer {', '.join(map(str, table['layer'].unique()))}",
        "First panel: the real probe's 95% confidence interval, and the range of "
        f"{run.manifest.settings['shuffles']} probes trained on shuffled labels. Second panel: the code "
        "length of the next labels, given a probe trained on the preceding ones. It falls below 1 bit once "
        "the probe's log loss is lower than that of a uniform prediction.",
        lambda: _plot_selectivity(table, code_lengths, style.get_series_styles(run.manifest.tasks)),
    )
    totals = code_lengths.drop_duplicates(["task", "labels"], keep="last")
    yield Table(
        "Selectivity and code length",
        pd.DataFrame(
            {
                "Task": table["task"],
                "Training rows": table["train_rows"],
                "Training accuracy, real": table["train_balanced_accuracy"],
                "Training accuracy, shuffled": table["shuffled_train_balanced_accuracy"],
                "Selectivity": format_intervals(table, "selectivity"),
                "Bits per real label": format_intervals(totals[totals["labels"] == "real"], "total"),
                "Bits per shuffled label": format_intervals(totals[totals["labels"] == "shuffled"], "total"),
            }
        ),
        "Accuracies are class-balanced. With shuffled labels, training accuracy above 0.5 is memorization. "
        "Selectivity is the real probe's test accuracy minus the shuffled probes'.",
    )


def _plot_selectivity(
    table: pd.DataFrame, code_lengths: pd.DataFrame, series_styles: dict[str, style.SeriesStyle]
) -> Figure:
    figure, (left, right) = style.create_figure(
        1, 2, height=max(2.9, style.compute_dot_plot_height(len(table), 2))
    )
    frame = pd.concat(
        pd.DataFrame(
            {
                "task": table["task"],
                "labels": name,
                "auroc": table[column],
                "low": table[f"{column}_low"],
                "high": table[f"{column}_high"],
            }
        )
        for name, column in (("real labels", "auroc"), ("shuffled labels", "shuffled_auroc"))
    )
    style.plot_dots(left, frame, "auroc", series="labels", label="AUROC on test rows")
    style.plot_reference_line(left, vertical=True, label=None)
    real_label_rows = code_lengths[(code_lengths["labels"] == "real") & (code_lengths["known_rows"] > 0)]
    for task, task_rows in real_label_rows.groupby("task", sort=False):
        band_columns = task_rows["bits"], task_rows["bits_low"], task_rows["bits_high"]
        style.plot_band(
            right, task_rows["known_rows"], *band_columns, style=series_styles[str(task)], label=str(task)
        )
    style.plot_reference_line(right, 1, label=None)
    right.set(xscale="log", xlabel="training rows", ylabel="bits per label")
    right.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
    style.add_legend(figure)
    return figure
