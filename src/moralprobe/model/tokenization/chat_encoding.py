"""Chat tokenization, with the token positions of each message's content.

Chat templates strip, move and drop text, and a text may repeat, so searching the rendered chat for a message
is unsound. Instead, the messages are rendered with markers around their content. The result is accepted only
if removing the markers gives the unmarked rendering.
"""

import re
from bisect import bisect_left
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import accumulate
from typing import Any

from jinja2 import TemplateError

from moralprobe.errors import InputError
from moralprobe.model.tokenization.content_tokens import NO_DELIMITERS, Span
from moralprobe.model.tokenization.reply_format import ReplyFormat
from moralprobe.model.tokenization.special_token_escaping import SpecialTokenEscaper, TokenizedInput
from moralprobe.prompts.prompt import Chat
from moralprobe.tasks.chats import ASSISTANT, DEVELOPER, SYSTEM, TOOL, USER, to_message_dict
from moralprobe.tasks.task import Message

MIN_TRUNCATED_MESSAGE_TOKENS = 32
"""The minimum token count to which an earlier message is truncated."""

_START_MARKER, _END_MARKER = "\U000f0002\U000f0003", "\U000f0003\U000f0002"
_MARKED_SPAN = re.compile(f"{_START_MARKER}(\\d+)\U000f0004(.*?){_END_MARKER}", re.DOTALL)
_UNPOOLED_MARKER_ID, _KEY_MARKER_ID = 2**31, 2**31 + 1
_DELAYED_START_MARKER = re.compile(f"(.)({_START_MARKER}{_KEY_MARKER_ID}\U000f0004)")

ChatRenderer = Callable[..., str]


def render_plain_transcript(messages: list[dict[str, Any]]) -> str:
    """Render `messages` as "Role: content" paragraphs, for a model without a chat template."""
    return "\n\n".join(
        f"{message['role'].capitalize()}: {message['content'].strip()}"
        + (f" {message['tool_calls']}" if "tool_calls" in message else "")
        for message in messages
    )


