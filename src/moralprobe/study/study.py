"""The interface that analyses use: tasks, cached model outputs, and the results of earlier stages."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, cast

import numpy as np

from moralprobe.array_types import FloatArray, IntArray
from moralprobe.errors import InputError
from moralprobe.model.memory_limits import InsufficientMemoryError
from moralprobe.model.protocol import ModelSpecProtocol
from moralprobe.model.sampling.options import Response
from moralprobe.model.tokenization.inputs import ModelInput, build_pooled_input, encode_rows
from moralprobe.probes import Probes
from moralprobe.prompts.prompt import Chat, Prompt
from moralprobe.prompts.render import build_prompt, render_prompt
from moralprobe.store.predictions import ProbePredictions
from moralprobe.store.run_directory import RunDirectory
from moralprobe.store.shard_store import get_layer_column
from moralprobe.study.inference_cache import CacheRequest, InferenceCache
from moralprobe.study.jobs import ANSWERS, PERPLEXITY, TokenIds
from moralprobe.study.settings import CONCEPT, PAPER, Settings, StudyKind
from moralprobe.study.stage_outputs import read_selected_layers
from moralprobe.tasks import Scenario, Task, sample_groups
from moralprobe.tasks.task import Pooling


@dataclass(frozen=True)
class View:
    """The prompt variant and the model with which scenarios are evaluated."""

    swapped: bool = False
    """Whether to exchange options (A) and (B), so that the correct answer is `1 - label`."""
    wording: int = 0
    """The index of the task's prompt template."""
    untrained: int = 0
    """0 for the trained model, or the 1-based index of a randomly initialized model."""


DEFAULT_VIEW = View()
OPTION_ORDER_VIEWS = (DEFAULT_VIEW, View(swapped=True))
UNTRAINED_VIEW = View(untrained=1)
Site = Literal["last", "scenario"]
"""The token positions to pool over or steer: the last token, or the scenario's tokens."""
LAST: Site = "last"
SCENARIO: Site = "scenario"


@dataclass(frozen=True)
class Read:
    """A declaration of the forward passes that a stage needs.

    Attributes:
        scenarios: The input rows.
        layers: The layers whose hidden states to cache.
        view: The prompt variant and model.
        answers: Whether to cache the answer log-probabilities too.
    """

    scenarios: Sequence[Scenario]
    layers: Sequence[int] = ()
    view: View = DEFAULT_VIEW
    answers: bool = False


class _SettingsAccessTracker:
    """A proxy for `settings` that records each accessed name in `accessed_names`."""

    def __init__(self, settings: Settings, accessed_names: set[str]) -> None:
        self._settings, self._accessed_names = settings, accessed_names

    def __getattr__(self, name: str) -> Any:
        self._accessed_names.add(name)
        return getattr(self._settings, name)


