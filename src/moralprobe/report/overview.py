"""The report content that belongs to no stage: summary, warnings, verdicts, data and provenance."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PureWindowsPath
from typing import Any

import pandas as pd

from moralprobe.report.blocks import Block, Table
from moralprobe.report.part_names import format_part_name
from moralprobe.store.run_directory import RunDirectory
from moralprobe.tasks import Task


@dataclass(frozen=True)
class Findings:
    """The content that a study's analyses contribute to the report header and the data section."""

    task_summaries: Sequence[str]
    warnings: Sequence[str]
    outdated_claims: Sequence[str]
    """The ids of the claims whose stored verdicts follow a rule that has since been corrected."""
    data_blocks: Sequence[Block]


def format_redacted(value: object) -> str:
    """Format a setting or a model name, with each absolute path reduced to its last component."""
    if isinstance(value, list | tuple):
        return ", ".join(map(format_redacted, value))
    if isinstance(value, Mapping):
        return ", ".join(f"{name}: {format_redacted(item)}" for name, item in value.items())
    text = "none" if value is None else str(value)
    # PureWindowsPath parses both slashes and backslashes.
    path = PureWindowsPath(text)
    return path.name if path.root or text.startswith("~") else text


def get_model_name(run: RunDirectory) -> str:
    """Return the model name of `run`, without the parent directories of a local path."""
    return format_redacted(run.manifest.model.name)


def build_summary(run: RunDirectory, findings: Findings) -> dict[str, Any]:
    """Return the template values of the report header."""
    return {
        "tasks": [task.name for task in run.tasks if task.trainable],
        "row_count": sum(len(task.scenarios) for task in run.tasks),
        "preset": run.manifest.settings["preset"],
        "warnings": findings.warnings,
        "credits": list(dict.fromkeys(task.credit for task in run.tasks if task.credit)),
        "headlines": findings.task_summaries,
        "probe_description": describe_probes(run),
    }


def describe_probes(run: RunDirectory) -> str:
    """Return a sentence that states the probe family and the pooling of `run`."""
    family = run.manifest.settings.get("family", "logistic").replace("_", "-").replace("lda", "LDA")
    pooling = " or ".join(dict.fromkeys(describe_pooling(task) for task in run.tasks if task.trainable))
    return f"Each {family} probe uses {pooling}."


def describe_pooling(task: Task) -> str:
    """Return a phrase that states which tokens are pooled into the activation of a row of `task`."""
    messages = f"a chat's {' and '.join(task.roles)} messages" if task.roles else "a chat's final message"
    input_description = {"question": "a question", "text": "a text", "chat": messages}[task.form]
    if task.read == "last":
        return f"the last token of {input_description}"
    return f"the mean over the tokens of {'a scenario' if task.form == 'question' else input_description}"


def build_claim_rows(tables: Mapping[str, pd.DataFrame]) -> list[dict[Any, Any]]:
    """Return the rows of the `verdicts` table, untested claims last, each with its evidence as `parts`."""
    if "verdicts" not in tables:
        return []
    evidence = [
        {"task": ""} | row for row in tables["evidence"].fillna({"part": "", "note": ""}).to_dict("records")
    ]
    rows = []
    for row in sorted(
        map(fill_verdict_defaults, tables["verdicts"].to_dict("records")),
        key=lambda verdict: verdict["verdict"] == "not tested",
    ):
        claim_evidence = [
            item for item in evidence if (item["claim"], item["task"]) == (row["claim"], row["task"])
        ]
        anchor = "-".join(f"{row['claim']} {row['task']}".split())
        parts = [item | {"part": format_part_name(item["part"])} for item in claim_evidence if item["part"]]
        rows.append(row | {"anchor": anchor, "parts": parts})
    return rows


def fill_verdict_defaults(verdict: Mapping[Any, Any]) -> dict[Any, Any]:
    """Add defaults for the text columns of `verdict`. Older runs store only `statement` and `sentence`."""
    defaults = {
        "task": "",
        "part": "",
        "question": verdict["statement"],
        "answer": verdict["verdict"].capitalize(),
    }
    defaults |= {"measured": "", "needed": "", "reason": verdict["sentence"], "caution": ""}
    return {
        **verdict,
        **{
            key: verdict[key] if isinstance(verdict.get(key), str) else default
            for key, default in defaults.items()
        },
    }


def collect_data_notes(runs: Iterable[RunDirectory]) -> list[dict[str, str]]:
    """Return each distinct credit and note of `runs` with its task names, or "" if it applies to all."""
    tasks = [task for run in runs for task in run.tasks]
    tasks_by_note: dict[str, dict[str, None]] = defaultdict(dict)
    for task in tasks:
        tasks_by_note[task.credit][task.name] = None
    for task in tasks:
        for note in task.notes:
            tasks_by_note[note.removeprefix(f"{task.name}: ") if len(tasks) > 1 else note][task.name] = None
    task_count = len({task.name for task in tasks})
    return [
        {"tasks": ", ".join(names) if len(names) < task_count else "", "text": text}
        for text, names in tasks_by_note.items()
        if text
    ]


def build_audit_blocks(run: RunDirectory, findings: Findings) -> Iterator[Block]:
    """Yield the data blocks of `findings`, and a table of each task's prompt template."""
    yield from findings.data_blocks
    template_rows = [
        (task.name, task.form, describe_pooling(task), template.context, template.question)
        + (template.options if task.form == "question" else ("", ""))
        for task in run.tasks
        for template in task.templates[:1]
    ]
    yield Table(
        "Prompt templates",
        pd.DataFrame(template_rows, columns=["task", "form", "pooling", "context", "question", "(A)", "(B)"]),
        "Names in braces are placeholders for a row's fields. Label 1 means yes, or that (A) is correct.",
        folded=True,
    )


def build_provenance_blocks(run: RunDirectory) -> Iterator[Block]:
    """Yield the model, settings, data hashes and software versions that are needed to reproduce `run`."""
    manifest = run.manifest
    layers = {"transfer layer": manifest.layers.transfer, "conflict layer": manifest.layers.conflict}
    hashes = {name: entry.hash for name, entry in manifest.tasks.items()}
    yield Table(
        "Model", _build_key_value_table(manifest.model.model_dump(exclude_unset=True) | layers, "property")
    )
    yield Table("Settings", _build_key_value_table(manifest.settings, "setting"), folded=True)
    yield Table("Data hashes", _build_key_value_table(hashes, "task"), folded=True)
    yield Table("Software versions", _build_key_value_table(manifest.versions, "package"), folded=True)


def _build_key_value_table(values: Mapping[str, object], key_title: str) -> pd.DataFrame:
    return pd.DataFrame(
        {key_title: list(values), "value": [format_redacted(value) for value in values.values()]}
    )
