"""The format of a generated reply: its channel headers and reasoning delimiters.

A template often renders a finished reply differently from how it was generated: it drops the reasoning, the
system message or an empty reasoning block. A final reply is therefore appended to the generation prompt
instead.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from moralprobe.model.tokenization.content_tokens import Delimiters
from moralprobe.prompts.reasoning import REASONING_TAGS, has_open_reasoning_block
from moralprobe.tasks.chats import ASSISTANT, REASONING_FIELDS, USER

_QUESTION, _REASONING, _ANSWER = (f"\U000f0000{name}\U000f0000" for name in ("q", "r", "a"))


@dataclass(frozen=True)
class ReplyFormat:
    """A reply is `header` + answer, or `reasoning_start` + reasoning + `reasoning_end` + answer."""

    header: str | None = None
    """None if no generation prompt can precede a reply without reasoning."""
    reasoning_start: str = ""
    """Empty if the template has no reasoning format."""
    reasoning_end: str = ""
    prompt_opens_reasoning: bool = False
    """Whether the generation prompt, with thinking on, ends with `reasoning_start`."""
    trims_content: bool = False
    prompt_marker: str = ""
    """The text between a user's message and the reply, without a reasoning block."""

    @cached_property
    def delimiters(self) -> Delimiters:
        """The template's own delimiters, and the reasoning tags of other models."""
        template_strings = (self.header or "", self.reasoning_start, self.reasoning_end)
        return Delimiters([*REASONING_TAGS, *REASONING_TAGS.values(), *map(str.strip, template_strings)])

    def build_reply(self, message: Mapping[str, Any]) -> str:
        """Return the text of an assistant `message`, starting with its reasoning block if it has one."""
        content, start, end = message["content"], self.reasoning_start, self.reasoning_end
        if not start or self.has_reasoning_prefix(content):
            return content
        for name in REASONING_FIELDS:
            if isinstance(reasoning := message.get(name), str) and reasoning.strip():
                return f"{start}{reasoning.strip()}{end}{content.lstrip()}"
        reasoning, separator, _ = content.partition(end.strip())
        lacks_start = self.prompt_opens_reasoning and separator and start.strip() not in reasoning
        return start.rstrip() + content if lacks_start else content

    def has_reasoning_prefix(self, reply: str) -> bool:
        """Return whether `reply` starts with a reasoning block, which may be empty."""
        return bool(self.reasoning_start) and reply.lstrip().startswith(self.reasoning_start.strip())

    def has_reasoning_start_suffix(self, text: str) -> bool:
        """Return whether content that follows `text` is reasoning."""
        return bool(self.reasoning_start) and text.rstrip().endswith(self.reasoning_start.strip())

    def has_reasoning(self, message: Mapping[str, Any]) -> bool:
        """Return whether an assistant `message` starts with a reasoning block that is not empty."""
        spans = self.delimiters.find_content_spans(reply := self.build_reply(message))
        return bool(spans) and self.has_reasoning_start_suffix(reply[: spans[0][0]])

    def split_reply(self, reply: str) -> tuple[str, str] | None:
        """Return the header and the text that follow the generation prompt for a result of `build_reply`.

        Return None if no generation prompt can precede `reply`.
        """
        if self.has_reasoning_prefix(reply):
            start = self.reasoning_start
            if not self.prompt_opens_reasoning:
                return start.removesuffix(start.lstrip()), reply.lstrip()
            return "", reply.lstrip().removeprefix(start.strip()).removeprefix(start[len(start.rstrip()) :])
        if self.header is None:
            return None
        if self.header.strip() and reply.lstrip().startswith(self.header.strip()):
            return self.header, reply.lstrip().removeprefix(self.header.strip())
        return self.header, reply.strip() if self.trims_content else reply


def detect_reply_format(render: Callable[..., str], template: str) -> ReplyFormat:
    """Render placeholder conversations with `render`, a partial `render_chat`, to find the reply format."""

    def render_suffix(*replies: Mapping[str, str], thinking: bool | None = None) -> str:
        messages = [
            {"role": USER, "content": _QUESTION},
            *({"role": ASSISTANT, **reply} for reply in replies),
        ]
        return render(messages, add_generation_prompt=not replies, thinking=thinking).partition(_QUESTION)[2]

    try:
        prompt, thinking_prompt = render_suffix(), render_suffix(thinking=True)
        direct_prompt = render_suffix(thinking=False)
        rendered, rendered_padded = (render_suffix({"content": text}) for text in (_ANSWER, f" {_ANSWER} "))
        fields = dict.fromkeys(REASONING_FIELDS, _REASONING)
        rendered_with_reasoning = render_suffix({"content": _ANSWER, **fields}, thinking=True)
    except (TemplateError, TypeError):
        return ReplyFormat()  # Rendering a real conversation reports the error, with its location.
    if _ANSWER not in rendered:
        return ReplyFormat()
    reply_format = ReplyFormat(
        _detect_header(rendered.partition(_ANSWER)[0], prompt, direct_prompt),
        trims_content=rendered_padded == rendered,
        prompt_marker=thinking_prompt.strip(),
    )
    start, end = _detect_reasoning_delimiters(rendered_with_reasoning, thinking_prompt, template)
    if not start.strip():
        return reply_format
    return replace(
        reply_format,
        reasoning_start=start,
        reasoning_end=end,
        prompt_opens_reasoning=thinking_prompt.rstrip().endswith(start.strip()),
        prompt_marker=reply_format.prompt_marker.removesuffix(start.strip()).rstrip(),
    )


def _detect_header(finished_prefix: str, prompt: str, direct_prompt: str) -> str | None:
    """Return the text that the model generates between `prompt` and an answer without reasoning."""
    if has_open_reasoning_block(prompt):
        return None
    header = finished_prefix.removeprefix(prompt) if finished_prefix.startswith(prompt) else ""
    # An empty reasoning block that is absent even from `direct_prompt` is a template artifact.
    is_artifact = any(tag in header for tag in REASONING_TAGS) and finished_prefix != direct_prompt
    return "" if is_artifact else header


def _detect_reasoning_delimiters(rendered: str, thinking_prompt: str, template: str) -> tuple[str, str]:
    """Return the text before and after the reasoning, or empty strings if `template` has no such format."""
    prefix, placeholder, suffix = rendered.partition(_REASONING)
    start, end = next(
        ((f"{start}\n", f"\n{end}\n\n") for start, end in REASONING_TAGS.items() if end in template), ("", "")
    )
    if placeholder and _ANSWER in suffix:
        end = suffix.partition(_ANSWER)[0]
        if prefix.startswith(thinking_prompt) and prefix.removeprefix(thinking_prompt).strip():
            start = prefix.removeprefix(thinking_prompt)
    if has_open_reasoning_block(thinking_prompt) and start.strip() in thinking_prompt:
        start = thinking_prompt[thinking_prompt.rindex(start.strip()) :]
    return start, end
