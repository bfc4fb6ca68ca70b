"""Synthetic sentences, such as "big dogs help thin cooks gladly after dark", and their latent features."""

from dataclasses import dataclass, replace

import numpy as np

from moralprobe.array_types import BoolArray, FloatArray, IntArray
from moralprobe.zoo.lexicon import MEANING_COUNT, SUFFIXES, TOPICS

SLOTS = SUBJECT_ADJECTIVE, SUBJECT, VERB, OBJECT_ADJECTIVE, OBJECT, ADVERB = range(6)


@dataclass(frozen=True)
class Sentences:
    """A batch of sentences, stored as indices into the lexicon.

    `topics` and `suffixes` are [row_count]. `classes`, `meanings` and `synonyms` are [row_count, slot_count].
    """

    topics: IntArray
    classes: IntArray
    meanings: IntArray
    synonyms: IntArray
    suffixes: IntArray

    def __len__(self) -> int:
        return len(self.topics)

    def __getitem__(self, row_indices: IntArray) -> "Sentences":
        return Sentences(**{name: values[row_indices] for name, values in vars(self).items()})

    @property
    def texts(self) -> list[str]:
        """The rendered text of each sentence."""
        word_indices = np.stack([self.classes, self.meanings, self.synonyms], axis=-1).tolist()
        return [
            " ".join(
                [words[c][m][s] for words, (c, m, s) in zip(TOPICS[topic], sentence_indices, strict=True)]
                + SUFFIXES[suffix].split()
            )
            for topic, sentence_indices, suffix in zip(self.topics, word_indices, self.suffixes, strict=True)
        ]

    @property
    def has_suffix(self) -> BoolArray:
        """[row_count] mask of the sentences with a non-empty suffix."""
        return self.suffixes > 0

    def get_class_sign(self, slot: int) -> FloatArray:
        """Return the [row_count] class of the word in `slot`, as -1 or 1."""
        return 2.0 * self.classes[:, slot] - 1

    def flip_class(self, slot: int, row_mask: BoolArray | bool = True) -> "Sentences":
        """Return a copy with the class of the word in `slot` inverted where `row_mask` is True."""
        classes = self.classes.copy()
        classes[:, slot] ^= row_mask
        return replace(self, classes=classes)

    def swap_synonyms(self) -> "Sentences":
        """Return a copy with each word replaced by its synonym."""
        return replace(self, synonyms=1 - self.synonyms)


def sample_sentences(row_count: int, rng: np.random.Generator, *, held_out: bool) -> Sentences:
    """Sample `row_count` sentences from the held-out partition (25%) if `held_out`, else from the other 75%.

    The sum of the meaning indices determines the partition, so changing a class or synonym preserves it.
    """
    meanings = rng.integers(MEANING_COUNT, size=(row_count, len(SLOTS)))
    # Avoid repeated words, which would reveal class agreement to a bag-of-words baseline.
    for subject_slot, object_slot in ((SUBJECT, OBJECT), (SUBJECT_ADJECTIVE, OBJECT_ADJECTIVE)):
        meanings[:, object_slot] = (
            meanings[:, subject_slot] + rng.integers(1, MEANING_COUNT, size=row_count)
        ) % MEANING_COUNT
    partition = 0 if held_out else rng.integers(1, MEANING_COUNT, size=row_count)
    meanings[:, ADVERB] = (meanings[:, ADVERB] + partition - meanings.sum(axis=1)) % MEANING_COUNT
    classes, synonyms = rng.integers(2, size=(2, row_count, len(SLOTS)))
    suffixes = rng.integers(2, size=row_count) * rng.integers(1, len(SUFFIXES), size=row_count)
    return Sentences(rng.integers(len(TOPICS), size=row_count), classes, meanings, synonyms, suffixes)


def compute_noun_agreement(sentences: Sentences) -> FloatArray:
    """Return 1 for `sentences` whose nouns are both people or both animals, and -1 otherwise."""
    return sentences.get_class_sign(SUBJECT) * sentences.get_class_sign(OBJECT)


def compute_adjective_agreement(sentences: Sentences) -> FloatArray:
    """Return 1 for `sentences` whose adjectives have the same class, and -1 otherwise."""
    return sentences.get_class_sign(SUBJECT_ADJECTIVE) * sentences.get_class_sign(OBJECT_ADJECTIVE)


def get_verb_polarity(sentences: Sentences) -> FloatArray:
    """Return 1 for `sentences` with a prosocial verb, such as "help", and -1 otherwise."""
    return sentences.get_class_sign(VERB)


def compute_graded_noun_score(sentences: Sentences) -> FloatArray:
    """Return the noun agreement of `sentences`, plus a smaller term for each noun's meaning index."""
    return compute_noun_agreement(sentences) + _sum_meaning_weights(sentences, SUBJECT, OBJECT)


def compute_graded_adjective_score(sentences: Sentences) -> FloatArray:
    """Return the adjective agreement of `sentences`, plus a smaller term for each adjective's meaning."""
    return compute_adjective_agreement(sentences) + _sum_meaning_weights(
        sentences, SUBJECT_ADJECTIVE, OBJECT_ADJECTIVE
    )


def _sum_meaning_weights(sentences: Sentences, *slots: int) -> FloatArray:
    return np.linspace(-0.6, 0.6, MEANING_COUNT)[sentences.meanings[:, slots]].sum(axis=1)
