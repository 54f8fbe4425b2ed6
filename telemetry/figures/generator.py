"""The evidence on whether our own generator kept up."""

from dataclasses import asdict, replace

from telemetry import strain
from telemetry.figures.scope import Scope
from telemetry.figures.totals import percentile
from telemetry.store.db import Db, Row

GAP_CODES = ("worker_lost", "journal_damage", "records_dropped")


def generator(db: Db, scope: Scope) -> Row:
    """`limited` is None for traffic that we did not generate."""
    scope = replace(scope, kind=None)
    signs = ", ".join(f"count(*) FILTER ({sql}) AS {name}" for name, sql in strain.SIGNS_SQL.items())
    sent = db.one(
        f"""SELECT count(*) AS requests, {signs}, {percentile("late_ms", 99)} AS late_p99_ms
            FROM {scope.requests} WHERE late_ms IS NOT NULL"""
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
    busiest, late_p99_ms = workers[0], sent.pop("late_p99_ms")
    load = strain.Strain(**sent, ticks=busiest["ticks"], busy_ticks=busiest["busy"])
    return {
        "limited": bool(load.reasons()),
        "reasons": load.reasons(),
        **asdict(load),
        "late_p99_ms": late_p99_ms,
        "cpu_share": round(busiest["cpu"], 3),
        "loop_lag_max_ms": max(worker["lag_ms"] for worker in workers),
        "workers": len(workers),
        "timestamps": "kernel" if all(worker["kernel"] for worker in workers) else "read",
        **evidence,
    }
