"""Atomic file writes."""

import os
import uuid
from contextlib import suppress
from pathlib import Path

from moralprobe.errors import InputError

TEMP_SUFFIX = ".partial"


def write_atomic(path: Path, content: bytes | str) -> None:
    """Replace `path` with `content` atomically. A crash or a full disk leaves the previous file unchanged."""
    temp_path = path.with_name(f".{uuid.uuid4().hex}{TEMP_SUFFIX}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with temp_path.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        temp_path.replace(path)
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror}. Completed results are saved. "
            "Free disk space or choose another directory, then run the same command again."
        ) from error
    finally:
        with suppress(OSError):
            temp_path.unlink()


def is_absent_or_empty(path: Path) -> bool:
    """Return whether `path` is absent or an empty file, so that overwriting it loses no data."""
    return not path.exists() or (path.is_file() and not path.stat().st_size)
