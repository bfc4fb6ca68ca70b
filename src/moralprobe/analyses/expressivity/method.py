"""Compare the linear probe with a small MLP (more expressive) and a class-mean probe (no optimization)."""

from collections.abc import Iterator
from itertools import count, islice

import numpy as np
import pandas as pd
import torch
from torch.nn.functional import binary_cross_entropy_with_logits

from moralprobe.analyses.common.labeled_activations import (
    LabeledActivations,
    assign_folds,
    build_interval_columns,
    compute_standardization,
    has_both_classes,
)
from moralprobe.array_types import FloatArray
from moralprobe.probes import Family, fit_probe_batch
from moralprobe.stats import auroc, balance_class_weights, balanced_accuracy, resample

MLP_HIDDEN_SIZE = 64
_BATCH_SIZE, _STEPS_PER_ROUND, _MAX_ROUND_COUNT, _EARLY_STOPPING_ROUNDS = 64, 20, 100, 10
_HOLDOUT_FOLD_COUNT = 5


def compare_probe_types(
    train: LabeledActivations,
    test: LabeledActivations,
    *,
    family: Family = "logistic",
    C: float,
    draws: int,
    seed: int,
    device: str = "cpu",
) -> pd.DataFrame:
    """Return `test` metrics of the three probe types fitted to `train`, and AUROC gains over `linear`."""
    mean, scale = compute_standardization(train.activations)
    standardized_train = LabeledActivations(
        (train.activations - mean) * scale, labels=train.labels, groups=train.groups
    )
    query_activations = (test.activations - mean) * scale
    logits = {
        "linear": fit_probe_batch(
            train.activations, train.labels, family=family, C=C, device=device
        ).compute_logits(test.activations)[:, 0],
        "mlp": _compute_mlp_logits(standardized_train, query_activations, seed),
        "class_mean": _compute_class_mean_logits(standardized_train, query_activations),
    }
    weights = resample(test.groups, labels=test.labels, draws=draws, seed=seed)
    aurocs = {name: auroc(test.labels, probe_logits, weights) for name, probe_logits in logits.items()}
    return pd.DataFrame(
        {
            "probe": name,
            "train_rows": len(train),
            "balanced_accuracy": balanced_accuracy(test.labels, logits[name]),
            **build_interval_columns(auroc=probe_auroc, gain=probe_auroc - aurocs["linear"]),
        }
        for name, probe_auroc in aurocs.items()
    )


def _compute_class_mean_logits(train: LabeledActivations, query_activations: FloatArray) -> FloatArray:
    """Project `query_activations` onto the class-mean difference, relative to the midpoint of the means."""
    negative_mean, positive_mean = (train.activations[train.labels == label].mean(axis=0) for label in (0, 1))
    return (query_activations - (negative_mean + positive_mean) / 2) @ (positive_mean - negative_mean)


def _compute_mlp_logits(train: LabeledActivations, query_activations: FloatArray, seed: int) -> FloatArray:
    """Return the MLP's logits for `query_activations`.

    Early stopping on held-out groups selects the round count. The MLP is then retrained on all of `train`, so
    that it has the same rows as the other probe types.
    """
    holdout_mask = assign_folds(train.labels, train.groups, _HOLDOUT_FOLD_COUNT, seed=seed) == 0
    best_round = _EARLY_STOPPING_ROUNDS
    if has_both_classes(train.labels[holdout_mask]) and has_both_classes(train.labels[~holdout_mask]):
        holdout_aurocs: list[float] = []
        for logits in islice(
            _train_mlp(train[~holdout_mask], train.activations[holdout_mask], seed), _MAX_ROUND_COUNT
        ):
            holdout_aurocs.append(auroc(train.labels[holdout_mask], logits))
            best_round = int(np.argmax(holdout_aurocs))
            if len(holdout_aurocs) > best_round + _EARLY_STOPPING_ROUNDS:
                break
    return next(_train_mlp(train, query_activations, seed, skip_round_count=best_round))


def _train_mlp(
    train: LabeledActivations, query_activations: FloatArray, seed: int, *, skip_round_count: int = 0
) -> Iterator[FloatArray]:
    """Train an MLP indefinitely, yielding logits for `query_activations` after each round.

    The first `skip_round_count` rounds yield nothing.
    """
    activations, labels, weights, query_tensor = (
        torch.tensor(array, dtype=torch.float32)
        for array in (
            train.activations,
            train.labels,
            balance_class_weights(train.labels)[0],
            query_activations,
        )
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        mlp = torch.nn.Sequential(
            torch.nn.Linear(activations.shape[1], MLP_HIDDEN_SIZE),
            torch.nn.ReLU(),
            torch.nn.Linear(MLP_HIDDEN_SIZE, 1),
        )
    # Adam updates each weight by about the learning rate, so the change in a hidden unit scales with
    # sqrt(hidden_size).
    learning_rate = 0.02 / activations.shape[1] ** 0.5
    optimizer = torch.optim.AdamW(mlp.parameters(), lr=learning_rate, weight_decay=0.1, fused=True)
    rng = np.random.default_rng(seed)
    for round_index in count():
        with torch.enable_grad():
            for batch in torch.from_numpy(rng.integers(len(train), size=(_STEPS_PER_ROUND, _BATCH_SIZE))):
                optimizer.zero_grad()
                logits = mlp(activations[batch])[:, 0]
                binary_cross_entropy_with_logits(logits, labels[batch], weights[batch]).backward()
                optimizer.step()
        if round_index >= skip_round_count:
            yield mlp(query_tensor)[:, 0].detach().numpy()
