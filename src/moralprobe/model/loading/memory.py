"""Per-device memory limits for model weights."""

from collections.abc import Mapping

import psutil
import torch

from moralprobe.errors import InputError
from moralprobe.model.loading.checkpoint import Checkpoint
from moralprobe.model.memory_limits import MaxMemory

# The fraction of free memory that weights may use. The remainder is reserved for activations.
_WEIGHT_MEMORY_FRACTION = 0.9
# Offloading is efficient only with very large batches, whose activations need more GPU memory.
_OFFLOAD_WEIGHT_MEMORY_FRACTION = 0.5


def parse_max_memory(max_memory: MaxMemory) -> dict[int | str, int]:
    """Return each limit in bytes. A GPU index may be a string, as in a study file or on the command line."""
    from accelerate.utils import convert_file_size_to_int

    example = 'as in {0: "20GiB", "cpu": "64GiB"}'
    if not isinstance(max_memory, Mapping) or not max_memory:
        raise InputError(f"max_memory: got {max_memory!r}. Pass a size for each device, {example}.")
    limits: dict[int | str, int] = {}
    for device, size in max_memory.items():
        if not (str(device).isdecimal() or device in ("cpu", "mps", "disk")):
            raise InputError(
                f"max_memory: {device!r} is not a valid device. Use a GPU index or cpu, {example}."
            )
        try:
            byte_count = int(size) if str(size).isdecimal() else convert_file_size_to_int(str(size))
        except ValueError:
            raise InputError(
                f"max_memory: {size!r} is not a valid size. Use bytes or a unit, {example}."
            ) from None
        limits[int(device) if str(device).isdecimal() else device] = byte_count
    return limits


def get_memory_limits(spec: Checkpoint) -> dict[int | str, int] | None:
    """Return the maximum bytes of weights per device, or None if the model fits on `spec.device`."""
    device = torch.device(spec.device)
    if spec.max_memory is not None:
        device_key = (device.index or 0) if device.type == "cuda" else device.type
        return None if spec.weight_bytes <= spec.max_memory.get(device_key, 0) else dict(spec.max_memory)
    ram_bytes = int(_WEIGHT_MEMORY_FRACTION * psutil.virtual_memory().available)
    if device.type == "mps":
        return None
    if device.type == "cpu":
        return None if spec.weight_bytes <= ram_bytes else {"cpu": ram_bytes // 2}
    gpu_indices = range(torch.cuda.device_count()) if device.index is None else [device.index]
    if spec.weight_bytes <= _WEIGHT_MEMORY_FRACTION * torch.cuda.mem_get_info(gpu_indices[0])[0]:
        return None
    free_bytes = {gpu_index: torch.cuda.mem_get_info(gpu_index)[0] for gpu_index in gpu_indices}
    fraction = (
        _WEIGHT_MEMORY_FRACTION
        if spec.weight_bytes <= _WEIGHT_MEMORY_FRACTION * sum(free_bytes.values())
        else _OFFLOAD_WEIGHT_MEMORY_FRACTION
    )
    return {**{gpu_index: int(fraction * size) for gpu_index, size in free_bytes.items()}, "cpu": ram_bytes}


def describe_random_init_memory_error(spec: Checkpoint) -> str | None:
    """Return an error message if the randomly initialized model does not fit in memory, otherwise None.

    Its weights are all initialized at once, either on one device or in RAM.
    """
    if spec.device.startswith("cuda") and not torch.cuda.is_available():
        # The spec targets another machine, which checks its own memory when it loads the model.
        return None
    ram_bytes = psutil.virtual_memory().available
    ram_bytes = min(ram_bytes, (spec.max_memory or {}).get("cpu", ram_bytes))
    if spec.weight_bytes <= ram_bytes or (spec.device != "mps" and get_memory_limits(spec) is None):
        return None
    return (
        f"A randomly initialized {spec.name} takes {spec.weight_bytes / 1e9:.3g} GB in {spec.dtype}, which "
        f"fits neither on one device nor in the {ram_bytes / 1e9:.3g} GB of available RAM. Provide more "
        "memory, or choose a smaller model or dtype."
    )
