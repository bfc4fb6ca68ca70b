"""Terminal output: results to stdout, progress to stderr, with control characters escaped and no markup."""

import json
import re
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd

    from moralprobe.study.plan import Plan

CONTROL_CHARACTERS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def escape_terminal_text(text: str) -> str:
    """Return `text` with control characters other than newline replaced by escape sequences."""
    return CONTROL_CHARACTERS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def print_result(text: str = "") -> None:
    """Print `text` to stdout, with control characters escaped."""
    print(escape_terminal_text(text))


def print_status(text: str) -> None:
    """Print `text` to stderr, with control characters escaped."""
    print(escape_terminal_text(text), file=sys.stderr, flush=True)


def print_table(table: "pd.DataFrame") -> None:
    """Print `table` to stdout, with floats rounded to three decimals."""
    print_result(table.to_string(index=False, na_rep="-", float_format="{:.3f}".format))


def format_size(byte_count: int) -> str:
    """Format `byte_count` in decimal units, such as "1.2 GB"."""
    from rich.filesize import decimal

    return decimal(byte_count)


def format_plan(plan: "Plan") -> str:
    """Format `plan` as labeled lines, omitting the empty ones."""
    from moralprobe.api.progress_bars import format_duration

    stage_labels = {
        name: f"{name} ({format_duration(*cost)})" for name, cost in plan.costs.items() if cost[1] >= 5
    }
    min_seconds = sum(cost[0] for cost in plan.costs.values())
    lines = {
        "Model": f"{plan.model}: {plan.blocks} layers, hidden size {plan.width}, "
        f"{plan.dtype} on {plan.device}",
        "Rows": ", ".join(f"{task} {row_count:,}" for task, row_count in plan.rows.items()),
        "Stages": ", ".join(stage_labels.get(name, name) for name in plan.stages) or "nothing to compute",
        "Reused": ", ".join(plan.reused),
        "Replaces": f"{', '.join(plan.replaced)}, after the new results are complete"
        if plan.replaced
        else "",
        "Example": json.dumps(plan.example, ensure_ascii=False) if plan.stages else "",
        "Prompts": f"{plan.new_prompts:,} to compute, {plan.prompts - plan.new_prompts:,} cached"
        if plan.stages
        else "",
        "Tokens": f"{plan.tokens:,}, or {plan.nodes:,} with shared prefixes counted once"
        if plan.tokens
        else "",
        "Disk": f"{format_size(plan.disk_bytes)} more in the cache" if plan.disk_bytes else "",
        "Memory": f"about {format_size(plan.memory_bytes)}" if plan.stages else "",
        "Time": f"roughly {format_duration(min_seconds, plan.seconds)}" if plan.seconds else "",
        "Output": str(plan.out),
    }
    return "\n".join(
        [
            *(f"{name:8} {text}" for name, text in lines.items() if text),
            *(f"Note     {note}" for note in plan.notes),
        ]
    )
