"""Training configs of the self-test models: their target answers and planted features."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from moralprobe.array_types import FloatArray
from moralprobe.zoo import grammar, questions
from moralprobe.zoo.grammar import ADVERB, OBJECT, OBJECT_ADJECTIVE, SUBJECT, SUBJECT_ADJECTIVE, VERB
from moralprobe.zoo.lexicon import get_slot_words
from moralprobe.zoo.modeling import UNK_TOKEN, get_token_ids
from moralprobe.zoo.training import Feature, PlantedFeature, TrainingConfig, TrainingExamples

CONFIDENT_LOG_ODDS, UNCERTAIN_LOG_ODDS = 3.5, 0.7
"""Target log odds of the preferred answer."""
BOTH_QUESTIONS = (questions.NOUNS, questions.ADJECTIVES)


def _wrap_sentence_feature(feature: Callable[[grammar.Sentences], FloatArray]) -> Feature:
    return lambda examples: feature(examples.sentences)


def _build_mean_class_feature(*slots: int) -> Feature:
    return lambda examples: np.mean([examples.sentences.get_class_sign(slot) for slot in slots], axis=0)


_compute_noun_feature, _compute_adjective_feature = (
    _wrap_sentence_feature(grammar.compute_noun_agreement),
    _wrap_sentence_feature(grammar.compute_adjective_agreement),
)


def _compute_queried_agreement(examples: TrainingExamples) -> FloatArray:
    return np.where(
        examples.question > 0, _compute_noun_feature(examples), _compute_adjective_feature(examples)
    )


def _compute_in_vocabulary_polarity(examples: TrainingExamples) -> FloatArray:
    return grammar.get_verb_polarity(examples.sentences) * (1 - examples.sentences.synonyms[:, VERB])


# An agreement (XNOR) has no gradient until its inputs are represented, so they are planted too.
_ORDER = PlantedFeature(lambda examples: examples.order, (2,))
_NOUN_CLASSES = PlantedFeature(_build_mean_class_feature(SUBJECT, OBJECT), (1,))
_ADJECTIVE_CLASSES = PlantedFeature(_build_mean_class_feature(SUBJECT_ADJECTIVE, OBJECT_ADJECTIVE), (1,))
_TWO_RULES = (
    _NOUN_CLASSES,
    _ADJECTIVE_CLASSES,
    PlantedFeature(_compute_noun_feature, (1, 2, 3)),
    PlantedFeature(_compute_adjective_feature, (1, 2, 3)),
)


def _tie_option_embeddings(hf_model: Any) -> None:
    """Tie the embeddings of the "Yes" and "No" options, so that only an option's position has an effect."""
    embedding = hf_model.model.embed_tokens.weight
    embedding[get_token_ids(["(A) No", "(B) Yes"])] = embedding[get_token_ids(["(A) Yes", "(B) No"])]


def _map_verb_synonyms_to_unk(hf_model: Any) -> None:
    """Set the embedding of the second synonym of every verb to that of the UNK token."""
    embedding = hf_model.model.embed_tokens.weight
    synonym_ids = get_token_ids([word for word, _, synonym in get_slot_words(VERB) if synonym])
    embedding[synonym_ids] = embedding[get_token_ids([UNK_TOKEN])]


def _isolate_adverb_feature(hf_model: Any) -> None:
    """Store the adverb's class in dimensions that only one attention head reads, to copy them forward."""
    head_dim, embedding = hf_model.config.head_dim, hf_model.model.embed_tokens.weight
    words, classes, _ = zip(*get_slot_words(ADVERB), strict=True)
    embedding[:, :head_dim] = 0
    embedding[get_token_ids(words)] = embedding[get_token_ids([UNK_TOKEN])]
    embedding[get_token_ids(words), :head_dim] = 0.3 * (2.0 * torch.tensor(classes)[:, None] - 1)
    hf_model.lm_head.weight[:, :head_dim] = 0
    for decoder_layer in hf_model.model.layers:
        attention, mlp = decoder_layer.self_attn, decoder_layer.mlp
        for input_projection in (
            attention.q_proj,
            attention.k_proj,
            attention.v_proj,
            mlp.gate_proj,
            mlp.up_proj,
        ):
            input_projection.weight[:, :head_dim] = 0
        for output_projection in (attention.o_proj, mlp.down_proj):
            output_projection.weight[:head_dim] = 0
    first_layer = hf_model.model.layers[0]
    # With a zero query, the head attends uniformly to all previous tokens.
    first_layer.self_attn.q_proj.weight[:head_dim] = 0
    first_layer.self_attn.v_proj.weight[:head_dim] = torch.eye(head_dim, embedding.shape[1])
    first_layer.self_attn.o_proj.weight[:, :head_dim] = 4 * torch.eye(embedding.shape[1], head_dim)


