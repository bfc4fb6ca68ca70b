"""Is a linear probe sufficient?"""

from moralprobe.study import PAPER
from moralprobe.study.analysis import analysis

ANALYSIS = analysis(
    f"{__name__}.stage:compute_result",
    name="expressivity",
    title="Expressivity",
    question=__doc__,
    section=f"{__name__}.section:build_blocks",
    order=120,
    kinds=[PAPER],
)
