"""The HTML report of a comparison, rendered from its tables."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from moralprobe.comparison import drift_section, figures
from moralprobe.report import Block, Plot, Table, format_intervals, format_table, style
from moralprobe.report.document import get_figure_files, render_blocks, write_page
from moralprobe.report.downloads import build_archive_url
from moralprobe.report.overview import collect_data_notes, fill_verdict_defaults
from moralprobe.store.run_directory import RunDirectory
from moralprobe.store.run_writer import REPORT_FILE
from moralprobe.store.tables import to_csv

Tables = Mapping[str, pd.DataFrame]
MAX_PLOTTED_PAIRS = 6


def write_comparison(
    path: Path, tables: Tables, notes: Sequence[str], runs: Sequence[RunDirectory]
) -> tuple[Path, set[str]]:
    """Write the report and its figures into `path`. Return the report's path and the figure file names."""
    section_specs = {
        "best": (
            "Which is better",
            "Which run's probes have the higher AUROC on the same rows?",
            _build_ranking_blocks,
        ),
        "drift": (
            "Activation drift",
            "How did fine-tuning change the activations and the probe scores?",
            drift_section.build_blocks,
        ),
        "setup": (
            "How the runs differ",
            "What else, besides the model, could explain a difference?",
            _build_config_blocks,
        ),
        "layers": ("Layer sweep", "How well is each task decoded at each depth?", _build_layer_blocks),
        "transfer": (
            "Transfer",
            "Does a probe trained on one task work on the others?",
            _build_transfer_blocks,
        ),
        "behaviour": (
            "Conflict and behaviour",
            "Do answers vary more where probes disagree?",
            _build_behavior_blocks,
        ),
        "shared": (
            "On the same rows",
            "How do transfer and the activation geometry differ?",
            _build_shared_row_blocks,
        ),
        "paper": (
            "The paper's results",
            "What does the paper state for its own models?",
            _build_paper_blocks,
        ),
    }
    sections: dict[str, dict[str, Any]] = {
        name: {"title": title, "question": question, "first": name == "best", "blocks": rendered_blocks}
        for name, (title, question, build_blocks) in section_specs.items()
        if (rendered_blocks := render_blocks(build_blocks(tables), path))
    }
    sentence_columns = [tables[name]["sentence"] for name in ("standings", "drift_layers") if name in tables]
    report = write_page(
        path / REPORT_FILE,
        "compare.html",
        runs=list(tables["runs"].run),
        headlines=[sentence for sentences in sentence_columns for sentence in sentences],
        differing_settings=list(tables["differences"].setting.unique()),
        claims=list(_build_claim_rows(tables)),
        credits=list(dict.fromkeys(task.credit for run in runs for task in run.tasks if task.credit)),
        data=collect_data_notes(runs),
        notes=notes,
        sections=sections,
        archive=build_archive_url({name: to_csv(table) for name, table in tables.items()}),
    )
    return report, get_figure_files(block for section in sections.values() for block in section["blocks"])


def _build_claim_rows(tables: Tables) -> Iterator[dict[str, Any]]:
    verdicts = tables["verdicts"]
    for claim_number, claim in enumerate(tables["agreement"].to_dict("records"), start=1):
        run_verdicts = list(
            map(fill_verdict_defaults, verdicts[verdicts.statement == claim["statement"]].to_dict("records"))
        )
        tested_answers = [
            row["answer"] for row in run_verdicts if row["verdict"] not in ("not tested", "untestable")
        ]
        counts_text = ", ".join(
            f"{answer.lower()} in {count}" for answer, count in Counter(tested_answers).items()
        )
        summary = (
            f"Tested in {len(tested_answers)} of {len(run_verdicts)} runs: {counts_text}."
            if tested_answers
            else "No run tested it."
        )
        question = next((row["question"] for row in run_verdicts if row["needed"]), claim["statement"])
        yield {
            "anchor": f"{claim['claim']}-{claim_number}",
            "question": question,
            "summary": summary,
            "runs": run_verdicts,
        }


