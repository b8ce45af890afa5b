"""The hash that names examples, groups and families."""

import hashlib


def hash64(identity: bytes) -> int:
    """Return a 64-bit hash that is the same in every process, as Python's own `hash` is not."""
    return int.from_bytes(hashlib.blake2b(identity, digest_size=8).digest())
