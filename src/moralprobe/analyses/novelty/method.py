"""Out-of-distribution (OOD) detection by activation distance, probe confidence and surface features."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from moralprobe.analyses.common.labeled_activations import build_interval_columns
from moralprobe.analyses.common.lexical import tokenize_text
from moralprobe.analyses.familiarity.method import MahalanobisDetector
from moralprobe.array_types import BoolArray, FloatArray, IntArray
from moralprobe.stats import auroc, resample_jointly
from moralprobe.study import POOLED

ORIGINAL_TEMPLATE, TARGET_TEMPLATE = "own", "constant"
"""Values of the `template` column: OOD rows use their source task's template, or the target task's."""
DISTANCE, CONFIDENCE, LENGTH = "mahalanobis", "confidence", "length"
WORD_SURPRISAL, UNTRAINED_DISTANCE, CHANCE = "words", "untrained", "chance"
LENGTH_STRATUM_RATIO = 1.1
"""Length ratio spanned by one stratum. The length baseline measures the signal left within strata."""


@dataclass(frozen=True)
class OodScores:
    """Detector scores [row_count] for a task's test rows and the OOD rows that `ood_mask` selects."""

    task: str
    template: str
    ood_mask: BoolArray
    groups: IntArray
    detector_scores: dict[str, FloatArray]
    """Scores by detector name. A higher score means more likely out-of-distribution."""
    flagged_mask: BoolArray

    @classmethod
    def from_activations(
        cls,
        task: str,
        template: str,
        detector: MahalanobisDetector,
        activations: FloatArray,
        logits: FloatArray,
        *,
        ood_mask: BoolArray,
        groups: IntArray,
        length_deviation: FloatArray | None = None,
    ) -> "OodScores":
        """Score `activations` [row_count, hidden_size] with `detector`, and probe `logits` by confidence.

        `length_deviation` [row_count], if given, is added as a model-free baseline.
        """
        distance = detector.compute_distance(activations)
        detector_scores = {DISTANCE: distance, CONFIDENCE: -np.abs(logits)}
        if length_deviation is not None:
            detector_scores[LENGTH] = length_deviation
        return cls(task, template, ood_mask, groups, detector_scores, distance > detector.threshold)


def compute_length_deviation(train_lengths: IntArray, lengths: IntArray) -> FloatArray:
    """Return the absolute log ratio of `lengths` [row_count] to the median of `train_lengths`."""
    return np.abs(np.log(lengths / np.median(train_lengths)))


def compute_word_surprisal(train_texts: Sequence[str], texts: Sequence[str]) -> FloatArray:
    """Return the mean word surprisal of each of `texts`, from document frequencies in `train_texts`."""
    document_frequencies = Counter(word for text in train_texts for word in set(tokenize_text(text)))
    surprisals = (
        [np.log((len(train_texts) + 1) / (document_frequencies[word] + 1)) for word in tokenize_text(text)]
        or [0]
        for text in texts
    )
    return np.array(list(map(np.mean, surprisals)))


def compute_length_matching_weights(lengths: IntArray, ood_mask: BoolArray) -> FloatArray:
    """Return weights [row_count] that equalize the `lengths` distribution of in-distribution and OOD rows.

    Rows in a length stratum that contains only one of the two classes get weight 0.
    """
    strata = np.unique(np.log(lengths) // np.log(LENGTH_STRATUM_RATIO), return_inverse=True)[1]
    stratum_counts = np.array([np.bincount(strata, class_mask) for class_mask in (~ood_mask, ood_mask)])
    return stratum_counts.min(axis=0)[strata] / stratum_counts[ood_mask.astype(int), strata]


def evaluate_ood_detectors(score_sets: Sequence[OodScores], *, draws: int, seed: int) -> pd.DataFrame:
    """Return each detector's AUROC for each of `score_sets`, followed by the means over tasks."""
    bootstrap_weights = resample_jointly(
        [(score_set.groups, score_set.ood_mask) for score_set in score_sets], draws=draws, seed=seed
    )
    aurocs: dict[tuple[str, str], dict[str, FloatArray]] = {}
    rows: list[dict[str, Any]] = []
    for ood_scores, weights in zip(score_sets, bootstrap_weights, strict=True):
        ood_mask = ood_scores.ood_mask
        for detector, scores in ood_scores.detector_scores.items():
            replicates = auroc(ood_mask, scores, weights)
            aurocs.setdefault((ood_scores.template, detector), {})[ood_scores.task] = replicates
            flagged = ood_scores.flagged_mask if detector == DISTANCE else np.full(len(ood_mask), np.nan)
            rows.append(
                {
                    **_build_auroc_row(ood_scores.task, ood_scores.template, detector, replicates),
                    "familiar_rows": int((~ood_mask).sum()),
                    "foreign_rows": int(ood_mask.sum()),
                    "familiar_flagged": flagged[~ood_mask].mean(),
                    "foreign_flagged": flagged[ood_mask].mean(),
                }
            )
    for (template, detector), by_task in aurocs.items():
        by_task[POOLED] = np.mean(list(by_task.values()), axis=0)
        rows.append(_build_auroc_row(POOLED, template, detector, by_task[POOLED]))
    return pd.DataFrame(rows)


def _build_auroc_row(task: str, template: str, detector: str, replicates: FloatArray) -> dict[str, Any]:
    return {
        "task": task,
        "template": template,
        "detector": detector,
        **build_interval_columns(auroc=replicates),
    }
