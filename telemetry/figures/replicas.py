"""Each replica's work. Rates are worked out for one process at a time and only then summed."""

import msgspec

from telemetry.figures.readings import Readings, readings_in
from telemetry.figures.scope import Scope
from telemetry.records import EventCode
from telemetry.results import FigureSource, ReplicaFigures, Replicas
from telemetry.signals import PHASES
from telemetry.sql import quote
from telemetry.store.db import Db
from telemetry.units import ratio

_MOST_BACKENDS = 100
# Over rows of growth: the mean time that a finished request spent in each phase, by the server's own count. What one
# phase has too little the next has too much, so a row in which any is negative counts for none.
_IF_SOUND = f"FILTER (least({', '.join(f'{phase}_s' for phase in PHASES)}) >= 0)"
TIME_SPENT_SQL = ", ".join(
    f"1000 * sum({phase}_s) {_IF_SOUND} / nullif(sum(finished) {_IF_SOUND}, 0) AS {phase}_ms_mean" for phase in PHASES
)


def as_scraped(db: Db, scope: Scope, address_sql: str) -> str:
    """A proxy's address for a replica, turned into the name that it was scraped under."""
    names = db.tuples(
        f"""SELECT text, min(subject) FROM events WHERE {scope.runs} AND code = {quote(EventCode.REPLICA_ADDRESS)}
            AND subject NOT IN (SELECT DISTINCT backend FROM {scope.requests} WHERE backend NOT NULL)
            GROUP BY text HAVING count(DISTINCT subject) = 1 ORDER BY text"""
    )
    cases = "".join(f" WHEN {quote(address)} THEN {quote(name)}" for address, name in names)
    return f"CASE {address_sql}{cases} ELSE {address_sql} END" if names else address_sql


def _down_at_the_edges(scope: Scope) -> str:
    """How long each replica failed its health check before the first of its `growth` rows, or after the last."""
    return f"""SELECT replica,
            sum(greatest(0, epoch(first_read - first_down)) + greatest(0, epoch(last_down - last_read))) AS down_s
        FROM (SELECT run_id, replica, min(ts) AS first_read, max(ts) AS last_read FROM growth GROUP BY ALL)
        LEFT JOIN (SELECT run_id, replica, min(ts) AS first_down, max(ts) AS last_down FROM {scope.table("samples")}
                   WHERE NOT healthy GROUP BY ALL) USING (run_id, replica) GROUP BY replica"""


def _from_readings(db: Db, readings: Readings) -> list[ReplicaFigures]:
    """Over all the time watched, since a replica that was down served nothing then."""
    rows = db.rows(
        f"""WITH growth AS MATERIALIZED {readings.growth_by_block()}
            SELECT replica, sum(output_tokens) / watched_s AS output_tokens_per_s,
                sum(requests) * 60 / watched_s AS requests_per_min, max(kv_used_share) AS kv_used_max,
                sum(prefix_hits) / nullif(sum(prefix_queries), 0) AS prefix_hit_share,
                sum(accepted_tokens) / nullif(sum(draft_tokens), 0) AS draft_acceptance,
                sum(preemptions) AS preemptions, if({readings.is_logged}, NULL, count_if(restarted)) AS restarts,
                max(running) AS running_max, max(waiting) AS waiting_max, watched_s, {TIME_SPENT_SQL}
            FROM (SELECT *, nullif(sum(if(restarted, since_s, span_s)) OVER (PARTITION BY replica) + down_s, 0)
                    AS watched_s
                  FROM (SELECT *, epoch(ts - lag(ts) OVER (PARTITION BY run_id, replica ORDER BY ts)) AS since_s
                        FROM growth) JOIN ({_down_at_the_edges(readings.scope)}) USING (replica))
            GROUP BY replica, watched_s ORDER BY replica"""
    )
    return [msgspec.convert(row | {"readings": row}, ReplicaFigures) for row in rows]


def _from_backends(db: Db, scope: Scope, duration_s: float) -> list[ReplicaFigures]:
    return db.structs(
        ReplicaFigures,
        f"""SELECT backend AS replica, sum(output_tokens) / $1 AS output_tokens_per_s,
            count(*) * 60 / $1 AS requests_per_min FROM {scope.requests}
            WHERE backend IS NOT NULL GROUP BY backend ORDER BY backend LIMIT {_MOST_BACKENDS}""",
        duration_s,
    )


def _sum_if_all_known(values: list[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) if values and len(known) == len(values) else None


def replica_figures(db: Db, scope: Scope, duration_s: float | None) -> Replicas | None:
    readings = readings_in(db, scope)
    each = _from_readings(db, readings) if readings.replicas else []
    proxied = readings.proxied
    source = FigureSource.SERVER_LOGS if readings.is_logged else FigureSource.REPLICA_COUNTERS
    if not readings.has_counters and duration_s and (served := _from_backends(db, scope, duration_s)):
        logged = {replica.replica: replica.readings for replica in each}
        each = [msgspec.structs.replace(replica, readings=logged.get(replica.replica)) for replica in served]
        source = FigureSource.REQUEST_BACKENDS
    if not each and not proxied:
        return None
    total = ReplicaFigures(
        "all",
        _sum_if_all_known([replica.output_tokens_per_s for replica in each]),
        _sum_if_all_known([replica.requests_per_min for replica in each]),
    )
    for replica in (*each, total):
        if total.output_tokens_per_s:
            replica.share = ratio(replica.output_tokens_per_s, total.output_tokens_per_s)
        else:
            replica.share = ratio(replica.requests_per_min, total.requests_per_min)
    return Replicas(each, total, source, proxied)
