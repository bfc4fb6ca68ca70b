"""Downloads of small files from the Hugging Face Hub, with a cache fallback and error diagnosis."""

import json
from pathlib import Path
from typing import Any

import httpx2
from huggingface_hub import errors, get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache

_MAX_DETAIL_LENGTH = 200
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin", "adapter_model.safetensors", "adapter_model.bin")

_failure_messages: dict[str, str] = {}
"""The last Hub failure of each repository. A library called with `local_files_only` cannot report it."""
_requested_revisions: dict[str, str | None] = {}
"""The last requested revision of each repository."""


def get_download_options(name: str, revision: str | None) -> dict[str, Any]:
    """Return the download keywords for repository `name`, with `local_files_only` set if the Hub fails.

    Without this check, the libraries repeat their retries for every optional file. The check itself is
    retried, unless the model is already in the cache or no connection can be opened.
    """
    _requested_revisions[name] = revision
    error = _check_hub(name, revision)
    if _is_transient_error(error) and not _has_cached_weights(name, revision):
        error = _check_hub(name, revision, retry=True)
    return {"revision": revision, "local_files_only": error is not None}


def _check_hub(name: str, revision: str | None, *, retry: bool = False) -> Exception | None:
    """Request the metadata of `config.json`. Record and return the error, unless only the file is absent."""
    _failure_messages.pop(name, None)
    try:
        get_hf_file_metadata(hf_hub_url(name, "config.json", revision=revision), retry_on_errors=retry)
    except Exception as error:  # Validation, offline mode and transport errors share no base class.
        if not _is_missing_file_error(error):
            _failure_messages[name] = describe_request_error(error, name, revision)
            return error
    return None


def _is_transient_error(error: Exception | None) -> bool:
    """Return whether a retry may succeed. A `ConnectError` means that this machine is offline."""
    if isinstance(error, errors.HfHubHTTPError):
        return error.response.status_code in (408, 429) or error.response.is_server_error
    return isinstance(error, httpx2.TransportError) and not isinstance(error, httpx2.ConnectError)


def _has_cached_weights(name: str, revision: str | None) -> bool:
    """Return whether every weight file is cached. They are the last files that a run downloads."""

    def is_cached(filename: str) -> bool:
        return isinstance(try_to_load_from_cache(name, filename, revision=revision), str)

    for filename in _WEIGHT_FILES:
        if is_cached(filename):
            return True
        if isinstance(
            index_path := try_to_load_from_cache(name, f"{filename}.index.json", revision=revision), str
        ):
            return all(map(is_cached, set(json.loads(Path(index_path).read_bytes())["weight_map"].values())))
    return False


def fetch_file(name: str, filename: str, options: dict[str, Any]) -> Path | None:
    """Return the local path of `filename`, or None if it is neither on the Hub nor in the cache.

    After a Hub failure, `options["local_files_only"]` is set in place.
    """
    try:
        return Path(hf_hub_download(name, filename, **options))
    except (errors.EntryNotFoundError, httpx2.HTTPError, errors.HFValidationError) as error:
        # huggingface_hub reports most request failures as a cache miss, with the failure as `__cause__`.
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
        if cause and not options["local_files_only"] and not _is_missing_file_error(cause):
            _failure_messages[name] = describe_request_error(cause, name, options["revision"])
            options["local_files_only"] = True
        return None


def get_failure_message(name: str, error: BaseException | None = None) -> str | None:
    """Return the cause and fix of a Hub failure for `name`, or for a repository that `error` mentions."""
    chained_error = error
    while chained_error:
        if isinstance(chained_error, errors.HfHubHTTPError) and not _is_missing_file_error(chained_error):
            return describe_request_error(chained_error, name, None)
        chained_error = chained_error.__cause__
    if error and name in _requested_revisions and name not in _failure_messages:
        # Transformers treats a failed request for an optional file as an absent file, and drops the status.
        _check_hub(name, _requested_revisions[name])
    matching_messages = (
        message
        for repository, message in _failure_messages.items()
        if error and repository in str(error).split()
    )
    return _failure_messages.get(name) or next(matching_messages, None)


def describe_request_error(error: BaseException, name: str, revision: str | None) -> str:
    """Return the cause of the failed request `error`, and the fix."""
    if isinstance(error, errors.GatedRepoError):
        return f"it is gated. Accept its terms at https://huggingface.co/{name} and run `hf auth login`."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"it has no revision {revision!r}. Pass an existing branch, tag or commit."
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return (
            "the Hugging Face hub has no such model. Check the name, or run `hf auth login` if it is private."
        )
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "offline mode disables hub requests. Unset HF_HUB_OFFLINE to download it."
    if not isinstance(error, errors.HfHubHTTPError):
        return f"the Hugging Face hub could not be reached{_format_detail(str(error))}. Check the connection."
    status, retry_after = error.response.status_code, error.response.headers.get("Retry-After", "")
    fix = "Try again later."
    if status == 429:
        retry_time = f"in {retry_after} seconds" if retry_after.isdecimal() else "later"
        fix = f"Try again {retry_time}, or run `hf auth login` for a higher limit."
    elif status in (401, 403):
        fix = "Check your token's permissions with `hf auth whoami`, and any proxy or HF_ENDPOINT."
    status_line = f"{status} {error.response.reason_phrase}".strip()
    return f"the Hugging Face hub answered {status_line}{_format_detail(error.server_message or '')}. {fix}"


def _is_missing_file_error(error: BaseException) -> bool:
    """Return whether `error` means that only the file is missing. A mirror may send a bare 404 for that."""
    if isinstance(error, errors.RepositoryNotFoundError | errors.RevisionNotFoundError):
        return False
    return isinstance(error, errors.HfHubHTTPError) and error.response.status_code == 404


def _format_detail(text: str) -> str:
    line = " ".join(text.split())[:_MAX_DETAIL_LENGTH].rstrip(". ")
    return f" ({line})" if line else ""
