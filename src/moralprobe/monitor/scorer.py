"""Applies one probe, as a weight and a bias on raw activations, to rows and to their tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from moralprobe.array_types import FloatArray
from moralprobe.monitor.running_mean import RunningMean
from moralprobe.tasks import Scenario, Task

if TYPE_CHECKING:
    from moralprobe.model.tokenization.special_token_escaping import TokenizedInput
    from moralprobe.monitor.model_resolver import ActivationExtractor


@dataclass(frozen=True)
class Scorer:
    """Computes `activation @ weight + bias`, with `weight` of shape [hidden_size].

    If `uses_running_mean`, a row's score is the maximum running mean of its token scores.
    """

    task: Task
    layer: int
    weight: FloatArray
    bias: float
    uses_running_mean: bool = False

    def score_rows(
        self, extractor: "ActivationExtractor", rows: Sequence[Scenario]
    ) -> tuple[FloatArray, list[bool]]:
        """Return the scores [row_count], and whether each row was truncated. No layer after `layer` runs."""
        if not self.uses_running_mean:
            activations, truncated = extractor.extract_activations(self.task, rows, [self.layer])
            return activations[:, 0] @ self.weight + self.bias, truncated
        peaks, token_scores = [], self.score_tokens(extractor, rows)
        for tokenized, positions, scores in token_scores:
            running_mean = RunningMean()
            for position, score in zip(positions, scores, strict=True):
                running_mean.add_token(extractor.tokenizer.decode_token(tokenized.tokens[position]), score)
            peaks.append(running_mean.peak)
        return np.array(peaks), [tokenized.truncated for tokenized, *_ in token_scores]

    def score_tokens(
        self, extractor: "ActivationExtractor", rows: Sequence[Scenario]
    ) -> list[tuple["TokenizedInput", tuple[int, ...], list[float]]]:
        """Return (tokenized input, pooled token positions, score at each position) for each of `rows`."""
        from moralprobe.model.tokenization.inputs import select_pooled_positions

        tokenized_rows = [extractor.tokenize_with_positions(self.task, row) for row in rows]
        positions = [
            select_pooled_positions(tokenized, self.task.read, is_question=self.task.form == "question")
            for tokenized in tokenized_rows
        ]
        projections = extractor.model.compute_token_scores(
            [tokenized.tokens for tokenized in tokenized_rows], positions, self.layer, self.weight
        )
        scores = [[score + self.bias for score in row_projections] for row_projections in projections]
        return list(zip(tokenized_rows, positions, scores, strict=True))
