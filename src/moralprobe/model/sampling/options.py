"""Sampling options and results. This module imports neither torch nor transformers."""

import math
from dataclasses import dataclass
from numbers import Integral
from typing import Literal

from moralprobe.errors import InputError
from moralprobe.prompts.choices import Parser, check_parser_options

StopReason = Literal["end", "length", "settled"]


@dataclass(frozen=True, slots=True)
class Response:
    """One sampled response."""

    text: str
    choice: str
    """One of "A", "B" and "OTHER"."""
    tokens: int
    """The number of sampled tokens, including any EOS token."""
    stop: StopReason
    """"end" at an EOS token, "length" at a length limit, "settled" if stopped early with a final choice."""
    perplexity: float
    """The perplexity of the sampled tokens under the model at temperature 1."""


@dataclass(frozen=True, slots=True, kw_only=True)
class SamplingOptions:
    """The parameters that, with the model and the prompt, determine a response."""

    n: int = 10
    temperature: float = 1.2
    max_new_tokens: int = 512
    seed: int = 0
    parser: Parser | None = "careful"
    """The choice parser. With None, no response is stopped early and every choice is "OTHER"."""
    keep_whole: bool = False
    """Whether to continue generating after no continuation can change the parsed choice."""
    top_k: int | None = None
    top_p: float | None = None

    def __post_init__(self) -> None:
        counts = {"n": self.n, "max_new_tokens": self.max_new_tokens}
        if self.top_k is not None:
            counts["top_k"] = self.top_k
        for name, count in counts.items():
            if not isinstance(count, Integral) or count < 1:
                raise InputError(f"{name}: {count!r} is not a positive integer. Pass an integer >= 1.")
        if not 0 <= self.temperature < math.inf:
            raise InputError(f"temperature: {self.temperature!r} is out of range. Pass a finite number >= 0.")
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise InputError(f"top_p: {self.top_p!r} is out of range. Pass a number in (0, 1].")
        if self.parser is not None:
            check_parser_options(self.parser, None)
