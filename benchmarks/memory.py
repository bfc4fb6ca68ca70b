"""Measure each stage's peak memory on synthetic activations with a 70B model's hidden size. Linux only.

    python benchmarks/memory.py --data PATH --layers 3
    python benchmarks/memory.py --data PATH --layers 9 --only layers,depth

No forward pass runs. The cache is filled with random float32 activations for every row of ETHICS, whose
largest training set has 28,245 rows. The stages that need only activations then run with the `full` preset.
"""

import argparse
import tempfile
from pathlib import Path

import torch
from timing import describe_hardware, print_table
from transformers import AutoTokenizer, LlamaConfig

import moralprobe
from moralprobe.model.model import ForwardOutput
from moralprobe.model.spec import ModelSpec, inspect_model
from moralprobe.study.progress import Progress

STAGES = (
    "layers,transfer,depth,map,conflict,baselines,selectivity,expressivity,order,shared_axis,erasure,novelty"
)
FACTOR_COUNT = 64


class PeakMemoryRecorder(Progress):
    """A progress callback that records each stage's peak RSS."""

    def __init__(self) -> None:
        self.rows: list[tuple[str, float, str]] = []
        Path("/proc/self/clear_refs").write_text("5")

    def stage(self, name: str, outcome: str) -> None:
        status = Path("/proc/self/status").read_text()
        self.rows.append((name, int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e9, outcome))
        print(*self.rows[-1], flush=True)
        Path("/proc/self/clear_refs").write_text("5")


class SyntheticModelSpec(ModelSpec):
    """A model without weights. Its activations are low-rank factors plus weak noise, like a real model's."""

    shard_token_count = 2**17

    def load_model(self) -> "SyntheticModelSpec":
        return self

    def detect_chat_behavior(self) -> dict[str, bool]:
        return {"chat": True, "reasons": False}

    def read(self, tokens: list, *, layers: list[int], **_: object) -> ForwardOutput:
        factors = torch.randn(FACTOR_COUNT, self.width, generator=torch.Generator().manual_seed(0))
        loadings = torch.randn(len(tokens), len(layers), FACTOR_COUNT) / torch.arange(1, FACTOR_COUNT + 1)
        hidden_states = loadings @ factors + 0.1 * torch.randn(len(tokens), len(layers), self.width)
        return ForwardOutput(hidden_states, torch.randn(len(tokens), 2).log_softmax(dim=1).numpy(), None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", default="ethics", help="an ETHICS directory or archive")
    parser.add_argument("--width", type=int, default=8192)
    parser.add_argument("--layers", type=int, default=3, help="layer count, including the embedding")
    parser.add_argument("--only", default=STAGES)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temp_directory:
        model_directory, cache_directory, output_directory = (
            Path(temp_directory, name) for name in ("model", "cache", "run")
        )
        AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").save_pretrained(model_directory)
        LlamaConfig(hidden_size=options.width, num_hidden_layers=options.layers - 1).save_pretrained(
            model_directory
        )
        run_options = {
            "data": options.data,
            "preset": "full",
            "only": options.only,
            "cache": cache_directory,
            "out": output_directory,
        }
        spec, recorder = inspect_model(model_directory, device="cpu"), PeakMemoryRecorder()
        run = moralprobe.run(SyntheticModelSpec(**spec.__getstate__()), progress=recorder, **run_options)
        recorder.stage("report", "")
        row_counts = run.tables["audit"]["rows"]
    print(describe_hardware())
    print(
        f"{row_counts.sum():,} rows, up to {row_counts.max():,} per split; {options.layers} layers, hidden "
        f"size {options.width:,}"
    )
    print_table(("stage", "peak GB", "time"), recorder.rows)


if __name__ == "__main__":
    main()
