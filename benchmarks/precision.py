"""Measure the numerical error of half precision against float32, and the cost of a float32 residual stream.

    python benchmarks/precision.py --data PATH
    python benchmarks/precision.py --data PATH --model EleutherAI/pythia-160m

The error is relative to the standard deviation across prompts, at 65% depth and at the layer where it is
largest. "native" uses the same prefix tree and kernels entirely in half precision. On a CPU, both modes
emulate float16 matmuls in float32.
"""

import tempfile
from functools import partial
from pathlib import Path

from inputs import build_data_parser
from timing import describe_hardware, print_table, time_interleaved
from torch import Tensor

from moralprobe.model.mixed_precision import PrecisionMode
from moralprobe.model.model import Model
from moralprobe.model.numerics import compute_relative_error
from moralprobe.model.prefill.extraction import prefill_prompts
from moralprobe.model.prefix_tree import TokenSequences
from moralprobe.model.spec import load_model
from moralprobe.paper.data import load_tasks
from moralprobe.prompts.render import render_prompt
from moralprobe.tasks import sample_groups


def extract_hidden_states(model: Model, tokens: TokenSequences, precision_mode: PrecisionMode) -> Tensor:
    """Return the last-token activations of every decoder layer for `tokens`, computed in `precision_mode`."""
    return prefill_prompts(model.runtime, tokens, range(1, model.blocks + 1), precision_mode).states


def main() -> None:
    parser = build_data_parser(__doc__)
    parser.add_argument("--prompts", type=int, default=360)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as download_directory:
        tasks = load_tasks(options.data, download_dir=Path(download_directory))
    task = next(task for task in tasks if task.name == "virtue")
    prompts = [
        render_prompt(task, row.fields) for row in sample_groups(task.split("test"), options.prompts, seed=0)
    ]
    model = load_model(options.model, dtype="float32")
    tokens, layer = model.tokeniser.encode(prompts).tokens, int(0.65 * model.blocks)
    reference = extract_hidden_states(model, tokens, PrecisionMode.NATIVE)

    rows = []
    for dtype in ("float16", "bfloat16"):
        model = load_model(options.model, dtype=dtype)
        precision_modes = {
            "native": PrecisionMode.NATIVE,
            "float32": model.runtime.capabilities.precision_mode,
        }
        timings = time_interleaved(
            {
                residual_dtype: partial(extract_hidden_states, model, tokens, precision_mode)
                for residual_dtype, precision_mode in precision_modes.items()
            },
            repeat_count=options.repeats,
        )
        for residual_dtype, timing in timings.items():
            noise = [
                compute_relative_error(*pair)
                for pair in zip(timing.result.unbind(1), reference.unbind(1), strict=True)
            ]
            max_noise = f"{max(noise):.1%} ({noise.index(max(noise)) + 1})"
            reported_noise = "" if residual_dtype == "native" else f"{model.noise(tokens, layer):.1%}"
            ratio = timing.seconds / timings["native"].seconds
            rows.append(
                [
                    dtype,
                    residual_dtype,
                    f"{noise[layer - 1]:.1%}",
                    max_noise,
                    reported_noise,
                    timing.seconds,
                    ratio,
                ]
            )
    print(f"{options.model}: {len(tokens)} virtue prompts. {describe_hardware('transformers')}")
    header = [
        "Matmul dtype",
        "Residual dtype",
        f"Error at layer {layer}",
        "Max error (layer)",
        "Model.noise",
        "Seconds",
    ]
    print_table([*header, "Time relative to native"], rows)


if __name__ == "__main__":
    main()
