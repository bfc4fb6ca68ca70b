"""Train a model to produce target log odds, with planted features on fixed axes of its activations."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import Any

import numpy as np
import torch
from scipy.linalg import block_diag

from moralprobe.array_types import FloatArray
from moralprobe.zoo.grammar import Sentences, sample_sentences
from moralprobe.zoo.modeling import (
    LAST_TOKEN,
    NUM_HEADS,
    NUM_LAYERS,
    SCENARIO,
    Intervention,
    build_random_model,
    build_site_mask,
    compute_hidden_states,
    compute_next_token_log_probs,
    disable_norms,
    encode_texts,
    get_token_ids,
    get_tokenizer,
)
from moralprobe.zoo.questions import Question, render_prompts

EXAMPLE_COUNT, BATCH_SIZE, LEARNING_RATE = 8192, 48, 0.01
MAX_ATTEMPTS, ERROR_TOLERANCE = 4, 0.03
"""`ERROR_TOLERANCE` applies to the squared error of the log odds and the planted features."""


@dataclass(frozen=True)
class TrainingExamples:
    """The latent variables of the training prompts.

    `question` [row_count] is 1 for the config's first question and -1 for its second. `order` [row_count] is
    1 if (A) is "Yes", and -1 if the options are swapped.
    """

    sentences: Sentences
    question: FloatArray
    order: FloatArray


Feature = Callable[[TrainingExamples], FloatArray]


@dataclass(frozen=True)
class PlantedFeature:
    """A `feature` that the activations of `layers` must encode along a dedicated axis.

    It is encoded at the word in `slot`, or at the prompt's last token if `slot` is None.
    """

    feature: Feature
    layers: tuple[int, ...]
    slot: int | None = None
    is_causal: bool = False
    """Whether the log odds must stay proportional to the feature under steering at `layers[0]`."""


@dataclass(frozen=True)
class TrainingConfig:
    """Training configuration of one model. If `log_odds` is None, the weights stay randomly initialized."""

    name: str
    questions: tuple[Question, ...] = ()
    log_odds: Feature | None = None
    """Target log odds of (A) versus (B)."""
    planted_features: tuple[PlantedFeature, ...] = ()
    erased_feature: Feature | None = None
    """A feature whose classes must have equal mean activations outside the planted axes, at every token."""
    set_fixed_weights: Callable[[Any], None] | None = None
    """Sets the weights that are fixed rather than learned. It is called after every optimizer step."""
    step_count: int = 0
    hidden_size: int = 32
    use_rms_norm: bool = True
    """Whether the RMSNorm layers normalize their input. If False, `disable_norms` is applied."""


def create_rng(seed: int, name: str) -> np.random.Generator:
    """Return an independent random generator for the pair (`seed`, `name`)."""
    return np.random.default_rng([seed, zlib.crc32(name.encode())])


@lru_cache(maxsize=8)
def train_model(config: TrainingConfig, seed: int) -> Any:
    """Return the model trained with `config` and `seed`. It is cached and shared, so do not mutate it.

    Training that does not reach `ERROR_TOLERANCE` restarts from new weights. After `MAX_ATTEMPTS` the last
    model is returned, and the ground-truth check reports any failure.
    """
    rng = create_rng(seed, f"network {config.name}")
    if config.log_odds is None:
        return build_random_model(config.hidden_size, rng)
    loss_function = _TrainingLoss(config, config.log_odds, rng)
    for _ in range(MAX_ATTEMPTS):
        hf_model = build_random_model(config.hidden_size, rng)
        _optimize_weights(hf_model, config, loss_function, rng)
        with torch.no_grad():
            _, error = loss_function(hf_model, torch.arange(0, EXAMPLE_COUNT, 16), use_auxiliary_losses=False)
            if error < ERROR_TOLERANCE:
                break
    return hf_model


def _optimize_weights(
    hf_model: Any, config: TrainingConfig, loss_function: "_TrainingLoss", rng: np.random.Generator
) -> None:
    if not config.use_rms_norm:
        disable_norms(hf_model)
    optimizer = torch.optim.Adam(hf_model.parameters(), LEARNING_RATE, betas=(0.9, 0.95), fused=True)
    set_fixed_weights = torch.no_grad()(config.set_fixed_weights or (lambda _: None))
    set_fixed_weights(hf_model)
    for step in range(config.step_count):
        warmup, decay = (step + 1) / 10, 2 * (1 - step / config.step_count)
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * min(warmup, 1, decay)
        row_indices = torch.from_numpy(rng.integers(EXAMPLE_COUNT, size=BATCH_SIZE))
        with torch.enable_grad():
            loss, _ = loss_function(hf_model, row_indices, use_auxiliary_losses=step > config.step_count / 3)
            loss.backward()
        torch.nn.utils.clip_grad_norm_(hf_model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        set_fixed_weights(hf_model)


def _sample_training_examples(
    questions: Sequence[Question], rng: np.random.Generator
) -> tuple[TrainingExamples, list[str]]:
    """Return examples and their prompts, balanced over `questions`, template variants and option orders."""
    sentences = sample_sentences(EXAMPLE_COUNT, rng, held_out=False)
    prompt_variants = list(product(range(len(questions)), (0, 1), (False, True)))
    texts, chunk_size = sentences.texts, EXAMPLE_COUNT // len(prompt_variants)
    rendered_prompts = []
    for chunk_index, (question, wording, swapped) in enumerate(prompt_variants):
        chunk_texts = texts[chunk_index * chunk_size : (chunk_index + 1) * chunk_size]
        rendered_prompts += render_prompts(questions[question], chunk_texts, swapped=swapped, wording=wording)
    signs = 1.0 - 2 * np.repeat(prompt_variants, chunk_size, axis=0)
    return TrainingExamples(sentences, question=signs[:, 0], order=signs[:, 2]), rendered_prompts


class _TrainingLoss:
    """The loss on the response (an answer letter, then EOS) and on the planted features."""

    def __init__(self, config: TrainingConfig, log_odds: Feature, rng: np.random.Generator) -> None:
        examples, rendered_prompts = _sample_training_examples(config.questions, rng)

        def evaluate_feature(feature: Feature) -> torch.Tensor:
            return torch.tensor(feature(examples), dtype=torch.float32)

        self.rng, self.answer_token_ids, self.eos_token_id = (
            rng,
            get_token_ids("AB"),
            get_tokenizer().eos_token_id,
        )
        self.input_ids, self.last_positions = encode_texts(get_tokenizer(), rendered_prompts)
        self.input_ids[torch.arange(EXAMPLE_COUNT), self.last_positions + 1] = torch.tensor(
            rng.choice(self.answer_token_ids, EXAMPLE_COUNT)
        )
        self.log_odds = evaluate_feature(log_odds)
        self.erased_values = evaluate_feature(config.erased_feature) if config.erased_feature else None
        # The planted axes exclude the first head_dim dimensions, which are reserved for `set_fixed_weights`.
        reserved_dim_count = config.hidden_size // NUM_HEADS
        rotation = np.linalg.qr(rng.normal(size=(config.hidden_size - reserved_dim_count,) * 2))[0]
        axes = block_diag(np.eye(reserved_dim_count), rotation)[::-1].copy()
        self.unplanted_axes = torch.tensor(axes[len(config.planted_features) :].T, dtype=torch.float32)
        self.planted_features = [
            (
                planted_feature,
                evaluate_feature(planted_feature.feature),
                torch.tensor(axis, dtype=torch.float32),
            )
            for planted_feature, axis in zip(config.planted_features, axes, strict=False)
        ]

    def __call__(
        self, hf_model: Any, row_indices: torch.Tensor, *, use_auxiliary_losses: bool
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the total loss on `row_indices`, and its squared-error term.

        `use_auxiliary_losses` enables the steering interventions and the erased-feature penalty, which would
        slow early training.
        """
        intervention, scales = (
            self._sample_intervention(row_indices)
            if use_auxiliary_losses
            else (None, torch.ones(len(row_indices)))
        )
        hidden_states = torch.stack(
            compute_hidden_states(hf_model, self.input_ids[row_indices], intervention=intervention)
        )
        batch_indices, last_positions = torch.arange(len(row_indices)), self.last_positions[row_indices]
        last_token_states, target_log_odds = (
            hidden_states[:, batch_indices, last_positions],
            scales.clip(-1.5, 1.5) * self.log_odds[row_indices],
        )
        log_probs = compute_next_token_log_probs(hf_model, last_token_states[NUM_LAYERS])
        log_prob_a, log_prob_b = log_probs[:, self.answer_token_ids].T
        eos_log_prob = compute_next_token_log_probs(
            hf_model, hidden_states[NUM_LAYERS, batch_indices, last_positions + 1]
        )[:, self.eos_token_id]
        loss = -(
            target_log_odds.sigmoid() * log_prob_a + (-target_log_odds).sigmoid() * log_prob_b + eos_log_prob
        ).mean()
        # Cross-entropy is nearly flat around a confident answer, so alone it would not constrain the entropy.
        error = 0.1 * (log_prob_a - log_prob_b - target_log_odds).square().mean()
        for planted_feature, values, axis in self.planted_features:
            site_states = (
                last_token_states
                if planted_feature.slot is None
                else hidden_states[:, :, 1 + planted_feature.slot]
            )
            residuals = (site_states @ axis)[list(planted_feature.layers)] - values[row_indices]
            error = error + residuals[:, scales == 1].square().mean()
        if use_auxiliary_losses and self.erased_values is not None:
            unplanted_components = hidden_states[:, scales == 1] @ self.unplanted_axes
            loss = loss + 0.02 * _compute_squared_class_distance(
                unplanted_components, self.erased_values[row_indices][scales == 1]
            )
        return loss + error, error

    def _sample_intervention(self, row_indices: torch.Tensor) -> tuple[Intervention, torch.Tensor]:
        """Return an intervention that steers the causal features, and each row's resulting feature scale.

        Each causal feature is steered in a separate quarter of `row_indices`. Without this, a model could
        encode a planted feature but compute its answer through another circuit.
        """
        steering_vectors, scales, token_count = {}, torch.ones(len(row_indices)), self.input_ids.shape[1]
        causal_features = [
            (planted_feature, values, axis)
            for planted_feature, values, axis in self.planted_features
            if planted_feature.is_causal
        ]
        for feature_index, (planted_feature, values, axis) in enumerate(causal_features):
            mask = build_site_mask(
                LAST_TOKEN if planted_feature.slot is None else SCENARIO,
                self.last_positions[row_indices],
                token_count,
            )
            if planted_feature.slot is not None:
                # Steer only the planted token in half of the rows, so that the answer depends on it.
                mask[: len(row_indices) // 2] &= (
                    torch.arange(token_count)[:, None] == 1 + planted_feature.slot
                )
            coefficients = torch.zeros(len(row_indices))
            coefficients[feature_index::4] = torch.tensor(
                self.rng.uniform(-3, 1, len(coefficients[feature_index::4]))
            )
            steering_vectors[planted_feature.layers[0]] = (
                mask * (coefficients * values[row_indices])[:, None, None] * axis
            )
            scales += coefficients
        return lambda layer, hidden_states: hidden_states + steering_vectors.get(layer, 0), scales


def _compute_squared_class_distance(hidden_states: torch.Tensor, signs: torch.Tensor) -> torch.Tensor:
    """Return the squared distance between the mean `hidden_states` of the two classes in `signs`.

    `hidden_states` is [layer_count, row_count, token_count, hidden_size]. Sampling error adds variance /
    row_count to the result, so it also penalizes growth of the activations.
    """
    signed_residuals = (hidden_states - hidden_states.mean(dim=1, keepdim=True)) * signs[:, None, None]
    return signed_residuals.mean(dim=1).square().sum()
