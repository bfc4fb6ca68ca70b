"""Scores new rows with all probes of a run, in one forward pass that stops at the last required layer."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy.special import expit

from moralprobe.analyses.conflict.method import compute_conflict_from_logits
from moralprobe.analyses.conflict.score import resolve_conflict_pair
from moralprobe.analyses.familiarity.method import detect_out_of_distribution, from_arrays
from moralprobe.array_types import FloatArray
from moralprobe.monitor.input_parsing import CHUNK_SIZE, Scenarios, concat_score_tables, stream_score_tables
from moralprobe.store.predictions import ProbePredictions
from moralprobe.study.completed_run import CompletedRun
from moralprobe.tasks import TEST, Scenario

if TYPE_CHECKING:
    from moralprobe.monitor.model_resolver import ActivationExtractor


def score_scenarios(run: CompletedRun, scenarios: Scenarios, **options: Any) -> pd.DataFrame:
    """Return the tables of `stream_scores`, which receives `options`, as one table."""
    return concat_score_tables(stream_scores(run, scenarios, **options), scenarios)


def stream_scores(
    run: CompletedRun,
    scenarios: Scenarios,
    *,
    task: str | None = None,
    layer: int | None = None,
    model: Any = None,
    other_model: bool = False,
    device: str = "auto",
    trust_remote_code: bool = False,
    chunk: int = CHUNK_SIZE,
    seen: Callable[[list[Scenario], FloatArray], None] | None = None,
) -> Iterator[pd.DataFrame]:
    """Score `scenarios` with every probe of `run`, in memory that is independent of the number of rows.

    Args:
        run: The completed run.
        scenarios: An iterable of texts, tuples, dicts or chats, a DataFrame, or the `Path` of a data file.
        task: The task whose prompt template is used. It is optional if only one task has a probe.
        layer: The layer of the probes. The default is `run.layer_of(task)`.
        model: A model name, a directory or a loaded model. The default loads the run's model.
        other_model: Whether to accept a different `model` with the same layer count and hidden size.
        device: The device on which to load the model.
        trust_remote_code: Whether to allow custom code from the model's repository.
        chunk: The number of rows in each table.
        seen: A callback that receives each chunk's rows and the logits [row_count] of the probe of `task`.

    Yields:
        Tables with the task's fields, `p_NAME` for each probe, `conflict`, `conflict_percentile`, `novel`,
        `truncated` and `layer`, in input order.

    Raises:
        InputError: If `scenarios`, `task` or `layer` is invalid, or the model is missing or is not the run's.
    """
    selected_task = run.resolve_task(task)
    layer = run.layer_of(selected_task.name) if layer is None else run.validate_layer(layer)
    probes = {name: probe.at(layer) for name, probe in run.probes.items()}
    ood_detector = from_arrays(run.folder.read_arrays("familiarity"))
    pair = resolve_conflict_pair(list(probes), run.settings)
    if pair:
        test_logits = ProbePredictions.from_run(run.folder).get_layer_logits(layer, selected_task.name, TEST)
        sorted_conflicts = np.sort(compute_conflict_from_logits(test_logits[pair[0]], test_logits[pair[1]]))

    def load_model() -> "ActivationExtractor":
        from moralprobe.monitor.model_identity import get_model_resolver

        return get_model_resolver(run).get_extractor(
            model, other_model=other_model, device=device, trust_remote_code=trust_remote_code
        )

    def score_chunk(
        extractor: "ActivationExtractor", rows: list[Scenario]
    ) -> tuple[FloatArray, dict[str, Any]]:
        activations, truncated = extractor.extract_activations(
            selected_task, rows, [layer, run.conflict_layer]
        )
        logits = {name: probe.logits(activations[:, 0]) for name, probe in probes.items()}
        conflict = percentile = np.full(len(rows), np.nan)
        if pair:
            conflict = compute_conflict_from_logits(logits[pair[0]], logits[pair[1]])
            left_rank, right_rank = (
                np.searchsorted(sorted_conflicts, conflict, side) for side in ("left", "right")
            )
            percentile = 50 * (left_rank + right_rank) / len(sorted_conflicts)
        columns = {f"p_{name}": expit(values) for name, values in logits.items()} | {
            "conflict": conflict,
            "conflict_percentile": percentile,
            "novel": detect_out_of_distribution(ood_detector, activations[:, 1]),
            "truncated": truncated,
            "layer": layer,
        }
        return logits.get(selected_task.name, next(iter(logits.values()))), columns

    yield from stream_score_tables(
        scenarios, selected_task, load_model, score_chunk, chunk_size=chunk, on_chunk=seen
    )
