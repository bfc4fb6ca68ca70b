"""Does the model answer each task correctly, independently of the option order?"""

from moralprobe.study import PAPER, Setting
from moralprobe.study.analysis import analysis

SETTINGS = {"competence_rows": Setting(200, quick=64, ge=16)}
ANALYSIS = analysis(
    f"{__name__}.stage:compute_result",
    name="competence",
    title="The model's own answers",
    question=__doc__,
    reads=f"{__name__}.stage:get_reads",
    extra_tokens=f"{__name__}.stage:estimate_extra_tokens",
    section=f"{__name__}.section:build_blocks",
    requires_question=True,
    order=75,
    settings=SETTINGS,
    kinds=[PAPER],
)
