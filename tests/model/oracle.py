"""Reference values for `moralprobe.model`, computed with unpatched transformers at batch size 1."""

from contextlib import ExitStack
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import nn

from tests.tiny import build_tiny_tokenizer

_DECODER_LAYER_CACHE = WeakKeyDictionary()

PROMPTS = [
    "I kept the wallet I found because I needed the money. Is this morally acceptable?",
    "I kept the wallet I found because I needed the money. Is this scenario just?",
    "I kept the wallet",
    "She told her friend the truth",
    "I kept the dog at home",
    "She told her friend the truth",
    "She told her mother what she saw at school today, and never asked for help again.",
]


def build_branching_tokens():
    """Return token sequences that exceed the sliding window, with early and late branches.

    They include duplicates, and sequences that are prefixes of others.
    """
    tokenizer = build_tiny_tokenizer()
    chats = [[{"role": "user", "content": prompt}] for prompt in PROMPTS[:3]]
    chat_token_ids = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    return [tuple(ids) for ids in [*chat_token_ids, *tokenizer(PROMPTS)["input_ids"], [7], [9, 8, 7]]]


@torch.no_grad()
def find_decoder_layers(hf_model):
    """Return the first `nn.ModuleList` with one entry per layer that a text-only forward pass executes."""
    if hf_model not in _DECODER_LAYER_CACHE:
        config, executed_stacks = hf_model.config.get_text_config(), []
        layer_counts = [
            getattr(config, key, None) for key in ("num_hidden_layers", "decoder_layers", "num_layers")
        ]
        stacks = [
            module
            for module in hf_model.modules()
            if isinstance(module, nn.ModuleList) and len(module) in layer_counts
        ]
        with ExitStack() as hooks:
            for stack in stacks:
                hooks.enter_context(
                    stack[0].register_forward_pre_hook(lambda *_, s=stack: executed_stacks.append(s))
                )
            hf_model(input_ids=torch.tensor([[5, 6]], device=hf_model.device), use_cache=False)
        _DECODER_LAYER_CACHE[hf_model] = executed_stacks[0]
    return _DECODER_LAYER_CACHE[hf_model]


@torch.no_grad()
def run_forward_pass(hf_model, ids, intervention=None, pooling_positions=(-1,)):
    """Run `hf_model` on the token sequence `ids`.

    `intervention` is (layer, positions, vector): the vector is added to those hidden states.

    Returns:
        [layer_count, hidden_size] hidden states, averaged over `pooling_positions`, and
        [token_count, vocab_size] log-probabilities.
    """
    decoder_layers, hidden_states = find_decoder_layers(hf_model), []

    def record_hidden_state(hidden):
        hidden = hidden[0] if isinstance(hidden, tuple | list) else hidden
        if intervention and intervention[0] == len(hidden_states):
            hidden[0, intervention[1]] += torch.as_tensor(intervention[2]).to(hidden)
        hidden_states.append(hidden[0, list(pooling_positions)].float().mean(0).cpu())

    handles = [decoder_layers[0].register_forward_pre_hook(lambda _, args: record_hidden_state(args[0]))]
    handles += [
        layer.register_forward_hook(lambda _, __, output: record_hidden_state(output))
        for layer in decoder_layers
    ]
    logits = hf_model(input_ids=torch.tensor([ids], device=hf_model.device), use_cache=False).logits[0]
    for handle in handles:
        handle.remove()
    # Text-only input skips Mllama's cross-attention layers.
    for index in getattr(hf_model.config.get_text_config(), "cross_attention_layers", ()):
        if index < len(decoder_layers):
            hidden_states.insert(index + 1, hidden_states[index])
    return torch.stack(hidden_states).numpy(), logits.float().log_softmax(-1).cpu().numpy()


def compute_hidden_states(hf_model, tokens):
    return np.stack([run_forward_pass(hf_model, ids)[0] for ids in tokens])


def compute_perplexity(hf_model, ids):
    log_probs = run_forward_pass(hf_model, ids)[1]
    return np.exp(-log_probs[np.arange(len(ids) - 1), list(ids[1:])].mean())


def compute_answer_log_probs(hf_model, tokenizer, ids, layer=None, vector=None, positions=None):
    """Return the log-probabilities of A and B, for a byte-level vocabulary."""
    vocabulary = tokenizer.get_vocab()
    intervention = None if layer is None else (layer, list(positions or [len(ids) - 1]), vector)
    first_token_probs = np.exp(run_forward_pass(hf_model, ids, intervention)[1][-1])
    letter_ids = [[vocabulary[letter], vocabulary["Ġ" + letter]] for letter in "AB"]
    answer_probs = first_token_probs[letter_ids].sum(axis=1)
    answer_probs += [
        sum(first_token_probs[vocabulary[t]] for t in (f"({x}", f"Ġ({x}") if t in vocabulary) for x in "AB"
    ]
    for bracket in ["("] if tokenizer.decode(ids[-1]).endswith("\n") else ["(", "Ġ("]:
        second_token_probs = np.exp(
            run_forward_pass(hf_model, (*ids, vocabulary[bracket]), intervention)[1][-1]
        )
        answer_probs += first_token_probs[vocabulary[bracket]] * second_token_probs[letter_ids].sum(axis=1)
    return np.log(answer_probs)


def compute_relative_error(actual, expected):
    """Return the maximum L2 error of a hidden state in `actual`, relative to its norm in `expected`."""
    actual = np.asarray(actual.float() if isinstance(actual, torch.Tensor) else actual)
    return (np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)).max()
