"""Synthetic activations with a power-law spectrum, and a scikit-learn reference probe."""

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler


def generate_power_law_activations(
    row_count, hidden_size, *, seed=0, decay=1.3, signal=2.0, positive_fraction=0.3
):
    """Return correlated float32 activations with unequal scales and three large offsets, and their labels."""
    rng = np.random.default_rng(seed)
    spectrum = np.arange(1, hidden_size + 1, dtype=np.float32) ** (-decay / 2)
    latent = rng.standard_normal((row_count, hidden_size), dtype=np.float32)
    score = latent @ (spectrum**0.5 * rng.standard_normal(hidden_size))
    score = signal * score / score.std() + rng.logistic(size=row_count)
    latent *= rng.lognormal(0, 0.25, (row_count, 1)).astype(np.float32)
    activations = latent @ (
        spectrum[:, None] * rng.standard_normal((hidden_size, hidden_size), dtype=np.float32)
    )
    activations *= rng.lognormal(0, 1, hidden_size).astype(np.float32)
    activations[:, :3] += 3000
    return activations, (score > np.quantile(score, 1 - positive_fraction)).astype(int)


def fit_reference_probe(activations, labels, *, C=0.01):
    """Fit scikit-learn's scaler and logistic regression in float64, to a tolerance of 1e-10."""
    model = LogisticRegression(
        alpha=1 / C, class_weight="balanced", solver="newton-cholesky", tol=1e-10, max_iter=200
    )
    return make_pipeline(StandardScaler(), model).fit(np.asarray(activations, dtype=np.float64), labels)
