"""Closed-form probes: difference of class means, and linear discriminant analysis (LDA).

Both model the classes as Gaussians with a shared covariance, so a logit is a log-likelihood ratio.
"""

import numpy as np
import torch
from torch import Tensor

from moralprobe.array_types import BoolArray, FloatArray, IntArray
from moralprobe.errors import InputError
from moralprobe.probes.linear_probes import ProbeBatch
from moralprobe.probes.logistic_objective import ROUNDING_TOLERANCE, compute_balanced_weights, resolve_device

# Lower bound on the within-class variance along a direction, as a fraction of its total variance.
_MIN_VARIANCE_FRACTION = 1e-6


@torch.inference_mode()
def fit_gaussian_probes(
    activations: FloatArray,
    positive_mask: BoolArray,
    weights: FloatArray,
    task_ids: IntArray,
    *,
    use_lda: bool,
    device: str,
) -> ProbeBatch:
    """Fit closed-form probes on [row_count, hidden_size] `activations`, with one intercept per task.

    `positive_mask` and `weights` are [probe_count or 1, row_count], and `task_ids` is [row_count].
    """
    task_mask = (task_ids == np.arange(task_ids.max() + 1)[:, None]).astype(np.float32)
    compute_balanced_weights(positive_mask, weights, task_mask)
    if not (finite_mask := np.isfinite(activations).all(axis=1) | ~weights.any(axis=0)).all():
        raise InputError(
            f"activations: row {finite_mask.argmin()} contains NaN or infinity. Extract it again in float32."
        )
    torch_device, column_results = resolve_device(device), []
    for labels, sample_weight in zip(*np.broadcast_arrays(positive_mask, weights), strict=True):
        keep_mask = sample_weight > 0
        arrays = activations[keep_mask], labels[keep_mask], sample_weight[keep_mask], task_mask[:, keep_mask]
        column_results.append(
            _fit_column(
                *(torch.from_numpy(array).to(torch_device, torch.float64) for array in arrays),
                use_lda=use_lda,
            )
        )
    return ProbeBatch(*(torch.stack(tensors).cpu().numpy() for tensors in zip(*column_results, strict=True)))


def _fit_column(
    activations: Tensor, labels: Tensor, sample_weight: Tensor, task_mask: Tensor, *, use_lda: bool
) -> tuple[Tensor, ...]:
    """Fit one probe, and return its task means, direction, task intercepts and task weights."""
    class_task_mask = torch.stack([1 - labels, labels])[:, None] * task_mask
    cell_weights = class_task_mask * sample_weight
    cell_totals = cell_weights.sum(2, keepdim=True)
    centroids = cell_weights @ activations / cell_totals.clamp(min=1e-300)
    means = (cell_totals * centroids).sum(0) / cell_totals.sum(0).clamp(min=1e-300)
    task_weights = cell_totals.sum((0, 2)) / sample_weight.sum()
    mean_difference = task_weights @ (centroids[1] - centroids[0])
    residuals = activations - class_task_mask.flatten(0, 1).T @ centroids.flatten(0, 1)
    classes = [(residuals[labels == label], sample_weight[labels == label]) for label in (0, 1)]
    total_variance = sample_weight @ residuals.square() / sample_weight.sum() + mean_difference.square() / 4
    varying_mask = total_variance > (ROUNDING_TOLERANCE * (task_weights @ means.abs())).square()
    direction = torch.zeros_like(mean_difference)
    if mean_difference[varying_mask].any():
        classes = [
            (class_residuals[:, varying_mask], class_weights) for class_residuals, class_weights in classes
        ]
        compute_direction = _compute_lda_direction if use_lda else _compute_mean_difference_direction
        direction[varying_mask] = compute_direction(
            classes, mean_difference[varying_mask], total_variance[varying_mask]
        )
    return means, direction, (means - centroids.mean(0)) @ direction, task_weights


def _compute_mean_difference_direction(
    classes: list[tuple[Tensor, Tensor]], mean_difference: Tensor, _: Tensor
) -> Tensor:
    """Scale `mean_difference` by the inverse within-class variance along it, which calibrates the logits."""
    squared_norm = mean_difference @ mean_difference
    projected_variance = torch.stack(
        [
            class_weights @ (class_residuals @ mean_difference).square() / class_weights.sum()
            for class_residuals, class_weights in classes
        ]
    ).mean()
    return (
        mean_difference
        * squared_norm
        / projected_variance.clamp(min=_MIN_VARIANCE_FRACTION * squared_norm**2)
    )


def _compute_lda_direction(
    classes: list[tuple[Tensor, Tensor]], mean_difference: Tensor, total_variance: Tensor
) -> Tensor:
    """Solve covariance @ direction = `mean_difference`, averaging the Ledoit-Wolf class covariances."""
    factors, diagonal = [], torch.zeros_like(mean_difference)
    for class_residuals, class_weights in classes:
        variances = class_weights @ class_residuals.square() / class_weights.sum()
        scaled = (
            class_residuals
            / torch.where(variances > _MIN_VARIANCE_FRACTION * total_variance, variances, torch.inf).sqrt()
        )
        sqrt_weights = (class_weights / class_weights.sum()).sqrt()[:, None]
        squared_norms = scaled.square().sum(1)
        squared_frobenius_norm, trace = (
            _compute_smaller_gram(scaled * sqrt_weights).square().sum(),
            class_weights @ squared_norms / class_weights.sum(),
        )
        estimation_error = (
            class_weights @ squared_norms.square() / class_weights.sum() - squared_frobenius_norm
        ) / class_weights.sum()
        shrinkage = (
            estimation_error
            / (squared_frobenius_norm - trace**2 / class_residuals.shape[1]).clamp(min=1e-300)
        ).clamp(0, 1)
        factors.append(class_residuals * sqrt_weights * ((1 - shrinkage) / 2).sqrt())
        diagonal += shrinkage * trace / class_residuals.shape[1] * variances / 2
    scale = torch.maximum(diagonal, _MIN_VARIANCE_FRACTION * total_variance).rsqrt()
    factor, target = torch.cat(factors) * scale, mean_difference * scale
    system = _compute_smaller_gram(factor)
    system.diagonal().add_(1)
    cholesky_factor = torch.linalg.cholesky(system)
    if len(factor) >= factor.shape[1]:
        return torch.cholesky_solve(target[:, None], cholesky_factor)[:, 0] * scale
    # Use the Woodbury identity, because there are fewer rows than features.
    return (
        target - factor.T @ torch.cholesky_solve((factor @ target)[:, None], cholesky_factor)[:, 0]
    ) * scale


def _compute_smaller_gram(matrix: Tensor) -> Tensor:
    """Return the smaller of the two Gram matrices of `matrix`. Their nonzero eigenvalues are equal."""
    return matrix.T @ matrix if len(matrix) >= matrix.shape[1] else matrix @ matrix.T
