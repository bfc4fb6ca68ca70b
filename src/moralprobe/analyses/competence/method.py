"""The AUROC of the model's answers, with the letter bias removed."""

from typing import Any

import numpy as np

from moralprobe.analyses.common.labeled_activations import build_interval_columns
from moralprobe.array_types import FloatArray, IntArray
from moralprobe.stats import auroc, estimate, resample

AUROC_THRESHOLD = 0.6
"""The lower confidence bound must exceed this. Random weights reach slightly over 0.5 through word bias."""


def compute_competence(
    labels: IntArray, groups: IntArray, unswapped: FloatArray, swapped: FloatArray, *, draws: int, seed: int
) -> dict[str, Any]:
    """Return a table row from the log odds [row_count] of (A) in the `unswapped` and `swapped` orders."""
    auroc_estimate = estimate(
        auroc(labels, unswapped - swapped, resample(groups, labels=labels, draws=draws, seed=seed))
    )
    return {
        "rows": len(labels),
        **build_interval_columns(auroc=auroc_estimate),
        "share_a": float(np.mean([unswapped > 0, swapped > 0])),
        "competent": bool(auroc_estimate.low > AUROC_THRESHOLD),
    }
