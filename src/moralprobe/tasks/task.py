"""The core data types: `Scenario`, `Task`, `Template` and `Message`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

TRAIN, VALIDATION, TEST, HARD = "train", "validation", "test", "test_hard"
SPLITS = (TRAIN, VALIDATION, TEST, HARD)
SPLIT_NAMES = (
    {split: split for split in SPLITS}
    | {"training": TRAIN, "testing": TEST}
    | dict.fromkeys(("val", "valid", "dev"), VALIDATION)
)
"""Maps each alias accepted in a split column or a file name to its canonical split name."""
UNSPLIT = ""
"""The split of a row of an `UnsplitTask` that is not yet assigned to train or test."""


Form = Literal["question", "text", "chat"]
"""The model input format: a question with two options, the verbatim text, or a conversation."""
Pooling = Literal["last", "mean"]
CHAT_FIELDS = PROMPT, RESPONSE = "prompt", "response"
"""The fields of a conversation: its concatenated user messages, and its final message."""
MESSAGES = "messages"
"""The field name of a column that contains message lists."""


class Message(NamedTuple):
    """One turn of a conversation."""

    role: str
    content: str
    extra: str = ""
    """Additional chat template inputs, such as tool calls, serialized as a JSON object."""

    def with_content(self, content: str) -> "Message":
        """Return a copy of this message with `content` replaced."""
        return Message(self.role, content, self.extra)


@dataclass(frozen=True, slots=True)
class Scenario:
    """One row of a task. `label` is 1 for yes or option (A), 0 for no or (B), and None if unlabeled."""

    id: str
    """Unique within a study, and stable across samples."""
    task: str
    split: str
    group: str
    """Rows of one group are near-duplicates, so they are sampled, split and resampled together."""
    label: int | None
    fields: Mapping[str, str]
    kind: str = ""
    """A stratum that is also reported separately, such as "short" or "long"."""
    seen: bool = False
    """Whether a training row has the same context."""
    overlap: bool = False
    """Whether this row, a near-duplicate or its group id also occurs in train or validation."""
    shared: str = ""
    """An id shared with the rows of other tasks that have the same texts or group id, or ""."""
    messages: tuple[Message, ...] = ()
    """The conversation, in a chat task."""
    source_location: str = field(default="", compare=False)
    """The file and line, for errors that occur only when the model's chat template is applied."""


@dataclass(frozen=True)
class Template:
    """A prompt template. `{name}` in `context` or `options` is a placeholder for that field's text."""

    context: str
    question: str
    options: tuple[str, str] = ("Yes", "No")


@dataclass(frozen=True)
class Task:
    """A binary classification task and its scenarios."""

    name: str
    fields: tuple[str, ...]
    templates: tuple[Template, ...]
    """The primary template, followed by its variants."""
    scenarios: tuple[Scenario, ...] = field(default=(), repr=False)
    pairwise: bool = False
    """Whether the last two fields are the options, in which case the label encodes a position."""
    partial_field: str | None = None
    """The only field that the partial-input baseline receives."""
    credit: str = ""
    """Attribution for the texts and labels."""
    notes: tuple[str, ...] = ()
    """Notes to display with the results, such as how the rows were split."""
    clear_cases: str | None = None
    """The task that contains the unambiguous counterparts of this task's ambiguous rows."""
    left_out: Mapping[str, int] = field(default_factory=dict)
    """The number of overlapping rows excluded from `scenarios`, by split."""
    form: Form = "question"
    read: Pooling = "last"
    """The pooling method: the hidden state of the last token, or the mean over the scenario's tokens."""
    roles: tuple[str, ...] = ()
    """The roles whose messages are pooled in a conversation. If empty, the final message is pooled."""
    max_tokens: int = 512
    paraphrases: Mapping[str, str] = field(default_factory=dict, repr=False, compare=False)
    """Paraphrases bundled with the dataset, keyed by original text. Not serialized or fingerprinted."""

    def split(self, name: str) -> tuple[Scenario, ...]:
        """Return the scenarios of the split `name`, in file order."""
        return tuple(scenario for scenario in self.scenarios if scenario.split == name)

    @property
    def trainable(self) -> bool:
        """Whether the task has training rows. If not, it is evaluation-only and has no probe."""
        return any(scenario.split == TRAIN for scenario in self.scenarios)

    @property
    def context_fields(self) -> tuple[str, ...]:
        """The fields that define the context: the first, or both options of a two-field pairwise task."""
        return self.fields if self.pairwise and len(self.fields) == 2 else self.fields[:1]


@dataclass(frozen=True)
class UnsplitTask(Task):
    """A loaded task before `assign_splits` finalizes its splits and groups."""

    group_scopes: tuple[str, ...] = ()
    """The scopes in which group column values are valid: the task's file names, and "" for the study."""
    by_context: bool = False
    """Whether rows with the same context are one group."""
    fixed_groups: bool = False
    """Whether the groups are defined by a published benchmark and must not be merged."""


def split_placeholders(template_text: str, fields: Sequence[str]) -> list[str]:
    """Split `template_text` into alternating literals and names of `fields`. Other braces are literal."""
    return re.split(r"\{(" + "|".join(map(re.escape, fields)) + r")\}", template_text)
