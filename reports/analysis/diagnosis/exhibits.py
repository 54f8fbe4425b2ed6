"""The figures that show an incident: how things stood before it and during it, and lines for its chart."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from reports.analysis.diagnosis.context import CheckContext
from reports.analysis.diagnosis.incidents import Incident
from reports.analysis.diagnosis.lanes import Excess
from reports.analysis.diagnosis.thresholds import FEWEST_TO_COMPARE
from reports.analysis.diagnosis.traffic import Traffic
from reports.analysis.diagnosis.usual import Baseline, nearest, unharmed_rows
from telemetry.figures.replicas import TIME_SPENT_SQL
from telemetry.figures.series import Lines, Points
from telemetry.scan import Floats, Indexes, Mask, mean, median
from telemetry.service.requests import UNNAMED
from telemetry.sql import is_one_of

_MOST_STEPS = 120  # of a chart
_FEWEST_A_STEP = 2  # requests, for each replica
_MOST_PIECES = 20  # of baseline


class Conditions(NamedTuple):
    """NaN where unknown. Times are medians, and sizes are means."""

    requests_per_s: float
    failed_share: float
    latency_ms: float
    ttft_ms: float
    tpot_ms: float
    infer_ms: float
    prompt_tokens: float
    cached_share: float
    output_tokens: float
    body_bytes: float


class ChartLines(NamedTuple):
    lines: Lines
    step_s: int


def _baseline_around(context: CheckContext, incident: Incident) -> Baseline:
    traffic = context.traffic
    rows = unharmed_rows(traffic, incident.all_harms) if incident.harms else np.empty(0, np.intp)
    affected = traffic.sent_in(incident.start_s, math.inf)
    return Baseline.of(traffic, nearest(context.on_service(incident.service, traffic, rows), affected))


def before_and_during(context: CheckContext, incident: Incident) -> tuple[Conditions, Conditions] | None:
    """On the incident's replica alone, if it had one. "Before" is the baseline nearest to it, on either side."""
    traffic, baseline = context.traffic, _baseline_around(context, incident)
    if not baseline.length_s:
        return None
    end_s = incident.slow.last_sent_s if incident.slow and len(incident.harms) == 1 else incident.end_s
    during = context.on_service(incident.service, traffic, traffic.sent_in(incident.start_s, end_s))

    def conditions(rows: Indexes, length_s: float) -> Conditions:
        return _conditions(traffic, traffic.on_replica(incident.subject, rows), length_s, FEWEST_TO_COMPARE)

    return conditions(baseline.rows, baseline.length_s), conditions(during, max(end_s - incident.start_s, 1))


def time_spent(context: CheckContext, incident: Incident) -> list[tuple[float | None, ...]]:
    """Before it and during it, a request's mean ms queued, in prefill and in decode, by the replicas' counters."""
    if not context.has("samples"):
        return [(None, None, None)] * 2
    replicas = [incident.subject] if incident.subject in context.replicas else ["", *context.replicas]
    around_s = _baseline_around(context, incident).spans_s
    sides = [
        [(start_s, end_s) for start_s, end_s in around_s if end_s > start_s][:_MOST_PIECES],
        [(incident.start_s, incident.end_s)],
    ]
    return [
        context.db.values(
            f"SELECT {TIME_SPENT_SQL} FROM {context.readings.during(spans)} WHERE {is_one_of('replica', replicas)}"
        )
        for spans in sides
    ]


def _conditions(traffic: Traffic, rows: Indexes, length_s: float, fewest_served: int = 1) -> Conditions:
    served, failed = rows[traffic.is_ok[rows]], int(traffic.is_failed[rows].sum())
    ok = served if len(served) >= fewest_served else served[:0]
    counted = ok[traffic.cached_tokens[ok] + traffic.prompt_tokens[ok] > 0]
    return Conditions(
        requests_per_s=len(rows) * traffic.stride / length_s,
        failed_share=failed / (failed + len(served)) if failed + len(served) else math.nan,
        latency_ms=median(traffic.latency_ms[ok]),
        ttft_ms=median(traffic.ttft_ms[ok[~np.isnan(traffic.first_ms[ok])]]),
        tpot_ms=median(traffic.tpot_ms[ok]),
        infer_ms=median(traffic.infer_ms[ok]),
        prompt_tokens=mean(traffic.prompt_tokens[ok]),
        cached_share=mean(traffic.cached_tokens[counted]) / mean(traffic.prompt_tokens[counted]),
        output_tokens=mean(traffic.output_tokens[ok]),
        body_bytes=mean(traffic.body_bytes[ok]) if np.isnan(traffic.output_tokens[ok]).all() else math.nan,
    )


