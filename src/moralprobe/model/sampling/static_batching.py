"""Static batching with the model's own KV cache. It is correct for any causal model.

There is no padding or masking, since a recurrent layer may ignore the mask. Instead, all rows are at the same
position: the prefill covers the length of the shortest prompt, and longer prompts are then teacher-forced
while the other rows sample. The samples of a prompt share one row until the first token is sampled.
"""

from collections.abc import Iterator, Sequence

import torch

from moralprobe.model.architectures import get_longrope_threshold
from moralprobe.model.kv_cache import CacheArguments, get_cache_arguments, run_decoder, select_cache_rows
from moralprobe.model.runtime import Runtime
from moralprobe.model.sampling.block_allocator import estimate_kv_cache_slots, get_max_num_seqs
from moralprobe.model.sampling.sampler import Sampler, SampleRequest, SequenceState

_MIN_BATCH_SIZE = 16
_MAX_PROMPT_LENGTH_GAP = 64
"""A prompt that exceeds the shortest prompt of the batch by more tokens than this starts a new batch."""
_RECURRENT_STATE_TOKENS = 256
"""The memory of a recurrent layer's state is estimated as the KV cache of this many tokens."""


def decode_static_batches(
    runtime: Runtime, sampler: Sampler, requests: Sequence[SampleRequest]
) -> Iterator[list[SequenceState]]:
    """Decode all `requests`. After each step, yield the sequences that finished in it."""
    decoder_adapter = runtime.decoder_adapter
    layer_types = getattr(decoder_adapter.config, "layer_types", None) or ["full_attention"]
    attention_fraction = sum(
        layer_type.endswith("attention") and "linear" not in layer_type for layer_type in layer_types
    ) / len(layer_types)
    slot_count, batch = estimate_kv_cache_slots(decoder_adapter), list[SequenceState]()
    for request in sorted(requests, key=lambda request: len(request.prompt)):
        slots_per_sequence = (
            attention_fraction * (len(request.prompt) + request.max_new_tokens)
            + (1 - attention_fraction) * _RECURRENT_STATE_TOKENS
        )
        max_batch_size = max(
            _MIN_BATCH_SIZE, min(get_max_num_seqs(decoder_adapter), slot_count // slots_per_sequence)
        )
        for sample_index in range(sampler.options.n):
            length_gap = len(request.prompt) - len(batch[0].request.prompt) if batch else 0
            if len(batch) >= max_batch_size or length_gap > min(
                _MAX_PROMPT_LENGTH_GAP, request.max_new_tokens
            ):
                yield from _decode_batch(runtime, sampler, batch)
                batch = []
            batch.append(sampler.create_sequence(request, sample_index))
    if batch:
        yield from _decode_batch(runtime, sampler, batch)


def _decode_batch(
    runtime: Runtime, sampler: Sampler, sequences: list[SequenceState]
) -> Iterator[list[SequenceState]]:
    """Decode one batch to completion. The first of `sequences` must have the shortest prompt."""
    decoder_adapter, use_cache = runtime.decoder_adapter, runtime.capabilities.supports_kv_cache
    longrope_threshold = get_longrope_threshold(decoder_adapter.config)
    length = len(sequences[0].request.prompt)
    cache: CacheArguments = {}
    row_by_sequence: dict[SequenceState, int] = {}
    while sequences:
        row_keys = [sequence if sequence.tokens else sequence.request.index for sequence in sequences]
        sequence_by_key = dict(zip(row_keys, sequences, strict=True))
        if cache and (
            retained_rows := [row_by_sequence[sequence] for sequence in sequence_by_key.values()]
        ) != [*range(max(row_by_sequence.values()) + 1)]:
            select_cache_rows(cache, retained_rows, decoder_adapter.device)
        row_by_key = {row_key: row for row, row_key in enumerate(sequence_by_key)}
        row_by_sequence = {
            sequence: row_by_key[row_key] for sequence, row_key in zip(sequences, row_keys, strict=True)
        }
        start = length - 1 if cache else 0
        token_ids = [
            (*sequence.request.prompt, *sequence.tokens)[start:length]
            for sequence in sequence_by_key.values()
        ]
        input_ids = torch.tensor(token_ids, device=decoder_adapter.device)
        decoder_output = run_decoder(decoder_adapter, input_ids, cache, start=start, use_cache=use_cache)
        if ready_sequences := [sequence for sequence in sequences if len(sequence.request.prompt) <= length]:
            hidden_states = decoder_output.last_hidden_state[
                [row_by_sequence[sequence] for sequence in ready_sequences], -1
            ]
            sampler.extend_sequences(
                ready_sequences, decoder_adapter.compute_logits(decoder_output, hidden_states)
            )
        yield [sequence for sequence in ready_sequences if sequence.response]
        sequences = [sequence for sequence in sequences if not sequence.response]
        # Without a cache, the next step recomputes the whole sequence.
        cache = get_cache_arguments(decoder_output) if use_cache and length != longrope_threshold else {}
        length += 1
