"""A scikit-learn classifier interface to the linear probes."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from moralprobe.array_types import FloatArray
from moralprobe.errors import InputError
from moralprobe.probes.fit import Family, fit_probe_batch


class LinearProbe(ClassifierMixin, BaseEstimator):
    """A binary linear probe with balanced class weights, on the activations of one layer.

    Args:
        family: "logistic", "mean_difference" or "lda", as in `fit_probes`.
        C: Inverse L2 regularization strength of the logistic probe.
        device: "auto", "cpu", "cuda" or "cuda:N".

    Attributes:
        classes_: [2] class labels, set by `fit`.
        coef_: [1, hidden_size] weights that apply to unstandardized activations.
        intercept_: [1] bias.
    """

    def __init__(self, family: Family = "logistic", C: float = 0.01, device: str = "auto") -> None:
        self.family, self.C, self.device = family, C, device

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Fit the probe.

        Args:
            X: [row_count, hidden_size] or [row_count, 1, hidden_size] activations.
            y: [row_count] labels with any two distinct values.

        Returns:
            This estimator.

        Raises:
            InputError: If `y` does not have exactly two classes, or a constructor argument is invalid.
            ValueError: If `X` or `y` fails scikit-learn's input validation.
        """
        X, y = validate_data(self, _squeeze_layer_axis(X), y, dtype=[np.float64, np.float32])
        check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        if (class_count := len(self.classes_)) != 2:
            raise InputError(
                f"Only binary classification is supported, but y has {class_count} class(es). Pass labels "
                "with two distinct values."
            )
        probe_batch = fit_probe_batch(X, labels, family=self.family, C=self.C, device=self.device)
        probe = probe_batch.get_probe(0, layer=0)
        self.coef_, self.intercept_ = (np.array([parameter]) for parameter in probe.affine(0))
        return self

    def decision_function(self, X: ArrayLike) -> FloatArray:
        """Compute the logit of `classes_[1]`.

        Args:
            X: [row_count, hidden_size] or [row_count, 1, hidden_size] activations.

        Returns:
            [row_count] logits.

        Raises:
            NotFittedError: If `fit` has not been called.
            ValueError: If `X` is not finite, or its hidden size differs from that of the training data.
        """
        check_is_fitted(self)
        activations = validate_data(self, _squeeze_layer_axis(X), reset=False, dtype=np.float64)
        return activations @ self.coef_[0] + self.intercept_[0]

    def predict_proba(self, X: ArrayLike) -> FloatArray:
        """Compute class probabilities.

        Args:
            X: Activations, as in `decision_function`.

        Returns:
            [row_count, 2] probabilities, in the order of `classes_`.

        Raises:
            ValueError: If the estimator is not fitted or `X` is invalid, as in `decision_function`.
        """
        return expit(self.decision_function(X)[:, None] * [-1, 1])

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Predict the most probable class.

        Args:
            X: Activations, as in `decision_function`.

        Returns:
            [row_count] values from `classes_`.

        Raises:
            ValueError: If the estimator is not fitted or `X` is invalid, as in `decision_function`.
        """
        positive_mask = self.decision_function(X) > 0
        return self.classes_[positive_mask.astype(int)]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags


def _squeeze_layer_axis(activations: Any) -> Any:
    """Drop the layer axis of [row_count, 1, hidden_size] `activations`, as returned by `hidden_states`."""
    return (
        activations[:, 0]
        if isinstance(activations, np.ndarray) and activations.shape[1:-1] == (1,)
        else activations
    )
