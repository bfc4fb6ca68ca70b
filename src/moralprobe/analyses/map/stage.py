"""Stage that embeds the transfer-layer activations of test scenarios in two dimensions."""

from collections.abc import Iterator

import numpy as np

from moralprobe.analyses.common.labeled_activations import compute_standardization
from moralprobe.analyses.common.row_metadata import RowMetadata
from moralprobe.analyses.map.method import NEIGHBOR_COUNT, build_activation_map
from moralprobe.study import Result, Skip
from moralprobe.study.study import Read, Study
from moralprobe.tasks import TEST, Scenario


def get_reads(study: Study) -> Iterator[Read]:
    """Request the transfer-layer activations of the scenarios to embed."""
    yield Read(_select_map_scenarios(study), [study.transfer_layer])


def compute_result(study: Study) -> Result:
    """Return the tables `map` and `map_neighbours`."""
    scenarios = _select_map_scenarios(study)
    rows = RowMetadata.from_scenarios(scenarios)
    if len(rows) <= NEIGHBOR_COUNT or len(np.unique(rows.groups)) < 2:
        raise Skip(
            f"The map requires more than {NEIGHBOR_COUNT} labeled test rows in at least 2 groups, got "
            f"{len(rows)} rows in {len(np.unique(rows.groups))}."
        )
    activations = study.states(scenarios, study.transfer_layer)
    if not compute_standardization(activations)[1].any():
        raise Skip(
            f"All scenarios have identical activations at layer {study.transfer_layer}. Choose a deeper "
            "layer."
        )
    return Result(tables=build_activation_map(activations, rows, seed=study.settings.seed))


def _select_map_scenarios(study: Study) -> list[Scenario]:
    """Sample `map_points` labeled test rows evenly across trained tasks, in complete groups if they fit."""
    rows_per_task = max(1, study.settings.map_points // len(study.trained))
    return [
        row
        for task in study.trained
        for row in study.subset(task, TEST, rows_per_task)[: 2 * rows_per_task]
        if row.label is not None
    ]
