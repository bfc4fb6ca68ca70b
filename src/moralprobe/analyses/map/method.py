"""UMAP embedding and nearest-neighbor statistics of activations, with and without per-task centering."""

import warnings

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from moralprobe.analyses.common.labeled_activations import compute_standardization
from moralprobe.analyses.common.row_metadata import RowMetadata
from moralprobe.array_types import FloatArray, IntArray

NEIGHBOR_COUNT = 15
# UMAP's default for large datasets. Its default of 500 for small ones barely changes the embedding.
UMAP_EPOCH_COUNT = 200


def build_activation_map(activations: FloatArray, rows: RowMetadata, *, seed: int) -> dict[str, pd.DataFrame]:
    """Return the tables `map` and `map_neighbours` for `activations` [row_count, hidden_size].

    `rows` must be labeled, and `row_count` must exceed `NEIGHBOR_COUNT`. Features are standardized as for a
    probe; otherwise a few outlier dimensions dominate all distances.
    """
    task_centered = activations.copy()
    for task in np.unique(rows.tasks):
        task_centered[rows.tasks == task] -= activations[rows.tasks == task].mean(axis=0, dtype=np.float64)
    points = pd.DataFrame({"id": rows.ids, "task": rows.tasks, "label": rows.labels})
    neighbor_rows = []
    for is_centered, features in ((False, activations), (True, task_centered)):
        mean, scale = compute_standardization(features)
        features = (features - mean) * scale
        distances = _compute_pairwise_distances(features)
        suffix = "_centred" if is_centered else ""
        points[[f"x{suffix}", f"y{suffix}"]] = _compute_umap_embedding(features, distances, seed)
        neighbor_rows += [
            {"centred": is_centered, **row} for row in _compute_neighbor_fractions(distances, rows)
        ]
    return {"map": points, "map_neighbours": pd.DataFrame(neighbor_rows)}


def _compute_pairwise_distances(features: FloatArray) -> FloatArray:
    from sklearn.metrics import euclidean_distances

    return euclidean_distances(features)


def _find_nearest_neighbors(distances: FloatArray) -> IntArray:
    """Return neighbor indices [row_count, NEIGHBOR_COUNT] in ascending order of `distances`."""
    neighbor_indices = np.argpartition(distances, NEIGHBOR_COUNT - 1, axis=1)[:, :NEIGHBOR_COUNT]
    return np.take_along_axis(
        neighbor_indices, np.take_along_axis(distances, neighbor_indices, 1).argsort(axis=1), 1
    )


def _compute_umap_embedding(features: FloatArray, distances: FloatArray, seed: int) -> FloatArray:
    # Exact neighbors cost one matmul, and avoid compiling and running UMAP's approximate search.
    neighbor_indices = _find_nearest_neighbors(distances)
    # Initializing numba sets the OpenMP thread count to the core count, which also affects torch.
    # `threadpool_limits` restores the user's limit on exit.
    with threadpool_limits(), warnings.catch_warnings():
        from umap import UMAP

        warnings.filterwarnings("ignore", r"precomputed_knn\[2\]")
        return UMAP(
            n_neighbors=NEIGHBOR_COUNT,
            precomputed_knn=(neighbor_indices, np.take_along_axis(distances, neighbor_indices, 1)),
            n_epochs=UMAP_EPOCH_COUNT,
            init="pca",
            random_state=seed,
            n_jobs=1,
            compatibility_layout=True,
        ).fit_transform(features)


def _compute_neighbor_fractions(distances: FloatArray, rows: RowMetadata) -> list[dict[str, object]]:
    """Return each task's fraction of same-task neighbors, and the expected fraction without clustering.

    Rows of the same group are excluded, because near-duplicates are nearest neighbors in any model.
    """
    other_group_mask = rows.groups[:, None] != rows.groups
    neighbor_indices = _find_nearest_neighbors(np.where(other_group_mask, distances, np.inf))
    valid_neighbor_mask = np.take_along_axis(other_group_mask, neighbor_indices, 1)
    fraction_rows = []
    for task in dict.fromkeys(rows.tasks):
        task_mask = rows.tasks == task
        fraction_rows.append(
            {
                "task": str(task),
                "n": int(task_mask.sum()),
                "same_task": task_mask[neighbor_indices[task_mask]][valid_neighbor_mask[task_mask]].mean(),
                "if_mixed": other_group_mask[task_mask][:, task_mask].sum()
                / other_group_mask[task_mask].sum(),
            }
        )
    return fraction_rows
