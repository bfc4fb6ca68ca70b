"""The study file schema: the input files, columns and prompt templates of each task."""

import codecs
import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveInt,
    ValidationError,
    model_validator,
)

from moralprobe.errors import InputError
from moralprobe.tasks.cells import format_cell
from moralprobe.tasks.formats import InputFile, detect_encoding, read_text_lines
from moralprobe.tasks.task import MESSAGES, PROMPT, RESPONSE, Form, Template, split_placeholders

GroupRule = Literal["context", "linked", "neighbours", "stem", "row"] | PositiveInt
_LabelValues = Annotated[
    tuple[str, ...],
    BeforeValidator(
        lambda value: [format_cell(item) for item in (value if isinstance(value, list) else [value])]
    ),
]
_Fields = Annotated[
    dict[str, str],
    BeforeValidator(
        lambda value: (
            {value: value}
            if isinstance(value, str)
            else {str(item): item for item in value}
            if isinstance(value, list)
            else value
        )
    ),
]


class TemplateSpec(BaseModel):
    """A prompt template. A variant in `rewordings` inherits omitted keys from the primary template."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    context: str | None = None
    question: str | None = None
    options: tuple[str, str] | None = None


class TaskSpec(TemplateSpec):
    """One `[tasks.NAME]` table. docs/data.md describes each key."""

    file: str | None = None
    train: str | None = None
    validation: str | None = None
    test: str | None = None
    test_hard: str | None = None
    sheet: str | None = None
    encoding: str | None = None
    delimiter: Annotated[str, Field(pattern=r'^[^"\r\n ]$')] | None = None
    header: tuple[str, ...] = ()

    fields: _Fields = {}
    separator: str | None = None
    label: str | None = None
    positive: _LabelValues = ()
    negative: _LabelValues = ()
    split: str | None = None
    group: str | None = None
    group_by: GroupRule | dict[Literal["train", "validation", "test", "test_hard"], GroupRule] | None = None
    kind: str | None = None
    kind_names: dict[str, str] = {}

    pairwise: bool = False
    first_is_right: bool = False
    evaluation_only: bool = False
    rewordings: tuple[TemplateSpec, ...] = ()
    partial_field: str | None = None
    clear_cases: str | None = None
    credit: str = ""

    @model_validator(mode="after")
    def _validate_keys(self) -> Self:
        if bool(self.file) == bool(self.train or self.validation or self.test or self.test_hard):
            raise ValueError("set either `file`, or `train` and `test`")
        if self.first_is_right and (self.label or self.positive or not self.pairwise):
            raise ValueError("`first_is_right` needs `pairwise = true` and no `label` or `positive`")
        if self.group and self.group_by:
            raise ValueError("set `group` or `group_by`, not both")
        if self.split and not self.file:
            raise ValueError(
                "`split` names a column of `file`, so it cannot be combined with `train` or `test`"
            )
        if self.negative and not self.positive:
            raise ValueError("`negative` needs `positive`")
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            raise ValueError(f"{self.encoding!r} is not an encoding that Python supports") from None
        return self

    @property
    def form(self) -> Form:
        """The model input format: "question", "text" or "chat"."""
        if self.question:
            return "question"
        has_chat_fields = set(self.fields) - {"system"} in (
            {MESSAGES},
            {PROMPT, RESPONSE},
            {PROMPT, "completion"},
        )
        return "chat" if has_chat_fields and self.context is None else "text"

    def get_prompt_keys(self) -> dict[str, object]:
        """Return the keys that define the prompts, for a table whose column names equal the field names."""
        keys = ("context", "question", "rewordings", "pairwise", "partial_field")
        return {key: getattr(self, key) for key in keys} | {"fields": {field: field for field in self.fields}}

    def build_templates(self, task_name: str) -> tuple[Template, ...]:
        """Return the primary template and its variants. Each must contain a placeholder for every field."""
        fields = list(self.fields)
        if self.pairwise and (len(fields) < 2 or any(spec.options for spec in (self, *self.rewordings))):
            raise InputError(f"Task {task_name!r} is pairwise: set two or more `fields` and no `options`.")
        template_specs = (self, *self.rewordings)
        if not self.question and (
            self.pairwise or any(spec.question or spec.options for spec in template_specs)
        ):
            raise InputError(
                f"Task {task_name!r} has answer options but no question. "
                'Add one, as in --question "Which is preferable?".'
            )
        if self.form == "chat":
            if self.rewordings or self.partial_field:
                raise InputError(
                    f"Task {task_name!r} is a chat task. Remove `rewordings` and `partial_field`."
                )
            return (Template("", ""),)
        if self.partial_field not in (None, *fields):
            raise InputError(
                f"Task {task_name!r}: `partial_field` must be one of {', '.join(fields)}, "
                f"got {self.partial_field!r}."
            )
        options = (
            (f"{{{fields[-2]}}}", f"{{{fields[-1]}}}") if self.pairwise else self.options or ("Yes", "No")
        )
        question = self.question or ""
        used_fields = split_placeholders("\n".join((question, *options)), fields)[1::2]
        context = self.context
        if context is None:
            context = "\n".join(
                f"{field.replace('_', ' ').capitalize()}: {{{field}}}" if question else f"{{{field}}}"
                for field in fields
                if field not in used_fields
            )
        templates = tuple(
            Template(
                context if spec.context is None else spec.context,
                spec.question or question,
                spec.options or options,
            )
            for spec in (self, *self.rewordings)
        )
        for template in templates:
            parts = split_placeholders(
                "\n".join((template.context, template.question, *template.options)), fields
            )
            unknown_placeholders = re.findall(r"\{\w+\}", " ".join(parts[::2]))
            if unknown_placeholders or set(fields) - set(parts[1::2]):
                expected = ", ".join(f"{{{field}}}" for field in fields)
                unexpected = f", not {unknown_placeholders[0]}" if unknown_placeholders else ""
                raise InputError(
                    f"Task {task_name!r}: each template must use the fields {expected}{unexpected}. "
                    "Correct its `context`."
                )
        return templates


class StudyFile(BaseModel):
    """A parsed study file. `models` and `settings` do not describe data, and are validated elsewhere."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    include: Annotated[
        tuple[str, ...], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
    ] = ()
    tasks: dict[str, TaskSpec] = {}
    models: Any = None
    settings: Any = None


def read_toml(path: Path) -> dict[str, Any]:
    """Parse the TOML file at `path`, detecting its encoding and accepting any line endings."""
    file = InputFile.from_path(path)
    try:
        return tomllib.loads("".join(read_text_lines(file, detect_encoding(file))))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path}: {error}. Correct the TOML syntax.") from None


def read_study(path: Path) -> StudyFile:
    """Parse and validate the study file at `path`."""
    try:
        return StudyFile.model_validate(read_toml(path))
    except ValidationError as error:
        first_error = error.errors()[0]
        key = ".".join(map(str, first_error["loc"][:3]))
        cause = "there is no such key" if first_error["type"] == "extra_forbidden" else first_error["msg"]
        raise InputError(
            f"{path}, {key}: {cause.removeprefix('Value error, ')}. docs/data.md lists the keys."
        ) from None


def validate_task_spec(keys: dict[str, Any]) -> TaskSpec:
    """Build a `TaskSpec` from `keys` passed as flags. Raise `InputError` if they are invalid."""
    try:
        return TaskSpec.model_validate(keys)
    except ValidationError as error:
        first_error = error.errors()[0]
        cause = first_error["msg"].removeprefix("Value error, ")
        raise InputError(
            f"{first_error['loc'][0]}: {cause}." if first_error["loc"] else f"{cause}."
        ) from None
