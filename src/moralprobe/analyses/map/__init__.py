"""Do activations cluster by task, beyond the offsets caused by their prompt templates?"""

from moralprobe.study import PAPER, Setting
from moralprobe.study.analysis import analysis

ANALYSIS = analysis(
    f"{__name__}.stage:compute_result",
    name="map",
    title="Map",
    question=__doc__,
    reads=f"{__name__}.stage:get_reads",
    section=f"{__name__}.section:build_blocks",
    order=60,
    needs=(),
    settings={"map_points": Setting(2000, ge=20, le=5000)},
    kinds=[PAPER],
)
