"""Default pooling, roles and token limits for each task form."""

from collections.abc import Sequence
from dataclasses import replace

from moralprobe.errors import InputError
from moralprobe.study.settings import Settings
from moralprobe.tasks import Task

DEFAULT_MAX_TOKENS = {"question": 512, "text": 4096, "chat": 4096}


def apply_input_defaults(tasks: Sequence[Task], settings: Settings, context_length: float) -> list[Task]:
    """Return `tasks` with `read`, `roles` and `max_tokens` resolved from `settings` and `context_length`."""
    if settings.roles and all(task.form != "chat" for task in tasks):
        raise InputError("Setting roles: no task contains conversations. Remove the setting.")
    return [
        replace(
            task,
            read=settings.read or task.read,
            roles=settings.roles if task.form == "chat" else (),
            # Reserve one token of the context for the answer to a question.
            max_tokens=int(
                min(
                    settings.max_tokens or DEFAULT_MAX_TOKENS[task.form],
                    context_length - (task.form == "question"),
                )
            ),
        )
        for task in tasks
    ]
