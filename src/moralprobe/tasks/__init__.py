"""Load, split, sample and audit tasks and their scenarios."""

from moralprobe.tasks.audit import audit_tasks
from moralprobe.tasks.column_options import ColumnOptions
from moralprobe.tasks.dataset_registry import DatasetRegistry
from moralprobe.tasks.load import Data, load_tasks
from moralprobe.tasks.sampling import sample_groups, sample_task, sample_tasks
from moralprobe.tasks.serialization import (
    collect_task_notes,
    compute_task_fingerprint,
    deserialize_scenario,
    deserialize_task,
    serialize_scenario,
    serialize_task,
)
from moralprobe.tasks.spec import read_toml
from moralprobe.tasks.task import HARD, SPLITS, TEST, TRAIN, VALIDATION, Scenario, Task, Template
from moralprobe.tasks.unlabeled_inputs import read_paraphrases, stream_rows
