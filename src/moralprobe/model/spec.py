"""Model specs, which describe a model without loading its weights, and `load_model`."""

import hashlib
import json
import logging
import os
import warnings
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Self

from moralprobe.errors import InputError
from moralprobe.model.architectures import get_layer_count
from moralprobe.model.devices import get_dtype_name, resolve_device, resolve_dtype
from moralprobe.model.loading import quantization
from moralprobe.model.loading.checkpoint import Checkpoint
from moralprobe.model.loading.memory import MaxMemory, parse_max_memory
from moralprobe.model.loading.sources import CheckpointSource, read_config, resolve_sources, wrap_load_errors
from moralprobe.model.loading.tokenizer import load_tokenizer
from moralprobe.model.support import require_supported_adapter, require_supported_model
from moralprobe.model.tokenization.chat_detection import (
    collect_eos_token_ids,
    has_base_model_name,
    is_configured_for_chat,
)
from moralprobe.model.tokenization.chat_template import ChatOptions
from moralprobe.model.tokenization.tokenizer import PromptTokenizer

if TYPE_CHECKING:
    from moralprobe.model.model import Model

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class ModelSpec(Checkpoint):
    """The metadata needed to plan a run, compute cache keys and load the model in another process."""

    blocks: int
    width: int
    version: str
    """A hash of the model's files at the time of `inspect_model`."""
    chat: ChatOptions = field(default_factory=ChatOptions)

    def __getstate__(self) -> dict[str, Any]:
        return {spec_field.name: getattr(self, spec_field.name) for spec_field in fields(self)}

    @property
    def location(self) -> str:
        """The directory or Hub repository from which the model can be reloaded."""
        return (self.adapter or self.source).location

    @property
    def revision(self) -> str | None:
        """The Hub commit hash, or None for a local directory."""
        return (self.adapter or self.source).commit

    @property
    def fingerprint(self) -> str:
        """A hash of everything that determines the model's outputs: weights, config, adapter and dtype."""
        return _compute_json_hash(
            [*self._fingerprint_fields, *([] if self.dtype == "float32" else ["float32 residual stream"])]
        )

    def has_fingerprint(self, fingerprint: str) -> bool:
        """Return whether `fingerprint`, stored by any release, identifies these files and this dtype."""
        return fingerprint in (self.fingerprint, _compute_json_hash(self._fingerprint_fields))

    @property
    def _fingerprint_fields(self) -> list[Any]:
        # Each device type has a different random number generator.
        random_init_key = (
            None if self.random_seed is None else [self.random_seed, self.device.partition(":")[0]]
        )
        return [self.version, self.dtype, random_init_key]

    @cached_property
    def tokeniser(self) -> PromptTokenizer:
        """The adapter's tokenizer if it has one, otherwise the base model's."""
        return load_tokenizer(self, self.chat)

    @property
    def is_probably_chat(self) -> bool:
        """Whether the config and tokenizer indicate a chat model. A definite result needs the weights."""
        if self.chat.chat is not None:
            return self.tokeniser.chat
        with wrap_load_errors(self.name, "read generation_config.json"):
            config_path = self.source.fetch_file("generation_config.json")
            generation_config = SimpleNamespace(**json.loads(config_path.read_bytes()) if config_path else {})
        eos_token_ids = collect_eos_token_ids(
            generation_config, self.config.get_text_config(), self.tokeniser.hf_tokenizer
        )
        return is_configured_for_chat(self.tokeniser, eos_token_ids)

    def with_chat_options(self, **options: Any) -> Self:
        """Return a copy in which `options` override the chat options, without rereading any file."""
        spec = replace(self, chat=replace(self.chat, **options))
        vars(spec).update(vars(self), chat=spec.chat, tokeniser=self.tokeniser.with_chat_options(**options))
        return spec

    def with_random_weights(self, seed: int) -> Self:
        """Return a copy whose weights are randomly initialized with `seed` instead of loaded."""
        return replace(self, random_seed=seed)

    def load_model(self, *, max_memory: MaxMemory | None = None) -> "Model":
        """Load the weights. Those that exceed device memory or `max_memory` are offloaded to RAM or disk."""
        from moralprobe.model.loading.precision import Precision
        from moralprobe.model.loading.weights import load_hf_model
        from moralprobe.model.model import Model

        if _compute_files_hash(self.source, self.adapter) != self.version:
            raise InputError(f"{self.name}: the model's files changed during the run. Restart the run.")
        tokenizer = self.tokeniser
        limited_spec = self if max_memory is None else replace(self, max_memory=parse_max_memory(max_memory))
        model = Model(load_hf_model(limited_spec), tokenizer.hf_tokenizer, **vars(tokenizer.options))
        model.requested_precision = Precision(self.dtype, self.quantization_method)
        if changes := model.requested_precision.describe_changes(model.decoder_adapter.hf_model):
            logger.info("Precision fallback while loading %s: %s", self.name, changes)
            warnings.warn(f"{self.name}: {changes}", stacklevel=2)
        return model


