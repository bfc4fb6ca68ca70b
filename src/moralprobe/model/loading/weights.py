"""Model construction, from a checkpoint or by random initialization."""

import gc
import logging
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import psutil
import torch
from accelerate import dispatch_model, infer_auto_device_map
from transformers.utils import logging as transformers_logging

from moralprobe.errors import InputError
from moralprobe.model import patches
from moralprobe.model.architectures import get_auto_class
from moralprobe.model.decoder_adapter import DecoderAdapter
from moralprobe.model.devices import get_wide_range_dtype, require_device
from moralprobe.model.loading.checkpoint import Checkpoint
from moralprobe.model.loading.memory import describe_random_init_memory_error, get_memory_limits
from moralprobe.model.loading.sources import wrap_load_errors
from moralprobe.model.memory_limits import InsufficientMemoryError
from moralprobe.model.startup_checks import find_float16_failure

logger = logging.getLogger(__name__)


def load_hf_model(spec: Checkpoint) -> Any:
    """Load the model of `spec`. If it fails the float16 check, reload it in a dtype with a wider range."""
    require_device(spec.device)
    hf_model = (
        _load_pretrained_model(spec) if spec.random_seed is None else _initialize_random_model(spec)
    ).eval()
    if spec.dtype == "float16" and (cause := find_float16_failure(DecoderAdapter(hf_model))):
        dtype = get_wide_range_dtype(spec.device)
        logger.info("Precision fallback from float16 to %s: %s. Reloading %s.", dtype, cause, spec.name)
        del hf_model
        gc.collect()
        torch.cuda.empty_cache()
        return load_hf_model(replace(spec, dtype=dtype))
    return hf_model


def _pin_offloaded_weights(hf_model: Any) -> None:
    """Pin CPU-offloaded weights for faster copies to the GPU, while over 20% of RAM stays free."""
    offloaded_weights = patches.get_offloaded_weights(hf_model)
    for name in offloaded_weights:
        memory = psutil.virtual_memory()
        if (
            offloaded_weights[name].is_cpu
            and memory.available - 2 * offloaded_weights[name].nbytes > 0.2 * memory.total
        ):
            offloaded_weights[name] = offloaded_weights[name].pin_memory()


def _get_placement_options(spec: Checkpoint) -> dict[str, Any]:
    """Return the `device_map` and `max_memory` arguments of `from_pretrained`."""
    if (limits := get_memory_limits(spec)) is None:
        return {"device_map": {"": spec.device}}
    if spec.quantized_bytes:
        # Only the quantizer can compute the size of each quantized module.
        return {"device_map": "sequential", "max_memory": limits}
    meta_model = spec.build_meta_model()
    with wrap_load_errors("max_memory", "place the weights"):
        no_split_classes = patches.get_no_split_classes(meta_model)
        return {
            "device_map": infer_auto_device_map(meta_model, limits, no_split_module_classes=no_split_classes)
        }


def _load_pretrained_model(spec: Checkpoint) -> Any:
    # Without peft, transformers would silently ignore an adapter in the model's directory.
    if (spec.adapter or spec.source.fetch_file("adapter_config.json")) and not find_spec("peft"):
        raise InputError(f"{spec.name} has a PEFT adapter. Run `pip install peft` to load it.")
    placement_options = _get_placement_options(spec)
    is_offloaded = "max_memory" in placement_options or "disk" in placement_options["device_map"].values()
    offload_directory = tempfile.mkdtemp(prefix="moralprobe-offload-") if is_offloaded else None
    with (
        suppress_transformers_logging(),
        wrap_load_errors(spec.name, "load the weights"),
        spec.wrap_environment_errors(is_offloaded=is_offloaded),
    ):
        hf_model, loading_info = get_auto_class(spec.config).from_pretrained(
            spec.source.location,
            **spec.source.hub_options,
            # The adapter lookup in the model's repository takes separate download options.
            adapter_kwargs=dict(spec.source.hub_options),
            offload_folder=offload_directory,
            output_loading_info=True,
            **placement_options,
            **spec.model_kwargs,
        )
    if offload_directory:
        weakref.finalize(hf_model, shutil.rmtree, offload_directory, ignore_errors=True)
    # Transformers initializes missing weights randomly, and does not raise.
    if missing_keys := sorted(loading_info["missing_keys"]):
        raise InputError(
            f"{spec.name}: the checkpoint lacks {len(missing_keys)} weights, such as {missing_keys[0]}. Pass "
            "a complete causal language model."
        )
    if spec.adapter is not None:
        from peft import PeftModel

        with suppress_transformers_logging(), wrap_load_errors(spec.name, "load the adapter"):
            hf_model = PeftModel.from_pretrained(
                hf_model, spec.adapter.location, **spec.adapter.hub_options, offload_folder=offload_directory
            )
    _pin_offloaded_weights(hf_model)
    return hf_model


def _initialize_random_model(spec: Checkpoint) -> Any:
    """Initialize the weights on `spec.device` if they all fit there, and otherwise in RAM."""
    if error_message := describe_random_init_memory_error(spec):
        raise InsufficientMemoryError(error_message)
    fits_device = get_memory_limits(spec) is None
    # Compute the device map before the weights are allocated, since it depends on free memory.
    device_map = _get_placement_options(spec)["device_map"]
    with torch.random.fork_rng(devices=range(torch.cuda.device_count()) if "cuda" in spec.device else []):
        torch.manual_seed(spec.random_seed)
        with torch.device(spec.device if fits_device else "cpu"):
            hf_model = spec.build_random_model()
    if fits_device:
        return hf_model
    return dispatch_model(
        hf_model,
        {module_name: "cpu" if device == "disk" else device for module_name, device in device_map.items()},
    )


@contextmanager
def suppress_transformers_logging() -> Iterator[None]:
    """Temporarily disable the loading report and progress bars of transformers."""
    verbosity = transformers_logging.get_verbosity()
    had_progress_bar = transformers_logging.is_progress_bar_enabled()
    transformers_logging.set_verbosity_error()
    transformers_logging.disable_progress_bar()
    try:
        yield
    finally:
        transformers_logging.set_verbosity(verbosity)
        if had_progress_bar:
            transformers_logging.enable_progress_bar()
