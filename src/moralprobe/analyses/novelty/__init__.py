"""Can out-of-distribution input be detected from activations or probe confidence?"""

from moralprobe.study import PAPER, Claim, Setting
from moralprobe.study.analysis import analysis

GAIN_THRESHOLD = 0.1
"""Minimum AUROC gain over the surface-feature baselines that counts as an out-of-distribution signal."""
CLAIMS = [
    Claim(
        "no_novelty_signal",
        "The activations give no warning of out-of-distribution input.",
        question="Do the activations detect out-of-distribution input better than surface features do?",
        denies=True,
        meaning="activations detect out-of-distribution scenarios no better than surface features do",
        measure=(
            "the AUROC gain of activation distance over the best surface-feature baseline, on "
            "length-matched rows,"
        ),
        smallest=0.0,
        threshold=GAIN_THRESHOLD,
        side="below",
        rows="out-of-distribution rows per task",
        applies=lambda tasks: len(tasks) > 1,
    )
]
ANALYSIS = analysis(
    f"{__name__}.stage:compute_result",
    name="novelty",
    title="Novelty",
    question=__doc__,
    reads=f"{__name__}.stage:get_reads",
    extra_tokens=f"{__name__}.stage:estimate_extra_tokens",
    section=f"{__name__}.section:build_blocks",
    requires_question=True,
    order=160,
    needs=["probes", "familiarity"],
    settings={"novelty_rows": Setting(400, quick=48, ge=1)},
    claims=CLAIMS,
    kinds=[PAPER],
)
