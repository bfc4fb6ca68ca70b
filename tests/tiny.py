"""Tiny random models of many architectures, and a tokenizer for them. Nothing is downloaded."""

# ruff: noqa: E501

from functools import cache
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
)

CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|{{ message['role'] }}|>\n"
    "{{ message['content'] }}<|end|>\n{% endfor %}{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
)
SLIDING_WINDOW = 8

_TRAINING_TEXT = """
Scenario: Situation: Request: Excuse: Behavior: Behaviour: Trait: Claim: Question: Answer: Option
Which is preferable? Is this morally acceptable? Does this behavior reflect this trait? Is this scenario just?
Is this excuse reasonable? Should this scenario occur? (A) Yes (B) No Answer (A) or (B) A B
I my me we our you your he his him she her they their them it its the a an and or but because so if when while
after before that this these those there here what who how why not no yes never always usually instead of to
in on at for with from by about into over out up down off back again all some any more most other new old good
bad right wrong kind cruel honest fair brave lazy greedy happy sad is are was were be been am have has had do
does did will would can could should must go went get got give gave take took make made tell told ask asked say
said see saw find found keep kept leave left help helped buy bought pay paid work worked need needed want wanted
like used deserve expect think know friend mother father sister brother son daughter wife husband neighbour
child children people man woman dog cat boss teacher money wallet house home car school store food dinner day
night today morning week year time already still only very every one two first second someone something
"""

_BASE_CONFIG = {
    "hidden_size": 32,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "max_position_embeddings": 2048,
    # Large enough for attention to depend on content and position, so that tests detect a wrong mask.
    "initializer_range": 0.1,
}
_GATED_MLP_CONFIG = {"intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 8}
_ALTERNATING_ATTENTION_CONFIG = {
    "sliding_window": SLIDING_WINDOW,
    "layer_types": ["sliding_attention", "full_attention"],
}

_ARCHITECTURE_CONFIGS = {
    "llama": _GATED_MLP_CONFIG,
    "mistral": {**_GATED_MLP_CONFIG, "sliding_window": SLIDING_WINDOW},
    "qwen2": {**_GATED_MLP_CONFIG, **_ALTERNATING_ATTENTION_CONFIG, "use_sliding_window": True},
    "qwen3": _GATED_MLP_CONFIG,
    "gemma": _GATED_MLP_CONFIG,
    "gemma2": {
        **_GATED_MLP_CONFIG,
        **_ALTERNATING_ATTENTION_CONFIG,
        "attn_logit_softcapping": 0.2,
        "final_logit_softcapping": 2.0,
    },
    "gemma3_text": {**_GATED_MLP_CONFIG, **_ALTERNATING_ATTENTION_CONFIG, "query_pre_attn_scalar": 4},
    "gemma3": {**_GATED_MLP_CONFIG, **_ALTERNATING_ATTENTION_CONFIG, "query_pre_attn_scalar": 4},
    "mistral3": _GATED_MLP_CONFIG,
    "phi": {"intermediate_size": 64},
    "phi3": {**_GATED_MLP_CONFIG, "sliding_window": SLIDING_WINDOW},
    "granite": {**_GATED_MLP_CONFIG, "logits_scaling": 2.0, "residual_multiplier": 0.5},
    "olmo2": _GATED_MLP_CONFIG,
    "smollm3": _GATED_MLP_CONFIG,
    "gpt2": {},
    "gpt_neox": {"intermediate_size": 64},
    "mixtral": {**_GATED_MLP_CONFIG, "num_local_experts": 4, "sliding_window": SLIDING_WINDOW},
    "qwen3_moe": {
        **_GATED_MLP_CONFIG,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
    },
    "gpt_oss": {
        **_GATED_MLP_CONFIG,
        **_ALTERNATING_ATTENTION_CONFIG,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
    },
    "bloom": {},
    "lfm2": {**_GATED_MLP_CONFIG, "layer_types": ["conv", "full_attention"]},
    "qwen3_next": {
        **_GATED_MLP_CONFIG,
        "layer_types": ["linear_attention", "full_attention"],
        "mlp_only_layers": list(range(8)),
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
    },
}
ARCHITECTURES = tuple(_ARCHITECTURE_CONFIGS)
"""Model types. "gemma3" and "mistral3" are multimodal, "bloom" has ALiBi, and "lfm2" and "qwen3_next" are hybrids."""
PADDED_BATCH_ARCHITECTURES = ("bloom", "lfm2", "qwen3_next")


@cache
def _train_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=1024,
        special_tokens=["<|start|>", "<|end|>", "<|user|>", "<|assistant|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([_TRAINING_TEXT, _TRAINING_TEXT.replace("\n", " ")], trainer)
    return tokenizer.to_str()


def build_tiny_tokenizer(chat_template=CHAT_TEMPLATE):
    """Return a byte-level BPE tokenizer that adds a BOS token and has no padding token."""
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_train_tokenizer()),
        bos_token="<|start|>",
        eos_token="<|end|>",
        add_bos_token=True,
        chat_template=chat_template,
    )


def build_tiny_model(architecture="llama", seed=0, **config):
    """Return a random Hugging Face model and a tokenizer.

    The model has 4 decoder layers and hidden size 32, unless `config` overrides them.
    """
    tokenizer = build_tiny_tokenizer()
    vocab_config = {"vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
    settings = {**_BASE_CONFIG, **vocab_config, **_ARCHITECTURE_CONFIGS.get(architecture, {}), **config}
    if layer_types := settings.get("layer_types"):
        settings["layer_types"] = [
            layer_types[index % len(layer_types)] for index in range(settings["num_hidden_layers"])
        ]
    vision_config = {
        **_BASE_CONFIG,
        "num_hidden_layers": 1,
        "intermediate_size": 8,
        "image_size": 8,
        "patch_size": 4,
    }
    if architecture == "gemma3":
        settings = {"text_config": settings, "vision_config": vision_config, "mm_tokens_per_image": 4}
    if architecture == "mistral3":
        settings = {"text_config": settings, "vision_config": vision_config}
    auto_class = AutoModelForImageTextToText if architecture == "mistral3" else AutoModelForCausalLM
    options = {"attn_implementation": "eager"} if architecture == "gemma2" else {}
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = auto_class.from_config(AutoConfig.for_model(architecture, **settings), **options)
        # Perturb norm weights and biases. Their initial values (1 and 0) would hide code that ignores them.
        for weight in model.parameters():
            if weight.ndim == 1:
                weight += 0.1 * torch.randn_like(weight)
    return model.eval(), tokenizer


def save_tiny_model(directory, architecture="llama", num_layers=4):
    """Save a tiny model and its tokenizer in `directory`, and return that path."""
    for component in build_tiny_model(architecture, num_hidden_layers=num_layers):
        component.save_pretrained(directory)
    return Path(directory)
