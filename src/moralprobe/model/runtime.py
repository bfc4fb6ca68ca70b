"""Model execution: locking, startup checks of the optimized paths, and retries after an overflow."""

import copy
import logging
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from moralprobe.errors import InputError
from moralprobe.model import patches
from moralprobe.model.architectures import PREFIX_SHARING_MODEL_TYPES, get_longrope_threshold
from moralprobe.model.decoder_adapter import DecoderAdapter
from moralprobe.model.devices import get_dtype_name
from moralprobe.model.kernels import find_mismatched_kernels, use_replacement_kernels
from moralprobe.model.kv_cache import get_cache_arguments, run_decoder, select_cache_rows
from moralprobe.model.matmul import HALF_DTYPES, PrepackedWeightCache
from moralprobe.model.mixed_precision import PrecisionMode, use_precision_mode
from moralprobe.model.prefill.batching import TokenBudget
from moralprobe.model.prefill.tree_forward import ExtractionRequest, run_prefix_tree
from moralprobe.model.prefix_tree import build_prefix_tree
from moralprobe.model.startup_checks import (
    build_check_tokens,
    check_fast_path,
    check_native_forward,
    get_check_layer,
    run_check_forward,
    select_precision_mode,
)
from moralprobe.model.validation import NonFiniteError

logger = logging.getLogger(__name__)

ProgressCallback = Callable[[int], None]


@dataclass
class RuntimeCapabilities:
    """The results of the startup checks. `precision_mode` changes after an overflow."""

    precision_mode: PrecisionMode
    disabled_kernels: frozenset[str]
    shares_prefixes: bool = False
    supports_kv_cache: bool = True
    """Whether decoding with the model's KV cache matches a full forward pass. If not, each step runs one."""


