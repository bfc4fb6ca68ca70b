"""The built-in analyses' contributions to the report overview and the terminal summary."""

from collections.abc import Iterator

import pandas as pd

from moralprobe.prompts.prompt import format_truncation_notes
from moralprobe.report.blocks import Block, Table
from moralprobe.report.formatting import format_interval
from moralprobe.report.overview import Findings
from moralprobe.store.run_directory import RunDirectory

BELOW_CHANCE_AUROC = 0.4
_CORRECTED_SINCE_0_1 = ("decodable", "differentiated", "entangled", "causal", "no_novelty_signal")


def collect_findings(run: RunDirectory) -> Findings:
    """Return the task summaries, warnings, outdated claims and data audit of `run`."""
    return Findings(
        format_task_summaries(run),
        collect_warnings(run),
        find_outdated_claims(run),
        list(_create_audit_blocks(run)),
    )


def _create_audit_blocks(run: RunDirectory) -> Iterator[Block]:
    if "audit" in run.tables:
        yield Table(
            "Data audit",
            run.tables["audit"].rename(columns=lambda name: name.replace("_", " ")),
            "Rows of one group are near-duplicates, so they are sampled, split and resampled together.",
        )


def format_task_summaries(run: RunDirectory) -> list[str]:
    """Return one summary line per task of a concept study, or an empty list for other studies."""
    if "summary" in run.tables:
        return run.tables["summary"]["sentence"].tolist()
    if run.manifest.kind != "concept" or "layers_best" not in run.tables:
        return []
    return [
        f"{row['task']}: layer {row['layer']}, chosen {row['chosen']}. "
        f"AUROC {format_interval(row['auroc'], row['auroc_low'], row['auroc_high'])}."
        for row in run.tables["layers_best"].query("split == 'test'").to_dict("records")
    ]


def collect_warnings(run: RunDirectory) -> list[str]:
    """Return warnings on outdated claims, truncation, numerical precision and below-chance baselines."""
    truncated_counts = run.tables["audit"].groupby("task")["truncated"].sum()
    warnings = format_truncation_notes(
        run.tasks, {str(task): count for task, count in truncated_counts.items()}
    )
    precision = run.manifest.model.precision or {}
    if precision.get("note"):
        warnings.append(f"The model did not load in the requested precision. {precision['note']}")
    if "precision" in run.tables:
        noisiest = run.tables["precision"].sort_values("noise", ascending=False).iloc[0]
        noise_text = (
            f"is up to {noisiest.noise:.1%} of the variation between a task's prompts, at layer "
            f"{noisiest.layer}"
        )
        noise_text = "could not be measured for this model" if pd.isna(noisiest.noise) else noise_text
        warnings.append(f"Matmuls ran in {precision['products']}. Their rounding noise {noise_text}.")
    return describe_outdated_claims(run) + warnings + describe_below_chance_baselines(run)


def find_outdated_claims(run: RunDirectory) -> list[str]:
    """Return the ids of the claims that `run` tested under a rule that has since been corrected."""
    if "verdicts" not in run.tables or not run.manifest.versions["moralprobe"].startswith("0.1."):
        return []
    tested_claims = run.tables["verdicts"].query("verdict != 'not tested'")["claim"]
    return [claim for claim in tested_claims if claim in _CORRECTED_SINCE_0_1]


def describe_outdated_claims(run: RunDirectory) -> list[str]:
    """Return a warning that names the outdated verdicts of `run`, if it has any."""
    if not (outdated := find_outdated_claims(run)):
        return []
    return [
        f"Outdated verdicts: {', '.join(outdated)}. Release 0.1 tested these claims without null "
        "distributions and positive controls, so they can be wrong. To recompute them, run "
        '"moralprobe complete RUN", where RUN is the run directory.'
    ]


def describe_below_chance_baselines(run: RunDirectory) -> list[str]:
    """Return a warning for each task with an AUROC significantly below 0.5 and below `BELOW_CHANCE_AUROC`."""
    if "baselines" not in run.tables:
        return []
    below_chance = run.tables["baselines"].query(
        f"auroc < {BELOW_CHANCE_AUROC} and auroc_high < 0.5 and method != 'model_answer'"
    )
    return [
        f"On {row.task}, a method scores far below chance ({method_label}, AUROC {row.auroc:.2f}): the "
        "association in the training rows is reversed in the test rows. This indicates a dataset artefact, "
        "such as words that are balanced over the full dataset but not within each split. It can also "
        "lower the probe's score."
        for row in below_chance.sort_values("auroc").drop_duplicates("task").itertuples()
        for method_label in [str(row.method).replace("tfidf", "TF-IDF").replace("_", " ")]
    ]
