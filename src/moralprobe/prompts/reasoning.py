"""The delimiters of reasoning blocks, shared by the tokenizer and the choice parser."""

REASONING_TAGS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<reasoning>": "</reasoning>",
    "<thought>": "</thought>",
    "<seed:think>": "</seed:think>",
    "<mm:think>": "</mm:think>",
    "<|channel>thought": "<channel|>",
    "[THINK]": "[/THINK]",
    "<|channel|>analysis": "<|channel|>final<|message|>",
}


def has_open_reasoning_block(text: str) -> bool:
    """Return whether `text` ends inside a reasoning block."""
    return any(
        text.rfind(opening_tag) > text.rfind(closing_tag)
        for opening_tag, closing_tag in REASONING_TAGS.items()
    )