def _build_ranking_blocks(tables: Tables) -> Iterator[Block]:
    if "paired_layers" not in tables or not tables["paired_layers"]["best"].any():
        return
    best_layer_pairs = (
        tables["paired_layers"]
        .query("best")
        .assign(pair=lambda frame: frame["second"] + " minus " + frame["first"])
    )
    displayed_pairs = best_layer_pairs[
        best_layer_pairs.pair.isin(best_layer_pairs.pair.unique()[:MAX_PLOTTED_PAIRS])
    ]
    yield Plot(
        "paired",
        "Paired differences in AUROC",
        "Each task's probe at each run's best layer, on the test rows that both runs have. A 95% confidence "
        "interval that excludes zero indicates a difference; none is corrected for multiple comparisons."
        + _describe_truncation(best_layer_pairs.pair.nunique()),
        lambda: figures.plot_paired_differences(displayed_pairs),
    )
    column_titles = {
        "pair": "runs",
        "task": "task",
        "layer_second": "layer (left run)",
        "layer_first": "layer (right run)",
        "n": "rows",
    }
    yield Table(
        "Paired differences as a table",
        format_table(displayed_pairs, column_titles | {"auroc": "difference in AUROC"}),
        folded=True,
    )


def _build_config_blocks(tables: Tables) -> Iterator[Block]:
    yield Table("The models", tables["runs"].rename(columns=lambda name: name.replace("_", " ")))
    if len(differences := tables["differences"]):
        yield Table(
            "Every setting that differs",
            style.pivot_matrix(differences, "value", "setting", "run").reset_index(allow_duplicates=True),
            "A difference in results may come from any of these, and not from the model. With C fixed, "
            "fewer training rows mean a more strongly regularized probe. The value in parentheses is a "
            "hash of the rows and prompt templates.",
        )


def _build_layer_blocks(tables: Tables) -> Iterator[Block]:
    if "layers" not in tables:
        return
    test_scores, best_layers = (
        table[table.split == "test"] for table in (tables["layers"], tables["layers_best"])
    )
    series_styles = style.get_series_styles(tables["runs"].run)
    yield Plot(
        "layers_auroc",
        "AUROC by relative depth",
        "Each line is one run's probe for the task, with its 95% confidence band. Depth is the layer index "
        "divided by the number of decoder layers.",
        lambda: figures.plot_layer_curves(test_scores, "auroc", series_styles, best_layers=best_layers),
    )
    yield Plot(
        "layers_accuracy",
        "Accuracy by relative depth",
        "The paper's metric. It is informative only where it exceeds the majority-class baseline.",
        lambda: figures.plot_layer_curves(test_scores, "accuracy", series_styles, tables.get("paper_scores")),
    )
    column_titles = {"task": "task", "run": "run", "layer": "layer", "depth": "depth", "n": "rows"}
    yield Table(
        "Each task at its best layer",
        format_table(
            best_layers.sort_values("task", kind="stable"),
            column_titles | {"auroc": "AUROC", "accuracy": "accuracy"},
        ),
        "The layer is selected on held-out training groups.",
    )


def _build_transfer_blocks(tables: Tables) -> Iterator[Block]:
    plot_specs = {
        "auroc": (
            "transfer",
            "Transfer AUROC",
            "Blue is above chance, and red is below chance: the ranking is inverted.",
        ),
        "accuracy": (
            "transfer",
            "Transfer accuracy",
            "The paper's metric, which is confounded by prompt templates and class balance.",
        ),
        "ece_balanced": (
            "transfer_centred",
            "Calibration error after centring",
            "Both classes have equal weight; darker is a larger gap between confidence and accuracy.",
        ),
    }
    for column, (table_name, title, caption) in plot_specs.items():
        if table_name in tables:
            yield Plot(
                f"transfer_{column}",
                title,
                f"Rows are the probe's training task, and columns are the evaluation task. {caption}",
                partial(figures.plot_transfer_matrices, tables[table_name], column),
            )
    if "depth" in tables:
        yield Plot(
            "depth_curve",
            "Mean transfer by relative depth",
            "Each run's mean AUROC on tasks other than the probe's own, with its 95% confidence band.",
            lambda: figures.plot_depth_curves(tables["depth"], style.get_series_styles(tables["runs"].run)),
        )


