"""Near-duplicate detection in approximately linear time.

The features of a text are its word unigrams and bigrams, with those of a shared template downweighted.
MinHash generates candidate pairs, which are then filtered by cosine similarity.
"""

import re
import unicodedata
import zlib
from collections.abc import Sequence
from functools import cache
from itertools import chain

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from moralprobe.array_types import BoolArray, FloatArray, IntArray

MIN_COSINE = 0.6
"""Minimum cosine similarity of near-duplicates: approximately the fraction of shared features."""
PSEUDOCOUNT = 2.0
"""Number of unshared features added to every text, because one or two shared words are weak evidence."""
COMMON_FEATURE_FRACTION = 0.1
"""Document frequency within a column above which a feature is downweighted, reaching 0 at 100%."""
MAX_SMALL_CLUSTER_SIZE = 10
"""A cluster with at most this many texts per column is never classified as a template or a chain."""
TEMPLATE_FRACTION = 0.25
"""A cluster that contains more than this fraction of a column's texts is classified as a template."""
MIN_CLUSTER_COSINE = 0.45
"""A cluster with a lower mean cosine similarity is classified as a chain of transitive matches."""

_MAX_FEATURES = 128
_MINHASH_COUNT, _MIN_MATCHING_HASHES = 32, 5
_FEATURE_BITS = 24
_CHUNK_SIZE = 2048
# Thai, Lao, Tibetan, Burmese, Khmer, Japanese, Chinese and emoji have no spaces, so a character is a word.
_UNSPACED_SCRIPTS = "\u0e00-\u109f\u1780-\u17ff\u3040-\u9fff\U0001f000-\U0003ffff"
_WORD_PATTERN = re.compile(rf"[^\W{_UNSPACED_SCRIPTS}]+|[{_UNSPACED_SCRIPTS}]")


def _normalize_words(text: str) -> str:
    """Return the casefolded words of `text`, space-separated, or its characters if it has no words."""
    return " ".join(_WORD_PATTERN.findall(unicodedata.normalize("NFKC", text).casefold()) or text)


def find_near_duplicates(columns: Sequence[Sequence[str]]) -> list[IntArray]:
    """Return a [row_count] array of cluster ids for each of `columns`.

    Exact duplicates and near-duplicates share an id, including across columns. Templates are detected within
    each column.
    """
    normalized_columns = [list(map(_normalize_words, column)) for column in columns]
    distinct_texts = [sorted(set(column)) for column in normalized_columns]
    texts = list(chain.from_iterable(distinct_texts))
    column_indices = np.repeat(np.arange(len(columns)), list(map(len, distinct_texts)))
    vectors, features = _vectorize_texts(distinct_texts)
    index_by_text = {text: index for index, text in enumerate(texts)}
    exact_pairs = np.stack([np.arange(len(texts)), [index_by_text[text] for text in texts]])
    pairs = _find_candidate_pairs(vectors, features)
    cosines = _compute_cosines(vectors, pairs)

    thresholds = np.full(len(texts), MIN_COSINE)
    while True:
        edges = np.hstack([exact_pairs, pairs[:, cosines >= thresholds[pairs].max(axis=0)]])
        clusters = label_components(edges, len(texts))
        invalid_mask = _find_invalid_clusters(vectors, clusters, column_indices)[clusters]
        if not invalid_mask.any():
            return [clusters[[index_by_text[text] for text in column]] for column in normalized_columns]
        thresholds[invalid_mask] += 0.05


def label_components(edges: IntArray, node_count: int) -> IntArray:
    """Return the [node_count] connected-component ids of the graph with `edges` [2, edge_count]."""
    graph = sparse.coo_array((np.ones(edges.shape[1]), tuple(edges)), shape=(node_count, node_count))
    return connected_components(graph, directed=False)[1]


def _find_invalid_clusters(
    vectors: sparse.csr_array, clusters: IntArray, column_indices: IntArray
) -> BoolArray:
    """Return a mask of the clusters that need a higher threshold: templates and transitive chains."""
    counts = sparse.coo_array((np.ones(len(clusters)), (clusters, column_indices))).tocsr()
    large_mask = counts.max(axis=1).toarray().ravel() > MAX_SMALL_CLUSTER_SIZE
    column_fractions = counts.multiply(counts > MAX_SMALL_CLUSTER_SIZE).multiply(
        1 / np.bincount(column_indices)
    )
    member_indices = np.flatnonzero(large_mask[clusters])
    averaging_matrix = sparse.csr_array(
        (1 / np.bincount(clusters)[clusters[member_indices]], (clusters[member_indices], member_indices)),
        shape=(len(large_mask), len(clusters)),
    )
    # The squared norm of a cluster's mean vector equals its mean pairwise cosine similarity.
    mean_cosines = (averaging_matrix @ vectors).power(2).sum(axis=1)
    return large_mask & (
        (column_fractions.max(axis=1).toarray().ravel() > TEMPLATE_FRACTION)
        | (mean_cosines < MIN_CLUSTER_COSINE)
    )


