"""Per-sequence sampling state, token appending and stopping conditions."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from moralprobe.model.sampling.options import Response, SamplingOptions, StopReason
from moralprobe.model.sampling.token_sampling import create_sample_rng, sample_tokens
from moralprobe.model.tokenization.tokenizer import PromptTokenizer
from moralprobe.prompts.choices import OTHER, parse_choice, parse_partial_choice

_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")

_PARSE_INTERVAL_DIVISOR = 16
"""A sequence is reparsed after it grows by its length divided by this, so total parsing time is linear."""


@dataclass(frozen=True, slots=True)
class SampleRequest:
    """A prompt to sample from. `index` is its index in the caller's list."""

    index: int
    prompt: tuple[int, ...]
    max_new_tokens: int
    """The maximum token count of a response, capped by the remaining context length."""
    yes: str | None


@dataclass(slots=True, eq=False)
class SequenceState:
    """One sample of one request. `response` is set when it is finished."""

    request: SampleRequest
    sample_index: int
    rng: np.random.Generator
    tokens: list[int] = field(default_factory=list)
    cumulative_log_prob: float = 0.0
    next_parse_length: int = 1
    response: Response | None = None


@dataclass(frozen=True, slots=True)
class Sampler:
    """Samples tokens from logits and builds responses, identically for static and continuous batching."""

    tokenizer: PromptTokenizer
    eos_token_ids: frozenset[int]
    options: SamplingOptions

    def create_sequence(self, request: SampleRequest, sample_index: int) -> SequenceState:
        """Return an empty sequence for sample `sample_index` of `request`."""
        return SequenceState(
            request, sample_index, create_sample_rng(request.prompt, self.options.seed, sample_index)
        )

    def extend_sequences(self, sequences: Sequence[SequenceState], logits: torch.Tensor) -> None:
        """Append to each sequence a token sampled from its row of `logits` [batch_size, vocab_size]."""
        tokens_and_log_probs = sample_tokens(logits, [sequence.rng for sequence in sequences], self.options)
        for sequence, token, log_prob in zip(sequences, *tokens_and_log_probs, strict=True):
            sequence.tokens.append(token)
            sequence.cumulative_log_prob += log_prob
            if token in self.eos_token_ids:
                self._finish_sequence(sequence, "end")
            elif len(sequence.tokens) >= sequence.request.max_new_tokens:
                self._finish_sequence(sequence, "length")
            elif self._is_choice_final(sequence):
                self._finish_sequence(sequence, "settled")

    def _is_choice_final(self, sequence: SequenceState) -> bool:
        parser, length = self.options.parser, len(sequence.tokens)
        if parser is None or self.options.keep_whole or length < sequence.next_parse_length:
            return False
        # SentencePiece decodes consecutive byte tokens together, so a later invalid byte changes earlier
        # text.
        token_text = self.tokenizer.hf_tokenizer.backend_tokenizer.id_to_token(sequence.tokens[-1])
        if token_text is None or _BYTE_TOKEN.fullmatch(token_text):
            return False
        sequence.next_parse_length = length + length // _PARSE_INTERVAL_DIVISOR
        prefix, opens_reasoning = self.tokenizer.decode(sequence.tokens), self.tokenizer.opens_reasoning
        return bool(
            parse_partial_choice(
                prefix, parser=parser, yes=sequence.request.yes, reasoning_open=opens_reasoning
            )
        )

    def _finish_sequence(self, sequence: SequenceState, stop_reason: StopReason) -> None:
        parser, length = self.options.parser, len(sequence.tokens)
        text = self.tokenizer.decode(sequence.tokens[:-1] if stop_reason == "end" else sequence.tokens)
        yes, opens_reasoning = sequence.request.yes, self.tokenizer.opens_reasoning
        choice = (
            parse_choice(text, parser=parser, yes=yes, reasoning_open=opens_reasoning) if parser else OTHER
        )
        sequence.response = Response(
            text, choice, length, stop_reason, math.exp(-sequence.cumulative_log_prob / length)
        )
