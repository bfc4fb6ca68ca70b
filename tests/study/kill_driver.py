"""Kill runs at random times and resume them.

Usage: `python -m tests.study.kill_driver MODEL DIRECTORY KILL_COUNT`. Modules are imported once and each run
is forked, because the imports take longer than a tiny run.
"""

import gc
import json
import os
import random
import signal
import sys
import time
import traceback
from importlib import import_module
from pathlib import Path

import torch

import moralprobe as mp
from moralprobe.api.model_provider import HUGGING_FACE_PROVIDER
from moralprobe.model.model import Model
from moralprobe.paper.study_definition import PAPER
from moralprobe.study.progress import Progress
from moralprobe.study.request import build_run_config
from moralprobe.study.runner import Runner

OPTIONS = {"data": "starter", "train": 24, "test": 16, "draws": 50, "refits": 2, "only": ["conflict"]}


def fork_run(model, directory, out="run"):
    """Fork a run that logs each shard's row count before computing it, and return the child's PID."""
    directory.mkdir(exist_ok=True)
    if child_pid := os.fork():
        return child_pid
    original_read = Model.read

    def log_shard_size(self, tokens, **options):
        with (directory / "shards").open("a") as log:
            print(len(tokens), file=log)
        return original_read(self, tokens, **options)

    Model.read = log_shard_size
    try:
        run_config = build_run_config(
            PAPER, model, {**OPTIONS, "cache": directory / "cache", "out": directory / out}
        )
        Runner(run_config, Progress(), HUGGING_FACE_PROVIDER).run_study(lambda run: None)
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def wait_for_exit_code(child_pid):
    return os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1])


def is_complete_run(path):
    try:
        return bool(mp.open_run(path))
    except mp.InputError:
        return False


def main(model, root, kill_count):
    torch.set_num_threads(1)
    Model.shard_token_count = 1000
    mp.load_model(model)
    for name in PAPER.build_registry().select_stages(OPTIONS["only"], []):
        import_module(f"moralprobe.analyses.{name}.stage")
    import_module("sklearn.utils.extmath")
    mp.plan(model, **OPTIONS, cache=root / "unused")
    gc.freeze()
    start_time = time.monotonic()
    wait_for_exit_code(fork_run(model, root / "uninterrupted"))
    run_seconds = time.monotonic() - start_time
    concurrent_pids = [fork_run(model, root / "concurrent", out) for out in ("first", "second")]
    outcome = {"concurrent": [wait_for_exit_code(child_pid) for child_pid in concurrent_pids], "kills": []}

    rng = random.Random(0)
    while sum(kill["signal"] == signal.SIGKILL for kill in outcome["kills"]) < kill_count:
        directory = root / f"trial{len(list(root.glob('trial*')))}"
        signal_number = signal.SIGINT if rng.random() < 0.1 else signal.SIGKILL
        child_pid = fork_run(model, directory)
        time.sleep(rng.uniform(0, run_seconds))
        os.kill(child_pid, signal_number)
        if wait_for_exit_code(child_pid) == 0:
            run_seconds *= 0.95
            continue
        is_complete, has_manifest = (
            is_complete_run(directory / "run"),
            (directory / "run" / "run.json").exists(),
        )
        exit_code = 0 if is_complete else wait_for_exit_code(fork_run(model, directory))
        outcome["kills"].append(
            {
                "directory": str(directory),
                "signal": signal_number,
                "exit_code": exit_code,
                "has_manifest": has_manifest,
            }
        )
    print(json.dumps(outcome))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
