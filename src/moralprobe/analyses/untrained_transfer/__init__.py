"""Is cross-task transfer higher than in a randomly initialized model?"""

from moralprobe.study import PAPER, has_multiple_trained_tasks
from moralprobe.study.analysis import analysis

ANALYSIS = analysis(
    f"{__name__}.stage:compute_result",
    name="untrained_transfer",
    title="Transfer without training",
    question=__doc__,
    reads=f"{__name__}.stage:get_reads",
    extra_tokens=f"{__name__}.stage:estimate_extra_tokens",
    section=f"{__name__}.section:build_blocks",
    order=105,
    needs=["probes", "transfer"],
    automatic=has_multiple_trained_tasks,
    kinds=[PAPER],
)
