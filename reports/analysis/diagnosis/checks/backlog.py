"""A backlog, as the server's own gauges show it, or the waits of a slow span's requests."""

import math
from collections import Counter
from collections.abc import Iterator

import numpy as np
from msgspec import Struct

from reports.analysis.diagnosis.attribution import Attribution
from reports.analysis.diagnosis.causes.lane_span import LaneSpan
from reports.analysis.diagnosis.codes import FindingCode, Need
from reports.analysis.diagnosis.context import CheckContext
from reports.analysis.diagnosis.findings import CheckResult, Finding, ruled_out_if
from telemetry.figures.fpga_server import fpga_seconds
from telemetry.figures.stretches import Stretch
from telemetry.scan import median
from telemetry.service.requests import UNNAMED
from telemetry.sql import WAITED_MS, quote

_FEWEST_FOR_A_QUEUE = 30  # requests
_FEWEST_WAITING = 2
_CULPRIT_SHARE = 0.5  # of a queue's requests, for one client to be named as its subject
_BURST_SHARE = 0.25  # of them, for the run's heaviest burst to be its cause
# The FPGA is saturated when it is nearly busy through a stretch, and busy on average.
_BUSY = 0.8
_NEARLY_BUSY = 0.7


class LoadFrom(Struct):
    visitor: str  # the busiest
    share: float
    visitors: int
    burst_share: float  # of the visitor with the run's heaviest burst


class Saturation(Struct, kw_only=True):
    """What each source says of a queue. It does not say why there was one."""

    requests: int | None = None
    usual_wait_ms: float | None = None
    wait_ms: float | None = None
    most_waiting: float | None = None
    busy_share: float | None = None
    typists: float | None = None
    best_rollup_ms: float | None = None
    worst_rollup_ms: float | None = None
    load_from: LoadFrom | None = None
    heaviest_burst_was_the_cause: bool | None = None


def check(context: CheckContext) -> Iterator[CheckResult]:
    yield from (f for f in (*_queued(context), *_busy_board(context)) if f.duration_s >= context.limits.sustained_s)
    gauges = f"FROM {context.readings.rows} WHERE waiting NOT NULL"
    is_timed = context.lanes and context.traffic.is_ok.sum() >= _FEWEST_FOR_A_QUEUE
    is_known = is_timed or context.db.exists(gauges) or context.has("fpga_samples")
    yield ruled_out_if(is_known, FindingCode.SATURATION, Need.TIMED_REQUESTS_OR_GAUGES)


def _finding(context: CheckContext, stretch: Stretch, facts: Saturation, columns: str, table: str) -> Finding:
    query = context.evidence(columns, table, stretch.start_s, stretch.end_s, order="1", margin_s=10)
    return Finding(FindingCode.SATURATION, stretch.start_s, stretch.end_s, facts, query)


def _queued(context: CheckContext) -> Iterator[Finding]:
    moments = f"""SELECT 0 AS subject, at_s, sum(waiting) AS waiting FROM (
        SELECT {context.readings.moment}::DOUBLE AS at_s, max(waiting) AS waiting FROM {context.readings.rows}
        WHERE waiting > 0 GROUP BY at_s, replica) GROUP BY at_s HAVING sum(waiting) >= {_FEWEST_WAITING}"""
    for stretch in context.stretches(moments, 2 * context.step_s, "max(waiting)"):
        if stretch.moments == 1:  # it may have been an instant, however long it was until the next reading
            continue
        stretch.end_s += context.step_s
        facts = Saturation(most_waiting=stretch.aggregates[0])
        yield _finding(context, stretch, facts, "ts, replica, running, waiting", "samples")


def _busy_board(context: CheckContext) -> Iterator[Finding]:
    """The FPGA server's `queue_depth` stays at 0 long after it is full, so the sign is a board that is never idle."""
    seconds = f"""SELECT 0 AS subject, epoch(ts) AS at_s, * FROM {fpga_seconds(context.scope)}
        WHERE busy_share >= {_NEARLY_BUSY}"""
    for stretch in context.stretches(seconds, 2.5, "avg(busy_share)", "max(active_users)"):
        busy_share, typists = stretch.aggregates
        if busy_share >= _BUSY:
            stretch.start_s -= 1
            best_ms, worst_ms = context.db.values(
                f"""SELECT min(lat_p50), max(lat_p50) FILTER (epoch(ts) BETWEEN ? AND ? + window_s)
                    FROM {context.scope.table("fpga_rollups")}""",
                stretch.start_s,
                stretch.end_s,
            )
            facts = Saturation(busy_share=busy_share, typists=typists, best_rollup_ms=best_ms, worst_rollup_ms=worst_ms)
            yield _finding(context, stretch, facts, "ts, busy_share, slot_fill_share, active_users", "fpga_samples")


def queue_in(attribution: Attribution) -> Finding | None:
    span, context, traffic = attribution.span, attribution.span.context, attribution.span.lane.traffic
    rows, baseline = (own[traffic.is_ok[own]] for own in (span.rows, span.baseline.rows))
    if len(rows) < _FEWEST_FOR_A_QUEUE:
        return None
    usual_ms, wait_ms = (median(np.fmin(traffic.ttft_ms[own], traffic.latency_ms[own])) for own in (baseline, rows))
    start_s, end_s = span.start_s, max(span.last_sent_s, float(traffic.end_s[rows[-1]]))
    waiting = len(rows) * traffic.stride / (end_s - start_s) * wait_ms / 1000  # Little's law
    unqueued_ms = usual_ms
    # A server that is slower in itself makes each wait longer by as much, with no queue at all.
    if not any(one.suspect.is_unsized for one in attribution.shares):
        slowness, late_s = (max(0, median(values[rows])) for values in (span.lane.slowness, span.lane.late_s))
        unqueued_ms = math.exp(slowness) * (usual_ms + 1000 * late_s)
    if not wait_ms >= context.limits.slow_factor * unqueued_ms or waiting < _FEWEST_WAITING:
        return None
    load_from, burst = _load_from(span), context.figures.peaks.heaviest_burst
    facts = Saturation(
        requests=len(rows) * traffic.stride,
        usual_wait_ms=usual_ms,
        wait_ms=wait_ms,
        load_from=load_from,
        heaviest_burst_was_the_cause=bool(load_from and load_from.burst_share >= _BURST_SHARE) if burst else None,
    )
    columns = f"count(*) AS sent, median({WAITED_MS}) AS wait_ms, mode({context.sender}) AS busiest"
    culprit = load_from.visitor if load_from and load_from.share >= _CULPRIT_SHARE else None
    query = context.in_steps(columns, start_s, end_s)
    return Finding(FindingCode.SATURATION, start_s, end_s, facts, query, culprit)


def _load_from(span: LaneSpan) -> LoadFrom | None:
    context, traffic, burst = span.context, span.lane.traffic, span.context.figures.peaks.heaviest_burst
    counts = Counter(traffic.clients[client] for client in traffic.client[span.rows] if client != UNNAMED)
    if not counts:
        return None
    busiest, total = min(counts, key=lambda name: (-counts[name], name)), counts.total()
    bursting = burst and context.db.remembered(
        f"SELECT {context.sender} FROM {context.scope.requests} WHERE visitor = {quote(burst.visitor)} LIMIT 1"
    )
    return LoadFrom(busiest, counts[busiest] / total, len(counts), counts[bursting[0][0]] / total if bursting else 0)
