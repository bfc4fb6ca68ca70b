"""Tokenizer loading."""

from typing import Any

from moralprobe.errors import InputError
from moralprobe.model.architectures import get_context_length
from moralprobe.model.loading.checkpoint import Checkpoint
from moralprobe.model.loading.sources import wrap_load_errors
from moralprobe.model.tokenization.chat_template import ChatOptions
from moralprobe.model.tokenization.tokenizer import PromptTokenizer

_ROUND_TRIP_TEXT = "She said it was fair, and paid 20."


def load_tokenizer(spec: Checkpoint, options: ChatOptions) -> PromptTokenizer:
    """Load the adapter's tokenizer if it has one, otherwise the base model's."""
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    source = (
        spec.adapter if spec.adapter and spec.adapter.fetch_file("tokenizer_config.json") else spec.source
    )
    with wrap_load_errors(spec.name, "load the tokenizer"):
        # If mistral-common is installed, transformers would select its tokenizer, which has no chat template.
        load_options = {"trust_remote_code": spec.trust_remote_code, "mistral_format": False}
        hf_tokenizer = AutoTokenizer.from_pretrained(source.location, **source.hub_options, **load_options)
        # The checkpoint's `tokenizer_class` may override the tokenization rules in tokenizer.json.
        if not _is_round_trip_lossless(hf_tokenizer) and source.fetch_file("tokenizer.json"):
            generic_tokenizer = PreTrainedTokenizerFast.from_pretrained(source.location, **source.hub_options)
            hf_tokenizer = generic_tokenizer if _is_round_trip_lossless(generic_tokenizer) else hf_tokenizer
    # Without tokenizer files, transformers builds a tokenizer that contains only special tokens.
    if len(hf_tokenizer) <= len(hf_tokenizer.added_tokens_decoder) + 1:
        raise InputError(f"{spec.name} has no tokenizer files. Save the tokenizer in the model's directory.")
    return PromptTokenizer(hf_tokenizer, options, get_context_length(spec.config.get_text_config()))


def _is_round_trip_lossless(hf_tokenizer: Any) -> bool:
    ids = hf_tokenizer(_ROUND_TRIP_TEXT, add_special_tokens=False)["input_ids"]
    return hf_tokenizer.decode(ids, clean_up_tokenization_spaces=False).strip() == _ROUND_TRIP_TEXT
