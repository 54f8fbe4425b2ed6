"""Which prompts share a prefix, kept without their text.

A prompt is laid out as one text and cut into blocks, and each block's hash covers everything up to its end. Blocks are
short at first and then grow with the text, so a shared prefix is known to within 2% by a few hundred hashes at most.
The salt is never stored, so nobody can test a guess against them.
"""

import bisect
import hashlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec

HASH_CHARS = 8
_SHORTEST_BLOCK_BYTES, _BLOCK_SHARE, _LONGEST_PROMPT_BYTES = 32, 0.02, 1 << 27
# Clients move these about between turns, and the model never reads them.
_UNREAD_KEYS = frozenset(("type", "cache_control", "status", "annotations", "signature", "encrypted_content"))
_MEDIA_KEYS, _MEDIA_CHARS = frozenset(("data", "url", "image_url", "file_data")), 1000  # far fewer tokens than bytes
_MODELS_OWN_ITEMS = ("function_call", "custom_tool_call", "reasoning")


def _block_ends() -> Iterator[int]:
    end = 0
    while end < _LONGEST_PROMPT_BYTES:
        yield (end := end + max(_SHORTEST_BLOCK_BYTES, int(end * _BLOCK_SHARE)))


BLOCK_ENDS = list(_block_ends())


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        for key in sorted(value.keys() - _UNREAD_KEYS, key=lambda key: (key != "role", key)):
            is_media = key in _MEDIA_KEYS and isinstance(value[key], str)
            yield from [value[key][-_MEDIA_CHARS:]] if is_media else _texts(value[key])
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item)
    elif value is not None:
        yield value if isinstance(value, str) else f"{value:>4}"  # such as a token's id


def prompt_bytes(body: Mapping[str, Any], fields: Sequence[str]) -> bytes:
    """A template writes out tools as JSON, keys and all."""
    parts = (
        msgspec.json.encode(body[name]) if name == "tools" else "".join(_texts(body[name])).encode(errors="replace")
        for name in fields
        if body.get(name)
    )
    return b"".join(parts)


def prefix_hashes(prompt: bytes, salt: str) -> str:
    """In hex, end to end. A last block that is not whole is left out."""
    state, view, hashes = hashlib.blake2b(key=salt.encode(), digest_size=HASH_CHARS // 2), memoryview(prompt), []
    for start, end in itertools.pairwise([0, *BLOCK_ENDS[: bisect.bisect_right(BLOCK_ENDS, len(prompt))]]):
        state.update(view[start:end])
        hashes.append(state.hexdigest())
    return "".join(hashes)


def split_hashes(hashes: str) -> list[str]:
    return [hashes[start : start + HASH_CHARS] for start in range(0, len(hashes), HASH_CHARS)]


def shared_blocks(a: str, b: str) -> int:
    """Of two prompts' hashes."""
    return sum(x == y for x, y in zip(split_hashes(a), split_hashes(b), strict=False))


def prompt_size_bytes(blocks: int) -> float:
    """The likeliest size of a prompt with so many whole blocks."""
    blocks = min(blocks, len(BLOCK_ENDS) - 1)
    return ((BLOCK_ENDS[blocks - 1] if blocks else 0) + BLOCK_ENDS[blocks]) / 2


def earlier_prompt_bytes(body: Mapping[str, Any], fields: Sequence[str]) -> bytes | None:
    """The prompt that the model's latest turn in this one answered. None if it has had no turn."""
    turns = body.get(fields[-1]) if fields else None
    if not isinstance(turns, list):
        return None
    is_models = [
        isinstance(turn, dict) and (turn.get("role") == "assistant" or turn.get("type") in _MODELS_OWN_ITEMS)
        for turn in turns
    ]
    starts = [place for place in range(1, len(turns)) if is_models[place] and not is_models[place - 1]]
    return prompt_bytes({**body, fields[-1]: turns[: starts[-1]]}, fields) if starts else None
