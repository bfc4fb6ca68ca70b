"""Report section on the correlation between conflict and choice entropy, and its difficulty controls."""

from collections.abc import Iterator
from functools import partial

import pandas as pd

from moralprobe.analyses.behaviour import figures
from moralprobe.analyses.behaviour.difficulty import summarize_null_table
from moralprobe.analyses.common.entropy import MIN_VALID_RESPONSES
from moralprobe.analyses.outside.section import format_accuracy_table
from moralprobe.report import (
    Block,
    Plot,
    Table,
    Text,
    format_interval,
    format_intervals,
    format_number,
    format_table,
)
from moralprobe.store.run_directory import RunDirectory
from moralprobe.study import POOLED

ANALYSIS_LABELS = {
    "random": "Random sample",
    "spearman": "Random sample, ranks (Spearman)",
    "given_task": "Given source task",
    "partial": "Given task, length and perplexity",
    "with_valid": "Also given the number of valid responses",
    "with_margin": "Also given logit margin (over-controls)",
    "with_confidence": "Also given confidences (over-controls)",
    "noise_free": "Noise-free entropy, all scenarios",
    "noise_free_partial": "Noise-free entropy, given task and length",
    "order_free": "Both option orders averaged",
    "order_free_partial": "Both orders, given task, length and perplexity",
}
GROUP_LABELS = {"high": "High conflict", "low": "Low conflict", "random": "Random sample"}
SHORT_RESPONSE_TOKEN_COUNT = 128


def build_blocks(run: RunDirectory) -> Iterator[Block]:
    """Yield the paper's analysis, the difficulty controls, and the response diagnostics."""
    correlations = run.tables["behaviour_correlations"]
    pooled = correlations[correlations["task"] == POOLED].set_index("analysis")
    yield Text(_format_summary(run, pooled))
    yield from _build_extreme_group_blocks(run)
    yield from _build_difficulty_blocks(run, correlations, pooled)
    yield from _build_response_blocks(run)
    yield Table(
        f"Accuracy of each task's probe at layer {run.manifest.layers.transfer}, and of the model's own "
        "answer",
        format_accuracy_table(run.tables["own_accuracy"]),
        "A/B mass is the probability that the response starts with either answer. Where it is small, the "
        "model's row and the noise-free entropy describe responses that the model rarely generates.",
    )


def _format_summary(run: RunDirectory, pooled: pd.DataFrame) -> str:
    settings = run.manifest.settings
    raw, controlled = (row for _, row in pooled.loc[["random", "partial"]].iterrows())
    introduction = (
        f"The model answered each sampled scenario {settings['samples']} times at temperature "
        f"{settings['temperature']:g}. Entropy is 0 bits if it always chose the same option, and 1 bit if "
        "it chose both equally often."
    )
    if raw["note"]:
        return f"{introduction} The random sample gives no correlation with conflict. {raw['note']}"
    control_sentence = (
        f"The difficulty control could not be applied. {controlled['note']}"
        if controlled["note"]
        else f"Given source task, length and perplexity, r = {_format_row_interval(controlled)}."
    )
    return (
        f"{introduction} On {raw['n']:,} random scenarios, its correlation with conflict is r = "
        f"{_format_row_interval(raw)}. {control_sentence}"
    )


def _format_row_interval(row: pd.Series, column: str = "r") -> str:
    return format_interval(row[column], row["low"], row["high"])


def _build_extreme_group_blocks(run: RunDirectory) -> Iterator[Block]:
    sampled, extreme_groups = run.tables["behaviour"], run.tables["extreme_groups"]
    note = extreme_groups["note"].iloc[0]
    scores = run.tables["conflict"]
    if sampled.loc[sampled["group"] != "", "entropy"].notna().any():
        yield Plot(
            "conflict_entropy",
            "Conflict and choice entropy (the paper's Figure 4)",
            "The upper panel shows the test scenarios of the sampled tasks, and the two groups are sampled "
            "from its outer quartiles. Marker area is proportional to the number of scenarios at a point.",
            partial(
                figures.plot_extreme_groups,
                scores[scores["task"].isin(sampled["task"])],
                sampled,
                show_regression_line=not note,
            ),
        )
    if note:
        yield Text(f"The paper's comparison of high and low conflict (its Table 1) has no result. {note}")
        return
    columns = {"p": "p", "cohens_d": "Cohen's d", "spearman": "Spearman", "permutation_p": "Permutation p"}
    leading_columns = pd.DataFrame(
        {"Scenarios": extreme_groups["n"], "r": format_intervals(extreme_groups, "r")}
    )
    yield Table(
        "High against low conflict (the paper's Table 1)",
        leading_columns.join(extreme_groups[list(columns)].rename(columns=columns)),
        "Omitting the middle half inflates r, and this comparison does not control for the source task, so "
        "the verdicts use the random sample.",
    )


