"""Hooks on a model's `generate`, which all `watching` blocks on that model share."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

from transformers import StoppingCriteriaList

from moralprobe.errors import InputError
from moralprobe.model import patches
from moralprobe.model.generate_call import GenerateCall, GenerationCallback, Subscription
from moralprobe.model.model import Model

_registry_lock = threading.Lock()


@contextmanager
def hook_generate(model: Model, subscription: Subscription) -> Iterator[None]:
    """Report every `generate` call on `model`, from any thread, to `subscription`.

    The `with` blocks of one model may overlap, and may exit in any order.
    """
    with _registry_lock:
        hf_model = model.decoder_adapter.hf_model
        if hf_model not in _hooks_by_model:
            _hooks_by_model[hf_model] = _GenerateHooks(model)
        hooks = _hooks_by_model[hf_model]
        hooks.subscriptions.append((subscription, threading.current_thread()))
    try:
        yield
    finally:
        with _registry_lock:
            hooks.subscriptions = [entry for entry in hooks.subscriptions if entry[0] is not subscription]
            hooks.uninstall_unused_hooks()
        hooks.abort_unfinished_call()  # A call through an earlier reference to `generate` has no wrapper.


class _GenerateHooks:
    """Wraps `patches.GENERATE_METHODS` while there is a subscription, or a call that started under one."""

    def __init__(self, model: Model) -> None:
        self.subscriptions: list[tuple[Subscription, threading.Thread]] = []
        """Each subscription, with the thread that entered its `with` block."""
        self._model = model
        self._running_count = 0
        self._thread_state = threading.local()
        wrappers: dict[str, Callable[..., Any]] = {
            "generate": self._run_generate,
            "forward": self._run_forward,
            "start_call": self._start_call,
            "wrap_criteria": self._wrap_criteria,
            "finish_forward": self._finish_forward,
            "continuous_batching": self._reject_continuous_batching,
        }
        with ExitStack() as stack:
            for key, wrapper in wrappers.items():
                stack.enter_context(
                    patches.wrap_method(
                        model.decoder_adapter.hf_model, patches.GENERATE_METHODS[key], wrapper
                    )
                )
            self._patches: ExitStack | None = stack.pop_all()

    def uninstall_unused_hooks(self) -> None:
        """Restore the model's methods if no subscription or call is active. Requires `_registry_lock`."""
        if self._patches and not self.subscriptions and not self._running_count:
            self._patches.close()
            self._patches = None
            del _hooks_by_model[self._model.decoder_adapter.hf_model]

    def abort_unfinished_call(self) -> None:
        """Abort this thread's latest call, if it raised before every row was finished."""
        if self._call:
            self._call.abort_call()

    @property
    def _call(self) -> GenerateCall | None:
        """The call in progress on this thread."""
        call = getattr(self._thread_state, "call", None)
        return None if call is None or call.is_finished else call

    def _run_generate(self, generate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with _registry_lock:
            is_watched = bool(self.subscriptions)
            self._running_count += 1
        outer_call, self._thread_state.call = self._call, None
        try:
            result = generate(*args, **kwargs)
            if is_watched and (self._thread_state.call is None or self._call):
                raise InputError(
                    "generate returned without completing the greedy or sampling loop of transformers on "
                    "this thread, so its output was not scored. Pass the replies to Monitor.score."
                )
            return result
        except BaseException:
            if is_watched and self._thread_state.call is None:
                for _, callback in self._create_subscribers():
                    callback.abort_call()  # Otherwise the previous call would be read as this one.
            if is_watched and (streamer := kwargs.get("streamer")) is not None:
                streamer.end()  # Its consumer would wait forever.
            raise
        finally:
            self.abort_unfinished_call()
            self._thread_state.call = outer_call
            with _registry_lock:
                self._running_count -= 1
                self.uninstall_unused_hooks()

    def _start_call(self, get_processors: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.abort_unfinished_call()
        if subscribers := self._create_subscribers():
            self._thread_state.call = call = GenerateCall(
                self._model, subscribers, kwargs["generation_config"], kwargs["input_ids_seq_length"]
            )
            call.configure_generation()
        return get_processors(*args, **kwargs)

    def _create_subscribers(self) -> list[tuple[Subscription, GenerationCallback]]:
        subscriptions = list(self.subscriptions)
        owners = {owner for _, owner in subscriptions}
        return [(subscription, subscription.create_callback(owners)) for subscription, _ in subscriptions]

    def _wrap_criteria(self, get_criteria: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        criteria: StoppingCriteriaList = get_criteria(*args, **kwargs)
        return self._call.wrap_criteria(criteria) if self._call else criteria

    def _run_forward(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # Other threads patch the model during startup checks and scoring, so take its lock. `steer` holds
        # that lock for its entire `with` block, inside which `generate` may run on any thread.
        model_lock = patches.get_model_lock(self._model.decoder_adapter.decoder)
        with (
            nullcontext() if model_lock.is_steered else model_lock.lock,
            self._call.record_forward() if self._call else nullcontext(),
        ):
            return forward(*args, **kwargs)

    def _finish_forward(self, update_kwargs: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        model_kwargs = update_kwargs(*args, **kwargs)
        if self._call:
            self._call.finish_forward(model_kwargs)
        return model_kwargs

    def _reject_continuous_batching(
        self, initialize: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if self.subscriptions:
            raise InputError(
                "Live scoring does not support continuous batching (generate_batch). Call generate, or pass "
                "the replies to Monitor.score."
            )
        return initialize(*args, **kwargs)


_hooks_by_model: dict[Any, _GenerateHooks] = {}
