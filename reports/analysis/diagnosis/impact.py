"""What the incidents cost, over the span that the reader asked for."""

import itertools
from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from reports.analysis.diagnosis.context import CheckContext
from reports.analysis.diagnosis.incidents import Incident
from telemetry.figures.scope import Scope
from telemetry.scan import Floats
from telemetry.service.spells import State
from telemetry.spans import join_overlapping
from telemetry.sql import FAILED, second_of


class Impact(Struct, kw_only=True):
    failed_requests: int | None
    slow_requests: int | None
    slow_above_ms: float | None
    visitors: int | None
    visitors_affected: int | None
    downtime_s: float | None
    availability: float | None


def impact_of(context: CheckContext, focus: Scope, incidents: Sequence[Incident], downtime_known: bool) -> Impact:
    traffic = context.traffic
    delayed = [[row for harm in incident.harms for row in harm.delayed.tolist()] for incident in incidents]
    # A request may have been sent before the incident that held it.
    began_s = (traffic.sent_s[rows].min(initial=one.start_s) for one, rows in zip(incidents, delayed, strict=True))
    spans = join_overlapping(zip(began_s, (incident.end_s for incident in incidents), strict=True), gap_s=1)
    slow_ms = _slow_above_ms(context, spans)
    starts_s, ends_s = ([float(span[edge]) for span in spans] for edge in (0, 1))
    # Joining on the second is far quicker than trying each request against every span.
    seconds = f"""SELECT unnest(range(floor(from_s)::BIGINT, floor(to_s)::BIGINT + 1)) AS second, from_s, to_s
        FROM (SELECT unnest({starts_s}::DOUBLE[]) AS from_s, unnest({ends_s}::DOUBLE[]) AS to_s)"""
    is_slow = f"latency_ms > {slow_ms or 'NULL'} OR {_ended_at(traffic.end_s[list(itertools.chain(*delayed))])}"
    slow = f"""SELECT visitor, true AS is_slow FROM {focus.requests} JOIN ({seconds}) ON second = {second_of("sent_at")}
        WHERE outcome = 'ok' AND ({is_slow}) AND epoch(sent_at) BETWEEN from_s AND to_s"""
    slow_requests, affected = context.db.values(
        f"""SELECT count(*) FILTER (is_slow), count(DISTINCT visitor)
            FROM ({slow} UNION ALL SELECT visitor, false FROM {focus.requests} WHERE {FAILED})"""
    )
    visitors = context.db.value(f"SELECT count(DISTINCT visitor) FROM {focus.requests}") if traffic.clients else 0
    totals = context.figures.totals
    return Impact(
        failed_requests=totals.failed if totals.requests else None,
        slow_requests=slow_requests if slow_ms else None,
        slow_above_ms=slow_ms,
        visitors=visitors or None,
        visitors_affected=affected if visitors else None,
        downtime_s=context.timeline.downtime_s(focus) if downtime_known else None,
        availability=context.timeline.availability(focus) if downtime_known else None,
    )


def _ended_at(ends_s: Floats) -> str:
    """SQL for the requests that ended then. No one limit on latency tells which were slow for their size."""
    ends_us = np.round(1e6 * ends_s).astype(np.int64).tolist()
    return f"round(1e6 * (epoch(sent_at) + latency_ms / 1000)) IN (SELECT unnest('{ends_us}'::BIGINT[]))"


def longest_wait_s(context: CheckContext, incident: Incident) -> float:
    """The longest of the requests that it failed or delayed, or its own length if none of them is timed."""
    waits_ms = [context.failures.latency_ms[harm.failed] for harm in incident.harms]
    waits_ms += [context.traffic.latency_ms[harm.delayed] for harm in incident.harms]
    # Those that a stall still holds have no row yet.
    spells = (harm.spell for harm in incident.harms if harm.spell)
    open_s = [spell.duration_s for spell in spells if spell.state is State.SILENT and not spell.is_over]
    longest_s = max([float(np.fmax.reduce(np.concatenate(waits_ms), initial=0)) / 1000, *open_s])
    return longest_s or incident.end_s - incident.start_s


def _slow_above_ms(context: CheckContext, spans: Sequence[tuple[float, float]]) -> float | None:
    """The latency that counts as slow: well past the median outside the incidents, and past the p99 there."""
    traffic = context.traffic
    is_timed = traffic.is_ok & ~traffic.is_other & ~np.isnan(traffic.latency_ms)
    is_baseline = is_timed.copy()
    for span in spans:
        is_baseline[traffic.sent_in(*span)] = False
    if not is_timed.any():
        return None
    usual_ms = traffic.latency_ms[is_baseline if is_baseline.any() else is_timed]
    p50_ms, p99_ms = np.percentile(usual_ms, [50, 99], method="inverted_cdf")
    return float(max(context.limits.slow_factor * p50_ms, p99_ms))
