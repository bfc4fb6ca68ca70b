"""Build logistic objectives from activations, labels and weights, and convert the solutions to probes.

Features are never rescaled: an L2 penalty of 1/C on a standardized coefficient equals a penalty of variance/C
on the raw coefficient. Probes with different scalers can therefore share one design matrix.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from moralprobe.array_types import BoolArray, FloatArray, IntArray
from moralprobe.errors import InputError
from moralprobe.probes.linear_probes import ProbeBatch
from moralprobe.probes.matmul import allocate_aligned_matrix, matmul
from moralprobe.probes.solver import LogisticObjective, minimize_objective

# A standard deviation below this fraction of the values' magnitude is float32 rounding error.
ROUNDING_TOLERANCE = 4 * float(np.finfo(np.float32).eps)
_CENTER_SAMPLE_SIZE = 64


@torch.inference_mode()
def fit_logistic_probes(
    activations: FloatArray,
    positive_mask: BoolArray,
    weights: FloatArray,
    task_ids: IntArray,
    *,
    C: float,
    device: str,
) -> ProbeBatch:
    """Fit logistic probes on [row_count, hidden_size] `activations`, with one intercept per task.

    `positive_mask` and `weights` are [probe_count or 1, row_count], and `task_ids` is [row_count].
    """
    torch_device = resolve_device(device)
    probe_count, hidden_size = max(len(positive_mask), len(weights)), activations.shape[1]
    task_mask = (task_ids == np.arange(task_ids.max() + 1)[:, None]).astype(np.float32)
    signs = np.broadcast_to(2 * positive_mask.astype(np.float32) - 1, (probe_count, len(activations)))
    loss_weights = compute_balanced_weights(positive_mask, weights, task_mask)
    task_totals = np.broadcast_to(
        _sum_weights_by_task(weights, task_mask), (probe_count, len(task_mask))
    ).astype(np.float64)
    task_weights = task_totals / task_totals.sum(axis=1, keepdims=True)
    means, coefficients = (
        np.zeros((probe_count, len(task_mask), hidden_size)),
        np.zeros((probe_count, hidden_size + len(task_mask))),
    )
    intercepts = np.zeros((probe_count, len(task_mask)))

    batches = list(_group_columns_by_total_weight(task_totals.sum(axis=1)))
    while batches:
        columns = batches.pop()
        sample_weight = weights[columns] if len(weights) > 1 else weights
        row_indices = np.flatnonzero(sample_weight.any(axis=0))
        row_indexer = row_indices if len(row_indices) < len(activations) else slice(None)
        centers = _estimate_task_centers(activations, task_mask * sample_weight.sum(axis=0))
        design_matrix, shifts, mean_squares = _build_design_matrix(
            activations,
            row_indices,
            centers,
            task_mask[:, row_indexer],
            sample_weight[:, row_indexer],
            torch_device,
        )
        variances, separate_batch_mask = _compute_variances(
            centers, shifts, mean_squares, task_weights[columns[: len(sample_weight)]]
        )
        if len(sample_weight) > 1 and separate_batch_mask.any():
            batches += [columns[[index]] for index in np.flatnonzero(separate_batch_mask)]
            columns, shifts, variances = (
                columns[~separate_batch_mask],
                shifts[~separate_batch_mask],
                variances[~separate_batch_mask],
            )
        if variances.any():
            ridge = np.broadcast_to((variances / C).astype(np.float32), (len(columns), hidden_size))
            arrays = signs[columns][:, row_indexer], loss_weights[columns][:, row_indexer], ridge
            objective = LogisticObjective(
                design_matrix, *(_to_tensor(array, torch_device) for array in arrays)
            )
            coefficients[columns] = (
                minimize_objective(objective)[:, : hidden_size + len(task_mask)].cpu().numpy()
            )
            del objective
        del design_matrix  # Free it before the next batch allocates its copy of the activations.
        means[columns] = centers + shifts
        shift_logits = (shifts * coefficients[columns, None, :hidden_size]).sum(axis=2)
        intercepts[columns] = coefficients[columns, hidden_size:] + shift_logits
    return ProbeBatch(means, coefficients[:, :hidden_size], intercepts, task_weights)


def resolve_device(name: str) -> torch.device:
    """Return the torch device for `name`. "mps" maps to the CPU, because MPS lacks the factorizations."""
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    device_type, _, device_index = str(name).partition(":")
    if device_type in ("cpu", "mps"):
        return torch.device("cpu")
    if (
        device_type != "cuda"
        or not (device_index or "0").isdecimal()
        or int(device_index or 0) >= torch.cuda.device_count()
    ):
        raise InputError(f'device: "{name}" is not available on this machine. Pass "auto" or "cpu".')
    return torch.device(name)


def _to_tensor(array: FloatArray | IntArray, torch_device: torch.device) -> Tensor:
    return torch.from_numpy(np.require(array, requirements=["C", "W"])).to(torch_device)


def compute_balanced_weights(
    positive_mask: BoolArray, weights: FloatArray, task_mask: FloatArray
) -> FloatArray:
    """Rescale `weights` [probe_count, row_count] so that both classes have equal totals within each task.

    The total weight of each task in `task_mask` [task_count, row_count] is unchanged.
    """
    class_weights = weights * positive_mask, weights * ~positive_mask
    class_totals = np.stack(
        [_sum_weights_by_task(weights_in_class, task_mask) for weights_in_class in class_weights]
    )
    single_class_task_mask = class_totals.any(axis=0) != class_totals.all(axis=0)
    missing_class_mask = single_class_task_mask.any(axis=1) | ~class_totals.any(axis=(0, 2))
    if missing_class_mask.any():
        location = f" in column {missing_class_mask.argmax()}" if len(missing_class_mask) > 1 else ""
        if len(task_mask) > 1:
            location += " for a task"
        raise InputError(
            f"labels: a probe requires both classes, but one has no rows{location}. Add rows with label 0 "
            "and label 1."
        )
    scales = class_totals.mean(axis=0) / np.where(class_totals > 0, class_totals, 1)
    factors = np.einsum("ckt,tn->ckn", scales, task_mask)
    return class_weights[0] * factors[0] + class_weights[1] * factors[1]


def _sum_weights_by_task(weights: FloatArray, task_mask: FloatArray) -> FloatArray:
    """Return the [probe_count, task_count] sums of `weights` [probe_count, row_count]."""
    # Avoid a BLAS matmul: NumPy's threads would then busy-wait on the cores that torch needs.
    return np.einsum("kn,tn->kt", weights, task_mask)


def _group_columns_by_total_weight(total_weights: FloatArray) -> Iterator[IntArray]:
    """Yield batches of column indices whose `total_weights` are similar enough to share a preconditioner."""
    buckets = np.floor(np.log(total_weights.max() / total_weights) / np.log(3))
    return (np.flatnonzero(buckets == bucket) for bucket in np.unique(buckets))


def _estimate_task_centers(activations: FloatArray, sample_weight: FloatArray) -> FloatArray:
    """Estimate the [task_count, hidden_size] task means from a subsample weighted by `sample_weight`.

    An approximation is sufficient: it only has to remove large offsets before the float32 matmuls.
    """
    centers = np.zeros((len(sample_weight), activations.shape[1]), np.result_type(activations, np.float32))
    for task, cumulative_weight in enumerate(np.cumsum(sample_weight, axis=1, dtype=np.float64)):
        if cumulative_weight[-1]:
            sample_indices = np.searchsorted(
                cumulative_weight,
                (np.arange(_CENTER_SAMPLE_SIZE) + 0.5) * cumulative_weight[-1] / _CENTER_SAMPLE_SIZE,
            )
            with np.errstate(invalid="ignore"):
                centers[task] = activations[sample_indices].mean(axis=0, dtype=np.float64)
    return centers


def _build_design_matrix(
    activations: FloatArray,
    row_indices: IntArray,
    centers: FloatArray,
    task_mask: FloatArray,
    sample_weight: FloatArray,
    torch_device: torch.device,
) -> tuple[Tensor, FloatArray, FloatArray]:
    """Build the design matrix from the centered `activations[row_indices]` and one indicator per task.

    Returns:
        The [row_count, hidden_size + task_count + padding] matrix, and the weighted means [probe_count,
        task_count, hidden_size] and mean squares [probe_count, hidden_size] of its features.
    """
    task_count, hidden_size = centers.shape
    design_matrix = allocate_aligned_matrix(len(row_indices), hidden_size + task_count, torch_device)
    indicators, center_tensor, weights = (
        _to_tensor(array, torch_device) for array in (task_mask, centers, sample_weight)
    )
    design_matrix[:, hidden_size : hidden_size + task_count] = indicators.T
    task_ids = _to_tensor(task_mask.argmax(axis=0), torch_device) if task_count > 1 else None
    square_sums = design_matrix.new_zeros(len(sample_weight), design_matrix.shape[1])
    chunk_size = max(1, (2**19 if design_matrix.is_cpu else 2**25) // hidden_size)
    for start in range(0, len(row_indices), chunk_size):
        chunk_slice = slice(start, start + chunk_size)
        row_indexer = chunk_slice if len(row_indices) == len(activations) else row_indices[chunk_slice]
        chunk = activations[row_indexer].astype(centers.dtype, copy=False)
        chunk_centers = center_tensor if task_ids is None else center_tensor[task_ids[chunk_slice]]
        torch.sub(
            _to_tensor(chunk, torch_device), chunk_centers, out=design_matrix[chunk_slice, :hidden_size]
        )
        square_sums += matmul(weights[:, chunk_slice], design_matrix[chunk_slice].square())
    sums = matmul((weights[:, None] * indicators).flatten(0, 1), design_matrix).unflatten(0, (-1, task_count))
    first_moments, second_moments = (
        moment.cpu().numpy().astype(np.float64) for moment in (sums, square_sums)
    )
    if not np.isfinite(second_moments).all():
        # Report the row with the largest magnitude. `argmax` treats NaN as the maximum.
        row = row_indices[np.maximum(activations.max(axis=1), -activations.min(axis=1))[row_indices].argmax()]
        raise InputError(
            f"activations: row {row} contains NaN, infinity or a value whose square overflows float32. "
            "Extract it again in float32 or bfloat16."
        )
    task_totals = second_moments[:, hidden_size : hidden_size + task_count]
    means = first_moments[..., :hidden_size] / np.where(task_totals > 0, task_totals, 1)[..., None]
    return design_matrix, means, second_moments[:, :hidden_size] / task_totals.sum(axis=1, keepdims=True)


def _compute_variances(
    centers: FloatArray, shifts: FloatArray, mean_squares: FloatArray, task_weights: FloatArray
) -> tuple[FloatArray, BoolArray]:
    """Return the feature variances, and a [probe_count] mask of the probes that need a separate batch.

    The variances are [probe_count, hidden_size], and are zero for constant features.
    """
    variances = np.maximum(mean_squares - (task_weights[..., None] * shifts**2).sum(axis=1), 0)
    magnitudes = (task_weights[..., None] * np.abs(centers + shifts)).sum(axis=1)
    noise_floor = (ROUNDING_TOLERANCE * magnitudes) ** 2
    # If a feature varies far less for one probe than for the batch, cancellation would corrupt its variance.
    pooled_mean_squares = mean_squares.mean(axis=0)
    separate_batch_mask = (
        (variances < 1e-3 * pooled_mean_squares) & (pooled_mean_squares > noise_floor)
    ).any(axis=1)
    # Rounding error scales with the whole activation vector, so variance in one near-zero feature is not
    # evidence of signal.
    signal_mask = variances.max(axis=1) > 4 * np.median(noise_floor, axis=1)
    return variances * (variances > noise_floor) * signal_mask[:, None], separate_batch_mask
