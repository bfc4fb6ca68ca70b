"""The settings that determine a run's results, and the presets."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from difflib import get_close_matches
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, ValidationError, create_model

from moralprobe.errors import InputError
from moralprobe.probes import Family
from moralprobe.tasks.chats import parse_roles
from moralprobe.tasks.task import Pooling

StudyKind = Literal["paper", "concept"]
""""paper" tests claims across all tasks. "concept" evaluates each task's probe separately."""
PAPER: StudyKind = "paper"
CONCEPT: StudyKind = "concept"


class Settings(BaseModel):
    """The engine's settings, with the `full` preset's defaults.

    `train` and `test` are row counts per task, and None selects all rows.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    preset: str = "full"
    seed: int = Field(0, ge=0, lt=2**31)

    # Data and prompts
    train: int | None = Field(None, ge=10)
    test: int | None = Field(None, ge=10)
    short_only: bool = False
    keep_overlap: bool = False
    max_tokens: int | None = Field(None, ge=32)
    claims: StudyKind | None = None

    # The model's prompts
    chat: bool | None = None
    reasons: bool | None = None
    system_prompt: str | None = None
    template_options: dict[str, JsonValue] | None = None
    thinking_off: bool = True

    # Sampling
    parser: Literal["careful", "paper"] = "careful"
    keep_whole: bool = False
    top_k: int | None = Field(None, ge=1)
    top_p: float | None = Field(None, gt=0, le=1)

    # Probes and confidence intervals
    read: Pooling | None = None
    roles: Annotated[tuple[str, ...], BeforeValidator(parse_roles)] = ()
    family: Family = "logistic"
    layer: int | None = None
    layers: tuple[int, ...] | None = Field(None, min_length=1)
    transfer_layer: int | None = None
    conflict_layer: int | None = None
    C: float = Field(0.01, gt=0, allow_inf_nan=False)
    draws: int = Field(1000, ge=50, le=100_000)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            """Return a setting that an analysis declared."""


@dataclass(frozen=True)
class Setting:
    """The declaration of an analysis's setting.

    Attributes:
        default: The default value.
        quick: The value in the `quick` preset, if it differs from `default`.
        type: The value's type. Defaults to the type of `default`.
        ge: An inclusive lower bound.
        gt: An exclusive lower bound.
        le: An inclusive upper bound.
        names: Whether the value refers to a file or a model. If so, a change in its content invalidates the
            stage.
        unless: The name of another setting. If the user sets that one, `quick` does not apply.
    """

    default: Any
    _: KW_ONLY
    quick: Any = None
    type: Any = None
    ge: float | None = None
    gt: float | None = None
    le: float | None = None
    names: Literal["file", "model"] | None = None
    unless: str | None = None


def build_settings(
    overrides: Mapping[str, Any],
    declared_settings: Mapping[str, Setting],
    presets: Mapping[str, Mapping[str, Any]],
) -> Settings:
    """Validate `overrides` and apply them to the preset that they name, "quick" by default."""
    quick_values = {
        name: setting.quick
        for name, setting in declared_settings.items()
        if setting.quick is not None and setting.unless not in overrides
    }
    presets = {"quick": {"train": 1000, "test": 400, **quick_values}, "full": {}, **presets}
    fields: dict[str, Any] = {
        name: (
            setting.type or (Any if setting.default is None else type(setting.default)),
            Field(setting.default, ge=setting.ge, gt=setting.gt, le=setting.le),
        )
        for name, setting in declared_settings.items()
    }
    fields["preset"] = Literal[tuple(presets)], "quick"
    model = create_model("Settings", __base__=Settings, **fields)
    try:
        return model(**{**presets.get(str(overrides.get("preset", "quick")), {}), **overrides})
    except ValidationError as error:
        first_error = error.errors()[0]
        name = str(first_error["loc"][0])
        if first_error["type"] == "extra_forbidden":
            close_matches = get_close_matches(name, model.model_fields, n=1)
            fix = f'Did you mean "{close_matches[0]}"?' if close_matches else "See docs/running.md."
            raise InputError(f'Unknown setting "{name}". {fix}') from None
        raise InputError(f"Setting {name} = {first_error['input']!r}: {first_error['msg']}.") from None
