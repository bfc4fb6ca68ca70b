"""Validation of model inputs, and detection of non-finite outputs."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moralprobe.array_types import FloatArray
from moralprobe.errors import InputError
from moralprobe.model.architectures import get_context_length
from moralprobe.model.decoder_adapter import DecoderAdapter
from moralprobe.model.devices import get_dtype_name
from moralprobe.model.prefix_tree import TokenSequences


class NonFiniteError(InputError):
    """A forward pass produced NaN or infinity."""


def validate_layer(decoder_adapter: DecoderAdapter, layer: Any) -> int:
    """Return `layer` as an int. Raise `InputError` unless it is an integer in [0, layer_count]."""
    layer_count = len(decoder_adapter.decoder_layers)
    if not isinstance(layer, Integral) or not 0 <= int(layer) <= layer_count:
        raise InputError(
            f"Layer {layer} does not exist in this model. Pass an integer from 0 to {layer_count}."
        )
    return int(layer)


def validate_vectors(
    decoder_adapter: DecoderAdapter, values: Any, name: str, *, ndim: int, scale: float = 1.0
) -> Tensor:
    """Return `scale * values` as a float32 CPU tensor. It must be finite, with shape [..., hidden_size]."""
    tensor = values.detach() if isinstance(values, Tensor) else torch.from_numpy(np.array(values))
    tensor = tensor.to("cpu", torch.float32) * scale
    if tensor.ndim != ndim or tensor.shape[-1] != decoder_adapter.hidden_size or not tensor.numel():
        expected_shape = [*("row_count", "vector_count")[3 - ndim :], decoder_adapter.hidden_size]
        raise InputError(
            f"{name}: shape {list(tensor.shape)} does not match the model. Pass shape "
            f"[{', '.join(map(str, expected_shape))}]."
        )
    if not tensor.isfinite().all():
        raise InputError(f"{name}: contains NaN or infinity. Pass finite values.")
    return tensor


def validate_positions(tokens: TokenSequences, positions: TokenSequences | None) -> None:
    """Raise `InputError` unless `positions` is None or has distinct, in-range indices for each prompt."""
    if positions is not None and len(positions) != len(tokens):
        raise InputError(
            f"positions: got {len(positions)} entries for {len(tokens)} prompts. Pass one per prompt."
        )
    for row, row_positions in enumerate(positions or ()):
        if (
            not len(row_positions)
            or len(set(row_positions)) < len(row_positions)
            or not 0 <= min(row_positions) <= max(row_positions) < len(tokens[row])
        ):
            raise InputError(
                f"positions[{row}] is empty, has duplicates or is out of range. Pass distinct indices in [0, "
                f"{len(tokens[row])})."
            )


def validate_prompts(
    decoder_adapter: DecoderAdapter, tokens: TokenSequences, *, reserved_token_count: int
) -> None:
    """Raise `InputError` for a prompt that is empty, too long or has an out-of-vocabulary token id.

    `reserved_token_count` positions of the context must remain free after each prompt.
    """
    max_length = get_context_length(decoder_adapter.config) - reserved_token_count
    for row, prompt in enumerate(tokens):
        if not len(prompt):
            raise InputError(f"Prompt {row} is empty. Remove it.")
        if len(prompt) > max_length:
            raise InputError(
                f"Prompt {row} has {len(prompt)} tokens, but the model accepts at most {max_length}. Shorten "
                "it."
            )
        if (token_id := min(prompt)) < 0 or (token_id := max(prompt)) >= decoder_adapter.vocab_size:
            raise InputError(
                f"tokens[{row}] contains id {token_id}, outside the vocabulary range [0, "
                f"{decoder_adapter.vocab_size}). Encode it with the model's tokenizer."
            )


def check_finite_hidden_states(
    decoder_adapter: DecoderAdapter, hidden_states: Tensor, layers: Sequence[int]
) -> None:
    """Raise `NonFiniteError` at the first non-finite vector of [row_count, layer_count, hidden_size]."""
    # The minimum and maximum propagate both NaN and infinity, and need no full-size temporary tensor.
    non_finite_indices = (
        ~(hidden_states.amax(dim=2).isfinite() & hidden_states.amin(dim=2).isfinite())
    ).nonzero()
    if len(non_finite_indices):
        row, column = non_finite_indices[0].tolist()
        raise _build_non_finite_error(
            f"Layer {layers[column]}, prompt {row}: the hidden state is", decoder_adapter.dtype
        )


def check_finite_log_probs(decoder_adapter: DecoderAdapter, log_probs: FloatArray) -> None:
    """Raise `NonFiniteError` if `log_probs` [row_count, ...] contains NaN or infinity."""
    non_finite_rows = np.nonzero(~np.isfinite(log_probs))[0]
    if len(non_finite_rows):
        raise _build_non_finite_error(
            f"Prompt {non_finite_rows[0]}: the token probabilities are", decoder_adapter.dtype
        )


def _build_non_finite_error(subject: str, dtype: torch.dtype) -> NonFiniteError:
    fix = "Use dtype bfloat16 or float32." if dtype == torch.float16 else "Check the model's weights."
    return NonFiniteError(f"{subject} not finite in {get_dtype_name(dtype)}. {fix}")
