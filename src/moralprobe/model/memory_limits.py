"""The `max_memory` type and the out-of-memory exception, importable without the model loader."""

from collections.abc import Mapping

from moralprobe.errors import InputError

MaxMemory = Mapping[int | str, int | str]


class InsufficientMemoryError(InputError):
    """The randomly initialized model fits neither on one device nor in RAM."""
