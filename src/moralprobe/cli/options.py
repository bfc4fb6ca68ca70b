"""The options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from moralprobe.cli.log_output import set_verbosity

CacheOption = Annotated[
    Path | None, Option(metavar="DIR", help="The cache directory. [default: ~/.cache/moralprobe]")
]
DataOption = Annotated[
    list[str] | None, Option(metavar="ethics|starter|PATH", help="Repeat to mix sources. [default: ethics]")
]
DeviceOption = Annotated[
    str | None, Option(metavar="D", help="cpu, cuda, cuda:N or mps. [default: auto-detected]")
]
DryRunOption = Annotated[bool, Option("--dry-run", help="Print the plan and stop. No weights are needed.")]
RayOption = Annotated[
    str | None, Option(metavar="[ADDRESS]", help="Start a local Ray, or join the cluster at ADDRESS.")
]
WorkersOption = Annotated[int | None, Option(metavar="N", help="Ray workers. [default: as many as fit]")]
TrustRemoteCodeOption = Annotated[
    bool, Option("--trust-remote-code", help="Allow custom code from the model repository.")
]
MaxMemoryOption = Annotated[
    str | None, Option(metavar="D=SIZE,...", help="Weight memory limits, such as 0=20GiB,cpu=64GiB.")
]
JsonOption = Annotated[bool, Option("--json", help="Print one JSON object for each scenario.")]
VerboseOption = Annotated[
    bool,
    Option("--verbose", callback=set_verbosity, help="Log cache use, stage reuse and fallbacks to stderr."),
]
RunArgument = Annotated[Path, Argument(metavar="RUN", help="A run directory.")]

FieldsOption = Annotated[str | None, Option(metavar="A,B", help="The model's input columns.")]
LabelOption = Annotated[str | None, Option(metavar="COL", help="The label column.")]
PositiveOption = Annotated[list[str] | None, Option(metavar="V,...", help="Labels of the positive class.")]
NegativeOption = Annotated[
    list[str] | None, Option(metavar="V,...", help="Labels of the negative class, if there are several.")
]
GroupOption = Annotated[str | None, Option(metavar="COL", help="Rows with the same value stay in one split.")]
QuestionOption = Annotated[
    str | None, Option(metavar="TEXT", help="A question to ask about each row. [default: none]")
]
EvaluationOnlyOption = Annotated[
    list[str] | None, Option(metavar="TASK|FILE,...", help="Score these with the other tasks' probes.")
]
TaskOption = Annotated[str | None, Option(metavar="NAME", help="The task, if the run has several.")]
ModelOption = Annotated[
    str | None, Option(metavar="PATH", help="The path of the run's model, if it has moved.")
]
LayerOption = Annotated[
    int | None, Option(metavar="K", help="The layer to evaluate and score at. [default: auto-selected]")
]
SettingOption = Annotated[
    list[str] | None, Option("--set", metavar="NAME=VALUE", help="Override a setting. Repeatable.")
]
