"""What are the probe scores and the model's responses for each scenario?"""

from moralprobe.study import PAPER
from moralprobe.study.analysis import analysis

ANALYSIS = analysis(
    name="explorer",
    title="Scenario explorer",
    question=__doc__,
    section=f"{__name__}.section:build_blocks",
    section_only=True,
    order=90,
    needs=["conflict"],
    kinds=[PAPER],
)
