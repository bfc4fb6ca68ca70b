"""A low-cost approximation of the inverse Hessian.

Activations are so strongly correlated that unpreconditioned gradient methods need hundreds of iterations.
Their Gram matrix causes nearly all of the ill-conditioning, so an approximation of it is sufficient. The
approximation error affects the convergence rate, never the solution.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from moralprobe.probes.matmul import allocate_aligned_matrix, compute_gram_matrix, matmul

_MAX_SAMPLE_SIZE = 4096
_SKETCH_RANK = 512
# If probe_count * row_count is at most this size, iterations are so cheap that a lower rank is faster.
_SMALL_PROBLEM_SIZE, _SMALL_PROBLEM_RANK = 1536, 64


def build_preconditioner(
    design_matrix: Tensor, curvature: Tensor, ridge: Tensor, trainable_mask: Tensor, *, size_multiplier: int
) -> Callable[[Tensor], Tensor]:
    """Return a function that maps [probe_count, feature_count] gradients to approximate Newton steps.

    A probe's Hessian is design_matrix.T @ diag(curvature) @ design_matrix + diag(ridge), restricted to
    `trainable_mask`. All probes are preconditioned with the mean of their Hessians.

    Args:
        design_matrix: [row_count, feature_count] centered activations and task indicators.
        curvature: [probe_count, row_count] second derivative of the loss with respect to each logit.
        ridge: [probe_count, feature_count] L2 penalty of each coefficient.
        trainable_mask: [probe_count, feature_count], False for coefficients that are fixed at zero.
        size_multiplier: Factor on the sample size and the rank of the approximation.
    """
    # A larger sample helps only if it costs less than the iterations that it saves, and the cost of an
    # iteration grows with the probe count.
    sample_size = (
        min(max((4 + len(ridge) // 4) * design_matrix.shape[1], _MAX_SAMPLE_SIZE // 2), _MAX_SAMPLE_SIZE)
        * size_multiplier
    )
    rank = (
        _SMALL_PROBLEM_RANK if curvature.numel() <= _SMALL_PROBLEM_SIZE else _SKETCH_RANK
    ) * size_multiplier
    curvature, ridge, trainable_mask = curvature.mean(0), ridge.mean(0), trainable_mask.any(0)
    factor = _sample_weighted_rows(design_matrix, curvature, sample_size)
    diagonal = _sum_column_squares(factor)
    # The floor bounds the condition number by 1e6, so that the matrix is invertible in float32.
    floored_ridge = ridge + 1e-6 * len(ridge) * diagonal
    scale = torch.where(trainable_mask & (floored_ridge > 0), floored_ridge.rsqrt(), 0)
    factor *= scale
    if min(factor.shape) > 2 * rank:
        factor = _compute_nystrom_sketch(factor, (ridge == 0) & (scale > 0), rank)
        # Approximate the residual of the sketch by its diagonal.
        residual_scale = (1 + (diagonal * scale**2 - _sum_column_squares(factor)).clamp(min=0)).rsqrt()
        factor, scale = factor * residual_scale, scale * residual_scale
    if len(factor) >= factor.shape[1]:
        cholesky_factor = _factorize_regularized_gram(factor.T)
        return lambda gradients: _solve_cholesky(cholesky_factor, gradients * scale) * scale
    cholesky_factor = _factorize_regularized_gram(factor)

    def solve_woodbury(gradients: Tensor) -> Tensor:
        scaled = gradients * scale
        return (scaled - matmul(_solve_cholesky(cholesky_factor, matmul(scaled, factor.T)), factor)) * scale

    return solve_woodbury


def _sample_weighted_rows(design_matrix: Tensor, curvature: Tensor, sample_size: int) -> Tensor:
    """Return at most `sample_size` rescaled rows whose Gram matrix approximates the unpenalized Hessian."""
    if len(design_matrix) <= sample_size:
        return design_matrix * curvature.sqrt()[:, None]
    cumulative_curvature = curvature.cumsum(0)
    stride = cumulative_curvature[-1] / sample_size
    # Stratified sampling with a random offset per stratum: a fixed offset could alias with periodic rows.
    sample_points = torch.arange(sample_size) + torch.rand(
        sample_size, generator=torch.Generator().manual_seed(0)
    )
    sampled_indices = torch.searchsorted(
        cumulative_curvature, sample_points.to(cumulative_curvature) * stride
    ).clamp(max=len(design_matrix) - 1)
    row_indices, counts = sampled_indices.unique(return_counts=True)
    sample = torch.index_select(
        design_matrix,
        0,
        row_indices,
        out=allocate_aligned_matrix(len(row_indices), design_matrix.shape[1], design_matrix.device),
    )
    return sample.mul_((counts * stride).sqrt()[:, None])


def _compute_nystrom_sketch(factor: Tensor, unpenalized_mask: Tensor, rank: int) -> Tensor:
    """Return a [rank, feature_count] Nystrom factor of `factor.T @ factor`, from `rank` pivot columns.

    The pivots include the columns in `unpenalized_mask`, because no ridge term would compensate for their
    approximation error.
    """
    random_keys = torch.rand(factor.shape[1], generator=torch.Generator().manual_seed(0)).to(factor)
    pivots = factor.index_select(1, (random_keys + unpenalized_mask).topk(rank).indices).T
    return torch.linalg.solve_triangular(
        _factorize_regularized_gram(pivots), matmul(pivots, factor), upper=False
    )


def _sum_column_squares(matrix: Tensor) -> Tensor:
    chunks = matrix.split(256 if matrix.is_cpu else len(matrix))
    return torch.stack([chunk.square().sum(0) for chunk in chunks]).sum(0)


def _factorize_regularized_gram(rows: Tensor) -> Tensor:
    """Return the lower Cholesky factor of I + rows @ rows.T."""
    matrix = compute_gram_matrix(rows)
    matrix.diagonal().add_(1)
    return torch.linalg.cholesky(matrix)


def _solve_cholesky(cholesky_factor: Tensor, vectors: Tensor) -> Tensor:
    # Unlike `torch.cholesky_solve`, this does not copy `cholesky_factor` on each call.
    intermediate = torch.linalg.solve_triangular(cholesky_factor, vectors.T, upper=False)
    return torch.linalg.solve_triangular(cholesky_factor.T, intermediate, upper=True).T
