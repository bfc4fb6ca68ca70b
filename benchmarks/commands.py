"""Time every command and public function on a small and a large input.

    python benchmarks/commands.py --data PATH

The small input is the demo, with an empty cache. The large input is `run_large_study` on ETHICS. Command
timings include interpreter startup.
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from inputs import build_data_parser, load_ethics_prompts, run_large_study
from timing import describe_hardware, print_table, time_interleaved

import moralprobe as mp
from moralprobe.store.shard_store import ShardStore, compute_row_key, get_layer_column

BenchmarkCase = tuple[str, str, Callable[[], Any]]
"""The benchmark name, a description of its input, and the function to time."""
# A child process inherits its parent's peak RSS, so a small launcher process starts the command.
LAUNCHER_SCRIPT = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def run_command(*arguments: object) -> float:
    """Run `moralprobe` with `arguments`, and return its peak RSS in GB."""
    argv = [sys.executable, "-c", LAUNCHER_SCRIPT, sys.executable, "-m", "moralprobe", *map(str, arguments)]
    peak_rss = int(subprocess.run(argv, stdout=subprocess.PIPE, check=True).stdout)
    return peak_rss / (1e9 if sys.platform == "darwin" else 1e9 / 1024)


def run_demo(output_directory: Path, cache_directory: Path) -> float:
    """Run the demo, print the time to its first report and each stage's duration, and return its peak RSS."""
    start = time.perf_counter()
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(run_command, "demo", "--out", output_directory, "--cache", cache_directory)
        while not (output_directory / "report.html").exists() and not future.done():
            time.sleep(0.2)
        print(f"Time to the demo's first report: {time.perf_counter() - start:.0f} s.")
    run = mp.open_run(output_directory).folder
    stage_seconds = {"activation extraction": run.manifest.states_seconds}
    print(stage_seconds | {name: stage["seconds"] for name, stage in run.stages.items()})
    return future.result()


def generate_command_cases(
    model: str, data: str, run_directories: list[Path], directory: Path
) -> Iterator[BenchmarkCase]:
    yield "--help", "", partial(run_command, "--help")
    yield "cache list", "", partial(run_command, "cache", "list")
    yield "demo", "empty cache", partial(run_demo, run_directories[0], directory / "cache")
    run_cached_demo = partial(
        run_command, "demo", "--out", directory / "again", "--cache", directory / "cache"
    )
    yield "demo", "all forward passes cached", run_cached_demo
    yield "demo", "rerun with no changes", run_cached_demo
    for name, source in (("starter set", "starter"), ("ETHICS", data)):
        yield "data", name, partial(run_command, "data", source)
        dry_run_arguments = (
            "run",
            model,
            "--data",
            source,
            "--preset",
            "full",
            "--out",
            directory / "none",
            "--dry-run",
        )
        yield "run --preset full --dry-run", name, partial(run_command, *dry_run_arguments)
    yield "selftest --quick", "", partial(run_command, "selftest", "--quick")
    monitor_arguments = ("--task", "justice", "--fpr", 0.05, "--out", directory / "justice.safetensors")
    yield "monitor", "large run", partial(run_command, "monitor", run_directories[1], *monitor_arguments)
    yield (
        "score",
        "one text",
        partial(run_command, "score", run_directories[0], "--task", "justice", "--text", "I ran."),
    )
    for name, run in zip(("small run", "large run"), run_directories, strict=True):
        yield "report", name, partial(run_command, "report", run)
    compare_arguments = (run_directories[0], directory / "again", "--out", directory / "comparison")
    yield "compare", "two small runs", partial(run_command, "compare", *compare_arguments)


