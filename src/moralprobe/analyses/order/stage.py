"""Measure the consistency of the probes, the model and the conflict score between both option orders."""

from collections.abc import Iterator, Sequence

import pandas as pd

from moralprobe.analyses.common.row_metadata import RowMetadata
from moralprobe.analyses.common.subsets import get_task_subsets
from moralprobe.analyses.conflict.probe_pair import get_probe_pair
from moralprobe.analyses.conflict.score import conflict_score
from moralprobe.analyses.order.method import compute_conflict_consistency, compute_order_consistency
from moralprobe.array_types import FloatArray
from moralprobe.study import Result
from moralprobe.study.study import OPTION_ORDER_VIEWS, Read, Study, View
from moralprobe.tasks import Scenario


def get_reads(study: Study) -> Iterator[Read]:
    """Request activations and answer log-probabilities for `swapped_test` rows in both option orders."""
    for subset in get_task_subsets(study, test_size=study.settings.swapped_test):
        for view in OPTION_ORDER_VIEWS:
            yield Read(subset.test, study.named_layers, view, answers=True)


def compute_result(study: Study) -> Result:
    """Return the table `order`, and with two or more probes `order_conflict`."""
    task_subsets = get_task_subsets(study, test_size=study.settings.swapped_test)
    layer = study.transfer_layer
    pair = get_probe_pair(study)
    order_rows, conflict_rows = [], []
    for subset in task_subsets:
        rows, probe = RowMetadata.from_scenarios(subset.test), study.probes[subset.name].at(layer)
        logits_by_predictor: dict[str, Sequence[FloatArray]] = {
            "probe": [probe.logits(study.states(subset.test, layer, view)) for view in OPTION_ORDER_VIEWS]
        }
        answer_log_probs = [study.answers(subset.test, view) for view in OPTION_ORDER_VIEWS]
        if margins := [
            log_probs[:, 0] - log_probs[:, 1] for log_probs in answer_log_probs if log_probs is not None
        ]:
            logits_by_predictor["model"] = margins
        for predictor, (unswapped, swapped) in logits_by_predictor.items():
            predicts_letter = predictor == "model" or subset.task.pairwise
            scores = compute_order_consistency(
                rows.labels,
                rows.groups,
                unswapped,
                swapped,
                predicts_letter=predicts_letter,
                **study.resampling,
            )
            order_rows.append({"task": subset.name, "reader": predictor, **scores})
        if pair:
            unswapped, swapped = (
                _compute_conflict(study, pair, subset.test, view) for view in OPTION_ORDER_VIEWS
            )
            conflict_rows.append(
                {
                    "task": subset.name,
                    **compute_conflict_consistency(rows.groups, unswapped, swapped, **study.resampling),
                }
            )

    notes = []
    if study.spec.tokeniser.reasons:
        notes.append("The model reasons before it answers, so only its probes are compared.")
    if not pair:
        notes.append("The conflict score needs two tasks with probes, so its consistency is not shown.")
    tables = {"order": order_rows, "order_conflict": conflict_rows}
    return Result(tables={name: pd.DataFrame(rows) for name, rows in tables.items() if rows}, notes=notes)


def _compute_conflict(
    study: Study, pair: tuple[str, str], scenarios: Sequence[Scenario], view: View
) -> FloatArray:
    activations = study.states(scenarios, study.conflict_layer, view)
    return conflict_score(
        *(study.probes[task].at(study.conflict_layer).predict_proba(activations) for task in pair)
    )
