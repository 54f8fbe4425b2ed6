"""How many things were going on at once: requests, inferences and sockets."""

import math
from dataclasses import replace

from telemetry.figures.replicas import proxied_replicas
from telemetry.figures.scope import END_US, START_US, Scope, second_of
from telemetry.store.db import Db, Row

_FOREVER_US = 2**61


def sweep(intervals: str) -> str:
    """From half-open `(from_us, to_us)` rows to the `level` after each change, at `at_us`."""
    # An end sorts before a start at the same instant. One packed key sorts twice as fast as two.
    return f"""
        SELECT key >> 1 AS at_us, (key & 1) * 2 - 1 AS change,
            sum(change) OVER (ORDER BY key ROWS UNBOUNDED PRECEDING) AS level
        FROM (SELECT unnest([from_us * 2 + 1, to_us * 2]) AS key FROM ({intervals}) WHERE to_us > from_us)"""


def _peak(db: Db, intervals: str) -> int | None:
    """Sorting every change is slow. So count them by slices of time, which gives the level at each slice's start
    and a bound within it, and sort only the slices whose bound reaches the highest of those levels."""
    lasting = f"(FROM ({intervals}) WHERE to_us > from_us)"
    whole = db.one(
        f"SELECT count(*) AS n, max(from_us) - min(from_us) AS span_us, sum(to_us - from_us) AS open_us FROM {lasting}"
    )
    if not whole["n"]:
        return None
    # A level wanders by about its square root, so that many starts in a slice keep the bound tight.
    starts_a_slice = max(4, math.sqrt(min(whole["n"], whole["open_us"] / (whole["span_us"] + 1))))
    slice_us = round(starts_a_slice * whole["span_us"] / whole["n"]) + 1
    changes = f"(SELECT from_us AS at_us, 1 AS change FROM {lasting} UNION ALL SELECT to_us, -1 FROM {lasting})"
    peak: int = db.value(
        f"""WITH counts AS (
                SELECT at_us // {slice_us} AS slice, sum(change)::BIGINT AS net, (net + count(*)) // 2 AS starts
                FROM {changes} GROUP BY slice),
            slices AS MATERIALIZED (
                SELECT *, sum(net) OVER (ORDER BY slice ROWS UNBOUNDED PRECEDING) - net AS opening FROM counts),
            candidates AS (FROM slices WHERE opening + starts >= (SELECT max(opening) FROM slices))
            SELECT max(level) FROM (
                SELECT opening + sum(change) OVER (PARTITION BY slice ORDER BY at_us, change ROWS UNBOUNDED PRECEDING)
                    AS level FROM {changes} JOIN candidates ON slice = at_us // {slice_us})"""
    )
    return peak


def peak_in_flight(db: Db, scope: Scope) -> int | None:
    peak = _peak(db, f"SELECT {START_US} AS from_us, {END_US} AS to_us FROM {scope.requests}")
    return peak or (0 if db.value(f"SELECT count(latency_ms) FROM {scope.requests}") else None)


def open_sockets(scope: Scope) -> str:
    """Each connection's part within the scope. One never seen to close stays open."""
    since_us = round((scope.since_s or 0) * 1e6)
    until_us = _FOREVER_US if scope.until_s is None else round(scope.until_s * 1e6)
    return f"""SELECT greatest(epoch_us(opened_at), {since_us}) AS from_us,
        least(coalesce(epoch_us(closed_at), {_FOREVER_US}), {until_us}) AS to_us FROM connections WHERE {scope.runs}"""


def peak_connections(db: Db, scope: Scope) -> tuple[int | None, str | None]:
    """The figure, and whose it is if not ours."""
    if ours := _peak(db, open_sockets(scope)):
        return ours, None
    for table, every in (("fpga_samples", "second"), ("fpga_rollups", "rollup")):
        if (theirs := db.value(f"SELECT max(connections) FROM {scope.table(table)}")) is not None:
            return theirs, f"the server's own gauge, read once a {every}"
    return None, None


def service(db: Db, scope: Scope) -> tuple[Row, str | None]:
    """`peak_inferences` and `queue_empty_share`, and where they come from."""
    everyone = replace(scope, kind=None)
    is_fpga = db.value(f"SELECT bool_and(protocol = 'fpga') FROM runs WHERE {scope.runs}")
    # A streamed FPGA reply has no infer_ms: it runs alone, from its first character to its last.
    service_ms = "coalesce(infer_ms, latency_ms - ttft_ms)" if is_fpga else "infer_ms"
    if db.value(f"SELECT count({service_ms}) FROM {scope.requests}"):
        return _from_service_times(db, scope, service_ms), "service times; debounce and network count as waiting"
    gauges = db.one(
        f"""SELECT max(running)::BIGINT AS peak_inferences, avg((waiting = 0)::INT) AS queue_empty_share FROM (
            SELECT second, sum(running) AS running, sum(waiting) AS waiting FROM (
                SELECT {second_of("ts")} AS second, arg_max(running, ts) AS running, arg_max(waiting, ts) AS waiting
                FROM {everyone.table("samples")} WHERE replica NOT IN ({proxied_replicas(scope)})
                GROUP BY second, replica) GROUP BY second)"""
    )
    if gauges["peak_inferences"] is not None:
        return gauges, "the replicas' own gauges, read once a second"
    empty = db.value(f"SELECT avg((queue_depth = 0)::INT) FROM {everyone.table('fpga_samples')}")
    source = "the server's own queue_depth, which stays 0 until more than 16 clients wait"
    return {"peak_inferences": None, "queue_empty_share": empty}, None if empty is None else source


def _from_service_times(db: Db, scope: Scope, service_ms: str) -> Row:
    timed = f"""SELECT {START_US} AS sent_us, {END_US} AS end_us,
        round(least({service_ms}, latency_ms) * 1000)::BIGINT AS service_us, {service_ms} IS NOT NULL AS served
        FROM {scope.requests} WHERE latency_ms IS NOT NULL"""
    # A batch's replies arrive a little apart, so its edges blur into the next batch's. Its middle half does not.
    peak = _peak(
        db,
        f"""SELECT end_us - service_us * 3 // 4 - 1 AS from_us, end_us - service_us // 4 AS to_us
            FROM ({timed}) WHERE served""",
    )
    waiting = f"SELECT sent_us AS from_us, end_us - if(served, service_us, 0) AS to_us FROM ({timed})"
    waited_us = db.value(
        f"""SELECT sum(greatest(0, to_us - greatest(from_us, covered_us))) FROM (
            SELECT *, max(to_us) OVER (ORDER BY from_us, to_us ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)
                AS covered_us FROM ({waiting}))"""
    )
    span_us = db.value(f"SELECT max(end_us) - min(sent_us) FROM ({timed})")
    return {"peak_inferences": peak, "queue_empty_share": 1 - waited_us / span_us if span_us else None}
