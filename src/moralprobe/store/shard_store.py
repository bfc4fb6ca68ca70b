"""A column store of forward-pass outputs, in immutable, checksummed safetensors shards."""

import hashlib
import json
import logging
import time
import zlib
from array import array
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from moralprobe.array_types import FloatArray
from moralprobe.errors import InputError
from moralprobe.store.atomic_write import TEMP_SUFFIX, write_atomic
from moralprobe.store.hashing import compute_hash

logger = logging.getLogger(__name__)

KEY_BYTES = 16
RECORDS = "records"
STATES = "states"
TEMP_FILE_TTL_SECONDS = 24 * 3600


class CacheMissError(Exception):
    """Requested rows were never computed, or their shard was corrupt or removed."""


def compute_row_key(tokens: Sequence[int], extra: str = "") -> bytes:
    """Return the cache key for the token ids `tokens`. `extra` encodes any other input to the value."""
    content = f"{extra}\0".encode() + array("i", tokens).tobytes()
    return hashlib.blake2b(content, digest_size=KEY_BYTES).digest()


def get_layer_column(layer: int) -> str:
    """Return the name of the column that stores the hidden states of `layer`."""
    return f"layer.{layer}"


def _compute_checksum(tensor: torch.Tensor) -> str:
    # Include the dtype and shape: a corrupt header would decode the same bytes to different values.
    return f"{zlib.crc32(tensor.view(torch.uint8).numpy().data)} {tensor.dtype} {tuple(tensor.shape)}"


def split_keys(content: bytes) -> list[bytes]:
    """Split the concatenated keys in `content` into keys of `KEY_BYTES` bytes."""
    return [content[start : start + KEY_BYTES] for start in range(0, len(content), KEY_BYTES)]


def log_cache_lookup(directory: Path, row_count: int, miss_count: int, *, level: int = logging.INFO) -> None:
    """Log the hits and misses of one request for `row_count` rows of the shard store in `directory`."""
    entry_id, hit_count = directory.parent.name, row_count - miss_count
    logger.log(level, "Cache %s/%s: %d hits, %d misses.", entry_id, directory.name, hit_count, miss_count)


def _convert_bytes_to_tensor(content: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)


@dataclass(frozen=True)
class _Shard:
    keys: list[bytes]
    columns: frozenset[str]


