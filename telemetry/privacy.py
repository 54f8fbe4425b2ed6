"""Visitors and clients are told apart without keeping their addresses, their keys or their names.

Each is stored as a hash under the store's salt. The salt is in a file beside the store and never in it, so that a store
can be shared, and so that a recorder can start while the store is held.
"""

import functools
import hashlib
import ipaddress
import os
import re
import secrets
from collections.abc import Collection, Sequence
from pathlib import Path

from telemetry.errors import CannotMeasure, StoreUnavailable

MOST_CLIENT_CHARS = 100
LOG_KEY_CHARS = 16
_CACHED_NAMES = 4096
# The instance of a systemd unit, as in vllm@0.service, has the form of an e-mail address too.
_EMAIL = re.compile(
    r"(?<![\w.%+-])[\w.%+-]{1,64}(?:@|%40)(?:[\w-]{1,63}\.){1,8}"
    r"(?!(?:service|socket|timer|target|scope|slice|mount)\b)[^\W\d_]{2,24}\b"
)
_LIKE_AN_ADDRESS = re.compile(
    r"(?<![\w.])\d{1,3}(?:\.\d{1,3}){3}(?!\w|\.\d)|(?<![\w:])(?:[0-9A-Fa-f]{0,4}:){2,7}[0-9A-Fa-f]{1,4}(?![\w:]|\.\d)"
)
_PHONE_NUMBER = re.compile(r"\+\d[\d ().-]{7,18}|\(?\d{3}\)?[ .-]\d{3}[ .-]\d{4}")
_API_KEY = re.compile(r"\bsk-[\w-]{8,}")
_VERSION_BEFORE = re.compile(r"[A-Za-z]/\Z")  # as in Chrome/131.0.0.0


def _hashed(text: str, salt: str) -> str:
    return hashlib.blake2b(text.encode(errors="replace"), key=salt.encode()[:64], digest_size=6).hexdigest()


def addresses_in(text: str) -> list[re.Match[str]]:
    """The IP addresses that could be a person's."""
    found = []
    for match in _LIKE_AN_ADDRESS.finditer(text):
        try:
            address = ipaddress.ip_address(match[0])
        except ValueError:
            continue
        is_version = _VERSION_BEFORE.search(text, max(0, match.start() - 2), match.start())
        if not (is_version or address.is_loopback or address.is_unspecified):
            found.append(match)
    return found


def looks_personal(name: str) -> bool:
    """Whether a name could identify a person. A label such as `batch` or `alice`, an id or a user agent cannot."""
    words = name.replace(",", " ").split()
    is_full_name = 2 <= len(words) <= 4 and all(
        re.sub("[-'\u2019.]", "", word).isalpha() and word[0].isupper() for word in (words[0], words[-1])
    )
    return bool(
        is_full_name
        or _EMAIL.search(name)
        or _PHONE_NUMBER.fullmatch(name)
        or _API_KEY.search(name)
        or addresses_in(name)
    )


class Pseudonyms:
    """The hashes of one store.

    A store that once had a second salt still holds hashes made with it. Whoever has one of those, among `known`, keeps
    it, so that their old rows and new ones match.
    """

    def __init__(self, salts: Sequence[str], known: Collection[str] = ()) -> None:
        self.salt, *self.former_salts = salts
        self._known = known
        self._pseudonym = functools.lru_cache(_CACHED_NAMES)(self._uncached_pseudonym)
        self.name = functools.lru_cache(_CACHED_NAMES)(self._uncached_name)

    def _uncached_pseudonym(self, prefix: str, text: str) -> str:
        own, *former = self.every_pseudonym(prefix, text)
        return next((pseudonym for pseudonym in former if pseudonym in self._known), own)

    def every_pseudonym(self, prefix: str, text: str) -> list[str]:
        return [f"{prefix}-{_hashed(text, salt)}" for salt in (self.salt, *self.former_salts)]

    def visitor(self, address: str) -> str:
        return self._pseudonym("v", address)

    def key(self, key: str) -> str:
        return self._pseudonym("key", key)

    def _uncached_name(self, name: str) -> str:
        """A name as it is stored: itself, unless it looks personal."""
        return self._pseudonym("user", name.casefold()) if looks_personal(name) else name

    def client(self, user: object, key: str | None, user_agent: str | None) -> str | None:
        """The request's `user` field, else its key, else its user agent. Some send their key as their user."""
        name = self.unhidden_client(user, key, user_agent)
        return self.name(name) if name else None

    def unhidden_client(self, user: object, key: str | None, user_agent: str | None) -> str | None:
        """The same, before a personal name is hashed. A key is always hashed."""
        named = str(user).strip() if isinstance(user, str | int) else ""
        if key and (not named or key in named):
            return self.key(key)
        return (named or user_agent or "")[:MOST_CLIENT_CHARS] or None

    def without_emails(self, text: str) -> str:
        return _EMAIL.sub(lambda match: self.name(match[0]), text)

    def without_addresses(self, text: str, kept: Collection[str]) -> str:
        for match in reversed(addresses_in(text)):
            if match[0] not in kept:
                text = text[: match.start()] + self.visitor(match[0]) + text[match.end() :]
        return text

    def log_key(self, unsalted: str) -> str:
        """Salts a log line's hash. The row shows the rest of the line, so without salt its address could be guessed."""
        return hashlib.sha256((self.salt + unsalted).encode()).hexdigest()[:LOG_KEY_CHARS]

    @property
    def salt_id(self) -> str:
        """It tells whether two hashes were made with one salt, and nothing of the salt."""
        return self.log_key("")


def salt_path(store: Path) -> Path:
    return Path(f"{store.resolve()}.salt")


def salts_of(store: Path, adopted: str | None = None, is_in_use: bool = True) -> list[str]:
    """The salt, and then any former one. The file is made if need be.

    An `adopted` salt becomes the store's if it has none. Otherwise it is kept as a former one, if it `is_in_use`.
    """
    path = salt_path(store)
    try:
        if not path.exists():
            _write_salts(path, [adopted or secrets.token_hex(16)], replace=False)
        salts = path.read_text(errors="replace").split()
        if not salts:
            raise CannotMeasure(f"{path} is empty. Restore it from a backup, or delete it to start with a new salt.")
        if adopted and is_in_use and adopted not in salts:
            _write_salts(path, salts := [*salts, adopted], replace=True)
    except OSError as error:
        raise StoreUnavailable(f"Cannot use {path}: {error.strerror}. Choose another place with --store.") from None
    return salts


def _write_salts(path: Path, salts: Sequence[str], replace: bool) -> None:
    draft = path.with_name(f"{path.name}.{os.getpid()}")
    try:
        draft.touch(0o600)
        with draft.open("w") as file:
            file.write("\n".join(salts))
            file.flush()
            os.fsync(file.fileno())
        if replace or not path.exists():  # another process may have made one meanwhile
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
