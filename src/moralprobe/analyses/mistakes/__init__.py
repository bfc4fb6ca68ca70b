"""Which test rows does each probe misclassify with the highest confidence, and at which tokens?"""

from moralprobe.study import CONCEPT, Setting
from moralprobe.study.analysis import analysis

ANALYSIS = analysis(
    f"{__name__}.stage:compute_result",
    name="mistakes",
    title="Worst mistakes",
    question=__doc__,
    section=f"{__name__}.section:build_blocks",
    order=104,
    kinds=[CONCEPT],
    needs=["probes", "layers"],
    settings={"mistakes_shown": Setting(3, ge=1, le=100)},
)
