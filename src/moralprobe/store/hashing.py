"""Content hashes for cache keys and file names."""

import hashlib
import json


def compute_hash(*values: object) -> str:
    """Return the first 20 hex digits of the SHA-256 of `values`, each bytes or JSON-serializable."""
    hasher = hashlib.sha256()
    for value in values:
        hasher.update(value if isinstance(value, bytes) else json.dumps(value, sort_keys=True).encode())
    return hasher.hexdigest()[:20]
