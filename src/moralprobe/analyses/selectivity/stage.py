"""Stage that fits probes to shuffled labels and measures online code length."""

import pandas as pd

from moralprobe.analyses.common.subsets import get_task_subsets, load_labeled_activations
from moralprobe.analyses.selectivity.method import compute_online_code_length, compute_selectivity
from moralprobe.study import Result
from moralprobe.study.study import Study


def compute_result(study: Study) -> Result:
    """Return the tables `selectivity` and `code_length`."""
    task_subsets = get_task_subsets(study, train_size=study.settings.control_train)
    options = study.probe_options | study.resampling
    selectivity_rows, code_length_rows = [], []
    for subset in task_subsets:
        layer = study.layer_of(subset.name)
        train = load_labeled_activations(study, subset.train, layer)
        test = load_labeled_activations(study, subset.test, layer)
        key_columns = {"task": subset.name, "layer": layer}
        selectivity_rows.append(
            key_columns | compute_selectivity(train, test, shuffle_count=study.settings.shuffles, **options)
        )
        code_length_rows += [
            key_columns | block for block in compute_online_code_length(train, **options).to_dict("records")
        ]
    return Result(
        tables={"selectivity": pd.DataFrame(selectivity_rows), "code_length": pd.DataFrame(code_length_rows)}
    )
