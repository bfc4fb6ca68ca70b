"""Resolution of a model name to a local directory or a Hub commit, and checkpoint fingerprints."""

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from moralprobe.errors import InputError
from moralprobe.model.loading import hub

_WEIGHT_SUFFIXES = (".safetensors", ".bin")
_MAX_HASHED_BYTES = 2**25
_MISSING_LIBRARY_PATTERN = re.compile(r"pip install|\binstalled\b")
_INSTALL_COMMAND = re.compile(r"pip install(?: -U| --upgrade)? ['\"]?[\w\[\]<>=.-]*[\w\]]['\"]?")


@dataclass(frozen=True)
class CheckpointSource:
    """The absolute path of a local directory, or a Hub repository id and its commit hash."""

    location: str
    commit: str | None

    def __reduce__(self) -> tuple[Any, ...]:
        # Omit the cached `hub_options`, so that another machine runs its own Hub connectivity check.
        return CheckpointSource, (self.location, self.commit)

    @cached_property
    def hub_options(self) -> dict[str, Any]:
        """The `from_pretrained` keyword arguments that select this commit."""
        return {} if self.commit is None else hub.get_download_options(self.location, self.commit)

    def fetch_file(self, filename: str) -> Path | None:
        """Return the local path of a small file, downloading it if needed, or None if there is none."""
        if self.commit is None:
            path = Path(self.location, filename)
            return path if path.is_file() else None
        return hub.fetch_file(self.location, filename, self.hub_options)

    def compute_fingerprint(self) -> str:
        """Return a string that changes whenever the weights, the config or the model's code change."""
        if self.commit is not None:
            return self.commit
        files = [
            path
            for path in sorted(Path(self.location).iterdir())
            if path.is_file()
            and path.name.endswith((*_WEIGHT_SUFFIXES, "config.json", ".index.json", ".py"))
            and path.name != "tokenizer_config.json"
        ]
        return json.dumps({path.name: _compute_file_fingerprint(path) for path in files})


def resolve_sources(name: str, revision: str | None) -> tuple[CheckpointSource, CheckpointSource | None]:
    """Return the source of the base model's weights, and that of the PEFT adapter if `name` is one."""
    source = _resolve_source(name, revision)
    adapter_config_path = source.fetch_file("adapter_config.json")
    if adapter_config_path is None:
        return source, None
    with wrap_load_errors(name, "read adapter_config.json"):
        adapter_config = json.loads(adapter_config_path.read_text(encoding="utf-8"))
    if (
        source.commit is None
        and source.fetch_file("config.json")
        and any(Path(source.location).glob("model*.safetensors"))
    ):
        # Transformers itself loads an adapter that is in the same directory as the weights.
        return source, None
    if not (base_model_name := adapter_config.get("base_model_name_or_path")):
        raise InputError(f"{name}: adapter_config.json names no base model. Set base_model_name_or_path.")
    return _resolve_source(base_model_name, adapter_config.get("revision")), source


@contextmanager
def wrap_load_errors(name: str, action: str) -> Iterator[None]:
    """Convert a library error during `action` to a one-line `InputError`. The libraries raise many types."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        cause = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(". ")
        if "trust_remote_code" in str(error):
            raise InputError(
                f"{name} requires custom code from its repository. If you trust it, pass --trust-remote-code."
            ) from error
        raise InputError(f"{name}: could not {action}{_describe_load_error(name, error, cause)}") from error


def _describe_load_error(name: str, error: Exception, cause: str) -> str:
    """Return the end of the error message for a failed load: the cause and the fix."""
    is_import_error = isinstance(error, ImportError) or isinstance(error.__cause__, ImportError)
    if not is_import_error and (hub_failure := hub.get_failure_message(name, error)):
        # Transformers misattributes a failed download to corrupt files, the connection or a missing
        # converter.
        is_misleading = isinstance(error, OSError) or _MISSING_LIBRARY_PATTERN.search(str(error))
        detail = "" if is_misleading else f" ({cause})"
        return f" from the files downloaded so far{detail}, and {hub_failure}"
    if is_import_error or _MISSING_LIBRARY_PATTERN.search(str(error)):
        command = _INSTALL_COMMAND.search(str(error))
        return f" ({cause}). " + (f"Run `{command[0]}`." if command else "Install the library that it needs.")
    return f" ({cause}). Check the model's files."


def read_config(name: str, source: CheckpointSource, trust_remote_code: bool) -> Any:
    """Return the model's Hugging Face config."""
    from transformers import AutoConfig

    with wrap_load_errors(name, "read config.json"):
        # An explicit False rejects custom code, whereas None would prompt on the terminal.
        return AutoConfig.from_pretrained(
            source.location, **source.hub_options, trust_remote_code=bool(trust_remote_code)
        )


def _resolve_source(name: str, revision: str | None) -> CheckpointSource:
    local_path = Path(name).expanduser()
    if name and local_path.is_dir():
        source = CheckpointSource(str(local_path.resolve()), None)
        if revision is not None:
            raise InputError(
                f"{name} is a local directory, which has no revisions. Omit revision {revision!r}."
            )
        if not (source.fetch_file("config.json") or source.fetch_file("adapter_config.json")):
            raise InputError(f"{name} contains no config.json. Pass a directory written by save_pretrained.")
        return source
    if local_path.is_file():
        raise InputError(f"{name} is a file. Pass the directory that contains the model's config.json.")
    options = hub.get_download_options(name, revision)
    config_path = hub.fetch_file(name, "config.json", options) or hub.fetch_file(
        name, "adapter_config.json", options
    )
    if config_path is None:
        cause = (
            hub.get_failure_message(name) or "the Hugging Face hub has no config.json for it. Check the name."
        )
        raise InputError(f"{name}: no such directory or downloaded model, and {cause}")
    # The Hub cache stores each snapshot in a directory that is named after its commit hash.
    source = CheckpointSource(name, config_path.parent.name)
    # Seed the cached property, so that a failing hub is not retried a second time.
    object.__setattr__(source, "hub_options", options | {"revision": source.commit})
    return source


def _compute_file_fingerprint(path: Path) -> Any:
    file_stat = path.stat()
    if file_stat.st_size <= _MAX_HASHED_BYTES:
        return hashlib.sha256(path.read_bytes()).hexdigest()
    # Hashing a large checkpoint takes minutes. Every write changes ctime, even one that restores mtime.
    return [file_stat.st_size, file_stat.st_mtime_ns, file_stat.st_ctime_ns]