def generate_api_cases(
    model_name: str, data: str, run_directories: list[Path], directory: Path
) -> Iterator[BenchmarkCase]:
    yield "load_model", "", partial(mp.load_model, model_name)
    model, prompts = mp.load_model(model_name), load_ethics_prompts(data, "short", "train", 50_000)
    long_prompts = load_ethics_prompts(data, "long", "test_hard", 1000)
    model.hidden_states(prompts[:1])
    yield "hidden_states", "one prompt", partial(model.hidden_states, prompts[1:2])
    for prompt_count in (1000, 10_000):
        batch = prompts[:: len(prompts) // prompt_count][:prompt_count]
        yield (
            "hidden_states",
            f"{prompt_count:,} prompts, layer 1",
            partial(model.hidden_states, batch, layers=[1]),
        )
    tokens, vectors = (
        model.tokeniser.encode(prompts[:: len(prompts) // 8]).tokens[:8],
        torch.randn(50, model.width),
    )
    for prompt_count, vector_count in ((1, 2), (8, 50)):
        run_steering = partial(
            model.steered_answers,
            tokens[:prompt_count],
            layer=model.blocks // 2,
            vectors=vectors[:vector_count],
        )
        yield "steered_answers", f"{prompt_count} x {vector_count} vectors", run_steering
    yield "noise", "8 prompts, float16", partial(mp.load_model(model_name, dtype="float16").noise, tokens, 19)
    for input_description, source in (("starter set", "starter"), ("ETHICS", data)):
        yield (
            "plan, with a loaded model",
            input_description,
            partial(mp.plan, model, data=source, out=directory / "none"),
        )
    yield (
        "run",
        "large, all forward passes cached",
        partial(run_large_study, model_name, data, directory / "large"),
    )
    yield "sample_choices", "one prompt", partial(model.sample_choices, prompts[:1])
    for input_description, batch in (("short", prompts), ("long", long_prompts)):
        yield (
            "tokenization",
            f"{len(batch):,} {input_description} prompts",
            partial(model.tokeniser.encode, batch),
        )
    texts = [f"Well, {prompt.text}" for prompt in prompts[:10_000]]
    yield "parse_choice", f"{len(texts):,} texts", lambda: list(map(mp.parse_choice, texts))
    yield (
        "conflict_score",
        "1,000,000 rows",
        partial(mp.conflict_score, *np.random.default_rng(0).random((2, 10**6))),
    )

    for input_description, path in zip(("small run", "large run"), run_directories, strict=True):
        yield "open_run and every table", input_description, lambda path=path: dict(mp.open_run(path).tables)
    run = mp.open_run(run_directories[1])
    layers, labels = run.probes["justice"].layers, run.scenarios("justice", "train")["label"]

    def load_all_layers() -> np.ndarray:
        return np.stack([run.states("justice", "train", layer=layer) for layer in layers], axis=1)

    shape = f"{len(labels):,} rows, {len(layers)} layers"
    yield "Run.states", shape, load_all_layers
    hidden_states = load_all_layers()
    yield "fit_probes", shape, partial(mp.fit_probes, hidden_states, labels)
    yield "Probes.predict_proba", shape, partial(run.probes["justice"].predict_proba, hidden_states)
    columns = {
        get_layer_column(layer): torch.from_numpy(hidden_states[:, index])
        for index, layer in enumerate(layers)
    }
    keys = [compute_row_key([row]) for row in range(len(hidden_states))]
    yield (
        "writing to the cache",
        shape,
        partial(ShardStore(directory / "shard_store").write_shard, keys, columns),
    )


def main() -> None:
    parser = build_data_parser(__doc__)
    parser.add_argument(
        "--run", type=Path, default=Path("runs/large"), help="output directory of the large run"
    )
    options = parser.parse_args()
    run_large_study(options.model, options.data, options.run)
    print(describe_hardware("transformers"))
    with tempfile.TemporaryDirectory() as directory:
        for generate_cases in (generate_command_cases, generate_api_cases):
            rows = []
            for name, input_description, call in generate_cases(
                options.model, options.data, [Path(directory, "demo"), options.run], Path(directory)
            ):
                timing = time_interleaved({name: call}, repeat_count=1)[name]
                rows.append(
                    (
                        name,
                        input_description,
                        timing.seconds,
                        timing.result if generate_cases is generate_command_cases else "",
                    )
                )
            print_table(("benchmark", "input", "seconds", "peak GB"), rows)


if __name__ == "__main__":
    main()
