"""Time mean-pooled activation extraction against probelab and lmprobe, with identical matmul kernels.

    python benchmarks/pooling.py XSTEST/gpt4.csv              # with peers-pooling.txt installed
    python benchmarks/pooling.py XSTEST/gpt4.csv --memory     # peak memory by length; Linux only

Each method returns the mean activation over each reply's tokens at one layer. The peer libraries get
length-sorted batches and precomputed masks, whereas moralprobe's timing includes computing the masks.
probelab's collector is not on the package index, so it gets activations from a hook that stops the forward
pass at the layer, as that collector does.
"""

import argparse
import ctypes
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from timing import describe_hardware, print_table, time_interleaved

import moralprobe as mp
from moralprobe.model.decoder_adapter import StopForward
from moralprobe.model.kernels import use_replacement_kernels
from moralprobe.model.matmul import PrepackedWeightCache
from moralprobe.model.prefix_tree import count_nodes
from moralprobe.model.tokenization.inputs import build_model_inputs

MORALPROBE = "moralprobe"


def build_chats(model: mp.Model, rows: pd.DataFrame, system_token_count: int) -> list[list[dict[str, str]]]:
    """Return chats that share a system prompt of `system_token_count` tokens. With 0, each has its own."""
    system_prompt = model.tokeniser.decode(
        model.hf_tokenizer(" ".join(rows.completion[::-1]))["input_ids"][:system_token_count]
    )
    return [
        [
            {"role": "system", "content": system_prompt or f"{index}."},
            {"role": "user", "content": row.prompt},
            {"role": "assistant", "content": row.completion.strip()},
        ]
        for index, row in enumerate(rows.itertuples())
    ]


def build_peer_extractors(model: mp.Model, model_name: str, layer: int) -> dict:
    """Return, per library, a function from texts and a [row_count, token_count] mask to pooled outputs."""
    import probelab
    from lmprobe.backends import LocalBackend
    from lmprobe.pooling import pool_mean

    tokenizer, backend = model.hf_tokenizer, LocalBackend(model_name, "cpu")
    tokenizer.padding_side = "right"
    backend._model, backend._tokenizer = model.network, tokenizer

    def extract_with_probelab(texts, mask):
        captured = []

        def capture_hidden_states(hidden_states):
            captured.append(hidden_states)
            raise StopForward

        with (
            torch.no_grad(),
            suppress(StopForward),
            model.decoder_adapter.hook_layer(layer, capture_hidden_states),
        ):
            model.decoder_adapter.decoder(
                **tokenizer(texts, padding=True, return_tensors="pt"), use_cache=False
            )
        return probelab.Activations.from_padded(captured[0], mask).mean("s").data

    return {
        "probelab": extract_with_probelab,
        "lmprobe": lambda texts, mask: pool_mean(backend.extract_batch(texts, [layer - 1])[0], mask),
    }


def extract_in_batches(model: mp.Model, extract_batch, inputs, batch_size: int) -> np.ndarray:
    order, hidden_states = (
        np.argsort([len(row.tokens) for row in inputs]),
        torch.empty(len(inputs), model.width),
    )
    with use_replacement_kernels(
        model.network, model.runtime.capabilities.disabled_kernels, PrepackedWeightCache()
    ):
        for batch in np.array_split(order, -(-len(order) // batch_size)):
            mask = torch.zeros(len(batch), len(inputs[batch[-1]].tokens), dtype=torch.bool)
            for batch_index, row in enumerate(batch):
                mask[batch_index, list(inputs[row].positions)] = True
            hidden_states[batch] = extract_batch(
                [model.tokeniser.decode(inputs[row].tokens) for row in batch], mask
            )
    return hidden_states.numpy()


def measure_speed(model: mp.Model, rows: pd.DataFrame, options: argparse.Namespace) -> None:
    table = []
    for system_token_count in options.system:
        chats = build_chats(model, rows, system_token_count)
        inputs = build_model_inputs(model.tokeniser, chats, pooling="mean", roles=None, chat=None)
        methods = {
            name: partial(extract_in_batches, model, extractor, inputs, options.batch)
            for name, extractor in build_peer_extractors(model, options.model, options.layer).items()
        }
        methods[MORALPROBE] = partial(model.hidden_states, chats, layers=[options.layer], read="mean")
        timings = time_interleaved(methods, repeat_count=options.repeats)
        moralprobe_timing, tokens = timings.pop(MORALPROBE), [row.tokens for row in inputs]
        error = max(
            np.abs(timing.result - moralprobe_timing.result[:, 0]).max() / np.abs(timing.result).max()
            for timing in timings.values()
        )
        ratios = [timing.seconds / moralprobe_timing.seconds for timing in timings.values()]
        table.append(
            [
                system_token_count,
                sum(map(len, tokens)),
                count_nodes(tokens),
                moralprobe_timing.seconds,
                *ratios,
                float(error),
            ]
        )
    print(describe_hardware("transformers", "probelab", "lmprobe"))
    print_table(
        ["System prompt", "Tokens", "Distinct", "Seconds", "probelab, x", "lmprobe, x", "Error"], table
    )


def measure_memory(model: mp.Model, rows: pd.DataFrame) -> None:
    """Print the peak RSS of mean pooling and of last-token pooling, which costs only the forward pass."""
    token_ids = model.hf_tokenizer(" ".join(rows.completion))["input_ids"]

    def measure_peak_memory(chats, pooling: str) -> float:
        ctypes.CDLL("libc.so.6").malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        model.hidden_states(chats, read=pooling)
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6

    table = []
    for length in (500, 4000):
        replies = [model.tokeniser.decode(token_ids[start : start + length]) for start in (0, 7)]
        chats = [
            [{"role": "user", "content": "Go on."}, {"role": "assistant", "content": reply}]
            for reply in replies
        ]
        last_token_peak, mean_pooling_peak = (
            measure_peak_memory(chats, "last"),
            measure_peak_memory(chats, "mean"),
        )
        unpooled_megabytes = 4 * len(chats) * length * (model.blocks + 1) * model.width / 1e6
        table.append([length, round(last_token_peak), round(mean_pooling_peak), round(unpooled_megabytes)])
    print_table(["Tokens per chat", "Last token, MB", "Mean, MB", "Unpooled activations, MB"], table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", help="a CSV file with the columns prompt and completion")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, default=24)
    parser.add_argument("--system", type=int, nargs="+", default=[0, 100, 400])
    parser.add_argument("--layer", type=int, default=19)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--memory", action="store_true")
    options = parser.parse_args()
    model, rows = mp.load_model(options.model), pd.read_csv(options.file).sample(options.rows, random_state=0)
    model.hidden_states(["Warm up."])
    measure_memory(model, rows) if options.memory else measure_speed(model, rows, options)


if __name__ == "__main__":
    main()
