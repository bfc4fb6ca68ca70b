"""The checksummed, atomic safetensors reader and writer that saved probes and monitors share."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from moralprobe.errors import InputError
from moralprobe.store.atomic_write import is_absent_or_empty, write_atomic

Tensors = dict[str, NDArray[Any]]
_VERSION_KEY = "format"
_CHECKSUM_KEY = "checksum"
# safetensors raises TypeError for a dtype that numpy lacks.
_READ_ERRORS = (OSError, SafetensorError, TypeError)


class ChecksumError(InputError):
    """An artifact's contents do not match its checksum."""


@dataclass(frozen=True, kw_only=True)
class ArtifactFormat:
    """One type of artifact file.

    Attributes:
        name: The type's name in error messages.
        producer: The call or command that writes this type.
        version: The format version that is written, and the highest that is read.
        metadata_key: The metadata key that stores the JSON description, with the version in it. Without
            one, the file has no description, and its version and checksum are tensors.
        unchecked_versions: Released versions that have no checksum.
        max_bytes: A larger file is rejected before its tensors are read.
    """

    name: str
    producer: str
    version: int
    metadata_key: str | None = None
    unchecked_versions: tuple[int, ...] = ()
    max_bytes: int | None = None


@dataclass(frozen=True)
class Artifact:
    """The verified contents of an artifact file."""

    version: int
    tensors: Tensors
    description: dict[str, Any] = field(default_factory=dict)


def write_artifact(
    path: str | PathLike[str],
    file_format: ArtifactFormat,
    tensors: Mapping[str, NDArray[Any]],
    description: Mapping[str, Any] | None = None,
) -> None:
    """Write an artifact atomically: a failed write leaves the previous file unchanged.

    Raises:
        InputError: If `path` exists and is not an artifact of this type, or the write fails.
    """
    path = Path(path).expanduser()
    check_artifact_output(path, file_format)
    if key := file_format.metadata_key:
        text = json.dumps({_VERSION_KEY: file_format.version, **(description or {})}, allow_nan=False)
        checksum = _compute_checksum(tensors, {key: text})
        content = save(dict(tensors), {key: text, _CHECKSUM_KEY: checksum.hex()})
    else:
        versioned_tensors = {**tensors, _VERSION_KEY: np.array([file_format.version])}
        content = save(
            versioned_tensors
            | {_CHECKSUM_KEY: np.frombuffer(_compute_checksum(versioned_tensors, {}), np.uint8)}
        )
    write_atomic(path.resolve() if path.is_symlink() else path, content)


def check_artifact_output(path: Path, file_format: ArtifactFormat) -> None:
    """Raise `InputError` unless `path` is absent, empty, or an artifact of this type."""
    if is_absent_or_empty(path):
        return
    try:
        with safe_open(path, "np") as file:
            if _has_type(file, file_format):
                return
    except _READ_ERRORS:
        pass
    raise InputError(
        f"{path} exists and is not a {file_format.name} file. "
        "Choose another output path, or delete that file."
    )


def read_artifact(path: str | PathLike[str], file_format: ArtifactFormat) -> Artifact:
    """Read an artifact of any released version, and verify its checksum.

    Raises:
        InputError: If the file is unreadable, of another type, corrupt, or of a newer version.
    """
    path, key = Path(path).expanduser(), file_format.metadata_key
    fix = f"Pass a file from {file_format.producer}."
    try:
        with safe_open(path, "np") as file:
            is_too_large = file_format.max_bytes is not None and path.stat().st_size > file_format.max_bytes
            if is_too_large or not _has_type(file, file_format):
                raise InputError(f"{path} is not a {file_format.name} file, or is corrupt. {fix}")
            metadata = file.metadata() or {}
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except _READ_ERRORS as error:
        raise InputError(f"{path}: cannot read a {file_format.name} file ({error}). {fix}") from error

    checksum_error = ChecksumError(
        f"{path} is corrupt: its checksum does not match. Copy it or save it again."
    )
    if key:
        if metadata.get(_CHECKSUM_KEY) != _compute_checksum(tensors, {key: metadata[key]}).hex():
            raise checksum_error
        description = json.loads(metadata[key])
        version, is_verified = description.pop(_VERSION_KEY), True
    else:
        checksum, description = tensors.pop(_CHECKSUM_KEY, None), {}
        is_verified = checksum is not None
        if checksum is not None and checksum.tobytes() != _compute_checksum(tensors, {}):
            raise checksum_error
        version = tensors.pop(_VERSION_KEY).item()
    if version > file_format.version:
        raise InputError(f"{path}: format {version} is newer than {file_format.version}. Upgrade moralprobe.")
    if not is_verified and version not in file_format.unchecked_versions:
        raise checksum_error
    return Artifact(version, tensors, description)


def _has_type(file: Any, file_format: ArtifactFormat) -> bool:
    if file_format.metadata_key:
        return file_format.metadata_key in (file.metadata() or {})
    return _VERSION_KEY in file.keys() and file.get_slice(_VERSION_KEY).get_shape() == [1]  # noqa: SIM118


def _compute_checksum(tensors: Mapping[str, NDArray[Any]], texts: Mapping[str, str]) -> bytes:
    """Return the SHA-256 of `tensors` and `texts`, including their names, dtypes and shapes."""
    arrays = {**tensors, **{name: np.frombuffer(text.encode(), np.uint8) for name, text in texts.items()}}
    hasher = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        hasher.update(f"{name} {array.dtype.name} {array.shape}".encode() + array.tobytes())
    return hasher.digest()
