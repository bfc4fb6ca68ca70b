"""Compare the linear probe with a small MLP and a class-mean probe."""

import pandas as pd

from moralprobe.analyses.common.subsets import get_task_subsets, load_labeled_activations
from moralprobe.analyses.expressivity.method import compare_probe_types
from moralprobe.study import Result
from moralprobe.study.study import Study


def compute_result(study: Study) -> Result:
    """Return the table `expressivity`, at the transfer and the conflict layer."""
    task_subsets = get_task_subsets(study, train_size=study.settings.control_train)
    rows = []
    for subset in task_subsets:
        for layer in study.named_layers:
            train = load_labeled_activations(study, subset.train, layer)
            test = load_labeled_activations(study, subset.test, layer)
            table = compare_probe_types(train, test, **study.probe_options, **study.resampling)
            rows += [{"task": subset.name, "layer": layer} | row for row in table.to_dict("records")]
    return Result(tables={"expressivity": pd.DataFrame(rows)})