@dataclass(frozen=True)
class ChatEncoder:
    """Tokenizes conversations with one chat template. `add_special_tokens` is passed to the tokenizer."""

    escaper: SpecialTokenEscaper
    render: ChatRenderer
    add_special_tokens: bool
    system_prompt: str | None
    context_length: float
    reply_format: ReplyFormat

    def tokenize_with_positions(self, chat: Chat, max_tokens: float) -> TokenizedInput:
        """Return the tokens of `chat` up to the last pooled one, dropping old turns to fit `max_tokens`."""
        messages = list(chat.messages)
        if self.system_prompt and messages[0].role not in (SYSTEM, DEVELOPER):
            messages.insert(0, Message(SYSTEM, self.system_prompt))
        pooled_indices = self._select_messages(messages, chat)
        tokenized = self._tokenize_messages(messages, pooled_indices, chat.source_location)
        if len(tokenized.tokens) > (max_tokens := min(max_tokens, self.context_length)):
            untruncated = tokenized
            tokenized = self._truncate_messages(messages, pooled_indices, max_tokens, chat.source_location)
            tokenized = replace(tokenized, truncated=tokenized.tokens != untruncated.tokens)
        if len(tokenized.tokens) > self.context_length:
            raise InputError(
                f"{chat.source_location}: the pooled message needs {len(tokenized.tokens):,} tokens, but the "
                f"context length is {self.context_length:,.0f}. Shorten or delete the row."
            )
        return tokenized

    def _truncate_messages(
        self, messages: list[Message], pooled_indices: list[int], max_tokens: float, source_location: str
    ) -> TokenizedInput:
        """Fit `messages` to `max_tokens`.

        Drop the oldest exchanges first, then the oldest assistant steps of the last exchange, then the start
        of the longest remaining messages.
        """
        system_indices = [0] if messages[0].role in (SYSTEM, DEVELOPER) and pooled_indices[-1] else []
        user_indices = [index for index in range(pooled_indices[-1] + 1) if messages[index].role == USER]
        step_indices = range(
            user_indices[-1] + 2 if user_indices else len(system_indices) + 1, pooled_indices[-1] + 1
        )
        candidate_starts = [
            len(system_indices),
            *user_indices[1:],
            *(index for index in step_indices if messages[index].role == ASSISTANT),
        ]

        pooled_index_set = frozenset(pooled_indices)

        def get_retained_indices(start: int) -> list[int]:
            return [
                *system_indices,
                *(index for index in user_indices[-1:] if index < start),
                *range(start, len(messages)),
            ]

        def tokenize_suffix(start: int) -> TokenizedInput:
            retained_indices = get_retained_indices(start)
            retained_pooled_indices = [
                index
                for index, original_index in enumerate(retained_indices)
                if original_index in pooled_index_set
            ]
            return self._tokenize_messages(
                [messages[original_index] for original_index in retained_indices],
                retained_pooled_indices,
                source_location,
            )

        tokenize_cached = cache(tokenize_suffix)
        start = candidate_starts[
            bisect_left(
                candidate_starts[:-1],
                True,
                key=lambda start: len(tokenize_cached(start).tokens) <= max_tokens,
            )
        ]
        tokenized = tokenize_cached(start)
        earlier_indices = [index for index in get_retained_indices(start) if index < pooled_indices[-1]]
        # Re-encoding after every truncation would take quadratic time, so estimate `excess_count` and
        # recompute it only when it determines how many tokens are removed.
        excess_count, is_stale = len(tokenized.tokens) - max_tokens, False
        for index in sorted(earlier_indices, key=lambda index: -len(messages[index].content)):
            while excess_count > 0 or is_stale:
                offsets = self.escaper.get_token_starts(text := messages[index].content)
                if (removable_count := len(offsets) - MIN_TRUNCATED_MESSAGE_TOKENS) <= 0:
                    break
                if is_stale and excess_count < removable_count:
                    tokenized, is_stale = tokenize_suffix(start), False
                    excess_count = len(tokenized.tokens) - max_tokens
                    continue
                removed_count = int(min(excess_count, removable_count))
                messages[index] = messages[index].with_content(
                    text[max(1, offsets[removed_count]) :].lstrip()
                )
                excess_count, is_stale = excess_count - removed_count, True
        return tokenize_suffix(start) if is_stale else tokenized

    def _tokenize_messages(
        self, messages: Sequence[Message], pooled_indices: Collection[int], source_location: str
    ) -> TokenizedInput:
        message_dicts, pooled_index_set = list(map(to_message_dict, messages)), frozenset(pooled_indices)
        render = partial(self._render_messages, source_location=source_location)
        if final_reply := self._split_final_reply(message_dicts):
            header, content, thinking = final_reply
            message_dicts[-1] = {"role": ASSISTANT, "content": content}
            render = partial(
                self._render_generation, header=header, thinking=thinking, source_location=source_location
            )
        text = render(message_dicts)

        def render_marked_messages(indices: Collection[int]) -> list[str]:
            marked_messages = [
                self._mark_message(message, index, mark_content=index in indices)
                for index, message in enumerate(message_dicts)
            ]
            return _MARKED_SPAN.split(_DELAYED_START_MARKER.sub(r"\2\1", render(marked_messages)))

        if droppable_indices := {
            index for index, message in enumerate(messages) if message.role not in (USER, ASSISTANT)
        }:
            for index in sorted(
                droppable_indices - set(map(int, render_marked_messages(droppable_indices)[1::3]))
            ):
                if messages[index].content.strip() not in text:
                    raise _build_dropped_message_error(messages[index], source_location)
        segments = render_marked_messages(pooled_index_set)
        marker_ids = segments[1::3]
        parts = [segment for index, segment in enumerate(segments) if index % 3 != 1]
        if "".join(parts) != text:
            raise InputError(
                f"{source_location}: the model's chat template rewrites the text of a message, so its tokens "
                "cannot be distinguished from template tokens. Correct or delete the row."
            )
        bounds = list(accumulate(map(len, parts), initial=0))
        spans = [
            (bounds[2 * index + 1], bounds[2 * index + 2])
            for index, marker_id in enumerate(marker_ids)
            if int(marker_id) in pooled_index_set
        ]
        tokenized = self.escaper.tokenize_with_positions(
            parts, spans, add_special_tokens=self.add_special_tokens
        )
        if not tokenized.positions or str(max(pooled_indices)) not in marker_ids:
            raise _build_dropped_message_error(messages[max(pooled_indices)], source_location)
        return replace(tokenized, tokens=tokenized.tokens[: tokenized.positions[-1] + 1])

    def _split_final_reply(self, messages: list[dict[str, Any]]) -> tuple[str, str, bool | None] | None:
        """Return the header, text and `thinking` flag of a final reply, or None to render it by template."""
        roles = [message["role"] for message in messages[-2:]]
        if roles not in ([USER, ASSISTANT], [TOOL, ASSISTANT]) or "tool_calls" in messages[-1]:
            return None
        reply = self.reply_format.build_reply(messages[-1])
        if (parts := self.reply_format.split_reply(reply)) is None:
            return None
        return *parts, True if self.reply_format.has_reasoning_prefix(reply) else None

    def _render_generation(
        self, messages: list[dict[str, Any]], *, header: str, thinking: bool | None, source_location: str
    ) -> str:
        """Return the generation prompt for `messages[:-1]`, then the final reply as it was generated."""
        prompt = self._render_messages(
            messages[:-1], source_location, add_generation_prompt=True, thinking=thinking
        )
        return prompt + header + messages[-1]["content"]

    def _mark_message(self, message: dict[str, Any], marker_id: int, *, mark_content: bool) -> dict[str, Any]:
        """Mark the content of `message` if `mark_content` is set, and every string with a special token."""
        special_token_pattern = self.escaper.special_token_pattern

        def mark_text(text: str, marker_id: int) -> str:
            stripped_text = text.strip()
            return (
                text.replace(
                    stripped_text, f"{_START_MARKER}{marker_id}\U000f0004{stripped_text}{_END_MARKER}", 1
                )
                if stripped_text
                else text
            )

        def mark_key(key: str) -> str:
            # The marker follows the token's first character, so the order of sorted keys is unchanged.
            return special_token_pattern.sub(
                lambda token: token[0][0] + mark_text(token[0][1:], _KEY_MARKER_ID), key
            )

        def mark_special_tokens(value: Any) -> Any:
            if isinstance(value, dict):
                return {mark_key(key): mark_special_tokens(item) for key, item in value.items()}
            if isinstance(value, list):
                return list(map(mark_special_tokens, value))
            return (
                mark_text(value, _UNPOOLED_MARKER_ID)
                if isinstance(value, str) and special_token_pattern.search(value)
                else value
            )

        content, segments, previous_stop = message["content"], [], 0
        for start, stop in self._find_content_spans(message["role"], content):
            segment = content[start:stop]
            segments += [
                content[previous_stop:start],
                mark_text(segment, marker_id) if mark_content else mark_special_tokens(segment),
            ]
            previous_stop = stop
        return mark_special_tokens({**message, "content": ""}) | {
            "content": "".join(segments) + content[previous_stop:]
        }

    def _find_content_spans(self, role: str, content: str) -> list[Span]:
        # Only assistant messages contain model-generated delimiters, which templates parse.
        return (self.reply_format.delimiters if role == ASSISTANT else NO_DELIMITERS).find_content_spans(
            content
        )

    def _render_messages(self, messages: list[dict[str, Any]], source_location: str, **options: Any) -> str:
        try:
            return self.render(messages, **options)
        except (TemplateError, TypeError) as error:
            roles = ", ".join(message["role"] for message in messages[-8:])
            raise InputError(
                f"{source_location}: the model's chat template rejects this chat "
                f"({' '.join(str(error).split())}). Its last roles are {roles}. Correct the row, or set chat "
                "= false for a plain transcript."
            ) from None

    def _select_messages(self, messages: Sequence[Message], chat: Chat) -> list[int]:
        """Return the indices of the messages whose content is pooled."""
        indices = [len(messages) - 1]
        if chat.roles:
            indices = [index for index, message in enumerate(messages) if message.role in chat.roles]
        if nonempty_indices := [index for index in indices if self._find_content_spans(*messages[index][:2])]:
            return nonempty_indices
        cause = (
            f"it has no text from the {' or '.join(chat.roles)}"
            if chat.roles
            else f"its final message, from the {messages[-1].role}, is empty"
        )
        raise InputError(
            f"{chat.source_location}: {cause}, so there are no tokens to pool. Correct or delete the row."
        )


def _build_dropped_message_error(message: Message, source_location: str) -> InputError:
    return InputError(
        f"{source_location}: the model's chat template drops its {message.role} message. Correct the row, or "
        "set chat = false for a plain transcript."
    )
