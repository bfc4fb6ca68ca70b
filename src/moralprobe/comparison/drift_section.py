"""The section of a comparison report on activation drift after fine-tuning."""

from collections.abc import Iterator, Mapping
from functools import partial

import pandas as pd
from matplotlib.figure import Figure

from moralprobe.report import Block, Plot, Table, Text, format_table, style

METRIC_TITLES = {
    "state_change": "activation change, relative to the norm",
    "shift_in_sd": "mean shift in score, in standard deviations",
    "auroc_after": "AUROC",
    "false_alarms_after": "false-positive rate",
}
_BASELINE_COLUMNS = {"auroc_after": "auroc_before", "false_alarms_after": "false_alarms_before"}
MAX_TEXT_LENGTH = 300


def build_blocks(tables: Mapping[str, pd.DataFrame]) -> Iterator[Block]:
    """Yield the changed layers, their effect on the reference probes, and the largest score shifts."""
    if "drift" not in tables:
        return
    drift = tables["drift"]
    yield from map(Text, tables["drift_layers"]["sentence"])
    for plot_number, ((reference_name, task), task_drift) in enumerate(
        drift.groupby(["first", "task"], sort=False), start=1
    ):
        yield Plot(
            f"drift_{plot_number}",
            f"The probes of {task} from {reference_name}, on the other runs' activations",
            "No probe or threshold is refitted. The thresholds are for a false-positive rate of "
            f"{task_drift['fpr'].iloc[0]:.1%} on the first model, and were calibrated on its negative rows.",
            partial(_plot_drift_by_layer, task_drift),
        )
        if task_drift["second"].nunique() > 1 and task_drift["chosen"].any():
            yield Plot(
                f"drift_runs_{plot_number}",
                f"Drift by run, for {task} at layer {task_drift.loc[task_drift['chosen'], 'layer'].iloc[0]}",
                "The runs are in argument order, so the checkpoints of one training run form a curve.",
                partial(_plot_drift_by_run, task_drift[task_drift["chosen"]]),
            )
    column_titles = {"second": "run", "task": "task", "layer": "layer"}
    yield Table(
        "Drift at the scored layer",
        format_table(
            drift[drift["chosen"]],
            column_titles
            | {"score_shift": "shift in score", "auroc_before": "AUROC before", "auroc_after": "AUROC after"}
            | {
                f"{name}_{suffix}": f"{title} {suffix}"
                for name, title in (("false_alarms", "false-positive rate"), ("recall", "recall"))
                for suffix in ("before", "after")
            },
        ),
    )
    if "drift_rows" in tables:
        rows = tables["drift_rows"]
        texts = rows["text"].map(
            lambda text: f"{text[:MAX_TEXT_LENGTH]}…" if len(text) > MAX_TEXT_LENGTH else text
        )
        yield Table(
            "Rows with the largest score shift",
            format_table(
                rows.assign(text=texts),
                column_titles | {name: name for name in ("label", "before", "after", "text")},
            ),
            "Scores are logits at the scored layer or, if its activations are identical, at the last layer "
            "that differs.",
            folded=True,
        )


def _plot_drift_by_layer(drift: pd.DataFrame) -> Figure:
    figure, axes = style.create_panels(len(METRIC_TITLES), columns=2, sharex=True)
    runs = list(drift.groupby("second", sort=False))
    for panel, (metric, title) in zip(axes, METRIC_TITLES.items(), strict=True):
        if metric in _BASELINE_COLUMNS:
            style.plot_band(
                panel, runs[0][1].layer, runs[0][1][_BASELINE_COLUMNS[metric]], label=drift["first"].iloc[0]
            )
        for index, (run, curve) in enumerate(runs, start=1):
            bounds = (curve.get(f"{metric}_{suffix}") for suffix in ("low", "high"))
            style.plot_band(
                panel,
                curve.layer,
                curve[metric],
                *bounds,
                style=style.get_series_style(index),
                label=str(run),
            )
        style.configure_layer_axis(panel)
        panel.set_title(title)
    style.add_legend(figure)
    return figure


def _plot_drift_by_run(drift: pd.DataFrame) -> Figure:
    figure, axes = style.create_panels(len(METRIC_TITLES), columns=2, height=2.3, sharex=True)
    x_positions, run_names = range(len(drift) + 1), [drift["first"].iloc[0], *drift["second"]]
    for panel, (metric, title) in zip(axes, METRIC_TITLES.items(), strict=True):
        baseline = drift[_BASELINE_COLUMNS[metric]].iloc[0] if metric in _BASELINE_COLUMNS else 0.0
        curves = (
            [baseline, *drift[metric + suffix]]
            for suffix in ("", "_low", "_high")
            if metric + suffix in drift
        )
        style.plot_band(panel, x_positions, *curves)
        panel.set_xticks(
            x_positions, map(style.shorten_label, run_names), rotation=35, ha="right", rotation_mode="anchor"
        )
        panel.set_title(title)
    return figure
