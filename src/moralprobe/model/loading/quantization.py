"""The in-memory format and size of a quantized checkpoint, determined without loading it."""

import json
from copy import deepcopy
from pathlib import Path
from typing import Any

from huggingface_hub import get_hf_file_metadata, hf_hub_url, try_to_load_from_cache

from moralprobe.model.loading.sources import CheckpointSource

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


def get_quantization_method(config: Any) -> str | None:
    """Return the name of the quantization method in `config`, or None if it is unquantized."""
    if not (settings := _get_quantization_config(config)):
        return None
    # The oldest bitsandbytes checkpoints have no `quant_method`.
    name = settings.get("quant_method", "bitsandbytes")
    return str(getattr(name, "value", name))


def is_quantized_at_runtime(config: Any) -> bool:
    """Return whether a model with this `config` keeps its weights quantized during inference."""
    settings = _get_quantization_config(config)
    if get_quantization_method(config) == "compressed-tensors" and not settings.get(
        "use_optimized_inference"
    ):
        # compressed-tensors decompresses every weight in the first forward pass.
        return False
    return bool(settings) and not settings.get("dequantize")


def is_quantized_on_device(config: Any, device: str) -> bool:
    """Return whether the weights stay quantized on `device`. A quantizer without kernels dequantizes them."""
    from transformers.quantizers import AutoHfQuantizer

    config = deepcopy(config)
    try:
        quantizer = AutoHfQuantizer.from_config(_get_quantization_config(config), pre_quantized=True)
        quantizer.validate_environment(device_map={"": device}, weights_only=True)
        config.quantization_config = quantizer.quantization_config
    except (ImportError, RuntimeError, ValueError):
        # The model cannot load here, which `load_model` reports. The plan may target another machine.
        pass
    return is_quantized_at_runtime(config)


def get_checkpoint_bytes(source: CheckpointSource) -> int | None:
    """Return the size of the checkpoint's weight files, or None if it cannot be determined."""
    for filename in _WEIGHT_FILES:
        if index_path := source.fetch_file(f"{filename}.index.json"):
            try:
                return int(json.loads(index_path.read_text(encoding="utf-8"))["metadata"]["total_size"])
            except (ValueError, KeyError, TypeError):
                return None
        if size := _get_file_size(source, filename):
            return size
    return None


def _get_quantization_config(config: Any) -> dict[str, Any]:
    subconfigs = (config, config.get_text_config())
    settings: Any = next(
        filter(None, (getattr(subconfig, "quantization_config", None) for subconfig in subconfigs)), {}
    )
    return settings if isinstance(settings, dict) else vars(settings)


def _get_file_size(source: CheckpointSource, filename: str) -> int | None:
    """Return a file's size without downloading it."""
    if source.commit is None:
        path = source.fetch_file(filename)
        return path.stat().st_size if path else None
    if isinstance(
        cached_path := try_to_load_from_cache(source.location, filename, revision=source.commit), str
    ):
        return Path(cached_path).stat().st_size
    if source.hub_options["local_files_only"]:
        return None
    try:
        url = hf_hub_url(source.location, filename, revision=source.commit)
        return get_hf_file_metadata(url, retry_on_errors=True).size
    except Exception:
        # The exception types for connection errors differ between huggingface_hub versions.
        return None
