"""Short forward passes that select the precision mode and compare a fast path with the reference."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import numpy as np
import torch
from torch import Tensor

from moralprobe.model import patches
from moralprobe.model.decoder_adapter import DecoderAdapter
from moralprobe.model.matmul import HALF_DTYPES
from moralprobe.model.mixed_precision import PrecisionMode, use_precision_mode
from moralprobe.model.numerics import matches_reference
from moralprobe.model.support import MULTIPLE_STREAMS, REPEATED_LAYERS, build_unsupported_model_error

# Half-precision rounding error grows with depth, and the first few layers include every attention type.
_MAX_CHECK_LAYER = 6
# The exception types that model code and kernels raise for an unexpected dtype.
_DTYPE_ERRORS = (RuntimeError, TypeError, ValueError, AssertionError)


def check_fast_path(
    compute_hidden_states: Callable[[PrecisionMode, bool], Tensor],
    precision_mode: PrecisionMode,
    dtype: torch.dtype,
) -> bool:
    """Return whether `compute_hidden_states` matches with its fast path on and off, to `dtype` tolerance.

    In half precision, rounding can route a token to another expert, which changes its hidden state by far
    more than the rounding error. A mismatch therefore counts only if it persists in FLOAT32 mode.
    """

    def compare_paths(precision_mode: PrecisionMode) -> bool:
        return matches_reference(
            partial(compute_hidden_states, precision_mode, True),
            compute_hidden_states(precision_mode, False),
            dtype,
        )

    if compare_paths(precision_mode):
        return True
    try:
        return precision_mode is not PrecisionMode.NATIVE and compare_paths(PrecisionMode.FLOAT32)
    except torch.OutOfMemoryError:
        raise
    except _DTYPE_ERRORS:
        return False


def get_check_layer(decoder_adapter: DecoderAdapter) -> int:
    return min(len(decoder_adapter.decoder_layers), _MAX_CHECK_LAYER)


def find_float16_failure(decoder_adapter: DecoderAdapter) -> str | None:
    """Return why a float16 model overflows or could not recover from a later overflow, otherwise None."""
    if not check_native_forward(decoder_adapter):
        return "the startup check produced non-finite values"
    precision_mode, fallback_cause = select_precision_mode(decoder_adapter)
    return fallback_cause if precision_mode is PrecisionMode.NATIVE else None


def check_native_forward(decoder_adapter: DecoderAdapter) -> bool:
    """Run the unpatched decoder, and return False if an output is not finite."""
    with decoder_adapter.use_eval_mode():
        patches.decompress_weights(decoder_adapter.hf_model)
        try:
            return all(bool(output.isfinite().all()) for output in run_check_forward(decoder_adapter))
        except RuntimeError as error:
            if decoder_adapter.dtype not in HALF_DTYPES or isinstance(error, torch.OutOfMemoryError):
                raise
            # The xLSTM implementation mixes dtypes in half precision, which MIXED mode resolves.
            return True


def select_precision_mode(decoder_adapter: DecoderAdapter) -> tuple[PrecisionMode, str | None]:
    """Return the fastest precision mode in which the model runs with a float32 residual stream.

    The second result is why the last rejected mode failed, or None if no mode was rejected.
    """
    if decoder_adapter.dtype not in HALF_DTYPES:
        return PrecisionMode.NATIVE, None
    fallback_cause = None
    for precision_mode in (PrecisionMode.MIXED, PrecisionMode.CHECKED):
        try:
            with (
                decoder_adapter.use_eval_mode(),
                use_precision_mode(decoder_adapter, precision_mode, packed=False),
            ):
                *layer_outputs, final_states = run_check_forward(decoder_adapter)
        except torch.OutOfMemoryError:
            raise
        except _DTYPE_ERRORS as error:
            fallback_cause = f"the startup check raised {error!r} in {precision_mode.name} mode"
            continue
        if precision_mode is PrecisionMode.MIXED and not final_states.isfinite().all():
            fallback_cause = "the startup check produced non-finite values"
        elif any(hidden_states.dtype != torch.float32 for hidden_states in layer_outputs):
            fallback_cause = f"the model's code downcasts the residual stream in {precision_mode.name} mode"
        else:
            return precision_mode, fallback_cause
    return PrecisionMode.NATIVE, fallback_cause


def build_check_tokens(decoder_adapter: DecoderAdapter) -> np.ndarray:
    tokens = np.random.default_rng(0).integers(decoder_adapter.vocab_size, size=16)
    # The largest activations usually occur at the BOS token.
    bos_token_id = getattr(decoder_adapter.config, "bos_token_id", None)
    if isinstance(bos_token_id, int) and 0 <= bos_token_id < decoder_adapter.vocab_size:
        tokens[0] = bos_token_id
    return tokens


def run_check_forward(decoder_adapter: DecoderAdapter) -> list[Tensor]:
    """Return the output of every decoder layer, then the final hidden states, for one short sequence."""
    input_ids = torch.from_numpy(build_check_tokens(decoder_adapter)[None]).to(decoder_adapter.device)
    layer_outputs: list[Tensor] = []
    with ExitStack() as stack:
        for layer in range(len(decoder_adapter.decoder_layers)):
            stack.enter_context(decoder_adapter.hook_layer(layer + 1, layer_outputs.append))
        final_states = decoder_adapter.decoder(input_ids=input_ids, use_cache=False).last_hidden_state
    # The config of a model with custom code may not reveal either of these properties.
    if any(
        hidden_states.shape != (*input_ids.shape, decoder_adapter.hidden_size)
        for hidden_states in layer_outputs
    ):
        raise build_unsupported_model_error(type(decoder_adapter.hf_model).__name__, MULTIPLE_STREAMS)
    if len(layer_outputs) != len(decoder_adapter.decoder_layers):
        raise build_unsupported_model_error(type(decoder_adapter.hf_model).__name__, REPEATED_LAYERS)
    return [*layer_outputs, final_states]
