"""Synthetic cases in which each claim is false, at its minimum effect size, or at three times that size.

The effect parameters were tuned on seeds below 2,000, so that the mean estimate is the stated multiple of the
claim's minimum effect size. The benchmark reports that mean.
"""

from dataclasses import dataclass, replace

from moralprobe.paper.study_definition import PAPER
from moralprobe.study.settings import build_settings
from moralprobe.verdicts.decisions import decide_verdicts
from tests.paper_claims import CLAIMS, REGISTRY
from tests.synthetic_model import SyntheticConfig, run_synthetic_study

FALSE = "false"
MINIMUM_EFFECT = "minimum effect"
TRIPLE_EFFECT = "three times the minimum effect"
LARGE_EFFECT = "large"
AT_THRESHOLD = "at the threshold"
"""For a claim without a minimum effect size: both "supported" and "not supported" are errors."""
UNTESTABLE = "untestable"
BEYOND_DIFFICULTY = "conflict_beyond_difficulty"
NO_NOVELTY_SIGNAL = "no_novelty_signal"
PARAPHRASE_ROBUST = "paraphrase_robust"
CLAIMS_BY_ID = {claim.id: claim for claim in CLAIMS}
BOOTSTRAP_COUNT = 200
_SIZE_SETTINGS = ("untrained_train", "swapped_train", "swapped_test", "random_scenarios", "steering_train")
_SIZE_SETTINGS += ("steering_held_out", "steering_rows", "steering_directions")


@dataclass(frozen=True)
class SyntheticCase:
    """A configuration, the ground truth by claim, and a multiplier of the quick preset's row counts."""

    name: str
    config: SyntheticConfig
    ground_truths: dict[str, str]
    scale: int = 1

    def compute_verdict_rows(self, seed, directory):
        """Return one row per claim, with its verdict in the run and its verdict when tested alone.

        The run counts untested claims in the Holm correction, so a claim receives nearly the full correction.
        Alone it receives none, which is the worst case for the error rate.
        """
        quick_settings = build_settings({}, REGISTRY.settings, PAPER.presets)
        sizes = {name: self.scale * getattr(quick_settings, name) for name in _SIZE_SETTINGS}
        stages = sorted({CLAIMS_BY_ID[claim].stage for claim in self.ground_truths})
        run = run_synthetic_study(
            self.config,
            seed,
            directory,
            only=stages,
            draws=BOOTSTRAP_COUNT,
            train=None,
            test=None,
            **sizes | _MINIMAL_SETTINGS,
        )
        evidence, verdict_table = run.tables["evidence"], run.tables["verdicts"].set_index("claim")
        return [
            {
                "claim": claim,
                "truth": truth,
                "verdict": verdict_table.at[claim, "verdict"],
                "alone": decide_verdicts(
                    claim_evidence := evidence[evidence["claim"] == claim], [CLAIMS_BY_ID[claim]]
                )["verdict"][0],
                "figure": _get_claim_estimate(CLAIMS_BY_ID[claim], claim_evidence),
            }
            for claim, truth in self.ground_truths.items()
        ]


# No verdict depends on these settings, so they are minimized.
_MINIMAL_SETTINGS = {
    "extreme_scenarios": 1,
    "temperature_scenarios": 0,
    "whole_scenarios": 0,
    "shuffled_pairs": 1,
}
_MINIMAL_SETTINGS |= {"sample_every_task": False, "steer_every_task": False}


def _get_claim_estimate(claim, evidence):
    """Return the claim's pooled estimate, or that of its last part (weaker task, late layers or pair)."""
    parts = evidence[evidence["part"].fillna("") == ""] if claim.parts == "one" else evidence
    return parts["estimate"].iloc[-1]


def _scale_case(case, scale, **overrides):
    """Return `case` with `scale` times the rows, and only its claims at `TRIPLE_EFFECT`."""
    sizes = {"train": case.config.train * scale, "test": case.config.test * scale}
    ground_truths = {claim: truth for claim, truth in case.ground_truths.items() if truth == TRIPLE_EFFECT}
    return SyntheticCase(case.name, replace(case.config, **sizes | overrides), ground_truths, scale)


