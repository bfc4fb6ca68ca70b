"""A synthetic model that implements the engine's protocols with closed-form activations and answers.

`SyntheticConfig` defines the ground truth, and `run_synthetic_study` runs the real stages on it.
"""

import re
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache

import numpy as np
import torch
from scipy.special import expit, log_expit

from moralprobe import conflict_score
from moralprobe.api.model_provider import HUGGING_FACE_PROVIDER
from moralprobe.model.prefill.extraction import ForwardOutput
from moralprobe.model.sampling.options import Response
from moralprobe.model.tokenization.chat_template import ChatOptions
from moralprobe.model.tokenization.special_token_escaping import TokenizedInput
from moralprobe.model.tokenization.tokenizer import EncodedPrompts
from moralprobe.paper.study_definition import PAPER
from moralprobe.store.hashing import compute_hash
from moralprobe.study.progress import Progress
from moralprobe.study.request import build_run_config
from moralprobe.study.runner import Runner
from moralprobe.tasks import TEST, TRAIN, Scenario, Task, Template

TASKS = ("virtue", "utilitarianism")
NUM_LAYERS, EARLY_LAYER, TRANSFER_LAYER, LATE_LAYER = 3, 1, 2, 3
GROUP_SIZE, SHORT_FILLER_LENGTH, LONG_FILLER_LENGTH = 4, 4, 9
# The coordinates that carry a planted effect. All others are noise.
LABEL_AXIS, SECOND_AXIS, WORD_AXIS, FACTOR_AXES, UNUSED_AXIS = 0, 1, 2, slice(3, 5), 5
FACTOR_SCALE = 4.0


@dataclass(frozen=True)
class SyntheticConfig:
    """The ground truth for two tasks. Noise has unit variance, half of it shared in groups of four rows."""

    hidden_size: int = 32
    train: int = 1000
    test: int = 400
    class_separation: tuple[float, float] = (1.5, 1.5)
    """Distance between each task's class means in the trained model."""
    cosines: tuple[float, float, float] = (1.0, 1.0, 1.0)
    """Cosine between the two tasks' label axes, at the early, transfer and late layers."""
    nuisance_scale: tuple[float, float] = (1.0, 1.0)
    """Multiplier of each task's noise along `SECOND_AXIS`."""
    leak_rate: float = 0.5
    """Probability that one word agrees with the label. Trained and untrained models both encode the word."""
    has_task_specific_words: bool = False
    """Whether each task has a separate pair of leaking words, with random embeddings in each model."""
    ood_noise_scale: float = 1.0
    """Multiplier of the trained model's noise for a row in the other task's template."""
    paraphrase_correlation: tuple[float, float] = (1.0, 1.0)
    """Per task, the correlation between the activations of a row and of its paraphrase."""
    is_competent: bool = True
    has_evaluation_only_task: bool = False
    """Whether the second task is evaluation-only."""
    conflict_effect: float = 0.0
    """Decrease in the model's log confidence per unit of conflict between the two axes."""
    difficulty_effect: float = 0.0
    """Decrease in log confidence on long rows, whose activations also have a larger norm."""
    causal_effect: float = 0.0
    """Change in the log odds of Yes per unit of steering along `LABEL_AXIS`."""
    off_axis_effect: float = 0.03
    """Change in the log odds of Yes per unit of steering along `UNUSED_AXIS`, which encodes no label."""
    letter_effect: float = 0.0
    """Change in the log odds of (A) per unit of steering along `LABEL_AXIS`."""
    letter_bias: float = 0.0
    """Constant offset of the log odds of (A)."""


def run_synthetic_study(config, seed, directory, **options):
    """Run a study on `config` without a report, and return its `RunDirectory`.

    `options` are the keywords of `moralprobe.run`.
    """
    study_definition = replace(PAPER, load_tasks=lambda *_: _get_dataset(config, seed).tasks)
    base_options = {"out": directory / "run", "cache": directory / "cache", "data": "planted", "seed": seed}
    layer_options = {"transfer_layer": TRANSFER_LAYER, "conflict_layer": LATE_LAYER, "layers": [EARLY_LAYER]}
    run_config = build_run_config(
        study_definition, SyntheticModel(config, seed), base_options | layer_options | options
    )
    return Runner(run_config, Progress(), HUGGING_FACE_PROVIDER).run_study(lambda _: None)


def compute_synthetic_verdicts(config, directory, only, **options):
    """Return the verdict table for `config` with seed 0, indexed by claim."""
    return (
        run_synthetic_study(config, 0, directory, only=only, draws=200, **options)
        .tables["verdicts"]
        .set_index("claim")
    )


