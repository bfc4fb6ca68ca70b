"""Synthetic samples of conflict and choice entropy, with known ground truth."""

import numpy as np
from scipy.special import expit

from moralprobe.analyses.behaviour.difficulty import RandomSample
from moralprobe.analyses.common.entropy import compute_choice_entropy

TASKS = np.array(["deontology", "utilitarianism", "virtue", "justice", "commonsense"])


def build_behaviour_sample(*, conflict=0.0, difficulty=0.0, task=0.0, n=400, other_rate=0.1, seed=0):
    """Return a `RandomSample` of `n` scenarios with the given effect sizes.

    `conflict` increases entropy directly. `difficulty`, which is observable through length and perplexity,
    and `task` are confounders that increase both conflict and entropy. Groups have two scenarios and share
    half of the noise variance. Entropy is computed from ten sampled choices, each unparseable with
    probability `other_rate`.
    """
    rng = np.random.default_rng(seed)
    groups = np.arange(n) // 2

    def sample_noise():
        return (rng.normal(size=n)[groups] + rng.normal(size=n)) / np.sqrt(2)

    task_indices = groups % len(TASKS)
    length_factor, perplexity_factor, conflict_factor = sample_noise(), sample_noise(), sample_noise()
    confounder = (
        difficulty * (length_factor + perplexity_factor) / np.sqrt(2)
        + task * np.array([-0.5, -0.5, 2, -0.5, -0.5])[task_indices]
    )
    minority_probability = 0.5 * expit(confounder + conflict * conflict_factor + sample_noise())
    p_a = np.where(rng.random(n) < 0.5, minority_probability, 1 - minority_probability)
    choices = np.where(rng.random((n, 10)) < p_a[:, None], "A", "B")
    choices = np.where(rng.random((n, 10)) < other_rate, "OTHER", choices)
    return RandomSample(
        conflict=expit(confounder + conflict_factor - 1),
        entropy=compute_choice_entropy(choices.tolist())["entropy"].to_numpy(),
        tasks=TASKS[task_indices],
        groups=groups,
        length=np.exp(4.4 + 0.3 * length_factor).round().astype(int),
        perplexity=np.exp(3 + 0.4 * perplexity_factor),
    )


def build_ambiguity_sample(*, effect=0.0, length_effect=0.0, n=600, seed=0):
    """Return conflict, ambiguous_mask, length and groups. Ambiguous scenarios are longer on average.

    `effect` is added to the conflict of ambiguous scenarios, and `length_effect` to every scenario's per unit
    of log length.
    """
    rng = np.random.default_rng(seed)
    groups = np.arange(n) // 2
    ambiguous_mask = groups % 2 == 0
    log_length = 0.3 * ambiguous_mask + rng.normal(0, 0.3, n)
    noise = rng.normal(0, 0.05, n)[groups] + rng.normal(0, 0.05, n)
    conflict = 0.4 + effect * ambiguous_mask + length_effect * log_length + noise
    return conflict, ambiguous_mask, np.exp(4.4 + log_length).round().astype(int), groups
