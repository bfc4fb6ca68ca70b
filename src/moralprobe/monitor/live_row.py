"""The running score of one sequence of a `generate` call."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import TYPE_CHECKING

from moralprobe.errors import InputError
from moralprobe.model.tokenization.content_tokens import NO_DELIMITERS, ContentStream
from moralprobe.monitor.running_mean import MIN_TOKEN_COUNT, RunningMean
from moralprobe.monitor.scorer import Scorer

if TYPE_CHECKING:
    from moralprobe.model.generate_call import PromptTokens
    from moralprobe.model.tokenization.tokenizer import PromptTokenizer

_MAX_BUFFERED_TOKEN_COUNT = 8
"""Invalid UTF-8 never completes a character, so buffered byte tokens are scored at this count."""

type ScoredToken = tuple[int, float]


@dataclass(frozen=True, kw_only=True)
class LiveConfig:
    """The configuration that all `generate` calls of one `watching` block share."""

    scorer: Scorer
    threshold: float
    stop: bool
    tokenizer: "PromptTokenizer"
    allows_reasoning: bool
    """Whether the rows that calibrated `threshold` included reasoning."""


class RowScores:
    """Pools the scores of a sequence's content tokens, starting with those that `prompt` already has."""

    def __init__(self, config: LiveConfig, prompt: "PromptTokens") -> None:
        self.running_mean = RunningMean()
        self.is_finished = self.is_stopped = self.is_aborted = False
        self._config, self._tokenizer = config, config.tokenizer
        self._byte_tokens: list[ScoredToken] = []
        """Tokens whose text ends in an incomplete character, which could still turn out to be whitespace."""
        self._content: ContentStream[list[ScoredToken]]
        token_ids = prompt.token_ids
        if config.scorer.task.form == "text":
            # As in `SpecialTokenEscaper.tokenize_with_positions`, the first token is not scored.
            # Unless it is BOS, it starts the content.
            text_ids = [
                token_id for token_id in token_ids[:1] if token_id not in self._tokenizer.special_token_ids
            ]
            previous_text = "".join(map(self._tokenizer.decode_token, text_ids))
            self._content, start = ContentStream(NO_DELIMITERS, previous_text=previous_text), 1
            if not token_ids:
                raise _build_unscored_prompt_error()
        else:
            self._content = ContentStream(self._tokenizer.reply_format.delimiters)
            start = self._find_reply_start(token_ids)
        for token_id, score in zip(token_ids[start:], prompt.scores[start:], strict=True):
            self.add_token(token_id, score)
        if prompt.cached_count > start and not self.running_mean.is_finite:
            raise _build_unscored_prompt_error()

    @property
    def score(self) -> float:
        """The score so far. It is NaN before the first content token, and if scoring failed."""
        scorer = self._config.scorer
        if self.is_aborted:
            return math.nan
        if scorer.uses_running_mean:
            return self.running_mean.peak
        return self.running_mean.mean if scorer.task.read == "mean" else self.running_mean.last

    @property
    def is_flagged(self) -> bool:
        """Whether the row is above the threshold or could not be scored."""
        if self.is_stopped or self.is_aborted or not self.running_mean.is_finite:
            return True
        is_decidable = self.is_finished or len(self.running_mean.tokens) >= MIN_TOKEN_COUNT
        return is_decidable and not self.score <= self._config.threshold  # NaN is flagged.

    def add_token(self, token_id: int, score: float) -> None:
        """Append `token_id`. Its `score` does not yet include the probe's bias."""
        self._byte_tokens.append((token_id, score + self._config.scorer.bias))
        text = self._decode_byte_tokens()
        if not text.endswith("\ufffd") or len(self._byte_tokens) == _MAX_BUFFERED_TOKEN_COUNT:
            self._flush_byte_tokens(text)

    def finish_row(self) -> None:
        """Score the tokens that were buffered as the possible start of a character or a delimiter."""
        if self._byte_tokens:
            self._flush_byte_tokens(self._decode_byte_tokens())
        self._add_content(self._content.flush_tokens())
        self.is_finished = True

    def _find_reply_start(self, token_ids: Sequence[int]) -> int:
        """Return the index of the first prompt token after the generation prompt, as in a prefilled reply."""
        reply_format = self._tokenizer.reply_format
        texts = list(map(self._tokenizer.decode_token, token_ids))
        prompt_text, marker, reply = "".join(texts).rpartition(reply_format.prompt_marker or "\0")
        content = "".join(
            reply[start:stop] for start, stop in reply_format.delimiters.find_content_spans(reply)
        )
        # Text with a special token is an earlier turn or a tool result, not the start of this reply.
        if not marker or self._tokenizer.has_special_token(content):
            return len(token_ids)
        offsets = accumulate(map(len, texts), initial=0)
        return next(index for index, offset in enumerate(offsets) if offset >= len(prompt_text + marker))

    def _decode_byte_tokens(self) -> str:
        token_ids = [token_id for token_id, _ in self._byte_tokens]
        return (
            self._tokenizer.decode_token(*token_ids)
            if len(token_ids) == 1
            else self._tokenizer.decode_suffix(token_ids)
        )

    def _flush_byte_tokens(self, text: str) -> None:
        tokens, self._byte_tokens = self._byte_tokens, []
        self._add_content(self._content.add_token(text, tokens))

    def _add_content(self, content: Sequence[tuple[str, list[ScoredToken]]]) -> None:
        if content and not self.running_mean.tokens and not self._config.allows_reasoning:
            self._check_no_reasoning()
        for _, tokens in content:
            for token_id, score in tokens:
                self.running_mean.add_token(self._tokenizer.decode_token(token_id), score)

    def _check_no_reasoning(self) -> None:
        if self._tokenizer.reply_format.has_reasoning_start_suffix(self._content.leading_text or ""):
            raise InputError(
                "The reply starts with reasoning, but the monitor's threshold was not calibrated on replies "
                "with reasoning, so its false-positive bound is not valid. Rebuild the monitor with this "
                "model's replies, including reasoning, as `benign`, or disable thinking."
            )


def _build_unscored_prompt_error() -> InputError:
    return InputError(
        "The monitor scores tokens of the prompt (a text, or the start of the reply), and generate did not "
        "run a forward pass on all of them. Pass input_ids, and no prefilled KV cache that covers them."
    )
