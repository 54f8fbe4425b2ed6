"""Metrics are read through the proxy, so each reading comes from a different replica."""

from collections.abc import Iterator

from msgspec import Struct

from reports.analysis.diagnosis.codes import FindingCode, Need
from reports.analysis.diagnosis.context import CheckContext
from reports.analysis.diagnosis.findings import CheckResult, Finding, ruled_out_if
from telemetry.records import EventCode, LogRole
from telemetry.sql import quote

_FEWEST_LOGGED = 3  # readings in the proxy's log
_APART_S = 600  # readings that are further apart are separate findings


class MixedCounters(Struct):
    readings: int
    processes: int
    by_us: bool  # the subject is then the URL that we read, and otherwise the client that did


def check(context: CheckContext) -> Iterator[CheckResult]:
    proxied = context.readings.proxied
    for url in proxied:
        start_s, end_s, readings, processes = context.db.values(
            f"""SELECT epoch(min(ts)), epoch(max(ts)), count(*), count(DISTINCT process_started_s)
                FROM {context.scope.table("samples")} WHERE replica = ?""",
            url,
        )
        if readings:
            facts = MixedCounters(readings, processes, by_us=True)
            query = context.evidence("ts, replica, process_started_s, output_tokens_total", "samples", start_s, end_s)
            yield Finding(FindingCode.MIXED_COUNTERS, start_s, end_s, facts, query, url)
    logged = (
        f"SELECT text AS subject, epoch(ts) AS at_s, subject AS backend FROM {context.scope.table('events')} "
        f"WHERE code = {quote(EventCode.METRICS_VIA_PROXY)}"
    )
    for read in context.stretches(logged, _APART_S, "count(DISTINCT backend)") if not proxied else ():
        facts = MixedCounters(read.moments, int(read.aggregates[0]), by_us=False)
        if facts.readings >= _FEWEST_LOGGED and facts.processes > 1:
            query = context.evidence("ts, code, subject AS replica, text AS client", "events", read.start_s, read.end_s)
            yield Finding(FindingCode.MIXED_COUNTERS, read.start_s, read.end_s, facts, query, read.subject)
    has_log = context.has("requests", f"log_role = {quote(LogRole.PROXY_ACCESS)} AND backend NOT NULL")
    yield ruled_out_if(has_log or context.readings.has_counters, FindingCode.MIXED_COUNTERS, Need.READINGS_OR_BACKENDS)