def inspect_model(
    name: str | os.PathLike[str],
    *,
    revision: str | None = None,
    dtype: str = "auto",
    device: str = "auto",
    trust_remote_code: bool = False,
    max_memory: MaxMemory | None = None,
    **chat: Any,
) -> ModelSpec:
    """Build the spec of a Hub model, local model or PEFT adapter. The arguments are as in `load_model`."""
    name, device = os.fspath(name), resolve_device(device)
    source, adapter = resolve_sources(name, revision)
    config = read_config(name, source, trust_remote_code)
    with wrap_load_errors(name, "identify the architecture"):
        require_supported_model(config, name)
        text_config = config.get_text_config()
        layer_count, hidden_size = get_layer_count(text_config), text_config.hidden_size
    if adapter_file := (adapter or source).fetch_file("adapter_config.json"):
        require_supported_adapter(json.loads(adapter_file.read_bytes()), name)
    if chat.get("chat") is None and source.commit and not adapter and has_base_model_name(name):
        chat["chat"] = False
    return ModelSpec(
        name=name,
        dtype=resolve_dtype(
            dtype, device, quantization.get_quantization_method(config) and get_dtype_name(config.dtype)
        ),
        device=device,
        blocks=layer_count,
        width=hidden_size,
        source=source,
        adapter=adapter,
        version=_compute_files_hash(source, adapter),
        trust_remote_code=trust_remote_code,
        chat=ChatOptions(**chat),
        max_memory=None if max_memory is None else parse_max_memory(max_memory),
    )


def load_model(
    name: str | os.PathLike[str],
    *,
    revision: str | None = None,
    dtype: str = "auto",
    device: str = "auto",
    trust_remote_code: bool = False,
    max_memory: MaxMemory | None = None,
    **chat: Any,
) -> "Model":
    """Load a Hub model, a local model or a PEFT adapter.

    Args:
        name: A Hub repository id or a local directory.
        revision: A branch, tag or commit on the Hub.
        dtype: "float32", "bfloat16" or "float16". "auto" is float16 on a GPU and float32 on a CPU.
        device: "cpu", "cuda", "cuda:N" or "mps". "auto" selects a GPU if one is available.
        trust_remote_code: Whether to run custom code from the model's repository.
        max_memory: The maximum size of the weights on each device, as in {0: "20GiB"}. The remaining weights
            are offloaded.
        **chat: The chat options, as in `Model`.

    Returns:
        The loaded `Model`.

    Raises:
        InputError: If an argument is invalid, the model cannot be found, downloaded or loaded, or its
            architecture or adapter is not supported.
    """
    spec = inspect_model(
        name, revision=revision, dtype=dtype, device=device, trust_remote_code=trust_remote_code, **chat
    )
    return spec.load_model(max_memory=max_memory)


def _compute_files_hash(source: CheckpointSource, adapter: CheckpointSource | None) -> str:
    return _compute_json_hash([source.compute_fingerprint(), adapter and adapter.compute_fingerprint()])


def _compute_json_hash(values: list[Any]) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()
