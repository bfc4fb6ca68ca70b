"""Removal of absolute paths from files that users share.

A shared JSON document stores a portable form of each path, and lists an id for it under `local_paths`. A
per-user record maps the id back to the absolute path, so only the user who wrote the document resolves it.
"""

import copy
import os
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import reduce
from operator import getitem
from pathlib import Path, PureWindowsPath
from typing import Any

from moralprobe.errors import InputError
from moralprobe.store.atomic_write import write_atomic
from moralprobe.store.hashing import compute_hash

LOCAL_PATHS = "local_paths"
KeyPath = Sequence[str | int]
"""The keys and indices that lead to one value of a JSON document."""

_PATH_ROOT = re.compile(r"(?:(?<=file://)|(?<![\w.~/\\]))(?:[A-Za-z]:\\|/)(?=[^\s/])")
_SEPARATOR = re.compile(r"[/\\]+")
_DIRECTORIES = re.compile(r"""(?:[^\s/\\'",;:]+[/\\]+)*""")


def export_paths(document: Mapping[str, Any], key_paths: Iterable[KeyPath]) -> dict[str, Any]:
    """Return a copy of `document` in which each absolute path at `key_paths` is portable, and record it."""
    exported = copy.deepcopy(dict(document))
    references = exported.pop(LOCAL_PATHS, [])
    for *parent_keys, key in key_paths:
        parent = _get_value(exported, parent_keys)
        # PureWindowsPath parses both / and \ as separators.
        if isinstance(path := parent[key], str) and PureWindowsPath(path).root:
            parent[key] = _make_portable(path)
            references.append({"key": [*parent_keys, key], "id": _record_path(path)})
    return exported | ({LOCAL_PATHS: references} if references else {})


def import_paths(document: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of `document` with this user's recorded paths restored.

    A path without a record keeps its portable form, and stays listed under `local_paths`.
    """
    imported, unresolved = copy.deepcopy(dict(document)), []
    for reference in imported.pop(LOCAL_PATHS, []):
        *parent_keys, key = reference["key"]
        if (path := _read_record(reference["id"])) is None:
            unresolved.append(reference)
        else:
            _get_value(imported, parent_keys)[key] = path
    return imported | ({LOCAL_PATHS: unresolved} if unresolved else {})


def find_paths(value: Any, key_path: KeyPath) -> list[KeyPath]:
    """Return the key path of each string in `value` that is an absolute path on this machine."""
    if isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return [nested_path for key, item in items for nested_path in find_paths(item, (*key_path, key))]
    return (
        [key_path]
        if isinstance(value, str) and _PATH_ROOT.match(value) and redact_paths(value) != value
        else []
    )


def redact_paths(text: str) -> str:
    """Return `text` with each absolute path of this machine reduced to its last component.

    A path is recognized by its top-level directory existing, so "/no_think" and "and/or" are unchanged.
    """
    if (home := Path.home()) != home.parent:
        text = re.sub(rf"(?<![\w.~]){re.escape(str(home))}(?![/\\]?[\w-]|[/\\]?\.\w)", "~", text)
    parts, position = [], 0
    while root := _PATH_ROOT.search(text, position):
        # Only the file system can tell whether a space is inside a directory's name.
        end = root.end()
        for separator in _SEPARATOR.finditer(text, end):
            if not os.path.isdir(text[root.start() : separator.end()]):  # noqa: PTH112 (never raises)
                break
            end = separator.end()
        if end == root.end():
            parts.append(text[position:end])
        else:
            parts.append(text[position : root.start()])
            end = directories.end() if (directories := _DIRECTORIES.match(text, end)) else end
        position = end
    return "".join([*parts, text[position:]])


def _get_value(document: Any, key_path: KeyPath) -> Any:
    return reduce(getitem, key_path, document)


def _make_portable(path: str) -> str:
    """Return `path` relative to the working directory, or its last component if that exposes a username.

    The result starts with a dot, so that no loader interprets it as a Hugging Face repository id.
    """
    working_directory, home = Path.cwd(), Path.home().resolve()
    base = home if working_directory.is_relative_to(home) else working_directory
    is_nearby = Path(path).is_relative_to(base) and base != base.parent and base not in home.parents
    relative = Path(os.path.relpath(path)).as_posix() if is_nearby else PureWindowsPath(path).name
    return relative if relative.startswith("../") else f"./{relative}"


def _get_record_directory() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state").expanduser() / "moralprobe" / "paths"


def _record_path(path: str) -> str:
    """Store `path` in the per-user record, and return its id."""
    path_id = compute_hash(path)
    if _read_record(path_id) is None:
        try:
            write_atomic(_get_record_directory() / path_id, os.fsencode(path))
        except InputError:
            warnings.warn(
                f"Cannot write to {_get_record_directory()}, so later commands will need --model or --cache "
                f"to find {path}. Set XDG_STATE_HOME to a writable directory.",
                stacklevel=2,
            )
    return path_id


def _read_record(path_id: str) -> str | None:
    if path_id.isalnum():
        with suppress(OSError):
            path = os.fsdecode((_get_record_directory() / path_id).read_bytes())
            return path if compute_hash(path) == path_id else None
    return None