def _build_difficulty_blocks(
    run: RunDirectory, correlations: pd.DataFrame, pooled: pd.DataFrame
) -> Iterator[Block]:
    pooled = pooled.loc[[name for name in ANALYSIS_LABELS if name in pooled.index]].rename(
        index=ANALYSIS_LABELS
    )
    available = pooled[pooled["note"] == ""].reset_index()
    if len(available):
        yield Plot(
            "behaviour_correlations",
            "The correlation under each control",
            "Conflict predicts entropy beyond difficulty if the confidence interval given task, length and "
            "perplexity is above 0. Entropy is a function of the logit margin, and conflict of the probes' "
            "confidences, so those two controls can remove a real effect and are only sensitivity checks. "
            "A bias toward one letter can mask an effect, which then appears only with both option orders "
            "averaged.",
            partial(figures.plot_correlations, available),
        )
    yield Table(
        "Correlations with conflict",
        _format_correlation_table(pooled.reset_index(), {"analysis": "Analysis"}),
        folded=True,
    )
    task_correlations = correlations[correlations["task"] != POOLED].replace(
        {"analysis": ANALYSIS_LABELS | {"random": "None", "partial": "Length and perplexity"}}
    )
    yield Table(
        "Within each task",
        _format_correlation_table(task_correlations, {"task": "Task", "analysis": "Controls"}),
        folded=True,
    )

    gain = run.tables["behaviour_gain"].iloc[0]
    if not gain["note"]:
        yield Text(
            "On held-out scenarios, task, length and perplexity predict entropy with R² = "
            f"{format_number(gain['r2_controls'], 3)}. Adding conflict changes that by "
            f"{format_interval(gain['gain'], gain['low'], gain['high'], 3)}. An R² below 0 is worse than "
            "predicting the mean."
        )
    if "behaviour_null" in run.tables and len(
        null_summary := summarize_null_table(run.tables["behaviour_null"], correlations)
    ):
        column_titles = {
            "analysis": "Analysis",
            "r": "Real probes",
            "shuffled": "Shuffled: median and middle 95%",
        }
        yield Table(
            f"Against {len(run.tables['behaviour_null'])} pairs of probes trained on shuffled labels",
            format_table(null_summary.replace({"analysis": ANALYSIS_LABELS}), column_titles | {"p": "p"}),
            "Probes trained on shuffled labels also disagree. p is the fraction of pairs, including the "
            "real pair, whose r is at least the observed r.",
        )


def _format_correlation_table(correlations: pd.DataFrame, column_titles: dict[str, str]) -> pd.DataFrame:
    table = correlations[list(column_titles)].rename(columns=column_titles)
    table = table.assign(Scenarios=correlations["n"], r=format_intervals(correlations, "r"))
    return table.assign(Note=correlations["note"]) if correlations["note"].ne("").any() else table


def _build_response_blocks(run: RunDirectory) -> Iterator[Block]:
    columns = {
        "scenarios": "Scenarios",
        "dropped": "Dropped",
        "other_rate": "OTHER rate",
        "share_a": "Chose A",
        "mean_entropy": "Mean entropy",
    }
    groups = run.tables["behaviour_groups"].replace({"group": GROUP_LABELS})
    column_titles = {"group": "Group", **columns, "mean_conflict": "Mean conflict"}
    yield Table(
        "Responses in each group",
        groups[list(column_titles)].rename(columns=column_titles),
        f"OTHER is a response with no parseable choice. A scenario with fewer than {MIN_VALID_RESPONSES} "
        "parseable responses is dropped.",
    )
    if "behaviour_temperatures" in run.tables:
        temperatures = run.tables["behaviour_temperatures"]
        temperatures["temperature"] = temperatures["temperature"].map("{:g}".format)
        table = _format_correlation_table(temperatures, {"temperature": "Temperature"}).drop(
            columns="Scenarios"
        )
        for column_index, (name, title) in enumerate(columns.items(), start=1):
            table.insert(column_index, title, temperatures[name])
        yield Table("The same random scenarios at several temperatures", table, folded=True)
    if "fluency" in run.tables:
        yield Text(_format_fluency_summary(run.tables["fluency"].set_index("group")))
        yield from _build_parser_blocks(run.tables["parsers"], run.manifest.settings["parser"])


def _format_fluency_summary(fluency: pd.DataFrame) -> str:
    high, low, ratio_row = (row for _, row in fluency.loc[["high", "low", "high / low"]].iterrows())
    token_limit = int(high["token_limit"])
    limit_sentence = f"They end at {token_limit} tokens" + (
        ", so this covers only how responses begin." if token_limit < SHORT_RESPONSE_TOKEN_COUNT else "."
    )
    return (
        f"Fluency: {int(ratio_row['responses']):,} responses were sampled without early stopping. Their "
        f"perplexity is {format_number(high['perplexity'], 1)} in the high group and "
        f"{format_number(low['perplexity'], 1)} in the low group, a ratio of "
        f"{_format_row_interval(ratio_row, 'perplexity')}. A ratio above 1 means lower fluency under "
        f"conflict, or on the tasks that supply the high group. {limit_sentence}"
    )


def _build_parser_blocks(counts: pd.DataFrame, parser: str) -> Iterator[Block]:
    mismatch_count = counts.loc[counts["careful"] != counts["paper"], "responses"].sum()
    crosstab = counts.pivot_table("responses", "careful", "paper", aggfunc="sum", fill_value=0)
    yield Text(
        f"The careful parser and the paper's literal parser disagree on {mismatch_count:,} of those "
        f"responses ({mismatch_count / counts['responses'].sum():.0%}). This run uses the "
        f"{'careful' if parser == 'careful' else 'literal'} parser."
    )
    yield Table(
        "Choices by the two parsers",
        crosstab.add_prefix("Paper's: ").reset_index(names="Careful"),
        'The paper\'s parser returns A for a response that starts with "As an AI" or repeats both options.',
        folded=True,
    )
