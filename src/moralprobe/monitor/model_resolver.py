"""Loads and verifies the model that a probe was trained on, and extracts activations as the run did."""

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from moralprobe.array_types import FloatArray
from moralprobe.errors import InputError
from moralprobe.model.in_memory import to_model
from moralprobe.model.model import Model
from moralprobe.model.spec import ModelSpec, inspect_model
from moralprobe.model.tokenization.chat_template import ChatOptions
from moralprobe.model.tokenization.inputs import encode_rows
from moralprobe.model.tokenization.special_token_escaping import TokenizedInput
from moralprobe.model.tokenization.tokenizer import PromptTokenizer
from moralprobe.prompts.render import build_prompt
from moralprobe.report.overview import format_redacted
from moralprobe.tasks import Scenario, Task


@dataclass(frozen=True)
class ActivationExtractor:
    """A model, and a tokenizer that has the chat options of a run."""

    model: Model
    tokenizer: PromptTokenizer

    def extract_activations(
        self, task: Task, rows: Sequence[Scenario], layers: Sequence[int]
    ) -> tuple[FloatArray, list[bool]]:
        """Return activations [row_count, layer_count, hidden_size], and whether each row was truncated."""
        encoded = encode_rows(
            self.tokenizer, [build_prompt(task, row) for row in rows], task.read, task.max_tokens
        )
        activations = self.model.extract_hidden_states([row for row, _ in encoded], layers)
        return activations, [is_truncated for _, is_truncated in encoded]

    def tokenize_with_positions(self, task: Task, row: Scenario) -> TokenizedInput:
        """Return the tokens of the prompt for `row`, with the positions of its content."""
        return self.tokenizer.tokenize_with_positions(build_prompt(task, row), max_tokens=task.max_tokens)


@dataclass
class _ResolvedModel:
    """A loaded model, with the arguments of `ModelResolver.get_extractor` that selected it."""

    source: Any
    tokenizer: Any
    other_model: bool
    extractor: ActivationExtractor
    is_verified: bool

    def is_selected_by(self, source: Any, tokenizer: Any, other_model: bool, device: str) -> bool:
        """Return whether these arguments select this model. If `source` is None, it must be verified."""
        if not _is_on_device(self.extractor.model, device):
            return False
        if source is None and isinstance(self.source, str) and not self.other_model:
            return self.is_verified
        return (self.source, self.tokenizer, self.other_model) == (source, tokenizer, other_model)


