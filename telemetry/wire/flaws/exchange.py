"""What the checks for flaws are given."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec

from telemetry.records import Request

# A chat template may drop these, or they hold no text.
_UNREAD_KEYS = frozenset(("reasoning", "reasoning_content", "reasoning_details", "thinking", "summary", "source"))


class Exchange(msgspec.Struct, kw_only=True, gc=False):
    """One request and its reply. Most replies are cleared without a look at the prompt."""

    record: Request
    content: str
    reasoning: str = ""
    vectors: Sequence[msgspec.Raw] = ()
    prompt_parts: Sequence[object] = ()  # from the request's body, without its tools
    request_bytes: int = 0
    has_split_characters: bool = False  # tokens ended within a character, so replacement marks are our own
    is_by_other_model: bool = False

    def prompt_texts(self) -> Iterator[str]:
        return _texts(list(self.prompt_parts))

    def prompt_has(self, text: str) -> bool:
        return any(text in part for part in self.prompt_texts())


def _texts(value: Any) -> Iterator[str]:
    left = [value]
    while left:  # without recursion, since a client may nest its body to any depth
        if isinstance(value := left.pop(), str):
            yield value
        elif isinstance(value, Mapping):
            left += (part for key, part in value.items() if key not in _UNREAD_KEYS)
        elif isinstance(value, list):
            left += value
