"""How well does a probe decode each task's label at each layer?"""

from moralprobe.study.analysis import analysis

ANALYSIS = analysis(
    f"{__name__}.stage:compute_result",
    name="layers",
    title="Layer sweep",
    question=__doc__,
    section=f"{__name__}.section:build_blocks",
    order=30,
)
