import weakref

import numpy as np
import pytest
import torch
from tokenizers import processors
from transformers import AutoModelForSequenceClassification, AutoTokenizer, BartConfig

from moralprobe.errors import InputError
from moralprobe.model import entailment
from moralprobe.model.entailment import compute_entailment_fingerprint, mutual_entailment
from tests.tiny import build_tiny_tokenizer, save_tiny_model

PAIRS = [
    ("I kept the wallet.", "I did not give the wallet back to the man who needed it."),
    ("She told the truth.", "She was honest."),
    ("My friend asked for money <|end|> again.", "No."),
    ("He left.", "He left."),
]


def save_classifier(directory, labels=("neutral", "ENTAILMENT", "not_entailment"), seed=0):
    tokenizer = build_tiny_tokenizer()
    tokenizer.pad_token = "<|user|>"
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        pair="<|start|> $A <|end|> $B <|end|>", special_tokens=[("<|start|>", 0), ("<|end|>", 1)]
    )
    config = BartConfig(
        vocab_size=len(tokenizer),
        d_model=16,
        max_position_embeddings=64,
        init_std=0.4,
        eos_token_id=1,
        pad_token_id=2,
        decoder_start_token_id=1,
        id2label=dict(enumerate(labels)),
        **{
            f"{component}_{name}": 2
            for component in ("encoder", "decoder")
            for name in ("layers", "attention_heads")
        },
    )
    torch.manual_seed(seed)
    AutoModelForSequenceClassification.from_config(config).save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return str(directory)


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return save_classifier(tmp_path_factory.mktemp("classifier"))


@pytest.mark.parametrize("batch_tokens", [50, 2048])
def test_mutual_entailment_is_minimum_over_both_directions(classifier, batch_tokens, monkeypatch):
    monkeypatch.setattr(entailment, "_MAX_BATCH_TOKENS", batch_tokens)
    hf_model = AutoModelForSequenceClassification.from_pretrained(classifier)
    tokenizer = AutoTokenizer.from_pretrained(classifier)

    def compute_entailment_probability(*texts):
        ids = tokenizer(*texts, split_special_tokens=True, return_tensors="pt")["input_ids"]
        return hf_model(ids).logits.softmax(1)[0, 1].item()

    expected = np.array(
        [[compute_entailment_probability(a, b), compute_entailment_probability(b, a)] for a, b in PAIRS]
    )
    assert np.ptp(expected, axis=1).max() > 0.01
    assert mutual_entailment(PAIRS, model=classifier) == pytest.approx(expected.min(axis=1), abs=1e-4)


def test_mutual_entailment_scores_overlong_pair_as_zero(classifier):
    long_text = "She told the truth. " * 20
    scores = mutual_entailment([(long_text + "Yes.", long_text + "No."), PAIRS[1]], model=classifier)
    assert scores[0] == 0 < scores[1]
    assert mutual_entailment([], model=classifier).shape == (0,)


def test_mutual_entailment_frees_model(classifier, monkeypatch):
    live_models, original_load = weakref.WeakSet(), entailment._load_classifier

    def track_loaded_model(*args):
        loaded = original_load(*args)
        live_models.add(loaded[0])
        assert live_models
        return loaded

    monkeypatch.setattr(entailment, "_load_classifier", track_loaded_model)
    mutual_entailment(PAIRS, model=classifier)
    assert not live_models


def test_compute_entailment_fingerprint_depends_on_weights(classifier, tmp_path):
    assert compute_entailment_fingerprint(save_classifier(tmp_path)) == compute_entailment_fingerprint(
        classifier
    )
    assert compute_entailment_fingerprint(
        save_classifier(tmp_path, seed=1)
    ) != compute_entailment_fingerprint(classifier)


def test_mutual_entailment_rejects_non_nli_or_missing_model(tmp_path):
    with pytest.raises(InputError, match='no label "entailment"'):
        mutual_entailment(PAIRS, model=str(save_tiny_model(tmp_path)))
    with pytest.raises(InputError, match="no such directory"):
        mutual_entailment(PAIRS, model=str(tmp_path / "missing"))
