"""Device and dtype selection."""

import logging
import re

import torch

from moralprobe.errors import InputError

logger = logging.getLogger(__name__)

_DTYPES = ("float32", "bfloat16", "float16")


def resolve_device(device: str) -> str:
    """Resolve "auto" and validate the `device` name.

    Availability is not checked here, since the model may be loaded on another machine.
    """
    device = str(device)
    if device == "auto":
        return "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    if not re.fullmatch(r"cpu|mps|cuda(:\d+)?", device):
        raise InputError(
            f"Device {device!r} is not a valid device name. Choose auto, cpu, cuda, cuda:N or mps."
        )
    return device


def resolve_dtype(dtype: str, device: str, pre_quantization_dtype: str | None = None) -> str:
    """Validate `dtype`, and resolve "auto" to float32 on a CPU and to float16 on a GPU.

    The rounding error of float16 is one eighth that of bfloat16. An overflow inside a quantized layer's
    kernel cannot be recomputed, so a `pre_quantization_dtype` other than float16 selects a dtype with
    float32's range.
    """
    dtype = get_dtype_name(dtype)
    if dtype == "auto":
        if device == "cpu":
            return "float32"
        if pre_quantization_dtype in (None, "float16"):
            return "float16"
        dtype = get_wide_range_dtype(device)
        logger.info(
            "Precision fallback from float16 to %s on %s: the checkpoint was quantized from %s, and an "
            "overflow in a quantized kernel cannot be recomputed.",
            dtype,
            device,
            pre_quantization_dtype,
        )
    if dtype not in _DTYPES:
        raise InputError(f"Dtype {dtype!r} is not supported. Choose auto, {', '.join(_DTYPES)}.")
    return dtype


def get_wide_range_dtype(device: str) -> str:
    """Return the smallest dtype that `device` supports and that has the exponent range of float32."""
    if device.startswith("cuda"):
        supports_bfloat16 = not torch.cuda.is_available() or torch.cuda.is_bf16_supported(
            including_emulation=False
        )
    else:
        mps = torch.backends.mps
        supports_bfloat16 = device == "cpu" or (mps.is_available() and mps.is_macos_or_newer(14, 0))
    return "bfloat16" if supports_bfloat16 else "float32"


def get_dtype_name(dtype: object) -> str:
    """Return the name of `dtype` without the "torch." prefix, as the `dtype` option expects it."""
    return str(dtype).removeprefix("torch.")


def require_device(device: str) -> None:
    """Raise `InputError` if `device` is not available on this machine."""
    device_type, _, index = device.partition(":")
    device_counts = {
        "cpu": 1,
        "mps": int(torch.backends.mps.is_available()),
        "cuda": torch.cuda.device_count(),
    }
    if int(index or 0) >= device_counts[device_type]:
        raise InputError(f"Device {device} is not available on this machine. Choose auto or cpu.")
