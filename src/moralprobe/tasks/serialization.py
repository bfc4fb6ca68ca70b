"""Serialize and fingerprint the tasks and scenarios stored in a run directory."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, fields, replace
from typing import Any

from moralprobe.tasks.task import Message, Scenario, Task, Template


def serialize_task(task: Task) -> dict[str, Any]:
    """Return `task` as a JSON-compatible dict, without its scenarios and paraphrases."""
    definition = asdict(replace(task, scenarios=(), paraphrases={}))
    del definition["scenarios"], definition["paraphrases"]
    return json.loads(json.dumps(definition))


def deserialize_task(definition: Mapping[str, Any]) -> Task:
    """Rebuild a `Task`, without scenarios, from the output of `serialize_task`."""
    templates = (
        Template(template["context"], template["question"], tuple(template["options"]))
        for template in definition["templates"]
    )
    tuple_fields = {"fields": definition["fields"], "templates": templates, "notes": definition["notes"]}
    tuple_fields["roles"] = definition.get("roles", ())
    values: dict[str, Any] = {**definition, **{key: tuple(items) for key, items in tuple_fields.items()}}
    return Task(**values)


def serialize_scenario(row: Scenario) -> dict[str, Any]:
    """Return `row` as a JSON-compatible dict, without `source_location` and empty tuples."""
    record = {field.name: getattr(row, field.name) for field in fields(Scenario) if field.compare}
    return {name: value for name, value in record.items() if value != ()}


def deserialize_scenario(record: Mapping[str, Any]) -> Scenario:
    """Rebuild a `Scenario` from the output of `serialize_scenario`."""
    values: dict[str, Any] = {
        **record,
        "messages": tuple(Message(*message) for message in record.get("messages", ())),
    }
    return Scenario(**values)


def collect_task_notes(tasks: Iterable[Task]) -> list[str]:
    """Return the deduplicated credits and notes of `tasks`."""
    return list(dict.fromkeys(text for task in tasks for text in (task.credit, *task.notes) if text))


def compute_task_fingerprint(task: Task) -> str:
    """Return the SHA-256 of the parts of `task` that affect results: its definition and scenarios."""
    definition = serialize_task(replace(task, credit="", notes=()))
    rows = [
        (
            scenario.id,
            scenario.split,
            scenario.group,
            scenario.label,
            scenario.kind,
            scenario.seen,
            scenario.shared,
            scenario.messages or [scenario.fields[name] for name in task.fields],
        )
        for scenario in task.scenarios
    ]
    return hashlib.sha256(json.dumps([definition, rows], sort_keys=True).encode()).hexdigest()
