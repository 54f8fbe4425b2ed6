"""Which prompts share a prefix, kept without their text.

A prompt is laid out as one text and cut into blocks, and each block's hash covers everything up to its end. Blocks are
short at first and then grow with the text, so a shared prefix is known to within 2% by a few hundred hashes at most.
The salt is never stored, so nobody can test a guess against them.
"""

import bisect
import hashlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

HASH_CHARS = 8
_SHORTEST_BLOCK_BYTES = 32
_BLOCK_SHARE = 0.02  # later blocks are this share of the text before them
_LONGEST_PROMPT_BYTES = 1 << 27
# Clients move these about between turns, and the model never reads them.
_UNREAD_KEYS = frozenset(("type", "cache_control", "status", "annotations", "signature", "encrypted_content"))
_MEDIA_KEYS = frozenset(("data", "url", "image_url", "file_data"))
_MEDIA_CHARS = 1000  # an image has far fewer tokens than bytes, so only this much of its end is kept
_SYSTEM = "the system prompt"
_ASSISTANT_ITEMS = ("function_call", "custom_tool_call", "reasoning")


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


class PromptPart(NamedTuple):
    name: str  # as a person would point to it
    text: bytes
    is_turn: bool = False  # of the conversation
    is_assistant: bool = False


def prompt_parts(body: Mapping[str, Any], fields: Sequence[str]) -> list[PromptPart]:
    """A template writes out tools as JSON, keys and all."""
    parts = []
    for name, value in ((name, body[name]) for name in fields if body.get(name)):
        if name == "tools":
            parts.append(PromptPart("the tools", msgspec.json.encode(value)))
        elif name != fields[-1]:
            parts.append(PromptPart(_SYSTEM, _joined(value)))
        elif isinstance(value, list) and all(isinstance(turn, dict) for turn in value):
            for number, turn in enumerate(value, 1):
                is_system = number == 1 and turn.get("role") in ("system", "developer")
                is_assistant = turn.get("role") == "assistant" or turn.get("type") in _ASSISTANT_ITEMS
                label = _SYSTEM if is_system else f"message {number}"
                parts.append(PromptPart(label, _joined(turn), not is_system, is_assistant and number > 1))
        else:
            parts.append(PromptPart("the prompt", _joined(value)))
    return parts


def _joined(value: Any) -> bytes:
    return "".join(_texts(value)).encode(errors="replace")


def prompt_bytes(body: Mapping[str, Any], fields: Sequence[str]) -> bytes:
    return b"".join(part.text for part in prompt_parts(body, fields))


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