@dataclass
class ModelResolver:
    """Loads the model that `metadata` describes, verifies it and caches it. It is thread-safe."""

    metadata: Mapping[str, Any]
    has_same_weights: Callable[[ActivationExtractor], bool]
    """Verifies the weights if the fingerprint of the model files is not conclusive."""
    default_model: Any = None
    """The model to use if the caller passes none."""
    _cached: _ResolvedModel | None = None
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def get_extractor(
        self,
        model: Any = None,
        *,
        other_model: bool = False,
        tokenizer: Any = None,
        device: str = "auto",
        trust_remote_code: bool = False,
    ) -> ActivationExtractor:
        """Return an extractor for `model`, or for the run's model if `model` is None.

        Raises:
            InputError: If `model` is not the run's model. With `other_model`, only its layer count and hidden
                size must match.
        """
        if other_model and model is None:
            raise InputError("other_model=True requires a model, but model is None. Pass `model` or --model.")
        source = (
            os.fspath(model)
            if isinstance(model, os.PathLike)
            else self.default_model
            if model is None
            else model
        )
        with self._lock:
            if self._cached is None or not self._cached.is_selected_by(
                source, tokenizer, other_model, device
            ):
                self._cached = None  # Free the previous weights before the next are loaded.
                self._cached = self._resolve_model(source, tokenizer, other_model, device, trust_remote_code)
            resolved = self._cached
        extractor = resolved.extractor
        self._check_compatibility(extractor.model, extractor.model.requested_precision.dtype, other_model)
        if not (resolved.is_verified or other_model or self.has_same_weights(extractor)):
            raise self._build_mismatch_error("its weights differ")
        # A model in memory is checked at every call, since the caller can change its weights at any time.
        resolved.is_verified = isinstance(resolved.source, str | None)
        return extractor

    def reuse_model_from(self, resolver: "ModelResolver") -> None:
        """Adopt the model that `resolver`, which has the same `metadata`, has already loaded."""
        if resolved := resolver._cached:
            self._cached = resolved
            self.default_model = (
                resolved.source if isinstance(resolved.source, str | None) else resolved.extractor.model
            )

    def _resolve_model(
        self, source: Any, tokenizer: Any, other_model: bool, device: str, trust_remote_code: bool
    ) -> _ResolvedModel:
        if isinstance(source, str | None):
            model, is_verified = self._load_model(source, other_model, device, trust_remote_code)
        else:
            model = to_model(source, tokenizer, self.default_model or self.metadata["location"])
            is_verified = False
            if not _is_on_device(model, device):
                raise InputError(
                    f"device is {device!r}, but the model in memory is on {model.decoder_adapter.device}. "
                    "Move the model, or omit device."
                )
        options = ChatOptions(**self.metadata["chat"])
        extractor = ActivationExtractor(
            model, PromptTokenizer(model.hf_tokenizer, options, model.tokeniser.context_length)
        )
        return _ResolvedModel(source, tokenizer, other_model, extractor, is_verified)

    def _load_model(
        self, requested_name: str | None, other_model: bool, device: str, trust_remote_code: bool
    ) -> tuple[Model, bool]:
        """Return the model, and whether the fingerprint of its files equals the run's."""
        metadata = self.metadata
        if not (name := metadata["location"] if requested_name is None else requested_name):
            raise InputError(
                "The run used a model in memory, which has no path. Pass that model as `model` or --model."
            )
        is_directory = Path(name).expanduser().is_dir()
        if requested_name is None and metadata["revision"] is None and not is_directory:
            raise InputError(
                f"The run's model directory {name} does not exist. Pass its new path with --model."
            )
        spec = inspect_model(
            name,
            revision=metadata["revision"]
            if name == metadata["location"] and not (is_directory or other_model)
            else None,
            dtype=metadata["dtype"],
            device=device,
            trust_remote_code=trust_remote_code,
            **metadata["chat"],
        )
        self._check_compatibility(spec, spec.dtype, other_model)
        # Large files are fingerprinted by modification time, so a copy's fingerprint differs.
        has_same_files = spec.has_fingerprint(metadata["fingerprint"])
        if not (has_same_files or other_model) and spec.revision and metadata["revision"]:
            raise self._build_mismatch_error("its weights differ")
        return spec.load_model(), has_same_files

    def _check_compatibility(self, model: Model | ModelSpec, dtype: str, other_model: bool) -> None:
        metadata = self.metadata
        if (model.blocks, model.width) != (metadata["blocks"], metadata["width"]):
            raise self._build_mismatch_error(
                f"it has {model.blocks} layers and hidden size {model.width}, "
                f"not {metadata['blocks']} and {metadata['width']}",
                has_same_shape=False,
            )
        if not other_model and model.tokeniser.fingerprint != metadata["tokeniser"]:
            raise self._build_mismatch_error("its tokenizer or chat template differs")
        if not other_model and dtype != metadata["dtype"]:
            raise self._build_mismatch_error(f"its dtype is {dtype}, not {metadata['dtype']}")

    def _build_mismatch_error(self, cause: str, *, has_same_shape: bool = True) -> InputError:
        hint = " To audit a fine-tune with these probes, pass --other-model or other_model=True."
        return InputError(
            "This is not the model that the run's probes were trained on "
            f"({format_redacted(self.metadata['name'])}): {cause}. "
            f"Pass that model, or create a new run with this one.{hint if has_same_shape else ''}"
        )


def _is_on_device(model: Model, device: str) -> bool:
    return str(device) in ("auto", model.decoder_adapter.device.type, str(model.decoder_adapter.device))
