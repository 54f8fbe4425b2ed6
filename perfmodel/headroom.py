"""How many times some traffic a server could take, at that traffic's busiest.

The busiest stretch is sent over and over, as if by new visitors each time. For more load the passes are brought closer
together, and for less some sessions are left out. A closed load gets more or fewer users instead. The server takes it
if it meets the SLOs and keeps up, which is to say that few requests wait to be let in for longer than a typical one
takes to serve.
"""

import itertools
import math
import statistics
from collections.abc import Callable, Sequence

import numpy as np

from perfmodel.cost import Cost
from perfmodel.excerpts import busiest_stretch, length_s, sessions_of
from perfmodel.figures import ClientRecords
from perfmodel.replay import Replayed, replay
from perfmodel.scheduler.base import Job, JobState
from perfmodel.settings import Settings
from perfmodel.work import Ask, Session, Workload
from telemetry.slo import Slo

# The search looks between these multiples of the traffic.
MOST_TIMES = 1000
LEAST_TIMES = 1 / 64
# These two bound the work of one trial: the first under closed load, and the second under open load.
_MOST_USERS = 4096
_MOST_REQUESTS = 6000
_LEAST_REQUESTS = 600  # in one trial, so that its percentiles are steady
_REQUESTS_PER_USER = 4  # at least, in a trial of closed load
PRECISION = 1.08  # the search ends when a load that fails is within this factor of one that holds
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2  # its multiples spread evenly, in step with nothing
_LEAST_WAIT_S = 0.1  # a shorter wait for admission does not count as queueing


class HeadroomSearch:
    def __init__(self, replayed: Replayed, users: int, slos: Sequence[Slo], timeout_s: float) -> None:
        """`users` is 0 for open load."""
        jobs = busiest_stretch(replayed, users)
        self._sessions, self._requests = sessions_of(jobs, replayed.request_s, by_visitor=bool(users)), len(jobs)
        # Requests that all come at once are as busy as if they came again each time they were answered.
        self._length_s = max(length_s(jobs), min(job.ended_s - job.sent_s for job in jobs), _LEAST_WAIT_S)
        self._users, self._timeout_s = users, timeout_s
        self._slos = [slo for slo in slos if slo.counts_misses]  # a floor on throughput says nothing of overload
        began_s: dict[str, float] = {}
        self._session_s = 2 * statistics.fmean(j.ended_s - began_s.setdefault(j.session, j.sent_s) for j in jobs)
        if users:
            self._sessions = _with_rests(self._sessions, jobs, users, self._length_s)

    @property
    def most_times(self) -> float:
        """The highest multiple that the search tries, so that its work is bounded."""
        if self._users:
            return max(1, _MOST_USERS / self._users)
        return max(2, min(MOST_TIMES, _MOST_REQUESTS / self._requests * self._length_s / (2 * self._session_s)))

    def times(self, settings: Settings, cost: Cost, near: float = 1) -> float:
        """The highest multiple of the traffic that the server takes, or 0 if even the lowest is too much."""
        return _highest_that_holds(lambda times: self._takes(times, settings, cost), near, self.most_times)

    def _takes(self, times: float, settings: Settings, cost: Cost) -> bool:
        if self._users and times * self._users < 1:
            return False
        workload, warmup_requests = self._closed(times) if self._users else self._open(times)
        replayed = replay(workload, settings, cost)
        seen, jobs = ClientRecords.of(replayed, self._timeout_s), replayed.jobs[warmup_requests:]
        seen.requests = seen.requests[warmup_requests:]
        if not (served := [job for job in jobs if job.state is JobState.SERVED]):
            return False
        waited_s = np.quantile([job.admitted_s - job.sent_s for job in served], 0.95)
        if waited_s > max(_LEAST_WAIT_S, statistics.median(job.ended_s - job.admitted_s for job in served)):
            return False
        if any(job.state is JobState.FAILED for job in jobs):
            return False
        return all((value := seen.against(slo, self._slos)) is None or slo.allows(value) for slo in self._slos)

    def _open(self, times: float) -> tuple[Workload, int]:
        """The traffic, and how many of its first requests to leave out."""
        closer, kept_share = max(times, 1), min(times, 1)
        period_s = self._length_s / closer
        passes = math.ceil(max(_LEAST_REQUESTS / self._requests / kept_share, 1 + 2 * self._session_s / period_s))
        every = itertools.product(range(passes), self._sessions)
        sessions = (
            _copied(session, copy, copy * period_s + session.at_s / closer)
            for number, (copy, session) in enumerate(every)
            if number * _GOLDEN_RATIO % 1 < kept_share
        )
        return Workload(sessions), 0

    def _closed(self, times: float) -> tuple[Workload, int]:
        """Each user begins somewhere in its session, or they would all ask at once and then all rest."""
        users, turn_s = int(times * self._users), self._length_s * self._users / self._requests
        whole = (_copied(session, copy, 0) for copy in itertools.count() for session in self._sessions)
        begun = [self._remainder(next(whole), number * _GOLDEN_RATIO % 1) for number in range(users)]
        shifts_s = [(turn_s * number / users, math.inf) for number in range(users)]
        requests = max(_LEAST_REQUESTS, _REQUESTS_PER_USER * users)
        return Workload(itertools.chain(begun, whole), shifts_s, requests=requests), users

    def _remainder(self, session: Session, share: float) -> Session:
        """What is left of a session once that share of the stretch has passed."""
        *asks, rest = session.asks
        left_s = (1 - share) * self._length_s
        if left_s <= rest.pause_s:
            return Session(0, [Ask(0, 0, pause_s=left_s)], session.visitor)
        done = int(len(asks) * share * self._length_s / (self._length_s - rest.pause_s))
        return Session(0, [*asks[done:], rest], session.visitor, session.copy)


def _copied(session: Session, copy: int, at_s: float) -> Session:
    return Session(at_s, session.asks, f"{session.visitor}-{copy}", copy)


def _with_rests(sessions: list[Session], jobs: Sequence[Job], users: int, length_s: float) -> list[Session]:
    """One session for each user of a closed load, with a pause for the part of the stretch in which it was idle."""
    ended_s = {job.visitor: job.ended_s - jobs[0].sent_s for job in jobs}
    rested = []
    for session in sessions:
        rest_s = max(0, length_s - (ended_s[session.visitor or ""] - session.at_s))
        rested.append(Session(0, [*session.asks, Ask(0, 0, pause_s=rest_s)], session.visitor))
    return rested + [Session(0, [Ask(0, 0, pause_s=length_s)])] * (users - len(sessions))


def _highest_that_holds(holds: Callable[[float], bool], near: float, most: float) -> float:
    """Strides away from `near` by growing factors until the limit is bracketed, then bisects on a log scale."""
    low, high, at, stride = 0.0, math.inf, min(max(near, LEAST_TIMES), most), PRECISION
    while high > low * PRECISION and low < most and high > LEAST_TIMES:
        low, high = (at, high) if holds(at) else (low, at)
        stride *= stride
        if high == math.inf:
            at = min(at * stride, most)
        else:
            at = math.sqrt(low * high) if low else max(at / stride, LEAST_TIMES)
    return low
