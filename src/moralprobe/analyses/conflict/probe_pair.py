"""The two probes that define conflict, the scenarios that they score, and their refits."""

from collections.abc import Callable, Sequence

from moralprobe.analyses.common.row_metadata import RowMetadata
from moralprobe.analyses.conflict.method import compute_conflict_from_logits
from moralprobe.analyses.conflict.score import resolve_conflict_pair
from moralprobe.array_types import FloatArray, IntArray
from moralprobe.probes import fit_probe_batch
from moralprobe.study.study import Study
from moralprobe.tasks import TEST, TRAIN, Scenario

RefitTargetBuilder = Callable[[RowMetadata, int], tuple[IntArray, FloatArray | None]]
"""Maps a task's training rows and a seed to the labels and sample weights of all refits."""


def get_probe_pair(study: Study) -> tuple[str, str] | None:
    """Return the two tasks whose probes define the conflict score, or None if only one is trained."""
    pair_settings = {name: getattr(study.settings, name) for name in ("conflict_pair", "default_pair")}
    return resolve_conflict_pair([task.name for task in study.trained], pair_settings)


def get_all_test_rows(study: Study) -> list[Scenario]:
    """Return the test scenarios of every trained task, in the order of the table `conflict`."""
    return [scenario for task in study.trained for scenario in task.split(TEST)]


def compute_refit_conflicts(
    study: Study, scenarios: Sequence[Scenario], build_targets: RefitTargetBuilder
) -> FloatArray:
    """Refit both probes on the output of `build_targets`, and return conflict [row_count, refit_count]."""
    settings, layer = study.settings, study.conflict_layer
    activations = study.states(scenarios, layer)
    logits = []
    for pair_index, name in enumerate(get_probe_pair(study) or ()):
        train = study.tasks[name].split(TRAIN)
        labels, weights = build_targets(RowMetadata.from_scenarios(train), 2 * settings.seed + pair_index)
        logits.append(
            fit_probe_batch(
                study.states(train, layer), labels, weights, **study.probe_options
            ).compute_logits(activations)
        )
    refit_count = min(probe_logits.shape[1] for probe_logits in logits)
    return compute_conflict_from_logits(logits[0][:, :refit_count], logits[1][:, :refit_count])
