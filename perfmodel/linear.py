"""Each reading as a sum of costs: a request's wait is the steps that ran during it, in a replay of its episode.

The replay's history gives a running total of the work done for each term of `cost.py`. The work within a request's
span is the total at its end less the total at its start, and a reading's row is the mean of that over its requests.
The experts' term is not linear in p, so it is worked out once for each value in `BENDS`.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from perfmodel.cost import LARGE_BATCH_TOKENS, Cost
from perfmodel.evidence import Episode, Span
from perfmodel.replay import Replayed, replay
from perfmodel.scheduler.base import JobState
from perfmodel.settings import Settings
from perfmodel.work import Workload
from telemetry.errors import CannotMeasure
from telemetry.scan import Floats

# The time is not linear in p, so each of these is tried.
BENDS = np.array([0.01, 0.02, 0.03, 0.045, 0.065, 0.09, 0.13, 0.2, 0.3])
TERMS = len(Cost._fields) - 1
LEAST_S = 1e-6
# The columns of a table of work: the modelled time, the part of it that the costs account for, the work of each term,
# and the experts' work under each bend.
_TIME, _BUSY_TIME, _FIRST_TERM, _FIRST_BEND = 0, 1, 2, 2 + TERMS
_EXPERTS_TERM = Cost._fields.index("experts_s")
_REQUEST_TERM = Cost._fields.index("request_s")
_WEIGHTS = {Span.DECODE: 2}  # it is a mean over many steps, and so is steadier than a first token's time


@dataclass
class Linear:
    """One row for each reading. Its modelled time is `work` times the costs, plus `idle_s`."""

    work: Floats  # by bend, row and term
    idle_s: Floats
    modelled_s: Floats
    seen_s: Floats
    weights: Floats
    episodes: NDArray[np.intp]
    spans: NDArray[np.intp]
    replays: list[Replayed]
    longest_tokens: int  # of a prompt with its reply
    unserved_share: float  # of the readings. They have no row, since the model refused or failed their requests

    @property
    def log_ratios(self) -> Floats:
        return np.log(self.modelled_s / self.seen_s)


def linearise(episodes: Sequence[Episode], settings: Settings, cost: Cost) -> Linear:
    replays, parts, rows = [], [], []
    for number, episode in enumerate(episodes):
        replays.append(replay(Workload(episode.sessions), episode.settings or settings, cost))
        parts.append(_work_in_readings(episode, replays[-1], cost))
        # Requests of one episode share their luck, so many of them are not worth as many episodes.
        weight = len(episode.readings) ** -0.5
        rows += [
            (reading.seconds, weight * _WEIGHTS.get(reading.span, 1), number, reading.span.value)
            for reading in episode.readings
        ]
    table, (seen_s, weights, numbers, spans) = np.concatenate(parts), np.array(rows).T
    is_known = np.isfinite(table[:, _TIME])
    if not is_known.any():
        raise CannotMeasure(
            "With these settings, the model serves none of the requests that the server did. See --was."
        )
    table, weights = table[is_known], weights[is_known]
    work = np.repeat(table[None, :, _FIRST_TERM:_FIRST_BEND], len(BENDS), axis=0)
    work[:, :, _EXPERTS_TERM] = table[:, _FIRST_BEND:].T
    return Linear(
        work=work,
        idle_s=np.maximum(table[:, _TIME] - table[:, _BUSY_TIME], 0),
        unserved_share=1 - float(is_known.mean()),
        modelled_s=np.maximum(table[:, _TIME], LEAST_S),
        seen_s=np.maximum(seen_s[is_known], LEAST_S),
        weights=weights / max(weights.mean(), LEAST_S),
        episodes=numbers[is_known].astype(np.intp),
        spans=spans[is_known].astype(np.intp),
        replays=replays,
        longest_tokens=max(job.ask.prompt_tokens + job.generated for own in replays for job in own.jobs),
    )


def _work_in_readings(episode: Episode, replayed: Replayed, cost: Cost) -> Floats:
    """A table of work with a row for each reading. The row is NaN if the model served none of its requests."""
    jobs = {id(job.ask): job for job in replayed.jobs if job.state in (JobState.SERVED, JobState.ABANDONED)}
    spans = []
    for row, reading in enumerate(episode.readings):
        for job in filter(None, (jobs.get(id(ask)) for ask in reading.asks)):
            from_s = {Span.DECODE: job.first_s, Span.SERVICE: job.admitted_s}.get(reading.span, job.sent_s)
            to_s = job.first_s if reading.span is Span.FIRST_TOKEN else job.ended_s
            if to_s > from_s:
                spans.append((row, job.replica, from_s, to_s, reading.span.value, job.ask.output_tokens - 1))
    rows, replicas, from_s, to_s, kinds, tokens = np.array(spans).reshape(-1, 6).T
    work = np.zeros((len(spans), _FIRST_BEND + len(BENDS)))
    for replica, scheduler in enumerate(replayed.schedulers):
        if scheduler.history and (own := replicas == replica).any():
            steps = np.array(scheduler.history, dtype=float)
            work[own, _BUSY_TIME:] = _work_until(steps, to_s[own]) - _work_until(steps, from_s[own])
    is_from_send = np.isin(kinds, (Span.FIRST_TOKEN.value, Span.WHOLE.value))
    work[:, _TIME] = to_s - from_s
    work[:, _FIRST_TERM + _REQUEST_TERM] = is_from_send
    work[is_from_send, :_FIRST_TERM] += cost.request_s
    # A mean of speeds is a mean of times, weighted by those speeds.
    is_decode = kinds == Span.DECODE.value
    work[is_decode] /= np.maximum(tokens[is_decode, None], 1)
    shares = np.where(is_decode, 1 / work[:, _TIME], 1)
    sums, totals = np.zeros((len(episode.readings), work.shape[1])), np.zeros(len(episode.readings))
    np.add.at(sums, rows.astype(np.intp), work * shares[:, None])
    np.add.at(totals, rows.astype(np.intp), shares)
    return sums / np.where(totals > 0, totals, np.nan)[:, None]


def _work_until(steps: Floats, times_s: Floats) -> Floats:
    """The busy time and the work that had been done by each time."""
    start_s, end_s, number, tokens, prompt_tokens, decoders, context_tokens, depth = steps.T
    unused, experts = np.zeros(len(steps)), 1 - 1 / (1 + BENDS[:, None] * (tokens - 1))
    # These follow the order of `Cost`. The experts come last, once for each bend, and `request_s` is in no step.
    each = (
        np.ones(len(steps)),
        unused,
        prompt_tokens,
        decoders,
        context_tokens,
        depth,
        prompt_tokens > 0,
        np.where(tokens < LARGE_BATCH_TOKENS, prompt_tokens, 0),
        unused,
        *experts,
    )
    work = np.column_stack([end_s - start_s, *(number * term for term in each)])
    under_way = np.maximum(np.searchsorted(start_s, times_s, side="right") - 1, 0)
    left = np.clip((end_s[under_way] - times_s) / np.maximum(work[under_way, 0], LEAST_S**2), 0, 1)
    done: Floats = work.cumsum(axis=0)[under_way] - work[under_way] * left[:, None]
    return done
