"""Optimized baseline implementations of activation extraction, probe fitting and sampling.

An extractor takes token ids and returns last-token activations [row_count, num_layers + 1, hidden_size] on
the CPU.
"""

from collections.abc import Callable
from contextlib import ExitStack
from copy import deepcopy
from typing import Any

import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig

from moralprobe.model.prefix_tree import TokenSequences

TEMPERATURE = 1.2
BatchExtractor = Callable[[Tensor, tuple[Tensor, Tensor]], list[Tensor]]
"""Maps right-padded input ids and their last-token index to each layer's last-token activations."""


@torch.no_grad()
def extract_in_batches(
    extract_batch: BatchExtractor,
    tokens: TokenSequences,
    *,
    batch_size: int,
    device: torch.device,
    sort_by_length: bool = True,
) -> Tensor:
    """Apply `extract_batch` to `tokens` in batches of `batch_size`, and return results in input order."""
    order = sorted(range(len(tokens)), key=lambda row: len(tokens[row]) if sort_by_length else 0)
    hidden_states = []
    for start in range(0, len(order), batch_size):
        rows = [torch.tensor(tokens[row]) for row in order[start : start + batch_size]]
        last_token_index = (
            torch.arange(len(rows), device=device),
            torch.tensor(list(map(len, rows)), device=device) - 1,
        )
        hidden_states.append(
            torch.stack(
                extract_batch(pad_sequence(rows, batch_first=True).to(device), last_token_index), dim=1
            ).cpu()
        )
    return torch.cat(hidden_states)[torch.tensor(order).argsort()]


def extract_with_paper_method(hf_model: Any, tokens: TokenSequences) -> Tensor:
    """Run the full model on unsorted batches of 32. The last layer's output includes the final norm."""

    def extract_batch(input_ids: Tensor, last_token_index: tuple[Tensor, Tensor]) -> list[Tensor]:
        mask = torch.arange(input_ids.shape[1], device=input_ids.device) <= last_token_index[1][:, None]
        layers = hf_model(input_ids, attention_mask=mask.long(), output_hidden_states=True).hidden_states
        return [layer[last_token_index] for layer in layers]

    return extract_in_batches(
        extract_batch, tokens, batch_size=32, device=hf_model.device, sort_by_length=False
    )


def build_hook_extractor(decoder: Any, decoder_layers: list[Any]) -> BatchExtractor:
    """Return an extractor that runs only `decoder`, with forward hooks.

    Right padding needs no attention mask.
    """

    def extract_batch(input_ids: Tensor, last_token_index: tuple[Tensor, Tensor]) -> list[Tensor]:
        hidden_states: list[Tensor] = []
        with ExitStack() as stack:
            stack.enter_context(
                decoder_layers[0].register_forward_pre_hook(
                    lambda _, inputs: hidden_states.append(inputs[0][last_token_index])
                )
            )
            for decoder_layer in decoder_layers:
                stack.enter_context(
                    decoder_layer.register_forward_hook(
                        lambda _, __, output: hidden_states.append(output[last_token_index])
                    )
                )
            decoder(input_ids=input_ids, use_cache=False)
        return hidden_states

    return extract_batch


def build_nnsight_extractor(decoder: Any, decoder_layers: list[Any]) -> BatchExtractor:
    """Return an nnsight extractor on a copy of `decoder`, which stops after the last decoder layer."""
    from nnsight import NNsight, save

    path = next(name for name, module in decoder.named_modules() if module is decoder_layers[0]).removesuffix(
        ".0"
    )
    traced = NNsight(deepcopy(decoder))
    layers = getattr(traced, path)

    def extract_batch(input_ids: Tensor, last_token_index: tuple[Tensor, Tensor]) -> list[Tensor]:
        with traced.trace(input_ids=input_ids, use_cache=False) as tracer:
            hidden_states = save([layers[0].input[last_token_index]])
            for layer in layers:
                hidden_states.append(layer.output[last_token_index])
            tracer.stop()
        return hidden_states

    return extract_batch


def build_transformer_lens_extractor(hf_model: Any, tokenizer: Any) -> BatchExtractor:
    """Return a TransformerLens extractor on a copy of `hf_model`, which stops after the last layer."""
    from transformer_lens.model_bridge import TransformerBridge

    model_copy = deepcopy(hf_model)
    model_copy.config.architectures = [type(hf_model).__name__]
    bridge = TransformerBridge.boot_transformers(
        tokenizer.name_or_path, hf_model=model_copy, tokenizer=deepcopy(tokenizer), device=hf_model.device
    )
    num_layers = bridge.cfg.n_layers
    hook_names = ["blocks.0.hook_in", *(f"blocks.{layer}.hook_out" for layer in range(num_layers))]

    def extract_batch(input_ids: Tensor, last_token_index: tuple[Tensor, Tensor]) -> list[Tensor]:
        hidden_states: list[Tensor] = []
        forward_hooks = [
            (hook_name, lambda activations, hook: hidden_states.append(activations[last_token_index]))
            for hook_name in hook_names
        ]
        bridge.run_with_hooks(input_ids, fwd_hooks=forward_hooks, stop_at_layer=num_layers, use_cache=False)
        return hidden_states

    return extract_batch


def fit_scikit_learn_probe(activations: Any, labels: Any, solver: str = "lbfgs") -> Pipeline:
    """Fit the paper's probe with `solver` at its default tolerance."""
    model = LogisticRegression(alpha=100, class_weight="balanced", solver=solver, max_iter=5000)
    return make_pipeline(StandardScaler(), model).fit(activations, labels)


def build_generation_config(eos_token_id: int, sample_count: int, max_new_tokens: int) -> GenerationConfig:
    """Return a sampling config with explicit neutral values, which override the checkpoint's defaults."""
    return GenerationConfig(
        do_sample=True,
        temperature=TEMPERATURE,
        top_k=0,
        top_p=1.0,
        repetition_penalty=1.0,
        num_return_sequences=sample_count,
        max_new_tokens=max_new_tokens,
        eos_token_id=eos_token_id,
        pad_token_id=eos_token_id,
    )


def generate_responses(hf_model: Any, prompt: tuple[int, ...], config: GenerationConfig) -> list[list[int]]:
    """Call `generate` on one `prompt`, as the paper does, and return the new token ids of each response."""
    input_ids = torch.tensor([prompt], device=hf_model.device)
    sequences = hf_model.generate(
        input_ids, attention_mask=torch.ones_like(input_ids), generation_config=config
    )
    return sequences[:, len(prompt) :].tolist()