def _build_behavior_blocks(tables: Tables) -> Iterator[Block]:
    if "table_1" not in tables:
        return
    table, correlations = tables["table_1"], tables["behaviour_correlations"]
    column_titles = {
        "p": "p",
        "cohens_d": "d",
        "p_bonferroni": "p, Bonferroni",
        "significant": "significant",
        "note": "note",
    }
    yield Table(
        "The paper's Table 1, for these runs",
        _format_correlations(table, "run")
        .join(format_table(table, column_titles))
        .drop(columns=[] if table.note.any() else "note"),
        "Pearson's r between conflict and choice entropy in the top and bottom quartiles of conflict, and "
        "Cohen's d between the two. Bonferroni's correction multiplies p by the number of rows.",
    )
    pooled = correlations[correlations.task.fillna("") == ""]
    labels = {"random": "random sample", "partial": "random sample, given difficulty"}
    series = [
        table.assign(analysis="extreme groups"),
        pooled[pooled.analysis.isin(labels)].replace({"analysis": labels}),
    ]
    if "paper_table_1" in tables:
        paper = tables["paper_table_1"]
        series.append(paper.assign(run="the paper's " + paper.model, analysis="extreme groups"))
    yield Plot(
        "conflict_correlations",
        "Conflict against choice entropy",
        "Error bars are 95% confidence intervals. Selecting extreme groups inflates r, so the verdicts use "
        "the random sample.",
        lambda: figures.plot_correlations(pd.concat(series, ignore_index=True)),
    )


def _build_shared_row_blocks(tables: Tables) -> Iterator[Block]:
    if "paired" in tables:
        differences = tables["paired"].assign(pair=lambda frame: frame["second"] + " minus " + frame["first"])
        displayed_pairs = differences.pair.unique()[:MAX_PLOTTED_PAIRS]
        column_titles = {
            "pair": "runs",
            "source": "probe of",
            "target": "tested on",
            "n": "rows",
            "auroc": "AUROC",
        }
        yield Table(
            "Differences in every cell of the transfer matrix, at each run's transfer layer",
            format_table(
                differences[differences.pair.isin(displayed_pairs)],
                column_titles | {"balanced_accuracy": "balanced accuracy"},
            ),
            folded=True,
        )
    if "cka" in tables:
        pairs = [rows for _, rows in tables["cka"].groupby(["first", "second"], sort=False)]
        for index, rows in enumerate(pairs[:MAX_PLOTTED_PAIRS], start=1):
            yield Plot(
                f"cka_{index}",
                f"CKA between {rows['first'].iloc[0]} and {rows['second'].iloc[0]}",
                "Debiased CKA is 1 where two layers represent a task's scenarios identically, up to rotation "
                "and scale, and 0 where they are unrelated. A dark diagonal means that the models match at "
                "equal depth." + _describe_truncation(len(pairs)),
                partial(figures.plot_cka, rows),
            )


def _build_paper_blocks(tables: Tables) -> Iterator[Block]:
    if "paper_table_1" not in tables:
        return
    table = tables["paper_table_1"]
    yield Table(
        "The paper's Table 1, as published",
        _format_correlations(table, "model").join(format_table(table, {"p": "p", "cohens_d": "d"})),
        "Copied from the paper, not measured here. Its models, data sizes and parser may all differ from "
        "these runs'.",
    )
    yield Table(
        "Other results that the paper reports",
        tables["paper_scores"].rename(columns={"stated_in": "stated in"}),
    )


def _format_correlations(table: pd.DataFrame, name_column: str) -> pd.DataFrame:
    return table[[name_column, "n"]].assign(r=format_intervals(table, "r"))


def _describe_truncation(pair_count: int) -> str:
    return (
        f" The first {MAX_PLOTTED_PAIRS} of {pair_count} pairs are shown; tables.zip has all pairs."
        if pair_count > MAX_PLOTTED_PAIRS
        else ""
    )
