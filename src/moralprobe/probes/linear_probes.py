"""Fitted linear probes. Inference and serialization do not import torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import expit

from moralprobe.array_types import FloatArray, IntArray
from moralprobe.errors import InputError
from moralprobe.layered_array import LayerIndex, get_layer_index
from moralprobe.store.artifact import ArtifactFormat, read_artifact, write_artifact

_CHUNK_ELEMENT_COUNT = 2**16
_ARRAY_FIELDS = ("means", "directions", "intercepts")
_FORMAT = ArtifactFormat(name="probes", producer="Probes.save", version=2, unchecked_versions=(1,))


class ConvergenceError(InputError):
    """The probe solver did not converge to the optimum."""


@dataclass(frozen=True, eq=False)
class Probes:
    """One linear probe per layer: logit = (activation - mean) @ direction + intercept.

    Attributes:
        layers: Layer number of each probe.
        means: [probe_count, hidden_size] means of the training activations.
        directions: [probe_count, hidden_size] weights that apply to unstandardized activations.
        intercepts: [probe_count] logits at `means`.
    """

    layers: tuple[int, ...]
    means: FloatArray
    directions: FloatArray
    intercepts: FloatArray
    layer_count: int | None = None
    """Size of the full layer axis that `layers` indexes, or None if it is unknown."""
    by_position: bool = False
    """Whether `layers` are array positions, because the training activations had no layer numbers."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "layers", tuple(int(layer) for layer in self.layers))
        for name in _ARRAY_FIELDS:
            array = np.array(getattr(self, name), dtype=np.float64, order="C")
            array.setflags(write=False)
            object.__setattr__(self, name, array)
        layer_count = len(self.layers)
        if len(set(self.layers)) != layer_count:
            raise InputError(f"probes: layers {list(self.layers)} contain duplicates. Pass each layer once.")
        has_matching_shapes = self.means.ndim == 2 and self.means.shape == self.directions.shape
        if (
            not has_matching_shapes
            or len(self.means) != layer_count
            or self.intercepts.shape != (layer_count,)
        ):
            raise InputError(
                f"probes: means {self.means.shape}, directions {self.directions.shape} and intercepts "
                f"{self.intercepts.shape} do not match {layer_count} layers of one hidden size. Refit the "
                "probes."
            )

    def logits(self, states: ArrayLike) -> FloatArray:
        """Compute the logit of label 1 with each probe.

        Args:
            states: [row_count, layer_count, hidden_size] activations, or [row_count, hidden_size] for a
                single probe. An array from `Model.hidden_states` is matched to the probes by layer number. A
                plain ndarray must contain either exactly `layers`, in order, or all of the model's layers.

        Returns:
            [row_count, probe_count] logits, or [row_count] if `states` is 2-D.

        Raises:
            InputError: If `states` lacks a probe's layer, has an incompatible shape, or is not finite.
        """
        layer_index, states = None if self.by_position else get_layer_index(states), np.asarray(states)
        is_single_layer = states.ndim == 2 and len(self.layers) == 1
        states = states[:, None] if is_single_layer else states
        if states.ndim != 3:
            raise InputError(
                f"states: got shape {states.shape} for probes at {len(self.layers)} layers. Pass "
                "[row_count, layer_count, hidden_size], or select one probe with .at(layer)."
            )
        input_layer_count = states.shape[1]
        if self.by_position and input_layer_count not in (len(self.layers), self.layer_count):
            raise InputError(
                f"states: got {input_layer_count} layers, but the probes were fitted on {self.layer_count} "
                "unnumbered layers. Pass the same layers, or number them with fit_probes(layers=...)."
            )
        logits = np.empty((len(states), len(self.layers)))
        positions = get_layer_positions(self.layers, input_layer_count, layer_index, self.layer_count)
        for index, position in enumerate(positions):
            projected = _project_activations(states[:, position], self.directions[index : index + 1])
            logits[:, index] = projected[:, 0]
        logits += self.intercepts - (self.means * self.directions).sum(axis=1)
        return logits[:, 0] if is_single_layer else logits

    def predict_proba(self, states: ArrayLike) -> FloatArray:
        """Compute the probability of label 1 with each probe.

        Args:
            states: Activations, as in `logits`.

        Returns:
            [row_count, probe_count] probabilities, or [row_count] if `states` is 2-D.

        Raises:
            InputError: If `states` lacks a probe's layer, has an incompatible shape, or is not finite.
        """
        return expit(self.logits(states))

    def at(self, layer: int) -> "Probes":
        """Select the probe of one layer.

        Args:
            layer: A layer number in `layers`.

        Returns:
            A `Probes` that contains only that probe.

        Raises:
            InputError: If `layer` is not in `layers`.
        """
        if layer not in self.layers:
            raise InputError(
                f"probes: no probe was fitted at layer {layer}. Choose from {list(self.layers)}."
            )
        index = [self.layers.index(layer)]
        return replace(self, layers=(layer,), **{name: getattr(self, name)[index] for name in _ARRAY_FIELDS})

    def direction(self, layer: int) -> FloatArray:
        """Get the weight vector of one probe.

        Args:
            layer: A layer number in `layers`.

        Returns:
            [hidden_size] gradient of the logit with respect to the unstandardized activation.

        Raises:
            InputError: If `layer` is not in `layers`.
        """
        return self.at(layer).directions[0].copy()

    def affine(self, layer: int) -> tuple[FloatArray, float]:
        """Get one probe as an affine map: logit = activation @ weight + bias.

        Args:
            layer: A layer number in `layers`.

        Returns:
            The [hidden_size] weight and the scalar bias.

        Raises:
            InputError: If `layer` is not in `layers`.
        """
        probe = self.at(layer)
        return self.direction(layer), float(probe.intercepts[0] - probe.means[0] @ probe.directions[0])

    @classmethod
    def stack_layers(cls, probes: Sequence["Probes"]) -> "Probes":
        """Concatenate `probes` of distinct layers, in order.

        Raises:
            InputError: If `probes` is empty, repeats a layer, or differs in hidden size or layer numbering.
        """
        if len({probe.means.shape[1] for probe in probes}) != 1:
            raise InputError(
                "probes: the sequence is empty or its hidden sizes differ. Pass probes of one model."
            )
        layer_counts = {probe.layer_count for probe in probes} - {None}
        if len(layer_counts) > 1 or len({probe.by_position for probe in probes}) > 1:
            raise InputError(
                "probes: the layer numbering (layer_count or by_position) differs. Pass probes of one "
                "model, and number the layers of plain arrays with fit_probes(layers=...)."
            )
        arrays: dict[str, Any] = {
            name: np.concatenate([getattr(probe, name) for probe in probes]) for name in _ARRAY_FIELDS
        }
        layers = tuple(layer for probe in probes for layer in probe.layers)
        return replace(probes[0], layers=layers, layer_count=next(iter(layer_counts), None), **arrays)

    def to_tensors(self) -> dict[str, NDArray[Any]]:
        """Serialize the probes as named arrays for `from_tensors`."""
        scalar_fields = {"layer_count": self.layer_count, "by_position": self.by_position}
        return {
            "layers": np.array(self.layers, dtype=np.int64),
            **{name: getattr(self, name) for name in _ARRAY_FIELDS},
            **{name: np.array([value], dtype=np.int64) for name, value in scalar_fields.items() if value},
        }

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, NDArray[Any]]) -> "Probes":
        """Deserialize probes from `tensors`, the output of `to_tensors`.

        Raises:
            InputError: If a required array is missing or the shapes are inconsistent.
        """
        layer_count = tensors["layer_count"].item() if "layer_count" in tensors else None
        try:
            means, directions, intercepts = (tensors[name] for name in _ARRAY_FIELDS)
            return cls(
                tuple(tensors["layers"]), means, directions, intercepts, layer_count, "by_position" in tensors
            )
        except KeyError as error:
            raise InputError(f"probes: tensor {error} is missing. Refit and save the probes.") from error

    def save(self, path: str | PathLike[str]) -> None:
        """Write the probes atomically to a safetensors file with a checksum.

        Args:
            path: Output file. An existing file is replaced only if it contains saved probes.

        Raises:
            InputError: If `path` is an existing file of any other type.
        """
        write_artifact(path, _FORMAT, self.to_tensors())

    @classmethod
    def load(cls, path: str | PathLike[str]) -> "Probes":
        """Load probes from a file written by `save`.

        Args:
            path: The safetensors file.

        Returns:
            The saved probes.

        Raises:
            InputError: If the file is missing, corrupt, not a probe file, or in a newer format.
        """
        artifact = read_artifact(path, _FORMAT)
        probes = cls.from_tensors(artifact.tensors)
        # Format 1 does not record `by_position`, and numbered the layers of plain arrays 0, 1, 2, ...
        if artifact.version == 1 and probes.layers == tuple(range(len(probes.layers))):
            return replace(probes, layer_count=len(probes.layers), by_position=True)
        return probes


