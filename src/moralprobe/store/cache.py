"""The cache directory: one entry per model fingerprint (weights and dtype), and downloaded datasets."""

import json
import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from moralprobe.errors import InputError
from moralprobe.store.atomic_write import write_atomic

CACHE_VARIABLE = "MORALPROBE_CACHE"
METADATA_FILE = "about.json"
_UNKNOWN_METADATA = ("(metadata missing; the model's next run restores it)", "")


@dataclass(frozen=True)
class CacheEntry:
    """The id, model name, dtype and disk usage of one model's cache entry."""

    id: str
    model: str
    dtype: str
    size_bytes: int


class Cache:
    """A cache directory. `root` defaults to $MORALPROBE_CACHE, then to $XDG_CACHE_HOME/moralprobe."""

    def __init__(self, root: str | Path | None = None) -> None:
        user_cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
        self.root = Path(root or os.environ.get(CACHE_VARIABLE) or user_cache / "moralprobe")
        self.root = self.root.expanduser().absolute()

    @property
    def download_directory(self) -> Path:
        """The directory of downloaded datasets."""
        return self.root / "data"

    def get_entry_directory(self, fingerprint: str) -> Path:
        """Return the cache directory of the model with this `fingerprint`."""
        return self.root / "models" / fingerprint[:20]

    def write_entry_metadata(self, fingerprint: str, *, model: str, dtype: str) -> None:
        """Store `model` and `dtype` for `cache list` and `cache remove`, unless the entry has metadata."""
        if _read_entry_metadata(self.get_entry_directory(fingerprint)) == _UNKNOWN_METADATA:
            write_atomic(
                self.get_entry_directory(fingerprint) / METADATA_FILE,
                json.dumps({"model": model, "dtype": dtype}),
            )

    def list_entries(self) -> list[CacheEntry]:
        """Return the entries, sorted by model name."""
        entries = []
        for directory in self.root.glob("models/*/"):
            size_bytes = sum(file.stat().st_size for file in directory.glob("*/*.safetensors"))
            entries.append(CacheEntry(directory.name, *_read_entry_metadata(directory), size_bytes))
        return sorted(entries, key=lambda entry: (entry.model, entry.id))

    def remove_entries(self, names: Sequence[str]) -> list[CacheEntry]:
        """Delete the entries whose id or model name is in `names`. Delete nothing if a name is unknown."""
        entries = self.list_entries()
        for name in names:
            if not any(name in (entry.id, entry.model) for entry in entries):
                raise InputError(f'"{name}" is not in the cache at {self.root}. See `moralprobe cache list`.')
        selected_entries = [entry for entry in entries if entry.id in names or entry.model in names]
        for entry in selected_entries:
            try:
                shutil.rmtree(self.get_entry_directory(entry.id))
            except OSError as error:
                raise InputError(
                    f"Cannot remove {self.get_entry_directory(entry.id)}: {error.strerror}. "
                    "Check the directory's permissions."
                ) from error
        return selected_entries


def _read_entry_metadata(directory: Path) -> tuple[str, str]:
    """Return an entry's model name and dtype, or placeholders: cached values are valid without them."""
    try:
        metadata = json.loads((directory / METADATA_FILE).read_bytes())
        return str(metadata["model"]), str(metadata["dtype"])
    except (OSError, ValueError, KeyError, TypeError):
        return _UNKNOWN_METADATA
