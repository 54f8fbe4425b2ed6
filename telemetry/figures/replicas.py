"""Each replica's work. Rates are worked out for one process at a time and only then summed."""

from telemetry.figures.scope import Scope
from telemetry.figures.totals import ratio
from telemetry.scrape import PROXY_FALLS, SAME_START_S
from telemetry.store.db import Db, Row

COUNTERS = (
    "prompt_tokens", "output_tokens", "prefix_queries", "prefix_hits", "preemptions", "draft_tokens",
    "accepted_tokens", "requests",
)  # fmt: skip
GAP_S = 5.0  # readings further apart than this have no rate between them


def _readings(rows: str) -> str:
    return f"""SELECT *, epoch(ts - lag(ts) OVER w) AS span_s, lag(process_started_s) OVER w AS was_started_s,
        {", ".join(f"{name}_total - lag({name}_total) OVER w AS {name}" for name in COUNTERS)}
        FROM {rows} WHERE running IS NOT NULL OR output_tokens_total IS NOT NULL
        WINDOW w AS (PARTITION BY run_id, replica ORDER BY ts)"""


def proxied_replicas(scope: Scope) -> str:
    """URLs that are really a proxy: the process start time returns to an earlier value.

    llama.cpp has no start time, and replicas may start together. Then the sign is a counter that keeps falling
    between unbroken scrapes.
    """
    readings = _readings(f"(FROM samples WHERE {scope.runs})")
    return f"""SELECT replica FROM ({readings}) GROUP BY replica
        HAVING bool_or(process_started_s < was_started_s - {SAME_START_S}) OR count(*) FILTER (
            coalesce(process_started_s <= was_started_s + {SAME_START_S}, true)
            AND output_tokens < 0 AND output_tokens_total > 0 AND span_s < 1.9
        ) >= {PROXY_FALLS}
        UNION SELECT subject FROM events WHERE {scope.runs} AND code = 'proxied_scrape' AND source = 'tidegauge'"""


def deltas(scope: Scope) -> str:
    """Each reading with its counters' growth since the last. Across a restart or a gap that is NULL."""
    fell = " OR ".join(f"coalesce({name} < 0, false)" for name in COUNTERS)
    growth = ", ".join(f"if(restarted OR span_s > {GAP_S}, NULL, {name}) AS {name}" for name in (*COUNTERS, "span_s"))
    return f"""(SELECT * REPLACE ({growth}) FROM (
        SELECT *, coalesce(abs(process_started_s - was_started_s) > {SAME_START_S}, false) OR {fell} AS restarted
        FROM ({_readings(scope.table("samples"))}) WHERE replica NOT IN ({proxied_replicas(scope)})))"""


def _down_at_the_edges(scope: Scope) -> str:
    """How long each replica failed its health check before its first reading, or after its last."""
    read, down = "FILTER (coalesce(running, output_tokens_total) NOT NULL)", "FILTER (NOT healthy)"
    return f"""SELECT replica, sum(down_s) AS down_s FROM (
        SELECT replica, greatest(0, epoch(min(ts) {read} - min(ts) {down}))
            + greatest(0, epoch(max(ts) {down} - max(ts) {read})) AS down_s
        FROM {scope.table("samples")} GROUP BY run_id, replica) GROUP BY replica"""


def replicas(db: Db, scope: Scope, duration_s: float | None) -> Row | None:
    proxied = [row["replica"] for row in db.rows(proxied_replicas(scope))]
    # Over all the time watched: a replica that was down served nothing then. A gap in one process's readings
    # is left out of its time instead, since it may have been serving.
    each = db.rows(
        f"""SELECT replica, sum(output_tokens) / watched_s AS output_tokens_per_s,
                sum(requests) * 60 / watched_s AS requests_per_min, max(kv_used_share) AS kv_used_max,
                sum(prefix_hits) / nullif(sum(prefix_queries), 0) AS prefix_hit_share,
                sum(accepted_tokens) / nullif(sum(draft_tokens), 0) AS draft_acceptance,
                sum(preemptions) AS preemptions, count_if(restarted) AS restarts, max(running) AS running_max,
                max(waiting) AS waiting_max, watched_s
            FROM (SELECT *, nullif(sum(if(restarted, since_s, span_s)) OVER (PARTITION BY replica) + down_s, 0)
                    AS watched_s
                  FROM (SELECT *, epoch(ts - lag(ts) OVER (PARTITION BY run_id, replica ORDER BY ts)) AS since_s
                        FROM {deltas(scope)}) JOIN ({_down_at_the_edges(scope)}) USING (replica))
            GROUP BY replica, watched_s ORDER BY replica"""
    )
    source = "each replica's own counters"
    if not each and duration_s:
        source = "the requests' backend"
        each = db.rows(
            f"""SELECT backend AS replica, sum(output_tokens) / $1 AS output_tokens_per_s,
                count(*) * 60 / $1 AS requests_per_min FROM {scope.requests}
                WHERE backend IS NOT NULL GROUP BY backend ORDER BY backend LIMIT 100""",
            duration_s,
        )
    if not each and not proxied:
        return None
    total: Row = {"replica": "all"}
    for key in ("output_tokens_per_s", "requests_per_min"):
        values = [row[key] for row in each]
        total[key] = None if None in values or not values else sum(values)
    basis = "output_tokens_per_s" if total["output_tokens_per_s"] else "requests_per_min"
    for row in (*each, total):
        row["share"] = ratio(row[basis], total[basis])
    return {"each": each, "sum": total, "source": source, "proxied": proxied}