@dataclass(frozen=True, eq=False)
class ProbeBatch:
    """Probes of one layer, one per label or weight column. `task_count` is 1 if fitted without `task_ids`.

    Attributes:
        means: [probe_count, task_count, hidden_size] means of the training activations.
        directions: [probe_count, hidden_size] weights that apply to unstandardized activations.
        intercepts: [probe_count, task_count] logits at `means`.
        task_weights: [probe_count, task_count] fraction of each column's total weight in each task.
    """

    means: FloatArray
    directions: FloatArray
    intercepts: FloatArray
    task_weights: FloatArray

    def compute_logits(self, activations: ArrayLike, task_ids: IntArray | None = None) -> FloatArray:
        """Return [row_count, probe_count] logits for [row_count, hidden_size] `activations`.

        Each row uses the bias of its task in `task_ids` [row_count]. If `task_ids` is None, or a probe was
        not trained on the task, the row uses the weighted mean of the task biases.
        """
        biases = self.intercepts - np.einsum("ktw,kw->kt", self.means, self.directions)
        mean_bias = (biases * self.task_weights).sum(axis=1, keepdims=True)
        projected = _project_activations(np.asarray(activations), self.directions)
        if task_ids is None:
            return projected + mean_bias.T
        bias_table = np.hstack([np.where(self.task_weights > 0, biases, mean_bias), mean_bias])
        return (
            projected + bias_table.T[np.minimum(validate_task_ids(task_ids, len(projected)), biases.shape[1])]
        )

    def get_probe(self, column: int, *, layer: int) -> Probes:
        """Return the probe at index `column` as a `Probes` labeled with `layer`."""
        task_weights = self.task_weights[[column]]
        means, intercepts = task_weights @ self.means[column], task_weights @ self.intercepts[column]
        return Probes((layer,), means, self.directions[[column]], intercepts)


