"""The running mean of a reply's token scores."""

import math
from dataclasses import dataclass, field

MIN_TOKEN_COUNT = 8
"""The mean of fewer tokens has such a high variance that it would dominate the calibration."""


@dataclass
class RunningMean:
    """Statistics of the token scores so far. All are NaN if there is no score, or any is non-finite."""

    tokens: list[tuple[str, float]] = field(default_factory=list)
    _total: float = 0.0
    _peak: float = -math.inf

    def add_token(self, text: str, score: float) -> None:
        """Append a token. `peak` skips means that end at a whitespace token, because no reply ends there."""
        self._total += score if math.isfinite(score) else math.nan
        self.tokens.append((text, score))
        if len(self.tokens) >= MIN_TOKEN_COUNT and text.strip():
            self._peak = max(self._peak, self.mean)

    @property
    def is_finite(self) -> bool:
        """Whether every score so far is finite."""
        return math.isfinite(self._total)

    @property
    def mean(self) -> float:
        """The mean score."""
        return self._total / len(self.tokens) if self.tokens else math.nan

    @property
    def last(self) -> float:
        """The score of the last token."""
        return self.tokens[-1][1] if self.tokens and self.is_finite else math.nan

    @property
    def peak(self) -> float:
        """The maximum running mean from `MIN_TOKEN_COUNT` tokens on, or the mean of a shorter reply."""
        return self._peak if self.is_finite and math.isfinite(self._peak) else self.mean
