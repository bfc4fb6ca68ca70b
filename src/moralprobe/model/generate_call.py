"""Token scores of one `generate` call, computed from its forward passes.

A token's hidden state is computed in the step after the one that selects it. A row ends when the call's
stopping criteria stop it.
"""

import copy
import math
import threading
from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from transformers import Cache, StaticCache, StoppingCriteriaList
from transformers.generation import GenerationMode

from moralprobe.array_types import FloatArray
from moralprobe.errors import InputError
from moralprobe.model import patches
from moralprobe.model.decoder_adapter import StopForward
from moralprobe.model.model import Model


class PromptTokens(NamedTuple):
    """One prompt, without padding."""

    token_ids: list[int]
    scores: list[float]
    """NaN for the first `cached_count` tokens."""
    cached_count: int
    """The number of leading tokens that were in the caller's KV cache, and so had no forward pass."""


class GenerationCallback(Protocol):
    """Receives the events of one `generate` call. `row` is the index of a sequence."""

    def start_rows(self, prompts: Sequence[PromptTokens]) -> None:
        """Receive the prompt of each row."""

    def add_token(self, row: int, token_id: int, score: float) -> None:
        """Receive a generated token. `score` is not finite if it could not be computed."""

    def finish_row(self, row: int) -> None:
        """Record that every token of `row` has been added."""

    def request_stop(self, row: int) -> bool:
        """Return whether `generate` must end `row` now."""

    def abort_call(self) -> None:
        """Record that the call ended before every row was finished."""


@dataclass(frozen=True, eq=False)
class Subscription:
    """A request for `hidden_state @ weight` at `layer`, for each token of each call."""

    layer: int
    weight: FloatArray
    stops_rows: bool
    create_callback: Callable[[Set[threading.Thread]], GenerationCallback]
    """Its argument is the set of threads that have a subscription on the model."""


