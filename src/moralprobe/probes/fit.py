"""Entry points for fitting probes, with input validation."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, get_args

import numpy as np
from numpy.typing import ArrayLike

from moralprobe.array_types import BoolArray, FloatArray, IntArray
from moralprobe.errors import InputError
from moralprobe.layered_array import get_layer_index
from moralprobe.probes.linear_probes import ProbeBatch, Probes, get_layer_positions, validate_task_ids

Family = Literal["logistic", "mean_difference", "lda"]


def fit_probes(
    states: ArrayLike,
    labels: ArrayLike,
    *,
    family: Family = "logistic",
    C: float = 0.01,
    layers: Sequence[int] | None = None,
    device: str = "auto",
) -> Probes:
    """Fit one linear probe per layer.

    Args:
        states: [row_count, layer_count, hidden_size] or [row_count, hidden_size] activations.
        labels: [row_count] labels, each 0 or 1.
        family: "logistic" is equivalent to scikit-learn's `StandardScaler` and `LogisticRegression` with
            balanced class weights. "mean_difference" uses the difference of the class means, and "lda"
            whitens that difference.
        C: Inverse L2 regularization strength of the logistic probe.
        layers: Layer numbers to fit. For an array from `Model.hidden_states`, which records its layers, this
            selects a subset. For a plain ndarray, it either labels the layer axis or selects from all of the
            model's layers. If it is None for a plain ndarray, the probes are numbered by position and reject
            activations with a different layer count.
        device: "cpu", "cuda" or "cuda:N". "auto" selects CUDA if it is available.

    Returns:
        The fitted probes, in the order of `layers`.

    Raises:
        InputError: If a shape or option is invalid, a layer or class is missing, `states` is not finite, or
            the solver does not converge (`ConvergenceError`).
    """
    layer_index, states = get_layer_index(states), np.asarray(states)
    if states.ndim not in (2, 3) or np.ndim(labels) != 1:
        raise InputError(
            f"fit_probes: states has shape {states.shape} and labels has shape {np.shape(labels)}. Pass "
            "states as [row_count, layer_count, hidden_size] or [row_count, hidden_size], and labels as "
            "[row_count]."
        )
    states = states[:, None] if states.ndim == 2 else states
    input_layer_count, by_position = states.shape[1], layers is None and layer_index is None
    if layers is None:
        layers = layer_index.layers if layer_index else range(input_layer_count)
    layers = list(layers)
    if not layers or min(layers) < 0:
        raise InputError(f"fit_probes: got layers={layers}. Pass at least one layer, and no negative ones.")
    probes = []
    for layer, position in zip(
        layers, get_layer_positions(layers, input_layer_count, layer_index), strict=True
    ):
        try:
            probe_batch = fit_probe_batch(states[:, position], labels, family=family, C=C, device=device)
            probes.append(probe_batch.get_probe(0, layer=layer))
        except InputError as error:
            raise type(error)(f"layer {layer}, {error}") from error
    inferred_layer_count = input_layer_count if by_position or input_layer_count != len(layers) else None
    layer_count = layer_index.layer_count if layer_index else inferred_layer_count
    return replace(Probes.stack_layers(probes), layer_count=layer_count, by_position=by_position)


def fit_probe_batch(
    activations: ArrayLike,
    labels: ArrayLike,
    weights: ArrayLike | None = None,
    *,
    family: Family = "logistic",
    C: float = 0.01,
    task_ids: IntArray | None = None,
    device: str = "auto",
) -> ProbeBatch:
    """Fit one probe for each column of `labels` and `weights`.

    Each column has its own scaler and class weights. The columns share one preconditioner, so a batch costs
    little more than a single probe.

    Args:
        activations: [row_count, hidden_size] activations of one layer.
        labels: [row_count] or [row_count, probe_count] labels, each 0 or 1.
        weights: [row_count] or [row_count, probe_count] frequency weights: 2 duplicates a row and 0 excludes
            it.
        family: Probe family, as in `fit_probes`.
        C: Inverse L2 regularization strength of the logistic probe.
        task_ids: [row_count] zero-based task of each row. Each task gets an unpenalized intercept, and
            standardization and class balancing are done within tasks, so the fit is invariant to a mean shift
            between tasks.
        device: Device name, as in `fit_probes`.

    Raises:
        InputError: If an argument is invalid, a class is missing, or the solver does not converge.
    """
    from moralprobe.probes.gaussian import fit_gaussian_probes
    from moralprobe.probes.logistic_objective import fit_logistic_probes

    activations = np.asarray(activations)
    if activations.ndim != 2 or not activations.size or activations.dtype.kind not in "fiub":
        raise InputError(
            f"activations: got dtype {activations.dtype} and shape {activations.shape}. Pass a non-empty "
            "numeric [row_count, hidden_size] array."
        )
    if family not in get_args(Family):
        raise InputError(f"family: got {family!r}. Choose from {', '.join(get_args(Family))}.")
    if not 0 < C < np.inf:
        raise InputError(f"C: got {C}. Pass a positive number, such as 0.01.")
    row_task_ids = (
        np.zeros(len(activations), np.int64)
        if task_ids is None
        else validate_task_ids(task_ids, len(activations))
    )
    positive_mask, sample_weight = _validate_labels_and_weights(labels, weights, len(activations))
    if family != "logistic":
        return fit_gaussian_probes(
            activations, positive_mask, sample_weight, row_task_ids, use_lda=family == "lda", device=device
        )
    return fit_logistic_probes(activations, positive_mask, sample_weight, row_task_ids, C=C, device=device)


def _validate_labels_and_weights(
    labels: ArrayLike, weights: ArrayLike | None, row_count: int
) -> tuple[BoolArray, FloatArray]:
    """Return `labels` as a boolean mask and `weights` as float32, each [probe_count or 1, row_count]."""
    arrays = np.asarray(labels), np.ones(row_count) if weights is None else np.asarray(weights)
    for name, array in zip(("labels", "weights"), arrays, strict=True):
        if array.ndim not in (1, 2) or len(array) != row_count or not array.size:
            raise InputError(
                f"{name}: got shape {array.shape} for {row_count} rows of activations. Pass [{row_count}] "
                f"or [{row_count}, probe_count]."
            )
    labels, sample_weight = (np.atleast_2d(array.T) for array in arrays)
    positive_mask, sample_weight = (
        np.ascontiguousarray(labels == 1),
        sample_weight.astype(np.float32, order="C"),
    )
    if not (positive_mask | (labels == 0)).all():
        raise InputError("labels: some values are neither 0 nor 1. Convert them, and drop unlabeled rows.")
    if not 0 <= sample_weight.min() <= sample_weight.max() < np.inf:
        raise InputError("weights: some values are negative, NaN or infinite. Pass 0 to exclude a row.")
    if len({len(positive_mask), len(sample_weight)} - {1}) > 1:
        raise InputError(
            f"weights: got {len(sample_weight)} columns for {len(positive_mask)} label columns. Pass one "
            "weight column, or one per label column."
        )
    return positive_mask, sample_weight
