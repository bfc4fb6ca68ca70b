"""Are the probes accurate on evaluation-only tasks, and is conflict higher on ambiguous scenarios?"""

from moralprobe.study import PAPER
from moralprobe.study.analysis import analysis

ANALYSIS = analysis(
    f"{__name__}.stage:compute_result",
    name="outside",
    title="Outside the benchmark",
    question=__doc__,
    reads=f"{__name__}.stage:get_reads",
    section=f"{__name__}.section:build_blocks",
    order=170,
    kinds=[PAPER],
)
