"""A replay as the records that a client would have kept, and the figures of those."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from perfmodel.estimates import HEADLINES
from perfmodel.replay import Replayed
from perfmodel.scheduler.base import JobState
from telemetry.metrics import (
    CACHED,
    ERROR_SHARE,
    GOODPUT_RATE,
    GOODPUT_SHARE,
    LATENCY,
    MAX_GAP,
    OUTPUT_RATE,
    TPOT,
    TTFT,
    Timing,
)
from telemetry.records import FAILURES, Cancellation, Outcome, Request
from telemetry.slo import Slo
from telemetry.units import ratio

PREDICTABLE = (TTFT, LATENCY, TPOT, MAX_GAP, ERROR_SHARE, OUTPUT_RATE, GOODPUT_RATE, GOODPUT_SHARE, CACHED)
_ENDINGS: dict[JobState, tuple[Outcome, str | None]] = {
    JobState.SERVED: (Outcome.OK, None),
    JobState.ABANDONED: (Outcome.CANCELLED, Cancellation.ON_PURPOSE),
    JobState.SUPERSEDED: (Outcome.SUPERSEDED, None),
    JobState.REFUSED: (Outcome.HTTP_ERROR, "the prompt would not fit in the context, or in the KV cache"),
    JobState.FAILED: (Outcome.STREAM_ERROR, "the KV cache would be full"),
}
_TIMED_OUT = Outcome.TIMEOUT, "the server would be silent for longer than the timeout"


@dataclass
class ClientRecords:
    """The rows that a client would have kept of a replay, and the length of time over which rates are taken."""

    requests: list[Request]
    length_s: float

    @classmethod
    def of(cls, replayed: Replayed, timeout_s: float, warmup_s: float = 0) -> "ClientRecords":
        from_s = max(warmup_s, replayed.jobs[0].sent_s if replayed.jobs else 0)
        until_s = max([replayed.stopped_s, *(job.ended_s + replayed.request_s for job in replayed.jobs)])
        requests = [request for request in records_of(replayed, timeout_s) if request.sent_at >= warmup_s]
        return cls(requests, max(0, until_s - from_s))

    @classmethod
    def pooled(cls, parts: Sequence["ClientRecords"]) -> "ClientRecords":
        return cls([request for part in parts for request in part.requests], sum(part.length_s for part in parts))

    def headline(self, name: str) -> float | None:
        """A request that would time out counts with its whole wait, so that overload does not look quick."""
        metric, percent = HEADLINES[name]
        if not isinstance(metric, Timing):
            return ratio(sum(request.output_tokens or 0 for request in self.requests), self.length_s)
        answered = (request for request in self.requests if request.outcome in (Outcome.OK, Outcome.TIMEOUT))
        return _percentile([ms for ms in map(metric.of_request, answered) if ms is not None], percent)

    def against(self, slo: Slo, slos: Sequence[Slo]) -> float | None:
        """The figure that an SLO judges. As in a report, a failure is slower than any limit."""
        own = [request for request in self.requests if slo.kind in (None, request.kind)]
        ok = [request for request in own if request.outcome is Outcome.OK]
        failed = sum(request.outcome in FAILURES for request in own)
        if isinstance(slo.metric, Timing):
            times_ms = [ms for ms in map(slo.metric.of_request, ok) if ms is not None]
            if ok and not times_ms:  # these replies have no such time, as when they are not streamed
                return None
            return _percentile(times_ms + [math.inf] * failed, slo.percent)
        if slo.metric is OUTPUT_RATE:
            return ratio(sum(request.output_tokens or 0 for request in own), self.length_s)
        if not (ok or failed):
            return None
        if slo.metric is ERROR_SHARE:
            return failed / (len(ok) + failed)
        if slo.metric is CACHED:
            return sum(r.cached_tokens or 0 for r in ok) / max(1, sum(r.prompt_tokens or 0 for r in ok))
        good = sum(all(_is_within(request, limit) for limit in slos) for request in ok)
        return good / (len(ok) + failed) if slo.metric is GOODPUT_SHARE else ratio(good, self.length_s)


def _is_within(request: Request, slo: Slo) -> bool:
    if isinstance(slo.metric, Timing) and slo.kind in (None, request.kind):
        return slo.allows(slo.metric.of_request(request) or 0)
    return True


def _percentile(values: list[float], percent: float) -> float | None:
    """Uses the nearest rank, as the store's queries do, so that predicted and measured figures can be compared."""
    return float(np.quantile(values, percent / 100, method="inverted_cdf")) if values else None


def records_of(replayed: Replayed, timeout_s: float) -> list[Request]:
    """One for each job. Their times count from the replay's start, and they have no ids yet."""
    records, request_s = [], replayed.request_s
    for job, step_s in zip(replayed.jobs, _longest_steps_s(replayed), strict=True):
        ask, (outcome, error) = job.ask, _ENDINGS[job.state]
        latency_s = silent_s = job.ended_s - job.sent_s + request_s
        record = Request("", job.sent_s, ask.kind, outcome, job.session, job.visitor, latency_ms=1000 * latency_s)
        if job.generated and ask.is_streamed:
            silent_s = job.first_s - job.sent_s + request_s
            record.ttft_ms = 1000 * silent_s
            if job.generated > 1 and not job.is_lumped:
                gap_s = max(step_s, job.longest_pause_s)
                record.tpot_ms = 1000 * (job.ended_s - job.first_s) / (job.generated - 1)
                record.max_gap_ms, silent_s = 1000 * gap_s, max(silent_s, gap_s)
        if silent_s > timeout_s and outcome is Outcome.OK:
            record.outcome, error = _TIMED_OUT
        record.error, record.streamed = error, ask.is_streamed
        record.prompt_tokens, record.cached_tokens = ask.prompt_tokens, job.cached_tokens
        record.output_tokens = job.generated
        records.append(record)
    return records


def _longest_steps_s(replayed: Replayed) -> list[float]:
    """For each job, the longest step between its first token and its last."""
    jobs = replayed.jobs
    longest_s = np.zeros(len(jobs))
    spans = np.array([(job.replica, job.first_s, job.ended_s) for job in jobs]).reshape(-1, 3)
    for replica, scheduler in enumerate(replayed.schedulers):
        own = np.flatnonzero((spans[:, 0] == replica) & (spans[:, 2] > spans[:, 1]))
        if len(own):
            ends_s = [steps.end_s for steps in scheduler.history]
            step_s = [(steps.end_s - steps.start_s) / steps.number for steps in scheduler.history]
            edges = np.searchsorted(ends_s, spans[own, 1:], side="right")
            # `reduceat` also reduces from each job's end to the next job's start. Sorting keeps those stretches
            # short, and `[::2]` drops their results.
            order = np.argsort(edges[:, 0], kind="stable")
            edges = edges[order]
            longest_s[own[order]] = np.maximum.reduceat(np.append(step_s, 0), edges.ravel())[::2]
    found: list[float] = longest_s.tolist()
    return found