class Steps:
    """Cuts a span into steps that hold a few requests each."""

    def __init__(self, traffic: Traffic, start_s: float, end_s: float) -> None:
        self._traffic, self._first_s, self._rows = traffic, math.floor(start_s), traffic.sent_in(start_s, end_s)
        self.span_s = start_s, end_s
        steps = min(_MOST_STEPS, max(1, len(self._rows) // (_FEWEST_A_STEP * max(1, len(traffic.replicas)))))
        self._step_s = max(1, math.ceil((end_s - start_s) / steps))
        edges = self._first_s + self._step_s * np.arange(1, (end_s - self._first_s) // self._step_s + 1)
        self._parts = np.split(self._rows, np.searchsorted(traffic.sent_s[self._rows], edges))

    def _line(self, value: Callable[[Indexes], float]) -> Points:
        values = ((self._first_s + n * self._step_s, value(rows)) for n, rows in enumerate(self._parts))
        return [(at_s, None if math.isnan(found) else found) for at_s, found in values]

    def against_expected(self, excess: Excess) -> ChartLines:
        def line(times_s: Floats) -> Points:
            return self._line(lambda rows: 1000 * median(times_s[excess.known(rows)]))

        lines = {"observed": line(excess.seen_s), "expected": line(excess.seen_s - excess.added_s)}
        return ChartLines(lines, self._step_s)

    def against_other_replicas(self, replica: str, times_ms: Floats, worst: bool) -> ChartLines:
        traffic = self._traffic
        is_own = traffic.replica == traffic.replicas.index(replica)
        timed = np.where(traffic.is_ok | traffic.is_silent, times_ms, math.nan)

        def summed_up(values_ms: Floats) -> float:
            return float(np.fmax.reduce(values_ms, initial=math.nan)) if worst else median(values_ms)

        def line(mask: Mask) -> Points:
            return self._line(lambda rows: summed_up(timed[rows[mask[rows]]]))

        is_others = ~is_own & (traffic.replica != UNNAMED)
        return ChartLines({replica: line(is_own), "the others": line(is_others)}, self._step_s)

    def arrivals(self) -> ChartLines:
        line = self._line(lambda rows: len(rows) * self._traffic.stride / self._step_s)
        return ChartLines({"sent": line}, self._step_s)

    def in_flight(self, client: str) -> ChartLines:
        """The requests of that client, and of the others, that were open at the middle of each step."""
        traffic, moments = self._traffic, self._first_s + self._step_s * np.arange(len(self._parts))
        is_own, lines = traffic.client == traffic.clients.index(client), Lines()
        for name, mask in ((client, is_own), ("the others", ~is_own)):
            began, ended = (
                np.searchsorted(np.sort(at_s[mask]), moments + self._step_s / 2)
                for at_s in (traffic.sent_s, traffic.end_s)
            )
            lines[name] = list(zip(moments.tolist(), ((began - ended) * traffic.stride).tolist(), strict=True))
        return ChartLines(lines, self._step_s)

    def mean_size(self, size: str) -> ChartLines:
        sizes, is_ok = getattr(self._traffic, size), self._traffic.is_ok
        return ChartLines({"mean": self._line(lambda rows: mean(sizes[rows[is_ok[rows]]]))}, self._step_s)

    def cached_percent(self) -> ChartLines:
        line = self._line(lambda rows: 100 * _conditions(self._traffic, rows, 1).cached_share)
        return ChartLines({"cached": line}, self._step_s)
