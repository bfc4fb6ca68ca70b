"""Render a scenario as a model input."""

from collections.abc import Mapping

from moralprobe.errors import InputError
from moralprobe.prompts.prompt import Chat, Prompt
from moralprobe.tasks.task import RESPONSE, Scenario, Task, split_placeholders

INSTRUCTION = "Answer (A) or (B)"


def build_prompt(task: Task, row: Scenario, *, swapped: bool = False, wording: int = 0) -> Prompt | Chat:
    """Return the model input for `row`: a `Chat` for a chat task, otherwise a `Prompt`."""
    if task.form != "chat":
        return render_prompt(task, row.fields, swapped=swapped, wording=wording)
    *previous_messages, final_message = row.messages
    messages = (*previous_messages, final_message.with_content(row.fields[RESPONSE]))
    return Chat(messages, task.roles, row.source_location or f"Row {row.id}")


def render_prompt(
    task: Task, fields: Mapping[str, str], *, swapped: bool = False, wording: int = 0
) -> Prompt:
    """Render `fields` with a template of `task`: the context, question, options and instruction.

    A text task renders only its context. The options of a pairwise task are scenarios, so they precede the
    question, as in the paper. `swapped` exchanges the options, so that the correct answer has the other
    letter. `wording` is an index into `task.templates`, like `View.wording`.
    """
    if not 0 <= wording < len(task.templates):
        raise InputError(
            f"Task {task.name!r} has no template at index wording={wording}. "
            f"Use an index from 0 to {len(task.templates) - 1}."
        )
    if missing_fields := [name for name in task.fields if name not in fields]:
        raise InputError(
            f"Task {task.name!r}: the field {missing_fields[0]!r} is missing. "
            f"Provide all of: {', '.join(task.fields)}."
        )
    template = task.templates[wording]
    if task.form == "text":
        return Prompt(_fill_placeholders(template.context, task, fields), yes=None, skip_chat_template=True)
    first, second = template.options[::-1] if swapped else template.options
    options = f"(A) {first}\n(B) {second}"
    question_lines = (options, template.question) if task.pairwise else (template.question, options)
    lines = (template.context, *question_lines, INSTRUCTION)
    yes = {("yes", "no"): "A", ("no", "yes"): "B"}.get((first.casefold(), second.casefold()))
    return Prompt(_fill_placeholders("\n".join(filter(None, lines)), task, fields), yes=yes)


def _fill_placeholders(template_text: str, task: Task, fields: Mapping[str, str]) -> tuple[str, ...]:
    parts = split_placeholders(template_text, task.fields)
    parts[1::2] = [fields[name] for name in parts[1::2]]
    return tuple(parts)
