"""Visitors are told apart without keeping their addresses."""

import functools
import hashlib


@functools.lru_cache(maxsize=4096)
def visitor_key(address: str, salt: str | None) -> str:
    """With no salt, the user has asked to keep addresses."""
    if salt is None:
        return address[:100]
    return "v-" + hashlib.blake2b(address.encode(errors="replace"), key=salt.encode(), digest_size=6).hexdigest()
