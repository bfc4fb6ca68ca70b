"""The accuracy of the probes and of the model on a task's labeled test rows."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from moralprobe.analyses.common.entropy import compute_noise_free_entropy
from moralprobe.analyses.common.row_metadata import RowMetadata
from moralprobe.analyses.outside.method import build_accuracy_rows
from moralprobe.study.study import Study
from moralprobe.tasks import TEST, Scenario, Task


def get_labeled_test_rows(task: Task) -> list[Scenario]:
    """Return the test rows of `task` that have a label."""
    return [scenario for scenario in task.split(TEST) if scenario.label is not None]


def evaluate_predictors(study: Study, task: Task, probe_names: Iterable[str]) -> list[dict[str, Any]]:
    """Return accuracy rows on `task` for the model and for each of `probe_names` at the transfer layer."""
    if not (scenarios := get_labeled_test_rows(task)):
        return []
    labeled_mask = np.array([scenario.label is not None for scenario in task.split(TEST)])
    logits = study.predictions.get_layer_logits(study.transfer_layer, task.name, TEST)
    answer_log_probs = study.answers(scenarios)
    return build_accuracy_rows(
        RowMetadata.from_scenarios(scenarios),
        {name: logits[name][labeled_mask] for name in probe_names},
        None if answer_log_probs is None else compute_noise_free_entropy(answer_log_probs),
        **study.resampling,
    )
