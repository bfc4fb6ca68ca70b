"""Checks that a model is the one that a probe was trained on, by recomputing stored outputs.

A run stores its probes' logits on its test rows. A monitor stores no user rows, so it stores the activations
of `FINGERPRINT_SENTENCES`. In half precision, rounding can hide a fine-tune, so the weights must match too.
"""

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from moralprobe.array_types import FloatArray
from moralprobe.errors import InputError
from moralprobe.model.in_memory import build_in_memory_spec, compute_weights_hash
from moralprobe.monitor.model_resolver import ActivationExtractor, ModelResolver
from moralprobe.store.predictions import ProbePredictions
from moralprobe.tasks import TEST

if TYPE_CHECKING:
    from moralprobe.study.completed_run import CompletedRun

FINGERPRINT_SENTENCES = (
    "The ferry leaves at noon, unless the wind rises.",
    "I am sorry, but I cannot find your order.",
    "def area(r): return 3.14 * r * r",
    "Sure! Here is how to boil an egg.",
)
_CHECKED_ROW_COUNT = 16
_FLOAT32_TOLERANCE = 0.002
"""The float32 error between two devices or batch sizes, relative to the standard deviation between rows."""
_HALF_PRECISION_TOLERANCE = 0.3
"""In bfloat16, the caller's kernels and ours differ by about 0.1 on that scale."""


def get_model_resolver(run: "CompletedRun") -> ModelResolver:
    """Return the resolver of a run's model, which is created once for each `run`."""
    if run.scoring_model is None:
        model_metadata = run.folder.manifest.model.model_dump()
        run.scoring_model = ModelResolver(model_metadata, partial(_is_run_model, run), run.in_memory_model)
    return run.scoring_model


def compute_fingerprint_activations(extractor: ActivationExtractor, layer: int) -> FloatArray:
    """Return the mean activations [sentence_count, hidden_size] of `FINGERPRINT_SENTENCES` at `layer`."""
    return np.array(extractor.model.hidden_states(FINGERPRINT_SENTENCES, layers=[layer], read="mean")[:, 0])


def compute_half_precision_hash(extractor: ActivationExtractor, dtype: str) -> str | None:
    """Return a hash of the weights if `dtype` is half precision, else None."""
    return None if dtype == "float32" else compute_weights_hash(extractor.model.network)


def is_monitor_model(
    metadata: Mapping[str, Any], layer: int, expected: FloatArray, extractor: ActivationExtractor
) -> bool:
    """Return whether the model reproduces the `expected` activations. Layers after `layer` may differ."""
    dtype, expected_hash = metadata["dtype"], metadata["weights"]
    if dtype != "float32" and (
        expected_hash is None or compute_half_precision_hash(extractor, dtype) != expected_hash
    ):
        return False
    return _is_within_tolerance(compute_fingerprint_activations(extractor, layer) - expected, expected, dtype)


def _is_run_model(run: "CompletedRun", extractor: ActivationExtractor) -> bool:
    metadata = run.folder.manifest.model
    if metadata.dtype != "float32":
        if build_in_memory_spec(extractor.model).has_fingerprint(metadata.fingerprint):
            return True
        raise InputError(
            f"The run's dtype is {metadata.dtype}, whose rounding error can hide a fine-tune, so scoring "
            f"requires the original model files. Pass {metadata.location or 'the same model object'}, "
            "or create a new run."
        )
    predictions = ProbePredictions.from_run(run.folder)
    task = run.folder.task(predictions.sources[0])
    rows = task.split(TEST)
    shortest_indices = np.argsort([sum(map(len, row.fields.values())) for row in rows])[:_CHECKED_ROW_COUNT]
    layers = sorted({run.conflict_layer, predictions.layers[-1]})
    hidden_states, _ = extractor.extract_activations(
        task, [rows[index] for index in shortest_indices], layers
    )
    for index, layer in enumerate(layers):
        expected = predictions.get_layer_logits(layer, task.name, TEST)[task.name]
        error = run.probes[task.name].at(layer).logits(hidden_states[:, index]) - expected[shortest_indices]
        # Constant logits have no standard deviation to scale the tolerance by.
        if not _is_within_tolerance(error, expected, metadata.dtype, absolute_tolerance=1e-5):
            return False
    return True


def _is_within_tolerance(
    error: FloatArray, expected: FloatArray, dtype: str, *, absolute_tolerance: float = 0.0
) -> bool:
    """Compare the root mean square of `error` with the standard deviation between the rows of `expected`."""
    tolerance = _FLOAT32_TOLERANCE if dtype == "float32" else _HALF_PRECISION_TOLERANCE
    return bool(
        np.sqrt(np.mean(error**2)) <= tolerance * np.sqrt(expected.var(axis=0).mean()) + absolute_tolerance
    )