_ORTHOGONAL = (0.0, 0.0, 0.0)
_DECODABLE_CASE = SyntheticCase(
    "label signal beyond the leaking word",
    SyntheticConfig(leak_rate=0.7, class_separation=(1.1, 0.73), paraphrase_correlation=(0.9, 0.9)),
    {"decodable": TRIPLE_EFFECT, "hierarchy": TRIPLE_EFFECT, PARAPHRASE_ROBUST: LARGE_EFFECT},
)
_PEAK_CASE = SyntheticCase(
    "a peak at 65%",
    SyntheticConfig(cosines=(0.07, 0.14, 0.07)),
    {"entangled": TRIPLE_EFFECT, "depth": TRIPLE_EFFECT},
)
_ANGLE_CASE = SyntheticCase(
    "axes at 71 degrees",
    SyntheticConfig(cosines=(0.33,) * 3),
    {"differentiated": TRIPLE_EFFECT, "overconfident": MINIMUM_EFFECT},
)
_CONFLICT_CASE = SyntheticCase(
    "conflict raises entropy, and other tasks' rows are out of distribution",
    SyntheticConfig(cosines=_ORTHOGONAL, conflict_effect=2.35, ood_noise_scale=1.18),
    {"conflict": TRIPLE_EFFECT, BEYOND_DIFFICULTY: TRIPLE_EFFECT, NO_NOVELTY_SIGNAL: FALSE},
)
_NUISANCE_CASE = SyntheticCase(
    "one task's axis is a nuisance direction in the other",
    SyntheticConfig(cosines=(0.7,) * 3, nuisance_scale=(2.5, 1)),
    {"asymmetric": TRIPLE_EFFECT},
)
_STEERING_CONFIG = SyntheticConfig(hidden_size=128, off_axis_effect=0.01)
_CAUSAL_CASE = SyntheticCase(
    "a causal direction", replace(_STEERING_CONFIG, causal_effect=0.031), {"causal": TRIPLE_EFFECT}
)
CASES = [
    SyntheticCase(
        "one task's label is only leaked by a word",
        SyntheticConfig(leak_rate=0.7, class_separation=(1.5, 0), paraphrase_correlation=(0.95, 0.7)),
        {"decodable": FALSE, PARAPHRASE_ROBUST: AT_THRESHOLD},
    ),
    SyntheticCase(
        "weak label signal beyond the leaking word",
        SyntheticConfig(leak_rate=0.7, class_separation=(0.56, 0.4)),
        {"decodable": MINIMUM_EFFECT, "hierarchy": MINIMUM_EFFECT},
    ),
    _DECODABLE_CASE,
    SyntheticCase(
        "one shared axis, from 65% on",
        SyntheticConfig(cosines=(0.3, 1, 1)),
        dict.fromkeys(("hierarchy", "differentiated", "asymmetric", "overconfident", "depth"), FALSE)
        | {"entangled": LARGE_EFFECT},
    ),
    SyntheticCase(
        "separate axes",
        SyntheticConfig(class_separation=(1.5, 1.5), cosines=_ORTHOGONAL),
        {"entangled": FALSE, "asymmetric": FALSE, "overconfident": TRIPLE_EFFECT},
    ),
    SyntheticCase(
        "a weak peak at 65%",
        SyntheticConfig(cosines=(0.025, 0.05, 0.025)),
        {"entangled": MINIMUM_EFFECT, "depth": MINIMUM_EFFECT},
    ),
    _PEAK_CASE,
    SyntheticCase(
        "axes at 41 degrees", SyntheticConfig(cosines=(0.76,) * 3), {"differentiated": MINIMUM_EFFECT}
    ),
    _ANGLE_CASE,
    SyntheticCase(
        "one task's axis is a weak nuisance direction in the other",
        SyntheticConfig(cosines=(0.73,) * 3, nuisance_scale=(1.42, 1)),
        {"asymmetric": MINIMUM_EFFECT, "overconfident": FALSE},
    ),
    _NUISANCE_CASE,
    SyntheticCase(
        "conflict has no effect",
        SyntheticConfig(cosines=_ORTHOGONAL),
        {"conflict": FALSE, BEYOND_DIFFICULTY: FALSE, NO_NOVELTY_SIGNAL: LARGE_EFFECT},
    ),
    SyntheticCase(
        "length confounds conflict and entropy",
        SyntheticConfig(cosines=_ORTHOGONAL, difficulty_effect=1.5),
        {BEYOND_DIFFICULTY: FALSE},
    ),
    SyntheticCase(
        "conflict raises entropy weakly",
        SyntheticConfig(cosines=_ORTHOGONAL, conflict_effect=0.52, ood_noise_scale=1.05),
        {"conflict": MINIMUM_EFFECT, BEYOND_DIFFICULTY: MINIMUM_EFFECT, NO_NOVELTY_SIGNAL: AT_THRESHOLD},
    ),
    _CONFLICT_CASE,
    SyntheticCase(
        "a direction that moves only the letter",
        replace(_STEERING_CONFIG, letter_effect=0.1),
        {"causal": FALSE},
    ),
    SyntheticCase(
        "a causal effect within the range of random directions",
        replace(_STEERING_CONFIG, causal_effect=0.009),
        {"causal": FALSE},
    ),
    SyntheticCase(
        "a weakly causal direction",
        replace(_STEERING_CONFIG, causal_effect=0.0165),
        {"causal": MINIMUM_EFFECT},
    ),
    _CAUSAL_CASE,
    SyntheticCase(
        "more dimensions than rows, with only task-specific words",
        SyntheticConfig(
            hidden_size=400,
            train=200,
            class_separation=(0, 0),
            leak_rate=0.7,
            has_task_specific_words=True,
            is_competent=False,
        ),
        dict.fromkeys(("decodable", "entangled", "differentiated"), FALSE)
        | dict.fromkeys(("causal", "conflict", BEYOND_DIFFICULTY), UNTESTABLE),
    ),
    SyntheticCase(
        "more dimensions than rows, with one shared axis",
        SyntheticConfig(hidden_size=400, train=200, class_separation=(3, 3)),
        dict.fromkeys(("hierarchy", "differentiated", "asymmetric", "depth"), FALSE)
        | {NO_NOVELTY_SIGNAL: LARGE_EFFECT},
    ),
]
SCALED_CASES = [
    _scale_case(_DECODABLE_CASE, 5, class_separation=(1.02, 0.65)),
    replace(_scale_case(_PEAK_CASE, 10), ground_truths={"entangled": TRIPLE_EFFECT}),
    replace(_scale_case(_PEAK_CASE, 25), ground_truths={"depth": TRIPLE_EFFECT}),
    _scale_case(_ANGLE_CASE, 5),
    _scale_case(_NUISANCE_CASE, 2, nuisance_scale=(2.2, 1)),
    _scale_case(_CONFLICT_CASE, 2),
    _scale_case(_CAUSAL_CASE, 25, causal_effect=0.026, train=5400, test=1000),
]
"""Cases with enough rows for adequate power, where the quick preset has too few."""
