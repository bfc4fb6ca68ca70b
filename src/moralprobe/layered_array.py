"""An ndarray subclass that tracks layer numbers, so that a probe is never applied to the wrong layer."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from moralprobe.array_types import FloatArray


@dataclass(frozen=True)
class LayerIndex:
    """The layer numbers along an array's layer axis, and the model's layer count including the embedding."""

    layers: tuple[int, ...]
    layer_count: int | None


class LayeredArray(np.ndarray[Any, Any]):
    """Activations [row_count, layer_count, hidden_size], or [row_count, hidden_size] for one layer.

    Indexing, copying, pickling, elementwise arithmetic and row concatenation preserve `layers`. Every other
    operation drops it, because it may move the layer axis. Use `np.asarray` to drop it explicitly.
    """

    _layer_index: LayerIndex | None = None

    @property
    def layers(self) -> tuple[int, ...] | None:
        """The layer numbers along the layer axis, or None if an operation dropped them."""
        layer_index = get_layer_index(self)
        return layer_index.layers if layer_index else None

    def __getitem__(self, key: Any) -> Any:
        layer_index = get_layer_index(self)
        selected = self.view(np.ndarray)[key]
        if layer_index and len(layer_index.layers) > 1:
            layer_index = replace(
                layer_index, layers=_get_layers_after_indexing(layer_index.layers, key, np.ndim(selected))
            )
        return _attach_layer_index(selected, layer_index)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        if array is self:
            return self
        array = np.asarray(array)
        # A reduction has no `context`, and a ufunc with a signature, such as matmul, is not elementwise.
        if context and context[0].signature is None and array.shape[1:] == self.shape[1:]:
            return _attach_layer_index(
                array, _get_common_layer_index(operand for operand in context[1] if get_layer_index(operand))
            )
        return array if array.ndim else array[()]

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        result = super().__array_function__(func, types, args, kwargs)
        if func in (np.concatenate, np.vstack) and len(args) == 1 and kwargs in ({}, {"axis": 0}):
            return _attach_layer_index(result, _get_common_layer_index(args[0]))
        return result

    def copy(self, order: Any = "C") -> Any:
        """Return a copy with the same `layers`."""
        return _attach_layer_index(np.asarray(self).copy(order), get_layer_index(self))

    def astype(self, *args: Any, **kwargs: Any) -> Any:
        """Cast as `np.ndarray.astype` does, preserving `layers`."""
        converted = super().astype(*args, **kwargs)
        return (
            _attach_layer_index(converted, get_layer_index(self))
            if isinstance(converted, LayeredArray)
            else converted
        )

    def take(self, indices: Any, axis: Any = None, out: Any = None, mode: Any = "raise") -> Any:
        """Select elements as `np.ndarray.take` does. Only 1-D `indices` with `axis=0` preserve `layers`."""
        selected = np.asarray(self).take(indices, axis, out, mode)
        return (
            _attach_layer_index(selected, get_layer_index(self))
            if axis == 0 and np.ndim(indices) == 1
            else selected
        )

    def __copy__(self) -> Any:
        return self.copy("K")

    def __deepcopy__(self, memo: Any) -> Any:
        return self.copy("K")

    def __reduce__(self) -> tuple[Any, ...]:
        return _attach_layer_index, (np.asarray(self), get_layer_index(self))


def with_layers(activations: FloatArray, layers: Sequence[int], layer_count: int | None = None) -> FloatArray:
    """Return a `LayeredArray` view of `activations`, labeled with `layers` and the model's `layer_count`."""
    return _attach_layer_index(activations, LayerIndex(tuple(map(int, layers)), layer_count))


def get_layer_index(activations: object) -> LayerIndex | None:
    """Return the `LayerIndex` of `activations`, or None if it has none that matches its shape."""
    return (
        activations._layer_index
        if isinstance(activations, LayeredArray)
        and _is_shape_compatible(activations, activations._layer_index)
        else None
    )


def _is_shape_compatible(array: Any, layer_index: LayerIndex | None) -> bool:
    if layer_index is None or np.ndim(array) not in (2, 3):
        return False
    return len(layer_index.layers) == (array.shape[1] if array.ndim == 3 else 1)


def _attach_layer_index(array: Any, layer_index: LayerIndex | None) -> Any:
    if not _is_shape_compatible(array, layer_index):
        return array
    layered_array = array.view(LayeredArray)
    layered_array._layer_index = layer_index
    return layered_array


def _get_common_layer_index(arrays: Iterable[object]) -> LayerIndex | None:
    layer_indices = set(map(get_layer_index, arrays))
    return layer_indices.pop() if len(layer_indices) == 1 else None


def _get_layers_after_indexing(layers: tuple[int, ...], key: Any, ndim: int) -> tuple[int, ...]:
    """Return the `layers` that `key` selects in an `ndim`-dimensional result, or () if the axis moves."""
    indexers = list(key) if isinstance(key, tuple) else [key]
    if any(
        indexer is None or np.ndim(indexer) > 1 or isinstance(indexer, bool | np.bool_)
        for indexer in indexers
    ):
        return ()
    ellipsis_index = next(
        (index for index, indexer in enumerate(indexers) if indexer is Ellipsis), len(indexers)
    )
    leading, trailing = indexers[:ellipsis_index], indexers[ellipsis_index + 1 :]
    _, layer_indexer, feature_indexer = (
        leading + [slice(None)] * (3 - len(leading) - len(trailing)) + trailing
    )
    selected_layers = np.array(layers)[layer_indexer]
    return (
        tuple(selected_layers.ravel().tolist())
        if isinstance(feature_indexer, slice) and ndim == 2 + selected_layers.ndim
        else ()
    )
