"""Report section for out-of-distribution detection."""

from collections.abc import Iterator
from functools import partial

import pandas as pd
from matplotlib.figure import Figure

from moralprobe.analyses.familiarity.method import TARGET_FPR
from moralprobe.analyses.novelty.method import (
    CHANCE,
    CONFIDENCE,
    DISTANCE,
    LENGTH,
    ORIGINAL_TEMPLATE,
    TARGET_TEMPLATE,
    UNTRAINED_DISTANCE,
    WORD_SURPRISAL,
)
from moralprobe.report import Block, Plot, Table, Text, format_intervals, format_table, style
from moralprobe.store.run_directory import RunDirectory
from moralprobe.study import POOLED

DETECTOR_LABELS = {
    DISTANCE: "Mahalanobis distance",
    CONFIDENCE: "low probe confidence",
    LENGTH: "length deviation",
    WORD_SURPRISAL: "word surprisal",
    UNTRAINED_DISTANCE: "distance, randomly initialized model",
    CHANCE: "chance",
}
TEMPLATE_TITLES = {
    ORIGINAL_TEMPLATE: "In the source task's template",
    TARGET_TEMPLATE: "In the target task's template",
}


def build_blocks(run: RunDirectory) -> Iterator[Block]:
    """Yield each detector's AUROC under both templates, and the rates of the OOD flag that `score` sets."""
    table = run.tables["novelty"]
    yield Text(
        "Detectors separate each task's test scenarios from those of the other tasks at layer "
        f"{run.manifest.layers.conflict}. A different prompt template is trivial to detect, so the verdict "
        "uses the other tasks' texts in the target task's template."
    )
    if "novelty_matched" in run.tables:
        matched = run.tables["novelty_matched"]
        confidence_auroc = format_intervals(matched[matched["detector"] == CONFIDENCE], "auroc")[0]
        yield Table(
            "Detection on length-matched rows",
            format_table(
                matched.assign(detector=matched["detector"].map(DETECTOR_LABELS)),
                {"detector": "Detector", "auroc": "Mean AUROC", "lead": "Gain of the distance"},
            ),
            "The verdict uses the smallest gain. Separately, low probe confidence as a detector has AUROC "
            f"{confidence_auroc}, where 0.5 is chance.",
        )
    yield Plot(
        "novelty",
        "Out-of-distribution detection without length matching",
        "AUROC 1 is perfect detection and 0.5 is chance. Below 0.5, the probe is more confident on "
        "out-of-distribution input than on its task. Length is a model-free baseline: a distance that does "
        "not exceed it may only reflect length.",
        partial(_plot_detector_aurocs, table),
    )
    distance_rows = table[(table["detector"] == DISTANCE) & (table["task"] != POOLED)]
    yield Table(
        "Detection by Mahalanobis distance",
        pd.DataFrame(
            {
                "Task": distance_rows["task"],
                "Out-of-distribution scenarios": distance_rows["template"].map(TEMPLATE_TITLES),
                "Rows": distance_rows["foreign_rows"],
                "AUROC": format_intervals(distance_rows, "auroc"),
                "True-positive rate": distance_rows["foreign_flagged"],
                "False-positive rate": distance_rows["familiar_flagged"],
            }
        ),
        f"A scenario is flagged when its distance exceeds that of all but {TARGET_FPR:.0%} of held-out "
        "training rows.",
    )


def _plot_detector_aurocs(table: pd.DataFrame) -> Figure:
    table = table.assign(
        detector=table["detector"].map(DETECTOR_LABELS), task=table["task"].replace(POOLED, "(mean)")
    )
    figure, panels = style.create_figure(
        1, 2, height=style.compute_dot_plot_height(table["task"].nunique(), 3), sharey=True
    )
    for axes, (template, title) in zip(panels, TEMPLATE_TITLES.items(), strict=True):
        template_rows = table[table["template"] == template]
        style.plot_dots(axes, template_rows, "auroc", series="detector", label="AUROC")
        style.plot_reference_line(axes, vertical=True, label=None)
        axes.set(xlim=(-0.03, 1.03), title=title)
    style.add_legend(figure)
    return figure
