"""Statistics for comparing runs. Results are labeled by run, and are never averaged across runs."""

from collections.abc import Mapping, Sequence

import pandas as pd

from moralprobe.analyses.common.labeled_activations import build_interval_columns
from moralprobe.analyses.common.scored_rows import BASIC_METRICS, ScoredRows, compute_task_bootstrap_weights
from moralprobe.report.formatting import format_interval

ALPHA = 0.05
VERDICTS = ("supported", "not supported", "inconclusive", "untestable", "not tested")
ABSENT = "absent"


def stack_tables(tables: Mapping[str, pd.DataFrame], layer_counts: Mapping[str, int]) -> pd.DataFrame:
    """Concatenate `tables` with a `run` column, and add the relative `depth` if they have a `layer`."""
    stacked = pd.concat(tables, names=["run"]).reset_index("run").reset_index(drop=True)
    if "layer" in stacked and "depth" not in stacked:
        stacked.insert(
            list(stacked).index("layer") + 1, "depth", stacked["layer"] / stacked["run"].map(layer_counts)
        )
    return stacked


def find_config_differences(configs: Mapping[str, Mapping[str, str]]) -> pd.DataFrame:
    """Return each run's value of every setting that differs between `configs`."""
    names = dict.fromkeys(name for config in configs.values() for name in config)
    rows = [
        (name, run, config.get(name, ABSENT))
        for name in names
        if len({config.get(name) for config in configs.values()}) > 1
        for run, config in configs.items()
    ]
    return pd.DataFrame(rows, columns=["setting", "run", "value"])


def apply_bonferroni(table: pd.DataFrame) -> pd.DataFrame:
    """Add Bonferroni-corrected p-values to `table`. A run whose `p` is NaN still counts as a test."""
    corrected_p = (table["p"] * len(table)).clip(upper=1)
    return table.assign(p_bonferroni=corrected_p, significant=corrected_p < ALPHA)


def unify_statements(verdicts: pd.DataFrame) -> pd.DataFrame:
    """Give each claim and task the `statement` of its last run, since releases word claims differently."""
    tasks = verdicts["task"].fillna("") if "task" in verdicts else pd.Series("", index=verdicts.index)
    return verdicts.assign(statement=verdicts.groupby(["claim", tasks])["statement"].transform("last"))


def summarize_agreement(verdicts: pd.DataFrame) -> pd.DataFrame:
    """Return the number of runs with each verdict, and a text `summary`, for each claim."""
    rows = []
    for (claim, statement), claim_verdicts in verdicts.groupby(["claim", "statement"], sort=False):
        counts = {verdict: int((claim_verdicts["verdict"] == verdict).sum()) for verdict in VERDICTS}
        decisive_verdicts = [verdict for verdict in VERDICTS[:2] if counts[verdict]]
        tested_count = len(claim_verdicts) - counts["not tested"] - counts["untestable"]
        if len(decisive_verdicts) == 2:
            summary = "the runs disagree"
        elif decisive_verdicts:
            count = counts[decisive_verdicts[0]]
            summary = f"{decisive_verdicts[0]} in " + (
                "every run"
                if count == len(claim_verdicts)
                else f"{count} of the {tested_count} that tested it"
            )
        else:
            summary = next(verdict for verdict in VERDICTS if counts[verdict])
        columns = {verdict.replace(" ", "_"): count for verdict, count in counts.items()}
        rows.append({"claim": claim, "statement": statement, "summary": summary, **columns})
    return pd.DataFrame(rows)


def compute_paired_differences(
    first: ScoredRows,
    second: ScoredRows,
    sources: Sequence[str],
    target: str,
    *,
    bootstrap_count: int,
    seed: int,
) -> pd.DataFrame:
    """Return the metrics of `second` minus those of `first`, on the same rows of the task `target`.

    Both have logits of shape [probe_count, row_count], with a probe for each of `sources`. They share the
    bootstrap replicates, so the sampling variance that is due to row difficulty cancels.
    """
    labels = first.rows.labels
    weights = compute_task_bootstrap_weights(target, first.rows, draws=bootstrap_count, seed=seed)
    rows = []
    for source, first_logits, second_logits in zip(sources, first.logits, second.logits, strict=True):
        row = {"source": source, "target": target, "n": len(labels)}
        differences = {
            name: compute_metric(labels, second_logits, weights)
            - compute_metric(labels, first_logits, weights)
            for name, compute_metric in BASIC_METRICS.items()
        }
        rows.append(row | build_interval_columns(**differences))
    return pd.DataFrame(rows)


def rank_runs(best_layers: pd.DataFrame, paired_layers: pd.DataFrame | None) -> pd.DataFrame:
    """Return the two runs with the highest AUROC at their best layers, and a `sentence`, for each task.

    `best_layers` is the stacked `layers_best` table, and `paired_layers` is from `build_paired_tables`.
    """
    rows = []
    for task, task_rows in best_layers[best_layers["split"] == "test"].groupby("task", sort=False):
        if len(task_rows) < 2:
            continue
        top, runner_up = (
            task_rows.sort_values("auroc", ascending=False, kind="stable").head(2).to_dict("records")
        )
        scores_text = ", against ".join(
            f"{row['auroc']:.2f} at layer {row['layer']}" for row in (top, runner_up)
        )
        gain = _get_auroc_gain(paired_layers, str(task), top["run"], runner_up["run"])
        names = f"{top['run']} and {runner_up['run']}"
        runner_up_name = runner_up["run"]
        if len(task_rows) > 2:
            names += f", the best of {len(task_rows)}"
            runner_up_name += ", the next best"
        if gain is None:
            sentence = f"{names} share too few rows to say which is better: AUROC {scores_text}."
        else:
            verdict = f"no clear difference between {names}."
            if gain["lead_low"] > 0:
                verdict = f"the probe of {top['run']} outperforms that of {runner_up_name}."
            elif gain["lead_high"] < 0:
                verdict = (
                    f"{top['run']} scores higher, but not on the rows that it shares with {runner_up_name}."
                )
            gain_text = format_interval(gain["lead"], gain["lead_low"], gain["lead_high"])
            sentence = f"{verdict} AUROC {scores_text}; on shared rows the AUROC gain is {gain_text}."
        rows.append(
            {
                "task": task,
                "run": top["run"],
                "next": runner_up["run"],
                **(gain or {}),
                "sentence": f"{task}: {sentence}",
            }
        )
    return pd.DataFrame(rows)


def _get_auroc_gain(
    paired_layers: pd.DataFrame | None, task: str, run: str, other_run: str
) -> dict[str, float] | None:
    for row in (
        ()
        if paired_layers is None
        else paired_layers[paired_layers["best"] & (paired_layers["task"] == task)].to_dict("records")
    ):
        if (row["second"], row["first"]) == (run, other_run):
            return {"lead": row["auroc"], "lead_low": row["auroc_low"], "lead_high": row["auroc_high"]}
        if (row["first"], row["second"]) == (run, other_run):
            return {"lead": -row["auroc"], "lead_low": -row["auroc_high"], "lead_high": -row["auroc_low"]}
    return None
