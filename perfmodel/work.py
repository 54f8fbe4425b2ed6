"""The traffic that a model is given: sizes, times and shared prefixes, and no text."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

# A prompt, as stretches of text with their tokens. A stretch's key stands for it and for everything before it, and the
# same key with fewer tokens is an opening of the same text.
Prefix = Sequence[tuple[int, int]]


def next_key(prefix: Prefix, text: int) -> int:
    return hash((prefix[-1], text) if prefix else text + 0.5)


def prefix_of(texts: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """Each text is a number that names it, and its tokens."""
    prefix: list[tuple[int, int]] = []
    for text, tokens in texts:
        prefix.append((next_key(prefix, text), tokens))
    return prefix


class Ask(msgspec.Struct, gc=False):
    """One request of a session. One with no output is only a pause."""

    prompt_tokens: int
    output_tokens: int
    prefix: Prefix = ()  # if empty, it shares nothing
    reply_text: int | None = None  # the number by which a later prompt holds its reply
    pause_s: float = 0  # after the turn before it, and the subagents that it waits for
    kind: str = "replay"
    is_streamed: bool = True
    is_abandoned: bool = False  # its client leaves once it has `output_tokens`
    patience_s: float | None = None  # or after so long
    subagents: "Sequence[Sequence[Ask]]" = ()  # they start once it has ended
    awaits: Sequence[int] = ()  # of the session's subagents, counted as they start
    # On the FPGA's page
    is_keystroke: bool = False  # the visitor does not wait for its reply
    is_blit_if_answered: bool = False  # it is not sent if the keystroke before it has its reply
    # Known only of a request that really happened
    cached_tokens: int | None = None
    cached_within_tokens: float = 0  # a KV cache that is smaller than this would not have had them
    replica: int | None = None
    is_under_way: bool = False  # it was decoding when its episode began, so its prompt is not read again


class Session(msgspec.Struct, gc=False):
    at_s: float
    asks: Sequence[Ask]
    visitor: str | None = None
    copy: int = 0  # sessions share prefixes only within one copy of the traffic


class SpeedChange(NamedTuple):
    at_s: float
    replica: int
    times_slower: float  # than its costs say


@dataclass
class Workload:
    """Open load sends each session at its own time. Closed load gives the next one to whichever user is free."""

    sessions: Iterable[Session]  # in time order
    shifts_s: Sequence[tuple[float, float]] = ()  # of closed load: when each user begins and stops
    duration_s: float = math.inf
    requests: float = math.inf
    most_requests: float = math.inf  # with more it is refused, so that the work is bounded
    speeds: Sequence[SpeedChange] = ()  # of traffic that really happened
