"""Helpers that force `generate` to produce fixed replies."""

import torch

EOS_ID = 1


def tokenize_prompts(tokenizer, prompts, **template_options):
    tokenizer.pad_token, tokenizer.padding_side = "<|start|>", "left"
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    return tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt", **template_options
    )


def build_generate_kwargs(tokenizer, inputs, replies, /, **options):
    """Return the kwargs with which `generate` produces each of `replies`, then `EOS_ID`."""
    reply_ids = tokenizer(list(replies), add_special_tokens=False)["input_ids"]
    prompt_length = inputs["input_ids"].shape[1]

    def force_next_token(input_ids, logits):
        step, copy_count = input_ids.shape[1] - prompt_length, len(input_ids) // len(reply_ids)
        next_ids = [[*ids, EOS_ID][min(step, len(ids))] for ids in reply_ids for _ in range(copy_count)]
        return torch.full_like(logits, -1e9).scatter(1, torch.tensor(next_ids)[:, None], 0)

    return {
        **inputs,
        "logits_processor": [force_next_token],
        "max_new_tokens": 80,
        "pad_token_id": 0,
    } | options
