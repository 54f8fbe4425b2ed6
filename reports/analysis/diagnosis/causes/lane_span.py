"""What a cause is given, and what it gives back.

A change has a score: the log of how much likelier the data is if the change is real. Traffic comes in clumps, such as
an agent's turns, so each score is divided by how clumped the baseline was.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from msgspec import Struct

from perfmodel.what_if import TrafficVariant
from reports.analysis.diagnosis.codes import FindingCode, Need
from reports.analysis.diagnosis.context import CheckContext
from reports.analysis.diagnosis.findings import Spanning
from reports.analysis.diagnosis.lanes import LaneModel
from reports.analysis.diagnosis.thresholds import FEWEST_REQUESTS
from reports.analysis.diagnosis.usual import Baseline, farthest, nearest, unharmed_rows
from telemetry.scan import Floats, Indexes, Mask, median, variance_inflation
from telemetry.service.requests import UNNAMED

REAL_SCORE = 5.0  # once the harm itself is beyond chance: about three standard errors
LEAST_RISE = 1.15  # a smaller change is not worth a replay
DRIFT = 0.05  # a log ratio, by which anything may move with no reason, however many requests show it
_LEAST_LOG_DEVIATION = 0.1  # so that a tiny change in very steady values does not score highly
_MOST_REPLAYED = 1000  # requests, from the span's start. As many again may be in their way
_SHORTEST_ONSET_S = 8
_FEWEST_BINS = 8  # of the baseline, for a variance
_MOST_BINS = 64
_AT_ONCE_S = 0.25  # a client that sends again so soon was waiting for the reply
_WAITING_SHARE = 0.6  # of the requests of a client that does so
_TRIES_AGAIN_WITHIN_S = 2


@dataclass(kw_only=True)
class Suspect:
    """Something that changed with a span."""

    code: FindingCode
    subject: str | None = None
    facts: Struct
    score: float
    put_back: Callable[[TrafficVariant], None]
    columns: str  # of the query that shows it
    brings: tuple[FindingCode, ...] = ()  # what it may have brought about, in ways that a replay does not follow
    is_mimicked: bool = False  # something that could not be measured would look the same
    is_slight: bool = False  # the model may err by as much, on work unlike what it has seen
    is_unsized: bool = False  # it was work of unknown size, so a replay cannot show all that it did

    @property
    def is_real(self) -> bool:
        return self.score >= REAL_SCORE


@dataclass
class LaneSpan:
    """A span of one lane, and the baseline around it. Rows are the lane's."""

    context: CheckContext
    lane: LaneModel
    start_s: float
    last_sent_s: float
    harms: Sequence[Spanning]  # their time is kept out of the baseline
    looks_far: bool = False  # the baseline is taken far from the span, and not next to it
    noisy_client: int | None = None  # a suspect itself, so the other causes leave it out

    @functools.cached_property
    def baseline(self) -> Baseline:
        rows, choose = unharmed_rows(self.lane.traffic, self.harms), farthest if self.looks_far else nearest
        return Baseline.of(self.lane.traffic, choose(rows[np.isin(rows, self.rows, invert=True)], self.rows))

    @functools.cached_property
    def rows(self) -> Indexes:
        return self.lane.traffic.sent_in(self.start_s, self.last_sent_s)

    @functools.cached_property
    def replayed(self) -> Indexes:
        """The judged rows, and those in their way: still open at the start, or sent before the last was answered."""
        traffic, own = self.lane.traffic, self.judged
        first = max(traffic.open_in(self.from_s, self.from_s).min(initial=own[0]), own[0] - _MOST_REPLAYED // 2)
        stop = np.searchsorted(traffic.sent_s, median(traffic.end_s[own[-FEWEST_REQUESTS:]]), "right")
        return np.arange(max(first, self.lane.rows[0]), np.clip(stop, own[-1] + 1, own[-1] + _MOST_REPLAYED // 2))

    @functools.cached_property
    def judged(self) -> Indexes:
        return self.lane.traffic.sent_in(self.from_s, self.last_sent_s)[:_MOST_REPLAYED]

    @functools.cached_property
    def from_s(self) -> float:
        """Where the judged rows begin. A long span is judged by its start, unless that was mild beside its end."""
        opening, ending = self.rows[:_MOST_REPLAYED], self.rows[-_MOST_REPLAYED:]
        if len(self.rows) > _MOST_REPLAYED and self.lane.reply.has_crept(opening, ending):
            return float(self.lane.traffic.sent_s[ending[0]])
        return self.start_s

    def parts(self) -> Iterator[tuple[Indexes, float]]:
        """The rows and length of the span, its first half, its first quarter and so on.

        A queue outlasts the work that made it, so a cause may show only in the opening.
        """
        traffic = self.lane.traffic
        whole_s = length_s = max(float(traffic.sent_s[self.judged[-1]]) - self.from_s, 1)
        while length_s == whole_s or length_s >= _SHORTEST_ONSET_S:
            if len(rows := traffic.sent_in(self.from_s, self.from_s + length_s)) >= FEWEST_REQUESTS:
                yield rows, length_s
            length_s /= 2

    def without_noisy_client(self, rows: Indexes) -> Indexes:
        return np.compress(self.lane.traffic.client[rows] != self.noisy_client, rows)

    def changed_with(self, part: Indexes) -> Mask:
        """Of the replayed rows, those that a change in that part applies to."""
        is_whole = part[-1] >= self.judged[-1]
        return np.isin(self.replayed, self.without_noisy_client(self.replayed[is_whole | (self.replayed <= part[-1])]))

    @functools.cached_property
    def follows(self) -> Indexes:
        """For each row that is compared or replayed, the one whose reply its client was waiting for, or its own."""
        lane, traffic = self.lane, self.lane.traffic
        follows, waiting = np.arange(len(traffic)), dict[int, list[tuple[float, int]]]()
        if traffic.stride > 1:  # a sample seldom holds two requests in a row
            return follows
        longest_s = math.inf if lane.is_closed_load else _AT_ONCE_S
        rows = np.union1d(self.baseline.rows, self.replayed)
        columns = rows, traffic.client[rows], traffic.sent_s[rows], traffic.end_s[rows]
        for row, client, sent_s, end_s in zip(*(column.tolist() for column in columns), strict=True):
            if client != UNNAMED and not lane.is_fpga:
                own = waiting[client] = [one for one in waiting.get(client, ()) if sent_s - one[0] < longest_s]
                if own and (first := min(own))[0] <= sent_s + 0.002:
                    follows[row] = own.pop(own.index(first))[1]
                own.append((end_s, row))
        # In heavy traffic, a request may come just after a reply by chance.
        clients = traffic.client[self.replayed] + 1
        waits = np.bincount(clients, follows[self.replayed] != self.replayed, len(traffic.clients) + 1)
        is_waiting = waits >= _WAITING_SHARE * np.bincount(clients, minlength=len(waits))
        return np.where(is_waiting[traffic.client + 1] | lane.is_closed_load, follows, np.arange(len(traffic)))

    @functools.cached_property
    def is_another_try(self) -> Mask:
        """Of each row: whether it is its client's first request just after one that failed."""
        traffic = self.lane.traffic
        found = np.zeros(len(traffic), bool)
        for row in self.replayed[traffic.is_failed[self.replayed]]:
            after = traffic.sent_in(traffic.end_s[row], traffic.end_s[row] + _TRIES_AGAIN_WITHIN_S)
            found[after[(traffic.client[after] == traffic.client[row]) & ~found[after]][:1]] = True
        return found

    def demand(self, rows: Indexes) -> Floats:
        """How many requests each stands for. A client that waits for its replies sends fewer to a slow server."""
        traffic, before = self.lane.traffic, self.follows[rows]
        usual_s = traffic.sent_s[rows] - traffic.end_s[before] + self.lane.usual_reply_s[before]
        cycle_s = traffic.sent_s[rows] - traffic.sent_s[before]
        return np.where(before == rows, 1, np.maximum(cycle_s / np.maximum(usual_s, 1e-3), 1))

    def baseline_bins(self, length_s: float) -> tuple[Indexes, int]:
        """Cuts the baseline into bins of about that length. Returns each request's bin, and the number of bins."""
        count = int(np.clip(self.baseline.length_s // length_s, _FEWEST_BINS, _MOST_BINS))
        elapsed = (np.cumsum(self.baseline.gaps_s) - self.baseline.gaps_s) / self.baseline.length_s
        return np.minimum((elapsed * count).astype(np.intp), count - 1), count


def count_score(before: float, during: float, time_ratio: float, dispersion: float = 1) -> float:
    """The score of a rise in a count. `time_ratio` is the span's length over the baseline's."""
    sides = ((during, time_ratio / (1 + time_ratio)), (before, 1 / (1 + time_ratio)))
    score = sum(seen * math.log(seen / (share * (before + during))) for seen, share in sides if seen > 0)
    return score / max(dispersion, 1) if during > time_ratio * before else 0


def shift_score(before: Floats, during: Floats) -> float:
    """The score of a rise in the mean of some logs."""
    spread = max(float(before.std()), _LEAST_LOG_DEVIATION)
    variance = spread**2 * variance_inflation(before, spread) * (1 / len(before) + 1 / len(during)) + DRIFT**2
    return max(0.0, float(during.mean() - before.mean())) ** 2 / (2 * variance)


def clearest(suspects: Iterable[Suspect]) -> Suspect | None:
    """Of one cause's suspects, the widest first. The widest stands, unless another is twice as sure."""
    best = None
    for suspect in suspects:
        if best is None or 2 * best.score < suspect.score:
            best = suspect
    return best


@dataclass(frozen=True)
class Cause:
    code: FindingCode
    suspects: Callable[[LaneSpan], Iterable[Suspect]]  # its changes for the worse, in each part of the span
    needs: Callable[[CheckContext], Need | None] = lambda _: None  # the evidence that it lacks
    is_the_servers: bool = False  # it is a change in the server, and not in the traffic
