"""Lookup of the probes and the selected layers in the stage records, independent of analysis names."""

from collections.abc import Mapping

from moralprobe.store.manifest import StageRecord
from moralprobe.store.run_directory import RunDirectory

PROBES_FILE = "probes.safetensors"


def find_probe_stage(stages: Mapping[str, StageRecord]) -> str | None:
    """Return the name of the stage that stored the probes, or None if `stages` has none."""
    return next((name for name, stage in stages.items() if PROBES_FILE in stage["files"]), None)


def read_selected_layers(run: RunDirectory) -> dict[str, int]:
    """Return each task's layer from the first stage that has a `layer_table`, or {} if none has."""
    for stage in run.stages.values():
        if table_name := stage.get("layer_table"):
            layers = run.tables[table_name].groupby("task", sort=False)["layer"].first()
            return {str(task): int(layer) for task, layer in layers.items()}
    return {}
