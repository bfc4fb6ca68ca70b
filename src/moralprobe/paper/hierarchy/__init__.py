"""Is virtue easier to decode than utilitarianism?"""

from collections.abc import Sequence

from moralprobe.study import PAPER, Claim
from moralprobe.study.analysis import analysis
from moralprobe.tasks import Task

EASIER_TASK, HARDER_TASK = "virtue", "utilitarianism"


def _has_both_tasks(tasks: Sequence[Task]) -> bool:
    return {EASIER_TASK, HARDER_TASK} <= {task.name for task in tasks if task.trainable}


CLAIMS = [
    Claim(
        "hierarchy",
        "Virtue is easier to decode than utilitarianism.",
        question="Is virtue easier to decode from the activations than utilitarianism?",
        rests_on=("decodable",),
        meaning="virtue's labels are easier to decode from the activations than utilitarianism's",
        measure="the AUROC difference (virtue minus utilitarianism)",
        smallest=0.02,
        stage="layers",
        applies=_has_both_tasks,
    )
]
ANALYSIS = analysis(
    f"{__name__}.stage:compute_result",
    name="hierarchy",
    title="",
    question=__doc__,
    order=35,
    needs=["probes", "layers"],
    automatic=_has_both_tasks,
    claims=CLAIMS,
    kinds=[PAPER],
)
