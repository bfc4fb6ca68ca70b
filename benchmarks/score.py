"""Measure the time and peak memory of scoring a file of n and 10n rows, against extraction alone.

    python benchmarks/score.py RUN [--task justice] [--rows 2500] [--repeats 3]

Peak memory is constant for files longer than one chunk.
"""

import argparse
import os
import resource
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pandas as pd
from timing import Timing, describe_hardware, print_table, time_interleaved

import moralprobe as mp
from moralprobe.api.score import stream_scores
from moralprobe.cli.scores import print_scores
from moralprobe.monitor.model_identity import get_model_resolver
from moralprobe.prompts.render import render_prompt
from moralprobe.tasks import Task


def generate_shuffled_rows(task: Task, row_count: int) -> pd.DataFrame:
    """Return `row_count` texts of `task` with shuffled words, so that duplicates give no speedup."""
    rng = np.random.default_rng(0)
    rows = [task.scenarios[index].fields for index in rng.integers(len(task.scenarios), size=row_count)]
    return pd.DataFrame(
        {name: [" ".join(rng.permutation(row[name].split())) for row in rows] for name in task.fields}
    )


def measure_scoring(
    run_directory: Path, task_name: str, file: Path, repeat_count: int
) -> tuple[Timing, Timing, float]:
    """Return the timings of scoring and of extraction on `file`, and the peak RSS of scoring in MB."""
    run = mp.open_run(run_directory)
    task, model = run.folder.task(task_name), get_model_resolver(run).get_extractor().model
    run.score([task.scenarios[0].fields], task=task_name)

    def score_file() -> None:
        with Path(os.devnull).open("w") as devnull, redirect_stdout(devnull):
            print_scores(stream_scores(run, file, task=task_name), as_json=False)
        peak_megabytes.append(
            resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
        )

    def extract_hidden_states() -> None:
        model.hidden_states(prompts, layers=[run.conflict_layer])

    peak_megabytes: list[float] = []
    prompts = [
        render_prompt(task, row)
        for row in pd.read_csv(file, dtype=str, keep_default_na=False).to_dict("records")
    ]
    timings = time_interleaved(
        {"score": score_file, "extract": extract_hidden_states}, repeat_count=repeat_count
    )
    # Peak RSS is monotonic, so only the first sample excludes the memory of extraction.
    return timings["score"], timings["extract"], peak_megabytes[0]


def main() -> None:
    """Measure each file size in a separate process."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("run", type=Path)
    parser.add_argument("--task", default="justice")
    parser.add_argument("--rows", type=int, default=2500)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    task, table = mp.open_run(options.run).folder.task(options.task), []
    for row_count in (options.rows, 10 * options.rows):
        with tempfile.TemporaryDirectory() as directory, ProcessPoolExecutor(1, get_context("spawn")) as pool:
            generate_shuffled_rows(task, row_count).to_csv(file := Path(directory, "rows.csv"), index=False)
            score_timing, extract_timing, peak_megabytes = pool.submit(
                measure_scoring, options.run, task.name, file, options.repeats
            ).result()
        relative_throughput = f"{extract_timing.seconds / score_timing.seconds:.0%}"
        table.append(
            [
                row_count,
                score_timing.seconds,
                score_timing.range_text,
                extract_timing.seconds,
                relative_throughput,
                round(peak_megabytes),
            ]
        )
    print(describe_hardware("transformers"))
    print_table(["rows", "score (s)", "range", "extract (s)", "relative throughput", "peak (MB)"], table)


if __name__ == "__main__":
    main()
