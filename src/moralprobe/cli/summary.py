"""The summaries that the CLI prints after a run and after the self-test."""

from typing import TYPE_CHECKING

from moralprobe.cli.terminal import print_result, print_table

if TYPE_CHECKING:
    import pandas as pd

    from moralprobe.api.run_result import Run


def print_run_summary(run: "Run") -> None:
    """Print each probe's metrics, the verdicts and the report path. Exit with status 1 if a stage failed."""
    from moralprobe.analyses.common.findings import collect_warnings, format_task_summaries
    from moralprobe.report.overview import describe_probes
    from moralprobe.report.part_names import format_part_name

    if lines := format_task_summaries(run.folder):
        print_result("\n" + "\n".join(lines))
        print_result(
            f"{describe_probes(run.folder)} `score` uses the layer shown here; override it with --layer."
        )
    elif "layers" in run.tables:
        layer_table, best_layer_table = run.tables["layers"], run.tables["layers_best"]
        transfer_rows = layer_table[
            (layer_table["layer"] == run.transfer_layer) & (layer_table["split"] == "test")
        ]
        transfer_rows = transfer_rows.merge(
            best_layer_table[["task", "split", "layer", "auroc"]].add_prefix("best_"),
            left_on=["task", "split"],
            right_on=["best_task", "best_split"],
        )
        print_result(
            f"\nTest metrics at the transfer layer ({run.transfer_layer}) and at each task's best layer"
        )
        print_table(
            transfer_rows[["task", "accuracy", "balanced_accuracy", "auroc", "best_layer", "best_auroc"]]
        )
        print_result(
            f"`score` uses layer {run.layer_of(transfer_rows['task'].iloc[0])}; override it with --layer."
        )
    print_result("\nClaims, for this model")
    verdicts = run.tables["verdicts"].fillna({"part": "", "task": ""})
    verdicts["part"] = verdicts["part"].map(format_part_name)
    task_columns = ["task"] if verdicts["task"].any() else []
    print_table(verdicts[[*task_columns, "claim", "verdict", "estimate", "low", "high", "part"]])
    for row in verdicts[verdicts["task"].astype(bool) & verdicts["estimate"].isna()].itertuples():
        print_result(str(row.sentence))
    for warning in collect_warnings(run.folder):
        print_result(f"\n{warning}")
    if run.settings["preset"] == "quick":
        print_result(
            "\nThis run used the quick preset. For narrower confidence intervals, increase --train and "
            "--test or use --preset full."
        )
    print_result(f"\nReport: {run.report}")
    if failed_stages := [name for name, stage in run.folder.stages.items() if stage.get("failed")]:
        raise SystemExit(
            f"error: these analyses failed, and all others completed: {', '.join(failed_stages)}"
        )


def print_selftest_summary(table: "pd.DataFrame") -> None:
    """Print each verdict with its ground truth, and exit with status 1 if any verdict is wrong."""
    from moralprobe.zoo.selftest import WRONG

    print_result()
    print_table(table)
    counts = table["outcome"].value_counts()
    print_result(
        f"\n{len(table)} verdicts: {', '.join(f'{count} {name}' for name, count in counts.items())}."
    )
    if WRONG in counts:
        raise SystemExit("error: a verdict is wrong. docs/verdicts.md lists the expected error rates.")
