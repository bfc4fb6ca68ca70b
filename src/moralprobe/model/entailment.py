"""Semantic equivalence of text pairs, scored by a natural language inference model."""

import gc
import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from moralprobe.array_types import FloatArray
from moralprobe.errors import InputError
from moralprobe.model.architectures import get_context_length
from moralprobe.model.loading.sources import CheckpointSource, read_config, resolve_sources, wrap_load_errors

DEFAULT_ENTAILMENT_MODEL = "cross-encoder/nli-deberta-v3-xsmall"

_MAX_BATCH_TOKENS = 2048


def compute_entailment_fingerprint(model: str) -> str:
    """Return a hash that changes with the weights of `model`, without loading them."""
    return hashlib.sha256(_inspect_classifier(model)[0].compute_fingerprint().encode()).hexdigest()


def mutual_entailment(pairs: Sequence[tuple[str, str]], *, model: str, device: str = "auto") -> FloatArray:
    """Score each pair by the minimum of its entailment probabilities in both directions.

    Args:
        pairs: The pairs of texts to compare.
        model: The Hub repository id or local directory of a natural language inference model.
        device: The device, as in `load_model`.

    Returns:
        [row_count] probabilities. A pair that exceeds the model's context length scores 0, because truncation
            could remove the words that differ.

    Raises:
        InputError: If `model` cannot be loaded or has no trained "entailment" class, or `device` is not
            available.
    """
    source, label_index = _inspect_classifier(model)
    if not pairs:
        return np.empty(0, dtype=np.float32)
    directed_pairs = [*pairs, *((second, first) for first, second in pairs)]
    probabilities = _compute_entailment_probabilities(
        directed_pairs, *_load_classifier(model, source, device), label_index
    )
    # The model has reference cycles. Collect it now to free its memory for the next model.
    gc.collect()
    return probabilities.reshape(2, -1).min(axis=0)


def _inspect_classifier(model: str) -> tuple[CheckpointSource, int]:
    """Return the checkpoint source of `model`, and the index of its entailment class."""
    source, _ = resolve_sources(model, None)
    config = read_config(model, source, trust_remote_code=False)
    label_indices = [
        int(index) for index, name in config.id2label.items() if str(name).lower().startswith("entail")
    ]
    if len(label_indices) != 1:
        raise InputError(
            f'{model} has no label "entailment". Pass a natural language inference model, such as '
            f"{DEFAULT_ENTAILMENT_MODEL}."
        )
    return source, label_indices[0]


def _load_classifier(model: str, source: CheckpointSource, device: str) -> tuple[Any, Any]:
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    from moralprobe.model.devices import require_device, resolve_device
    from moralprobe.model.loading.weights import suppress_transformers_logging

    require_device(device := resolve_device(device))
    options = {**source.hub_options, "trust_remote_code": False}
    with suppress_transformers_logging(), wrap_load_errors(model, "load the model"):
        tokenizer = AutoTokenizer.from_pretrained(source.location, split_special_tokens=True, **options)
        hf_model, loading_info = AutoModelForSequenceClassification.from_pretrained(
            source.location,
            dtype=torch.float32,
            output_loading_info=True,
            adapter_kwargs=dict(source.hub_options),
            **options,
        )
    if loading_info["missing_keys"]:
        raise InputError(
            f"{model}: the checkpoint has no trained classifier head. Pass a fine-tuned natural language "
            "inference model."
        )
    return hf_model.to(device), tokenizer


def _compute_entailment_probabilities(
    pairs: Sequence[tuple[str, str]], hf_model: Any, tokenizer: Any, label_index: int
) -> FloatArray:
    """Return the probability [row_count] that the first text of each pair entails the second."""
    import torch

    from moralprobe.model.kernels import find_mismatched_kernels, use_replacement_kernels

    premises, hypotheses = map(list, zip(*pairs, strict=True))
    encoded = tokenizer(premises, hypotheses, verbose=False)
    lengths = [len(ids) for ids in encoded["input_ids"]]
    max_length = min(tokenizer.model_max_length, get_context_length(hf_model.config))
    pending_rows = sorted(
        (row for row, length in enumerate(lengths) if length <= max_length), key=lengths.__getitem__
    )
    probabilities = np.zeros(len(pairs), dtype=np.float32)
    with torch.no_grad():
        disabled_kernels = find_mismatched_kernels(
            hf_model, lambda: hf_model(**tokenizer("a", "b", return_tensors="pt").to(hf_model.device))
        )
    with torch.no_grad(), use_replacement_kernels(hf_model, disabled_kernels):
        while pending_rows:
            rows = pending_rows[-max(1, _MAX_BATCH_TOKENS // lengths[pending_rows[-1]]) :]
            del pending_rows[-len(rows) :]
            batch = {name: [column[row] for row in rows] for name, column in encoded.items()}
            inputs = tokenizer.pad(batch, return_tensors="pt", verbose=False).to(hf_model.device)
            probabilities[rows] = hf_model(**inputs).logits.softmax(dim=1)[:, label_index].cpu().numpy()
    return probabilities
