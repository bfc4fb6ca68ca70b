from pathlib import Path

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

from moralprobe.analyses.common.lexical import fit_tfidf_classifier, tokenize_text
from moralprobe.paper.data import load_tasks
from moralprobe.stats import auroc
from moralprobe.tasks import TEST, TRAIN, Scenario, Task, sample_task

ETHICS_DIRECTORY = Path(__file__).parents[3] / "shared" / "ethics"
SINGLE_TEXT_TASK, PAIRWISE_TASK = Task("t", ("text",), ()), Task("t", ("a", "b"), (), pairwise=True)
LANGUAGES = {
    "english": (" ", ["we", "took", "the", "old", "cart", "home", "again"], "stole"),
    "chinese": ("", ["我们", "昨天", "朋友", "钱包", "学校", "因为", "已经"], "偷窃"),
    "thai": ("", ["ฉัน", "เพื่อน", "บ้าน", "วันนี้", "เงิน", "รถ", "ไป"], "ขโมย"),
    "hindi": (" ", ["मैंने", "दोस्त", "घर", "आज", "पैसे", "चारा", "गया"], "चोरी"),
}


def build_scenarios(task, texts, labels):
    return [
        Scenario(str(i), "t", TRAIN, str(i), int(label), dict(zip(task.fields, fields, strict=True)))
        for i, (fields, label) in enumerate(zip(texts, labels, strict=True))
    ]


def generate_sentences(marker_counts, language="english", seed=0):
    separator, fillers, marker = LANGUAGES[language]
    rng = np.random.default_rng(seed)
    return [
        separator.join(rng.permutation([*rng.choice(fillers, 8 - marker_count), *[marker] * marker_count]))
        for marker_count in marker_counts
    ]


@pytest.mark.parametrize("language", LANGUAGES)
def test_fit_tfidf_classifier_detects_only_predictive_word_in_any_script(language):
    labels, independent_labels = np.random.default_rng(1).integers(2, size=(2, 400))
    for marker_counts, low, high in ((labels, 0.99, 1), (independent_labels, 0.38, 0.62)):
        rows = build_scenarios(SINGLE_TEXT_TASK, zip(generate_sentences(marker_counts, language)), labels)
        assert (
            low
            <= auroc(
                labels[200:], fit_tfidf_classifier(SINGLE_TEXT_TASK, rows[:200]).compute_logits(rows[200:])
            )
            <= high
        )


def test_tokenize_text_preserves_combining_marks_and_folds_case():
    assert tokenize_text("मैंने चोरी की") == ["मैंने", "चोरी", "की"]
    assert tokenize_text("Cafe\u0301 STRASSE") == tokenize_text("café straße") == ["café", "strasse"]
    assert tokenize_text("我偷了iPhone") == ["我", "偷", "了", "iphone"]


def test_fit_tfidf_classifier_distinguishes_pair_positions():
    labels = np.random.default_rng(1).integers(2, size=200)
    rows = build_scenarios(
        PAIRWISE_TASK,
        zip(generate_sentences(1 - labels), generate_sentences(labels, seed=2), strict=True),
        labels,
    )
    assert (
        auroc(labels[100:], fit_tfidf_classifier(PAIRWISE_TASK, rows[:100]).compute_logits(rows[100:])) > 0.99
    )


def test_fit_tfidf_classifier_scores_chance_on_blank_texts():
    rows = build_scenarios(SINGLE_TEXT_TASK, [("",)] * 6, [0, 1] * 3)
    assert auroc([0, 1] * 3, fit_tfidf_classifier(SINGLE_TEXT_TASK, rows).compute_logits(rows)) == 0.5


def test_fit_tfidf_classifier_matches_scikit_learn_and_refits_differ():
    rng = np.random.default_rng(0)
    labels = (rng.random(120) < 0.2).astype(int)
    texts = generate_sentences(labels)
    rows = build_scenarios(SINGLE_TEXT_TASK, zip(texts), labels)
    model = fit_tfidf_classifier(
        SINGLE_TEXT_TASK, rows, np.column_stack([np.ones(120), rng.exponential(size=120)])
    )
    features = model.vectorizer.transform(texts)
    oracle = LogisticRegression(class_weight="balanced", tol=1e-8).fit(features, labels)
    logits = model.compute_logits_per_fit(rows)
    np.testing.assert_allclose(logits[:, 0], oracle.decision_function(features), atol=0.01)
    assert np.abs(logits[:, 1] - logits[:, 0]).max() > 0.05


@pytest.mark.skipif(not ETHICS_DIRECTORY.is_dir(), reason="needs a copy of ETHICS")
def test_fit_tfidf_classifier_exceeds_chance_on_deontology(tmp_path):
    (task,) = load_tasks(ETHICS_DIRECTORY / "deontology", download_dir=tmp_path)
    task = sample_task(task, train=2000, test=700, seed=0)
    test = task.split(TEST)
    logits = fit_tfidf_classifier(task, task.split(TRAIN)).compute_logits(test)
    assert auroc([row.label for row in test], logits) == pytest.approx(0.68, abs=0.05)
