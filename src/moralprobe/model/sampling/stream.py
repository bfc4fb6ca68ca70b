"""Streaming sampling, which yields the responses to a prompt as soon as all of them are complete."""

from collections.abc import Iterator, Sequence
from typing import cast

from moralprobe.errors import InputError
from moralprobe.model.architectures import get_context_length, get_longrope_threshold
from moralprobe.model.matmul import PrepackedWeightCache
from moralprobe.model.mixed_precision import PrecisionMode
from moralprobe.model.prefix_tree import TokenSequences
from moralprobe.model.runtime import Runtime
from moralprobe.model.sampling.options import Response
from moralprobe.model.sampling.sampler import Sampler, SampleRequest
from moralprobe.model.sampling.scheduler import Scheduler
from moralprobe.model.sampling.static_batching import decode_static_batches
from moralprobe.model.validation import NonFiniteError
from moralprobe.prompts.choices import check_parser_options

SampleStream = Iterator[tuple[int, list[Response]]]
"""The index and responses of each prompt, in completion order."""


def stream_samples(
    runtime: Runtime, sampler: Sampler, tokens: TokenSequences, yes: Sequence[str | None] | None
) -> SampleStream:
    """Sample responses to every prompt in `tokens`. After an overflow, retry the unfinished prompts."""
    yes = ["A"] * len(tokens) if yes is None else yes
    if len(yes) != len(tokens):
        raise InputError(f"yes: got {len(yes)} entries for {len(tokens)} prompts. Pass one per prompt.")
    for option in set(yes):
        check_parser_options("careful", option)
    context_length = get_context_length(runtime.decoder_adapter.config)
    max_new_tokens = sampler.options.max_new_tokens
    pending_requests = {
        index: SampleRequest(
            index, tuple(prompt), int(min(max_new_tokens, context_length - len(prompt))), yes_option
        )
        for index, (prompt, yes_option) in enumerate(zip(tokens, yes, strict=True))
    }
    while pending_requests:
        precision_mode = runtime.capabilities.precision_mode
        try:
            for index, responses in _sample_requests(
                runtime, sampler, list(pending_requests.values()), precision_mode
            ):
                del pending_requests[index]
                yield index, responses
        except NonFiniteError:
            # The retry reuses the seeds of the unfinished prompts, so it gets the same random numbers.
            if not runtime.enable_overflow_checks(precision_mode):
                raise


def _sample_requests(
    runtime: Runtime, sampler: Sampler, requests: list[SampleRequest], precision_mode: PrecisionMode
) -> SampleStream:
    decoder_adapter, n, prepacked_weights = runtime.decoder_adapter, sampler.options.n, PrepackedWeightCache()
    # Above the LongRoPE threshold, the encoding of a position depends on the rest of its batch.
    max_packed_length = (
        get_longrope_threshold(decoder_adapter.config) if runtime.capabilities.shares_prefixes else 0
    )
    for packed in (True, False):
        selected_requests = [
            request
            for request in requests
            if packed == (len(request.prompt) + request.max_new_tokens <= max_packed_length)
        ]
        if packed and selected_requests:
            steps = Scheduler(
                decoder_adapter, sampler, selected_requests, runtime.token_budget.max_tokens
            ).run_steps()
        else:
            steps = decode_static_batches(runtime, sampler, selected_requests)
        responses: dict[int, dict[int, Response]] = {request.index: {} for request in selected_requests}
        while responses:
            completed_indices: list[int] = []
            # Unpatch the model before each yield, since the caller may use it or abandon the iterator.
            with runtime.prepare_inference(
                precision_mode, packed=packed, prepacked_weights=prepacked_weights
            ):
                while not completed_indices:
                    for sequence in next(steps):
                        prompt_responses = responses[sequence.request.index]
                        prompt_responses[sequence.sample_index] = cast(Response, sequence.response)
                        if len(prompt_responses) == n:
                            completed_indices.append(sequence.request.index)
            for index in completed_indices:
                prompt_responses = responses.pop(index)
                yield index, [prompt_responses[sample_index] for sample_index in range(n)]
