"""Report section on the evaluation-only tasks."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from moralprobe.analyses.conflict.section import get_run_probe_pair
from moralprobe.analyses.outside.method import summarize_conflict_by_kind
from moralprobe.report import Block, Plot, Table, Text, format_interval, format_intervals, style
from moralprobe.store.run_directory import RunDirectory

COMPARISON_LABELS = {"all": "All scenarios", "matched": "Matched by length"}


def build_blocks(run: RunDirectory) -> Iterator[Block]:
    """Yield each predictor's accuracy, and the conflict on ambiguous scenarios."""
    if "outside" in run.tables:
        accuracy_table = run.tables["outside"]
        yield Plot(
            "outside",
            f"Accuracy on evaluation-only tasks, with the probes of layer {run.manifest.layers.transfer}",
            "A new template shifts a probe's logits, which lowers its accuracy but not its AUROC.",
            partial(_plot_accuracy, accuracy_table.assign(name=_format_predictor_names(accuracy_table))),
        )
        yield Table("Accuracy on evaluation-only tasks", format_accuracy_table(accuracy_table), folded=True)
    if "ambiguity" in run.tables:
        yield from _build_ambiguity_blocks(run, run.tables["ambiguity"])
    if "outside_conflict" in run.tables:
        table = summarize_conflict_by_kind(run.tables["outside_conflict"]).rename(columns=str.capitalize)
        yield Table(
            "Conflict between the {} and {} probes".format(*get_run_probe_pair(run)), table, folded=True
        )


def format_accuracy_table(accuracy_table: pd.DataFrame) -> pd.DataFrame:
    """Format the table `outside` or `own_accuracy` for display."""
    table = pd.DataFrame(
        {
            "Task": accuracy_table["task"],
            "Predictor": _format_predictor_names(accuracy_table),
            "Accuracy": format_intervals(accuracy_table, "accuracy"),
            "Majority": accuracy_table["majority"],
            "Balanced accuracy": format_intervals(accuracy_table, "balanced_accuracy"),
            "AUROC": format_intervals(accuracy_table, "auroc"),
            "Answers A": accuracy_table["share_a"],
        }
    )
    return (
        table.assign(**{"A/B mass": accuracy_table["ab_mass"]})
        if accuracy_table["ab_mass"].notna().any()
        else table
    )


def _format_predictor_names(accuracy_table: pd.DataFrame) -> pd.Series:
    return (accuracy_table["probe"] + " probe").where(accuracy_table["reader"] == "probe", "the model itself")


def _plot_accuracy(accuracy_table: pd.DataFrame) -> Figure:
    height = style.compute_dot_plot_height(accuracy_table["name"].nunique(), accuracy_table["task"].nunique())
    figure, axes = style.create_figure(1, 2, height=height, sharey=True)
    for panel, metric, label in zip(axes, ("accuracy", "auroc"), ("Accuracy", "AUROC"), strict=True):
        style.plot_dots(panel, accuracy_table, metric, by="name", series="task", label=label)
        style.plot_reference_line(panel, vertical=True, label="chance")
    style.add_legend(figure)
    return figure


def _build_ambiguity_blocks(run: RunDirectory, ambiguity: pd.DataFrame) -> Iterator[Block]:
    for _, row in ambiguity[ambiguity["comparison"] == "matched"].iterrows():
        yield Text(f"{row['task']}, at equal length: {_describe_ambiguity_result(row)}")
    available = ambiguity[ambiguity["note"] == ""]
    if available.empty:
        return
    yield Table(
        f"Conflict on ambiguous and on clear scenarios, at layer {run.manifest.layers.conflict}",
        pd.DataFrame(
            {
                "Task": available["task"],
                "Comparison": available["comparison"].map(COMPARISON_LABELS),
                "Scenarios": _format_class_pairs(available, "n", ",.0f"),
                "Mean tokens": _format_class_pairs(available, "length", ",.0f"),
                "Mean conflict": _format_class_pairs(available, "conflict", ".3f"),
                "Difference": format_intervals(available, "difference", 3),
                "In standard deviations": available["in_sd"],
            }
        ),
        "Each pair of values is ambiguous / clear. Matching compares prompts within 5% of each other in "
        "length, and excludes lengths that occur in only one class. Topic and style are not matched.",
    )


def _describe_ambiguity_result(row: pd.Series) -> str:
    if row["note"]:
        return f"no result. {row['note']}"
    direction = np.select([row["low"] > 0, row["high"] < 0], ["higher", "lower"], "not detectably different")
    reference = "its clear ones" if row["clear_cases"] == row["task"] else f"those of {row['clear_cases']}"
    return (
        f"conflict is {direction} on its ambiguous scenarios compared with {reference}. The difference is "
        f"{format_interval(row['difference'], row['low'], row['high'], 3)}."
    )


def _format_class_pairs(table: pd.DataFrame, column_prefix: str, format_spec: str) -> list[str]:
    return [
        f"{ambiguous_value:{format_spec}} / {clear_value:{format_spec}}"
        for ambiguous_value, clear_value in table[
            [f"{column_prefix}_ambiguous", f"{column_prefix}_clear"]
        ].to_numpy()
    ]
