"""Who came, and who asked the most."""

from telemetry.figures.overlap import sweep
from telemetry.figures.scope import START_US, Scope
from telemetry.figures.windows import WINDOW_S
from telemetry.store.db import Db, Row
from telemetry.units import from_iso, iso

HALF_HOUR_US = 1800 * 10**6
BURST_US = 300 * 10**6


def busiest_half_hour(db: Db, scope: Scope) -> tuple[Row | None, str | None]:
    """The figure, and whose it is if not ours. A visitor who only connects is a visitor too."""
    seen = f"SELECT visitor, {START_US} AS at_us FROM {scope.requests} WHERE visitor IS NOT NULL"
    if scope.kind is None:
        seen += f" UNION ALL SELECT visitor, epoch_us(opened_at) FROM {scope.table('connections')} "
        seen += "WHERE visitor IS NOT NULL"
    # For each visitor, the window starts that would count them, as disjoint intervals.
    starts = f"""
        SELECT greatest(first_us - {HALF_HOUR_US}, lag(last_us) OVER (PARTITION BY visitor ORDER BY last_us)) + 1
            AS from_us, last_us + 1 AS to_us
        FROM (SELECT visitor, min(at_us) AS first_us, max(at_us) AS last_us FROM ({seen})
              GROUP BY visitor, at_us // {HALF_HOUR_US})"""
    if peak := db.first(f"FROM ({sweep(starts)}) ORDER BY level DESC, at_us LIMIT 1"):
        start_us = db.value(f"SELECT min(at_us) FROM ({seen}) WHERE at_us >= {peak['at_us']}")
        return {"start": iso(start_us / 1e6), "visitors": peak["level"]}, None
    theirs = db.first(
        f"""SELECT epoch(ts) - 1800 AS start_s, visitors_30m FROM (
                SELECT ts, visitors_30m FROM {scope.table("fpga_rollups")}
                UNION ALL SELECT ts, visitors_30m FROM {scope.table("fpga_samples")})
            WHERE visitors_30m IS NOT NULL ORDER BY visitors_30m DESC, ts LIMIT 1"""
    )
    if theirs is None:
        return None, None
    figure = {"start": iso(theirs["start_s"]), "visitors": theirs["visitors_30m"]}
    return figure, "the server's own count, which starts again at each restart"


def heaviest_burst(db: Db, scope: Scope, worst_window: Row | None) -> Row | None:
    # Counting by blocks bounds each visitor's bursts, so that few rows need the exact sliding count.
    burst = db.first(
        f"""WITH sent AS NOT MATERIALIZED (
                SELECT visitor, {START_US} AS at_us, at_us // {BURST_US} AS block
                FROM {scope.requests} WHERE visitor IS NOT NULL),
            blocks AS MATERIALIZED (SELECT visitor, block, count(*) AS n FROM sent GROUP BY ALL),
            candidates AS (
                SELECT a.visitor, unnest([a.block, a.block + 1]) AS block
                FROM blocks a LEFT JOIN blocks b ON a.visitor = b.visitor AND b.block = a.block + 1
                WHERE a.n + coalesce(b.n, 0) >= (SELECT max(n) FROM blocks))
            SELECT visitor, at_us, count(*) OVER (
                PARTITION BY visitor ORDER BY at_us RANGE BETWEEN CURRENT ROW AND {BURST_US - 1} FOLLOWING) AS n
            FROM sent SEMI JOIN candidates USING (visitor, block) ORDER BY n DESC, at_us, visitor LIMIT 1"""
    )
    if burst is None:
        return None
    start_s = burst["at_us"] / 1e6
    overlaps = None
    if worst_window:
        overlaps = -BURST_US / 1e6 < start_s - from_iso(worst_window["start"]) < WINDOW_S
    return {
        "visitor": burst["visitor"],
        "start": iso(start_s),
        "requests": burst["n"],
        "overlaps_worst_window": overlaps,
    }
