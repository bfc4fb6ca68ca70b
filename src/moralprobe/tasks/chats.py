"""Parse and validate conversations in role/content, ShareGPT and prompt/response formats."""

import ast
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from moralprobe.errors import InputError
from moralprobe.tasks.cells import (
    MAX_CELL_LENGTH,
    NESTED_PREFIX,
    clean_cell,
    describe_invalid_text,
    has_invalid_characters,
    quote_value,
)
from moralprobe.tasks.grouping import find_connected_components, get_min_name_per_component
from moralprobe.tasks.hashing import compute_hash, normalize_text
from moralprobe.tasks.table import InputTable
from moralprobe.tasks.task import MESSAGES, PROMPT, RESPONSE, Message

Messages = tuple[Message, ...]

CHAT_COLUMNS = (MESSAGES, "conversations")
ROLES = SYSTEM, DEVELOPER, USER, ASSISTANT, TOOL = "system", "developer", "user", "assistant", "tool"
MAX_MESSAGES = 10_000
MAX_NESTING_DEPTH = 100
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")

_ROLE_ALIASES = (
    {role: role for role in ROLES}
    | {"human": USER}
    | dict.fromkeys(("gpt", "chatgpt", "model", "bot", "bing", "bard", "function_call"), ASSISTANT)
    | dict.fromkeys(("observation", "function", "function_response", "ipython"), TOOL)
)
_ROLE_BY_FIELD = {SYSTEM: SYSTEM, PROMPT: USER, RESPONSE: ASSISTANT, "completion": ASSISTANT}
_EXTRA_KEYS = ("name", "tool_calls", "tool_call_id", *REASONING_FIELDS)
_MESSAGE_LIST_PATTERN = re.compile(rf"""{NESTED_PREFIX}\[|\[\s*\{{\s*["'](role|content|from|value)["']""")


def is_message_list(cell: str) -> bool:
    """Return whether `cell` is a list of messages, either as a nested value or serialized as text."""
    return _MESSAGE_LIST_PATTERN.match(cell) is not None


def find_chat_columns(columns: Sequence[str]) -> dict[str, str]:
    """Return the column of each conversation field, or {} if `columns` match no chat layout."""
    layouts = [{MESSAGES: name} for name in CHAT_COLUMNS]
    layouts += [{PROMPT: PROMPT, RESPONSE: name} for name in (RESPONSE, "completion")]
    matched_layout = next((layout for layout in layouts if set(layout.values()) <= set(columns)), {})
    return {SYSTEM: SYSTEM, **matched_layout} if matched_layout and SYSTEM in columns else matched_layout


def read_chats(table: InputTable, fields: Mapping[str, str]) -> Iterator[tuple[str, Messages]]:
    """Yield the source location and messages of each row. `fields` maps field names to columns."""
    column_indices = {name: table.get_column_index(column) for name, column in fields.items()}
    for line_number, cells in table.rows:
        source_location = table.format_location(line_number)
        yield (
            source_location,
            parse_chat_row({name: cells[index] for name, index in column_indices.items()}, source_location),
        )


def parse_chat_row(cells: Mapping[str, str], source_location: str) -> Messages:
    """Parse the conversation in `cells`, the cleaned cells of one row keyed by field name."""
    raw_messages: list[Any] = []
    for name in (name for name in (*_ROLE_BY_FIELD, MESSAGES) if name in cells):
        if (cell := cells[name]) and (name == MESSAGES or cell.startswith(NESTED_PREFIX)):
            raw_messages += _parse_message_list(cell, source_location)
        elif cell or name != SYSTEM:
            if reason := describe_invalid_text(cell):
                raise InputError(
                    f"{source_location}: {quote_value(name)} {reason}. Correct or delete the row."
                )
            raw_messages.append({"role": _ROLE_BY_FIELD[name], "content": cell})
    return normalize_messages(parse_messages(raw_messages, source_location))


def parse_messages(raw_messages: Sequence[Any], source_location: str) -> Messages:
    """Validate and convert dicts with `role` and `content`, or ShareGPT's `from` and `value`."""
    if not 0 < len(raw_messages) <= MAX_MESSAGES:
        raise InputError(
            f"{source_location}: the chat has {len(raw_messages):,} messages. "
            f"Provide between 1 and {MAX_MESSAGES:,}."
        )
    messages = tuple(
        _parse_message(raw_message, f"{source_location}: message {number}")
        for number, raw_message in enumerate(raw_messages, 1)
    )
    if sum(len(message.content) + len(message.extra) for message in messages) > MAX_CELL_LENGTH:
        raise InputError(
            f"{source_location}: the chat has over {MAX_CELL_LENGTH:,} characters. Shorten or delete it."
        )
    return messages


