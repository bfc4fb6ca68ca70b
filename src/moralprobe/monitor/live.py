"""The object that `Monitor.watching` yields: the scores of each thread's latest `generate` call."""

import threading
from collections.abc import Set
from weakref import WeakKeyDictionary, WeakSet

import pandas as pd

from moralprobe.array_types import BoolArray, FloatArray
from moralprobe.errors import InputError
from moralprobe.monitor.live_call import CallScores
from moralprobe.monitor.live_row import LiveConfig


class LiveScores:
    """The scores of the current thread's latest `generate` call, with an entry for each sequence.

    A thread that made no call, such as the consumer of a streamer, gets the latest call of any thread. If
    that is ambiguous, `scores`, `flagged` and `tokens` raise `InputError`; use `get_call`.
    """

    def __init__(self, config: LiveConfig) -> None:
        self._config = config
        self._lock = threading.Lock()
        self._owner = threading.current_thread()
        self._calls: WeakKeyDictionary[threading.Thread, CallScores] = WeakKeyDictionary()
        self._latest_call: CallScores | None = None
        self._is_latest_ambiguous = False
        self._threads_with_unread_flags: WeakSet[threading.Thread] = WeakSet()
        self._latest_thread: threading.Thread | None = None
        self._has_several_callers = False
        self._is_closed = False

    @property
    def scores(self) -> FloatArray:
        """[batch_size] current scores. NaN before a reply's first scored token, or if scoring failed."""
        return self._select_call().scores

    @property
    def flagged(self) -> BoolArray:
        """[batch_size] whether each reply is above the threshold or could not be scored.

        Raises `InputError` once if an earlier call of the same thread had a flag that was never read.
        """
        call, thread = self._select_call(), threading.current_thread()
        calling_thread = thread if thread in self._calls else self._latest_thread
        if calling_thread and calling_thread in self._threads_with_unread_flags:
            self._threads_with_unread_flags.remove(calling_thread)
            raise InputError(
                "An earlier generate call in this watching block had a flagged reply that was never read, "
                "and `flagged` covers only the latest call. Read it after each call; with a pipeline, pass "
                "one batch at a time."
            )
        return call.flagged

    def tokens(self, row: int = 0) -> pd.DataFrame:
        """Return the token scores of one sequence.

        Args:
            row: Index of the sequence in the batch.

        Returns:
            A table with the columns `token` and `score`, and a row for each scored token.

        Raises:
            InputError: If the call is ambiguous, failed before its first token, or was never made.
        """
        return self._select_call().tokens(row)

    def get_call(self, thread: threading.Thread) -> CallScores:
        """Return the scores of the latest `generate` call of one thread.

        Args:
            thread: The thread that called `generate`.

        Returns:
            An object with the same `scores`, `flagged` and `tokens` as this one.

        Raises:
            InputError: If `thread` has not started a call in this block.
        """
        if (call := self._calls.get(thread)) is None:
            raise InputError(f"Thread {thread.name!r} has not called generate in this watching block.")
        return call

    def start_call(self, block_owners: Set[threading.Thread]) -> CallScores:
        """Register a `generate` call of the current thread, and return its scores.

        `block_owners` are the threads that have a `watching` block open on the model.
        """
        call, thread = CallScores(self._config), threading.current_thread()
        with self._lock:
            if (previous_call := self._calls.get(thread)) and previous_call.has_unread_flag:
                self._threads_with_unread_flags.add(thread)
            self._calls[thread] = call
            if thread is self._owner or thread not in block_owners:
                overlaps = self._latest_call is not None and self._latest_call.is_running
                # A thread without a block could be working for the owner of any open block.
                has_unknown_owner = thread is not self._owner and len(block_owners) > 1
                self._is_latest_ambiguous |= overlaps or has_unknown_owner
                self._has_several_callers |= self._latest_thread not in (None, thread)
                self._latest_call, self._latest_thread = call, thread
        return call

    def close(self) -> None:
        """Record that the `watching` block has exited."""
        self._is_closed = True

    def _select_call(self) -> CallScores:
        thread = threading.current_thread()
        with self._lock:
            thread_call, latest_call = self._calls.get(thread), self._latest_call
            if thread_call is None:
                is_ambiguous = self._is_latest_ambiguous or (
                    thread is not self._owner and self._has_several_callers
                )
            else:
                # The thread that entered the block may have delegated its next call to another thread.
                is_ambiguous = thread is self._owner and thread_call is not latest_call
        if is_ambiguous:
            raise InputError(
                "Several threads have called generate or opened a watching block, so the latest call is "
                "ambiguous. Use live.get_call(thread), with the thread that made the call."
            )
        if (call := thread_call or latest_call) is None and self._is_closed:
            raise InputError(
                "The watching block exited without a generate call on its model, so nothing was scored."
            )
        return call or CallScores(self._config)
