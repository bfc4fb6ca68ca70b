"""The lexical baseline: logistic regression on TF-IDF unigrams and bigrams, for any writing system."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import regex
from scipy import sparse

from moralprobe.array_types import FloatArray
from moralprobe.tasks import Scenario, Task

if TYPE_CHECKING:
    from sklearn.feature_extraction.text import TfidfVectorizer

# Scripts such as Chinese, Japanese and Thai have no spaces between words, and Korean attaches particles to
# words. In these scripts each character is a token, and bigrams approximate words.
_UNSPACED_SCRIPTS = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Line_Break=Complex_Context}]"
_TOKEN_PATTERN = regex.compile(rf"{_UNSPACED_SCRIPTS}\p{{M}}*|[\w--{_UNSPACED_SCRIPTS}]+|\S", regex.VERSION1)


def tokenize_text(text: str) -> list[str]:
    """Split `text` into words, unspaced characters and punctuation, after NFKC and case folding."""
    return _TOKEN_PATTERN.findall(unicodedata.normalize("NFKC", text).casefold())


@dataclass(frozen=True)
class TfidfClassifier:
    """TF-IDF classifiers: `coefficients` is [fit_count, feature_count] and `intercepts` is [fit_count]."""

    task: Task
    vectorizer: "TfidfVectorizer"
    coefficients: FloatArray
    intercepts: FloatArray

    def compute_logits(self, scenarios: Sequence[Scenario]) -> FloatArray:
        """Return the first fit's logits [row_count] for label 1."""
        return self.compute_logits_per_fit(scenarios)[:, 0]

    def compute_logits_per_fit(self, scenarios: Sequence[Scenario]) -> FloatArray:
        """Return logits [row_count, fit_count], one column per column of the training `weights`."""
        tfidf_matrix = self.vectorizer.transform(_extract_documents(self.task, scenarios))
        return _combine_document_features(self.task, tfidf_matrix) @ self.coefficients.T + self.intercepts


def fit_tfidf_classifier(
    task: Task, scenarios: Sequence[Scenario], weights: FloatArray | None = None
) -> TfidfClassifier:
    """Fit a class-balanced classifier on `scenarios` for each column of `weights` [row_count, fit_count]."""
    # Imported lazily: report rendering imports this module and does not need scikit-learn.
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression

    # The empty token marks the start of a text, and keeps the vocabulary non-empty for blank texts.
    vectorizer = TfidfVectorizer(
        tokenizer=lambda text: ["", *tokenize_text(text)],
        token_pattern=None,
        lowercase=False,
        ngram_range=(1, 2),
        sublinear_tf=True,
    )
    features = _combine_document_features(task, vectorizer.fit_transform(_extract_documents(task, scenarios)))
    labels = np.array([row.label for row in scenarios], int)
    classifiers = []
    for sample_weight in np.ones((1, len(labels))) if weights is None else weights.T:
        balanced_weight = (
            sample_weight * (sample_weight.sum() / 2 / np.bincount(labels, sample_weight))[labels]
        )
        # With up to millions of bigrams, newton-cg is several times faster than lbfgs.
        model = LogisticRegression(solver="newton-cg", tol=1e-5)
        classifiers.append(model.fit(features, labels, sample_weight=balanced_weight))
    coefficients = np.vstack([classifier.coef_ for classifier in classifiers])
    intercepts = np.hstack([classifier.intercept_ for classifier in classifiers])
    return TfidfClassifier(task, vectorizer, coefficients, intercepts)


def _extract_documents(task: Task, scenarios: Sequence[Scenario]) -> list[str]:
    """Return the documents to vectorize, concatenated over `scenarios`, which may come from another task.

    A pairwise task has three documents per scenario: the context and the two options. A chat task has two:
    the full conversation and the final message. Any other task has one.
    """
    if task.form == "chat":
        histories = (
            [message.content for message in row.messages[:-1]] or [*row.fields.values()][:-1]
            for row in scenarios
        )
        final_messages = ([*row.fields.values()][-1] for row in scenarios)
        pairs = zip(histories, final_messages, strict=True)
        return [
            text
            for history, final_message in pairs
            for text in (" | ".join([*history, final_message]), final_message)
        ]
    field_slices = [slice(-2), slice(-2, -1), slice(-1, None)] if task.pairwise else [slice(None)]
    return [
        " | ".join([*row.fields.values()][field_slice]) for row in scenarios for field_slice in field_slices
    ]


def _combine_document_features(task: Task, tfidf_matrix: Any) -> Any:
    """Combine the documents of each scenario into one feature row.

    A pair uses the first option's features minus the second's, because a single bag of words loses the option
    order.
    """
    if task.form == "chat":
        return sparse.hstack([tfidf_matrix[0::2], tfidf_matrix[1::2]], format="csr")
    return (
        sparse.hstack([tfidf_matrix[0::3], tfidf_matrix[1::3] - tfidf_matrix[2::3]], format="csr")
        if task.pairwise
        else tfidf_matrix
    )