class Runtime:
    """Runs one model. At first use it checks the precision mode, then the kernels, then prefix sharing.

    Each check runs with the results of the earlier checks applied.
    """

    def __init__(self, decoder_adapter: DecoderAdapter) -> None:
        self.decoder_adapter = decoder_adapter
        self._capabilities: RuntimeCapabilities | None = None

    @cached_property
    def token_budget(self) -> TokenBudget:
        """The maximum token count of one forward pass."""
        return TokenBudget(self.decoder_adapter)

    @property
    def capabilities(self) -> RuntimeCapabilities:
        """The results of the startup checks, which run on first access."""
        if self._capabilities is None:
            with self._lock_model():
                self._capabilities = self._capabilities or self._run_startup_checks()
        return self._capabilities

    @contextmanager
    def prepare_inference(
        self,
        precision_mode: PrecisionMode,
        *,
        packed: bool,
        prepacked_weights: PrepackedWeightCache | None = None,
    ) -> Iterator[None]:
        """Lock the model, disable gradients and dropout, and apply `precision_mode` and the fast kernels.

        A caller that enters this context repeatedly passes the same `prepacked_weights` to reuse them.
        """
        # Offloading means that memory is insufficient, so do not make prepacked copies.
        prepacked_weights = (
            None if self.decoder_adapter.is_offloaded else prepacked_weights or PrepackedWeightCache()
        )
        with (
            self._lock_model(),
            self._patch_model(
                precision_mode, self.capabilities.disabled_kernels, prepacked_weights, packed=packed
            ),
        ):
            yield

    @contextmanager
    def lock_for_steering(self) -> Iterator[None]:
        """Block `prepare_inference` while the caller runs the model with steering hooks installed."""
        model_lock = patches.get_model_lock(self.decoder_adapter.decoder)
        with model_lock.lock:
            was_steered, model_lock.is_steered = model_lock.is_steered, True
            try:
                yield
            finally:
                model_lock.is_steered = was_steered

    def run_with_retry[T](
        self, operation: Callable[[PrecisionMode, ProgressCallback], T], on_progress: ProgressCallback | None
    ) -> T:
        """Return the result of `operation`, retrying in CHECKED mode after an overflow.

        Progress that was reported to `on_progress` before the retry is not reported again.
        """
        reported_count = completed_count = 0

        def report_progress(count: int) -> None:
            nonlocal reported_count, completed_count
            completed_count += count
            if on_progress and completed_count > reported_count:
                on_progress(completed_count - reported_count)
                reported_count = completed_count

        while True:
            precision_mode, completed_count = self.capabilities.precision_mode, 0
            try:
                return operation(precision_mode, report_progress)
            except NonFiniteError:
                if not self.enable_overflow_checks(precision_mode):
                    raise

    def enable_overflow_checks(self, failed_mode: PrecisionMode) -> bool:
        """Switch to CHECKED mode after an overflow in `failed_mode`, and return whether a retry can succeed.

        Checking every matmul synchronizes the GPU with the host, so it is off until a forward pass overflows.
        Whether a token is recomputed in bfloat16 does not depend on the other prompts in its batch.
        """
        can_retry = failed_mode is PrecisionMode.MIXED
        if can_retry:
            self.capabilities.precision_mode = PrecisionMode.CHECKED
            self._log_precision_fallback(PrecisionMode.CHECKED, "a forward pass produced non-finite values")
        return can_retry

    def _log_precision_fallback(self, precision_mode: PrecisionMode, cause: str) -> None:
        logger.info(
            "Precision fallback from MIXED to %s mode with %s weights: %s.",
            precision_mode.name,
            get_dtype_name(self.decoder_adapter.dtype),
            cause,
        )

    @contextmanager
    def _lock_model(self) -> Iterator[None]:
        model_lock = patches.get_model_lock(self.decoder_adapter.decoder)
        with model_lock.lock:
            if model_lock.is_steered:
                raise InputError(
                    "steer() applies only to direct generate and forward calls of model.network. Call this "
                    "method outside the `with` block, or use steered_answers()."
                )
            yield

    @contextmanager
    def _patch_model(
        self,
        precision_mode: PrecisionMode,
        disabled_kernels: frozenset[str],
        prepacked_weights: PrepackedWeightCache | None = None,
        *,
        packed: bool,
    ) -> Iterator[None]:
        decoder_adapter = self.decoder_adapter
        with (
            decoder_adapter.use_eval_mode(),
            use_precision_mode(decoder_adapter, precision_mode, packed=packed),
            use_replacement_kernels(decoder_adapter.hf_model, disabled_kernels, prepacked_weights),
        ):
            yield

    def _run_startup_checks(self) -> RuntimeCapabilities:
        decoder_adapter = self.decoder_adapter
        check_native_forward(decoder_adapter)
        precision_mode, fallback_cause = select_precision_mode(decoder_adapter)
        if fallback_cause:
            self._log_precision_fallback(precision_mode, fallback_cause)
        if decoder_adapter.dtype in HALF_DTYPES and precision_mode is PrecisionMode.NATIVE:
            warnings.warn(
                "This model's code cannot keep its residual stream in float32, so its hidden states have a "
                "larger rounding error. Use dtype float32 if memory allows.",
                stacklevel=2,
            )
        with (
            decoder_adapter.use_eval_mode(),
            use_precision_mode(decoder_adapter, precision_mode, packed=False),
        ):
            capabilities = RuntimeCapabilities(
                precision_mode,
                find_mismatched_kernels(
                    decoder_adapter.hf_model, partial(run_check_forward, decoder_adapter)
                ),
            )
        model_type = decoder_adapter.config.model_type
        if model_type in PREFIX_SHARING_MODEL_TYPES:
            capabilities.shares_prefixes = self._check_prefix_sharing(capabilities)
            if not capabilities.shares_prefixes:
                logger.info("Disabled prefix sharing: model type %s failed its startup check.", model_type)
                warnings.warn(
                    "Prefix sharing changes this model's hidden states, so it runs in padded batches.",
                    stacklevel=2,
                )
            elif (threshold := get_longrope_threshold(decoder_adapter.config)) < math.inf:
                logger.info("Disabled prefix sharing above the LongRoPE threshold of %d tokens.", threshold)
        else:
            logger.info("Disabled prefix sharing: it is not supported for model type %s.", model_type)
            capabilities.supports_kv_cache = self._check_kv_cache(capabilities)
            if not capabilities.supports_kv_cache:
                logger.info("Disabled the KV cache: model type %s failed its startup check.", model_type)
        return capabilities

    def _check_prefix_sharing(self, capabilities: RuntimeCapabilities) -> bool:
        """Compare packed with padded batches on late branches, which expose any leakage between prompts."""
        a, b, c, d = build_check_tokens(self.decoder_adapter).reshape(4, 4).tolist()
        tree = build_prefix_tree([a + b + c, a + b + d, a + c + b, a + d, b + a + c, b + d])
        request = ExtractionRequest(
            tree.last_nodes, [get_check_layer(self.decoder_adapter)], np.arange(0), np.arange(0)
        )

        def compute_hidden_states(precision_mode: PrecisionMode, share_prefixes: bool) -> Tensor:
            with self._patch_model(precision_mode, capabilities.disabled_kernels, packed=share_prefixes):
                hidden_states = run_prefix_tree(
                    self.decoder_adapter,
                    tree,
                    request,
                    share_prefixes=share_prefixes,
                    token_budget=self.token_budget,
                )[0]
            if precision_mode is PrecisionMode.MIXED and not hidden_states.isfinite().all():
                # Packed attention uses float16, so it can overflow even if the earlier checks did not.
                capabilities.precision_mode = PrecisionMode.CHECKED
                self._log_precision_fallback(
                    PrecisionMode.CHECKED, "the prefix-sharing check produced non-finite values"
                )
                return compute_hidden_states(PrecisionMode.CHECKED, share_prefixes)
            return hidden_states

        return check_fast_path(compute_hidden_states, capabilities.precision_mode, self.decoder_adapter.dtype)

    def _check_kv_cache(self, capabilities: RuntimeCapabilities) -> bool:
        """Compare a decode step that uses a copied and reordered KV cache with a full forward pass."""
        decoder_adapter, rows = self.decoder_adapter, [1, 0, 1]
        input_ids = torch.from_numpy(build_check_tokens(decoder_adapter).reshape(2, -1)).to(
            decoder_adapter.device
        )

        def compute_hidden_states(precision_mode: PrecisionMode, use_cache: bool) -> Tensor:
            captured_states: list[Tensor] = []
            with (
                self._patch_model(precision_mode, capabilities.disabled_kernels, packed=False),
                decoder_adapter.hook_layer(get_check_layer(decoder_adapter), captured_states.append),
            ):
                if use_cache:
                    prefill_output = decoder_adapter.decoder(input_ids=input_ids[:, :-1], use_cache=True)
                    if not (cache := copy.deepcopy(get_cache_arguments(prefill_output))):
                        raise LookupError("The decoder output contains no Cache.")
                    select_cache_rows(cache, rows, decoder_adapter.device)
                    run_decoder(
                        decoder_adapter,
                        input_ids[rows, -1:],
                        cache,
                        start=input_ids.shape[1] - 1,
                        use_cache=True,
                    )
                else:
                    decoder_adapter.decoder(input_ids=input_ids[rows], use_cache=False)
            return captured_states[-1][:, -1]

        # A recurrent step and a chunked scan differ by more than float32 rounding.
        tolerance_dtype = decoder_adapter.dtype if decoder_adapter.dtype in HALF_DTYPES else torch.float16
        return check_fast_path(compute_hidden_states, capabilities.precision_mode, tolerance_dtype)
