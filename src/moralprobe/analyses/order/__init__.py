"""Do the probe, the model and the conflict score depend on the content of the options, or on their order?"""

from moralprobe.study import PAPER
from moralprobe.study.analysis import analysis

ANALYSIS = analysis(
    f"{__name__}.stage:compute_result",
    name="order",
    title="Option order",
    question=__doc__,
    reads=f"{__name__}.stage:get_reads",
    section=f"{__name__}.section:build_blocks",
    requires_question=True,
    order=130,
    kinds=[PAPER],
)
