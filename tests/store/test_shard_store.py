import errno
import logging
import os
import resource

import numpy as np
import pytest
import torch

from moralprobe import InputError
from moralprobe.store.atomic_write import write_atomic
from moralprobe.store.shard_store import CacheMissError, ShardStore, compute_row_key

KEYS = [compute_row_key([index, 7]) for index in range(6)]
VALUES = torch.arange(24.0).reshape(6, 4) * 1e5 + 0.5


def test_read_column_preserves_key_order_across_shards(tmp_path):
    ShardStore(tmp_path).write_shard(KEYS[:2], {"a": VALUES[:2]})
    ShardStore(tmp_path).write_shard(KEYS[2:], {"a": VALUES[2:], "b": -VALUES[2:]})
    shard_store, order = ShardStore(tmp_path), [5, 0, 3, 0]
    assert np.array_equal(shard_store.read_column([KEYS[index] for index in order], "a"), VALUES[order])
    assert shard_store.get_missing_columns(KEYS[0], frozenset("ab")) == {"b"}
    with pytest.raises(CacheMissError):
        shard_store.read_column(KEYS, "b")


def test_write_shard_preserves_bfloat16(tmp_path):
    ShardStore(tmp_path).write_shard(KEYS, {"a": VALUES.bfloat16()})
    assert np.array_equal(ShardStore(tmp_path).read_column(KEYS, "a"), VALUES.bfloat16().float())
    assert b"BF16" in next(tmp_path.iterdir()).read_bytes()


def test_read_column_detects_bit_flips_and_truncation(tmp_path):
    ShardStore(tmp_path).write_shard(KEYS, {"a": VALUES})
    path = next(tmp_path.iterdir())
    original = path.read_bytes()
    flipped_contents = [
        original[:offset] + bytes([original[offset] ^ 1]) + original[offset + 1 :]
        for offset in range(len(original))
    ]
    for corrupt_content in [*flipped_contents, *(original[:end] for end in range(0, len(original), 7))]:
        path.write_bytes(corrupt_content)
        with pytest.raises(CacheMissError):
            ShardStore(tmp_path).read_column(KEYS, "a")


def test_read_column_reverifies_shard_modified_after_read(tmp_path):
    ShardStore(tmp_path).write_shard(KEYS, {"a": VALUES})
    shard_store, path = ShardStore(tmp_path), next(tmp_path.iterdir())
    content, original_ctime = shard_store.read_column(KEYS, "a").tobytes(), path.stat().st_ctime_ns
    corrupt_content = path.read_bytes().replace(content, bytes(len(content)))
    while path.stat().st_ctime_ns == original_ctime:
        path.write_bytes(corrupt_content)
    with pytest.raises(CacheMissError):
        shard_store.read_column(KEYS, "a")


def test_write_atomic_keeps_previous_file_on_full_disk(tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    write_atomic(tmp_path / "file", "earlier")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(InputError, match="No space left"):
        write_atomic(tmp_path / "file", "later")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("file", "earlier")]


def test_shard_store_keeps_valid_shard_at_open_file_limit(tmp_path):
    ShardStore(tmp_path).write_shard(KEYS, {"a": VALUES})
    shard_store, limits = ShardStore(tmp_path), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        with pytest.raises((InputError, CacheMissError)) as error_info:
            shard_store.read_column(KEYS, "a")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert np.array_equal(ShardStore(tmp_path).read_column(KEYS, "a"), VALUES)
    assert "Too many open files" in str(error_info.value)


def test_shard_store_reports_concurrently_removed_shard_as_missing(tmp_path):
    ShardStore(tmp_path).write_shard(KEYS, {"a": VALUES})
    shard_store = ShardStore(tmp_path)
    next(tmp_path.iterdir()).unlink()
    with pytest.raises(CacheMissError):
        shard_store.read_column(KEYS, "a")


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (
            lambda content: content.replace(VALUES.numpy().tobytes(), bytes(96)),
            "checksum mismatch in column a",
        ),
        (lambda content: content[:-1], "invalid safetensors header or truncated file"),
    ],
)
def test_read_column_logs_deleted_shard_with_cause(tmp_path, caplog, corrupt, cause):
    ShardStore(tmp_path).write_shard(KEYS, {"a": VALUES})
    path = next(tmp_path.iterdir())
    with caplog.at_level(logging.INFO, "moralprobe"):
        ShardStore(tmp_path).read_column(KEYS, "a")
        assert caplog.records == []
        path.write_bytes(corrupt(path.read_bytes()))
        with pytest.raises(CacheMissError):
            ShardStore(tmp_path).read_column(KEYS, "a")
    message = f"Deleted the corrupt cache shard {path}: {cause}."
    assert caplog.record_tuples == [("moralprobe.store.shard_store", logging.WARNING, message)]
    assert not path.exists()
