"""Metrics are read through the proxy, so each reading comes from a different replica."""

from collections.abc import Iterator

from reports.analysis.diagnosis.codes import FindingCode
from reports.analysis.diagnosis.context import SCRAPE, CheckContext, CheckResult, Finding, NotChecked, RuledOut
from reports.charts.panels import Panel
from reports.words import count
from telemetry.records import LogRole
from telemetry.sql import quote
from telemetry.store.db import SqlRow

CODES = (FindingCode.MIXED_COUNTERS,)


def check(context: CheckContext) -> Iterator[CheckResult]:
    if context.is_fpga:
        return
    proxied = context.figures.replicas.proxied if context.figures.replicas else []
    for url in proxied:
        read = context.db.one(
            f"""SELECT epoch(min(ts)) AS start_s, epoch(max(ts)) AS end_s, count(*) AS n,
                count(DISTINCT process_started_s) AS replicas
                FROM {context.scope.table("samples")} WHERE replica = ?""",
            url,
        )
        if read["n"]:
            yield _finding(context, read, url, "samples", "ts, replica, process_started_s, output_tokens_total")
    logged = (
        f"SELECT text AS subject, epoch(ts) AS at_s, subject AS backend FROM {context.scope.table('events')} "
        f"WHERE code = 'metrics_via_proxy'"
    )
    for read in context.stretches(logged, 600, "count(DISTINCT backend) AS replicas") if not proxied else ():
        if read["n"] >= 3 and read["replicas"] > 1:
            yield _finding(context, read, read["subject"], "events", "ts, code, subject AS replica, text AS client")
    if context.has("requests", f"log_role = {quote(LogRole.PROXY_ACCESS)} AND backend NOT NULL"):
        yield RuledOut(FindingCode.MIXED_COUNTERS, "nginx's log shows no client reading /metrics from several replicas")
    elif context.replicas:
        yield RuledOut(
            FindingCode.MIXED_COUNTERS, "each scraped URL stayed one process (other monitors show only in nginx's log)"
        )
    else:
        yield NotChecked(FindingCode.MIXED_COUNTERS, f"{SCRAPE}, or nginx's access log with $upstream_addr")


def _finding(context: CheckContext, read: SqlRow, subject: str, table: str, columns: str) -> Finding:
    by = f" They came from {read['replicas']} different processes." if read["replicas"] > 1 else ""
    return Finding(
        code=FindingCode.MIXED_COUNTERS,
        start_s=read["start_s"],
        end_s=read["end_s"],
        subject=subject,
        stories=("metrics",),
        rank=20,
        title="metrics were read through the proxy",
        chart=Panel.TOKENS,
        observed=(
            f"{count(read['n'], 'reading')} {'of' if table == 'samples' else 'by'} {subject} went through "
            f"the proxy.{by}"
        ),
        inferred="Counters read this way jump back and forth, so any rate or alert made from them is wrong.",
        remedy="Read each replica's /metrics at its own address, work out rates for each, and then sum them.",
        evidence={"readings": read["n"], "processes": read["replicas"]},
        query=f"SELECT {columns} {context.where(table, read['start_s'], read['end_s'])} ORDER BY ts",
    )
