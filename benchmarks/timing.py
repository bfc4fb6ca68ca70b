"""Interleaved timing, hardware description and table output for the benchmarks."""

import platform
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch


@dataclass(frozen=True)
class Timing:
    """The duration in seconds of each repeat, and the return value of the last one."""

    durations: tuple[float, ...]
    result: Any

    @property
    def seconds(self) -> float:
        """The median duration."""
        return statistics.median(self.durations)

    @property
    def range_text(self) -> str:
        """The minimum and maximum duration, formatted as "min to max"."""
        return f"{min(self.durations):.3g} to {max(self.durations):.3g}"


def time_interleaved(methods: Mapping[str, Callable[[], Any]], *, repeat_count: int = 3) -> dict[str, Timing]:
    """Time `methods` round-robin `repeat_count` times, so that background load affects them equally."""
    timings: dict[str, Timing] = {}
    for repeat in range(repeat_count):
        for name, method in methods.items():
            previous_durations = timings.pop(name).durations if name in timings else ()
            _synchronize_cuda()
            start = time.perf_counter()
            result = method()
            _synchronize_cuda()
            timings[name] = Timing((*previous_durations, time.perf_counter() - start), result)
            print(f"{repeat + 1}/{repeat_count} {name}: {timings[name].durations[-1]:.3g} s", file=sys.stderr)
    return timings


def describe_hardware(*packages: str) -> str:
    """Return one line with the CPU, the GPU if any, and the versions of torch and `packages`."""
    cpuinfo_path = Path("/proc/cpuinfo")
    lines = cpuinfo_path.read_text().splitlines() if cpuinfo_path.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    processor = names[0] if names else platform.processor() or platform.machine()
    parts = [f"{processor} ({torch.backends.cpu.get_cpu_capability()}), threads: {torch.get_num_threads()}"]
    if torch.cuda.is_available():
        parts.append(torch.cuda.get_device_name())
    return "; ".join([*parts, ", ".join(f"{name} {version(name)}" for name in ("torch", *packages))])


def print_table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    """Print `header` and `rows` as a Markdown table, with floats to three significant digits."""
    cells = [
        [f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in row] for row in [header, *rows]
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    for row in cells:
        print("| " + " | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) + " |")


def _synchronize_cuda() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
