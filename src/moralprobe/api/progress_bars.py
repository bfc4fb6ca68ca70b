"""tqdm progress bars for notebooks and terminals."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm

from moralprobe.study.plan import Plan
from moralprobe.study.progress import Progress, ProgressCallback


def format_duration(min_seconds: float, max_seconds: float | None = None) -> str:
    """Format a duration as [H:]MM:SS, or as a range if `max_seconds` differs from `min_seconds`."""
    return " to ".join(
        dict.fromkeys(
            tqdm.format_interval(round(seconds)) for seconds in (min_seconds, max_seconds or min_seconds)
        )
    )


def estimate_remaining_seconds(elapsed_seconds: float, completed_count: int, total_count: int) -> float:
    """Extrapolate a step's remaining time from its mean throughput."""
    return elapsed_seconds * (total_count - completed_count) / completed_count


class TqdmProgress(Progress):
    """Shows a progress bar on stderr for each step. The bars are text, so notebooks need no extension."""

    def __init__(self) -> None:
        self._stage_costs: dict[str, tuple[float, float]] = {}
        self._stage_start_time = time.monotonic()

    def planned(self, plan: Plan) -> None:
        self._stage_costs, self._stage_start_time = dict(plan.costs), time.monotonic()

    def stage(self, name: str, outcome: str) -> None:
        self._stage_costs.pop(name, None)
        self._stage_start_time = time.monotonic()

    def format_run_eta(self, step_remaining_seconds: float = 0) -> str:
        """Format the remaining time of the entire run, or return "" if the plan has no cost estimates."""
        if not self._stage_costs:
            return ""
        current_cost, *later_costs = self._stage_costs.values()
        elapsed_seconds = time.monotonic() - self._stage_start_time
        eta_bounds = (
            max(step_remaining_seconds, current_cost[bound_index] - elapsed_seconds)
            + sum(cost[bound_index] for cost in later_costs)
            for bound_index in (0, 1)
        )
        return f"; in all, about {format_duration(*eta_bounds)}"

    @contextmanager
    def step(self, title: str, total: int | None = None) -> Iterator[ProgressCallback]:
        bar_format = "{l_bar}{bar}| {remaining} left{unit}" if total else "{desc}"
        with tqdm(
            desc=title,
            total=total,
            leave=False,
            position=0,
            bar_format=bar_format,
            smoothing=0,
            unit=self.format_run_eta(),
        ) as bar:

            def update_bar(unit_count: int) -> None:
                if total and (completed_count := bar.n + unit_count):
                    bar.unit = self.format_run_eta(
                        estimate_remaining_seconds(bar.format_dict["elapsed"], completed_count, total)
                    )
                bar.update(unit_count)

            yield update_bar


def resolve_progress(progress: Progress | bool | None) -> Progress:
    """Convert the `progress` argument of `run` to a `Progress`. None enables bars only in a notebook."""
    if not isinstance(progress, bool | None):
        return progress
    return TqdmProgress() if ("ipykernel" in sys.modules if progress is None else progress) else Progress()
