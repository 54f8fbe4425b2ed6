"""Metrics are read through the proxy, so each reading comes from a different replica."""

from collections.abc import Iterator

from msgspec import Struct

from reports.analysis.diagnosis.codes import FindingCode, Ground, Need
from reports.analysis.diagnosis.context import CheckContext
from reports.analysis.diagnosis.findings import CheckResult, Finding, NotChecked, RuledOut
from telemetry.records import EventCode, LogRole
from telemetry.sql import quote

_FEWEST_LOGGED, _APART_S = 3, 600


class MixedCounters(Struct):
    readings: int
    processes: int
    by_us: bool  # the subject is then the URL that we read, and otherwise the client that did


def check(context: CheckContext) -> Iterator[CheckResult]:
    if context.is_fpga:
        return
    proxied = context.readings.proxied
    for url in proxied:
        start_s, end_s, readings, processes = context.db.values(
            f"""SELECT epoch(min(ts)), epoch(max(ts)), count(*), count(DISTINCT process_started_s)
                FROM {context.scope.table("samples")} WHERE replica = ?""",
            url,
        )
        if readings:
            yield _finding(context, url, start_s, end_s, MixedCounters(readings, processes, by_us=True))
    logged = (
        f"SELECT text AS subject, epoch(ts) AS at_s, subject AS backend FROM {context.scope.table('events')} "
        f"WHERE code = {quote(EventCode.METRICS_VIA_PROXY)}"
    )
    for read in context.stretches(logged, _APART_S, "count(DISTINCT backend)") if not proxied else ():
        facts = MixedCounters(read.moments, int(read.aggregates[0]), by_us=False)
        if facts.readings >= _FEWEST_LOGGED and facts.processes > 1:
            yield _finding(context, read.subject, read.start_s, read.end_s, facts)
    if context.has("requests", f"log_role = {quote(LogRole.PROXY_ACCESS)} AND backend NOT NULL"):
        yield RuledOut(FindingCode.MIXED_COUNTERS, Ground.NO_MONITOR_IN_LOG)
    elif context.readings.has_counters:
        yield RuledOut(FindingCode.MIXED_COUNTERS, Ground.ONE_PROCESS_EACH)
    else:
        yield NotChecked(FindingCode.MIXED_COUNTERS, Need.READINGS_OR_BACKENDS)


def _finding(context: CheckContext, subject: str, start_s: float, end_s: float, facts: MixedCounters) -> Finding:
    table, columns = (
        ("samples", "ts, replica, process_started_s, output_tokens_total")
        if facts.by_us
        else ("events", "ts, code, subject AS replica, text AS client")
    )
    query = f"SELECT {columns} {context.where(table, start_s, end_s)} ORDER BY ts"
    return Finding(
        code=FindingCode.MIXED_COUNTERS, start_s=start_s, end_s=end_s, subject=subject, facts=facts, query=query
    )
