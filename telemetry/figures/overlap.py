"""How many things were going on at once: requests, inferences and sockets.

Each is an interval, and a sweep over their sorted starts and ends gives the level at every moment. Sorting millions of
them is slow, so a peak is first bounded by slices of time, and only the slices that could hold it are sorted.
"""

import math
from dataclasses import dataclass, replace

from telemetry.figures.readings import Readings, readings_in
from telemetry.figures.scope import Scope
from telemetry.results import FigureSource
from telemetry.sql import END_US, START_US, quote
from telemetry.store.db import Db

_FOREVER_US = 2**61  # a time that never comes, and still fits a BIGINT once `sweep` has doubled it
_FEWEST_STARTS_A_SLICE = 4


@dataclass
class ServiceLoad:
    """What the server had in hand, as opposed to what was waiting for it."""

    peak_inferences: int | None
    queue_empty_share: float | None
    source: FigureSource


def sweep(intervals: str) -> str:
    """From half-open `(from_us, to_us)` rows to the `level` after each change, at `at_us`."""
    # An end sorts before a start at the same instant. One packed key sorts twice as fast as two.
    return f"""
        SELECT key >> 1 AS at_us, (key & 1) * 2 - 1 AS change,
            sum(change) OVER (ORDER BY key ROWS UNBOUNDED PRECEDING) AS level
        FROM (SELECT unnest([from_us * 2 + 1, to_us * 2]) AS key FROM ({intervals}) WHERE to_us > from_us)"""


def _peak_level(db: Db, intervals: str) -> int | None:
    """Counting by slices gives the level at each slice's start, and that plus its starts bounds the level within it."""
    lasting = f"(FROM ({intervals}) WHERE to_us > from_us)"
    count, span_us, open_us = db.values(
        f"SELECT count(*), max(from_us) - min(from_us), sum(to_us - from_us) FROM {lasting}"
    )
    if not count:
        return None
    # A level wanders by about its square root, so that many starts in a slice keep the bound tight.
    starts_a_slice = max(_FEWEST_STARTS_A_SLICE, math.sqrt(min(count, open_us / (span_us + 1))))
    slice_us = round(starts_a_slice * span_us / count) + 1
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
    peak = _peak_level(db, scope.in_flight)
    if peak:
        return peak
    has_latencies = db.value(f"SELECT count(latency_ms) FROM {scope.requests}")
    return 0 if has_latencies else None


def open_sockets(scope: Scope) -> str:
    """Each connection's part within the scope. One never seen to close stays open."""
    since_us = round((scope.since_s or 0) * 1e6)
    until_us = _FOREVER_US if scope.until_s is None else round(scope.until_s * 1e6)
    return f"""SELECT greatest(epoch_us(opened_at), {since_us}) AS from_us,
        least(coalesce(epoch_us(closed_at), {_FOREVER_US}), {until_us}) AS to_us FROM connections WHERE {scope.runs}"""


def peak_connections(db: Db, scope: Scope) -> tuple[int | None, FigureSource | None]:
    """The figure, and whose it is if not ours."""
    if ours := _peak_level(db, open_sockets(scope)):
        return ours, None
    gauges = {"fpga_samples": FigureSource.FPGA_GAUGE_BY_SECOND, "fpga_rollups": FigureSource.FPGA_GAUGE_BY_ROLLUP}
    for table, source in gauges.items():
        if (theirs := db.value(f"SELECT max(connections) FROM {scope.table(table)}")) is not None:
            return theirs, source
    return None, None


def service_load(db: Db, scope: Scope) -> ServiceLoad:
    """From the best source there is: each request's service time, the replicas' gauges, or the FPGA server's."""
    everyone = replace(scope, kind=None)
    is_fpga = db.value(f"SELECT bool_and(protocol = 'fpga') FROM runs WHERE {scope.runs}")
    # A streamed FPGA reply has no infer_ms: it runs alone, from its first character to its last.
    service_ms = "coalesce(infer_ms, latency_ms - ttft_ms)" if is_fpga else "infer_ms"
    if db.value(f"SELECT count({service_ms}) FROM {scope.requests}"):
        return _from_service_times(db, scope, service_ms)
    if (readings := readings_in(db, scope)).replicas and (by_gauges := _from_gauges(db, readings)):
        return by_gauges
    empty_share = db.value(f"SELECT avg((queue_depth = 0)::INT) FROM {everyone.table('fpga_samples')}")
    return ServiceLoad(None, empty_share, FigureSource.FPGA_QUEUE_DEPTH)


def _from_gauges(db: Db, readings: Readings) -> ServiceLoad | None:
    """A log has no reading from when its server is idle, so it cannot say how often the queue was empty."""
    # A replica may be read twice in one moment. That is rare, and sorting it out costs more than all the rest.
    # So each replica sets one bit, and only the moments with fewer bits than readings are sorted out.
    places = f"list_position([{', '.join(map(quote, readings.replicas))}], replica)"
    rows = f"(SELECT {readings.moment} AS moment, ts, replica, running, waiting FROM {readings.rows})"
    peak, empty_share = db.values(
        f"""WITH sums AS MATERIALIZED (
                SELECT moment, max(running) AS busiest, sum(running) AS running, sum(waiting) AS waiting,
                    count(*) = bit_count(bit_or(1::BIGINT << ({places} % 62))) AS is_once FROM {rows} GROUP BY moment),
            lasts AS (
                SELECT moment, arg_max(running, ts) AS running, arg_max(waiting, ts) AS waiting FROM {rows}
                WHERE moment IN (SELECT moment FROM sums WHERE NOT is_once) GROUP BY moment, replica)
            SELECT greatest(max(running), (SELECT max(busiest) FROM sums))::BIGINT, avg((waiting = 0)::INT) FROM (
                SELECT running, waiting FROM sums WHERE is_once
                UNION ALL SELECT sum(running), sum(waiting) FROM lasts GROUP BY moment)"""
    )
    source = FigureSource.REPLICA_GAUGES if readings.step_s == 1 else FigureSource.REPLICA_GAUGES_SELDOM
    return None if peak is None else ServiceLoad(peak, None if readings.is_logged else empty_share, source)


def _from_service_times(db: Db, scope: Scope, service_ms: str) -> ServiceLoad:
    timed = f"""SELECT {START_US} AS sent_us, {END_US} AS end_us,
        round(least({service_ms}, latency_ms) * 1000)::BIGINT AS service_us, {service_ms} IS NOT NULL AS served
        FROM {scope.requests} WHERE latency_ms IS NOT NULL"""
    # A batch's replies arrive a little apart, so its edges blur into the next batch's. Its middle half does not.
    peak = _peak_level(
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
    return ServiceLoad(peak, 1 - waited_us / span_us if span_us else None, FigureSource.SERVICE_TIMES)
