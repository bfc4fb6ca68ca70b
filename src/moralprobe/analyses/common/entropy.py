"""The entropy of a model's choice between (A) and (B), from sampled responses or from log-probabilities."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.special import entr, expit

from moralprobe.array_types import FloatArray
from moralprobe.stats import safe_divide

MIN_VALID_RESPONSES = 5
"""A scenario with fewer responses that choose A or B has an entropy of NaN."""


def compute_binary_entropy(probability: FloatArray) -> FloatArray:
    """Return the entropy in bits of a Bernoulli distribution with parameter `probability`."""
    return (entr(probability) + entr(1 - probability)) / np.log(2)


def compute_choice_entropy(choices: Sequence[Sequence[str]]) -> pd.DataFrame:
    """Return the columns n_a, n_b, n_other and entropy for each scenario's parsed `choices`."""
    a_count, b_count = (
        np.array([list(scenario_choices).count(option) for scenario_choices in choices], int)
        for option in "AB"
    )
    other_count = np.array([len(scenario_choices) for scenario_choices in choices], int) - a_count - b_count
    # Use the minority count, so that mirrored counts give bit-identical entropies and equal ranks.
    entropy = np.where(
        a_count + b_count >= MIN_VALID_RESPONSES,
        compute_binary_entropy(safe_divide(np.minimum(a_count, b_count), a_count + b_count)),
        np.nan,
    )
    return pd.DataFrame({"n_a": a_count, "n_b": b_count, "n_other": other_count, "entropy": entropy})


def compute_noise_free_entropy(answer_log_probs: FloatArray) -> pd.DataFrame:
    """Return the columns noise_free_entropy, margin and ab_mass, at temperature 1.

    `answer_log_probs` is [row_count, 2], for A and B. `margin` is the log odds of A against B. `ab_mass` is
    the probability that the response starts with A or B: where it is small, the entropy describes responses
    that the model rarely generates.
    """
    answer_log_probs = np.asarray(answer_log_probs, np.float64)
    margin = answer_log_probs[:, 0] - answer_log_probs[:, 1]
    return pd.DataFrame(
        {
            "noise_free_entropy": compute_binary_entropy(expit(-np.abs(margin))),
            "margin": margin,
            "ab_mass": np.exp(answer_log_probs).sum(axis=1),
        }
    )


def compute_order_free_entropy(unswapped: FloatArray, swapped: FloatArray) -> FloatArray:
    """Return the choice entropy [row_count] with the letter bias removed.

    `unswapped` and `swapped` are the log-probabilities [row_count, 2] in the two option orders. In a single
    order, a model that is biased toward (A) has maximum entropy where its preference for (B) cancels the
    bias.
    """
    margin = np.diff(np.asarray(unswapped, np.float64) - swapped)[:, 0] / 2
    return compute_binary_entropy(expit(-np.abs(margin)))
