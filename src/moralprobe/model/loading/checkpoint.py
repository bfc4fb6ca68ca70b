"""A checkpoint's files, loading options and memory requirement."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from moralprobe.errors import InputError
from moralprobe.model.architectures import get_auto_class
from moralprobe.model.loading import quantization
from moralprobe.model.loading.sources import CheckpointSource, read_config, wrap_load_errors


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """The sources and options that are needed to load a model."""

    name: str
    source: CheckpointSource
    adapter: CheckpointSource | None
    dtype: str
    device: str
    trust_remote_code: bool = False
    random_seed: int | None = None
    """If set, the weights are randomly initialized with this seed instead of loaded."""
    max_memory: dict[int | str, int] | None = field(default=None, hash=False)
    """The maximum bytes of weights on each device. If None, the limits are derived from free memory."""

    @cached_property
    def config(self) -> Any:
        """The Hugging Face config."""
        return read_config(self.name, self.source, self.trust_remote_code)

    @cached_property
    def parameters(self) -> int:
        """The parameter count, computed from the config."""
        return self.build_meta_model().num_parameters()

    @property
    def quantization_method(self) -> str | None:
        """The quantization method of the checkpoint. None if it is unquantized or randomly initialized."""
        return quantization.get_quantization_method(self.config) if self.random_seed is None else None

    @cached_property
    def quantized_bytes(self) -> int | None:
        """The size of the weights if they stay quantized in memory, otherwise None."""
        if self.quantization_method and quantization.is_quantized_on_device(self.config, self.device):
            return quantization.get_checkpoint_bytes(self.source)
        return None

    @property
    def weight_bytes(self) -> int:
        """The size of the loaded weights, in bytes."""
        return self.quantized_bytes or self.parameters * getattr(torch, self.dtype).itemsize

    @property
    def model_kwargs(self) -> dict[str, Any]:
        """The keyword arguments that `from_config` and `from_pretrained` share."""
        options = {"dtype": getattr(torch, self.dtype), "trust_remote_code": bool(self.trust_remote_code)}
        if getattr(self.config.get_text_config(), "attn_logit_softcapping", None):
            # The default attention implementation does not support Gemma-2's logit soft-capping.
            options["attn_implementation"] = "eager"
        return options

    def build_random_model(self) -> Any:
        """Return an unquantized, randomly initialized model on torch's default device."""
        config = deepcopy(self.config)
        for subconfig in (config, config.get_text_config()):
            vars(subconfig).pop("quantization_config", None)
        with self.wrap_environment_errors():
            return get_auto_class(config).from_config(config, **self.model_kwargs)

    def build_meta_model(self) -> Any:
        """Return the unquantized model on the meta device, without allocating its weights."""
        with wrap_load_errors(self.name, "build the model"), torch.device("meta"):
            return self.build_random_model()

    @contextmanager
    def wrap_environment_errors(self, *, is_offloaded: bool = False) -> Iterator[None]:
        """Raise `InputError` for a missing package, or for quantized weights that cannot be offloaded."""
        try:
            yield
        except (ImportError, RuntimeError, ValueError) as error:
            cause = " ".join(str(error).split()).rstrip(".")
            if isinstance(error, ImportError):
                raise InputError(f"{self.name} needs a package that is not installed: {cause}.") from error
            if not (is_offloaded and self.quantization_method):
                raise
            raise InputError(
                f"{self.name} takes {self.weight_bytes / 1e9:.3g} GB, and its {self.quantization_method} "
                f"weights could not be sharded or offloaded ({cause}). Provide more memory, or choose a "
                "smaller model."
            ) from error