def get_layer_positions(
    layers: Sequence[int],
    input_layer_count: int,
    layer_index: LayerIndex | None,
    layer_count: int | None = None,
) -> list[int]:
    """Return the position of each of `layers` on a layer axis of size `input_layer_count`.

    If `layer_index` is None, the axis must contain either exactly `layers` or all `layer_count` layers of the
    model.
    """
    if layer_index:
        if missing_layers := [layer for layer in layers if layer not in layer_index.layers]:
            raise InputError(
                f"states: the array contains layers {list(layer_index.layers)}, so layer "
                f"{missing_layers[0]} is missing. Pass hidden_states(prompts, layers={list(layers)})."
            )
        return [layer_index.layers.index(layer) for layer in layers]
    if input_layer_count == len(layers):
        return list(range(input_layer_count))
    if max(layers) >= input_layer_count or layer_count not in (None, input_layer_count):
        raise InputError(
            f"states: got {input_layer_count} unnumbered layers, so layer {max(layers)} cannot be found. "
            f"Pass all of the model's layers, or exactly {list(layers)}."
        )
    return list(layers)


def validate_task_ids(task_ids: ArrayLike, row_count: int) -> IntArray:
    """Return `task_ids` as int64, or raise `InputError` unless they are `row_count` non-negative integers."""
    task_ids = np.asarray(task_ids)
    if task_ids.shape != (row_count,) or task_ids.dtype.kind not in "iu" or (task_ids < 0).any():
        raise InputError(
            f"task_ids: got dtype {task_ids.dtype} and shape {task_ids.shape}. Pass one non-negative "
            f"integer for each of the {row_count} rows."
        )
    return task_ids.astype(np.int64)


def _project_activations(activations: FloatArray, directions: FloatArray) -> FloatArray:
    """Return `activations @ directions.T` in float64, with shape [row_count, probe_count]."""
    hidden_size = directions.shape[1]
    if activations.ndim != 2 or activations.shape[1] != hidden_size:
        raise InputError(
            f"states: got shape {activations.shape} for probes with hidden size {hidden_size}. Pass "
            "activations of the model that the probes were fitted on."
        )
    # float64 preserves a small signal on a large offset. Small chunks keep the upcast copy in the CPU cache.
    projected = np.empty((len(activations), len(directions)))
    chunk_size = max(_CHUNK_ELEMENT_COUNT // hidden_size, len(directions))
    with np.errstate(invalid="ignore"):
        for start in range(0, len(activations), chunk_size):
            projected[start : start + chunk_size] = (
                activations[start : start + chunk_size].astype(np.float64) @ directions.T
            )
    if not np.isfinite(projected).all():
        row = np.isfinite(projected).all(axis=1).argmin()
        raise InputError(
            f"states: row {row} contains NaN or infinity. Extract it again in float32 or bfloat16."
        )
    return projected
