"""Fit the distribution of each task's training activations, to detect out-of-distribution input."""

from moralprobe.study import PAPER, is_always_applicable
from moralprobe.study.analysis import analysis

ANALYSIS = analysis(
    f"{__name__}.stage:compute_result",
    name="familiarity",
    title="",
    question=__doc__,
    order=20,
    automatic=is_always_applicable,
    kinds=[PAPER],
)
