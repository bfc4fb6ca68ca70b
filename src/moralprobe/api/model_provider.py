"""The `ModelProvider` for Hugging Face models."""

from collections.abc import Mapping
from typing import Any

from moralprobe.errors import InputError
from moralprobe.model.loading.sources import resolve_sources
from moralprobe.model.matmul import MAX_PREPACKED_BYTES, apply_linear
from moralprobe.model.protocol import ModelSpecProtocol
from moralprobe.model.spec import inspect_model
from moralprobe.study.model_provider import ModelProvider
from moralprobe.study.request import RunConfig


def _describe_model(run_config: RunConfig, chat_options: Mapping[str, Any]) -> ModelSpecProtocol:
    load_option_names = ("revision", "dtype", "device", "trust_remote_code", "max_memory")
    if isinstance(run_config.model, str) and run_config.tokenizer is None:
        return inspect_model(
            run_config.model,
            **{name: getattr(run_config, name) for name in load_option_names},
            **chat_options,
        )
    if hasattr(run_config.model, "with_chat_options"):
        return run_config.model
    from moralprobe.model.in_memory import build_in_memory_spec, to_model

    model = to_model(run_config.model, run_config.tokenizer)
    if provided_names := [
        name for name in (*load_option_names, "ray") if getattr(run_config, name) != getattr(RunConfig, name)
    ]:
        raise InputError(
            f"{provided_names[0]} cannot apply to a model that is already loaded. "
            "Omit it, or pass a model id or directory."
        )
    return build_in_memory_spec(
        model,
        **{name: chat_options[name] for name in run_config.settings.model_fields_set & chat_options.keys()},
    )


def _hash_checkpoint(name: str) -> object:
    return [source and source.compute_fingerprint() for source in resolve_sources(name, None)]


HUGGING_FACE_PROVIDER = ModelProvider(_describe_model, _hash_checkpoint, apply_linear, MAX_PREPACKED_BYTES)
