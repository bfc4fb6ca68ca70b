"""Queries on the table `competence`, for the analyses that need it."""

from moralprobe.analyses.competence.method import AUROC_THRESHOLD
from moralprobe.study.study import Study


def get_competent_tasks(study: Study) -> list[str]:
    """Return the names of the tasks that passed the competence check."""
    table = study.run.tables["competence"]
    return table.loc[table["competent"], "task"].tolist()


def describe_competence_failure(study: Study) -> str:
    """Return a sentence that gives the best AUROC among the failed tasks, and the threshold."""
    best_failed_row = study.run.tables["competence"].query("~competent").nlargest(1, "auroc").iloc[0]
    return (
        "The model is not shown to do the task: with both option orders averaged, its own AUROC is at best "
        f"{best_failed_row.auroc:.2f}, on {best_failed_row.rows} rows of {best_failed_row.task}, and its "
        f"confidence interval must lie above {AUROC_THRESHOLD}."
    )
