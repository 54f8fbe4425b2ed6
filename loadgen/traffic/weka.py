"""WEKA's traces of coding agents: a JSON file for each session, with its subagents' requests inside it."""

import itertools
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import msgspec

from loadgen.traffic.sessions import Part, PauseCap, Turn, filled, opening_of
from loadgen.traffic.traces import Rows, Tokens, TraceRow
from telemetry.errors import BadInput
from telemetry.files.text import open_text

DEFAULT_MAX_PAUSE_S = 60.0
MAX_FILE_CHARS = 256 << 20
Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e9)]
_OPENING = re.compile(r'\s*\{.*?"requests"\s*:\s*\[', re.DOTALL)


class _Entry(msgspec.Struct):
    """A request, or a subagent with requests of its own."""

    t: Seconds
    prompt_tokens: Tokens | None = msgspec.field(name="in", default=None)
    out: Tokens | None = None
    hash_ids: list[int] | None = None
    api_time: Seconds | None = None
    think_time: float | None = None
    requests: "list[_Entry] | None" = None

    def __post_init__(self) -> None:
        if self.requests is None and None in (self.prompt_tokens, self.out):
            raise ValueError("a request needs both `in` and `out`")

    @property
    def end_s(self) -> float:
        return self.t + max((entry.end_s for entry in self.requests or ()), default=self.api_time or 0)


class _Session(msgspec.Struct):
    requests: list[_Entry]
    block_size: Annotated[int, msgspec.Meta(ge=1, le=1 << 20)] = 64
    hash_id_scope: str = "local"


def is_weka(path: Path) -> bool:
    if path.is_dir():
        return True
    with open_text(path) as file:
        return bool(_OPENING.match(file.read(1 << 16)))


class WekaReader:
    def __init__(self, pause_cap: PauseCap, from_s: float, to_s: float) -> None:
        """The range is on each session's own clock."""
        self._cap, self._from_s, self._to_s = pause_cap, from_s, to_s
        self._numbers = itertools.count()
        self._first_with: dict[tuple[int, int], list[Part]] = {}  # by a block's place and id
        self._block_tokens = 0

    def rows(self, path: Path) -> Rows:
        files = sorted(file for file in path.iterdir() if file.suffix.lower() == ".json") if path.is_dir() else [path]
        if not files:
            raise BadInput(f"{path} holds no .json file. A folder is read as WEKA's sessions, one in each file.")
        for file in files:
            session = _read(file)
            if session.hash_id_scope != "global":
                self._first_with.clear()
            self._block_tokens = session.block_size
            if turns := self._turns(
                [entry for entry in session.requests if self._from_s <= entry.t < self._to_s], None
            ):
                yield file.name, TraceRow(0, 0, 1, visitor=file.stem, session=turns)

    def _turns(self, entries: list[_Entry], delay_s: float | None) -> list[Turn]:
        """`delay_s` is how long after its parent's turn a subagent began."""
        turns: list[Turn] = []
        ended_s, subagent_ends_s, awaited = 0.0, list[float](), set[int]()
        for entry in _without_leading_subagents(sorted(entries, key=lambda entry: entry.t)):
            if entry.requests is not None:
                if own := self._turns(entry.requests, entry.t - ended_s):
                    turns[-1].subagents.append(own)
                    subagent_ends_s.append(entry.end_s)
                continue
            awaits = [n for n, end_s in enumerate(subagent_ends_s) if end_s <= entry.t and n not in awaited]
            awaited.update(awaits)
            gap_s = entry.t - max([ended_s, *(subagent_ends_s[n] for n in awaits)])
            pause_s = (delay_s or 0) if not turns else gap_s if awaits or entry.think_time is None else entry.think_time
            number, kind = next(self._numbers), "replay" if delay_s is None else "subagent"
            parts, output_tokens = self._parts(entry, number), max(1, entry.out or 0)
            turn = Turn(number=number, parts=parts, output_tokens=output_tokens, kind=kind, awaits=awaits)
            turn.pause_s, ended_s = self._cap(pause_s), entry.end_s
            turns.append(turn)
        return turns

    def _parts(self, entry: _Entry, number: int) -> list[Part]:
        blocks = list(enumerate(entry.hash_ids or ()))
        shared = list(itertools.takewhile(self._first_with.__contains__, blocks))
        known = opening_of(self._first_with[shared[-1]], len(shared) * self._block_tokens) if shared else []
        parts = filled(known, number, max(1, entry.prompt_tokens or 0))
        self._first_with.update(dict.fromkeys(blocks[len(shared) :], parts))
        return parts


def _without_leading_subagents(entries: list[_Entry]) -> Iterator[_Entry]:
    """With no turn to start from, a subagent's requests count as its parent's."""
    first_s = min((entry.t for entry in entries if entry.requests is None), default=math.inf)
    for entry in entries:
        if entry.requests is not None and entry.t <= first_s:
            shifted = [msgspec.structs.replace(own, t=entry.t + own.t) for own in entry.requests]
            yield from _without_leading_subagents(shifted)
        else:
            yield entry


def _read(file: Path) -> _Session:
    with open_text(file) as opened:
        text = opened.read(MAX_FILE_CHARS + 1)
    if len(text) > MAX_FILE_CHARS:
        raise BadInput(f"{file} is over {MAX_FILE_CHARS >> 20} MiB, the limit for one session.")
    try:
        return msgspec.json.decode(text, type=_Session, strict=False)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{file} is not a WEKA session: {error}. Mend or remove that file.") from None
