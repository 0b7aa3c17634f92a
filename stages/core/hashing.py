"""Digests and seeds. They are stored in run directories, so their definitions cannot change."""

import hashlib
import json
from typing import Any


def digest_bytes(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def digest_stream(stream: Any) -> str:
    digest = hashlib.sha256()
    while block := stream.read(1 << 22):
        digest.update(block)
    return digest.hexdigest()


def digest_json(value: Any) -> str:
    return digest_bytes(json.dumps(value, sort_keys=True, separators=(",", ":")).encode())


def derive_seed(*parts: int | str) -> int:
    """A non-negative 63-bit number that depends on `parts` alone."""
    return int(digest_json(parts)[:16], 16) >> 1