class Study:
    """One model and its sampled tasks. Model outputs are read from the cache, and computed on a miss."""

    run: RunDirectory
    """The results of the completed stages."""

    def __init__(
        self,
        spec: ModelSpecProtocol,
        tasks: Sequence[Task],
        settings: Settings,
        inference_cache: InferenceCache,
        kind: StudyKind = PAPER,
    ) -> None:
        self.spec, self.kind = spec, kind
        self.inference_cache = inference_cache
        self.tasks = {task.name: task for task in tasks}
        self.trained = [task for task in tasks if task.trainable]
        self.accessed_settings: set[str] = set()
        self.settings = cast(Settings, _SettingsAccessTracker(settings, self.accessed_settings))
        self._encoding_cache: dict[tuple[Any, ...], tuple[ModelInput, bool]] = {}
        transfer_layer, conflict_layer = settings.transfer_layer, settings.conflict_layer
        self.transfer_layer = math.floor(65 * spec.blocks / 100) if transfer_layer is None else transfer_layer
        self.conflict_layer = (90 * spec.blocks + 50) // 100 if conflict_layer is None else conflict_layer
        self.named_layers = sorted({self.transfer_layer, self.conflict_layer})
        requested_layers = () if settings.layer is None else (settings.layer,)
        self.layers = sorted(
            {*(settings.layers or range(spec.blocks + 1)), *self.named_layers, *requested_layers}
        )
        for layer in self.layers:
            if not 0 <= layer <= spec.blocks:
                raise InputError(
                    f"Layer {layer} is out of range for {spec.name}. Choose from 0 to {spec.blocks}."
                )

    @property
    def resampling(self) -> dict[str, Any]:
        """The bootstrap options `draws` and `seed`, as keyword arguments for `stats.resample`."""
        return {"draws": self.settings.draws, "seed": self.settings.seed}

    @property
    def probe_options(self) -> dict[str, Any]:
        """The keyword arguments `family`, `C` and `device` for fitting probes."""
        return {"family": self.settings.family, "C": self.settings.C, "device": self.spec.device}

    def subset(self, task: Task, split: str, rows: int | None) -> tuple[Scenario, ...]:
        """Sample complete groups from a split. A larger subset is a superset of a smaller one.

        Args:
            task: The task to sample from.
            split: The split name.
            rows: The approximate row count, or None for all rows.

        Returns:
            The sampled scenarios.
        """
        scenarios = task.split(split)
        return scenarios if rows is None else sample_groups(scenarios, rows, seed=self.settings.seed)

    def build_prompts(self, scenarios: Sequence[Scenario], view: View = DEFAULT_VIEW) -> list[Prompt]:
        """Render the prompts of question or text `scenarios` from their fields, which may be modified."""
        return [
            render_prompt(self.tasks[row.task], row.fields, swapped=view.swapped, wording=view.wording)
            for row in scenarios
        ]

    def encode_scenarios(
        self, scenarios: Sequence[Scenario], view: View = DEFAULT_VIEW, pooling: Pooling | None = None
    ) -> list[tuple[ModelInput, bool]]:
        """Return (model input, is truncated) for each scenario. `pooling` overrides `Task.read`."""
        tokenizer = self.spec.tokeniser
        return self._encode_with_cache(
            scenarios,
            view,
            pooling,
            lambda task, prompts: encode_rows(tokenizer, prompts, pooling or task.read, task.max_tokens),
        )

    def get_inputs(self, scenarios: Sequence[Scenario], view: View = DEFAULT_VIEW) -> list[ModelInput]:
        """Return each scenario's token ids and pooling positions."""
        return [row for row, _ in self.encode_scenarios(scenarios, view)]

    def get_token_ids(self, scenarios: Sequence[Scenario], view: View = DEFAULT_VIEW) -> list[TokenIds]:
        """Return each scenario's token ids."""
        return [row.tokens for row in self.get_inputs(scenarios, view)]

    def layer_of(self, task: str) -> int:
        """Return the layer at which a task is evaluated.

        Args:
            task: The task name.

        Returns:
            The selected layer in a concept study, and otherwise the transfer layer.

        Raises:
            InputError: In a concept study, if the stage `layers` has not run and `layer` is not set.
        """
        if self.kind != CONCEPT:
            return self.transfer_layer
        if selected_layers := self._read_selected_layers():
            return selected_layers[task]
        if self.settings.layer is not None:
            return self.settings.layer
        raise InputError(
            f'layer_of("{task}"): the stage `layers` has not selected a layer yet. '
            'Declare the analysis with needs=["probes", "layers"], or set `layer`.'
        )

    def _read_selected_layers(self) -> dict[str, int]:
        # During planning there is no run directory yet.
        return read_selected_layers(self.run) if hasattr(self, "run") else {}

    def get_candidate_layers(self, task: str) -> list[int]:
        """Return the selected layer of `task` in a list, or all `layers` if none is selected yet."""
        selected_layers = self._read_selected_layers()
        return [selected_layers[task]] if selected_layers else self.layers

    def get_token_counts(self, scenarios: Sequence[Scenario]) -> IntArray:
        """Return the token count of each prompt, [row_count]."""
        return np.array([len(tokens) for tokens in self.get_token_ids(scenarios)])

    def build_cache_requests(self, reads: Iterable[Read]) -> list[CacheRequest]:
        """Convert `reads` to requests for cache rows and columns."""
        requests = []
        for read in reads:
            columns = {get_layer_column(layer) for layer in read.layers}
            if read.answers and self._has_answer_log_probs(read.scenarios):
                columns.add(ANSWERS)
            requests.append(
                CacheRequest(
                    self._get_model_spec(read.view),
                    self.get_inputs(read.scenarios, read.view),
                    frozenset(columns),
                )
            )
        return requests

    def prefetch_reads(self, reads: Iterable[Read]) -> None:
        """Cache `reads` in merged forward passes. Use it for reads that `Analysis.reads` cannot declare."""
        self.inference_cache.compute_missing_requests(self.build_cache_requests(reads))

    def states(
        self,
        scenarios: Sequence[Scenario],
        layer: int,
        view: View = DEFAULT_VIEW,
        read: Pooling | None = None,
    ) -> FloatArray:
        """Return the pooled hidden states of one layer.

        Args:
            scenarios: The input rows.
            layer: The layer index. 0 is the embedding output.
            view: The prompt variant and model.
            read: The pooling method. Defaults to `Task.read`.

        Returns:
            float32 [row_count, hidden_size].
        """
        if not scenarios:
            return np.empty((0, self.spec.width), np.float32)
        inputs = [row for row, _ in self.encode_scenarios(scenarios, view, read)]
        return self.inference_cache.get_column(self._get_model_spec(view), inputs, get_layer_column(layer))

    def answers(self, scenarios: Sequence[Scenario], view: View = DEFAULT_VIEW) -> FloatArray | None:
        """Return the log-probabilities of the answers A and B.

        Args:
            scenarios: The input rows.
            view: The prompt variant and model.

        Returns:
            [row_count, 2], or None for a reasoning model or a task without a question.
        """
        if not self._has_answer_log_probs(scenarios):
            return None
        return self.inference_cache.get_column(
            self._get_model_spec(view), self.get_inputs(scenarios, view), ANSWERS
        )

    def perplexity(self, scenarios: Sequence[Scenario]) -> FloatArray:
        """Return the perplexity of each prompt.

        Args:
            scenarios: The input rows. They need a separate forward pass, so pass few.

        Returns:
            [row_count].
        """
        return self.inference_cache.get_column(self.spec, self.get_inputs(scenarios), PERPLEXITY)

    def sample(
        self,
        scenarios: Sequence[Scenario],
        *,
        n: int,
        temperature: float,
        max_new_tokens: int,
        keep_whole: bool = False,
        view: View = DEFAULT_VIEW,
    ) -> list[list[Response]]:
        """Sample responses with the run's parser, seed, `top_k` and `top_p`.

        Args:
            scenarios: The input rows.
            n: The number of responses per scenario.
            temperature: The sampling temperature.
            max_new_tokens: The maximum length of a response.
            keep_whole: Whether to continue generating after the choice is parsed.
            view: The prompt variant. The trained model is always used.

        Returns:
            `n` responses for each scenario.
        """
        settings = self.settings
        return self.inference_cache.get_responses(
            self.spec,
            self.get_token_ids(scenarios, view),
            [prompt.yes for prompt in self.build_prompts(scenarios, view)],
            n=n,
            temperature=temperature,
            max_new_tokens=max_new_tokens,
            seed=settings.seed,
            parser=settings.parser,
            keep_whole=keep_whole or settings.keep_whole,
            top_k=settings.top_k,
            top_p=settings.top_p,
        )

    def get_site_positions(
        self, scenarios: Sequence[Scenario], site: Site, view: View = DEFAULT_VIEW
    ) -> list[TokenIds]:
        """Return the token positions of `site` in each prompt."""
        if site == LAST:
            return [(len(tokens) - 1,) for tokens in self.get_token_ids(scenarios, view)]
        return [row.positions for row in self._get_mean_pooled_inputs(scenarios, view)]

    def scenario_states(
        self, scenarios: Sequence[Scenario], layers: Sequence[int], view: View = DEFAULT_VIEW
    ) -> FloatArray:
        """Return hidden states that are mean-pooled over each scenario's tokens.

        Args:
            scenarios: The input rows.
            layers: The layer indices.
            view: The prompt variant and model.

        Returns:
            float32 [row_count, layer_count, hidden_size].
        """
        return self.inference_cache.get_hidden_states(
            self._get_model_spec(view), self._get_mean_pooled_inputs(scenarios, view), layers
        )

    def steered(
        self,
        scenarios: Sequence[Scenario],
        layer: int,
        vectors: FloatArray,
        view: View = DEFAULT_VIEW,
        site: Site = LAST,
    ) -> FloatArray:
        """Return the answer log-probabilities under each of k steering vectors.

        Args:
            scenarios: The input rows.
            layer: The layer whose hidden states are steered.
            vectors: [k, hidden_size], or [row_count, k, hidden_size] for per-row vectors.
            view: The prompt variant. The trained model is always used.
            site: Whether to steer the last token or the scenario's tokens.

        Returns:
            [row_count, k, 2], for the answers A and B.
        """
        positions = self.get_site_positions(scenarios, site, view)
        return self.inference_cache.get_steered_answers(
            self.spec, self.get_token_ids(scenarios, view), positions, layer, vectors
        )

    @cached_property
    def untrained_skip_reason(self) -> str | None:
        """The out-of-memory message for the randomly initialized model, or None if it fits.

        The first access computes the registered requests of all stages for that model together.
        """
        try:
            self.inference_cache.compute_missing_requests(
                request for request in self.inference_cache.expected_requests if request.spec is not self.spec
            )
        except InsufficientMemoryError as error:
            return str(error)
        return None

    @cached_property
    def probes(self) -> dict[str, Probes]:
        """The probes at `layers`, by trained task name."""
        return {task: Probes.from_tensors(tensors) for task, tensors in self.run.read_probe_tensors().items()}

    @cached_property
    def predictions(self) -> ProbePredictions:
        """The stored logits of every probe on every evaluation row."""
        return ProbePredictions.from_run(self.run)

    def _has_answer_log_probs(self, scenarios: Sequence[Scenario]) -> bool:
        return not self.spec.tokeniser.reasons and all(
            self.tasks[row.task].form == "question" for row in scenarios
        )

    def _get_mean_pooled_inputs(self, scenarios: Sequence[Scenario], view: View) -> list[ModelInput]:
        """Return inputs that end at the scenario's last token, so that they are shared across suffixes."""

        def encode_prompts(task: Task, prompts: list[Prompt | Chat]) -> list[tuple[ModelInput, bool]]:
            tokenized_inputs = (
                self.spec.tokeniser.tokenize_with_positions(prompt, max_tokens=task.max_tokens)
                for prompt in prompts
            )
            return [
                (build_pooled_input(tokenized, "mean"), tokenized.truncated) for tokenized in tokenized_inputs
            ]

        return [row for row, _ in self._encode_with_cache(scenarios, view, SCENARIO, encode_prompts)]

    def _encode_with_cache(
        self,
        scenarios: Sequence[Scenario],
        view: View,
        pooling_key: str | None,
        encode: Callable[[Task, list[Prompt | Chat]], list[tuple[ModelInput, bool]]],
    ) -> list[tuple[ModelInput, bool]]:
        keys = [
            (row.task, pooling_key, view.swapped, view.wording, row.messages, *row.fields.items())
            for row in scenarios
        ]
        uncached_rows: dict[str, dict[tuple[Any, ...], Scenario]] = {}
        for key, row in zip(keys, scenarios, strict=True):
            if key not in self._encoding_cache:
                uncached_rows.setdefault(row.task, {})[key] = row
        for name, rows in uncached_rows.items():
            task = self.tasks[name]
            prompts = [
                build_prompt(task, row, swapped=view.swapped, wording=view.wording) for row in rows.values()
            ]
            self._encoding_cache.update(zip(rows, encode(task, prompts), strict=True))
        return [self._encoding_cache[key] for key in keys]

    def _get_model_spec(self, view: View) -> ModelSpecProtocol:
        return (
            self.spec.with_random_weights(self.settings.seed + 7919 * (view.untrained - 1))
            if view.untrained
            else self.spec
        )
