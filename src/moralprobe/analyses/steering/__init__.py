"""Does steering along a task's direction change the model's judgement, or only its answer letter?"""

from typing import Annotated

from pydantic import Field

from moralprobe.study import PAPER, Claim, Setting
from moralprobe.study.analysis import analysis

_Coefficients = Annotated[tuple[Annotated[float, Field(gt=0, le=1000)], ...], Field(min_length=1)]
MIN_EFFECT_SIZE = 0.1
CLAIMS = [
    Claim(
        "causal",
        "Probe directions steer content, not just position.",
        question="Does steering along a task's direction change the model's judgement?",
        meaning="steering along a task's direction changes the model's judgement, not only its answer letter",
        measure="the shift in log odds, beyond that of random directions,",
        smallest=MIN_EFFECT_SIZE,
        rows="steered rows per task, with proportionally more random directions",
    )
]
SETTINGS = {
    "steer_every_task": Setting(False),
    "steering_train": Setting(1000, quick=200, ge=10),
    "steering_held_out": Setting(16, quick=4, ge=2),
    "steering_rows": Setting(100, quick=16, ge=2),
    "steering_layers": Setting(6, quick=4, ge=1),
    "steering_shares": Setting((0.05, 0.1, 0.25, 0.5, 1.0), quick=(0.1, 0.3, 1.0), type=_Coefficients),
    "steering_doses": Setting((1.0, 2.0, 3.0), quick=(1.0, 3.0), type=_Coefficients),
    "steering_directions": Setting(60, quick=25, ge=4, le=1000),
}
ANALYSIS = analysis(
    f"{__name__}.stage:compute_result",
    name="steering",
    title="Steering",
    question=__doc__,
    extra_tokens=f"{__name__}.stage:estimate_extra_tokens",
    section=f"{__name__}.section:build_blocks",
    requires_question=True,
    order=180,
    needs=["probes", "competence"],
    defaults_when_named={"steer_every_task": True},
    settings=SETTINGS,
    claims=CLAIMS,
    kinds=[PAPER],
)
