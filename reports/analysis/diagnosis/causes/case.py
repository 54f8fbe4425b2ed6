"""What a cause is given, and what it gives back."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from reports.analysis.diagnosis.codes import Confidence, FindingCode, HarmKind, Need
from reports.analysis.diagnosis.context import CheckContext
from reports.analysis.diagnosis.contrast import LEAST_RISE, Calm, Contrast, WorkChange
from reports.analysis.diagnosis.expectation import Measure
from reports.analysis.diagnosis.findings import Finding
from reports.analysis.diagnosis.harms.errors import Errors, Pattern
from reports.analysis.diagnosis.harms.harm import Harm, SlowHarm, Slowness, widest_slow_harm

REAL_SCORE = 5.0  # a change in the work, once the harm itself is beyond chance: about three standard errors
_SURE_SCORE = 10.0
_SUDDEN_HEAD_START_S = 5
_SUDDEN = (HarmKind.OUTAGE, HarmKind.STALL)
_LEAST_FAILED_TO_OUTWEIGH = 0.05  # of the slow requests
_STICKY_SHARE = 0.8
_SLOW_SHARE_OF_FAILED = 0.3
_FOLLOW_FROM_DELAY = (Pattern.TIME_LIMIT, Pattern.NO_ANSWER, Pattern.RATE_LIMIT, Pattern.LOST_BATCHES)
_USUAL_REPLICA_SHARE, _ABSENT_BY_CHANCE = 0.1, 0.001


class Explanation(NamedTuple):
    finding: Finding
    confidence: Confidence
    subject: str | None = None


@dataclass
class Case:
    """Harms that ran into each other, and the findings from the same time."""

    context: CheckContext
    calm: Calm
    harms: list[Harm]
    findings: list[Finding]

    @functools.cached_property
    def slow(self) -> SlowHarm | None:
        return widest_slow_harm(self.harms)

    @functools.cached_property
    def first(self) -> Harm:
        """The harm that the others followed from."""
        for harm in self.harms:
            if harm.kind is HarmKind.OUTAGE and self._is_refusal(harm):
                return harm
            if harm.kind is HarmKind.ERRORS and self._outweighs_slowness(harm):
                return harm

        def began_s(harm: Harm) -> float:
            return harm.evident_s - _SUDDEN_HEAD_START_S * (harm.kind in _SUDDEN)

        first = min(self.harms, key=began_s)
        return self.slow if self.slow and first.kind is HarmKind.ERRORS and self._follows_from_delay(first) else first

    def _is_refusal(self, harm: Harm) -> bool:
        """That is no delay, however long the server had been slow before it."""
        return bool(2 * self.context.failures.is_silent[harm.failed].sum() < len(harm.failed))

    def _outweighs_slowness(self, harm: Harm) -> bool:
        """A mildly slow spell does not explain refusals."""
        if not self.slow or len(harm.failed) < _LEAST_FAILED_TO_OUTWEIGH * len(self.slow.delayed):
            return False
        is_mild = self.slow.slowness.factor < self.context.limits.slow_factor
        is_alone = all(other.kind in (HarmKind.ERRORS, HarmKind.SLOW) for other in self.harms)
        return is_mild and is_alone and self._is_refusal(harm)

    def _follows_from_delay(self, harm: Harm) -> bool:
        """Whether its failures are of a kind that a slow server brings, and plenty of requests were indeed slow."""
        context, facts = self.context, harm.finding and harm.finding.facts
        delayed = len(self.slow.delayed) * context.traffic.stride if self.slow else 0
        if harm.kind is not HarmKind.ERRORS:
            if not (self.slow and self.slow.start_s < harm.start_s + _SUDDEN_HEAD_START_S and len(harm.failed)):
                return False
            is_outnumbered = delayed > 2 * len(harm.delayed) * context.traffic.stride + len(harm.failed)
            return is_outnumbered and bool(context.failures.is_silent[harm.failed].all())
        is_of_that_kind = isinstance(facts, Errors) and facts.pattern in _FOLLOW_FROM_DELAY
        delayed -= context.traffic.stride * sum(len(h.delayed) for h in self.harms if h.kind is HarmKind.STALL)
        return is_of_that_kind and delayed >= _SLOW_SHARE_OF_FAILED * len(harm.failed) * context.failures.stride

    @functools.cached_property
    def contrast(self) -> Contrast:
        if self.slow:
            return self.calm.contrast(min(self.slow.start_s, self.first.start_s), self.slow.last_sent_s)
        return self.calm.contrast(self.first.start_s, self.first.end_s)

    @functools.cached_property
    def work(self) -> WorkChange | None:
        """How the work offered changed, if that could be behind the harm."""
        if not self.slow or not (self.first.kind is HarmKind.SLOW or self._follows_from_delay(self.first)):
            return self._work_before_giving_up()
        near = self.contrast.work
        if near and self.slow.replica:
            return self._work_on_one_replica(near, self.slow.replica)
        if near is None or near.score >= REAL_SCORE or self.is_slower_at_equal_load:
            return near
        # Load that ramps up differs little from the time just before it.
        return self.calm.contrast(self.contrast.start_s, self.contrast.end_s, far=True).work

    def _work_before_giving_up(self) -> WorkChange | None:
        """An overload may be so deep that its clients give up, and too few are served to look slow.

        Those clients may try again, so only what was sent before the first of them gave up can be the cause.
        """
        first = self.first
        if first.replica or not len(first.failed) or self._is_refusal(first):
            return None
        span_s = min(harm.start_s for harm in self.harms), float(self.context.failures.end_s[first.failed].min())
        return self.contrast.work if self.calm.has_more_work(*span_s) else None

    def _work_on_one_replica(self, work: WorkChange, replica: str) -> WorkChange:
        """Whatever reached the replicas that stayed fast as well is not to blame."""
        traffic, client = self.context.traffic, work.client
        if client:
            rows = traffic.sent_in(self.contrast.start_s, self.contrast.end_s)
            replicas = traffic.replica[rows[traffic.client[rows] == traffic.clients.index(client.client)]]
            client = client if (replicas == traffic.replicas.index(replica)).mean() >= _STICKY_SHARE else None
        return replace(work, rate=None, sizes={}, client=client)

    @functools.cached_property
    def speed(self) -> Slowness | None:
        """How much slower the server was at equal load, by the measure that a queue touches least."""
        for measure in (Measure.COMPUTE, Measure.PACE, Measure.REPLY):
            if not (self.slow and (expectation := self.context.expectations.get(measure))):
                continue
            if 2 * len(rows := expectation.at_equal_load.known(self.slow.rows)) >= len(self.slow.rows):
                return Slowness(measure, expectation.at_equal_load.factor(rows))
        return None

    @property
    def is_slower_at_equal_load(self) -> bool:
        return self.speed is not None and self.speed.factor >= LEAST_RISE

    @functools.cached_property
    def absent_replica(self) -> str | None:
        """The one replica that usually takes a share of the requests, and served none of these."""
        traffic = self.context.traffic
        before = self.context.on(self.first.service, traffic, self.contrast.before)
        start_s, end_s = self.contrast.start_s, self.contrast.end_s
        margin_s = (end_s - start_s) / 5  # the harm's edges are not quite the fault's
        during = self.context.on(self.first.service, traffic, traffic.sent_in(start_s + margin_s, end_s - margin_s))
        usual, served = (
            np.bincount(traffic.replica[rows[traffic.is_ok[rows]]] + 1, minlength=len(traffic.replicas) + 1)[1:]
            for rows in (before, during)
        )
        shares = usual / max(usual.sum(), 1)
        absent = np.flatnonzero(
            (served == 0) & (shares >= _USUAL_REPLICA_SHARE) & ((1 - shares) ** served.sum() < _ABSENT_BY_CHANCE)
        )
        return traffic.replicas[absent[0]] if len(absent) == 1 else None

    def finding(self, code: FindingCode, facts: Struct, columns: str, subject: str | None = None) -> Finding:
        """For a cause of the slow span. Its query gives the aggregate `columns` in steps through and around it."""
        harm = self.slow or self.first
        length_s = harm.end_s - harm.start_s
        step, rows = f"time_bucket(INTERVAL {math.ceil(length_s / 5)} SECONDS, sent_at)", ""
        for table in ("requests", "other_requests")[: 1 + bool(self.context.traffic.is_other.any())]:
            rows += " UNION ALL " * bool(rows) + self.context.where(table, harm.start_s, harm.end_s, length_s)
        query = f"SELECT {step} AS start, {columns} FROM ({rows}) GROUP BY ALL ORDER BY ALL"
        return Finding(code=code, start_s=harm.start_s, end_s=harm.end_s, subject=subject, facts=facts, query=query)

    def confidence(self, score: float) -> Confidence:
        return Confidence.LIKELY if score >= _SURE_SCORE else Confidence.POSSIBLE


def timed_requests(context: CheckContext) -> Need | None:
    return None if context.expectations else Need.TIMED_REQUESTS


@dataclass(frozen=True)
class Cause:
    code: FindingCode
    explain: Callable[[Case], Explanation | None]
    # The evidence that it lacks, if any. Left out where a check or a harm's own search answers for the code.
    needs: Callable[[CheckContext], Need | None] | None = None
