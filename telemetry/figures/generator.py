"""The evidence on whether our own generator kept up."""

from dataclasses import replace

import msgspec

from telemetry.figures.scope import Scope
from telemetry.generator_health import BUSY_CPU_SHARE, SYMPTOMS_SQL, GeneratorHealth
from telemetry.records import GAP_CODES
from telemetry.results import CoarseGaps, GeneratorFigures, Timestamps
from telemetry.sql import is_one_of, percentile
from telemetry.store.db import Db


class _WorkerTicks(msgspec.Struct):
    ticks: int
    busy_ticks: int
    cpu_share: float
    lag_ms: float
    kernel_stamps: bool


def generator_figures(db: Db, scope: Scope) -> GeneratorFigures:
    scope = replace(scope, kind=None)
    gap_events = f"SELECT text FROM events WHERE {scope.runs} AND {is_one_of('code', GAP_CODES)} ORDER BY ts"
    gaps = [text for (text,) in db.tuples(gap_events)]
    workers = db.structs(
        _WorkerTicks,
        f"""SELECT count(*) AS ticks, count(*) FILTER (cpu_share > {BUSY_CPU_SHARE}) AS busy_ticks,
            avg(cpu_share) AS cpu_share, max(lag_ms) AS lag_ms, bool_and(kernel_stamps) AS kernel_stamps
            FROM {scope.table("ticks")} GROUP BY run_id, worker ORDER BY busy_ticks DESC, avg(cpu_share) DESC""",
    )
    if not workers:
        return GeneratorFigures(gaps=gaps)
    busiest, ours = workers[0], f"{scope.requests} WHERE late_ms IS NOT NULL"
    health = db.struct(GeneratorHealth, f"SELECT {SYMPTOMS_SQL} FROM {ours}")
    health.ticks, health.busy_ticks = busiest.ticks, busiest.busy_ticks
    coarse_gaps = db.structs(
        CoarseGaps,
        f"""SELECT count(*) AS replies, {percentile("gap_doubt_ms", 99)} AS p99_ms, max(gap_doubt_ms) AS max_ms
            FROM {ours} AND gap_doubt_ms IS NOT NULL HAVING count(*) > 0""",
    )
    return GeneratorFigures(
        gaps=gaps,
        coarse_gaps=next(iter(coarse_gaps), None),
        limited=bool(health.limits()),
        health=health,
        late_p99_ms=db.value(f"SELECT {percentile('late_ms', 99)} FROM {ours}"),
        cpu_share=round(busiest.cpu_share, 3),
        loop_lag_max_ms=max(worker.lag_ms for worker in workers),
        workers=len(workers),
        timestamps=Timestamps.KERNEL if all(worker.kernel_stamps for worker in workers) else Timestamps.READ,
    )
