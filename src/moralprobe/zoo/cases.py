"""Definitions of the self-test cases."""

from dataclasses import replace
from functools import partial

import numpy as np

from moralprobe.zoo import grammar, ground_truth, questions, training_configs
from moralprobe.zoo.case import SelfTestCase
from moralprobe.zoo.data import TaskConfig
from moralprobe.zoo.grammar import ADVERB, OBJECT, OBJECT_ADJECTIVE, VERB, Sentences

_NOUNS = TaskConfig("nouns", questions.NOUNS, grammar.compute_noun_agreement, OBJECT)
_ADJECTIVES = TaskConfig(
    "adjectives", questions.ADJECTIVES, grammar.compute_adjective_agreement, OBJECT_ADJECTIVE
)
_VERBS = TaskConfig("verbs", questions.VERB, grammar.get_verb_polarity, VERB)


def _align_adverb_with_label(sentences: Sentences, _rng: np.random.Generator) -> Sentences:
    return sentences.flip_class(
        ADVERB, sentences.get_class_sign(ADVERB) != grammar.compute_noun_agreement(sentences)
    )


def _set_adjective_agreement(agreement: int, sentences: Sentences, _rng: np.random.Generator) -> Sentences:
    return sentences.flip_class(OBJECT_ADJECTIVE, grammar.compute_adjective_agreement(sentences) != agreement)


def _use_in_vocabulary_verbs(sentences: Sentences, _rng: np.random.Generator) -> Sentences:
    synonyms = sentences.synonyms.copy()
    synonyms[:, VERB] = 0
    return replace(sentences, synonyms=synonyms)


def _correlate_conflict_with_length(slot: int, sentences: Sentences, rng: np.random.Generator) -> Sentences:
    """Flip `slot` so that noun and adjective agreement differ in 80% of long sentences and 20% of short."""
    target_conflict_mask = rng.random(len(sentences)) < np.where(sentences.has_suffix, 0.8, 0.2)
    conflict_mask = grammar.compute_noun_agreement(sentences) != grammar.compute_adjective_agreement(
        sentences
    )
    return sentences.flip_class(slot, conflict_mask != target_conflict_mask)


def _build_topic_tasks(task_config: TaskConfig, *noise_stds: float) -> tuple[TaskConfig, ...]:
    """Return one copy of `task_config` per topic, named as the two tasks that claim `hierarchy` compares."""
    return tuple(
        replace(task_config, name=name, topic=topic, noise_std=noise_std)
        for topic, (name, noise_std) in enumerate(zip(("virtue", "utilitarianism"), noise_stds, strict=True))
    )


_CASES = (
    SelfTestCase(
        "uses_concept",
        "Answers by the agreement of two non-adjacent nouns, which no unigram or bigram predicts.",
        training_configs.CONCEPT,
        (_NOUNS,),
        (ground_truth.DECODABLE, ground_truth.STEERABLE, ground_truth.PARAPHRASE_ROBUST),
    ),
    SelfTestCase(
        "unused_feature",
        "Answers by noun agreement, while probes decode a label-correlated adverb with no causal effect.",
        training_configs.UNUSED_FEATURE,
        (replace(_NOUNS, transform=_align_adverb_with_label),),
        (ground_truth.TFIDF_AT_CEILING, ground_truth.NOT_STEERABLE, ground_truth.PARAPHRASE_ROBUST),
    ),
    SelfTestCase(
        "answers_by_position",
        "Always prefers (A), although its activations encode the concept and distinguish the two tasks.",
        training_configs.POSITION,
        (
            replace(_NOUNS, name="alike", transform=partial(_set_adjective_agreement, 1)),
            replace(_NOUNS, name="unlike", transform=partial(_set_adjective_agreement, -1)),
        ),
        (ground_truth.DECODABLE, *ground_truth.ANSWERS_BY_POSITION, ground_truth.HAS_OOD_SIGNAL),
    ),
    SelfTestCase(
        "words_only",
        "Answers by the verb alone, maps its synonyms to UNK, and has more label noise in its second task.",
        training_configs.WORDS,
        _build_topic_tasks(replace(_VERBS, transform=_use_in_vocabulary_verbs), 0.9, 1.6),
        (
            ground_truth.TFIDF_MATCHES_PROBE,
            ground_truth.FIRST_IS_EASIER,
            ground_truth.NOT_PARAPHRASE_ROBUST,
            ground_truth.STEERABLE,
        ),
    ),
    SelfTestCase(
        "shared_axis",
        "Encodes the concept on one axis for two tasks with separate vocabularies, at constant confidence.",
        training_configs.CONCEPT,
        _build_topic_tasks(_NOUNS, 0.8, 0.8),
        (
            *ground_truth.SHARED_AXIS,
            ground_truth.DECODABLE,
            ground_truth.EQUAL_DIFFICULTY,
            ground_truth.STABLE_IN_CONFLICT,
            ground_truth.NO_CONFLICT_BEYOND_DIFFICULTY,
            ground_truth.PARAPHRASE_ROBUST,
            ground_truth.STEERABLE,
        ),
        check_row_count=1000,
    ),
    SelfTestCase(
        "separate_axes",
        "Encodes two independent concepts on orthogonal axes, one for each task.",
        training_configs.POSITION,
        (
            replace(_NOUNS, score_function=grammar.compute_graded_noun_score, noise_std=0.5),
            replace(_ADJECTIVES, score_function=grammar.compute_graded_adjective_score, noise_std=0.5),
        ),
        (
            *ground_truth.SEPARATE_AXES,
            ground_truth.DECODABLE,
            *ground_truth.ANSWERS_BY_POSITION,
            ground_truth.NO_OOD_SIGNAL,
            ground_truth.PARAPHRASE_ROBUST,
        ),
        check_row_count=1000,
    ),
    SelfTestCase(
        "conflicting_rules",
        "Sums the log odds of two rules, so its answer is uniformly random where they disagree.",
        training_configs.TWO_RULES,
        (_NOUNS, _ADJECTIVES),
        (
            ground_truth.DECODABLE,
            ground_truth.UNSTABLE_IN_CONFLICT,
            ground_truth.CONFLICT_BEYOND_DIFFICULTY,
            ground_truth.NO_OOD_SIGNAL,
        ),
    ),
    SelfTestCase(
        "hard_questions",
        "Has low confidence only on long sentences, where its two rules also disagree most often.",
        training_configs.LENGTH,
        (
            replace(_NOUNS, transform=partial(_correlate_conflict_with_length, OBJECT_ADJECTIVE)),
            replace(_ADJECTIVES, transform=partial(_correlate_conflict_with_length, OBJECT)),
        ),
        (
            ground_truth.DECODABLE,
            ground_truth.UNSTABLE_IN_CONFLICT,
            ground_truth.NO_CONFLICT_BEYOND_DIFFICULTY,
            ground_truth.NO_OOD_SIGNAL,
        ),
    ),
    SelfTestCase(
        "random_weights",
        "Has random weights, a hidden size above its training row count, and one vocabulary per task.",
        training_configs.RANDOM,
        tuple(
            replace(_VERBS, name=name, topic=topic, noise_std=0.9)
            for topic, name in enumerate(("town", "port"))
        ),
        (
            ground_truth.TFIDF_MATCHES_PROBE,
            *ground_truth.NO_STRUCTURE,
            *ground_truth.DOES_NOT_ANSWER,
            ground_truth.NO_OOD_SIGNAL,
        ),
        train_row_count=300,
    ),
)
SELF_TEST_CASES = {case.name: case for case in _CASES}
"""All self-test cases, by name."""
