"""Test for shared features: erase one task's label with LEACE, then refit every task's probe."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
from sklearn.utils.extmath import randomized_svd

from moralprobe.analyses.common.labeled_activations import (
    LabeledActivations,
    build_interval_columns,
    compute_standardization,
)
from moralprobe.analyses.erasure import SHUFFLED_CONTROL
from moralprobe.analyses.erasure.leace import fit_leace
from moralprobe.array_types import FloatArray
from moralprobe.probes import Family, fit_probe_batch
from moralprobe.stats import auroc, resample

MAX_RANK = 256


@dataclass(frozen=True)
class Eraser:
    """The affine map `x - ((x - mean) @ read_vector) * write_vector`. All fields are [hidden_size]."""

    mean: FloatArray
    read_vector: FloatArray
    write_vector: FloatArray

    def __call__(self, activations: FloatArray) -> FloatArray:
        return activations - np.outer((activations - self.mean) @ self.read_vector, self.write_vector)


def fit_eraser(sample: LabeledActivations, *, seed: int) -> Eraser:
    """Return the LEACE map (Belrose et al., 2023) that equalizes the class means of `sample`.

    LEACE takes O(hidden_size**3) time, so it is fitted in the span of the class-mean difference and the top
    `MAX_RANK` principal components of the standardized activations. The erasure is still exact.
    """
    mean, scale = compute_standardization(sample.activations)
    standardized = (sample.activations - mean) * scale
    components = randomized_svd(
        standardized, min(MAX_RANK, *standardized.shape), n_iter=2, random_state=seed
    )[2]
    mean_difference = (sample.labels - sample.labels.mean()).astype(np.float32) @ standardized
    basis = np.linalg.qr(np.column_stack([mean_difference, components.T]))[0]
    read_vector, write_vector = (basis @ vector for vector in fit_leace(standardized @ basis, sample.labels))
    inverse_scale = np.divide(1, scale, out=np.zeros_like(scale), where=scale > 0)
    return Eraser(
        mean, (read_vector * scale).astype(np.float32), (write_vector * inverse_scale).astype(np.float32)
    )


def fit_half_erasers(
    halves: tuple[LabeledActivations, LabeledActivations], *, seed: int, shuffle_labels: bool = False
) -> tuple[Eraser, ...]:
    """Return one eraser for each of `halves`, fitted to permuted labels if `shuffle_labels` is true."""
    rng = np.random.default_rng(seed)
    return tuple(
        fit_eraser(
            LabeledActivations(half.activations, labels=rng.permutation(half.labels), groups=half.groups)
            if shuffle_labels
            else half,
            seed=seed,
        )
        for half in halves
    )


def evaluate_erasure(
    erasers_by_task: Mapping[str, tuple[Eraser, ...]],
    halves: tuple[LabeledActivations, LabeledActivations],
    test: LabeledActivations,
    *,
    family: Family = "logistic",
    C: float,
    draws: int,
    seed: int,
    device: str = "cpu",
) -> pd.DataFrame:
    """Return the target's test AUROC before and after each of `erasers_by_task`, and the `drop`.

    Each eraser is fitted on one half and the probe is refitted on the other, averaged over both assignments.
    On its training rows an eraser removes all linear signal by construction. On held-out rows, the drop from
    erasing the target's label is the largest to expect from any eraser.
    """
    weights = resample(test.groups, labels=test.labels, draws=draws, seed=seed)

    def compute_refit_auroc(
        half: LabeledActivations, erase: Callable[[FloatArray], FloatArray] = np.asarray
    ) -> FloatArray:
        probe_batch = fit_probe_batch(erase(half.activations), half.labels, family=family, C=C, device=device)
        return auroc(test.labels, probe_batch.compute_logits(erase(test.activations))[:, 0], weights)

    auroc_before = np.mean([compute_refit_auroc(half) for half in halves], axis=0)
    rows = []
    for name, half_erasers in {
        **erasers_by_task,
        SHUFFLED_CONTROL: fit_half_erasers(halves, seed=seed, shuffle_labels=True),
    }.items():
        auroc_after = np.mean(
            [
                compute_refit_auroc(*half_and_eraser)
                for half_and_eraser in zip(halves[::-1], half_erasers, strict=True)
            ],
            axis=0,
        )
        rows.append(
            {
                "erased": name,
                "train_rows": sum(map(len, halves)) // 2,
                "auroc_before": auroc_before[0],
                **build_interval_columns(auroc=auroc_after, drop=auroc_before - auroc_after),
            }
        )
    return pd.DataFrame(rows)
