"""The evidence on whether our own side did its work: whether the generator kept up, and everything was recorded."""

import itertools
import math
from dataclasses import replace

import msgspec

from telemetry.figures.scope import Scope
from telemetry.generator_health import BUSY_CPU_SHARE, SYMPTOMS_SQL, GeneratorHealth
from telemetry.records import GAP_CODES, HUNG_UNTIL_CUT, EventCode, GeneratorFault, RunSource, RunStatus
from telemetry.results import CoarseGaps, GeneratorFigures, Timestamps
from telemetry.spans import join_overlapping
from telemetry.sql import is_one_of, percentile
from telemetry.store.access import list_runs
from telemetry.store.db import Db

_RESTART_S = 2  # a gap between two recordings that is no longer than this is just a restart


class _WorkerTicks(msgspec.Struct):
    ticks: int
    busy_ticks: int
    cpu_share: float
    lag_ms: float
    kernel_stamps: bool


def generator_figures(db: Db, scope: Scope) -> GeneratorFigures:
    scope = replace(scope, kind=None)
    coverage = _coverage(db, scope)
    workers = db.structs(
        _WorkerTicks,
        f"""SELECT count(*) AS ticks, count(*) FILTER (cpu_share > {BUSY_CPU_SHARE}) AS busy_ticks,
            avg(cpu_share) AS cpu_share, max(lag_ms) AS lag_ms, bool_and(kernel_stamps) AS kernel_stamps
            FROM {scope.table("ticks")} GROUP BY run_id, worker ORDER BY busy_ticks DESC, avg(cpu_share) DESC""",
    )
    if not workers:
        return coverage
    busiest, ours = workers[0], f"{scope.requests} WHERE late_ms IS NOT NULL"
    health = db.struct(GeneratorHealth, f"SELECT {SYMPTOMS_SQL} FROM {ours}")
    health.ticks, health.busy_ticks = busiest.ticks, busiest.busy_ticks
    coarse_gaps = db.structs(
        CoarseGaps,
        f"""SELECT count(*) AS replies, {percentile("gap_doubt_ms", 99)} AS p99_ms, max(gap_doubt_ms) AS max_ms
            FROM {ours} AND gap_doubt_ms IS NOT NULL HAVING count(*) > 0""",
    )
    return msgspec.structs.replace(
        coverage,
        coarse_gaps=next(iter(coarse_gaps), None),
        limited=bool(health.limits()),
        health=health,
        late_p99_ms=db.value(f"SELECT {percentile('late_ms', 99)} FROM {ours}"),
        cpu_share=round(busiest.cpu_share, 3),
        loop_lag_max_ms=max(worker.lag_ms for worker in workers),
        workers=len(workers),
        timestamps=Timestamps.KERNEL if all(worker.kernel_stamps for worker in workers) else Timestamps.READ,
    )


def _coverage(db: Db, scope: Scope) -> GeneratorFigures:
    """Only the figures that say whether everything was recorded."""
    since_s, until_s = scope.since_s or 0, scope.until_s or math.inf
    runs = list_runs(db, scope.runs)
    # A run that never ended is being read from a journal that goes on.
    spans = {run.run_id: (run.began_s, run.ended_at or math.inf) for run in runs}
    broken = [spans[run.run_id] for run in runs if run.status is RunStatus.INTERRUPTED]
    recorded = join_overlapping((spans[r.run_id] for r in runs if r.source is RunSource.RECORD), _RESTART_S)
    between = [(earlier[1], later[0]) for earlier, later in itertools.pairwise(recorded)]
    # A loss is noted when it is over, so one from before the span is not in it. A lost worker stays lost.
    gaps = db.tuples(
        f"""SELECT text FROM events WHERE {scope.runs} AND {is_one_of("code", GAP_CODES)}
            AND (epoch(ts) >= ? OR code = ?) ORDER BY ts""",
        since_s,
        EventCode.WORKER_LOST,
    )
    was_cut = is_one_of("error", (GeneratorFault.CUT_BY_RECORDER, HUNG_UNTIL_CUT))
    return GeneratorFigures(
        gaps=[text for (text,) in gaps],
        interrupted=any(start_s < until_s and end_s >= since_s for start_s, end_s in broken),
        cut_replies=db.value(f"SELECT count(*) FROM {scope.requests} WHERE {was_cut}") if recorded else 0,
        unrecorded_s=sum(max(0, min(end_s, until_s) - max(start_s, since_s)) for start_s, end_s in between),
    )
