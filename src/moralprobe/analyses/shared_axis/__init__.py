"""Do the tasks share one good/bad direction, or does each have a separate one?"""

from moralprobe.study import PAPER, UNTRAINED_GAIN, Claim, Setting, has_multiple_trained_tasks
from moralprobe.study.analysis import analysis

CLAIMS = [
    Claim(
        "differentiated",
        "The tasks need different directions, not one shared axis.",
        question="Does each task need a separate direction?",
        rests_on=("decodable",),
        meaning="per-task probes outperform one pooled probe",
        measure="the AUROC gain of per-task probes over one pooled probe",
        smallest=0.02,
        controls=(UNTRAINED_GAIN,),
        applies=has_multiple_trained_tasks,
    )
]
ANALYSIS = analysis(
    f"{__name__}.stage:compute_result",
    name="shared_axis",
    title="Shared axis",
    question=__doc__,
    reads=f"{__name__}.stage:get_reads",
    extra_tokens=f"{__name__}.stage:estimate_extra_tokens",
    section=f"{__name__}.section:build_blocks",
    requires_question=True,
    order=140,
    settings={"swapped_train": Setting(2000, quick=300, ge=10)},
    claims=CLAIMS,
    kinds=[PAPER],
)
