"""What every agent's reader gives: the requests of each thread, which is a session or one of its subagents."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec

from telemetry.files.text import numbered_lines

T = TypeVar("T")
MAX_LINE_BYTES = 64 << 20  # a line may hold pictures


@dataclass
class Call:
    sent_s: float
    ended_s: float
    prompt_tokens: int  # with the cached ones
    cached_tokens: int
    output_tokens: int  # with its reasoning


@dataclass
class Thread:
    parent: str | None = None
    calls: list[Call] = field(default_factory=list)


Threads = dict[str, Thread]  # by id


@dataclass
class Unread:
    """Counts the lines that could not be decoded.

    They are passed over, since an agent may be writing its last line, and its format changes between versions.
    """

    count: int = 0
    first: str | None = None

    def add(self, place: str) -> None:
        self.count, self.first = self.count + 1, self.first or place

    def lines(self, path: Path, shape: type[T]) -> Iterator[T]:
        decode = msgspec.json.Decoder(shape).decode
        for number, line in numbered_lines(path, MAX_LINE_BYTES):
            try:
                yield decode(line)
            except (ValueError, RecursionError):
                self.add(f"{path}, line {number}")


class Agent(NamedTuple):
    name: str
    opening_pattern: str  # a regular expression that is found in the opening of each of its files
    read: Callable[[list[Path], Unread], Threads]
