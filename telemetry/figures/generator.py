"""The evidence on whether our own generator kept up."""

from dataclasses import asdict, replace

from telemetry import strain
from telemetry.figures.scope import Scope
from telemetry.figures.totals import percentile
from telemetry.records import OUR_FAULT
from telemetry.store.db import Db, Row

_WAITED_MS = "coalesce(ttft_ms, latency_ms, 0)"
DOUBTFUL = f"doubt_ms > greatest({strain.DOUBT_MS}, {strain.DOUBT_SHARE_OF_TTFT} * {_WAITED_MS})"
LATE = f"late_ms > greatest({strain.LATE_MS}, {strain.LATE_SHARE_OF_TTFT} * {_WAITED_MS})"
GAP_CODES = ("worker_lost", "journal_damage", "records_dropped")


def generator(db: Db, scope: Scope) -> Row:
    """`limited` is None for traffic that we did not generate."""
    scope = replace(scope, kind=None)
    sent = db.one(
        f"""SELECT count(*) AS requests, count_if({DOUBTFUL}) AS doubtful, count_if({LATE}) AS late,
            count(*) FILTER (starts_with(error, '{OUR_FAULT}')) AS own_failures,
            {percentile("late_ms", 99)} AS late_p99_ms FROM {scope.requests} WHERE late_ms IS NOT NULL"""
    )
    workers = db.rows(
        f"""SELECT count(*) AS ticks, count_if(cpu_share > {strain.BUSY_CPU_SHARE}) AS busy, avg(cpu_share) AS cpu,
            max(lag_ms) AS lag_ms, bool_and(kernel_stamps) AS kernel
            FROM {scope.table("ticks")} GROUP BY run_id, worker ORDER BY busy DESC, cpu DESC"""
    )
    gaps = db.rows(f"SELECT text FROM events WHERE {scope.runs} AND list_contains(?, code) ORDER BY ts", GAP_CODES)
    evidence = {"gaps": [gap["text"] for gap in gaps]}
    if not workers:
        return {"limited": None, "reasons": [], **evidence}
    busiest = workers[0]
    load = strain.Strain(
        sent["requests"],
        sent["doubtful"] or 0,
        sent["late"] or 0,
        busiest["ticks"],
        busiest["busy"],
        sent["own_failures"],
    )
    return {
        "limited": bool(load.reasons()),
        "reasons": load.reasons(),
        **asdict(load),
        "late_p99_ms": sent["late_p99_ms"],
        "cpu_share": round(busiest["cpu"], 3),
        "loop_lag_max_ms": max(worker["lag_ms"] for worker in workers),
        "workers": len(workers),
        "timestamps": "kernel" if all(worker["kernel"] for worker in workers) else "read",
        **evidence,
    }
