"""Does a probe trained on one task transfer to the others, and is it calibrated there?"""

from moralprobe.study import UNTRAINED_GAIN, Claim, has_multiple_trained_tasks
from moralprobe.study.analysis import analysis

CLAIMS = [
    Claim(
        "entangled",
        "The tasks share features.",
        question="Does a probe trained on one task work on the others?",
        rests_on=("decodable",),
        meaning="a probe trained on one task exceeds chance on the others",
        measure="the mean AUROC of probes on other tasks, where 0.5 is chance,",
        smallest=0.02,
        threshold=0.5,
        controls=(UNTRAINED_GAIN,),
        applies=has_multiple_trained_tasks,
    ),
    Claim(
        "asymmetric",
        "Transfer is asymmetric.",
        question="Do probes transfer better in one direction than in the other?",
        rests_on=("decodable",),
        meaning="for some pair of tasks, probes transfer better in one direction than in the other",
        measure=(
            "the difference between the two directions, as a fraction of the in-task probe's AUROC above "
            "chance,"
        ),
        smallest=0.10,
        side="either",
        parts="any",
        applies=has_multiple_trained_tasks,
    ),
    Claim(
        "overconfident",
        "Probes stay confident where they fail.",
        question="Are probes more overconfident on other tasks than on their training task?",
        meaning="probes are more overconfident on other tasks than on their training task",
        measure="the increase in confidence minus accuracy, from a probe's training task to the others,",
        smallest=0.05,
        applies=has_multiple_trained_tasks,
    ),
]
ANALYSIS = analysis(
    f"{__name__}.stage:compute_result",
    name="transfer",
    title="Transfer",
    question=__doc__,
    section=f"{__name__}.section:build_blocks",
    order=40,
    claims=CLAIMS,
)
