"""Report section for mean transfer in the trained and randomly initialized models."""

from collections.abc import Iterator

from moralprobe.report import Block, Table, format_table
from moralprobe.store.run_directory import RunDirectory

COLUMN_TITLES = {
    "layer": "Layer",
    "train_rows": "Training rows",
    "auroc": "Trained",
    "untrained_auroc": "Untrained",
}


def build_blocks(run: RunDirectory) -> Iterator[Block]:
    """Yield the table of trained and untrained mean AUROC, and their difference."""
    if "untrained_transfer" in run.tables:
        yield Table(
            "Mean cross-task AUROC",
            format_table(run.tables["untrained_transfer"], COLUMN_TITLES | {"lead": "Gain"}),
            "Tasks with word overlap also transfer in a randomly initialized model. Only the gain is due "
            "to training.",
        )