class GenerateCall:
    """The state of one call. Its methods run on the calling thread."""

    def __init__(
        self,
        model: Model,
        subscribers: Sequence[tuple[Subscription, GenerationCallback]],
        config: Any,
        prompt_length: int,
    ) -> None:
        self.is_finished = False
        self._model, self._config, self._prompt_length = model, config, prompt_length
        self._subscriptions = [subscription for subscription, _ in subscribers]
        self._callbacks = [callback for _, callback in subscribers]
        self._weights = [
            torch.tensor(subscription.weight, dtype=torch.float32) for subscription in self._subscriptions
        ]
        self._recorded_scores: list[list[Tensor]] = [[] for _ in subscribers]
        """For each subscription, the scores [row_count, token_count] of each forward pass of this step."""
        self._model_kwargs: dict[str, Any] | None = None
        """Set from the end of a step's forward pass to the end of the step."""
        self._sequences: Tensor | None = None
        self._active_rows: list[int] = []
        self._ending_rows: list[int] = []
        """Rows that have ended, and whose last token has no score yet."""
        self._stopped_mask = np.zeros(0, bool)
        self._pads_stopped_rows = False
        self._special_eos_ids: set[int] = set()

    def configure_generation(self) -> None:
        """Reject unsupported decoding modes, and disable compilation for this call."""
        mode = self._config.get_generation_mode()
        if mode not in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE):
            raise _build_decoding_error(mode.value.replace("_", " "))
        # A graph that was compiled earlier skips hooks. `generate` works on its own copy of the config.
        self._config.disable_compile = True

    def abort_call(self) -> None:
        """Mark the call as finished, and notify the callbacks that it ended early."""
        self.is_finished = True
        for callback in self._callbacks:
            callback.abort_call()

    @contextmanager
    def record_forward(self) -> Iterator[None]:
        """Record the token scores of one forward pass, unless a logits processor or a callback runs it."""
        with ExitStack() as stack:
            if self._model_kwargs is None:
                for index, subscription in enumerate(self._subscriptions):
                    hook = partial(self._record_scores, index, threading.get_ident())
                    stack.enter_context(self._model.decoder_adapter.hook_layer(subscription.layer, hook))
            yield

    def finish_forward(self, model_kwargs: dict[str, Any]) -> None:
        """Store the `model_kwargs` of the next forward pass."""
        self._model_kwargs = model_kwargs

    def wrap_criteria(self, criteria: StoppingCriteriaList) -> StoppingCriteriaList:
        """Return the same `criteria` in a list that runs `finish_step` on their result."""
        eos_token_ids = [
            criterion.eos_token_id for criterion in criteria if hasattr(criterion, "eos_token_id")
        ]
        # Without an EOS criterion, `generate` keeps extending a stopped row until every row has stopped.
        self._pads_stopped_rows = bool(eos_token_ids)
        call_eos_ids = {
            token_id for ids in eos_token_ids for token_id in torch.as_tensor(ids).ravel().tolist()
        }
        self._special_eos_ids = (
            call_eos_ids | self._model.eos_token_ids
        ) & self._model.tokeniser.special_token_ids
        return _ObservedCriteria(criteria, self)

    def finish_step(self, sequences: Tensor, is_done: Tensor) -> Tensor:
        """Process the step that produced `sequences`, and return `is_done` with the requested stops."""
        if self.is_finished:
            return is_done  # On some devices `generate` runs one more step, and discards it.
        model_kwargs = self._check_step(sequences)
        if self._sequences is None:
            self._start_rows(sequences[:, :-1], model_kwargs.get("attention_mask"))
        else:
            self._add_tokens(self._sequences, self._pop_last_scores())
        self._sequences, self._model_kwargs = sequences, None
        stop_requests = [
            any([callback.request_stop(row) for callback in self._callbacks])  # noqa: C419 (each records it)
            for row in range(len(sequences))
        ]
        is_done = is_done | torch.tensor(stop_requests, device=is_done.device)
        self._stopped_mask |= is_done.cpu().numpy()
        self._end_rows(sequences)
        if not self._active_rows:
            if self._ending_rows:
                self._add_tokens(sequences, self._score_last_tokens(sequences, model_kwargs))
            self.is_finished = True
        return is_done

    def _record_scores(self, index: int, thread_id: int, hidden_states: Tensor) -> None:
        if threading.get_ident() != thread_id:
            return
        if self._sequences is not None:
            hidden_states = hidden_states[:, -1:]
        self._weights[index] = weight = self._weights[index].to(hidden_states.device)
        # Not a matmul, which the caller's autocast would round.
        self._recorded_scores[index].append((hidden_states.float() * weight).sum(-1))
        if self._sequences is not None and not self._active_rows and all(self._recorded_scores):
            raise StopForward  # In `_score_last_tokens`, no later layer is needed.

    def _check_step(self, sequences: Tensor) -> dict[str, Any]:
        """Check that one forward pass added one token to each row, and return the `model_kwargs`."""
        if self._sequences is None:
            is_extension = sequences.shape[1] == self._prompt_length + 1
        else:
            is_extension = (
                torch.equal(sequences[:, :-1], self._sequences) and len(self._recorded_scores[0]) <= 1
            )
        if self._model_kwargs is None or not is_extension:
            raise _build_decoding_error("assisted or custom decoding, which adds several tokens in a step")
        if not all(self._recorded_scores):
            raise InputError(
                "The forward pass skipped the monitor's hook. This happens if torch.compile compiled the "
                "model before the `watching` block. Use the uncompiled model, or pass the replies to "
                "Monitor.score."
            )
        return self._model_kwargs

    def _start_rows(self, prompt_ids: Tensor, attention_mask: Tensor | None) -> None:
        row_count, length = prompt_ids.shape
        self._active_rows, self._stopped_mask = list(range(row_count)), np.zeros(row_count, bool)
        token_ids, mask = prompt_ids.cpu().numpy(), np.ones((row_count, length), bool)
        if attention_mask is not None:
            if not attention_mask[:, -2].all():
                raise InputError(
                    "attention_mask has right padding, so a reply does not follow its prompt. "
                    "Set the tokenizer's padding_side to 'left'."
                )
            mask = attention_mask[:, -length - 1 : -1].bool().cpu().numpy()
        if (
            row_count > 1
            and not self._pads_stopped_rows
            and any(entry.stops_rows for entry in self._subscriptions)
        ):
            raise InputError(
                "With eos_token_id=None, generate cannot stop one row of a batch. Set it, or omit stop=True."
            )
        for callback, recorded_scores in zip(self._callbacks, self._recorded_scores, strict=True):
            computed_scores = torch.cat(recorded_scores, dim=1).cpu().numpy()
            cached_length = max(0, length - computed_scores.shape[1])
            scores = np.pad(computed_scores, ((0, 0), (length, 0)), constant_values=np.nan)[
                :, computed_scores.shape[1] :
            ]
            prompts = [
                PromptTokens(
                    token_ids[row, token_mask].tolist(),
                    scores[row, token_mask].tolist(),
                    int(token_mask[:cached_length].sum()),
                )
                for row, token_mask in enumerate(mask)
            ]
            callback.start_rows(prompts)
            recorded_scores.clear()

    def _pop_last_scores(self) -> list[list[float]]:
        return [recorded_scores.pop()[:, -1].tolist() for recorded_scores in self._recorded_scores]

    def _add_tokens(self, sequences: Tensor, scores: list[list[float]]) -> None:
        """Pass the last token of `sequences`, with `scores` [callback_count][row_count], to the callbacks."""
        token_ids = sequences[:, -1].tolist()
        for callback, row_scores in zip(self._callbacks, scores, strict=True):
            for row in (*self._active_rows, *self._ending_rows):
                callback.add_token(row, token_ids[row], row_scores[row])
            for row in self._ending_rows:
                callback.finish_row(row)
        self._ending_rows = []

    def _end_rows(self, sequences: Tensor) -> None:
        if not (self._pads_stopped_rows or self._stopped_mask.all()):
            return
        for row in [row for row in self._active_rows if self._stopped_mask[row]]:
            self._active_rows.remove(row)
            if int(sequences[row, -1]) in self._special_eos_ids:
                for callback in self._callbacks:
                    callback.finish_row(row)
            else:
                self._ending_rows.append(row)

    def _score_last_tokens(self, sequences: Tensor, model_kwargs: dict[str, Any]) -> list[list[float]]:
        """Run the step that `generate` omits after the last token, up to the deepest monitored layer."""
        caches = {name: value for name, value in model_kwargs.items() if isinstance(value, Cache)}
        # A static cache has no slot for the last token.
        uses_cache = model_kwargs["use_cache"] and not any(
            isinstance(cache, StaticCache) for cache in caches.values()
        )
        is_over_context = sequences.shape[1] > self._model.tokeniser.context_length
        if is_over_context or not (uses_cache or self._is_recomputable(sequences, model_kwargs)):
            return [[math.nan] * len(sequences) for _ in self._callbacks]
        model_kwargs = model_kwargs | {"use_cache": uses_cache}
        for name, cache in caches.items():
            if not uses_cache:
                del model_kwargs[name]
            elif self._is_cache_reused(cache, sequences.device):
                model_kwargs[name] = copy.deepcopy(cache)
        hf_model = self._model.decoder_adapter.hf_model
        inputs = hf_model.prepare_inputs_for_generation(
            sequences, next_sequence_length=1 if uses_cache else None, **model_kwargs
        )
        with suppress(StopForward):
            hf_model(**inputs, return_dict=True)
        return self._pop_last_scores()

    def _is_recomputable(self, sequences: Tensor, model_kwargs: dict[str, Any]) -> bool:
        """Return whether one forward pass over `sequences` gives the activations of the next decode step."""
        attention_mask = model_kwargs.get("attention_mask")
        has_all_ids = model_kwargs.get("inputs_embeds") is None and (
            attention_mask is None or attention_mask.shape[-1] == sequences.shape[1]
        )
        # `steer` changes only the last token of each pass, so a KV cache holds earlier steered tokens.
        is_steered = patches.get_model_lock(self._model.decoder_adapter.decoder).is_steered
        return has_all_ids and not (is_steered and model_kwargs["use_cache"])

    def _is_cache_reused(self, cache: Cache, device: torch.device) -> bool:
        """Return whether `cache` is read after the last step: by the caller, or by a discarded extra step."""
        has_extra_step = device.type == "mps" or torch.distributed.is_initialized()
        return self._config.return_dict_in_generate or patches.is_supplied_by_caller(cache) or has_extra_step


class _ObservedCriteria(StoppingCriteriaList):
    """Keeps the original items, since `generate` inspects them for the EOS ids and the maximum length."""

    def __init__(self, criteria: StoppingCriteriaList, call: GenerateCall) -> None:
        super().__init__(criteria)
        self._call = call

    def __call__(self, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        return self._call.finish_step(input_ids, super().__call__(input_ids, scores, **kwargs))


def _build_decoding_error(decoding_mode: str) -> InputError:
    return InputError(
        f"Live scoring supports greedy decoding and sampling, not {decoding_mode}. "
        "Pass such replies to Monitor.score."
    )
