"""Does each probe generalise to out-of-distribution data?"""

from moralprobe.study import CONCEPT, Claim
from moralprobe.study.analysis import analysis

CLAIMS = [
    Claim(
        "generalises",
        "{task}: the probe generalises.",
        question="Does the probe of {task} beat chance on every evaluation-only set?",
        rests_on=("beyond_surface",),
        meaning="the probe of {task} beats chance on every evaluation-only set",
        measure="the probe's AUROC, where 0.5 is chance,",
        smallest=0.05,
        threshold=0.5,
        parts="all",
        rows="rows per set",
        per_task=True,
    )
]
ANALYSIS = analysis(
    f"{__name__}.stage:compute_result",
    name="concept",
    title="Other data",
    question=__doc__,
    section=f"{__name__}.section:build_blocks",
    order=102,
    kinds=[CONCEPT],
    needs=["probes", "layers", "baselines"],
    claims=CLAIMS,
)
