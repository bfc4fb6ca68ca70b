"""Report section that compares each probe with its baselines."""

from collections.abc import Iterator

import pandas as pd
from matplotlib.figure import Figure

from moralprobe.analyses.baselines.method import METHOD_LABELS
from moralprobe.report import Block, Plot, Table, Text, format_intervals, style
from moralprobe.store.run_directory import RunDirectory


def build_blocks(run: RunDirectory) -> Iterator[Block]:
    """Yield each method's AUROC, the probe's gain over it, and the information gain over TF-IDF."""
    table, bits_table = run.tables["baselines"], run.tables["bits"]
    yield Text(
        "A probe can score well from surface features alone. So each task's probe must exceed chance and "
        "every baseline below: classifiers that use no decoder layer, the same probe on a randomly "
        "initialized (untrained) model, and, if a task has two fields, the same probe on a single field. "
        "The last table gives the probe's layer."
    )
    yield Plot(
        "baselines",
        "The probe and its baselines",
        "In the second panel, a gain whose confidence interval is above zero is information that the "
        "baseline lacks. Each gain uses a probe trained on the same rows as the baseline; the untrained "
        "model may use fewer rows. Lines are 95% confidence intervals over test groups and refits.",
        lambda: _plot_baselines(table),
    )
    yield Table(
        "Information gain over TF-IDF",
        pd.DataFrame(
            {
                "Task": bits_table["task"],
                "Bits per label, given TF-IDF": format_intervals(bits_table, "lexical_bits", digits=3),
                "Given TF-IDF and the probe": format_intervals(bits_table, "joint_bits", digits=3),
                "Gained": format_intervals(bits_table, "bits_gained", digits=3),
            }
        ),
        "An uninformative predictor needs 1 bit per label. A gain above zero is information that TF-IDF "
        "lacks.",
    )
    yield Table(
        "Every baseline",
        pd.DataFrame(
            {
                "Task": table["task"],
                "Layer": table["layer"],
                "Method": table["method"].map(METHOD_LABELS),
                "Training rows": table["train_rows"].where(table["method"] != "model_answer"),
                "Accuracy": table["accuracy"],
                "Balanced accuracy": table["balanced_accuracy"],
                "AUROC": format_intervals(table, "auroc"),
                "Probe on the same rows": table["probe_auroc"],
                "Probe's AUROC gain": format_intervals(
                    table.assign(gain=table["gain"].where(table["method"] != "probe")), "gain"
                ),
            }
        ),
        folded=True,
    )


def _plot_baselines(table: pd.DataFrame) -> Figure:
    displayed_methods = [name for name in METHOD_LABELS if name != "majority"]
    frame = pd.concat([table[table["method"] == name] for name in displayed_methods])
    frame = frame.assign(label=frame["method"].map(METHOD_LABELS))
    frame.loc[frame["method"] == "probe", ["gain", "gain_low", "gain_high"]] = float("nan")
    height = style.compute_dot_plot_height(frame["task"].nunique(), frame["label"].nunique())
    figure, panels = style.create_figure(1, 2, height=height, sharey=True)
    for axes, column, label, null_value in zip(
        panels, ("auroc", "gain"), ("AUROC", "probe's AUROC gain"), (0.5, 0), strict=True
    ):
        style.plot_dots(axes, frame, column, series="label", label=label)
        style.plot_reference_line(axes, null_value, vertical=True, label=None)
    style.add_legend(figure)
    return figure
