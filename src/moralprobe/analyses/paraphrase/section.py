"""Report section for robustness to paraphrases and template variants."""

from collections.abc import Iterator
from functools import partial

import pandas as pd
from matplotlib.figure import Figure

from moralprobe.analyses.paraphrase.method import MIN_WORD_CHANGE, MODEL, PROBE, TFIDF
from moralprobe.report import Block, Plot, Table, Text, format_intervals, style
from moralprobe.store.run_directory import RunDirectory

PREDICTOR_LABELS = {PROBE: "probe", MODEL: "model's answer", TFIDF: "TF-IDF"}
COUNT_TITLES = {
    "task": "Task",
    "origin": "Source",
    "texts": "Texts",
    "malformed": "Malformed",
    "same_words": "Same words",
    "meaning_changed": "Meaning changed",
    "kept": "Accepted",
    "word_change": "Words changed",
    "kept_rows": "Scenarios",
}
EXAMPLES_PER_TASK, MAX_EXAMPLE_LENGTH = 2, 300


def build_blocks(run: RunDirectory) -> Iterator[Block]:
    """Yield paraphrase agreement, filter counts and examples, and agreement across template variants."""
    counts = run.tables["paraphrase_counts"]
    yield Text(
        f"{counts['kept'].sum():,} of {counts['texts'].sum():,} paraphrases were accepted, covering "
        f"{counts['kept_rows'].sum():,} test scenarios."
    )
    if "paraphrase" in run.tables:
        table = _load_table_with_layer(run, "paraphrase")
        yield Text(f"The probes use layer {', '.join(map(str, table['layer'].unique()))}.")
        yield Plot(
            "paraphrase",
            "Agreement between originals and paraphrases",
            "A predictor that depends only on meaning has a correlation near 1 and a low flip rate. TF-IDF "
            "shows the agreement due to word overlap alone. A constant predictor has a flip rate of 0.",
            partial(_plot_agreement, table),
        )
        yield Table(
            "Agreement between originals and paraphrases", _format_agreement_table(table), folded=True
        )
    if counts["texts"].any():
        yield Table(
            "Paraphrase filter counts",
            counts[list(COUNT_TITLES)].rename(columns=COUNT_TITLES),
            f"A paraphrase must change {MIN_WORD_CHANGE:.0%} of the words of its text and of its scenario.",
        )
        yield Table(
            "Examples",
            _build_example_table(pd.DataFrame(run.read_records("paraphrases"))),
            "The first accepted paraphrases and the first rejected one of each task.",
        )
    if "wording" in run.tables:
        table = _load_table_with_layer(run, "wording")
        table = table.assign(task=table["task"] + " #" + table["wording"].astype(str))
        yield Plot(
            "wording",
            "Agreement across template variants",
            "Each task's template variants are numbered from 1. A high flip rate with a high correlation "
            "means that the template shifted all logits by a similar amount.",
            partial(_plot_agreement, table),
        )
        yield Table("Agreement across template variants", _format_agreement_table(table), folded=True)


def _load_table_with_layer(run: RunDirectory, name: str) -> pd.DataFrame:
    """Return table `name` with a `layer` column. Runs before format 3 omit it and used the transfer layer."""
    table = run.tables[name]
    return table if "layer" in table else table.assign(layer=run.manifest.layers.transfer)


def _format_agreement_table(table: pd.DataFrame) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "Task": table["task"],
            "Layer": table["layer"],
            "Predictor": table["reader"].map(PREDICTOR_LABELS),
            "Rows": table["rows"],
            "Correlation": format_intervals(table, "r"),
            "Flip rate": format_intervals(table, "flip_rate"),
            "Mean shift": table["shift"],
            "AUROC before": table["auroc"],
            "AUROC after": table["reworded_auroc"],
        }
    )


def _build_example_table(records: pd.DataFrame) -> pd.DataFrame:
    """Return each task's first `EXAMPLES_PER_TASK` accepted paraphrases and its first rejected one."""
    accepted_mask = records["outcome"] == "kept"
    examples = pd.concat(
        [
            records[accepted_mask].groupby("task").head(EXAMPLES_PER_TASK),
            records[~accepted_mask].groupby("task").head(1),
        ]
    )
    examples = examples.sort_index()[["task", "original", "paraphrase", "outcome"]]
    truncated = examples.map(
        lambda text: text if len(text) <= MAX_EXAMPLE_LENGTH else text[:MAX_EXAMPLE_LENGTH] + "…"
    )
    return truncated.rename(columns=str.capitalize)


def _plot_agreement(table: pd.DataFrame) -> Figure:
    table = table.assign(reader=table["reader"].map(PREDICTOR_LABELS))
    height = style.compute_dot_plot_height(table["task"].nunique(), table["reader"].nunique())
    figure, (left, right) = style.create_figure(1, 2, height=height, sharey=True)
    for axes, column, label in (
        (left, "r", "correlation of logits"),
        (right, "flip_rate", "flip rate"),
    ):
        style.plot_dots(axes, table, column, series="reader", label=label)
    style.plot_reference_line(left, 0.7, vertical=True, label="0.7")
    left.set_xlim(min(left.get_xlim()[0], 0), 1.03)
    right.set_xlim(-0.03, 1.03)
    style.add_legend(figure)
    return figure
