"""What a fit is given: short episodes of real work, and the times that were seen in them."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from perfmodel.settings import Settings
from perfmodel.work import Ask, Session


class Span(Enum):
    FIRST_TOKEN = auto()  # from the send
    DECODE = auto()  # from the first token to the last, for each token after the first
    WHOLE = auto()  # from the send to the last token
    SERVICE = auto()  # from admission to the last token


class Reading(NamedTuple):
    """The mean of one span over some requests. For decoding it is of their speeds, as benchmarks give it."""

    span: Span
    asks: Sequence[Ask]
    seconds: float


@dataclass
class Episode:
    """A short stretch of real traffic. Each is replayed alone, so that a small error in the model cannot build up."""

    sessions: list[Session]  # in time order. They include the requests that only got in the way
    readings: list[Reading]
    settings: Settings | None = None  # if they were not the same in all the episodes
