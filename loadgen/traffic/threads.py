"""An agent's requests, with those of its subagents among them, made into turns that wait for each other."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Annotated

import msgspec

from loadgen.traffic.sessions import Part, PauseCap, Turn
from loadgen.traffic.traces import Tokens

DEFAULT_MAX_PAUSE_S = 60.0
Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e9)]


class Entry(msgspec.Struct):
    """A request, or a subagent with requests of its own, whose times count from its start. The names are WEKA's."""

    t: Seconds
    prompt_tokens: Tokens | None = msgspec.field(name="in", default=None)
    out: Tokens | None = None
    hash_ids: list[int] | None = None
    api_time: Seconds | None = None
    think_time: float | None = None
    requests: "list[Entry] | None" = None

    def __post_init__(self) -> None:
        if self.requests is None and None in (self.prompt_tokens, self.out):
            raise ValueError("a request needs both `in` and `out`")

    @property
    def end_s(self) -> float:
        return self.t + max((entry.end_s for entry in self.requests or ()), default=self.api_time or 0)


# Given a request, its number, the turn before it, and whether it is a subagent's.
PartsOf = Callable[[Entry, int, Turn | None, bool], list[Part]]


class TurnMaker:
    def __init__(self, pause_cap: PauseCap) -> None:
        self._cap, self._numbers = pause_cap, itertools.count()

    def turns(self, entries: list[Entry], parts_of: PartsOf, delay_s: float | None = None) -> list[Turn]:
        """`delay_s` is how long after its parent's turn a subagent began."""
        turns: list[Turn] = []
        ended_s, subagent_ends_s, awaited = 0.0, list[float](), set[int]()
        for entry in _without_leading_subagents(sorted(entries, key=lambda entry: entry.t)):
            if entry.requests is not None:
                if own := self.turns(entry.requests, parts_of, entry.t - ended_s):
                    turns[-1].subagents.append(own)
                    subagent_ends_s.append(entry.end_s)
                continue
            awaits = [n for n, end_s in enumerate(subagent_ends_s) if end_s <= entry.t and n not in awaited]
            awaited.update(awaits)
            if not turns:
                pause_s = delay_s or 0
            elif awaits or entry.think_time is None:
                pause_s = entry.t - max([ended_s, *(subagent_ends_s[n] for n in awaits)])
            else:
                pause_s = entry.think_time
            number = next(self._numbers)
            kind = "replay" if delay_s is None else "subagent"
            parts = parts_of(entry, number, turns[-1] if turns else None, delay_s is not None)
            turn = Turn(number=number, parts=parts, output_tokens=max(1, entry.out or 0), kind=kind, awaits=awaits)
            turn.pause_s = self._cap(pause_s)
            ended_s = entry.end_s
            turns.append(turn)
        return turns


def _without_leading_subagents(entries: list[Entry]) -> Iterator[Entry]:
    """With no turn to start from, a subagent's requests count as its parent's."""
    first_s = min((entry.t for entry in entries if entry.requests is None), default=math.inf)
    for entry in entries:
        if entry.requests is not None and entry.t <= first_s:
            shifted = [msgspec.structs.replace(own, t=entry.t + own.t) for own in entry.requests]
            yield from _without_leading_subagents(shifted)
        else:
            yield entry
