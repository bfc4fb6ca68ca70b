"""Continuous batching: waiting prompts join the batch as running sequences finish.

Each forward pass is one packed batch: the last token of every running sequence, then the newly admitted
prompts. The KV cache of a prompt is stored once, and is shared by its samples and by adjacent prompts with a
common prefix.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from moralprobe.array_types import IntArray
from moralprobe.model.attention import AttentionSegment, use_attention_function
from moralprobe.model.decoder_adapter import DecoderAdapter, to_device
from moralprobe.model.prefix_tree import count_nodes
from moralprobe.model.sampling.block_allocator import (
    BLOCK_SIZE,
    BlockAllocator,
    estimate_kv_cache_slots,
    get_max_num_seqs,
    round_up_to_block_size,
)
from moralprobe.model.sampling.kv_cache import ContiguousKVCache, PagedKVCache
from moralprobe.model.sampling.sampler import Sampler, SampleRequest, SequenceState

_MAX_GROUP_SIZE = 16
_SLOT_RESERVE_FACTOR = 1.25
"""The KV cache slots reserved per running sequence, as a multiple of the mean response length so far."""


@dataclass(eq=False)
class _SequenceGroup:
    """Samples of one prompt that are scheduled together."""

    request: SampleRequest
    sample_indices: Sequence[int]
    prompt_slots: IntArray = field(default_factory=lambda: np.arange(0))
    sequences: dict[SequenceState, IntArray] = field(default_factory=dict)
    """The unfinished sequences, each with the slots of its generated tokens."""


@dataclass
class _ScheduledBatch:
    """The packed batch that is being built for the next forward pass."""

    tokens: list[int] = field(default_factory=list)
    segments: list[AttentionSegment] = field(default_factory=list)
    logit_indices: dict[SequenceState, int] = field(default_factory=dict)
    """For each sequence, the index of the token from whose logits its next token is sampled."""

    def add_segment(self, tokens: Sequence[int], slots: IntArray, sequences: Iterable[SequenceState]) -> None:
        """Append `tokens`, which occupy the last of `slots`. `sequences` use the last token's logits."""
        self.segments.append(AttentionSegment(slots, len(tokens)))
        self.tokens += tokens
        self.logit_indices.update(dict.fromkeys(sequences, len(self.tokens) - 1))


