"""The stored logits of every probe on every evaluation row, at every layer."""

from dataclasses import dataclass

import numpy as np

from moralprobe.array_types import BoolArray, FloatArray
from moralprobe.store.run_directory import RunDirectory


@dataclass(frozen=True)
class ProbePredictions:
    """The logits saved in a run. `sources` are the tasks that have probes; rows are in scenario order."""

    sources: list[str]
    layers: list[int]
    arrays: dict[str, np.ndarray]

    @classmethod
    def from_run(cls, run: RunDirectory) -> "ProbePredictions":
        """Load the logits that the stage `probes` saved in `run`."""
        sources = [task.name for task in run.tasks if task.trainable]
        return cls(sources, run.manifest.layers.sweep, run.read_arrays("probes"))

    def get_logits(self, target: str, split: str) -> FloatArray:
        """Return the logits [layer_count, probe_count, row_count] on a non-training `split` of `target`."""
        return self.arrays[f"{target}/{split}"]

    def get_layer_logits(self, layer: int, target: str, split: str) -> dict[str, FloatArray]:
        """Return the logits [row_count] on `split` of `target` at `layer`, by source task."""
        return dict(zip(self.sources, self.get_logits(target, split)[self.layers.index(layer)], strict=True))

    def compute_centering_offsets(self, target: str) -> FloatArray:
        """Return the logit offsets [layer_count, probe_count] that mean-center the trained task `target`.

        A probe is linear, so translating the target's training mean to the source's adds a constant to every
        logit.
        """
        source_means = [self.arrays[f"{source}/mean"][:, index] for index, source in enumerate(self.sources)]
        return np.stack(source_means, axis=1) - self.arrays[f"{target}/mean"]

    def get_holdout_logits(self, task: str) -> tuple[BoolArray, FloatArray]:
        """Return the holdout mask over the training rows of `task`, and the logits on those rows.

        The logits are [layer_count, row_count], from probes that were fitted without the held-out rows.
        """
        return self.arrays[f"{task}/held"], self.arrays[f"{task}/holdout"]
