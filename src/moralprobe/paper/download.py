"""Download and cache the ETHICS archive."""

import hashlib
import http.client
import tempfile
import urllib.request
from dataclasses import dataclass
from pathlib import Path

from moralprobe.errors import InputError


@dataclass(frozen=True)
class Archive:
    """The URL of a published file, with its expected size in bytes and SHA-256 checksum."""

    url: str
    size: int
    sha256: str

    def matches_file(self, path: Path) -> bool:
        """Return whether `path` is a file with the expected size and checksum."""
        if not path.is_file() or path.stat().st_size != self.size:
            return False
        with path.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest() == self.sha256


ETHICS = Archive(
    "https://people.eecs.berkeley.edu/~hendrycks/ethics.tar",
    35_585_024,
    "40acbf1ac0da79a2aabef394d58889136b8d38b05be09482006de2453fb06333",
)
TIMEOUT_SECONDS = 30


def download_ethics(directory: Path) -> Path:
    """Return the path of the verified archive in `directory`, downloading it if missing or corrupt."""
    archive_path = directory / "ethics.tar"
    try:
        if not ETHICS.matches_file(archive_path):
            directory.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=directory, prefix="download-") as temp_directory:
                temp_path = Path(temp_directory, archive_path.name)
                with urllib.request.urlopen(ETHICS.url, timeout=TIMEOUT_SECONDS) as response:
                    temp_path.write_bytes(response.read(ETHICS.size + 1))
                if not ETHICS.matches_file(temp_path):
                    raise OSError("the file's size or SHA-256 does not match the published value")
                temp_path.replace(archive_path)
    except (OSError, http.client.HTTPException) as error:
        cause = " ".join(str(getattr(error, "reason", error)).split())
        raise InputError(
            f"Could not download ETHICS from {ETHICS.url} ({cause}). "
            "Pass a local copy with --data PATH, as ethics.tar or its extracted directory."
        ) from None
    return archive_path
