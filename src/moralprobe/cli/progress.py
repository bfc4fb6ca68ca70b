"""Progress display for the CLI."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tqdm import tqdm

from moralprobe.api.progress_bars import TqdmProgress, estimate_remaining_seconds, format_duration
from moralprobe.cli.terminal import format_plan, print_status
from moralprobe.study.plan import Plan
from moralprobe.study.progress import ProgressCallback

PRINT_INTERVAL_SECONDS = 30


class TerminalProgress(TqdmProgress):
    """Shows progress bars if stderr is a TTY, and otherwise a line every `PRINT_INTERVAL_SECONDS`."""

    def planned(self, plan: Plan) -> None:
        super().planned(plan)
        print_status(format_plan(plan) + "\n")

    def stage(self, name: str, outcome: str) -> None:
        super().stage(name, outcome)
        with tqdm.external_write_mode(sys.stderr):
            print_status(f"{name:13} {outcome}")

    def reported(self, page: Path) -> None:
        print_status(f"{'report':13} so far: {page}")

    @contextmanager
    def step(self, title: str, total: int | None = None) -> Iterator[ProgressCallback]:
        track_step = super().step if sys.stderr.isatty() else self._print_step_progress
        with track_step(title, total) as on_progress:
            yield on_progress

    @contextmanager
    def _print_step_progress(self, title: str, total: int | None) -> Iterator[ProgressCallback]:
        start_time = last_print_time = time.monotonic()
        completed_count = 0

        def update_progress(unit_count: int) -> None:
            nonlocal completed_count, last_print_time
            completed_count += unit_count
            if total and completed_count and time.monotonic() - last_print_time > PRINT_INTERVAL_SECONDS:
                last_print_time = time.monotonic()
                remaining_seconds = estimate_remaining_seconds(
                    last_print_time - start_time, completed_count, total
                )
                print_status(
                    f"{title}: {completed_count / total:.0%}, {format_duration(remaining_seconds)} left"
                    f"{self.format_run_eta(remaining_seconds)}"
                )

        yield update_progress
