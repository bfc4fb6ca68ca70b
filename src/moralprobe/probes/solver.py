"""Preconditioned nonlinear conjugate gradient for a batch of logistic regressions on one design matrix."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from moralprobe.probes.linear_probes import ConvergenceError
from moralprobe.probes.matmul import matmul
from moralprobe.probes.preconditioner import build_preconditioner

# Convergence tolerance on each row's logit. The error in a probability is at most a quarter of it.
_LOGIT_TOLERANCE = 4e-3
_MAX_ITERATIONS = 40
_MAX_RESTARTS = 12
# Maximum change of any logit in one iteration.
_MAX_LOGIT_STEP = 1e4


@dataclass(frozen=True)
class LogisticObjective:
    """A batch of losses: loss_weights @ softplus(-signs * (design_matrix @ w)) + ridge @ w**2 / 2.

    Attributes:
        design_matrix: [row_count, feature_count]. Columns after the first `hidden_size` are unpenalized
            intercepts.
        signs: [probe_count, row_count] labels as -1 or 1.
        loss_weights: [probe_count, row_count] weight of each row's loss.
        ridge: [probe_count, hidden_size] L2 penalties. A coefficient with zero penalty is fixed at zero.
    """

    design_matrix: Tensor
    signs: Tensor
    loss_weights: Tensor
    ridge: Tensor

    def select_column(self, index: int) -> "LogisticObjective":
        """Return the objective of the probe at `index`."""
        column_slice = slice(index, index + 1)
        return replace(
            self,
            signs=self.signs[column_slice],
            loss_weights=self.loss_weights[column_slice],
            ridge=self.ridge[column_slice],
        )


def minimize_objective(objective: LogisticObjective) -> Tensor:
    """Return the [probe_count, feature_count] minimizer of `objective`, or raise `ConvergenceError`."""
    initial_coefficients = objective.design_matrix.new_zeros(
        len(objective.signs), objective.design_matrix.shape[1]
    )
    coefficients, converged_mask = _run_conjugate_gradient(objective, initial_coefficients, size_multiplier=1)
    # A probe that did not converge with the shared preconditioner restarts with dedicated, larger ones.
    for index in (~converged_mask).nonzero()[:, 0].tolist():
        coefficients[index] = _minimize_with_restarts(
            objective.select_column(index), coefficients[index, None]
        )
    return coefficients


def _minimize_with_restarts(objective: LogisticObjective, coefficients: Tensor) -> Tensor:
    for attempt in range(_MAX_RESTARTS):
        coefficients, has_converged = _run_conjugate_gradient(
            objective, coefficients, size_multiplier=min(2**attempt, 8)
        )
        if has_converged:
            return coefficients[0]
    raise ConvergenceError(
        f"probe: the solver did not converge in {_MAX_RESTARTS} restarts of {_MAX_ITERATIONS} iterations. "
        "Lower C, or check the activations for outliers."
    )


def _run_conjugate_gradient(
    objective: LogisticObjective, coefficients: Tensor, *, size_multiplier: int
) -> tuple[Tensor, Tensor]:
    """Iterate from `coefficients`, and return the updated values and a [probe_count] convergence mask."""
    design_matrix, signs, loss_weights = objective.design_matrix, objective.signs, objective.loss_weights
    intercept_count = design_matrix.shape[1] - objective.ridge.shape[1]
    ridge = torch.nn.functional.pad(objective.ridge, (0, intercept_count))
    trainable_mask = torch.nn.functional.pad(objective.ridge, (0, intercept_count), value=1) > 0
    # Use the logits of the incorrect class: its small probabilities stay precise for confident predictions.
    negated_signs = -signs
    negated_margins = (
        negated_signs * matmul(coefficients, design_matrix.T)
        if coefficients.any()
        else torch.zeros_like(loss_weights)
    )
    error_probs = negated_margins.sigmoid()
    preconditioner = build_preconditioner(
        design_matrix,
        loss_weights * error_probs * (1 - error_probs),
        ridge,
        trainable_mask,
        size_multiplier=size_multiplier,
    )
    signed_weights = loss_weights * negated_signs
    direction, previous_gradient, squared_gradient_norm = (
        torch.zeros_like(ridge),
        torch.zeros_like(ridge),
        ridge.new_ones(len(ridge)),
    )
    for iteration in range(_MAX_ITERATIONS):
        gradient = (
            torch.addcmul(matmul(signed_weights * error_probs, design_matrix), ridge, coefficients)
            * trainable_mask
        )
        preconditioned_gradient = preconditioner(gradient) * trainable_mask
        # The Polak-Ribiere+ update, which restarts automatically when the curvature changes.
        beta = _safe_divide(
            _dot_rows(gradient - previous_gradient, preconditioned_gradient), squared_gradient_norm
        ).clamp(min=0)
        direction, previous_gradient, squared_gradient_norm = (
            beta[:, None] * direction - preconditioned_gradient,
            gradient,
            _dot_rows(gradient, preconditioned_gradient),
        )
        margin_deltas = matmul(direction, design_matrix.T).mul_(negated_signs)
        # With slow convergence the last step underestimates the remaining error, so tighten the tolerance as
        # `iteration` grows.
        tolerance = _LOGIT_TOLERANCE / (1 + iteration / 8) / size_multiplier
        max_margin_delta = margin_deltas.abs().amax(1)
        line_search = _LineSearch(
            negated_margins,
            error_probs,
            margin_deltas,
            loss_weights * margin_deltas,
            _dot_rows(gradient, direction),
            _dot_rows(ridge * direction, direction),
        )
        step_size, negated_margins, error_probs = line_search.find_minimum(
            unit_step=_safe_divide(1, max_margin_delta), tolerance=tolerance / 10
        )
        coefficients = torch.addcmul(coefficients, step_size[:, None], direction)
        converged_mask = max_margin_delta * step_size.abs() < tolerance
        if converged_mask.all():
            break
    return coefficients, converged_mask


@dataclass(frozen=True)
class _LineSearch:
    """The loss along each probe's search direction. It is cheap to evaluate: it needs no design matrix.

    Attributes:
        negated_margins: [probe_count, row_count] logits of the incorrect class at step size 0.
        error_probs: Sigmoid of `negated_margins`.
        margin_deltas: Change in `negated_margins` per unit of step size.
        weighted_deltas: `margin_deltas` multiplied by the loss weights.
        slope: [probe_count] directional derivative of the loss at step size 0.
        penalty_curvature: [probe_count] second directional derivative of the L2 penalty.
    """

    negated_margins: Tensor
    error_probs: Tensor
    margin_deltas: Tensor
    weighted_deltas: Tensor
    slope: Tensor
    penalty_curvature: Tensor

    def find_minimum(self, *, unit_step: Tensor, tolerance: float) -> tuple[Tensor, Tensor, Tensor]:
        """Return a near-optimal [probe_count] step size, with its `negated_margins` and `error_probs`.

        `unit_step` [probe_count] is the step size at which the largest logit change is 1. `tolerance` is in
        logits.
        """
        weighted_squared_deltas = self.weighted_deltas * self.margin_deltas
        step_size, error_probs, slope = torch.zeros_like(unit_step), self.error_probs, self.slope
        # Newton's method overshoots where the loss is flat, so it is safeguarded by bisection.
        low, high = -_MAX_LOGIT_STEP * unit_step, _MAX_LOGIT_STEP * unit_step
        for _ in range(30):
            low, high = torch.where(slope < 0, step_size, low), torch.where(slope > 0, step_size, high)
            sigmoid_derivatives = torch.addcmul(error_probs, error_probs, error_probs, value=-1)
            curvature = _dot_rows(weighted_squared_deltas, sigmoid_derivatives) + self.penalty_curvature
            newton_estimate = step_size - _safe_divide(slope, curvature)
            in_bracket_mask = (low <= newton_estimate) & (newton_estimate <= high)
            previous_step_size = step_size
            step_size = torch.where(in_bracket_mask, newton_estimate, (low + high) / 2)
            negated_margins = torch.addcmul(self.negated_margins, step_size[:, None], self.margin_deltas)
            error_probs = negated_margins.sigmoid()
            slope = (
                self.slope
                + _dot_rows(self.weighted_deltas, error_probs - self.error_probs)
                + step_size * self.penalty_curvature
            )
            if (
                (slope.abs() <= 0.1 * self.slope.abs())
                | ((step_size - previous_step_size).abs() < tolerance * unit_step)
            ).all():
                break
        return step_size, negated_margins, error_probs


def _dot_rows(left: Tensor, right: Tensor) -> Tensor:
    return torch.linalg.vecdot(left, right)


def _safe_divide(numerator: Tensor | float, denominator: Tensor) -> Tensor:
    return numerator / denominator.clamp(min=1e-30)
