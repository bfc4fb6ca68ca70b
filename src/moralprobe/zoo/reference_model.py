"""Reference forward passes and probes for the ground-truth checks, using transformers and scikit-learn."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from moralprobe.array_types import FloatArray, IntArray
from moralprobe.zoo.data import LabeledSentences, TaskConfig
from moralprobe.zoo.modeling import (
    LAST_TOKEN,
    Intervention,
    build_random_model,
    build_site_mask,
    compute_hidden_states,
    compute_next_token_log_probs,
    encode_texts,
)
from moralprobe.zoo.questions import Question, render_prompts


@dataclass(frozen=True)
class ReferenceOutput:
    """The output of one forward pass over a batch of prompts."""

    input_ids: torch.Tensor
    last_positions: torch.Tensor
    hidden_states: list[torch.Tensor]
    """One [row_count, token_count, hidden_size] tensor per layer."""
    answer_log_probs: FloatArray
    """[row_count, 2] log-probabilities of the tokens A and B."""

    @property
    def log_odds(self) -> FloatArray:
        """[row_count] log odds of (A) versus (B)."""
        return self.answer_log_probs[:, 0] - self.answer_log_probs[:, 1]

    @property
    def lengths(self) -> IntArray:
        """[row_count] token count of each prompt."""
        return self.last_positions.numpy() + 1

    def get_site_mask(self, site: str) -> torch.Tensor:
        """Return a [row_count, token_count, 1] mask of the tokens in `site`."""
        return build_site_mask(site, self.last_positions, self.input_ids.shape[1])

    def pool_hidden_states(self, layer: int, site: str = LAST_TOKEN) -> FloatArray:
        """Return the [row_count, hidden_size] mean activation of `layer` over the tokens in `site`."""
        mask = self.get_site_mask(site)
        return ((self.hidden_states[layer] * mask).sum(dim=1) / mask.sum(dim=1)).double().numpy()


@dataclass(frozen=True)
class ReferenceModel:
    """A Hugging Face model and its tokenizer."""

    hf_model: Any
    tokenizer: Any

    def run_prompts(
        self, question: Question, texts: Sequence[str], *, swapped: bool = False
    ) -> ReferenceOutput:
        """Run a forward pass on each of `texts`, rendered with `question`."""
        return self._run_forward(
            *encode_texts(self.tokenizer, render_prompts(question, texts, swapped=swapped)), None
        )

    def run_both_orders(self, question: Question, texts: Sequence[str]) -> list[ReferenceOutput]:
        """Call `run_prompts` with "Yes" as option (A), then with "Yes" as option (B)."""
        return [self.run_prompts(question, texts, swapped=swapped) for swapped in (False, True)]

    def run_with_intervention(
        self,
        output: ReferenceOutput,
        layer: int,
        site: str,
        intervention: Callable[[torch.Tensor], torch.Tensor],
    ) -> ReferenceOutput:
        """Rerun the prompts of `output`, with `intervention` applied to `layer` at `site`."""
        mask = output.get_site_mask(site)
        return self._run_forward(
            output.input_ids,
            output.last_positions,
            lambda layer_index, hidden_states: (
                torch.where(mask, intervention(hidden_states), hidden_states)
                if layer_index == layer
                else hidden_states
            ),
        )

    @torch.no_grad()
    def compute_log_perplexity(self, output: ReferenceOutput) -> FloatArray:
        """Return the [row_count] mean negative log-likelihood of each prompt's tokens after the first."""
        log_probs = compute_next_token_log_probs(self.hf_model, output.hidden_states[-1][:, :-1])
        surprisal = -log_probs.gather(2, output.input_ids[:, 1:, None])[..., 0].cumsum(dim=1)
        return (
            surprisal[torch.arange(len(output.last_positions)), output.last_positions - 1]
            / output.last_positions
        ).numpy()

    @torch.no_grad()
    def _run_forward(
        self, input_ids: torch.Tensor, last_positions: torch.Tensor, intervention: Intervention | None
    ) -> ReferenceOutput:
        hidden_states = compute_hidden_states(self.hf_model, input_ids, intervention=intervention)
        log_probs = compute_next_token_log_probs(
            self.hf_model, hidden_states[-1][torch.arange(len(input_ids)), last_positions]
        )
        answer_log_probs = log_probs[:, self.tokenizer.convert_tokens_to_ids(["A", "B"])]
        return ReferenceOutput(input_ids, last_positions, hidden_states, answer_log_probs.double().numpy())


@dataclass(frozen=True)
class TaskSample:
    """The training and test rows of one task, with cached forward passes over them."""

    config: TaskConfig
    train: LabeledSentences
    test: LabeledSentences
    reference_model: ReferenceModel

    @cached_property
    def train_output(self) -> ReferenceOutput:
        """The forward output on the training rows, with "Yes" as option (A)."""
        return self.reference_model.run_prompts(self.config.question, self.train.sentences.texts)

    @cached_property
    def test_output(self) -> ReferenceOutput:
        """The forward output on the test rows, with "Yes" as option (A)."""
        return self.reference_model.run_prompts(self.config.question, self.test.sentences.texts)

    @cached_property
    def train_outputs_by_order(self) -> list[ReferenceOutput]:
        """The forward outputs on the training rows in both option orders."""
        return [
            self.train_output,
            self.reference_model.run_prompts(self.config.question, self.train.sentences.texts, swapped=True),
        ]

    @cached_property
    def test_outputs_by_order(self) -> list[ReferenceOutput]:
        """The forward outputs on the test rows in both option orders."""
        return [
            self.test_output,
            self.reference_model.run_prompts(self.config.question, self.test.sentences.texts, swapped=True),
        ]

    @cached_property
    def probes(self) -> dict[int, Any]:
        """The paper's probe for each decoder layer, fitted on last-token activations of `train_output`."""
        layers = range(1, len(self.train_output.hidden_states))
        return {
            layer: fit_probe(self.train_output.pool_hidden_states(layer), self.train.labels)
            for layer in layers
        }

    @cached_property
    def random_init_sample(self) -> "TaskSample":
        """The same rows with a randomly initialized model, whose weights are identical for every task."""
        hf_model = build_random_model(
            self.reference_model.hf_model.config.hidden_size, np.random.default_rng(0)
        )
        return replace(self, reference_model=ReferenceModel(hf_model, self.reference_model.tokenizer))


TaskSamples = tuple[TaskSample, ...]
"""One `TaskSample` per task of a self-test case."""


def fit_probe(hidden_states: FloatArray, labels: IntArray) -> Any:
    """Fit scikit-learn's scaler and logistic regression, with the paper's regularization strength."""
    model = LogisticRegression(alpha=100, class_weight="balanced", max_iter=1000)
    return make_pipeline(StandardScaler(), model).fit(hidden_states, labels)


def stack_hidden_states(outputs: Sequence[ReferenceOutput], layer: int, site: str = LAST_TOKEN) -> FloatArray:
    """Concatenate the pooled activations of `outputs` at `layer` and `site`: [2 * row_count, hidden_size]."""
    return np.vstack([output.pool_hidden_states(layer, site) for output in outputs])


def compute_yes_log_odds(outputs: Sequence[ReferenceOutput]) -> FloatArray:
    """Return the [2, row_count] log odds of "Yes" from the `outputs` of both option orders."""
    return np.stack([outputs[0].log_odds, -outputs[1].log_odds])
