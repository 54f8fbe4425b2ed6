"""What every scheduler offers. Its caller keeps the time, which may be real or virtual.

The caller `add`s requests as they come. Whenever the server is free it calls `begin`, waits until the time that this
gives, and calls `end`. If a request comes or leaves meanwhile, `interrupt` gives the time to wait for instead.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

import msgspec

from perfmodel.cost import Cost
from perfmodel.settings import Settings
from perfmodel.work import Ask, Prefix


class JobState(Enum):
    OPEN = auto()
    SERVED = auto()
    ABANDONED = auto()  # by its client
    REFUSED = auto()  # its prompt can never fit
    FAILED = auto()  # the server ran out of KV cache
    SUPERSEDED = auto()  # by its visitor's next keystroke


class Job(msgspec.Struct, eq=False, gc=False):
    """One request on its way through a server. A time that has not come is NaN."""

    ask: Ask
    sent_s: float
    visitor: str = ""
    prefix: Prefix = ()
    session: str = ""
    replica: int = 0
    state: JobState = JobState.OPEN
    admitted_s: float = math.nan
    first_s: float = math.nan
    ended_s: float = math.nan
    cached_tokens: int = 0
    cached_within_tokens: float = 0  # where the KV cache's size is unknown: about the least that those need
    is_lumped: bool = False  # its reply left in one piece
    longest_pause_s: float = 0  # between two tokens, while it was preempted
    # Its scheduler's own notes
    unread_tokens: int = 0
    generated: int = 0  # as of when it last began or ceased to decode
    ends_at: float = math.nan  # while it decodes: the value of `BatchingScheduler`'s progress at which it is done
    paused_s: float = math.nan


class Steps(NamedTuple):
    """Steps in a row that all served the same requests. `context_tokens` is their mean."""

    start_s: float
    end_s: float
    number: int
    tokens: int
    prompt_tokens: int
    decoders: float
    context_tokens: float
    depth: float


class Scheduler(ABC):
    def __init__(self, settings: Settings, cost: Cost) -> None:
        self.settings, self.cost = settings, cost
        self.history: list[Steps] = []
        self.preemptions = 0
        self.most_running = 0
        self.most_held_tokens = 0.0

    @abstractmethod
    def add(self, job: Job) -> None:
        """A job that is refused ends at once."""

    @abstractmethod
    def remove(self, job: Job) -> None:
        """Its client has left. Work under way must first be interrupted."""

    @abstractmethod
    def begin(self, now_s: float) -> float:
        """When the work that it begins will end. That is never, if it has none."""

    @abstractmethod
    def interrupt(self, now_s: float) -> float:
        """When the work under way will now end."""

    @abstractmethod
    def end(self) -> Sequence[Job]:
        """The jobs that have ended since it was last called."""
