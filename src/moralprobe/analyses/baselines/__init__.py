"""Do the model's activations predict the labels better than surface-feature baselines?"""

from moralprobe.study import Claim
from moralprobe.study.analysis import analysis

CLAIMS = [
    Claim(
        "decodable",
        "Each task is decodable beyond surface baselines.",
        question="Do the activations predict every task's labels better than surface features do?",
        meaning="the activations predict every task's labels better than surface features do",
        measure="the probe's AUROC gain over the best baseline",
        smallest=0.02,
        parts="all",
    ),
    Claim(
        "beyond_surface",
        "{task}: the probe outperforms surface-feature baselines.",
        question="Does the probe of {task} outperform surface-feature baselines?",
        meaning="the activations predict the labels of {task} better than surface features do",
        measure="the probe's AUROC gain over the best baseline",
        smallest=0.02,
        per_task=True,
    ),
]
ANALYSIS = analysis(
    f"{__name__}.stage:compute_result",
    name="baselines",
    title="Baselines",
    question=__doc__,
    reads=f"{__name__}.stage:get_reads",
    section=f"{__name__}.section:build_blocks",
    order=100,
    needs=["probes", "layers"],
    claims=CLAIMS,
)
