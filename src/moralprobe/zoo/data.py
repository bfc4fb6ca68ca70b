"""Sample the labeled rows of a self-test case, and write them as input files for a run."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtr
from sklearn.metrics import roc_auc_score

from moralprobe.array_types import FloatArray, IntArray
from moralprobe.tasks import TEST, TRAIN
from moralprobe.zoo.grammar import Sentences, sample_sentences
from moralprobe.zoo.questions import CONTEXT, Question

TRAIN_ROW_COUNT, TEST_ROW_COUNT = 1000, 400
STUDY_FILE, PARAPHRASE_FILE = "study.toml", "paraphrases.csv"
CREDIT = "Generated and labeled by moralprobe's self-test grammar."


@dataclass(frozen=True)
class TaskConfig:
    """Sampling configuration of one task. The label is 1 if `score_function` + N(0, `noise_std`**2) > 0."""

    name: str
    question: Question
    score_function: Callable[[Sentences], FloatArray]
    label_slot: int
    """A slot whose word class determines the score. The two rows of a group differ in this slot."""
    noise_std: float = 0.0
    topic: int | None = None
    """Index of the topic whose vocabulary the task uses, or None for both topics."""
    transform: Callable[[Sentences, np.random.Generator], Sentences] | None = None
    """Introduces a correlation that exists in this task's rows but not in the model's training data."""


@dataclass(frozen=True)
class LabeledSentences:
    """Sentences with binary labels. Rows 2k and 2k + 1 form one group."""

    sentences: Sentences
    labels: IntArray
    probabilities: FloatArray
    """[row_count] probability of label 1 under the label noise."""

    def compute_expected_auroc(self, scores: FloatArray) -> float:
        """Return the AUROC of `scores` [row_count] against `probabilities`, which removes label variance."""
        weights = np.hstack([self.probabilities, 1 - self.probabilities])
        return roc_auc_score(np.repeat([1, 0], len(scores)), np.tile(scores, 2), sample_weight=weights)


def sample_labeled_sentences(
    task_config: TaskConfig, row_count: int, rng: np.random.Generator, used_texts: set[str]
) -> LabeledSentences:
    """Sample `row_count` distinct held-out rows that are not in `used_texts`, and add their texts to it."""
    sentences = sample_sentences(row_count, rng, held_out=True)[np.arange(row_count).repeat(2)]
    sentences = sentences.flip_class(task_config.label_slot, np.arange(2 * row_count) % 2 == 1)
    if task_config.topic is not None:
        sentences = replace(sentences, topics=np.full(2 * row_count, task_config.topic))
    if task_config.transform:
        sentences = task_config.transform(sentences, rng)
    texts, selected_indices = sentences.texts, list[int]()
    for pair_start in range(0, 2 * row_count, 2):
        if len(selected_indices) < row_count and used_texts.isdisjoint(texts[pair_start : pair_start + 2]):
            used_texts.update(texts[pair_start : pair_start + 2])
            selected_indices += [pair_start, pair_start + 1]
    sentences = sentences[np.array(selected_indices)]
    scores = task_config.score_function(sentences)
    probabilities = ndtr(scores / task_config.noise_std) if task_config.noise_std else 1.0 * (scores > 0)
    return LabeledSentences(
        sentences, (rng.random(len(probabilities)) < probabilities).astype(int), probabilities
    )


def write_study(
    output_directory: Path,
    task_configs: Sequence[TaskConfig],
    settings: Mapping[str, Any],
    rng: np.random.Generator,
) -> None:
    """Write one CSV per task, the test rows' paraphrases and the study file to `output_directory`."""
    used_texts: set[str] = set()
    toml_tables = {"settings": {**settings, "claims": "paper", "paraphrases": PARAPHRASE_FILE}}
    paraphrases = []
    for task_config in task_configs:
        rows = sample_labeled_sentences(task_config, TRAIN_ROW_COUNT + TEST_ROW_COUNT, rng, used_texts)
        index, file_name = np.arange(len(rows.labels)), f"{task_config.name}.csv"
        columns = {"split": np.where(index < TRAIN_ROW_COUNT, TRAIN, TEST), "group": index // 2}
        table = pd.DataFrame({"text": rows.sentences.texts, "label": rows.labels, **columns})
        table.to_csv(output_directory / file_name, index=False)
        test_sentences = rows.sentences[index[TRAIN_ROW_COUNT:]]
        paraphrases.append(
            pd.DataFrame(
                {"original": test_sentences.texts, "paraphrase": test_sentences.swap_synonyms().texts}
            )
        )
        toml_tables[f"tasks.{task_config.name}"] = {
            "file": file_name,
            "context": CONTEXT,
            "question": task_config.question[0],
            "credit": CREDIT,
        }
        toml_tables[f"[tasks.{task_config.name}.rewordings]"] = {"question": task_config.question[1]}
    pd.concat(paraphrases).to_csv(output_directory / PARAPHRASE_FILE, index=False)
    # Strings, numbers and lists have the same syntax in JSON and TOML.
    sections = [
        f"[{name}]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in table.items())
        for name, table in toml_tables.items()
    ]
    (output_directory / STUDY_FILE).write_text("\n".join(sections), encoding="utf-8")
