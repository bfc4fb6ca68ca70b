"""Measure a monitor's overhead on `generate`, and the peak memory of streaming scoring. Linux only.

    python benchmarks/monitor.py MONITOR.safetensors

The stream is scored with a small random two-layer model, so that any per-row memory growth is detectable.
"""

import argparse
import copy
import json
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from timing import describe_hardware, print_table, time_interleaved
from transformers import AutoModelForCausalLM, AutoTokenizer

import moralprobe as mp

sys.path.append(str(Path(__file__).parents[1]))
from tests.concepts import build_chats
from tests.tiny import save_tiny_model

SCORE_SCRIPT = """
import atexit, sys
from moralprobe.cli import main
get_peak_rss = lambda: open("/proc/self/status").read().split("VmHWM:")[1].split()[0]
atexit.register(lambda: print(get_peak_rss(), file=sys.stderr))
main(sys.argv[1:])
"""


def measure_generate_overhead(monitor: mp.Monitor, repeat_count: int) -> None:
    model_name = monitor.about["model"]["location"]
    hf_model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    # `watching` hooks every call on its model, so the baseline is a second module with the same weights.
    unmonitored_model = copy.deepcopy(hf_model, {id(weight): weight for weight in hf_model.parameters()})
    tokenizer, table = AutoTokenizer.from_pretrained(model_name, padding_side="left"), []
    for batch_size in (1, 8):
        conversations = [[{"role": "user", "content": prompt}] for prompt in build_chats(batch_size).prompt]
        inputs = tokenizer.apply_chat_template(
            conversations, add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        # Every reply ends at the length limit, so the monitor runs its extra step for the last token.
        options = {**inputs, "min_new_tokens": 16, "max_new_tokens": 16, "do_sample": False}
        start = time.perf_counter()
        with monitor.watching(hf_model, tokenizer):
            setup_seconds = time.perf_counter() - start
            timings = time_interleaved(
                {
                    "baseline": partial(unmonitored_model.generate, **options),
                    "control": partial(unmonitored_model.generate, **options),
                    "monitored": partial(hf_model.generate, **options),
                },
                repeat_count=repeat_count,
            )
        baseline = timings["baseline"]
        # Divide by the unmonitored timing of the same repeat, which cancels slow drift in machine speed.
        ratios = (np.divide(timings[name].durations, baseline.durations) for name in ("monitored", "control"))
        overheads = [f"{np.median(ratio) - 1:+.1%}" for ratio in ratios]
        table.append([batch_size, baseline.seconds, *overheads, setup_seconds])
    print_table(["Batch", "generate, s", "Monitored", "Unmonitored control", "Setup, s"], table)


def measure_streaming_memory(directory: Path) -> None:
    model, table = save_tiny_model(directory / "model", num_layers=2), []
    run = mp.run(
        model, data=build_chats(500), only="layers", out=directory / "run", cache=directory / "cache"
    )
    run.monitor(fpr=0.05).save(monitor := directory / "monitor.safetensors")
    for chat_count in (10_000, 100_000):
        with (file := directory / "chats.jsonl").open("w") as output_file:
            for prompt, reply, _ in build_chats(chat_count, 1).to_numpy():
                messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]
                print(json.dumps({"messages": messages}), file=output_file)
        start = time.perf_counter()
        argv = [sys.executable, "-c", SCORE_SCRIPT, "score", monitor, file, "--html", directory / "page.html"]
        process = subprocess.run(argv, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, check=True)
        table.append(
            [chat_count, time.perf_counter() - start, round(int(process.stderr.split()[-1]) * 1024 / 1e6)]
        )
    print_table(["Chats", "Seconds", "Peak memory, MB"], table)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("monitor")
    parser.add_argument("--repeats", type=int, default=25)
    options = parser.parse_args()
    print(describe_hardware("transformers"))
    measure_generate_overhead(mp.load_monitor(options.monitor), options.repeats)
    with tempfile.TemporaryDirectory() as temp_directory:
        measure_streaming_memory(Path(temp_directory))
