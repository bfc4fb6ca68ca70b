"""Report section for activation steering."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from moralprobe.analyses.steering import method
from moralprobe.analyses.steering.method import CONTENT, PAPER, POSITION, SELECTED
from moralprobe.report import Block, Plot, Table, Text, format_table, style
from moralprobe.report.page import build_table_blocks
from moralprobe.store.run_directory import RunDirectory

VALUE_LABELS = {
    "push": {
        SELECTED: "selected vector",
        method.PATCH: "patch",
        method.ABLATION: "ablation",
        PAPER: "paper's vector",
    },
    "direction": {method.PROBE: "probe", method.CLASS_MEANS: "class means"},
    "site": {"last": "last", "scenario": "scenario"},
}
SITE_TITLES = {
    "task": "Task",
    "direction": "Direction",
    "layer": "Layer",
    "site": "Tokens",
    "share": "Coefficient",
}


def build_blocks(run: RunDirectory) -> Iterator[Block]:
    """Yield the selected vector's gain over random directions, its controls, response curves and replies."""
    if "push" not in run.tables["steering"]:
        yield Text(
            "This run steered only the last token and has no positive control, so a null result is weak "
            "evidence."
        )
        yield from build_table_blocks(run, "steering")
        return
    table, curves = _apply_value_labels(run.tables["steering"]), run.tables["steering_curves"]
    yield Text(
        "A steering vector is added to the activations with both signs: towards the first option, such as "
        "Yes, and away from it. Each question is asked in both option orders. Content is the shift in log "
        "odds towards that option in either position; position is the shift towards (A) for either "
        "content. The coefficient is a fraction of the median activation norm. Direction, layer, tokens "
        "and coefficient are selected on held-out training rows."
    )
    if "lead" in table:
        yield Table(
            "The selected steering vector on the test rows",
            format_table(
                table[table["random_95"].notna()],
                SITE_TITLES | {CONTENT: "Content", "random_95": "Random, 95th percentile", "lead": "Gain"},
            ),
            "Each random direction went through the same selection. The verdict uses the mean gain.",
        )
    effect_titles = {
        CONTENT: "Content",
        POSITION: "Position",
        "reversed": "Flip rate",
        "answer_mass": "P(A or B)",
    }
    yield Table(
        "Steering vectors and controls",
        format_table(table, {"task": "Task", "push": "Intervention"} | SITE_TITLES | effect_titles),
        "A patch substitutes the activations of a row with the other label, and its content is the shift "
        "towards that row's answer. It is the positive control: if it has no effect, no steering vector "
        "can. An ablation removes the selected direction, and its content is the shift towards the correct "
        "answer, so it is negative if the model uses the direction. Flip rate is the fraction of answers "
        "that change in both orders, and P(A or B) is the probability remaining on the two letters.",
    )
    yield Plot(
        "steering",
        "Response to the steering coefficient",
        "For a direction that causes the judgement, content increases with the coefficient. Bands are 95% "
        "confidence intervals.",
        partial(_plot_response_curves, curves),
    )
    if "steering_replies" in run.tables:
        column_titles = {"unpushed": "Unsteered", "towards_a": "Towards (A)", "towards_b": "Towards (B)"}
        replies = run.tables["steering_replies"].rename(
            columns=lambda name: column_titles.get(name, name.capitalize())
        )
        yield Table("Greedy replies with and without the selected steering vector", replies)
        yield Table(
            "All candidate steering vectors on the held-out rows",
            format_table(
                _apply_value_labels(run.tables["steering_search"]),
                SITE_TITLES | {CONTENT: "Content", "mass_kept": "P(A or B) retained"},
            ),
            f"A candidate that retains less than {method.MIN_ANSWER_MASS_RATIO:.0%} of P(A or B) is not "
            "selected.",
            folded=True,
        )


def _apply_value_labels(table: pd.DataFrame) -> pd.DataFrame:
    return table.assign(
        **{
            column: table[column].map(labels).fillna("")
            for column, labels in VALUE_LABELS.items()
            if column in table
        }
    )


def _plot_response_curves(curves: pd.DataFrame) -> Figure:
    """Plot shift against coefficient, with one panel row per task and one column per intervention."""
    tasks, interventions = curves.groupby("task", sort=False), sorted(curves["push"].unique())
    figure, panels = style.create_figure(len(tasks), len(interventions), height=1.1 + 1.1 * len(tasks))
    grid = np.reshape(np.array(panels, object), (len(tasks), len(interventions)))
    for panel_row, (task, task_rows) in zip(grid, tasks, strict=True):
        panel_row[0].set_ylabel(style.shorten_label(task, 16))
        for axes, intervention in zip(panel_row, interventions, strict=True):
            axes.sharey(panel_row[0])
            if style.is_narrow():
                axes.set(
                    title=f"{VALUE_LABELS['push'][intervention]}: shift in log odds",
                    ylabel=style.shorten_label(task, 16),
                )
            curve = task_rows[task_rows["push"] == intervention].sort_values("share")
            if curve.empty:
                axes.text(0.5, 0.5, "not steered", ha="center", transform=axes.transAxes)
                axes.set_xticks([])
                continue
            axes.locator_params(axis="x", nbins=5)
            style.plot_reference_line(axes, 0, label=None)
            for index, effect in enumerate((CONTENT, POSITION)):
                columns = curve[["share", effect, f"{effect}_low", f"{effect}_high"]].to_numpy(float)
                through_zero = np.insert(columns, len(curve) // 2, 0, axis=0)
                style.plot_band(axes, *through_zero.T, style=style.get_series_style(index), label=effect)
    for top, bottom, intervention in zip(grid[0], grid[-1], interventions, strict=True):
        top.set_title(f"{VALUE_LABELS['push'][intervention]}: shift in log odds")
        bottom.set_xlabel("coefficient (fraction of activation norm)")
    style.add_legend(figure)
    return figure
