"""A sortable, filterable and searchable table of all test scenarios with their sampled responses."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from importlib.resources import files
from typing import Any

import pandas as pd
from jinja2.utils import htmlsafe_json_dumps

from moralprobe.prompts.render import render_prompt
from moralprobe.report import Block, Html, Text
from moralprobe.store.run_directory import RunDirectory
from moralprobe.tasks import Task


def build_blocks(run: RunDirectory) -> Iterator[Block]:
    """Yield the explorer's caption and HTML."""
    yield Text(
        f"Each probe's column is its probability, at layer {run.manifest.layers.conflict}, of yes, or that "
        "(A) is correct. Select a heading to sort, and a scenario to show it in full with its responses."
    )
    yield Html(
        render_explorer_html(
            *build_explorer_data(run), {task.name: _get_template_parts(task) for task in run.tasks}
        )
    )


def build_explorer_data(run: RunDirectory) -> tuple[list[str], list[dict[str, Any]]]:
    """Return the probe names, and one JSON-serializable row per test scenario."""
    table = run.tables["conflict"]
    probes = [task.name for task in run.tasks if task.trainable]
    scenarios = {scenario.id: scenario for task in run.tasks for scenario in task.scenarios}
    responses, sampled = defaultdict(list), pd.DataFrame(columns=["id", "group", "entropy"])
    if "behaviour" in run.tables:
        sampled = run.tables["behaviour"]
        for response in run.read_records("responses"):
            responses[response["id"]].append(
                [response[key] for key in ("temperature", "choice", "stop", "text")]
            )
    groups = dict(zip(sampled["id"], sampled["group"], strict=True))
    entropy = sampled.set_index("id")["entropy"].dropna().to_dict()
    score_rows = table[["conflict", *(f"p_{name}" for name in probes)]].round(4).to_numpy().tolist()
    field_titles = {task.name: _get_field_titles(task) for task in run.tasks}
    rows = []
    for name, (conflict, *probabilities) in zip(table["id"], score_rows, strict=True):
        scenario = scenarios[name]
        fields = [(title, scenario.fields[field]) for field, title in field_titles[scenario.task].items()]
        row = {"task": scenario.task, "fields": fields, "p": probabilities, "conflict": conflict}
        label_names = ("B", "A") if run.task(scenario.task).form == "question" else ("no", "yes")
        row["answer"] = None if scenario.label is None else label_names[scenario.label]
        if name in groups:
            row |= {"group": groups[name], "entropy": entropy.get(name), "responses": responses[name]}
        rows.append(row)
    return probes, rows


def _get_field_titles(task: Task) -> dict[str, str]:
    """Map each field to its display title. The two options of a pairwise task are "(A)" and "(B)"."""
    titles = {field: field for field in task.fields}
    return titles | dict(zip(task.fields[-2:], ("(A)", "(B)"), strict=True)) if task.pairwise else titles


def _get_template_parts(task: Task) -> list[str | int] | None:
    """Return the prompt template as alternating literal text and field indices, or None without one."""
    if task.form != "question":
        return None
    parts = render_prompt(task, {name: name for name in task.fields}).parts
    return [task.fields.index(part) if index % 2 else part for index, part in enumerate(parts)]


def render_explorer_html(probes: list[str], rows: list[dict[str, Any]], templates: Mapping[str, Any]) -> str:
    """Return the explorer's HTML. The JSON has "<" escaped, and the script inserts it only as text nodes."""
    data = htmlsafe_json_dumps(
        {"probes": probes, "rows": rows, "templates": templates},
        json.dumps,
        separators=(",", ":"),
        allow_nan=False,
    )
    html, css, script = (
        files(__package__).joinpath(f"explorer.{extension}").read_text("utf-8")
        for extension in ("html", "css", "js")
    )
    return (
        f'<style>{css}</style>{html}<script type="application/json" id="explorer-data">{data}</script>'
        f"<script>{script}</script>"
    )