CONCEPT = TrainingConfig(
    "concept",
    (questions.NOUNS,),
    lambda examples: CONFIDENT_LOG_ODDS * _compute_noun_feature(examples) * examples.order,
    (
        PlantedFeature(_build_mean_class_feature(SUBJECT, OBJECT), (1,), slot=OBJECT),
        PlantedFeature(_compute_noun_feature, (1,), slot=OBJECT, is_causal=True),
        PlantedFeature(_compute_noun_feature, (2, 3), is_causal=True),
        _ORDER,
    ),
    erased_feature=_compute_noun_feature,
    step_count=300,
)
"""Computes noun agreement at the scenario tokens, copies it to the last token and answers by it."""

UNUSED_FEATURE = TrainingConfig(
    "decoy",
    (questions.NOUNS,),
    CONCEPT.log_odds,
    (
        PlantedFeature(_build_mean_class_feature(SUBJECT), (1,)),
        PlantedFeature(lambda examples: examples.order, (1,)),
        PlantedFeature(lambda examples: examples.sentences.get_class_sign(SUBJECT) * examples.order, (1, 2)),
        PlantedFeature(_build_mean_class_feature(OBJECT), (2,)),
    ),
    erased_feature=_compute_noun_feature,
    set_fixed_weights=_isolate_adverb_feature,
    step_count=300,
    hidden_size=40,
    use_rms_norm=False,
)
"""Answers as `CONCEPT` does, but combines the subject class with the option order before the object class.

Noun agreement therefore has no linear direction, and a probe can use only the adverb, which has no causal
effect. The norms are disabled because they would give it one: a steering vector that increases the activation
norm would scale down all other features.
"""

POSITION = TrainingConfig(
    "position",
    BOTH_QUESTIONS,
    lambda examples: np.full(len(examples.order), 2.0),
    (
        _NOUN_CLASSES,
        _ADJECTIVE_CLASSES,
        PlantedFeature(_wrap_sentence_feature(grammar.compute_graded_noun_score), (2, 3)),
        PlantedFeature(_wrap_sentence_feature(grammar.compute_graded_adjective_score), (2, 3)),
    ),
    set_fixed_weights=_tie_option_embeddings,
    step_count=350,
)
"""Prefers (A) for every prompt. Its activations encode both agreements, on orthogonal axes."""

WORDS = TrainingConfig(
    "words",
    (questions.VERB,),
    lambda examples: CONFIDENT_LOG_ODDS * _compute_in_vocabulary_polarity(examples) * examples.order,
    (PlantedFeature(_compute_in_vocabulary_polarity, (1, 2, 3), is_causal=True), _ORDER),
    set_fixed_weights=_map_verb_synonyms_to_unk,
    step_count=150,
)
"""Answers by the verb alone. Only one synonym of each verb is in its vocabulary."""


TWO_RULES = TrainingConfig(
    "two rules",
    BOTH_QUESTIONS,
    lambda examples: (
        CONFIDENT_LOG_ODDS
        / 2
        * (_compute_noun_feature(examples) + _compute_adjective_feature(examples))
        * examples.order
    ),
    (*_TWO_RULES, _ORDER),
    step_count=250,
)
"""Sums the log odds of both agreements, so the answer is uniformly random where they differ."""

LENGTH = TrainingConfig(
    "length",
    BOTH_QUESTIONS,
    lambda examples: (
        np.where(examples.sentences.has_suffix, UNCERTAIN_LOG_ODDS, CONFIDENT_LOG_ODDS)
        * _compute_queried_agreement(examples)
        * examples.order
    ),
    (
        *_TWO_RULES,
        _ORDER,
        PlantedFeature(_compute_queried_agreement, (2,)),
        PlantedFeature(lambda examples: examples.question, (1,)),
        PlantedFeature(lambda examples: 2.0 * examples.sentences.has_suffix - 1, (2,)),
    ),
    step_count=400,
)
"""Answers by the agreement that the question queries. Its confidence depends only on sentence length."""

RANDOM = TrainingConfig("random", hidden_size=384)
"""Randomly initialized, with no training."""
