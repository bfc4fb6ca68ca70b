"""Fit every task's probe at every layer. Also declares the sample sizes that the controls share."""

from moralprobe.study import PAPER, Setting, is_always_applicable
from moralprobe.study.analysis import analysis

SETTINGS = {
    "transfer_refits": Setting(20, ge=2, le=1000),
    "control_train": Setting(4000, ge=10),
    "untrained_train": Setting(4000, quick=300, ge=10),
    "untrained_copies": Setting(4, ge=1, le=100),
    "control_refits": Setting(10, ge=2, le=200),
    "swapped_test": Setting(2000, quick=200, ge=10),
}
ANALYSIS = analysis(
    f"{__name__}.stage:compute_result",
    name="probes",
    title="",
    question=__doc__,
    reads=f"{__name__}.stage:get_reads",
    order=10,
    needs=(),
    automatic=is_always_applicable,
    settings=SETTINGS,
    kinds=[PAPER],
)
