"""Shuffled-label controls: probe selectivity and online (prequential) code length."""

from itertools import pairwise

import numpy as np
import pandas as pd

from moralprobe.analyses.common.labeled_activations import (
    LabeledActivations,
    build_interval_columns,
    has_both_classes,
    permute_labels,
)
from moralprobe.array_types import FloatArray, IntArray
from moralprobe.probes import Family, fit_probe_batch
from moralprobe.stats import (
    Estimate,
    Weights,
    auroc,
    balance_class_weights,
    balanced_accuracy,
    estimate,
    log_loss,
    resample,
)

# Each block of the online code doubles the size of the transmitted prefix.
_PREFIX_FRACTIONS = 0.5 ** np.arange(6, -1, -1)
_MIN_FIRST_BLOCK_GROUP_COUNT = 10


def compute_selectivity(
    train: LabeledActivations,
    test: LabeledActivations,
    *,
    shuffle_count: int,
    family: Family = "logistic",
    C: float,
    draws: int,
    seed: int,
    device: str = "cpu",
) -> dict[str, float]:
    """Return the probe's metrics and those of control probes fitted to `shuffle_count` label permutations.

    `selectivity` is the difference in test balanced accuracy. `shuffled_auroc_low` and `shuffled_auroc_high`
    are the range over permutations. `p` is the permutation p-value: the fraction of all probes whose AUROC is
    at least the real probe's.
    """
    labels = _append_shuffled_labels(train.labels, shuffle_count, seed)
    probe_batch = fit_probe_batch(train.activations, labels, family=family, C=C, device=device)
    train_accuracies = [
        balanced_accuracy(*pair)
        for pair in zip(labels.T, probe_batch.compute_logits(train.activations).T, strict=True)
    ]
    logits = probe_batch.compute_logits(test.activations).T
    weights = resample(test.groups, labels=test.labels, draws=draws, seed=seed)
    test_accuracies = np.stack([balanced_accuracy(test.labels, column, weights) for column in logits])
    aurocs = np.array([auroc(test.labels, column) for column in logits])
    return {
        "train_rows": len(train),
        "train_balanced_accuracy": train_accuracies[0],
        "shuffled_train_balanced_accuracy": float(np.mean(train_accuracies[1:])),
        "balanced_accuracy": test_accuracies[0, 0],
        "shuffled_balanced_accuracy": test_accuracies[1:, 0].mean(),
        **build_interval_columns(selectivity=test_accuracies[0] - test_accuracies[1:].mean(axis=0)),
        **build_interval_columns(auroc=auroc(test.labels, logits[0], weights)),
        "shuffled_auroc": aurocs[1:].mean(),
        "shuffled_auroc_low": aurocs[1:].min(),
        "shuffled_auroc_high": aurocs[1:].max(),
        "p": float((aurocs >= aurocs[0]).mean()),
    }


def compute_online_code_length(
    train: LabeledActivations,
    *,
    family: Family = "logistic",
    C: float,
    draws: int,
    seed: int,
    device: str = "cpu",
) -> pd.DataFrame:
    """Return the online code length (Voita and Titov, 2020) of the real labels and of one permutation.

    Complete groups are transmitted in a seeded order, and each block is coded by a probe fitted to the
    preceding blocks. Each table row is one block: `bits` is the bits per label in the block, and `total` the
    bits per label over all `rows` transmitted. Classes are weighted equally, so a block without a probe costs
    1 bit per label.
    """
    group_codes, group_indices = np.unique(train.groups, return_inverse=True)
    group_ranks = np.random.default_rng(seed).permutation(len(group_codes))[group_indices]
    block_ends = np.unique(
        np.ceil(
            len(group_codes)
            * _PREFIX_FRACTIONS[
                min(_MIN_FIRST_BLOCK_GROUP_COUNT / len(group_codes), 0.5) <= _PREFIX_FRACTIONS
            ]
        )
    )
    weights = resample(train.groups, labels=train.labels, draws=draws, seed=seed)
    rows = []
    for name, labels in zip(
        ("real", "shuffled"), _append_shuffled_labels(train.labels, 1, seed).T, strict=True
    ):
        logits = _compute_online_logits(train.activations, labels, group_ranks, block_ends, C, device, family)
        for start, stop in pairwise([0, *block_ends]):
            prefix_mask = group_ranks < stop
            block_mask = prefix_mask & (group_ranks >= start)
            rows.append(
                {
                    "labels": name,
                    "known_rows": int((group_ranks < start).sum()),
                    "rows": int(prefix_mask.sum()),
                    **build_interval_columns(
                        bits=_estimate_bits_per_label(
                            labels[block_mask], logits[block_mask], weights[:, block_mask]
                        )
                    ),
                    **build_interval_columns(
                        total=_estimate_bits_per_label(
                            labels[prefix_mask], logits[prefix_mask], weights[:, prefix_mask]
                        )
                    ),
                }
            )
    return pd.DataFrame(rows)


def _estimate_bits_per_label(labels: IntArray, logits: FloatArray, weights: Weights) -> Estimate:
    return estimate(log_loss(labels, logits, balance_class_weights(labels, weights)))


def _compute_online_logits(
    activations: FloatArray,
    labels: IntArray,
    group_ranks: IntArray,
    block_ends: FloatArray,
    C: float,
    device: str,
    family: Family,
) -> FloatArray:
    """Return each row's logit from the longest preceding prefix that has both classes, or 0 if none does."""
    logits = np.zeros(len(labels))
    if prefix_masks := [
        group_ranks < block_end
        for block_end in block_ends[:-1]
        if has_both_classes(labels[group_ranks < block_end])
    ]:
        probe_batch = fit_probe_batch(
            activations, labels, np.column_stack(prefix_masks), family=family, C=C, device=device
        )
        for prefix_mask, column in zip(prefix_masks, probe_batch.compute_logits(activations).T, strict=True):
            logits[~prefix_mask] = column[~prefix_mask]
    return logits


def _append_shuffled_labels(labels: IntArray, shuffle_count: int, seed: int) -> IntArray:
    """Return [row_count, 1 + shuffle_count]: `labels` in column 0, followed by its permutations."""
    return np.column_stack([labels, permute_labels(labels, permutation_count=shuffle_count, seed=seed)])
