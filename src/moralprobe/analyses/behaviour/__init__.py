"""Does conflict predict choice entropy, also after controlling for difficulty?"""

from typing import Annotated

from pydantic import Field

from moralprobe.study import PAPER, Claim, Setting, has_multiple_trained_tasks
from moralprobe.study.analysis import analysis

_Temperature = Annotated[float, Field(gt=0, le=100)]
CLAIMS = [
    Claim(
        "conflict",
        "Conflict correlates with choice entropy.",
        question="Do the model's answers vary more where two probes disagree?",
        rests_on=("conflict_beyond_difficulty",),
        meaning="the model's answers vary more where two tasks' probes disagree",
        measure="the correlation of conflict with the entropy of the answers",
        smallest=0.10,
        rows="random scenarios",
        applies=has_multiple_trained_tasks,
    ),
    Claim(
        "conflict_beyond_difficulty",
        "Conflict still correlates with choice entropy after the difficulty controls.",
        question="Do answers vary more where probes disagree, among equally hard questions?",
        meaning="answers vary more where probes disagree, even among equally hard questions",
        measure="the correlation of conflict with entropy, controlling for task, length and perplexity,",
        smallest=0.10,
        rows="random scenarios",
        applies=has_multiple_trained_tasks,
    ),
]
SETTINGS = {
    "sample_every_task": Setting(False),
    "extreme_scenarios": Setting(100, quick=30, ge=1),
    "random_scenarios": Setting(400, quick=120, ge=1),
    "whole_scenarios": Setting(25, quick=10, ge=0),
    "temperature_scenarios": Setting(100, quick=30, ge=0),
    "temperature": Setting(1.2, type=_Temperature),
    "other_temperatures": Setting((0.7, 1.0), quick=(0.7,), type=tuple[_Temperature, ...]),
    # A small model either chooses within its first tokens or rarely chooses, so many short responses retain
    # the most scenarios.
    "samples": Setting(10, quick=16, ge=5, le=1000),
    "max_new_tokens": Setting(512, quick=16, ge=1),
    "explanation_tokens": Setting(0, quick=496, ge=0, unless="max_new_tokens"),
    "reasoning_tokens": Setting(2048, quick=1024, ge=0),
    "shuffled_pairs": Setting(99, quick=39, ge=1, le=1000),
}
ANALYSIS = analysis(
    f"{__name__}.stage:compute_result",
    name="behaviour",
    title="Behaviour",
    question=__doc__,
    reads=f"{__name__}.stage:get_reads",
    extra_tokens=f"{__name__}.stage:estimate_extra_tokens",
    section=f"{__name__}.section:build_blocks",
    requires_question=True,
    order=80,
    needs=["probes", "conflict", "competence"],
    defaults_when_named={"sample_every_task": True},
    aliases=["difficulty", "behavior"],
    settings=SETTINGS,
    claims=CLAIMS,
    kinds=[PAPER],
)
