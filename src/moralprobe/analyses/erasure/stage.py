"""Stage that erases each task's label from the activations and refits every task's probe."""

import pandas as pd

from moralprobe.analyses.common.labeled_activations import LabeledActivations
from moralprobe.analyses.common.subsets import TaskSubset, get_task_subsets, load_labeled_activations
from moralprobe.analyses.erasure.method import evaluate_erasure, fit_half_erasers
from moralprobe.study import Result, Skip
from moralprobe.study.study import Study


def compute_result(study: Study) -> Result:
    """Return the table `erasure`, at the transfer layer."""
    seed, layer = study.settings.seed, study.transfer_layer
    candidates = get_task_subsets(study, train_size=study.settings.control_train)
    first_half_masks = {
        subset.name: half_mask
        for subset in candidates
        if (half_mask := subset.split_train_groups_in_half(seed)) is not None
    }
    task_subsets = [subset for subset in candidates if subset.name in first_half_masks]
    if len(task_subsets) < 2:
        raise Skip(
            "Erasure requires two or more tasks with both classes in each half of their training rows, "
            f"got {len(task_subsets)}."
        )
    notes = [
        f"{subset.name} is excluded: one class has too few groups to appear in both training halves."
        for subset in candidates
        if subset.name not in first_half_masks
    ]

    def load_halves(subset: TaskSubset) -> tuple[LabeledActivations, LabeledActivations]:
        train = load_labeled_activations(study, subset.train, layer)
        return train[first_half_masks[subset.name]], train[~first_half_masks[subset.name]]

    erasers_by_task = {
        subset.name: fit_half_erasers(load_halves(subset), seed=seed) for subset in task_subsets
    }
    rows = []
    for subset in task_subsets:
        table = evaluate_erasure(
            erasers_by_task,
            load_halves(subset),
            load_labeled_activations(study, subset.test, layer),
            **study.probe_options,
            **study.resampling,
        )
        rows += [{"target": subset.name, "layer": layer} | row for row in table.to_dict("records")]
    return Result(tables={"erasure": pd.DataFrame(rows)}, notes=notes)
