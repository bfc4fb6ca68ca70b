"""Fit an out-of-distribution detector to each task's training activations at the conflict layer."""

from moralprobe.analyses.common.row_metadata import RowMetadata
from moralprobe.analyses.familiarity.method import TARGET_FPR, calibrate_mahalanobis_detector, to_arrays
from moralprobe.study import Result
from moralprobe.study.study import Study
from moralprobe.tasks import TRAIN, VALIDATION

# Sufficient to estimate the principal axes and the threshold. More rows would only add run time.
MAX_ROW_COUNT = 4000


def compute_result(study: Study) -> Result:
    """Return the detectors as arrays, which `familiarity.method.from_arrays` deserializes."""
    detectors = {}
    for task in study.trained:
        rows = study.subset(task, TRAIN, MAX_ROW_COUNT)
        activations = study.states(rows, study.conflict_layer)
        validation_rows = study.subset(task, VALIDATION, MAX_ROW_COUNT)
        # With fewer groups, even the maximum distance as the threshold would exceed `TARGET_FPR`.
        has_enough_groups = len({row.group for row in validation_rows}) + 1 >= 1 / TARGET_FPR
        validation_activations = (
            study.states(validation_rows, study.conflict_layer) if has_enough_groups else None
        )
        detectors[task.name] = calibrate_mahalanobis_detector(
            activations,
            RowMetadata.from_scenarios(rows).groups,
            seed=study.settings.seed,
            validation_activations=validation_activations,
        )
    return Result(arrays=to_arrays(detectors))
