"""Visitors and clients are told apart without keeping their addresses or keys."""

import functools
import hashlib
import os
import secrets
from pathlib import Path

from telemetry.errors import CannotMeasure

MOST_CLIENT_CHARS = 100


def _hashed(text: str, salt: str) -> str:
    return hashlib.blake2b(text.encode(errors="replace"), key=salt.encode()[:64], digest_size=6).hexdigest()


@functools.lru_cache(maxsize=4096)
def visitor_key(address: str, salt: str | None) -> str:
    """With no salt, the user has asked to keep addresses."""
    return address[:100] if salt is None else f"v-{_hashed(address, salt)}"


def client_of(user: object, key: str | None, user_agent: str | None, salt: str) -> str | None:
    """The request's `user` field, else a hash of its key, else its user agent. Some send their key as their user."""
    named = str(user).strip() if isinstance(user, str | int) else ""
    if key and (not named or key in named):
        return f"key-{_hashed(key, salt)}"
    return (named or user_agent or "")[:MOST_CLIENT_CHARS] or None


def recorder_salt(store: Path) -> str:
    """It is kept beside the store and not in it, so that a store can be shared, or be held when the recorder starts."""
    path = Path(f"{store.resolve()}.salt")
    try:
        if not path.exists():
            draft = path.with_name(f"{path.name}.{os.getpid()}")
            draft.touch(0o600)
            draft.write_text(secrets.token_hex(16))
            draft.replace(path)
        return path.read_text(errors="replace").strip()
    except OSError as error:
        raise CannotMeasure(f"Cannot use {path}: {error.strerror}. Choose another place with --store.") from None
