"""Which conversation a prompt continues, and which part of that conversation's last prompt it changed.

What comes before the model's latest turn in a prompt is the prompt that this turn answered. If that was seen whole, the
session goes on unchanged. Otherwise a prompt is sought that ended with one of the same two turns and shares most of the
others, and the first part that differs is the change. Only hashes are held, and only in memory.
"""

import hashlib
import itertools
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from telemetry.wire.prefixes import PromptPart

T = TypeVar("T")
_REMEMBERED_PROMPTS = 50_000  # one short hash each
_REMEMBERED_PARTS = 4000  # fewer, since each holds the hashes of all of a prompt's parts
_DIGEST_BYTES = 8


class Turn(NamedTuple):
    session_id: str
    changed_in: str | None = None


class _Prompt(NamedTuple):
    session_id: str
    digests: bytes  # of its parts, end to end


class Sessions:
    def __init__(self) -> None:
        self._by_whole: OrderedDict[bytes, str] = OrderedDict()
        self._by_turn: OrderedDict[bytes, _Prompt] = OrderedDict()  # by each of a prompt's last two turns

    def turn_of(self, parts: Sequence[PromptPart], visitor: str, request_id: str) -> Turn:
        """Each hash covers the visitor too, since two visitors may well open with the same words."""
        digests = [_digest(part.text + visitor.encode()) for part in parts]
        replies = [n for n in range(1, len(parts)) if parts[n].is_assistant and not parts[n - 1].is_assistant]
        continued = self._continued(parts[: replies[-1]], digests[: replies[-1]]) if replies else None
        turn = continued or Turn(request_id)
        prompt = _Prompt(turn.session_id, b"".join(digests))
        _remember(self._by_whole, _digest(prompt.digests), turn.session_id, _REMEMBERED_PROMPTS)
        for digest in _of_turns(parts, digests)[-2:]:
            _remember(self._by_turn, digest, prompt, _REMEMBERED_PARTS)
        return turn

    def _continued(self, parts: Sequence[PromptPart], digests: list[bytes]) -> Turn | None:
        """`parts` are of the prompt that the model's latest turn answered, as the client sends it now."""
        if session_id := self._by_whole.get(_digest(b"".join(digests))):
            return Turn(session_id)
        turns = _of_turns(parts, digests)
        for prompt in filter(None, map(self._by_turn.get, reversed(turns[-2:]))):
            before = [prompt.digests[at : at + _DIGEST_BYTES] for at in range(0, len(prompt.digests), _DIGEST_BYTES)]
            # Many conversations say "go on", so most of the turns must be the same.
            if 2 * sum(map(set(before).__contains__, turns)) > len(turns):
                pairs = zip(parts, itertools.zip_longest(digests, before), strict=False)
                changed = (part.name for part, (new, old) in pairs if new != old)
                return Turn(prompt.session_id, next(changed, parts[-1].name))
        return None


def _of_turns(parts: Sequence[PromptPart], digests: Sequence[bytes]) -> list[bytes]:
    return [digest for part, digest in zip(parts, digests, strict=True) if part.is_turn]


def _digest(text: bytes) -> bytes:
    return hashlib.blake2b(text, digest_size=_DIGEST_BYTES).digest()


def _remember(known: OrderedDict[bytes, T], key: bytes, value: T, most: int) -> None:
    known[key] = value
    known.move_to_end(key)
    if len(known) > most:
        known.popitem(last=False)
