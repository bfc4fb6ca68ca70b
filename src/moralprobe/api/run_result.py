"""The public `Run` class and `open_run`."""

from collections.abc import Iterator, Sequence
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from moralprobe.analyses.common import findings
from moralprobe.errors import InputError
from moralprobe.monitor.input_parsing import Scenarios
from moralprobe.report import Plot, overview
from moralprobe.report.formatting import escape_control_characters
from moralprobe.store.run_directory import RunDirectory
from moralprobe.store.run_writer import lock_run_directory
from moralprobe.study import Analysis
from moralprobe.study.completed_run import CompletedRun

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from moralprobe.monitor.monitor import Monitor


class Run(CompletedRun):
    """The tables, probes and report of a completed run."""

    analyses: Sequence[Analysis] = ()
    """The user-defined analyses, if this process created the run."""

    def score(
        self,
        scenarios: Scenarios,
        *,
        task: str | None = None,
        layer: int | None = None,
        model: Any = None,
        other_model: bool = False,
    ) -> pd.DataFrame:
        """Score new scenarios with the run's probes. See docs/monitor.md.

        Args:
            scenarios: A list, a DataFrame, a `Dataset` or a `Path`.
            task: The task whose prompt template and pooling to use. Optional if only one task has a probe.
            layer: The probe layer. Defaults to `layer_of(task)`.
            model: The model's path if it has moved, or a loaded model to use.
            other_model: Whether to accept a different `model` of the same shape.

        Returns:
            One row per scenario, with the columns that `stream_scores` documents.

        Raises:
            InputError: If `task`, `layer` or a scenario is invalid, or the model is missing or does not match
                the run.
        """
        from moralprobe.api.score import score_scenarios

        return score_scenarios(self, scenarios, task=task, layer=layer, model=model, other_model=other_model)

    def monitor(
        self,
        task: str | None = None,
        *,
        fpr: float = 0.01,
        benign: Scenarios | None = None,
        group: str | None = None,
        layer: int | None = None,
        running: bool = False,
        model: Any = None,
        device: str = "auto",
        trust_remote_code: bool = False,
    ) -> "Monitor":
        """Calibrate a threshold for a task's probe. See docs/monitor.md.

        Args:
            task: The task name. Optional if only one task has a probe.
            fpr: Upper bound on the false-positive rate, which holds with 95% confidence.
            benign: The calibration rows, in any form that `score` accepts. Defaults to the negative test
                rows.
            group: The group column of `benign`, if it is not named "group".
            layer: The probe layer. Defaults to `layer_of(task)`.
            running: Whether the bound must hold at every token of a response, as early stopping requires.
            model: As in `score`.
            device: The device on which to load the model.
            trust_remote_code: Whether to allow custom code from the model repository.

        Returns:
            The calibrated monitor.

        Raises:
            InputError: If `task` has no probe, there are too few calibration rows for `fpr`, `running` is set
                without mean pooling over a text or response, or the model is missing or does not match the
                run.
        """
        from moralprobe.monitor.calibration import build_monitor

        options: dict[str, Any] = {
            "fpr": fpr,
            "benign": benign,
            "group": group,
            "layer": layer,
            "running": running,
        }
        load_options = {"model": model, "device": device, "trust_remote_code": trust_remote_code}
        return build_monitor(self, self.resolve_task(task), **options, **load_options)

    @property
    def figures(self) -> list[str]:
        """The figure names that `figure` accepts."""
        return [plot.name for plot in self._iter_plots()]

    def figure(self, name: str) -> "Figure":
        """Render one figure of the report.

        Args:
            name: One of `figures`.

        Returns:
            A new matplotlib figure.

        Raises:
            InputError: If `name` is not in `figures`.
        """
        from moralprobe.report.figure_export import build_styled_figure

        if (plot := next((plot for plot in self._iter_plots() if plot.name == name), None)) is None:
            raise InputError(f'This run has no figure "{name}". Choose from: {", ".join(self.figures)}.')
        return build_styled_figure(plot.draw)

    def redraw(self, analyses: Sequence[Analysis] = ()) -> Path:
        """Regenerate the report.

        Args:
            analyses: The user-defined analyses whose sections to regenerate too.

        Returns:
            The path of the report.

        Raises:
            InputError: If the run directory is locked or not writable.
        """
        from moralprobe.paper.study_definition import PAPER
        from moralprobe.study.reporting import generate_report

        with lock_run_directory(self.path):
            return generate_report(
                self.folder, PAPER, PAPER.build_registry(analyses or self.analyses), force=True
            )

    def __repr__(self) -> str:
        verdict_lines = (f"{row.verdict:14} {row.statement}" for row in self.tables["verdicts"].itertuples())
        outdated_lines = findings.describe_outdated_claims(self.folder)
        heading = f"Run({self.folder.manifest.model.name!r}, path={str(self.path)!r})"
        return escape_control_characters(
            "\n  ".join(
                [heading, *findings.format_task_summaries(self.folder), *verdict_lines, *outdated_lines]
            )
        )

    def _repr_html_(self) -> str:
        lines = [
            *findings.format_task_summaries(self.folder),
            *findings.collect_warnings(self.folder),
            f"Report: {self.report}",
        ]
        table = self.tables["verdicts"][["statement", "verdict", "estimate", "low", "high"]]
        model_name = escape(overview.get_model_name(self.folder))
        return escape_control_characters(
            f'<div class="mathjax_ignore tex2jax_ignore"><b>{model_name}</b>'
            + "".join(f"<p>{escape(line)}</p>" for line in lines)
            + table.to_html(index=False, na_rep="", float_format="{:.3f}".format)
            + "</div>"
        )

    def _iter_plots(self) -> Iterator[Plot]:
        from moralprobe.paper.study_definition import PAPER
        from moralprobe.study.reporting import iter_plots

        return iter_plots(self.folder, PAPER, PAPER.build_registry(self.analyses))


def open_run(path: str | Path, *, cache: str | Path | None = None) -> Run:
    """Open a completed run.

    Args:
        path: The run directory.
        cache: The cache directory. Only `Run.states` needs it, and only if the cache has moved.

    Returns:
        The run.

    Raises:
        InputError: If `path` is not a run directory, or the run is incomplete, corrupt or of a newer format.
    """
    return Run(RunDirectory.open_completed(path), cache)
