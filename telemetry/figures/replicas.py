"""Each replica's work. Rates are worked out for one process at a time and only then summed."""

import msgspec

from telemetry.figures.scope import Scope
from telemetry.records import EventCode
from telemetry.results import FigureSource, ReplicaFigures, Replicas
from telemetry.scrape.counters import GAP_S, IS_READING_SQL, MEAN_GAP_S, growth_sql, proxies_sql
from telemetry.sql import quote
from telemetry.store.db import Db
from telemetry.units import ratio

_MOST_BACKENDS = 100


def proxied_replicas(scope: Scope) -> str:
    """URLs that are really a proxy: by their readings, or by a header that only the scraper saw."""
    return f"""{proxies_sql(f"(FROM samples WHERE {scope.runs})")}
        UNION SELECT subject FROM events WHERE {scope.runs} AND code = {quote(EventCode.PROXIED_SCRAPE)}"""


def deltas(scope: Scope, gap_s: float = GAP_S) -> str:
    """Each replica's readings with their counters' growth, as `growth_sql` gives it."""
    return f"(FROM ({growth_sql(scope.table('samples'), gap_s)}) WHERE replica NOT IN ({proxied_replicas(scope)}))"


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
    """How long each replica failed its health check before its first reading, or after its last."""
    read, down = f"FILTER {IS_READING_SQL}", "FILTER (NOT healthy)"
    return f"""SELECT replica, sum(down_s) AS down_s FROM (
        SELECT replica, greatest(0, epoch(min(ts) {read} - min(ts) {down}))
            + greatest(0, epoch(max(ts) {down} - max(ts) {read})) AS down_s
        FROM {scope.table("samples")} GROUP BY run_id, replica) GROUP BY replica"""


def _from_counters(db: Db, scope: Scope) -> list[ReplicaFigures]:
    """Over all the time watched, since a replica that was down served nothing then."""
    rows = db.rows(
        f"""SELECT replica, sum(output_tokens) / watched_s AS output_tokens_per_s,
                sum(requests) * 60 / watched_s AS requests_per_min, max(kv_used_share) AS kv_used_max,
                sum(prefix_hits) / nullif(sum(prefix_queries), 0) AS prefix_hit_share,
                sum(accepted_tokens) / nullif(sum(draft_tokens), 0) AS draft_acceptance,
                sum(preemptions) AS preemptions, count_if(restarted) AS restarts, max(running) AS running_max,
                max(waiting) AS waiting_max, watched_s
            FROM (SELECT *, nullif(sum(if(restarted, since_s, span_s)) OVER (PARTITION BY replica) + down_s, 0)
                    AS watched_s
                  FROM (SELECT *, epoch(ts - lag(ts) OVER (PARTITION BY run_id, replica ORDER BY ts)) AS since_s
                        FROM {deltas(scope, MEAN_GAP_S)}) JOIN ({_down_at_the_edges(scope)}) USING (replica))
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
    proxied = [replica for (replica,) in db.tuples(proxied_replicas(scope))]
    each, source = _from_counters(db, scope), FigureSource.REPLICA_COUNTERS
    if not each and duration_s:
        each, source = _from_backends(db, scope, duration_s), FigureSource.REQUEST_BACKENDS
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
