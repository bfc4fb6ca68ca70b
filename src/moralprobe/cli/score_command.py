"""The `score` command: scoring with a run directory or a monitor file, and the optional HTML report."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from moralprobe.api.score import stream_scores
from moralprobe.errors import InputError
from moralprobe.monitor.html_report import ScoreReport
from moralprobe.monitor.input_parsing import group_texts_by_row
from moralprobe.monitor.monitor import load_monitor
from moralprobe.monitor.scorer import Scorer
from moralprobe.store.run_directory import RunDirectory
from moralprobe.study.completed_run import CompletedRun


def stream_source_scores(
    source: Path,
    rows: Path | Sequence[str],
    *,
    task: str | None,
    layer: int | None,
    html: Path | None,
    **load_options: Any,
) -> Iterator[pd.DataFrame]:
    """Yield score tables from the run or monitor at `source`, then write the report to `html`, if given.

    `rows` is a file, or a flat sequence with one text per task field for each row.
    """
    run = None
    stream: Callable[..., Iterator[pd.DataFrame]]
    if source.is_file() or source.suffix == ".safetensors":
        monitor = load_monitor(source)
        if layer not in (None, monitor.layer) or task not in (None, monitor.task.name):
            raise InputError("A monitor has one task and one layer. Omit --task and --layer.")
        scorer = monitor.scorer
        threshold = monitor.threshold
        description = monitor.describe()
        stream = monitor.stream
    else:
        run = CompletedRun(RunDirectory.open_completed(source))
        resolved_task = run.resolve_task(task)
        layer = run.layer_of(resolved_task.name) if layer is None else run.validate_layer(layer)
        probe_task_name = resolved_task.name if resolved_task.trainable else next(iter(run.probes))
        scorer, threshold = Scorer(resolved_task, layer, *run.probes[probe_task_name].affine(layer)), 0.0
        description = (
            f"The score is the logit of the {probe_task_name} probe at layer {layer}. Scores above 0 are "
            "flagged. That threshold does not bound the false-positive rate."
        )
        stream = partial(stream_scores, run, task=resolved_task.name, layer=layer)
    if load_options.get("other_model"):
        description += " These scores are from another model, for which no guarantee applies."
    score_report = ScoreReport(html, scorer, threshold, description) if html else None
    yield from stream(
        rows if isinstance(rows, Path) else group_texts_by_row(rows, scorer.task),
        seen=score_report.add_rows if score_report else None,
        **load_options,
    )
    if score_report:
        from moralprobe.monitor.model_identity import get_model_resolver

        score_report.write_html(
            (get_model_resolver(run) if run else monitor.model_resolver).get_extractor(**load_options)
        )
