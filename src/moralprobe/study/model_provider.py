"""The interface through which the engine resolves models. `api/` supplies the implementation."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from moralprobe.model.protocol import ModelSpecProtocol
from moralprobe.study.request import RunConfig


@dataclass(frozen=True)
class ModelProvider:
    """The functions that depend on how models are located, loaded and executed."""

    describe_model: Callable[[RunConfig, Mapping[str, Any]], ModelSpecProtocol]
    """Returns the spec of `RunConfig.model` under the given chat options, without loading weights."""
    hash_checkpoint: Callable[[str], object]
    """Returns the hashes of a named model's files. Raises `InputError` if it is not found."""
    linear: Callable[[Tensor, Tensor], Tensor]
    """The matmul that the model uses. `build_plan` benchmarks it."""
    max_packed_weight_bytes: int
    """The maximum memory for prepacked float32 weights on a CPU."""