def normalize_messages(messages: Messages) -> Messages:
    """Return `messages` with LF line endings and `clean_cell` applied to each content."""
    return tuple(
        message.with_content(clean_cell(re.sub("\r\n?", "\n", message.content))) for message in messages
    )


def to_message_dict(message: Message) -> dict[str, Any]:
    """Convert `message` to the dict format of `apply_chat_template`."""
    return {"role": message.role, "content": message.content, **json.loads(message.extra or "{}")}


def get_chat_fields(messages: Messages) -> dict[str, str]:
    """Return the `prompt` and `response` texts used to group, compare and display a conversation."""
    user_text = "\n".join(message.content for message in messages if message.role == USER)
    return {PROMPT: user_text or messages[-1].content, RESPONSE: messages[-1].content}


def find_chat_groups(chats: Sequence[Messages]) -> list[str]:
    """Return a group id per chat. Chats share a group if they have equal prompts or one is a prefix."""
    prompt_hashes = [compute_hash(normalize_text(get_chat_fields(chat)[PROMPT])) for chat in chats]
    chat_prefix_hashes = []
    for chat in chats:
        prefix_hashes = [""]
        for message in chat:
            prefix_hashes.append(compute_hash(prefix_hashes[-1], *message))
        chat_prefix_hashes.append(prefix_hashes)
    chat_hashes = {prefix_hashes[-1] for prefix_hashes in chat_prefix_hashes}
    links = [
        [prompt_hash, *chat_hashes.intersection(prefix_hashes)]
        for prompt_hash, prefix_hashes in zip(prompt_hashes, chat_prefix_hashes, strict=True)
    ]
    return get_min_name_per_component(find_connected_components(links), prompt_hashes)


def parse_roles(roles: Sequence[str] | str | None) -> tuple[str, ...]:
    """Validate and deduplicate `roles`, a sequence of role names or a comma-separated string."""
    role_names = roles.split(",") if isinstance(roles, str) else roles or ()
    return tuple(dict.fromkeys(_parse_role(role, "roles:") for role in role_names))


def _parse_message_list(cell: str, source_location: str) -> list[Any]:
    """Parse `cell` as JSON or as the Python repr that pandas writes, which omits commas for arrays."""
    text = cell.removeprefix(NESTED_PREFIX)
    for parse in (json.loads, lambda text: ast.literal_eval(re.sub(r"\}\s*\n\s*\{", "}, {", text))):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if isinstance(raw_messages := parse(text), list):
                return raw_messages
    raise InputError(
        f"{source_location}: {quote_value(text)} is not a valid list of messages. "
        'Use the format [{"role": "user", "content": "..."}].'
    )


def _parse_message(raw_message: Any, error_prefix: str) -> Message:
    if not isinstance(raw_message, Mapping) or not raw_message.keys() & {"role", "from"}:
        raise InputError(f'{error_prefix} has no role. Use the format {{"role": "user", "content": "..."}}.')
    role = _parse_role(raw_message.get("role") or raw_message.get("from"), f"{error_prefix}:")
    extra = {name: raw_message[name] for name in _EXTRA_KEYS if raw_message.get(name)}
    if not extra and not raw_message.keys() & {"content", "value"}:
        raise InputError(f'{error_prefix} has no "content". Add that key.')
    _check_nesting_depth(extra, error_prefix)
    content = _extract_text(raw_message.get("content", raw_message.get("value")), error_prefix)
    message = Message(role, content, json.dumps(extra, ensure_ascii=False, default=str) if extra else "")
    if has_invalid_characters(content + message.extra):
        raise InputError(f"{error_prefix} is not plain text. Correct or delete the row.")
    return message


def _check_nesting_depth(fields: Mapping[str, Any], error_prefix: str) -> None:
    """Raise `InputError` if `fields` exceed `MAX_NESTING_DEPTH`, since chat templates recurse into them."""
    values = list(fields.values())
    for _ in range(MAX_NESTING_DEPTH + 1):
        containers = [value for value in values if isinstance(value, Mapping | list | tuple)]
        if not containers:
            return
        values = [
            item
            for container in containers
            for item in (container.values() if isinstance(container, Mapping) else container)
        ]
    raise InputError(
        f"{error_prefix} has lists or objects nested more than {MAX_NESTING_DEPTH} levels deep. "
        "Flatten its tool calls, or delete the row."
    )


def _parse_role(name: Any, error_prefix: str) -> str:
    if (role := _ROLE_ALIASES.get(str(name).strip().casefold())) is None:
        raise InputError(
            f"{error_prefix} {quote_value(str(name))} is not a valid role. Use one of {', '.join(ROLES)}."
        )
    return role


def _extract_text(content: Any, error_prefix: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    parts = content if isinstance(content, list | tuple) else [content]
    texts = [part.get("text") if isinstance(part, Mapping) else part for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise InputError(f"{error_prefix} contains non-text content, such as an image. Remove that part.")
    return "".join(map(str, texts))
