"""Nothing is served: as errors, as hung streams, or as silence behind a live socket."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from msgspec import Struct

from reports.analysis.diagnosis.codes import FindingCode, Ground, HarmKind, Need
from reports.analysis.diagnosis.context import CheckContext, joined
from reports.analysis.diagnosis.expectation import Measure
from reports.analysis.diagnosis.findings import Finding, NotChecked, RuledOut, overlaps
from reports.analysis.diagnosis.harms.errors import Errors, Pattern, failure_kinds
from reports.analysis.diagnosis.harms.harm import Harm
from telemetry.figures.fpga_server import fpga_seconds
from telemetry.figures.outages import FEWEST_FAILURES, FEWEST_IF_SPARSE, outages
from telemetry.records import EventCode
from telemetry.sql import is_one_of, quote

_AT_WORK_SHARE = 0.25
_IDLE_S = 600  # with no job for longer, nobody knows whether the board stayed dead


class Unserved(Struct):
    denied: int
    failures: dict[str, int]  # by HTTP status or outcome, the commonest first
    stray_successes: int
    came_back: bool
    caught_in_flight: int  # they were sent before it, and failed too
    had_no_replica: bool  # the proxy said so


class SilentBoard(Struct):
    unanswered_jobs: int


class LogGap(Struct):
    log_gap_s: float


class AllUnhealthy(Struct):
    failed_health_rounds: int


class ProxyRefusals(Struct):
    denied: int


def find_outages(context: CheckContext) -> list[Harm]:
    found = [
        unserved(
            context, outage.start_s, outage.end_s, outage.denied, outage.stray_successes, bool(outage.latest_end_s)
        )
        for outage in outages(context.db, context.scope, context.limits.outage_s, context.limits.hung_s)
    ]
    found = [harm for harm in found if len(harm.failed) or not _was_at_work(context, harm)]
    for source in (_from_fpga_counters, _from_fpga_silence, _from_health, _from_error_log):
        for harm in source(context):
            if (
                harm.end_s - harm.start_s >= context.limits.outage_s
                and not overlaps(harm.start_s, harm.end_s, found)
                and not context.served(harm.start_s + 1, harm.end_s - 1).ok
            ):
                found.append(harm)
    return found


def _was_at_work(context: CheckContext, harm: Harm) -> bool:
    """A very long prompt holds everybody up, and gives no output until it is done."""
    if not (first_token := context.expectations.get(Measure.FIRST_TOKEN)):
        return False
    traffic, length_s = context.traffic, harm.end_s - harm.start_s
    rows = traffic.sent_in(harm.start_s - length_s, harm.start_s + 1)
    rows = rows[traffic.sent_s[rows] + traffic.first_ms[rows] / 1000 > harm.start_s + length_s / 2]
    return bool((first_token.expected_ms(first_token.usual, rows) >= _AT_WORK_SHARE * length_s * 1000).any())


def as_outage_if_total(context: CheckContext, harm: Harm) -> Harm:
    """In sparse traffic an outage shows only as errors far apart, with no success between them."""
    facts = harm.finding and harm.finding.facts
    if not isinstance(facts, Errors) or not facts.failed == facts.requests >= FEWEST_IF_SPARSE:
        return harm
    if facts.pattern not in (Pattern.UNREACHABLE, Pattern.SERVER_ERROR, Pattern.NO_ANSWER):
        return harm
    traffic = context.traffic
    if (traffic.is_ok & (traffic.end_s > harm.evident_s) & (traffic.end_s < harm.end_s)).any():
        return harm
    if harm.end_s - harm.start_s < context.limits.outage_s:
        return harm
    came_back = bool((traffic.is_ok & (traffic.end_s >= harm.end_s)).any())
    return unserved(context, harm.start_s, harm.end_s + 0.002, facts.failed, 0, came_back)


def without_outage(context: CheckContext) -> RuledOut | NotChecked:
    if len(context.traffic):
        return RuledOut(FindingCode.OUTAGE, Ground.SERVICE_WENT_ON)
    if context.has("fpga_samples", "inferences_total > 0"):
        return RuledOut(FindingCode.OUTAGE, Ground.JOBS_ANSWERED)
    is_watched = context.has("samples", "healthy")
    return NotChecked(FindingCode.OUTAGE, Need.REQUESTS_BESIDES_HEALTH if is_watched else Need.REQUESTS_OR_FPGA_LOG)


def unserved(context: CheckContext, start_s: float, end_s: float, denied: int, strays: int, came_back: bool) -> Harm:
    failures, traffic = context.failures, context.traffic
    failed, sent = failures.sent_in(start_s - 0.001, end_s - 0.001), traffic.sent_in(start_s - 0.001, end_s - 0.001)
    caught = np.flatnonzero((failures.sent_s < start_s - 0.001) & (failures.end_s >= start_s))
    had_no_replica = bool(2 * failures.is_unreached[failed].sum() > len(failed))
    kinds = failure_kinds(failures, failed)
    facts = Unserved(denied, kinds, strays, came_back, len(caught) * failures.stride, had_no_replica)
    columns = "sent_at, outcome, http_status, latency_ms, error"
    harm = outage_harm(
        start_s, end_s, facts, f"SELECT {columns} {context.where('requests', start_s, end_s)} ORDER BY sent_at"
    )
    has_waited = ~traffic.is_failed[sent] & (traffic.latency_ms[sent] > context.limits.outage_s * 1000)
    delayed = sent[has_waited & (traffic.end_s[sent] >= end_s)]
    is_hanging = traffic.is_silent & ~traffic.is_failed & (traffic.sent_s < end_s) & (traffic.end_s > start_s)
    return replace(
        harm, failed=np.concatenate((caught, failed)), delayed=np.union1d(np.flatnonzero(is_hanging), delayed)
    )


def outage_harm(start_s: float, end_s: float, facts: Struct, query: str, counted: int | None = None) -> Harm:
    finding = Finding(code=FindingCode.OUTAGE, start_s=start_s, end_s=end_s, facts=facts, query=query)
    return Harm(kind=HarmKind.OUTAGE, start_s=start_s, end_s=end_s, evident_s=start_s, counted=counted, finding=finding)


def _from_fpga_counters(context: CheckContext) -> Iterator[Harm]:
    """An outage looks idle in that log. Its sign is jobs starting while the count of answers stands still."""
    silent = f"""SELECT *, epoch(ts) AS at_s,
            count_if(restarted OR coalesce(answered, tokens) > 0) OVER (ORDER BY ts) AS subject
        FROM {fpga_seconds(context.scope)}
        QUALIFY inferences > 0 AND NOT restarted AND coalesce(answered, tokens) = 0"""
    stretches = context.stretches(silent, _IDLE_S, "sum(inferences)", "arg_min(span_s, at_s)")
    lasting = [stretch for stretch in stretches if stretch.moments >= 3]
    for stretch in joined(lasting, lambda last, after: after.start_s - last.end_s <= 5):
        jobs, start_s, end_s = int(stretch.aggregates[0]), stretch.start_s - stretch.aggregates[1], stretch.end_s
        if jobs >= FEWEST_FAILURES:
            columns = "ts, inferences_total, answered_total, tokens_total, busy_share"
            query = f"SELECT {columns} {context.where('fpga_samples', start_s, end_s)} ORDER BY ts"
            yield outage_harm(start_s, end_s, SilentBoard(jobs), query, jobs)


def _from_fpga_silence(context: CheckContext) -> Iterator[Harm]:
    gaps = f"FROM {fpga_seconds(context.scope)} WHERE restarted AND source = 'log' AND span_s > 5"
    for start_s, end_s in context.db.tuples(f"SELECT epoch(ts) - span_s, epoch(ts) {gaps} ORDER BY ts"):
        query = f"SELECT ts, inferences_total, connections {context.where('fpga_samples', start_s, end_s)} ORDER BY ts"
        yield outage_harm(start_s, end_s, LogGap(round(end_s - start_s, 1)), query)


def _from_health(context: CheckContext) -> Iterator[Harm]:
    samples, step_s = context.scope.table("samples"), context.step_s
    if not context.has("samples", "NOT healthy"):
        return
    # Only replicas that answered at some time: a mistyped URL is no outage.
    known = [name for (name,) in context.db.tuples(f"SELECT DISTINCT replica FROM {samples} WHERE healthy")]
    moment, is_known = context.readings.moment, is_one_of("replica", ["", *known])
    down = f"""SELECT 0 AS subject, {moment} AS at_s, epoch(max(ts)) AS read_s FROM {samples}
        WHERE {is_known} AND {moment} IN (SELECT {moment} FROM {samples} WHERE NOT healthy) GROUP BY at_s
        HAVING NOT bool_or(healthy) AND count(DISTINCT replica) = {len(known)}"""
    for stretch in context.stretches(down, 3 * step_s, "floor(min(read_s))", "floor(max(read_s))"):
        start_s, end_s = stretch.aggregates[0], stretch.aggregates[1] + 1
        query = f"SELECT ts, replica, healthy, error {context.where('samples', start_s, end_s)} ORDER BY ts, replica"
        yield outage_harm(start_s, end_s, AllUnhealthy(stretch.moments), query)


def logged_refusals(context: CheckContext) -> str:
    """SQL for the moments at which the proxy's error log says that it had no replica."""
    events = context.scope.table("events")
    return f"SELECT 0 AS subject, epoch(ts) AS at_s FROM {events} WHERE code = {quote(EventCode.NO_LIVE_UPSTREAMS)}"


def _from_error_log(context: CheckContext) -> Iterator[Harm]:
    for stretch in context.stretches(logged_refusals(context), 30) if not len(context.traffic) else ():
        if stretch.moments >= FEWEST_FAILURES:
            start_s, end_s = stretch.start_s, stretch.end_s + 1
            query = f"SELECT ts, subject, text {context.where('events', start_s, end_s)} ORDER BY ts"
            yield outage_harm(start_s, end_s, ProxyRefusals(stretch.moments), query, stretch.moments)
