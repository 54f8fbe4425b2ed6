"""Short stretches of a long replay, as traffic of their own. What must be replayed many times is replayed on these."""

import statistics
from collections.abc import Sequence

import msgspec

from perfmodel.replay import Replayed
from perfmodel.scheduler.base import Job
from perfmodel.work import Ask, Session

_LEAST_REQUESTS = 300
_TURNOVERS = 4  # a stretch is long enough to fill the server this many times
_TYPICAL_RANKS = (0.97, 0.5, 0.8, 0.1, 0.3)  # by slowness. The tails are made in the slowest, so that comes first
SAMPLED_REQUESTS = _LEAST_REQUESTS * len(_TYPICAL_RANKS)


def typical_stretches(replayed: Replayed, users: int) -> list[Sequence[Job]]:
    """From the quick to the slow."""
    stretches = _stretches(replayed, users)
    stretches.sort(key=lambda jobs: statistics.fmean(job.ended_s - job.sent_s for job in jobs))
    ranks = _TYPICAL_RANKS[: max(2, SAMPLED_REQUESTS // len(stretches[0]))]
    return [stretches[place] for place in sorted({int(rank * len(stretches)) for rank in ranks})]


def busiest_stretch(replayed: Replayed, users: int) -> Sequence[Job]:
    """The one with the most requests in flight, on average."""

    def in_flight(jobs: Sequence[Job]) -> float:
        return sum(job.ended_s - job.admitted_s for job in jobs if job.generated) / max(length_s(jobs), 1e-9)

    return max(_stretches(replayed, users), key=in_flight)


def length_s(jobs: Sequence[Job]) -> float:
    """With a mean gap after the last, so that it keeps its rate if it is repeated."""
    return (jobs[-1].sent_s - jobs[0].sent_s) * len(jobs) / max(len(jobs) - 1, 1)


def _stretches(replayed: Replayed, users: int) -> list[Sequence[Job]]:
    jobs, running = replayed.jobs, sum(scheduler.most_running for scheduler in replayed.schedulers)
    count = max(1, len(jobs) // max(_LEAST_REQUESTS, _TURNOVERS * max(users, running)))
    return [jobs[len(jobs) * n // count : len(jobs) * (n + 1) // count] for n in range(count)]


def sessions_of(jobs: Sequence[Job], request_s: float, by_visitor: bool = False) -> list[Session]:
    """Their times count from the first. Each begins with what was then cached for it.

    A closed load's users send as soon as they are answered, so there all of a visitor's requests are one session.
    """
    sessions: list[Session] = []
    latest: dict[object, tuple[list[Ask], Job]] = {}
    for job in jobs:
        key = job.visitor if by_visitor else job.session
        ask = msgspec.structs.replace(
            job.ask, prefix=job.prefix, subagents=(), awaits=(), is_blit_if_answered=False, pause_s=0
        )
        asks, last = latest.get(key, ([], None))
        if last is None or not (last.ask.is_keystroke or last.ended_s <= job.sent_s):
            asks, ask.cached_tokens, ask.cached_within_tokens = [], job.cached_tokens, job.cached_within_tokens
            sessions.append(Session(job.sent_s - jobs[0].sent_s, asks, job.visitor))
        else:
            ask.pause_s = max(0, job.sent_s - (last.sent_s if last.ask.is_keystroke else last.ended_s + request_s))
        asks.append(ask)
        latest[key] = asks, job
    return sessions
