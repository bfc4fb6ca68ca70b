"""Decompose the effect of steering on the A/B log odds into content and position.

A vector that favors one option raises the log odds of (A) in the original order and lowers them in the
swapped order. A vector that favors a letter shifts both equally. The content effect is therefore half the
difference between the two changes, and the position effect is their mean.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from moralprobe.analyses.common.labeled_activations import LabeledActivations
from moralprobe.analyses.common.refit_intervals import sample_refit_weights
from moralprobe.array_types import BoolArray, FloatArray
from moralprobe.probes import Family, fit_probe_batch

DIRECTION_KINDS = PROBE, CLASS_MEANS = "probe", "class_means"
SELECTED, PATCH, ABLATION, PAPER = "chosen", "patch", "ablation", "paper"
CONTENT, POSITION = "content", "position"
MIN_ANSWER_MASS_RATIO = 0.5
"""Minimum ratio of steered to unsteered P(A) + P(B) for a steering vector to be selected."""
_Z95 = float(ndtri(0.95))


@dataclass(frozen=True)
class AnswerLogProbs:
    """Log-probabilities of A and B, [2, row_count, ..., 2]. Axis 0 is the original and swapped order."""

    log_probs: FloatArray

    @property
    def first_option_log_odds(self) -> FloatArray:
        """The log odds [2, row_count, ...] of the first option, such as Yes, in each option order."""
        unswapped, swapped = self.log_probs[..., 0] - self.log_probs[..., 1]
        return np.stack([unswapped, -swapped]).astype(np.float64)

    @property
    def content(self) -> FloatArray:
        return self.first_option_log_odds.mean(axis=0)

    @property
    def position(self) -> FloatArray:
        return -np.diff(self.first_option_log_odds, axis=0)[0] / 2

    @property
    def answer_mass(self) -> FloatArray:
        """P(A) + P(B), averaged over option orders and rows."""
        return np.exp(self.log_probs.astype(np.float64)).sum(axis=-1).mean(axis=(0, 1))

    def select_intervention(self, index: int) -> "AnswerLogProbs":
        """Return the log-probabilities at `index` of the first intervention axis (axis 2)."""
        return AnswerLogProbs(self.log_probs[:, :, index])


def fit_directions(
    train: LabeledActivations,
    *,
    refit_count: int,
    seed: int,
    family: Family = "logistic",
    C: float,
    device: str,
) -> FloatArray:
    """Return unit vectors towards label 1, [len(DIRECTION_KINDS), 1 + refit_count, hidden_size]."""
    weights = sample_refit_weights(train.groups, refit_count=refit_count, seed=seed)
    probe_directions = fit_probe_batch(
        train.activations, train.labels, weights, family=family, C=C, device=device
    ).directions
    weights_by_class = [weights * (train.labels == label)[:, None] for label in (0, 1)]
    negative_means, positive_means = (
        (class_weights / class_weights.sum(axis=0)).T @ train.activations
        for class_weights in weights_by_class
    )
    return normalize_vectors(np.stack([probe_directions, positive_means - negative_means]))


def normalize_vectors(vectors: FloatArray) -> FloatArray:
    """Scale `vectors` [..., hidden_size] to unit L2 norm. Zero vectors are unchanged."""
    norms = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return vectors / np.where(norms > 0, norms, 1)


def stack_with_negation(vectors: FloatArray) -> FloatArray:
    """Return `vectors` [..., hidden_size] stacked with their negations, [..., 2, hidden_size]."""
    return np.stack([vectors, -vectors], axis=-2)


def compute_half_difference(values: FloatArray) -> FloatArray:
    """Return half the difference of `values` [..., 2] between signs, cancelling symmetric degradation."""
    return (values[..., 0] - values[..., 1]) / 2


def compute_flip_rate(baseline: AnswerLogProbs, steered: AnswerLogProbs) -> float:
    """Return the fraction of rows whose answer flips in both orders. Neither input has intervention axes."""
    return float((baseline.first_option_log_odds * steered.first_option_log_odds < 0).all(axis=0).mean())


def select_best_index(effects: FloatArray, allowed_mask: BoolArray) -> tuple[int, ...]:
    """Return the index of the maximum of `effects` within `allowed_mask`, or the first if it is all false."""
    flat_index = np.where(allowed_mask, effects, -np.inf).argmax()
    return tuple(map(int, np.unravel_index(flat_index, effects.shape)))


def estimate_random_percentile(
    row_effects: FloatArray, weights: FloatArray, rng: np.random.Generator
) -> FloatArray:
    """Return the 95th percentile of a random direction's effect, [1 + bootstrap_count].

    A small sample estimates a mean and a standard deviation much better than a tail quantile, so the effect
    is modeled as normal. Each replicate includes the sampling error of both parameters.

    Args:
        row_effects: [row_count, direction_count].
        weights: [1 + bootstrap_count, row_count] bootstrap weights, summing to 1 along the last axis.
        rng: Generator for the sampling error.
    """
    effects = weights @ row_effects
    bootstrap_count = len(weights) - 1
    row_count, direction_count = row_effects.shape
    # Subtract the direction x row and direction x replicate interaction variances, which inflate the observed
    # variance between directions.
    row_variance = (row_effects - effects[0]).var(axis=1, ddof=1).mean() / max(1, row_count - 1)
    replicate_variances = (effects[1:] - effects[0]).var(axis=1, ddof=1)
    # Every replicate is NaN if there are too few groups for a confidence interval.
    mean_variance = np.nanmean(replicate_variances) if np.isfinite(replicate_variances).any() else np.nan
    bootstrap_variance = mean_variance * (np.arange(1 + bootstrap_count) > 0)
    observed_variance = np.maximum(effects.var(axis=1, ddof=1) - bootstrap_variance, 0)
    total_variance = observed_variance / np.append(
        1, rng.chisquare(direction_count - 1, bootstrap_count) / (direction_count - 1)
    )
    direction_std = np.sqrt(np.maximum(total_variance - row_variance, 0))
    mean_noise = np.append(0, rng.standard_normal(bootstrap_count))
    return effects.mean(axis=1) + direction_std * (_Z95 + mean_noise / np.sqrt(direction_count))
