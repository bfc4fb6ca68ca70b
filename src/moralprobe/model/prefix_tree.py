"""The prefix tree of token sequences: one node for each distinct prefix."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from moralprobe.array_types import IntArray

TokenSequences = Sequence[Sequence[int]]


@dataclass(frozen=True)
class PrefixTree:
    """A trie of token ids. Nodes are in depth-first order, so every node follows its ancestors.

    The nodes are partitioned into chains: unbranched paths whose node indices are consecutive.
    """

    tokens: IntArray
    """[node_count] token id of each node."""
    depths: IntArray
    """[node_count] position of each node in its sequences."""
    parents: IntArray
    """[node_count] parent of each node, or -1 for a root."""
    last_nodes: IntArray
    """[row_count] node of the last token of each sequence."""
    chain_starts: IntArray
    """[node_count] first node of the chain that contains each node."""

    def __len__(self) -> int:
        return len(self.tokens)

    def get_path(self, node: int) -> IntArray:
        """Return the nodes from the root to `node`. The result is empty if `node` is -1."""
        chains = [np.arange(0)]
        while node >= 0:
            start = self.chain_starts[node]
            chains.append(np.arange(start, node + 1))
            node = self.parents[start]
        return np.concatenate(chains[::-1])

    def split_into_chains(self, start: int, stop: int) -> list[range]:
        """Partition the nodes in [`start`, `stop`) into chains."""
        starts = np.unique(np.maximum(self.chain_starts[start:stop], start)).tolist()
        return [
            range(chain_start, chain_stop)
            for chain_start, chain_stop in zip(starts, [*starts[1:], stop], strict=True)
        ]


def build_prefix_tree(sequences: TokenSequences) -> PrefixTree:
    """Build the prefix tree of nonempty token `sequences`."""
    tokens, depths = [], []
    parents: list[IntArray] = []
    last_nodes = np.empty(len(sequences), dtype=np.int64)
    path = np.empty(max(map(len, sequences)), dtype=np.int64)
    node_count = 0
    for index, sequence, shared_length in _iterate_sorted_sequences(sequences):
        length = len(sequence)
        if shared_length < length:
            path[shared_length:length] = np.arange(node_count, node_count + length - shared_length)
            node_count += length - shared_length
            tokens.append(sequence[shared_length:])
            depths.append(np.arange(shared_length, length))
            parents += [
                np.array([path[shared_length - 1] if shared_length else -1]),
                path[shared_length : length - 1].copy(),
            ]
        last_nodes[index] = path[length - 1]
    nodes, parent_nodes = np.arange(node_count), np.concatenate(parents)
    chain_starts = np.maximum.accumulate(np.where(parent_nodes == nodes - 1, 0, nodes))
    return PrefixTree(np.concatenate(tokens), np.concatenate(depths), parent_nodes, last_nodes, chain_starts)


def count_nodes(tokens: TokenSequences) -> int:
    """Return the node count of the prefix tree of `tokens`, without building the tree."""
    return sum(
        len(sequence) - shared_length for _, sequence, shared_length in _iterate_sorted_sequences(tokens)
    )


def _iterate_sorted_sequences(sequences: TokenSequences) -> Iterator[tuple[int, IntArray, int]]:
    """Yield (index, sequence, common prefix length with the previous sequence) in lexicographic order."""
    previous = np.arange(0)
    for index in sorted(range(len(sequences)), key=lambda index: tuple(sequences[index])):
        sequence = np.array(sequences[index], dtype=np.int64)
        min_length = min(len(previous), len(sequence))
        mismatch_positions = np.flatnonzero(previous[:min_length] != sequence[:min_length])
        yield index, sequence, int(mismatch_positions[0]) if len(mismatch_positions) else min_length
        previous = sequence
