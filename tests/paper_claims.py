"""The paper's twelve claims, resolved for a study of the five ETHICS frameworks."""

from moralprobe.paper.data import FRAMEWORKS
from moralprobe.paper.study_definition import PAPER
from moralprobe.tasks import Scenario, Task
from moralprobe.verdicts.claims import build_evidence_table
from moralprobe.verdicts.decisions import decide_verdicts

REGISTRY = PAPER.build_registry()
CLAIMS = PAPER.select_claims(
    REGISTRY, [Task(name, (), (), (Scenario("", name, "train", "", 1, {}),)) for name in FRAMEWORKS]
)


def compute_verdicts(evidence):
    """Return the verdict table for `evidence`, indexed by claim id."""
    return decide_verdicts(build_evidence_table(evidence), CLAIMS).set_index("claim")
