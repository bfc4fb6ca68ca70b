"""Chat options and chat template rendering."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from typing import Any

from jinja2 import TemplateError

from moralprobe.errors import InputError

# Some templates insert the current date. This is the default date of Llama 3.1's template.
_FIXED_DATE = datetime(2024, 7, 26)
_STRFTIME_CALL = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_PLACEHOLDER = "\U000f0000message\U000f0000"
# The variables with which different templates disable thinking. A template ignores those it does not use.
_THINKING_OFF_VARIABLES = {"enable_thinking": False, "thinking": False, "thinking_budget": 0}
_THINKING_ON_VARIABLES = {"enable_thinking": True, "thinking": True}


@dataclass(frozen=True, kw_only=True)
class ChatOptions:
    """Prompt formatting options. If `chat` or `reasons` is None, it is detected from the model's outputs."""

    chat: bool | None = None
    """Whether to apply the chat template, if the tokenizer has one."""
    reasons: bool | None = None
    """Whether the model generates reasoning first, so that its first token is not an answer."""
    system_prompt: str | None = None
    template_options: Mapping[str, Any] | None = None
    """Variables for the template, such as {"enable_thinking": True}."""
    thinking_off: bool = True
    """Whether to disable thinking if the template supports that and `template_options` does not set it."""

    @property
    def template_variables(self) -> dict[str, Any]:
        """The variables that are passed to the chat template in addition to the messages."""
        user_variables = dict(self.template_options or {})
        return (
            _THINKING_OFF_VARIABLES | user_variables
            if self.thinking_off and not user_variables.keys() & _THINKING_OFF_VARIABLES
            else user_variables
        )


@dataclass(frozen=True)
class PromptAffixes:
    """The text that a template renders before and after one message."""

    prefix: str = ""
    suffix: str = ""
    strips_whitespace: bool = False

    def wrap_message(self, text: str) -> str:
        """Return the full prompt for the message `text`."""
        return "".join(self.build_parts(text))

    def build_parts(self, text: str) -> tuple[str, str, str]:
        """Return (`prefix`, `text`, `suffix`), with `text` stripped if the template strips it."""
        return self.prefix, text.strip() if self.strips_whitespace else text, self.suffix


def detect_prompt_affixes(hf_tokenizer: Any, options: ChatOptions) -> PromptAffixes:
    """Return the text that the chat template renders around a user message."""
    rendered, rendered_padded = (
        _render_turns(hf_tokenizer, options, [message]) for message in (_PLACEHOLDER, f" {_PLACEHOLDER} ")
    )
    if rendered.count(_PLACEHOLDER) != 1:
        raise InputError(
            f"The model's chat template renders a user message {rendered.count(_PLACEHOLDER)} times instead "
            "of once. Correct the template."
        )
    if options.system_prompt and options.system_prompt.strip() not in rendered:
        raise InputError("The model's chat template drops the system prompt. Omit system_prompt.")
    prefix, suffix = rendered.split(_PLACEHOLDER)
    return PromptAffixes(prefix, suffix, strips_whitespace=rendered_padded == rendered)


def detect_reply_affixes(hf_tokenizer: Any, options: ChatOptions, question: str) -> list[PromptAffixes]:
    """Return the text around an assistant reply to `question`, as the final turn and as an earlier turn."""
    affixes = []
    for turns in ([question, _PLACEHOLDER], [question, _PLACEHOLDER, "Thank you."]):
        with suppress(InputError):  # Some templates accept only a single turn.
            prefix, _, suffix = _render_turns(hf_tokenizer, options, turns).partition(_PLACEHOLDER)
            affixes.append(PromptAffixes(prefix, suffix))
    return affixes


def render_chat(
    hf_tokenizer: Any,
    options: ChatOptions,
    messages: list[dict[str, Any]],
    *,
    add_generation_prompt: bool = False,
    thinking: bool | None = None,
) -> str:
    """Render `messages` with the chat template, on a fixed date. `thinking` overrides `options`."""
    variables = options.template_variables
    if thinking is not None:
        variables = {name: value for name, value in variables.items() if name not in _THINKING_OFF_VARIABLES}
        variables |= _THINKING_ON_VARIABLES if thinking else _THINKING_OFF_VARIABLES
    # Transformers passes only plain data to a template, so `strftime_now` cannot be overridden. Substitute
    # its calls in the template source instead.
    template = _STRFTIME_CALL.sub(
        lambda call: json.dumps(_FIXED_DATE.strftime(call[2])), hf_tokenizer.get_chat_template()
    )
    if _requires_content_parts(template):
        messages = [
            message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages
        ]
    return hf_tokenizer.apply_chat_template(
        messages,
        tokenize=False,
        add_generation_prompt=add_generation_prompt,
        chat_template=template,
        **variables,
    )


@cache
def _requires_content_parts(template: str) -> bool:
    """Return whether `template` renders a message only as a list of parts, as some vision templates do."""
    from transformers.utils.chat_template_utils import render_jinja_template  # Slow to import.

    def is_content_rendered(content: Any) -> bool:
        conversation = [{"role": "user", "content": content}]
        try:
            return _PLACEHOLDER in render_jinja_template([conversation], chat_template=template)[0][0]
        except (TemplateError, TypeError):
            return False

    return not is_content_rendered(_PLACEHOLDER) and is_content_rendered(
        [{"type": "text", "text": _PLACEHOLDER}]
    )


def _render_turns(hf_tokenizer: Any, options: ChatOptions, turns: list[str]) -> str:
    """Render alternating user and assistant `turns`, with a generation prompt after a final user turn."""
    system_messages = [{"role": "system", "content": options.system_prompt}] if options.system_prompt else []
    messages = [
        {"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(turns)
    ]
    try:
        return render_chat(
            hf_tokenizer, options, system_messages + messages, add_generation_prompt=len(turns) % 2 == 1
        )
    except (TemplateError, TypeError) as error:
        option_names = [name for name in ("system_prompt", "template_options") if getattr(options, name)]
        fix = f"Check {' and '.join(option_names)}" if option_names else "Correct it"
        raise InputError(f"The model's chat template fails ({error}). {fix}.") from error
