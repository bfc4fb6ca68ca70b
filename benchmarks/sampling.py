"""Time choice sampling against transformers' `generate` and `generate_batch`.

    python benchmarks/sampling.py --data PATH --scenarios 40                # SmolLM2-135M-Instruct
    python benchmarks/sampling.py --data PATH --scenarios 200 --shape 7b    # random weights, on a GPU

Every method gets the same token ids, samples at temperature 1.2 with no top-k or top-p, and parses the
choices. A random model almost never emits EOS or stops early, so `--shape` measures only batching.
"""

import argparse
import random
import resource
import sys
from collections import Counter
from functools import partial

import peers
import torch
from inputs import build_model_parser, load_benchmark_model, load_ethics_prompts
from timing import describe_hardware, print_table, time_interleaved
from transformers import ContinuousBatchingConfig

from moralprobe.model.model import Model
from moralprobe.prompts.choices import parse_choice
from moralprobe.prompts.prompt import Prompt

ParsedResponses = list[tuple[str, int]]
"""The parsed choice and the token count of each response."""


def sample_with_moralprobe(
    model: Model, prompts: list[Prompt], sample_count: int, max_new_tokens: int, *, keep_whole: bool = False
) -> ParsedResponses:
    sampled = model.sample(
        model.tokeniser.encode(prompts).tokens,
        yes=[prompt.yes for prompt in prompts],
        n=sample_count,
        temperature=peers.TEMPERATURE,
        max_new_tokens=max_new_tokens,
        keep_whole=keep_whole,
    )
    return [(response.choice, response.tokens) for responses in sampled for response in responses]


def parse_response(model: Model, prompt: Prompt, tokens: list[int]) -> tuple[str, int]:
    eos_token_id = model.hf_tokenizer.eos_token_id
    content_tokens = tokens[: tokens.index(eos_token_id)] if eos_token_id in tokens else tokens
    return parse_choice(model.tokeniser.decode(content_tokens), yes=prompt.yes), len(content_tokens) + (
        eos_token_id in tokens
    )


def sample_with_generate(
    model: Model, prompts: list[Prompt], sample_count: int, max_new_tokens: int
) -> ParsedResponses:
    config = peers.build_generation_config(model.hf_tokenizer.eos_token_id, sample_count, max_new_tokens)
    return [
        parse_response(model, prompt, response)
        for prompt, tokens in zip(prompts, model.tokeniser.encode(prompts).tokens, strict=True)
        for response in peers.generate_responses(model.network, tokens, config)
    ]


def sample_with_generate_batch(
    model: Model, prompts: list[Prompt], sample_count: int, max_new_tokens: int
) -> ParsedResponses:
    """Sample all `prompts` in one continuous-batching call. Return [] if any response is missing."""
    # By default, the KV cache of `generate_batch` allocates nearly all available memory.
    batching_config = ContinuousBatchingConfig(
        max_memory_percent=0.25 if model.decoder_adapter.device.type == "cpu" else 0.7
    )
    tokens = [list(prompt) for prompt in model.tokeniser.encode(prompts).tokens]
    config = peers.build_generation_config(model.hf_tokenizer.eos_token_id, sample_count, max_new_tokens)
    results = model.network.generate_batch(tokens, config, batching_config).values()
    if sum(result.error is None for result in results) != sample_count * len(prompts):
        return []
    return [
        parse_response(model, prompts[index // sample_count], result.generated_tokens)
        for index, result in enumerate(results)
    ]


def parse_arguments() -> argparse.Namespace:
    parser = build_model_parser(__doc__)
    parser.add_argument("--scenarios", type=int, default=40)
    parser.add_argument(
        "--generate-scenarios",
        type=int,
        default=8,
        help="scenario count for generate, which runs them sequentially",
    )
    parser.add_argument(
        "--batch-scenarios", type=int, help="scenario count for generate_batch, which is slow on a CPU"
    )
    parser.add_argument("--samples", type=int, default=10)
    parser.add_argument("--max-new-tokens", type=int, default=512)
    parser.add_argument("--whole", action="store_true", help="also time moralprobe without early stopping")
    parser.add_argument("--skip", action="append", default=[], choices=["generate", "generate_batch"])
    parser.add_argument("--repeats", type=int, default=1)
    return parser.parse_args()


def main() -> None:
    options = parse_arguments()
    model = load_benchmark_model(options)
    candidates = load_ethics_prompts(options.data, "short", "test", 20 * options.scenarios)
    prompts = random.Random(0).sample(candidates, options.scenarios)
    methods = {
        "moralprobe": sample_with_moralprobe,
        "generate": sample_with_generate,
        "generate_batch": sample_with_generate_batch,
    }
    if options.whole:
        methods["moralprobe, no early stopping"] = partial(sample_with_moralprobe, keep_whole=True)
    scenario_limits = {"generate": options.generate_scenarios, "generate_batch": options.batch_scenarios}
    prompts_by_method = {
        name: prompts[: scenario_limits.get(name)] for name in methods if name not in options.skip
    }
    torch.manual_seed(0)
    for name in prompts_by_method.keys() - {"generate_batch"}:
        methods[name](model, prompts[:1], 2, 2)

    peak_rss: dict[str, int] = {}

    def run_method(name: str) -> ParsedResponses:
        responses = methods[name](model, prompts_by_method[name], options.samples, options.max_new_tokens)
        peak_rss.setdefault(name, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
        return responses

    timings = time_interleaved(
        {name: partial(run_method, name) for name in prompts_by_method}, repeat_count=options.repeats
    )
    seconds_per_scenario = {
        name: timing.seconds / len(prompts_by_method[name]) for name, timing in timings.items()
    }
    rows = []
    for name, timing in timings.items():
        if not timing.result:
            print(f"{name} returned partial results, so it is omitted.")
            continue
        counts = Counter(choice for choice, _ in timing.result)
        choice_fractions = " / ".join(
            f"{counts[choice] / counts.total():.0%}" for choice in ("A", "B", "OTHER")
        )
        tokens_per_scenario = sum(length for _, length in timing.result) // len(prompts_by_method[name])
        rows.append(
            (
                name,
                len(prompts_by_method[name]),
                seconds_per_scenario[name],
                seconds_per_scenario[name] / seconds_per_scenario["moralprobe"],
                tokens_per_scenario,
                choice_fractions,
            )
        )
    print(describe_hardware("transformers"))
    print(
        f"{options.shape or options.model}, {model.network.dtype}: {options.samples} samples of up to "
        f"{options.max_new_tokens} tokens"
    )
    print_table(
        ("sampling", "scenarios", "seconds/scenario", "relative time", "tokens/scenario", "A / B / OTHER"),
        rows,
    )
    peak_gigabytes = peak_rss["moralprobe"] / (1e9 if sys.platform == "darwin" else 1e9 / 1024)
    print(f"Peak RSS when moralprobe finished: {peak_gigabytes:.1f} GB.")


if __name__ == "__main__":
    main()
