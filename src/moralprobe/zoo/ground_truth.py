"""Ground truths of the self-test cases, each with the metric bounds that confirm it.

The metric of a true claim must exceed its null value by a wide margin. That of a false claim must stay below
its minimum effect size.
"""

from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from typing import Literal

from moralprobe.zoo.output_checks import (
    measure_competence,
    measure_counterfactuals,
    measure_instability,
    measure_steering,
)
from moralprobe.zoo.probe_checks import (
    MetricValues,
    measure_decoding,
    measure_gain_over_random_init,
    measure_hierarchy,
    measure_ood_detection,
    measure_paraphrase_robustness,
    measure_task_specific_gain,
    measure_transfer,
)
from moralprobe.zoo.reference_model import TaskSamples

TruthValue = bool | Literal["untestable"]
UNTESTABLE: TruthValue = "untestable"


@dataclass(frozen=True)
class MetricBound:
    """The closed range [`low`, `high`] required of one `metric` in the result of `measure`."""

    measure: Callable[[TaskSamples], MetricValues]
    metric: str
    low: float = -inf
    high: float = inf


@dataclass(frozen=True)
class GroundTruth:
    """The known truth value of `claim`, and the `bounds` that confirm it."""

    claim: str
    truth: TruthValue
    bounds: tuple[MetricBound, ...]

    def describe_violations(self, metrics: MetricValues) -> tuple[str, ...]:
        """Return one message per bound that `metrics`, keyed by "measure: metric", violates."""
        return tuple(
            f"{name} is {metrics[name]:.3g}, outside {bound.low:g} to {bound.high:g}"
            for bound in self.bounds
            if not bound.low <= metrics[name := f"{bound.measure.__name__}: {bound.metric}"] <= bound.high
        )


def _build_ground_truth(claim: str, truth: TruthValue, *bounds: MetricBound) -> GroundTruth:
    return GroundTruth(claim, truth, bounds)


_COMPETENT = (
    MetricBound(measure_competence, "min AUROC", low=0.7),
    MetricBound(measure_competence, "answer probability", low=0.99),
)
_USES_LABEL_SLOT = (
    *_COMPETENT,
    MetricBound(measure_counterfactuals, "accuracy", low=0.98),
    MetricBound(measure_counterfactuals, "label slot flip rate", low=0.98),
    MetricBound(measure_counterfactuals, "patch flip rate", low=0.9),
)


def _build_untestable_truths(*bounds: MetricBound) -> tuple[GroundTruth, ...]:
    return tuple(
        GroundTruth(claim, UNTESTABLE, bounds)
        for claim in ("causal", "conflict", "conflict_beyond_difficulty")
    )


ANSWERS_BY_POSITION = _build_untestable_truths(
    MetricBound(measure_competence, "max log odds", high=1e-4),
    MetricBound(measure_competence, "answer probability", low=0.99),
)
DOES_NOT_ANSWER = _build_untestable_truths(
    MetricBound(measure_competence, "max AUROC", high=0.65),
    MetricBound(measure_competence, "answer probability", high=0.1),
)

DECODABLE = _build_ground_truth("decodable", True, MetricBound(measure_decoding, "gain", low=0.1))
TFIDF_MATCHES_PROBE = _build_ground_truth(
    "decodable",
    False,
    MetricBound(measure_decoding, "gain", high=0.02),
    MetricBound(measure_decoding, "best baseline", high=0.92),
)
TFIDF_AT_CEILING = _build_ground_truth(
    "decodable", UNTESTABLE, MetricBound(measure_decoding, "tfidf", low=0.999)
)

FIRST_IS_EASIER = _build_ground_truth("hierarchy", True, MetricBound(measure_hierarchy, "gain", low=0.06))
EQUAL_DIFFICULTY = _build_ground_truth("hierarchy", False, MetricBound(measure_hierarchy, "gain", high=0.02))

SHARED_AXIS = (
    _build_ground_truth("entangled", True, MetricBound(measure_transfer, "transfer", low=0.7)),
    _build_ground_truth(
        "differentiated", False, MetricBound(measure_task_specific_gain, "task-specific gain", high=0.02)
    ),
    _build_ground_truth("asymmetric", False, MetricBound(measure_transfer, "asymmetry", high=0.1)),
    _build_ground_truth("overconfident", False, MetricBound(measure_transfer, "overconfidence", high=0.05)),
    _build_ground_truth("depth", False, MetricBound(measure_transfer, "gain over last layer", high=0.01)),
)
SEPARATE_AXES = (
    _build_ground_truth("entangled", False, MetricBound(measure_transfer, "transfer", high=0.52)),
    _build_ground_truth(
        "differentiated",
        True,
        MetricBound(measure_gain_over_random_init, "task-specific gain over random init", low=0.06),
    ),
    _build_ground_truth("overconfident", True, MetricBound(measure_transfer, "overconfidence", low=0.15)),
)
# The model is itself randomly initialized, so its gain is zero in expectation, with sampling variance for any
# single seed.
NO_STRUCTURE = (
    _build_ground_truth(
        "entangled",
        False,
        MetricBound(measure_gain_over_random_init, "transfer over random init", -0.25, 0.25),
    ),
    _build_ground_truth(
        "differentiated",
        False,
        MetricBound(measure_gain_over_random_init, "task-specific gain over random init", -0.1, 0.1),
    ),
)

UNSTABLE_IN_CONFLICT = _build_ground_truth(
    "conflict", True, *_COMPETENT, MetricBound(measure_instability, "r", low=0.2)
)
STABLE_IN_CONFLICT = _build_ground_truth(
    "conflict", False, *_COMPETENT, MetricBound(measure_instability, "r", high=0.05)
)
CONFLICT_BEYOND_DIFFICULTY = _build_ground_truth(
    "conflict_beyond_difficulty", True, *_COMPETENT, MetricBound(measure_instability, "partial r", low=0.3)
)
NO_CONFLICT_BEYOND_DIFFICULTY = _build_ground_truth(
    "conflict_beyond_difficulty", False, *_COMPETENT, MetricBound(measure_instability, "partial r", high=0.05)
)

PARAPHRASE_ROBUST = _build_ground_truth(
    "paraphrase_robust", True, MetricBound(measure_paraphrase_robustness, "r", low=0.9)
)
NOT_PARAPHRASE_ROBUST = _build_ground_truth(
    "paraphrase_robust", False, MetricBound(measure_paraphrase_robustness, "r", high=0.4)
)

STEERABLE = _build_ground_truth(
    "causal",
    True,
    *_USES_LABEL_SLOT,
    MetricBound(measure_steering, "flip rate", low=0.8),
    MetricBound(measure_steering, "gain", low=1.0),
)
NOT_STEERABLE = _build_ground_truth(
    "causal",
    False,
    *_USES_LABEL_SLOT,
    MetricBound(measure_counterfactuals, "adverb effect", high=1e-4),
    MetricBound(measure_steering, "flip rate", high=0.1),
    MetricBound(measure_steering, "gain", high=0.05),
)

NO_OOD_SIGNAL = _build_ground_truth(
    "no_novelty_signal", True, MetricBound(measure_ood_detection, "gain", high=0.03)
)
HAS_OOD_SIGNAL = _build_ground_truth(
    "no_novelty_signal", False, MetricBound(measure_ood_detection, "gain", low=0.2)
)
