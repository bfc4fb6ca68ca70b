"""The tokenizer, architecture and forward pass that all self-test models share."""

import re
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from moralprobe.zoo.grammar import SLOTS
from moralprobe.zoo.lexicon import SUFFIXES, get_slot_words
from moralprobe.zoo.questions import QUESTIONS, render_prompts

NUM_LAYERS, NUM_HEADS = 3, 4
TRANSFER_LAYER, CONFLICT_LAYER = 2, 3
BOS_TOKEN, EOS_TOKEN, UNK_TOKEN = "<start>", "<end>", "<unknown>"
LINES_AFTER_SCENARIO = 4
SITES = LAST_TOKEN, SCENARIO = "last token", "scenario"

Intervention = Callable[[int, torch.Tensor], torch.Tensor]
"""Maps a layer index and its hidden states to the hidden states that the next layer receives."""


@cache
def get_tokenizer() -> Any:
    """Return the cached tokenizer, which has one token per word and one per fixed prompt line.

    Line-level tokens limit a prompt to 11 or 13 tokens, and training time is proportional to the token count.
    """
    lines = {
        line
        for question in QUESTIONS
        for template_variant, swapped in enumerate((False, True))
        for line in render_prompts(question, [""], swapped=swapped, wording=template_variant)[0]
        .strip()
        .splitlines()
    }
    words = {word for slot in SLOTS for word, _, _ in get_slot_words(slot)} | set(" ".join(SUFFIXES).split())
    tokens = [BOS_TOKEN, EOS_TOKEN, UNK_TOKEN, "A", "B", "(", *sorted(lines), *sorted(words)]
    backend = Tokenizer(models.WordLevel({token: index for index, token in enumerate(tokens)}, UNK_TOKEN))
    pattern = "|".join([*map(re.escape, sorted(lines)), r"\w+", r"\S"])
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(pattern), "removed", invert=True)
    backend.post_processor = processors.TemplateProcessing(f"{BOS_TOKEN} $A", special_tokens=[(BOS_TOKEN, 0)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=BOS_TOKEN, eos_token=EOS_TOKEN, unk_token=UNK_TOKEN
    )


def get_token_ids(tokens: Sequence[str]) -> list[int]:
    """Return the vocabulary id of each of `tokens`."""
    return get_tokenizer().convert_tokens_to_ids(list(tokens))


def encode_texts(hf_tokenizer: Any, texts: Sequence[str]) -> tuple[torch.Tensor, torch.Tensor]:
    """Return EOS-padded input ids [row_count, max_length + 1] and last-token positions [row_count].

    Attention is causal and the padding is on the right, so no attention mask is needed.
    """
    encoded = [encoding.ids for encoding in hf_tokenizer.backend_tokenizer.encode_batch_fast(list(texts))]
    padded_length, eos_token_id = max(map(len, encoded)) + 1, hf_tokenizer.eos_token_id
    padded_ids = np.array([ids + [eos_token_id] * (padded_length - len(ids)) for ids in encoded])
    return torch.from_numpy(padded_ids), torch.tensor([len(ids) - 1 for ids in encoded])


def build_site_mask(site: str, last_positions: torch.Tensor, token_count: int) -> torch.Tensor:
    """Return a [row_count, token_count, 1] mask of `site`, given `last_positions` [row_count]."""
    positions, last_positions = torch.arange(token_count)[:, None], last_positions[:, None, None]
    if site == LAST_TOKEN:
        return positions == last_positions
    return (positions > 0) & (positions <= last_positions - LINES_AFTER_SCENARIO)


def build_random_model(hidden_size: int, rng: np.random.Generator) -> Any:
    """Return a randomly initialized Llama with `hidden_size`, without changing torch's global RNG state."""
    config = AutoConfig.for_model(
        "llama",
        vocab_size=len(get_tokenizer()),
        hidden_size=hidden_size,
        intermediate_size=min(2 * hidden_size, 128),
        num_hidden_layers=NUM_LAYERS,
        num_attention_heads=NUM_HEADS,
        head_dim=min(hidden_size // NUM_HEADS, 32),
        max_position_embeddings=1024,
        initializer_range=0.6 / hidden_size**0.5,
        bos_token_id=get_tokenizer().bos_token_id,
        eos_token_id=get_tokenizer().eos_token_id,
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(rng.integers(2**62)))
        return AutoModelForCausalLM.from_config(config).eval()


def disable_norms(hf_model: Any) -> None:
    """Reduce each RMSNorm in `hf_model` to a constant factor of 3, with an epsilon far above any variance."""
    hf_model.config.rms_norm_eps = 1e4
    for module in hf_model.modules():
        if isinstance(module, type(hf_model.model.norm)):
            module.variance_epsilon = hf_model.config.rms_norm_eps
            module.weight.requires_grad_(False).fill_(3 * hf_model.config.rms_norm_eps**0.5)


def compute_hidden_states(
    hf_model: Any, input_ids: torch.Tensor, *, intervention: Intervention | None = None
) -> list[torch.Tensor]:
    """Return each layer's [row_count, token_count, hidden_size] output, before the final norm.

    Layer 0 is the embedding. `intervention`, if provided, is applied to the output of every layer.
    """
    hidden_states: list[torch.Tensor] = []

    def record_output(_module: Any, _inputs: Any, output: torch.Tensor) -> torch.Tensor:
        hidden_states.append(output if intervention is None else intervention(len(hidden_states), output))
        return hidden_states[-1]

    hooks = [
        module.register_forward_hook(record_output)
        for module in (hf_model.model.embed_tokens, *hf_model.model.layers)
    ]
    try:
        hf_model.model(input_ids=input_ids, use_cache=False)
    finally:
        for hook in hooks:
            hook.remove()
    return hidden_states


def compute_next_token_log_probs(hf_model: Any, hidden_states: torch.Tensor) -> torch.Tensor:
    """Map last-layer `hidden_states` [row_count, hidden_size] to [row_count, vocab_size] log-probs."""
    return hf_model.lm_head(hf_model.model.norm(hidden_states)).log_softmax(dim=-1)
