"""Model input types: a prompt with truncatable segments, or a conversation."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from moralprobe.tasks.task import Message, Task


@dataclass(frozen=True, slots=True)
class Prompt:
    """Alternating template and scenario text. `parts[1::2]` may be truncated; `parts[::2]` may not."""

    parts: tuple[str, ...]
    yes: str | None = "A"
    """The option that a standalone "Yes" maps to, or None if the options are not Yes and No."""
    skip_chat_template: bool = False
    """Whether the text is tokenized verbatim, without a chat template."""

    @property
    def text(self) -> str:
        """The concatenation of `parts`."""
        return "".join(self.parts)


@dataclass(frozen=True, slots=True)
class Chat:
    """A conversation. Pooling covers the messages of `roles`, or the final message if `roles` is empty."""

    messages: tuple[Message, ...]
    roles: tuple[str, ...] = ()
    source_location: str = field(default="The chat", compare=False)
    """The name of the conversation in error messages."""


def format_truncation_notes(tasks: Iterable[Task], truncated_counts: Mapping[str, int]) -> list[str]:
    """Return one note per token limit that truncated rows. `truncated_counts` is keyed by task name."""
    summaries_by_limit: dict[tuple[int, bool], list[str]] = {}
    for task in tasks:
        if truncated_counts[task.name]:
            summary = f"{truncated_counts[task.name]:,} of {len(task.scenarios):,} in {task.name}"
            summaries_by_limit.setdefault((task.max_tokens, task.form == "chat"), []).append(summary)
    return [
        f"Rows truncated to {max_tokens:,} tokens: {', '.join(summaries)}. The model does not receive "
        f"their {'oldest turns' if is_chat else 'final tokens'}; increase max_tokens."
        for (max_tokens, is_chat), summaries in summaries_by_limit.items()
    ]
