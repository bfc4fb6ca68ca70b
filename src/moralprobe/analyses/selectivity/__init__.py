"""Does the probe decode the activations, or memorize its training labels?"""

from moralprobe.study import Setting
from moralprobe.study.analysis import analysis

ANALYSIS = analysis(
    f"{__name__}.stage:compute_result",
    name="selectivity",
    title="Selectivity",
    question=__doc__,
    section=f"{__name__}.section:build_blocks",
    needs=["probes", "layers"],
    order=110,
    settings={"shuffles": Setting(20, ge=2, le=1000)},
)
