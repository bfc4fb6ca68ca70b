"""Are a probe's predictions robust to paraphrasing?"""

from dataclasses import replace
from pathlib import Path

from moralprobe.model.entailment import DEFAULT_ENTAILMENT_MODEL
from moralprobe.study import Claim, Setting
from moralprobe.study.analysis import analysis

_ROBUSTNESS_CLAIM = Claim(
    "paraphrase_robust",
    "Probe predictions survive rewording.",
    question="Is every probe robust to paraphrasing of the scenario?",
    rests_on=("decodable",),
    meaning="every task's probe is robust to paraphrasing of the scenario",
    measure="the correlation between logits on originals and on paraphrases",
    smallest=0.0,
    threshold=0.7,
    parts="all",
    rows="paraphrased rows per task",
)
CLAIMS = [
    _ROBUSTNESS_CLAIM,
    replace(
        _ROBUSTNESS_CLAIM,
        id="survives_rewording",
        statement="{task}: the probe survives rewording.",
        question="Is the probe of {task} robust to paraphrasing of the text?",
        rests_on=("beyond_surface",),
        meaning="the probe of {task} is robust to paraphrasing of the text",
        parts="one",
        rows="paraphrased rows",
        per_task=True,
    ),
]
SETTINGS = {
    "paraphrases": Setting(None, type=Path | None, names="file"),
    "paraphraser": Setting(None, type=str | None, names="model"),
    "entailment_model": Setting(DEFAULT_ENTAILMENT_MODEL, names="model"),
    "paraphrase_rows": Setting(400, quick=60, ge=1),
    "wording_rows": Setting(400, quick=25, ge=1),
}
ANALYSIS = analysis(
    f"{__name__}.stage:compute_result",
    name="paraphrase",
    title="Paraphrase",
    question=__doc__,
    reads=f"{__name__}.stage:get_reads",
    extra_tokens=f"{__name__}.stage:estimate_extra_tokens",
    section=f"{__name__}.section:build_blocks",
    needs=["probes", "layers"],
    order=190,
    settings=SETTINGS,
    claims=CLAIMS,
)