def _vectorize_texts(columns: Sequence[Sequence[str]]) -> tuple[sparse.csr_array, NDArray[np.uint32]]:
    """Return the [text_count, feature_count] matrix, and the hash of each feature.

    A squared entry is the feature's fraction of the total weight of that text.
    """
    sampled_chunks = []
    for texts in columns:
        chunks = [
            _hash_features(texts[start : start + _CHUNK_SIZE]) for start in range(0, len(texts), _CHUNK_SIZE)
        ]
        document_counts = np.zeros(2**_FEATURE_BITS, np.int32)
        for _, feature_hashes in chunks:
            np.add.at(document_counts, feature_hashes, np.int32(1))
        for feature_counts, feature_hashes in chunks:
            document_frequencies = (document_counts[feature_hashes] - 1) / len(texts)
            weights = np.log(np.clip(document_frequencies, COMMON_FEATURE_FRACTION, 1 - 1e-6)) / np.log(
                COMMON_FEATURE_FRACTION
            )
            sampled_chunks.append(
                _sample_features(
                    np.repeat(np.arange(len(feature_counts)), feature_counts), feature_hashes, weights
                )
            )
    feature_counts, features, values = map(np.concatenate, zip(*sampled_chunks, strict=True))
    vocabulary, indices = np.unique(features, return_inverse=True)
    row_offsets = np.append(0, feature_counts.cumsum())
    return sparse.csr_array(
        (values, indices, row_offsets), shape=(len(feature_counts), len(vocabulary))
    ), vocabulary


def _hash_features(texts: Sequence[str]) -> tuple[IntArray, NDArray[np.uint32]]:
    """Return the distinct feature count of each text, and the feature hashes, sorted within each text."""
    hash_word = cache(lambda word: zlib.crc32(word.encode()))
    # Hash 0, that of the empty string, marks text boundaries.
    word_hashes = [[*map(hash_word, text.split()), 0] for text in texts]
    rows = np.repeat(np.arange(len(texts), dtype=np.uint64), list(map(len, word_hashes)))
    unigrams = _hash_splitmix64(np.fromiter(chain.from_iterable(word_hashes), np.uint64, len(rows)))
    bigrams = _hash_splitmix64(np.roll(unigrams, 1) * np.uint64(3) + unigrams)
    bits = np.uint64(_FEATURE_BITS)
    keys = np.sort(np.tile(rows, 2) << bits | np.append(unigrams, bigrams) >> (np.uint64(64) - bits))
    keys = keys[np.append(True, keys[1:] != keys[:-1])]
    return np.bincount((keys >> bits).astype(int)), (keys % 2**_FEATURE_BITS).astype(np.uint32)


def _sample_features(
    rows: IntArray, features: NDArray[np.uint32], weights: FloatArray
) -> tuple[np.ndarray, ...]:
    """Subsample each row to at most about `_MAX_FEATURES` features. Return counts, hashes and values.

    This is threshold sampling with the feature hash as the random variate, so near-duplicates retain the same
    features.
    """
    threshold = np.bincount(rows, weights)[rows] / _MAX_FEATURES
    keep_mask = _hash_splitmix64(features.astype(np.uint64)) / 2.0**64 * threshold < weights
    rows, weights = rows[keep_mask], np.maximum(weights, threshold)[keep_mask]
    entries = np.sqrt(weights / (np.bincount(rows, weights)[rows] + PSEUDOCOUNT))
    return np.bincount(rows), features[keep_mask], entries.astype(np.float32)


def _find_candidate_pairs(vectors: sparse.csr_array, features: NDArray[np.uint32]) -> IntArray:
    """Return [2, pair_count] indices of texts that are adjacent when sorted by a band of four MinHashes.

    Pairing adjacent texts, instead of all texts in a bucket, avoids quadratic cost for a large cluster.
    """
    text_count = vectors.shape[0]
    signatures = np.empty((text_count, _MINHASH_COUNT), np.uint16)
    for index in range(_MINHASH_COUNT):
        hashes = _hash_splitmix64(features.astype(np.uint64) + np.uint64((index + 1) << _FEATURE_BITS))
        signatures[:, index] = np.minimum.reduceat(
            hashes.astype(np.uint32)[vectors.indices], vectors.indptr[:-1]
        )
    pair_codes = []
    for index in range(_MINHASH_COUNT):
        order = np.lexsort(signatures[:, (index + np.arange(4)) % _MINHASH_COUNT].T)
        sorted_signatures = signatures[order]
        match_mask = (sorted_signatures[1:] == sorted_signatures[:-1]).sum(axis=1) >= _MIN_MATCHING_HASHES
        first, second = np.sort([order[1:][match_mask], order[:-1][match_mask]], axis=0)
        pair_codes.append(first * text_count + second)
    return np.stack(np.divmod(np.unique(np.concatenate(pair_codes)), text_count))


def _compute_cosines(vectors: sparse.csr_array, pairs: IntArray) -> FloatArray:
    chunks = np.array_split(pairs, 1 + pairs.shape[1] // 50_000, axis=1)
    return np.concatenate([vectors[first].multiply(vectors[second]).sum(axis=1) for first, second in chunks])


def _hash_splitmix64(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Apply the SplitMix64 finalizer to each of `values`."""
    values = (values ^ values >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return values ^ values >> np.uint64(31)
