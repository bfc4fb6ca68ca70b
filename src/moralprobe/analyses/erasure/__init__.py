"""Do the tasks' probes depend on the same features?"""

from moralprobe.study import PAPER
from moralprobe.study.analysis import analysis

SHUFFLED_CONTROL = ""
"""Value of the `erased` column for the control that erases the target's shuffled labels."""
ANALYSIS = analysis(
    f"{__name__}.stage:compute_result",
    name="erasure",
    title="Erasure",
    question=__doc__,
    section=f"{__name__}.section:build_blocks",
    order=150,
    kinds=[PAPER],
)
