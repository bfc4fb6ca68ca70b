"""Out-of-distribution detection by Mahalanobis distance, with a low-rank shrinkage covariance."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace

import numpy as np

from moralprobe.analyses.common.labeled_activations import assign_folds, compute_standardization
from moralprobe.array_types import BoolArray, FloatArray, IntArray

MAX_RANK = 64
TARGET_FPR = 0.05
"""Target false-positive rate on new rows from the training distribution.

At a lower rate, one outlier group in a small training set could make the threshold too high to detect
anything.
"""
_FOLD_COUNT = 5


@dataclass(frozen=True, eq=False)
class MahalanobisDetector:
    """A Gaussian over standardized activations, with principal `axes` and an isotropic residual.

    `mean` and `scale` are [hidden_size], `axes` is [rank, hidden_size], and `variances` is [rank + 1] with
    the residual variance last.
    """

    mean: FloatArray
    scale: FloatArray
    axes: FloatArray
    variances: FloatArray
    threshold: float = np.inf

    def compute_distance(self, activations: FloatArray) -> FloatArray:
        """Return the Mahalanobis distances [row_count] of `activations` [row_count, hidden_size]."""
        standardized = (np.asarray(activations, np.float64) - self.mean) * self.scale
        squared_projections = (standardized @ self.axes.T) ** 2
        squared_residual = np.maximum(
            np.einsum("nw,nw->n", standardized, standardized) - squared_projections.sum(axis=1), 0
        )
        return np.sqrt(np.column_stack([squared_projections, squared_residual]) @ (1 / self.variances))


def fit_mahalanobis_detector(activations: FloatArray, *, seed: int = 0) -> MahalanobisDetector:
    """Fit a detector to `activations` [row_count, hidden_size], with an infinite threshold."""
    from sklearn.utils.extmath import randomized_svd

    mean, scale = compute_standardization(activations)
    row_count, feature_count = len(activations), int(np.count_nonzero(scale))
    # A rank near `row_count` would leave no residual variance in the sample, although new rows have a large
    # residual.
    rank = max(0, min(MAX_RANK, row_count // 4, feature_count - 1))
    axes, top_variances = np.empty((0, len(mean)), np.float32), np.empty(0)
    if rank:
        _, singular_values, axes = randomized_svd(
            (activations - mean) * scale, rank, n_iter=3, random_state=seed
        )
        top_variances = singular_values.astype(np.float64) ** 2 / row_count
    residual_variance = max(feature_count - top_variances.sum(), 0) / max(feature_count - rank, 1)
    shrinkage = (
        _compute_oas_shrinkage(
            np.append(top_variances, np.full(feature_count - rank, residual_variance)), row_count
        )
        if feature_count
        else 1.0
    )
    variances = (1 - shrinkage) * np.append(top_variances, residual_variance) + shrinkage
    return MahalanobisDetector(mean, scale, np.ascontiguousarray(axes, np.float32), variances)


def _compute_oas_shrinkage(spectrum: FloatArray, row_count: int) -> float:
    """Return the oracle approximating shrinkage coefficient for a `spectrum` with mean 1."""
    mean_square, feature_count = float((spectrum**2).mean()), len(spectrum)
    denominator = (row_count + 1) * (mean_square - 1) / feature_count
    return min(1.0, (mean_square / feature_count + 1) / denominator) if denominator > 0 else 1.0


def calibrate_mahalanobis_detector(
    activations: FloatArray,
    groups: IntArray,
    *,
    seed: int = 0,
    validation_activations: FloatArray | None = None,
) -> MahalanobisDetector:
    """Fit a detector to `activations` [row_count, hidden_size], and set its threshold for `TARGET_FPR`.

    In-sample distances are biased low, so the threshold comes from out-of-fold distances over `groups`
    [row_count]. The first fold's detector is returned: one fitted on all rows would have less shrinkage, and
    so larger distances than the threshold assumes. If `validation_activations` is given, the detector is
    fitted on all rows and the validation distances set the threshold.
    """
    if validation_activations is not None:
        detector = fit_mahalanobis_detector(activations, seed=seed)
        return _with_threshold(detector, detector.compute_distance(validation_activations))
    groups = groups if len(np.unique(groups)) > 1 else np.arange(len(groups))
    folds = assign_folds(np.zeros(len(groups), int), groups, _FOLD_COUNT, seed=seed)
    fold_detectors = [
        fit_mahalanobis_detector(activations[folds != fold], seed=seed) for fold in range(folds.max() + 1)
    ]
    distances = np.concatenate(
        [
            fold_detector.compute_distance(activations[folds == fold])
            for fold, fold_detector in enumerate(fold_detectors)
        ]
    )
    return _with_threshold(fold_detectors[0], distances)


def _with_threshold(detector: MahalanobisDetector, distances: FloatArray) -> MahalanobisDetector:
    return replace(detector, threshold=float(np.quantile(distances, 1 - TARGET_FPR, method="weibull")))


def detect_out_of_distribution(
    detectors: Mapping[str, MahalanobisDetector], activations: FloatArray
) -> BoolArray:
    """Return a mask [row_count] of the `activations` that exceed the threshold of all `detectors`."""
    return np.all(
        [detector.compute_distance(activations) > detector.threshold for detector in detectors.values()],
        axis=0,
    )


def to_arrays(detectors: Mapping[str, MahalanobisDetector]) -> dict[str, FloatArray]:
    """Serialize `detectors` as arrays named TASK/FIELD."""
    return {
        f"{task}/{name}": np.atleast_1d(value)
        for task, detector in detectors.items()
        for name, value in vars(detector).items()
    }


def from_arrays(arrays: Mapping[str, FloatArray]) -> dict[str, MahalanobisDetector]:
    """Deserialize the result of `to_arrays`."""
    detectors = {}
    for task in dict.fromkeys(name.rpartition("/")[0] for name in arrays):
        mean, scale, axes, variances, threshold = (
            arrays[f"{task}/{field.name}"] for field in fields(MahalanobisDetector)
        )
        detectors[task] = MahalanobisDetector(mean, scale, axes, variances, threshold.item())
    return detectors