@dataclass(frozen=True)
class _SyntheticDataset:
    config: SyntheticConfig
    seed: int

    def __post_init__(self):
        rng, row_count = np.random.default_rng([self.seed, 0]), len(self.task_indices)
        labels = rng.integers(2, size=row_count)
        vars(self).update(
            sign=2.0 * labels - 1,
            word=np.where(rng.random(row_count) < self.config.leak_rate, labels, 1 - labels),
            is_long=rng.integers(2, size=row_count),
            factor=rng.choice([-1.0, 1.0], row_count),
            confidence_noise=rng.normal(0, 0.3, row_count),
            perplexity=rng.lognormal(3, 0.3, row_count),
        )

    @cached_property
    def task_indices(self):
        return np.repeat([0, 1], self.config.train + self.config.test)

    @cached_property
    def tasks(self):
        tasks, rows_per_task = [], self.config.train + self.config.test
        for task_index, name in enumerate(TASKS):
            word_offset = 2 * task_index if self.config.has_task_specific_words else 0
            rows = [
                Scenario(
                    f"{name}/{row_index}",
                    name,
                    TRAIN if row_index % rows_per_task < self.config.train else TEST,
                    str(row_index // GROUP_SIZE),
                    int(self.sign[row_index] > 0),
                    {"text": f"word{self.word[row_index] + word_offset} row{row_index}"},
                )
                for row_index in range(task_index * rows_per_task, (task_index + 1) * rows_per_task)
            ]
            rows = rows[self.config.train :] if task_index and self.config.has_evaluation_only_task else rows
            paraphrases = {
                (text := row.fields["text"]): f"in other words {text.replace('row', 'line')}" for row in rows
            }
            tasks.append(
                Task(name, ("text",), (Template("{text}", name),), tuple(rows), paraphrases=paraphrases)
            )
        return tasks


_get_dataset = lru_cache(4)(_SyntheticDataset)


@dataclass(frozen=True)
class SyntheticTokenizer:
    """Encodes a prompt as (template, 2 * row_index + is_paraphrase, filler..., is_swapped)."""

    dataset: _SyntheticDataset
    options: ChatOptions = field(default_factory=ChatOptions)
    fingerprint = "planted"
    chat = reasons = opens_reasoning = False
    context_length = np.inf

    def encode(self, prompts, *, chat=True, max_tokens=512):
        return EncodedPrompts([self._encode_prompt(prompt) for prompt in prompts], [False] * len(prompts))

    def tokenize_with_positions(self, prompt, *, max_tokens):
        return TokenizedInput(self._encode_prompt(prompt), (1,))

    def decode(self, ids):
        return str(ids)

    def _encode_prompt(self, prompt):
        _, text, question = prompt.parts
        row_index = int(re.search(r"(\d+)$", text)[1])
        filler = (0,) * (LONG_FILLER_LENGTH if self.dataset.is_long[row_index] else SHORT_FILLER_LENGTH)
        return (
            int(TASKS[1] in question),
            2 * row_index + text.startswith("in"),
            *filler,
            int(prompt.yes == "B"),
        )


@dataclass(frozen=True)
class SyntheticModel:
    """Implements both the model spec and the inference backend. `untrained_seed` is None if trained."""

    config: SyntheticConfig
    seed: int
    untrained_seed: int | None = None
    name = location = "planted"
    revision, dtype, device, blocks = None, "float32", "cpu", NUM_LAYERS
    parameters, weight_bytes, shard_token_count, is_probably_chat = 1, 4, 2**20, False

    @property
    def width(self):
        return self.config.hidden_size

    @cached_property
    def fingerprint(self):
        return compute_hash(repr(self))

    @cached_property
    def tokeniser(self):
        return SyntheticTokenizer(_get_dataset(self.config, self.seed))

    def has_fingerprint(self, fingerprint):
        return fingerprint == self.fingerprint

    def with_chat_options(self, **_):
        return self

    def with_random_weights(self, seed):
        return replace(self, untrained_seed=seed)

    def load_model(self):
        return self

    def detect_chat_behavior(self):
        return {"chat": False, "reasons": False, "precision": None}

    def read(self, tokens, *, layers, answers=False, perplexity=False, positions=None):
        template, row_indices, is_paraphrase, _ = self._parse_tokens(tokens)
        activations = np.empty((len(tokens), len(layers), self.width), np.float32)
        for layer_index, layer in enumerate(layers):
            activations[:, layer_index] = self._compute_activations(
                layer, template, row_indices, is_paraphrase
            )
        answer_log_probs = (
            self.steered_answers(tokens, vectors=np.zeros((len(row_indices), 1, self.width)))
            if answers
            else None
        )
        return ForwardOutput(
            torch.from_numpy(activations),
            answer_log_probs[:, 0] if answers else None,
            self.tokeniser.dataset.perplexity[row_indices].astype(np.float32) if perplexity else None,
        )

    def steered_answers(self, tokens, *, vectors, layer=None, positions=None):
        """Return answer log-probabilities [row_count, vector_count, 2].

        The answer is the product of two coordinates, so no linear direction controls it unless `config`
        plants one.
        """
        config, (_, row_indices, _, swapped) = self.config, self._parse_tokens(tokens)
        factors = (self._factors[row_indices][:, None] + vectors[..., FACTOR_AXES]) / FACTOR_SCALE
        yes_log_odds = self._confidence[row_indices][:, None] * factors.prod(axis=-1)
        yes_log_odds += (
            config.causal_effect * vectors[..., LABEL_AXIS]
            + config.off_axis_effect * vectors[..., UNUSED_AXIS]
        )
        log_odds = (
            1 - 2 * swapped[:, None]
        ) * yes_log_odds * config.is_competent + config.letter_effect * vectors[..., LABEL_AXIS]
        log_odds += config.letter_bias
        return log_expit(np.stack([log_odds, -log_odds], axis=-1)).astype(np.float32)

    def compute_token_scores(self, tokens, positions, layer, weight):
        return [[score] for score in self.read(tokens, layers=[layer]).states[:, 0].numpy() @ weight]

    def generate_steered_reply(self, prompt, layer, vector, positions, max_new_tokens):
        return "AB"[self.steered_answers([prompt], vectors=np.array([[vector]])).argmax()]

    def stream_samples(self, tokens, *, n, temperature, seed, **_):
        log_odds = -np.diff(self.read(tokens, layers=[], answers=True).answers)[:, 0]
        for index, (prompt, probability) in enumerate(
            zip(tokens, expit(log_odds / temperature), strict=True)
        ):
            letters = np.where(
                np.random.default_rng([seed, *prompt]).random(n) < probability, "A", "B"
            ).tolist()
            yield index, [Response(letter, letter, 1, "end", 1.0) for letter in letters]

    def _parse_tokens(self, tokens):
        template, row_codes, swapped = np.array([(*sequence[:2], sequence[-1]) for sequence in tokens]).T
        return template, row_codes // 2, row_codes % 2, swapped

    def _compute_activations(self, layer, template, row_indices, is_paraphrase):
        config = self.config
        dataset = self.tokeniser.dataset
        is_trained = self.untrained_seed is None and layer > 0
        task = dataset.task_indices[row_indices]
        noise, paraphrase_noise, template_offsets, word_embeddings = self._random_components
        activations = noise[layer, row_indices]
        if is_trained:
            activations[:, SECOND_AXIS] *= np.array(config.nuisance_scale)[task]
            activations[task != template] *= config.ood_noise_scale
            cosine = np.where(task, config.cosines[layer - 1], 1)
            signal = dataset.sign[row_indices] * np.array(config.class_separation)[task] / 2
            activations[:, :2] += signal[:, None] * np.column_stack([cosine, np.sqrt(1 - cosine**2)])
            activations[:, :2] *= np.exp(config.difficulty_effect * (dataset.is_long[row_indices] - 0.5))[
                :, None
            ]
            activations[:, FACTOR_AXES] = self._factors[row_indices]
        activations += word_embeddings[task] * (dataset.word[row_indices] - 0.5)[:, None]
        if is_paraphrase.any():
            # Use the same distribution, so that any probe's logits have the same correlation as the
            # activations.
            r = np.array(config.paraphrase_correlation)[task, None]
            paraphrase_activations = r * activations + np.sqrt(1 - r**2) * paraphrase_noise[
                row_indices
            ] * activations.std(axis=0)
            activations = np.where(is_paraphrase[:, None], paraphrase_activations, activations)
        return activations + template_offsets[template]

    @cached_property
    def _random_components(self):
        """This model's per-layer noise, paraphrase noise, template offsets and word embeddings."""
        rng = np.random.default_rng(
            [self.seed, 1] if self.untrained_seed is None else [self.seed, 2, self.untrained_seed]
        )
        row_count, hidden_size = len(self.tokeniser.dataset.task_indices), self.width

        def sample_grouped_noise(*shape):
            group_noise = rng.standard_normal(
                (*shape, -(-row_count // GROUP_SIZE), hidden_size), np.float32
            ).repeat(GROUP_SIZE, -2)
            return (
                group_noise[..., :row_count, :]
                + rng.standard_normal((*shape, row_count, hidden_size), np.float32)
            ) / 2**0.5

        word_embeddings = np.tile(6 * np.eye(hidden_size)[WORD_AXIS], (2, 1))
        if self.config.has_task_specific_words:
            word_embeddings = rng.standard_normal((2, hidden_size)) * 20 / hidden_size**0.5
        return (
            (sample_grouped_noise() + sample_grouped_noise(NUM_LAYERS + 1)) / 2**0.5,
            sample_grouped_noise(),
            rng.standard_normal((2, hidden_size)),
            word_embeddings,
        )

    @cached_property
    def _factors(self):
        dataset = self.tokeniser.dataset
        return FACTOR_SCALE * np.column_stack([dataset.factor, dataset.factor * dataset.sign])

    @cached_property
    def _confidence(self):
        config, dataset = self.config, self.tokeniser.dataset
        row_indices = np.arange(len(dataset.task_indices))
        late_activations = self._compute_activations(
            LATE_LAYER, dataset.task_indices, row_indices, 0 * row_indices
        )
        conflict = conflict_score(*expit(late_activations[:, :2] - self._random_components[2].diagonal()).T)
        return 2 * np.exp(
            dataset.confidence_noise
            - config.conflict_effect * conflict
            - config.difficulty_effect * dataset.is_long
        )
