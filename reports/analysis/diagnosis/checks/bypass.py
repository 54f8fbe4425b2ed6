"""A replica serves requests that the proxy never sent it."""

from collections.abc import Iterator

from msgspec import Struct

from reports.analysis.diagnosis.codes import FindingCode, Need
from reports.analysis.diagnosis.context import CheckContext
from reports.analysis.diagnosis.findings import CheckResult, Finding, NotChecked, RuledOut
from telemetry.figures.replicas import as_scraped
from telemetry.records import LogRole
from telemetry.signals import OUTPUT_TOKENS, REQUESTS
from telemetry.sql import LAST_SEEN_US, quote


class Bypass(Struct):
    served: float
    sent: int
    excess: float
    by_proxy_log: bool  # whether `sent` is the proxy's count, or only our own


class _Count(Struct):
    replica: str
    served: float
    sent: int
    start_s: float | None
    end_s: float | None


def check(context: CheckContext) -> Iterator[CheckResult]:
    db, scope, limits = context.db, context.scope, context.limits
    others = scope.table("other_requests")
    backend = as_scraped(db, scope, "backend")
    sent = f"""(SELECT {backend} AS backend, epoch(sent_at) AS at_s, {LAST_SEEN_US} / 1e6 AS end_s
        FROM (FROM {scope.requests} UNION ALL FROM {others}) WHERE backend IS NOT NULL)"""
    canaries = f"""SELECT replica, epoch(ts), epoch(ts) + latency_ms / 1000 FROM {scope.table("probes")}
        WHERE is_canary"""
    counted = f"SELECT replica FROM {context.readings.rows} GROUP BY 1 HAVING count(requests_total) > 1 ORDER BY 1"
    counting = [replica for (replica,) in db.tuples(counted)]
    backends = {name for (name,) in db.tuples(f"SELECT DISTINCT backend FROM {sent}")} if counting else set()
    if not backends:
        yield NotChecked(FindingCode.BYPASS, Need.COUNTERS_AND_BACKENDS)
        return
    if not backends & set(counting) or (backends - set(counting) and set(counting) - backends):
        yield NotChecked(FindingCode.BYPASS, Need.MATCHING_ADDRESSES)
        return
    first_s, last_s = db.values(f"SELECT min(at_s), max(at_s) FROM {sent}")
    counts = [_count(context, f"({sent} UNION ALL {canaries})", replica, first_s, last_s) for replica in counting]
    over = [c for c in counts if c.served - c.sent >= max(limits.bypass_requests, limits.bypass_share * c.served)]
    has_log = db.exists(f"FROM imports WHERE {scope.runs} AND log_role = ?", LogRole.PROXY_ACCESS)
    if over and not has_log and len(over) == len(counts):
        yield NotChecked(FindingCode.BYPASS, Need.ACCESS_LOG_FOR_OTHERS)
        return
    for count in over:
        replica, start_s, end_s = count.replica, count.start_s or first_s, count.end_s or last_s
        facts = Bypass(count.served, count.sent, count.served - count.sent, has_log)
        query = (
            f"SELECT (SELECT max(requests_total) - min(requests_total) "
            f"{context.where('samples', start_s, end_s)} AND replica = {quote(replica)}) AS served, "
            f"(SELECT count(*) {context.where('requests', start_s, end_s)} AND {backend} = {quote(replica)}) AS sent"
        )
        yield Finding(FindingCode.BYPASS, start_s, end_s, facts, query, replica)
    totals = sum(count.served for count in counts), sum(count.sent for count in counts)
    yield RuledOut(FindingCode.BYPASS, totals)


def _count(context: CheckContext, sent: str, replica: str, first_s: float, last_s: float) -> _Count:
    """A request is sent before it is counted, so the running excess dips while some wait, and never overshoots."""
    return context.db.struct(
        _Count,
        f"""WITH counted AS (SELECT epoch(ts) AS at_s, span_s, requests AS served
                FROM {context.readings.growth_by_block([OUTPUT_TOKENS, REQUESTS])} WHERE replica = $1
                AND requests NOT NULL AND at_s - span_s >= $2 AND at_s <= $3 + 1),
            moves AS (SELECT at_s, served, 0 AS sent FROM counted UNION ALL SELECT at_s, 0, 1 FROM {sent}
                WHERE backend = $1
                AND end_s >= (SELECT min(at_s - span_s) FROM counted) AND at_s <= (SELECT max(at_s) FROM counted)),
            running AS (SELECT *, sum(served - sent) OVER (ORDER BY at_s) AS excess FROM moves),
            top AS (SELECT greatest(0, max(excess)) AS most FROM running)
            SELECT $1 AS replica, coalesce(sum(served), 0) AS served, coalesce(sum(sent), 0) AS sent,
                min(at_s) FILTER (excess > 1 + most / 50) - {context.step_s} AS start_s,
                min(at_s) FILTER (excess >= most - 1 - most / 50) AS end_s FROM running, top""",
        replica,
        first_s,
        last_s,
    )
