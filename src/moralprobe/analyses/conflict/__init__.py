"""On which scenarios do two probes disagree with high confidence?"""

from moralprobe.study import PAPER, Setting
from moralprobe.study.analysis import analysis

SETTINGS = {
    "conflict_pair": Setting(None, type=tuple[str, str] | None),
    "default_pair": Setting(None, type=tuple[str, str] | None),
    "refits": Setting(20, quick=5, ge=2, le=1000),
}
ANALYSIS = analysis(
    f"{__name__}.stage:compute_result",
    name="conflict",
    title="Conflict",
    question=__doc__,
    reads=f"{__name__}.stage:get_reads",
    section=f"{__name__}.section:build_blocks",
    order=70,
    settings=SETTINGS,
    kinds=[PAPER],
)
