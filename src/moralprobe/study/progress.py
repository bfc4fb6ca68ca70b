"""The progress callbacks of a run."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from moralprobe.study.plan import Plan

ProgressCallback = Callable[[int], None]


class Progress:
    """Receives a run's progress events. Every method is a no-op; subclass it to handle them."""

    def planned(self, plan: Plan) -> None:
        """Handle the plan, before any stage runs.

        Args:
            plan: The remaining work. It is sent again if the model's detected chat behavior changes it.
        """

    def stage(self, name: str, outcome: str) -> None:
        """Handle the completion of a stage.

        Args:
            name: The stage name.
            outcome: The stage's duration, or the reason that it was skipped.
        """

    def reported(self, page: Path) -> None:
        """Handle the writing of a partial report.

        Args:
            page: The path of the report, which contains the stages completed so far.
        """

    @contextmanager
    def step(self, title: str, total: int | None = None) -> Iterator[ProgressCallback]:
        """Return a context manager that wraps a long-running step.

        Args:
            title: The step's display name.
            total: The number of work units, or None if it is unknown.

        Yields:
            A callback that receives the number of newly completed units.
        """
        yield lambda count: None