class ShardStore:
    """A directory of shards. Shards are immutable, so concurrent processes can share the directory."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._shards: dict[Path, _Shard] = {}
        self._row_locations: dict[bytes, list[tuple[Path, int]]] = {}
        self._verified_columns: set[tuple[Path, str, int, int]] = set()
        for temp_path in directory.glob(f".*{TEMP_SUFFIX}"):
            with suppress(OSError):  # Another process may rename the file, or the directory may be read-only.
                if time.time() - temp_path.stat().st_mtime > TEMP_FILE_TTL_SECONDS:
                    temp_path.unlink()
                    logger.info("Deleted the abandoned temporary file %s.", temp_path)
        self.refresh_index()

    def refresh_index(self) -> None:
        """Update the row index with the shards that were added or removed since the last call."""
        paths = sorted(self.directory.glob("*.safetensors"))
        if paths == list(self._shards):
            return
        indexed_shards, self._shards, self._row_locations = self._shards, {}, defaultdict(list)
        for path in paths:
            try:
                self._shards[path] = indexed_shards.get(path) or self._index_shard(path)
            except CacheMissError:
                continue
            for row_index, key in enumerate(self._shards[path].keys):
                self._row_locations[key].append((path, row_index))

    def get_missing_columns(self, key: bytes, columns: frozenset[str]) -> frozenset[str]:
        """Return the subset of `columns` that is not stored for `key`."""
        return columns.difference(
            *(self._shards[path].columns for path, _ in self._row_locations.get(key, ()))
        )

    def write_shard(self, keys: Sequence[bytes], columns: Mapping[str, torch.Tensor]) -> None:
        """Write one shard. Each column is [row_count, ...] and keeps its dtype."""
        tensors = {
            name: column.clone(memory_format=torch.contiguous_format) for name, column in columns.items()
        }
        tensors["keys"] = _convert_bytes_to_tensor(b"".join(keys))
        checksums = {name: _compute_checksum(tensor) for name, tensor in tensors.items()}
        name = compute_hash(b"".join(keys), sorted(columns))
        write_atomic(self.directory / f"{name}.safetensors", save(tensors, checksums))

    def write_records(self, keys: Sequence[bytes], records: Sequence[Any]) -> None:
        """Write one shard with a JSON value for each key."""
        self.write_shard(keys, {RECORDS: _convert_bytes_to_tensor(json.dumps(list(records)).encode())})

    def read_column(self, keys: Sequence[bytes], column: str) -> FloatArray:
        """Return `column` for `keys` as float32 [row_count, ...], or raise `CacheMissError`."""
        result = np.empty(0, np.float32)
        for values, output_indices, row_indices in self._iter_shard_columns(keys, column):
            if not len(result):
                result = np.empty((len(keys), *values.shape[1:]), np.float32)
            result[output_indices] = (
                values.index_select(0, torch.from_numpy(np.array(row_indices))).float().numpy()
            )
        return result

    def read_records(self, keys: Sequence[bytes]) -> list[Any]:
        """Return the JSON value of each key, or raise `CacheMissError`."""
        result: list[Any] = [None] * len(keys)
        for content, output_indices, row_indices in self._iter_shard_columns(keys, RECORDS):
            records = json.loads(content.numpy().tobytes())
            for output_index, row_index in zip(output_indices, row_indices, strict=True):
                result[output_index] = records[row_index]
        return result

    def _iter_shard_columns(
        self, keys: Sequence[bytes], column: str
    ) -> Iterator[tuple[torch.Tensor, list[int], list[int]]]:
        """Yield (column tensor, indices into `keys`, row indices in the tensor) for each required shard."""
        indices_by_shard: dict[Path, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
        for output_index, key in enumerate(keys):
            for path, row_index in self._row_locations.get(key, ()):
                if column in self._shards[path].columns:
                    indices_by_shard[path][0].append(output_index)
                    indices_by_shard[path][1].append(row_index)
                    break
            else:
                raise CacheMissError(f"{self.directory}: column {column} is missing for some keys")
        miss_error = None
        for path, (output_indices, row_indices) in indices_by_shard.items():
            try:
                yield self._read_verified_column(path, column)[0], output_indices, row_indices
            except CacheMissError as error:
                miss_error = error  # Continue, so that one read deletes every corrupt shard.
        if miss_error:
            raise miss_error

    def _index_shard(self, path: Path) -> _Shard:
        tensor, columns = self._read_verified_column(path, "keys")
        return _Shard(split_keys(tensor.numpy().tobytes()), frozenset(columns))

    def _read_verified_column(self, path: Path, column: str) -> tuple[torch.Tensor, list[str]]:
        """Return the checksum-verified `column` and the shard's column names.

        A shard is deleted only if its header is invalid or its checksum fails, never on an I/O error.
        """
        try:
            # Every split of every task reads the same columns, so verify each once per file ctime and size.
            file_stat = path.stat()
            verification_key = path, column, file_stat.st_ctime_ns, file_stat.st_size
            # safetensors reports every failure to open as FileNotFoundError, so get the real errno first.
            path.open("rb").close()
            with safe_open(path, "pt") as file:
                tensor = file.get_tensor(column)
                if verification_key in self._verified_columns or _compute_checksum(tensor) == (
                    file.metadata() or {}
                ).get(column):
                    self._verified_columns.add(verification_key)
                    return tensor, file.keys()
            cause = f"checksum mismatch in column {column}"
        except SafetensorError:
            cause = "invalid safetensors header or truncated file"
        except (OSError, RuntimeError) as error:  # torch raises RuntimeError if it cannot map the file.
            if isinstance(error, FileNotFoundError) and not path.exists():
                raise CacheMissError(f"{path} was removed") from None
            raise InputError(
                f"Cannot read the cache shard {path}: {getattr(error, 'strerror', None) or error}. "
                "The shard was kept. Check its permissions and the open-file limit, then run again."
            ) from error
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            raise InputError(
                f"{path} is corrupt and cannot be removed: {error.strerror}. "
                "Delete it, or choose another --cache directory."
            ) from error
        logger.warning("Deleted the corrupt cache shard %s: %s.", path, cause)
        raise CacheMissError(f"{path} was corrupt and has been deleted")
