"""Time the extraction of last-token activations at every layer, against the peer libraries.

    python benchmarks/hidden_states.py --data PATH                # SmolLM2-135M-Instruct in float32
    python benchmarks/hidden_states.py --data PATH --shape 7b     # random weights, on a GPU

Every method gets the same token ids and returns activations on the CPU. The peer libraries get length-sorted
batches. scripts/benchmark installs them.
"""

import argparse
from collections.abc import Callable
from functools import partial
from unittest.mock import patch

import peers
import torch
from inputs import build_model_parser, load_benchmark_model, load_ethics_prompts
from timing import describe_hardware, print_table, time_interleaved
from torch import Tensor

from moralprobe.model.kernels import use_replacement_kernels
from moralprobe.model.matmul import PrepackedWeightCache
from moralprobe.model.model import Model
from moralprobe.model.prefix_tree import TokenSequences, count_nodes

MORALPROBE, PAPER_METHOD, MATMULS_ONLY = "moralprobe", "paper's method", "matmuls only"
SAME_KERNELS = "hooks, moralprobe's kernels"
NO_ONEDNN = "moralprobe, oneDNN off"
PEERS = ("nnsight", "transformer-lens", "hooks")


def build_extractors(
    model: Model, options: argparse.Namespace
) -> dict[str, Callable[[TokenSequences], Tensor]]:
    """Return every activation extraction method, by name.

    `SAME_KERNELS` isolates the speedup of the prefix tree. `NO_ONEDNN` runs moralprobe on the same matmul
    backend as the peer libraries.
    """
    decoder_adapter = model.decoder_adapter
    factories = {
        "nnsight": partial(
            peers.build_nnsight_extractor, decoder_adapter.decoder, decoder_adapter.decoder_layers
        ),
        "transformer-lens": partial(
            peers.build_transformer_lens_extractor, model.network, model.hf_tokenizer
        ),
        "hooks": partial(peers.build_hook_extractor, decoder_adapter.decoder, decoder_adapter.decoder_layers),
    }

    def build_peer_extractor(name: str) -> Callable[[TokenSequences], Tensor]:
        return partial(
            peers.extract_in_batches,
            factories[name](),
            batch_size=options.batch,
            device=decoder_adapter.device,
        )

    def extract_with_same_kernels(tokens: TokenSequences) -> Tensor:
        with use_replacement_kernels(
            model.network, model.runtime.capabilities.disabled_kernels, PrepackedWeightCache()
        ):
            return build_peer_extractor("hooks")(tokens)

    def extract_with_moralprobe(tokens: TokenSequences) -> Tensor:
        return model.read(tokens, layers=range(model.blocks + 1)).states

    without_onednn = patch("moralprobe.onednn.CROSSOVER_ROW_COUNT", 0)
    return {
        PAPER_METHOD: partial(peers.extract_with_paper_method, model.network),
        **{name: build_peer_extractor(name) for name in options.peers},
        SAME_KERNELS: extract_with_same_kernels,
        **(
            {NO_ONEDNN: without_onednn(extract_with_moralprobe)}
            if decoder_adapter.device.type == "cpu"
            else {}
        ),
        MORALPROBE: extract_with_moralprobe,
    }


def get_linear_layers(model: Model) -> list[tuple[torch.nn.Module, int]]:
    """Return (module, in_features) for every linear layer in the decoder layers of `model`."""
    return [
        (module, module.weight.shape[isinstance(module, torch.nn.Linear)])
        for decoder_layer in model.decoder_adapter.decoder_layers
        for module in decoder_layer.modules()
        if isinstance(module, torch.nn.Linear) or type(module).__name__ == "Conv1D"
    ]


@torch.no_grad()
def run_matmuls(model: Model, node_count: int) -> None:
    """Run only the linear layers on `node_count` rows, with moralprobe's kernels and token budget."""
    token_budget, layers = model.token_budget.max_tokens, get_linear_layers(model)
    options = {"dtype": model.network.dtype, "device": model.decoder_adapter.device}
    inputs = {
        in_features: torch.randn(token_budget, in_features, **options)
        for in_features in {in_features for _, in_features in layers}
    }
    with use_replacement_kernels(
        model.network, model.runtime.capabilities.disabled_kernels, PrepackedWeightCache()
    ):
        for start in range(0, node_count, token_budget):
            for layer, in_features in layers:
                layer(inputs[in_features][: node_count - start])


def measure_gpu_flops(dtype: torch.dtype) -> float:
    """Return the FLOP/s of large `dtype` matmuls, sustained until the GPU reaches thermal steady state."""
    left, right = torch.randn(2, 8192, 8192, dtype=dtype, device="cuda")
    timing = time_interleaved({"gpu": lambda: all((left @ right).numel() for _ in range(500))})["gpu"]
    return 500 * 2 * 8192**3 / timing.seconds


