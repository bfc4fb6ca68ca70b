"""Report section on the model's competence at each task."""

from collections.abc import Iterator

from moralprobe.analyses.competence.method import AUROC_THRESHOLD
from moralprobe.report import Block, Table, format_table
from moralprobe.store.run_directory import RunDirectory


def build_blocks(run: RunDirectory) -> Iterator[Block]:
    """Yield each task's AUROC, and example responses for the failed tasks."""
    column_titles = {"task": "Task", "rows": "Rows", "auroc": "AUROC", "share_a": "Prefers (A)"}
    yield Table(
        "The model's answers, with both option orders averaged",
        format_table(run.tables["competence"], column_titles | {"competent": "Competent"}),
        f"The model is competent at a task if the confidence interval lies above {AUROC_THRESHOLD}. Only "
        "then does it have a judgement whose entropy or steering can be measured. A model that prefers (A) "
        "on nearly all rows answers by position.",
    )
    if "competence_replies" in run.tables:
        replies = run.tables["competence_replies"].rename(columns=str.capitalize)
        yield Table("Example responses on the failed tasks", replies, folded=True)
