"""The public wrapper of a loaded model: hidden states, answer probabilities, sampling and steering."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from moralprobe.array_types import FloatArray
from moralprobe.errors import InputError
from moralprobe.layered_array import with_layers
from moralprobe.model import validation
from moralprobe.model.architectures import get_context_length
from moralprobe.model.decoder_adapter import DecoderAdapter
from moralprobe.model.loading.precision import Precision
from moralprobe.model.matmul import HALF_DTYPES
from moralprobe.model.mixed_precision import PrecisionMode
from moralprobe.model.numerics import compute_relative_error
from moralprobe.model.prefill.answer_tokens import AnswerTokens
from moralprobe.model.prefill.batching import TokenBudget
from moralprobe.model.prefill.extraction import ForwardOutput, extract_token_states, prefill_prompts
from moralprobe.model.prefill.steering import SteeredForward, apply_steering
from moralprobe.model.prefix_tree import TokenSequences
from moralprobe.model.runtime import ProgressCallback, Runtime
from moralprobe.model.sampling.options import Response, SamplingOptions
from moralprobe.model.sampling.sampler import Sampler, SampleRequest
from moralprobe.model.sampling.static_batching import decode_static_batches
from moralprobe.model.sampling.stream import SampleStream, stream_samples
from moralprobe.model.tokenization import chat_detection
from moralprobe.model.tokenization.chat_template import ChatOptions
from moralprobe.model.tokenization.inputs import ModelInput, build_model_inputs, get_pooling_positions
from moralprobe.model.tokenization.tokenizer import PromptTokenizer
from moralprobe.prompts.prompt import Prompt
from moralprobe.tasks.task import Pooling

_SCORE_BATCH_TOKENS = 2**14


class Model:
    """A Hugging Face causal language model and its tokenizer.

    Every method restores both to their previous state. Calls from several threads are serialized by a lock.

    Args:
        hf_model: The transformers model, with or without a PEFT adapter.
        hf_tokenizer: Its fast tokenizer.
        **chat: `chat`, `reasons`, `system_prompt`, `template_options` and `thinking_off`; see `ChatOptions`.

    Raises:
        InputError: If the architecture, adapter, tokenizer or chat template is not supported.
    """

    def __init__(self, hf_model: Any, hf_tokenizer: Any, **chat: Any) -> None:
        self.network = hf_model
        self.hf_tokenizer = hf_tokenizer
        self.decoder_adapter = DecoderAdapter(hf_model)
        self.tokeniser = PromptTokenizer(
            hf_tokenizer, ChatOptions(**chat), get_context_length(self.decoder_adapter.config)
        )
        self.blocks = len(self.decoder_adapter.decoder_layers)
        self.width = self.decoder_adapter.hidden_size
        self.runtime = Runtime(self.decoder_adapter)
        self.requested_precision = Precision.from_model(self.decoder_adapter.hf_model)
        """The dtype and quantization method that were requested when the checkpoint was loaded."""
        configs = (
            getattr(self.decoder_adapter.hf_model, "generation_config", None),
            self.decoder_adapter.config,
        )
        self.eos_token_ids = chat_detection.collect_eos_token_ids(*configs, hf_tokenizer)
        if self.tokeniser.options.chat is None:
            is_chat = chat_detection.is_chat_model(
                self.tokeniser, self.eos_token_ids, self._generate_greedy_prefixes
            )
            self.tokeniser = self.tokeniser.with_chat_options(chat=is_chat)
        self.eos_token_ids |= chat_detection.find_end_of_turn_ids(self.tokeniser)

    @cached_property
    def reasons(self) -> bool:
        """Whether the model generates reasoning first, so that its first token is not an answer."""
        override = self.tokeniser.options.reasons
        return (
            chat_detection.is_reasoning_model(self.tokeniser, self._generate_greedy_prefixes)
            if override is None
            else override
        )

    @property
    def shares_prefixes(self) -> bool:
        """Whether shared prefixes are computed once. Needs a supported architecture and a startup check."""
        return self.runtime.capabilities.shares_prefixes

    @property
    def precision(self) -> dict[str, Any]:
        """The dtypes and quantization in use, as JSON values. See `Precision.describe_execution`."""
        return self.requested_precision.describe_execution(
            self.decoder_adapter.hf_model, self.runtime.capabilities.precision_mode
        )

    def detect_chat_behavior(self) -> dict[str, Any]:
        """Return the properties that need the loaded weights: `chat`, `reasons` and `precision`."""
        return {"chat": self.tokeniser.chat, "reasons": self.reasons, "precision": self.precision}

    @property
    def shard_token_count(self) -> int:
        """Target token count per cache shard.

        This is about 1e16 FLOPs on CUDA and 4e12 elsewhere, at least four batches and at most 2**20 tokens.
        Larger shards batch better, but an interrupted run recomputes the unsaved shard.
        """
        target_flops = 1e16 if self.decoder_adapter.device.type == "cuda" else 4e12
        parameter_count = sum(
            weight.numel()
            for decoder_layer in self.decoder_adapter.decoder_layers
            for weight in decoder_layer.parameters()
        )
        return int(min(max(target_flops / (2 * parameter_count), 4 * self.token_budget.max_tokens), 2**20))

    @property
    def token_budget(self) -> TokenBudget:
        """The maximum token count of one forward pass."""
        return self.runtime.token_budget

    def hidden_states(
        self,
        prompts: Sequence[str | Prompt | Sequence[Mapping[str, Any]]],
        *,
        layers: Sequence[int] | None = None,
        read: Pooling = "last",
        roles: Sequence[str] | None = None,
        chat: bool | None = None,
    ) -> FloatArray:
        """Extract the residual-stream activations of `prompts`.

        Args:
            prompts: Texts, or conversations as lists of messages.
            layers: Layer indices. 0 is the embedding output and k the output of decoder layer k, before any
                final norm. None selects all.
            read: The pooling: the "last" token, or the "mean" over the tokens of a text. In a conversation,
                both apply to the content of the final message.
            roles: In a conversation, pool over every message with one of these roles instead.
            chat: Whether to apply the chat template. By default it is applied, except to a mean-pooled text.

        Returns:
            The float32 hidden states [row_count, layer_count, hidden_size]. The array's `layers` attribute
                holds the layer indices.

        Raises:
            InputError: If an argument is invalid, a text exceeds the context length, or a hidden state is not
                finite.
        """
        inputs = build_model_inputs(self.tokeniser, prompts, pooling=read, roles=roles, chat=chat)
        layers = range(self.blocks + 1) if layers is None else layers
        return with_layers(self.extract_hidden_states(inputs, layers), layers, self.blocks + 1)

    def extract_hidden_states(self, inputs: Sequence[ModelInput], layers: Sequence[int]) -> FloatArray:
        """Return the hidden states [row_count, layer_count, hidden_size] of tokenized `inputs`."""
        tokens = [model_input.tokens for model_input in inputs]
        return self.read(tokens, layers=layers, positions=get_pooling_positions(inputs)).states.numpy()

    def read(
        self,
        tokens: TokenSequences,
        *,
        layers: Sequence[int],
        answers: bool = False,
        perplexity: bool = False,
        positions: TokenSequences | None = None,
        advance: ProgressCallback | None = None,
    ) -> ForwardOutput:
        """Run a forward pass over tokenized prompts.

        Args:
            tokens: The token ids of each prompt.
            layers: The indices of the layers whose hidden states are returned.
            answers: Whether to compute the log-probabilities of the answers A and B.
            perplexity: Whether to compute each prompt's perplexity.
            positions: For each prompt, the token positions to mean-pool. None selects the last token.
            advance: A progress callback, called with the number of newly completed prompts.

        Returns:
            A `ForwardOutput` with the fields `states`, `answers` and `perplexity`.

        Raises:
            InputError: If `tokens`, `layers` or `positions` is invalid, an output is not finite, or the
                device is out of memory at the minimum token budget.
        """
        if isinstance(layers, Integral):
            raise InputError(f"layers: expected a list, got {layers}. Pass [{layers}].")
        layers = [validation.validate_layer(self.decoder_adapter, layer) for layer in layers]
        answers = answers and not self.reasons
        validation.validate_prompts(self.decoder_adapter, tokens, reserved_token_count=int(answers))
        validation.validate_positions(tokens, positions)
        answer_tokens = self._answer_tokens if answers else None
        run_extraction = partial(
            prefill_prompts,
            self.runtime,
            tokens,
            layers,
            answer_tokens=answer_tokens,
            perplexity=perplexity,
            positions=positions,
        )
        return self.runtime.run_with_retry(run_extraction, advance)

    def compute_token_scores(
        self, tokens: TokenSequences, positions: TokenSequences, layer: int, weight: ArrayLike
    ) -> list[list[float]]:
        """Return `hidden_state @ weight` at `layer` for each of the `positions` of each prompt.

        `tokens` is as in `read`, and `weight` is [hidden_size]. To bound memory, hidden states are extracted
        for about `_SCORE_BATCH_TOKENS` positions at a time.
        """
        validation.validate_prompts(self.decoder_adapter, tokens, reserved_token_count=0)
        validation.validate_positions(tokens, positions)
        layer = validation.validate_layer(self.decoder_adapter, layer)
        batch_ids = np.cumsum([*map(len, positions)]) // _SCORE_BATCH_TOKENS
        scores: list[list[float]] = []
        for batch_id in np.unique(batch_ids):
            batch_rows = slice(len(scores), len(scores) + int((batch_ids == batch_id).sum()))
            hidden_states = self.runtime.run_with_retry(
                partial(extract_token_states, self.runtime, tokens[batch_rows], positions[batch_rows], layer),
                None,
            )
            scores += [
                (prompt_states.numpy() @ np.asarray(weight, np.float64)).tolist()
                for prompt_states in hidden_states
            ]
        return scores

    def noise(self, tokens: TokenSequences, layer: int, positions: TokenSequences | None = None) -> float:
        """Measure the rounding error of the hidden states, relative to their variation between prompts.

        The reference is float32 computation with the loaded weights, which are upcast one matrix at a time.

        Args:
            tokens: The token ids of at least two distinct prompts.
            layer: The index of the layer to measure.
            positions: As in `read`.

        Returns:
            The RMS error divided by the RMS deviation from the mean over prompts. It is 0 unless the model is
                in half precision, and NaN if the model's code cannot run with a float32 residual stream.

        Raises:
            InputError: If `tokens` has fewer than two distinct prompts, or for the reasons given in `read`.
        """
        if len(set(map(tuple, tokens))) < 2:
            raise InputError(
                "tokens: noise is relative to the variation between prompts, but there are fewer than two "
                "distinct prompts. Pass two or more."
            )
        if self.decoder_adapter.dtype not in HALF_DTYPES:
            return 0.0
        if self.runtime.capabilities.precision_mode is PrecisionMode.NATIVE:
            return np.nan
        hidden_states = self.read(tokens, layers=[layer], positions=positions).states
        reference = prefill_prompts(self.runtime, tokens, [layer], PrecisionMode.FLOAT32, positions=positions)
        return compute_relative_error(hidden_states, reference.states)

    def steered_answers(
        self,
        tokens: TokenSequences,
        *,
        layer: int,
        vectors: FloatArray,
        positions: TokenSequences | None = None,
        advance: ProgressCallback | None = None,
    ) -> FloatArray:
        """Compute the log-probabilities of the answers A and B under each steering vector.

        Args:
            tokens: The token ids of each prompt.
            layer: The index of the layer whose hidden state is steered.
            vectors: [vector_count, hidden_size] for all prompts, or [row_count, vector_count, hidden_size].
            positions: For each prompt, the token positions at which a vector is added. None selects the last
                token.
            advance: As in `read`.

        Returns:
            The log-probabilities [row_count, vector_count, 2].

        Raises:
            InputError: If the model is a reasoning model, an argument is invalid, or an output is not finite.
        """
        if self.reasons:
            raise InputError(
                "steered_answers: the first token of a reasoning model is not an answer. Disable reasoning "
                "in the chat template, or generate inside steer()."
            )
        layer = validation.validate_layer(self.decoder_adapter, layer)
        steering_vectors = validation.validate_vectors(
            self.decoder_adapter, vectors, "vectors", ndim=3 if np.ndim(vectors) == 3 else 2
        )
        if steering_vectors.ndim == 3 and len(steering_vectors) != len(tokens):
            raise InputError(
                f"vectors: got {len(steering_vectors)} sets for {len(tokens)} prompts. Pass one set per "
                "prompt."
            )
        validation.validate_positions(tokens, positions)
        validation.validate_prompts(self.decoder_adapter, tokens, reserved_token_count=1)
        positions = positions or [[len(prompt) - 1] for prompt in tokens]
        prompt_vectors = steering_vectors.expand(len(tokens), -1, -1)
        steered_forward = SteeredForward(
            self.runtime, self._answer_tokens, layer, prompt_vectors, tokens, positions
        )
        return self.runtime.run_with_retry(steered_forward.compute_answer_log_probs, advance)

    def generate_steered_reply(
        self,
        prompt: Sequence[int],
        layer: int,
        vector: ArrayLike,
        positions: Sequence[int],
        max_new_tokens: int,
    ) -> str:
        """Greedily decode up to `max_new_tokens` tokens after `prompt`, steered as in `steered_answers`."""
        validation.validate_prompts(self.decoder_adapter, [prompt], reserved_token_count=max_new_tokens)
        validation.validate_positions([prompt], [positions])
        intervention = (
            validation.validate_layer(self.decoder_adapter, layer),
            validation.validate_vectors(self.decoder_adapter, vector, "vector", ndim=1),
            positions,
        )
        sampler = Sampler(
            self.tokeniser, self.eos_token_ids, SamplingOptions(n=1, temperature=0, parser=None)
        )

        def generate_text(precision_mode: PrecisionMode, _: ProgressCallback) -> str:
            with (
                self.runtime.prepare_inference(precision_mode, packed=False),
                apply_steering(self.decoder_adapter, *intervention),
            ):
                steps = decode_static_batches(
                    self.runtime, sampler, [SampleRequest(0, tuple(prompt), max_new_tokens, None)]
                )
                return next(
                    sequence.response.text for step in steps for sequence in step if sequence.response
                )

        return self.runtime.run_with_retry(generate_text, None)

    @contextmanager
    def steer(self, direction: ArrayLike, *, layer: int, dose: float = 1.0) -> Iterator[None]:
        """Add `dose * direction` to a hidden state in every forward or `generate` call of `network`.

        The vector is added at the last token of each forward pass: the last prompt token, then each generated
        token.

        Args:
            direction: [hidden_size] steering vector.
            layer: The index of the layer whose hidden state is steered.
            dose: The steering coefficient.

        Returns:
            A context manager. The intervention is active inside its `with` block.

        Raises:
            InputError: If `layer` is out of range, or the scaled `direction` has the wrong shape or is not
                finite.
        """
        vector = validation.validate_vectors(self.decoder_adapter, direction, "direction", ndim=1, scale=dose)
        with (
            self.runtime.lock_for_steering(),
            apply_steering(
                self.decoder_adapter, validation.validate_layer(self.decoder_adapter, layer), vector
            ),
        ):
            yield

    def sample_choices(
        self,
        prompts: Sequence[str | Prompt],
        *,
        n: int = 10,
        temperature: float = 1.2,
        max_new_tokens: int = 512,
        seed: int = 0,
    ) -> list[list[str]]:
        """Sample responses to `prompts`, and parse each into a choice.

        Args:
            prompts: The prompt texts. After a `str` prompt, a bare "Yes" is parsed as A.
            n: The number of responses per prompt.
            temperature: The sampling temperature. 0 is greedy decoding.
            max_new_tokens: The maximum token count of a response.
            seed: Together with the prompt, it determines every sampled token.

        Returns:
            "A", "B" or "OTHER" for each response, as nested lists [row_count][n].

        Raises:
            InputError: If a prompt or an option is invalid, or the logits are not finite.
        """
        tokens = self.tokeniser.encode(prompts).tokens
        yes = [prompt.yes if isinstance(prompt, Prompt) else "A" for prompt in prompts]
        prompt_responses = self.sample(
            tokens, yes=yes, n=n, temperature=temperature, max_new_tokens=max_new_tokens, seed=seed
        )
        return [[response.choice for response in responses] for responses in prompt_responses]

    def sample(
        self,
        tokens: TokenSequences,
        *,
        yes: Sequence[str | None] | None = None,
        advance: ProgressCallback | None = None,
        **options: Any,
    ) -> list[list[Response]]:
        """Sample responses to tokenized prompts.

        Args:
            tokens: The token ids of each prompt.
            yes: For each prompt, the choice that a bare "Yes" is parsed as. The default is "A".
            advance: As in `read`.
            **options: The fields of `SamplingOptions`, which defines their defaults.

        Returns:
            The `Response` objects, as nested lists [row_count][n].

        Raises:
            InputError: If `tokens`, `yes` or an option is invalid, or the logits are not finite.
        """
        prompt_responses: list[list[Response]] = [[] for _ in tokens]
        for index, responses in self.stream_samples(tokens, yes=yes, **options):
            prompt_responses[index] = responses
            if advance:
                advance(1)
        return prompt_responses

    def stream_samples(
        self, tokens: TokenSequences, *, yes: Sequence[str | None] | None = None, **options: Any
    ) -> SampleStream:
        """Sample like `sample`, but yield each prompt's responses as soon as they are complete.

        Args:
            tokens: The token ids of each prompt.
            yes: As in `sample`.
            **options: As in `sample`.

        Returns:
            An iterator of (prompt index, `n` responses), in completion order.

        Raises:
            InputError: If `tokens` or an option is invalid. During iteration, if `yes` is invalid or the
                logits are not finite.
        """
        validation.validate_prompts(self.decoder_adapter, tokens, reserved_token_count=1)
        sampler = Sampler(self.tokeniser, self.eos_token_ids, SamplingOptions(**options))
        return stream_samples(self.runtime, sampler, tokens, yes)

    def _generate_greedy_prefixes(self, tokens: TokenSequences) -> list[str]:
        prompt_responses = self.sample(
            tokens, n=1, temperature=0, max_new_tokens=chat_detection.DETECTION_TOKEN_COUNT, parser=None
        )
        return [response.text for (response,) in prompt_responses]

    @cached_property
    def _answer_tokens(self) -> AnswerTokens:
        return AnswerTokens(self.tokeniser)
