"""Content hashes for ids and seeded shuffles, independent of row order and of the process."""

from hashlib import blake2b


def compute_hash(*parts: str) -> str:
    """Return a 12-digit hex hash of `parts`. If they include a seed, sorting by the hash is a shuffle."""
    return blake2b("\x1f".join(parts).encode(), digest_size=6).hexdigest()


def normalize_text(text: str) -> str:
    """Casefold `text` and collapse its whitespace, for duplicate detection."""
    return " ".join(text.casefold().split())
