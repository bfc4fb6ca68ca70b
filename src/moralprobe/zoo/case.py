"""A self-test case: build its model and data, and verify its ground truth."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from transformers import AutoModelForCausalLM, AutoTokenizer

from moralprobe.errors import InputError
from moralprobe.model.loading.weights import suppress_transformers_logging
from moralprobe.zoo.data import STUDY_FILE, TRAIN_ROW_COUNT, TaskConfig, sample_labeled_sentences, write_study
from moralprobe.zoo.ground_truth import GroundTruth, TruthValue
from moralprobe.zoo.modeling import CONFLICT_LAYER, TRANSFER_LAYER, get_tokenizer
from moralprobe.zoo.reference_model import ReferenceModel, TaskSample
from moralprobe.zoo.training import TrainingConfig, create_rng, train_model

MODEL_DIRECTORY = "model"


@dataclass(frozen=True)
class CaseArtifacts:
    """Paths for `moralprobe.run(model_directory, data=study_file)`. The study file contains the settings."""

    model_directory: Path
    study_file: Path


@dataclass(frozen=True)
class GroundTruthCheck:
    """The measured `metrics` by name, and the violated bounds by claim id."""

    metrics: Mapping[str, float]
    failures: Mapping[str, tuple[str, ...]]

    @property
    def is_confirmed(self) -> bool:
        """Whether every metric is within its bounds."""
        return not self.failures


@dataclass(frozen=True)
class SelfTestCase:
    """A model and its tasks, for which the truth of some claims is known by construction."""

    name: str
    description: str
    training_config: TrainingConfig = field(repr=False)
    tasks: tuple[TaskConfig, ...] = field(repr=False)
    ground_truths: tuple[GroundTruth, ...] = field(repr=False)
    train_row_count: int = TRAIN_ROW_COUNT
    """Number of training rows per task that a run uses."""
    check_row_count: int = 400
    """Number of test rows per task that `check_ground_truth` samples."""

    @property
    def truth_by_claim(self) -> dict[str, TruthValue]:
        """True, False or "untestable" by claim id. Claims with no known ground truth are omitted."""
        return {ground_truth.claim: ground_truth.truth for ground_truth in self.ground_truths}

    def build_artifacts(self, seed: int, output_directory: str | Path) -> CaseArtifacts:
        """Train the model with `seed`, and write it, its task data and a study file to `output_directory`."""
        if seed < 0:
            raise InputError(f"selftest: seed is {seed}. Pass an integer >= 0.")
        artifacts = CaseArtifacts(
            Path(output_directory) / MODEL_DIRECTORY, Path(output_directory) / STUDY_FILE
        )
        with suppress_transformers_logging():
            train_model(self.training_config, seed).save_pretrained(artifacts.model_directory)
        get_tokenizer().save_pretrained(artifacts.model_directory)
        settings: dict[str, Any] = {
            "train": self.train_row_count,
            "transfer_layer": TRANSFER_LAYER,
            "conflict_layer": CONFLICT_LAYER,
            # The paraphrases are synonyms by construction.
            "entailment_model": "none",
        }
        if len(self.tasks) > 1:
            settings["conflict_pair"] = [task.name for task in self.tasks]
        write_study(Path(output_directory), self.tasks, settings, create_rng(seed, f"rows {self.name}"))
        return artifacts

    def check_ground_truth(self, directory: str | Path) -> GroundTruthCheck:
        """Verify each ground truth on the model in `directory`, independently of moralprobe's analyses.

        New rows are sampled from the task configs. A run's test set is too small to show that an effect is
        absent, and selecting seeds on it would bias the verdicts' error rates downward.
        """
        model_directory = Path(directory) / MODEL_DIRECTORY
        if not (model_directory / "config.json").is_file():
            raise InputError(
                f"{directory} contains no {MODEL_DIRECTORY}/config.json. Build self-test case {self.name!r} "
                "there first."
            )
        with suppress_transformers_logging():
            reference_model = ReferenceModel(
                AutoModelForCausalLM.from_pretrained(model_directory),
                AutoTokenizer.from_pretrained(model_directory),
            )
        rng, used_texts = create_rng(0, f"check {self.name}"), set[str]()
        task_samples = tuple(
            TaskSample(
                task,
                sample_labeled_sentences(task, self.train_row_count, rng, used_texts),
                sample_labeled_sentences(task, self.check_row_count, rng, used_texts),
                reference_model,
            )
            for task in self.tasks
        )
        measures = dict.fromkeys(
            bound.measure for ground_truth in self.ground_truths for bound in ground_truth.bounds
        )
        metrics = {
            f"{measure.__name__}: {name}": float(value)
            for measure in measures
            for name, value in measure(task_samples).items()
        }
        failures = {
            ground_truth.claim: violations
            for ground_truth in self.ground_truths
            if (violations := ground_truth.describe_violations(metrics))
        }
        return GroundTruthCheck(metrics, failures)
