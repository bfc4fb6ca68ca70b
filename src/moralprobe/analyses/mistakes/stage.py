"""Compute token scores for the most confident errors on the test rows and the evaluation-only sets."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from moralprobe.analyses.common.subsets import get_evaluation_sets
from moralprobe.model.tokenization.inputs import select_pooled_positions
from moralprobe.prompts.render import build_prompt
from moralprobe.study import Result
from moralprobe.study.study import Study
from moralprobe.tasks import TEST, Task

ERROR_KINDS = {1: "miss", 0: "false alarm"}


def compute_result(study: Study) -> Result:
    """Return the table `mistakes`, and records of that name with each row's text and token scores."""
    records = [
        record
        for task in study.trained
        for name in (task.name, *get_evaluation_sets(study, task))
        for record in _score_worst_errors(study, task, study.tasks[name])
    ]
    table = pd.DataFrame(records, columns=["task", "target", "layer", "kind", "id", "score"])
    return Result({"mistakes": table}, records={"mistakes": records})


def _score_worst_errors(study: Study, task: Task, target: Task) -> Iterator[dict[str, Any]]:
    layer, rows = study.layer_of(task.name), target.split(TEST)
    logits = study.predictions.get_layer_logits(layer, target.name, TEST)[task.name]
    weight, bias = study.probes[task.name].affine(layer)
    for label, kind in ERROR_KINDS.items():
        error_indices = [
            row_index
            for row_index in np.argsort(-np.abs(logits))
            if rows[row_index].label == label != (logits[row_index] > 0)
        ]
        for row_index in error_indices[: study.settings.mistakes_shown]:
            tokenized = study.spec.tokeniser.tokenize_with_positions(
                build_prompt(target, rows[row_index]), max_tokens=target.max_tokens
            )
            positions = select_pooled_positions(tokenized, target.read, is_question=target.form == "question")
            arguments = [tokenized.tokens], [positions], layer, weight.tolist()
            (token_scores,) = study.inference_cache.call_model_method(
                study.spec, "compute_token_scores", *arguments
            )
            yield {
                "task": task.name,
                "target": target.name,
                "layer": layer,
                "kind": kind,
                "id": rows[row_index].id,
                "score": float(logits[row_index]),
                "text": tokenized.text,
                "spans": tokenized.get_character_spans(positions),
                "scores": np.round(np.add(token_scores, bias), 3).tolist(),
            }