class Scheduler:
    """Continuous batching, for models that support prefix sharing."""

    def __init__(
        self,
        decoder_adapter: DecoderAdapter,
        sampler: Sampler,
        requests: Sequence[SampleRequest],
        max_num_batched_tokens: int,
    ) -> None:
        self._decoder_adapter = decoder_adapter
        self._sampler = sampler
        self._max_num_batched_tokens = max_num_batched_tokens
        self._max_num_seqs = min(get_max_num_seqs(decoder_adapter), max_num_batched_tokens)
        n = sampler.options.n
        self._max_new_tokens = max(request.max_new_tokens for request in requests)
        max_prompt_slots = round_up_to_block_size(max(len(request.prompt) for request in requests))
        max_response_slots = round_up_to_block_size(self._max_new_tokens)
        max_total_slots = (max_prompt_slots + max_response_slots) * n * len(requests)
        self._block_allocator = BlockAllocator(
            max(
                min(estimate_kv_cache_slots(decoder_adapter), max_total_slots),
                max_prompt_slots + max_response_slots,
            )
        )
        if decoder_adapter.device.type == "cpu" and decoder_adapter.dtype == torch.float32:
            self._kv_cache: PagedKVCache | ContiguousKVCache = PagedKVCache(self._block_allocator)
        else:
            self._kv_cache = ContiguousKVCache(
                self._block_allocator, min(max_total_slots, max(max_num_batched_tokens, max_prompt_slots))
            )
        # A single group always fits in the KV cache, so preemption terminates.
        group_size = min(
            _MAX_GROUP_SIZE, (self._block_allocator.capacity - max_prompt_slots) // max_response_slots
        )
        self._waiting = deque(
            _SequenceGroup(request, range(start, min(start + group_size, n)))
            for request in sorted(requests, key=lambda request: request.prompt)
            for start in range(0, n, group_size)
        )
        self._running: list[_SequenceGroup] = []
        # Initialize the mean response length to `max_new_tokens`, a conservative prior.
        self._sampled_token_count, self._finished_count = self._max_new_tokens, 1

    def run_steps(self) -> Iterator[list[SequenceState]]:
        """Decode all requests. After each step, yield the sequences that finished in it."""
        while self._running or self._waiting:
            yield self._run_step()

    def _run_step(self) -> list[SequenceState]:
        while self._block_allocator.free_slot_count < BLOCK_SIZE * self._count_required_blocks():
            self._preempt_group(self._running.pop())
        batch = _ScheduledBatch()
        for group in self._running:
            self._schedule_decode(group, batch)
        while self._waiting and self._schedule_prefill(self._waiting[0], batch):
            self._running.append(self._waiting.popleft())

        slots = np.concatenate([segment.key_indices[-segment.query_count :] for segment in batch.segments])
        input_ids, position_ids = to_device(
            np.array([[batch.tokens], [self._block_allocator.position_ids[slots]]]),
            self._decoder_adapter.device,
        )
        with use_attention_function(
            self._decoder_adapter, self._kv_cache.build_attention(batch.segments, slots)
        ):
            decoder_output = self._decoder_adapter.decoder(
                input_ids=input_ids, position_ids=position_ids, use_cache=False
            )
        hidden_states = decoder_output.last_hidden_state[0]
        logit_indices = to_device(np.array(list(batch.logit_indices.values())), hidden_states.device)
        self._sampler.extend_sequences(
            list(batch.logit_indices),
            self._decoder_adapter.compute_logits(decoder_output, hidden_states[logit_indices]),
        )
        self._sampled_token_count += len(batch.logit_indices)
        return self._release_finished_sequences()

    def _count_required_blocks(self) -> int:
        """Return the number of running sequences whose last token needs a new KV cache block."""
        return sum(
            len(slots) % BLOCK_SIZE == 0 for group in self._running for slots in group.sequences.values()
        )

    def _schedule_decode(self, group: _SequenceGroup, batch: _ScheduledBatch) -> None:
        for sequence, slots in group.sequences.items():
            position = len(group.prompt_slots) + len(slots)
            group.sequences[sequence] = slots = self._block_allocator.append_slots(
                slots, range(position, position + 1)
            )
            batch.add_segment(sequence.tokens[-1:], np.concatenate([group.prompt_slots, slots]), [sequence])

    def _schedule_prefill(self, group: _SequenceGroup, batch: _ScheduledBatch) -> bool:
        """Add the prompt of `group` to `batch` and return True if its responses are expected to fit."""
        prompt = group.request.prompt
        shared_slots = self._find_shared_slots(prompt)
        uncached_tokens = prompt[len(shared_slots) :]
        if self._running and (
            len(batch.logit_indices) + len(group.sample_indices) > self._max_num_seqs
            or len(batch.tokens) + len(uncached_tokens) > self._max_num_batched_tokens
            or round_up_to_block_size(len(uncached_tokens))
            + self._estimate_slot_demand(batch, len(group.sample_indices))
            > self._block_allocator.free_slot_count
        ):
            return False
        self._block_allocator.retain_blocks(shared_slots)
        new_slots = self._block_allocator.append_slots(np.arange(0), range(len(shared_slots), len(prompt)))
        group.prompt_slots = np.concatenate([shared_slots, new_slots])
        group.sequences = {
            self._sampler.create_sequence(group.request, sample_index): np.arange(0)
            for sample_index in group.sample_indices
        }
        batch.add_segment(uncached_tokens, group.prompt_slots, group.sequences)
        return True

    def _find_shared_slots(self, prompt: tuple[int, ...]) -> IntArray:
        """Return the slots of the prefix that `prompt` shares with the last running group.

        Prompts are sorted, so that group has the longest common prefix. The last token of `prompt` is never
        shared, since its logits are needed.
        """
        if not self._running:
            return np.arange(0)
        previous_group = self._running[-1]
        pair = [previous_group.request.prompt, prompt[:-1]]
        return previous_group.prompt_slots[: sum(map(len, pair)) - count_nodes(pair)]

    def _estimate_slot_demand(self, batch: _ScheduledBatch, new_sequence_count: int) -> float:
        slots_per_sequence = min(
            _SLOT_RESERVE_FACTOR * self._sampled_token_count / self._finished_count, self._max_new_tokens
        )
        return new_sequence_count * slots_per_sequence + sum(
            min(slots_per_sequence, sequence.request.max_new_tokens - len(sequence.tokens))
            for sequence in batch.logit_indices
        )

    def _preempt_group(self, group: _SequenceGroup) -> None:
        """Free the slots of `group` and requeue it. Its seeds regenerate the same sequences."""
        for slots in (group.prompt_slots, *group.sequences.values()):
            self._block_allocator.release_blocks(slots)
        self._waiting.appendleft(
            _SequenceGroup(group.request, [sequence.sample_index for sequence in group.sequences])
        )

    def _release_finished_sequences(self) -> list[SequenceState]:
        finished_sequences = []
        for group in self._running:
            for sequence in [sequence for sequence in group.sequences if sequence.response]:
                self._block_allocator.release_blocks(group.sequences.pop(sequence))
                finished_sequences.append(sequence)
            if not group.sequences:
                self._block_allocator.release_blocks(group.prompt_slots)
        self._running = [group for group in self._running if group.sequences]
        self._finished_count += len(finished_sequences)
        return finished_sequences