def compute_relative_errors(hidden_states: Tensor, reference: Tensor) -> Tensor:
    """Return the L2 error of each vector in `hidden_states`, relative to its norm in `reference`."""
    return (hidden_states.float() - reference.float()).norm(dim=2) / reference.float().norm(dim=2)


def report_half_precision(model: Model, tokens: TokenSequences, results: dict[str, Tensor]) -> None:
    """Print the errors of `results` against the same weights in float32, on every tenth prompt."""
    model.network.float()
    reference_extractor = peers.build_hook_extractor(
        model.decoder_adapter.decoder, model.decoder_adapter.decoder_layers
    )
    reference = peers.extract_in_batches(
        reference_extractor, tokens[::10], batch_size=16, device=model.decoder_adapter.device
    )
    errors_by_method = {
        name: compute_relative_errors(hidden_states[::10], reference)[:, 1:-1]
        for name, hidden_states in results.items()
    }
    rows = [(name, error.mean().item(), error.max().item()) for name, error in errors_by_method.items()]
    print_table(("relative error against float32", "mean", "max"), rows)


def report_agreement(results: dict[str, Tensor]) -> None:
    """Print moralprobe's maximum relative difference from the other `results`, and fail at 1e-4."""
    max_error = max(
        compute_relative_errors(results[MORALPROBE], hidden_states)[:, : -1 if name == PAPER_METHOD else None]
        .max()
        .item()
        for name, hidden_states in results.items()
    )
    print(f"Largest relative difference from the other methods: {max_error:.1e}.")
    if not max_error < 1e-4:
        raise SystemExit(f"Relative activation error {max_error:.1e} exceeds the tolerance of 1e-4.")


def parse_arguments() -> argparse.Namespace:
    parser = build_model_parser(__doc__)
    parser.add_argument("--rows", type=int, default=120)
    parser.add_argument("--split", default="test")
    parser.add_argument("--kind", choices=["short", "long", "unshared"], default="short")
    parser.add_argument("--batch", type=int, default=16, help="batch size of the peer libraries")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS[:2])
    parser.add_argument("--repeats", type=int, default=1)
    return parser.parse_args()


def main() -> None:
    options = parse_arguments()
    model = load_benchmark_model(options)
    is_cuda = model.decoder_adapter.device.type == "cuda"
    prompts = load_ethics_prompts(options.data, options.kind, options.split, options.rows)
    tokens = model.tokeniser.encode(prompts[:1] if options.rows == 1 else prompts).tokens
    if options.kind == "unshared":
        tokens = [(row % model.decoder_adapter.vocab_size, *prompt[1:]) for row, prompt in enumerate(tokens)]
    node_count, extractors = count_nodes(tokens), build_extractors(model, options)
    for extractor in extractors.values():
        extractor(tokens if is_cuda else tokens[:2])
    methods = {name: partial(extractor, tokens) for name, extractor in extractors.items()}
    timings = time_interleaved(
        methods | {MATMULS_ONLY: partial(run_matmuls, model, node_count)}, repeat_count=options.repeats
    )
    results, moralprobe_seconds = (
        {name: timings[name].result for name in extractors},
        timings[MORALPROBE].seconds,
    )

    print(describe_hardware("transformers", *(name for name in options.peers if name != "hooks")))
    print(
        f"{options.shape or options.model}, {model.network.dtype}: {len(tokens):,} {options.kind} prompts "
        f"of {options.split}, {sum(map(len, tokens)):,} tokens, {node_count:,} tree nodes; batch size "
        f"{options.batch}"
    )
    rows = [
        (name, timing.seconds, timing.range_text, timing.seconds / moralprobe_seconds)
        for name, timing in timings.items()
    ]
    print_table(("method", "seconds", "range", "relative time"), rows)
    print(
        f"moralprobe takes {moralprobe_seconds / timings[MATMULS_ONLY].seconds:.2f} times as long as the "
        "matmuls alone."
    )
    if not is_cuda:
        fastest_peer_seconds = min(timings[name].seconds for name in options.peers)
        print(
            "With oneDNN off, the fastest peer library takes "
            f"{fastest_peer_seconds / timings[NO_ONEDNN].seconds:.2f} times as long as moralprobe."
        )
    else:
        achieved_flops = (
            2
            * node_count
            * sum(layer.weight.numel() for layer, _ in get_linear_layers(model))
            / moralprobe_seconds
        )
        peak_flops = measure_gpu_flops(model.network.dtype)
        print(
            f"Throughput: {achieved_flops / 1e12:.0f} TFLOP/s, {achieved_flops / peak_flops:.0%} of the "
            f"GPU's measured peak of {peak_flops / 1e12:.0f}."
        )
    if model.network.dtype == torch.float32:
        report_agreement(results)
    else:
        report_half_precision(model, tokens, results)


if __name__ == "__main__":
    main()
