"""Metrics are read through the proxy, so each reading comes from a different replica."""

from collections.abc import Iterator

from reports.postmortem.case import SCRAPE, Case, Finding, NotChecked, RuledOut, Verdict
from reports.words import count
from telemetry.store.db import Row

CODES = ("mixed_counters",)


def check(case: Case) -> Iterator[Verdict]:
    if case.is_fpga:
        return
    proxied = (case.summary["replicas"] or {}).get("proxied", [])
    for url in proxied:
        read = case.db.one(
            f"""SELECT epoch(min(ts)) AS start_s, epoch(max(ts)) AS end_s, count(*) AS n,
                count(DISTINCT process_started_s) AS replicas FROM {case.scope.table("samples")} WHERE replica = ?""",
            url,
        )
        if read["n"]:
            yield _finding(case, read, url, "samples", "ts, replica, process_started_s, output_tokens_total")
    logged = (
        f"SELECT text AS subject, epoch(ts) AS at_s, subject AS backend FROM {case.scope.table('events')} "
        f"WHERE code = 'metrics_via_proxy'"
    )
    for read in case.stretches(logged, 600, "count(DISTINCT backend) AS replicas") if not proxied else ():
        if read["n"] >= 3 and read["replicas"] > 1:
            yield _finding(case, read, read["subject"], "events", "ts, code, subject AS replica, text AS client")
    if case.has("requests", "starts_with(worker, 'nginx') AND backend NOT NULL"):
        yield RuledOut("mixed_counters", "nginx's log shows no client reading /metrics from several replicas")
    elif case.replicas:
        yield RuledOut(
            "mixed_counters", "each scraped URL stayed one process (other monitors show only in nginx's log)"
        )
    else:
        yield NotChecked("mixed_counters", f"{SCRAPE}, or nginx's access log with $upstream_addr")


def _finding(case: Case, read: Row, subject: str, table: str, columns: str) -> Finding:
    by = f" They came from {read['replicas']} different processes." if read["replicas"] > 1 else ""
    return Finding(
        code="mixed_counters",
        start_s=read["start_s"],
        end_s=read["end_s"],
        subject=subject,
        stories=("metrics",),
        rank=20,
        title="metrics were read through the proxy",
        chart="tokens",
        observed=(
            f"{count(read['n'], 'reading')} {'of' if table == 'samples' else 'by'} {subject} went through "
            f"the proxy.{by}"
        ),
        inferred="Counters read this way jump back and forth, so any rate or alert made from them is wrong.",
        remedy="Read each replica's /metrics at its own address, work out rates for each, and then sum them.",
        evidence={"readings": read["n"], "processes": read["replicas"]},
        query=f"SELECT {columns} {case.where(table, read['start_s'], read['end_s'])} ORDER BY ts",
    )
