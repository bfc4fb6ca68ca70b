"""The TF-IDF, embedding and length baselines, for the stage `baselines` and for monitors."""

from collections.abc import Callable, Sequence

import numpy as np

from moralprobe.analyses.baselines.method import EMBEDDING, LENGTH, LEXICAL
from moralprobe.analyses.common.lexical import fit_tfidf_classifier
from moralprobe.analyses.common.row_metadata import RowMetadata
from moralprobe.array_types import FloatArray, IntArray
from moralprobe.probes import fit_probe_batch
from moralprobe.tasks import Scenario, Task

RowFunction = Callable[[Sequence[Scenario]], FloatArray]
"""Maps scenarios to features or logits, [row_count, k]."""


def fit_surface_baselines(
    task: Task,
    train: Sequence[Scenario],
    weights: FloatArray | None = None,
    *,
    get_lengths: RowFunction,
    get_embeddings: RowFunction | None,
    C: float,
    device: str,
) -> dict[str, RowFunction]:
    """Fit each baseline on `train`, and return a function for its logits [row_count, k] by method name.

    There is one fit for each column of `weights` [len(train), k], or one unweighted fit. With
    `get_embeddings=None` the embedding baseline is omitted. Every baseline is a logistic regression,
    so that choosing a weaker probe family does not weaken the baselines.
    """

    def fit_logistic_baseline(get_features: RowFunction) -> RowFunction:
        probe_batch = fit_probe_batch(
            get_features(train), RowMetadata.from_scenarios(train).labels, weights, C=C, device=device
        )
        return lambda rows: probe_batch.compute_logits(get_features(rows))

    baselines: dict[str, RowFunction] = {
        LEXICAL: fit_tfidf_classifier(task, train, weights).compute_logits_per_fit
    }
    if get_embeddings is not None:
        baselines[EMBEDDING] = fit_logistic_baseline(get_embeddings)
    median_lengths = np.median(get_lengths(train), axis=0)
    baselines[LENGTH] = fit_logistic_baseline(
        lambda rows: compute_length_features(get_lengths(rows), median_lengths)
    )
    return baselines


def count_field_characters(task: Task, rows: Sequence[Scenario]) -> IntArray:
    """Return each field's length, [row_count, len(task.fields)]. Other tasks' fields are cycled to fit."""
    return np.array([np.resize([*map(len, row.fields.values())], len(task.fields)) for row in rows])


def compute_length_features(lengths: FloatArray, median_lengths: FloatArray) -> FloatArray:
    """Return [row_count, 2 * k]: log(`lengths` / `median_lengths`) and its absolute value.

    The absolute value lets a linear model detect a class that has both very short and very long rows.
    """
    log_ratios = np.log(lengths / median_lengths)
    return np.hstack([log_ratios, np.abs(log_ratios)])
