"""The scores of one `generate` call."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from moralprobe.array_types import BoolArray, FloatArray
from moralprobe.errors import InputError
from moralprobe.monitor.live_row import LiveConfig, RowScores

if TYPE_CHECKING:
    from moralprobe.model.generate_call import PromptTokens


class CallScores:
    """The scores of one `generate` call, with an entry for each sequence. They update while it runs."""

    def __init__(self, config: LiveConfig) -> None:
        self._config = config
        self._rows: list[RowScores] = []
        self._is_aborted = False
        self._is_flag_read = False

    @property
    def scores(self) -> FloatArray:
        """[batch_size] current scores. NaN before a reply's first scored token, or if scoring failed."""
        return np.array([row.score for row in self._read_rows()])

    @property
    def flagged(self) -> BoolArray:
        """[batch_size] whether each reply is above the threshold or could not be scored.

        An unfinished reply is compared with the threshold only once it has `MIN_TOKEN_COUNT` tokens.
        """
        return np.array([row.is_flagged for row in self._read_rows()], bool)

    def tokens(self, row: int = 0) -> pd.DataFrame:
        """Return the `token` and `score` of each scored token of the sequence at index `row`."""
        return pd.DataFrame(list(self._read_rows()[row].running_mean.tokens), columns=["token", "score"])

    @property
    def is_running(self) -> bool:
        """Whether the call has neither finished nor been aborted."""
        return not (self._is_aborted or (self._rows and all(row.is_finished for row in self._rows)))

    @property
    def has_unread_flag(self) -> bool:
        """Whether the call returned a flagged reply, and nobody has read its scores since it was flagged."""
        return not (self._is_flag_read or self._is_aborted) and any(row.is_flagged for row in self._rows)

    def start_rows(self, prompts: Sequence["PromptTokens"]) -> None:
        """Create a row for each of `prompts`."""
        self._rows = [RowScores(self._config, prompt) for prompt in prompts]

    def add_token(self, row: int, token_id: int, score: float) -> None:
        """Append the generated `token_id` to `row`. `score` does not yet include the probe's bias."""
        self._rows[row].add_token(token_id, score)

    def finish_row(self, row: int) -> None:
        """Record that every token of `row` has been added."""
        self._rows[row].finish_row()

    def request_stop(self, row: int) -> bool:
        """Return whether `row` must end now. A stopped row stays flagged."""
        state = self._rows[row]
        state.is_stopped = self._config.stop and state.is_flagged
        return state.is_stopped

    def abort_call(self) -> None:
        """Flag the unfinished rows, whose last tokens have no score."""
        for row in self._rows:
            row.is_aborted = not row.is_finished
        self._is_aborted = True

    def _read_rows(self) -> list[RowScores]:
        if self._is_aborted and not self._rows:
            raise InputError("The generate call raised before its first token, so it has no scores.")
        self._is_flag_read = self._is_flag_read or any(row.is_flagged for row in self._rows)
        return self._rows
