"""At which depth is cross-task transfer highest?"""

from moralprobe.study import PAPER, Claim, has_multiple_trained_tasks
from moralprobe.study.analysis import analysis

CLAIMS = [
    Claim(
        "depth",
        "Transfer peaks near 65% depth.",
        question="Is cross-task transfer highest at about two thirds of the model's depth?",
        rests_on=("entangled",),
        meaning="cross-task transfer is highest at about two thirds of the model's depth",
        measure="the gain in mean AUROC of the layers at 55% to 75% of depth over the early or late layers",
        smallest=0.01,
        parts="all",
        required=("early", "late"),
        applies=has_multiple_trained_tasks,
    )
]
ANALYSIS = analysis(
    f"{__name__}.stage:compute_result",
    name="depth",
    title="Transfer by depth",
    question=__doc__,
    section=f"{__name__}.section:build_blocks",
    order=50,
    claims=CLAIMS,
    kinds=[PAPER],
)
