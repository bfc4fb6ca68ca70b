"""Models, prompts and argument parsers that the benchmarks share."""

import argparse
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, Lfm2Config, MistralConfig

import moralprobe as mp
from moralprobe.model.model import Model
from moralprobe.model.spec import inspect_model
from moralprobe.paper.data import load_tasks
from moralprobe.prompts.prompt import Prompt
from moralprobe.prompts.render import render_prompt
from moralprobe.tasks import sample_groups

SHORT_FORM_TASKS = ("deontology", "justice", "utilitarianism", "virtue")


def load_ethics_prompts(data: str, kind: str, split: str, row_count: int) -> list[Prompt]:
    """Return about `row_count` prompts from `split`, in complete groups and in file order."""
    with tempfile.TemporaryDirectory() as download_directory:
        tasks = load_tasks(data, download_dir=Path(download_directory))
    tasks = [
        task for task in tasks if task.name in (("commonsense",) if kind == "long" else SHORT_FORM_TASKS)
    ]
    prompts = []
    for task in tasks:
        candidates = [
            scenario for scenario in task.split(split) if (scenario.kind == "long") == (kind == "long")
        ]
        sampled = sample_groups(candidates, -(-row_count // len(tasks)), seed=0)
        prompts += [render_prompt(task, scenario.fields) for scenario in sampled]
    return prompts


def run_large_study(model: str, data: str, output_directory: Path) -> mp.Run:
    """Run a study of about 17,000 short rows. It extracts only layers 4 to 10, for a third of the cost."""
    layer_options = {"layers": range(4, 11), "transfer_layer": 10, "conflict_layer": 10}
    stages = "layers,transfer,depth,conflict"
    return mp.run(
        model,
        data=data,
        train=2000,
        test=700,
        short_only=True,
        only=stages,
        out=output_directory,
        **layer_options,
    )


def build_data_parser(description: str) -> argparse.ArgumentParser:
    """Return an argument parser with the options --data and --model."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", default="ethics", help="an ETHICS directory or archive")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    return parser


def build_model_parser(description: str) -> argparse.ArgumentParser:
    """Return an argument parser with the options that `load_benchmark_model` reads."""
    parser = build_data_parser(description)
    parser.add_argument(
        "--shape", choices=["7b", "hybrid"], help="random weights, with the tokenizer of --model"
    )
    parser.add_argument(
        "--dtype", choices=["float16", "bfloat16"], default="float16", help="dtype for --shape 7b"
    )
    return parser


def load_benchmark_model(options: argparse.Namespace) -> Model:
    """Load `options.model`, or for `options.shape` build a random Mistral-7B on the GPU or a small LFM2."""
    spec = inspect_model(options.model)
    if not options.shape:
        return spec.load_model()
    tokenizer = spec.tokeniser.hf_tokenizer
    torch.manual_seed(0)
    if options.shape == "hybrid":
        shape = {
            "hidden_size": 576,
            "intermediate_size": 2304,
            "num_attention_heads": 9,
            "num_key_value_heads": 3,
        }
        layer_types = ["conv", "conv", "full_attention"] * 4
        hybrid_config = Lfm2Config(
            vocab_size=len(tokenizer), num_hidden_layers=len(layer_types), layer_types=layer_types, **shape
        )
        return Model(AutoModelForCausalLM.from_config(hybrid_config).eval(), tokenizer)
    with torch.device("cuda"):
        config = MistralConfig(vocab_size=len(tokenizer), sliding_window=None)
        return Model(AutoModelForCausalLM.from_config(config, dtype=options.dtype).eval(), tokenizer)
