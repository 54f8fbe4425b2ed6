"""Who came, and who asked the most."""

from telemetry.figures.overlap import sweep
from telemetry.figures.scope import START_US, Scope
from telemetry.figures.windows import WINDOW_S
from telemetry.store.db import Db, Row
from telemetry.units import from_iso, iso

HALF_HOUR_US = 1800 * 10**6
BURST_US = 300 * 10**6


def visitor_figures(db: Db, scope: Scope, worst_window: Row | None) -> tuple[Row, str | None]:
    """`busiest_half_hour` and `heaviest_burst`, and whose the first is if not ours."""
    db.execute(
        f"""CREATE OR REPLACE TEMP TABLE _blocks AS
            SELECT visitor, at_us // {BURST_US} AS block, sum(requests)::BIGINT AS n, min(at_us) AS first_us,
                max(at_us) AS last_us FROM {_sightings(scope)} GROUP BY visitor, block"""
    )
    half_hour, source = _busiest_half_hour(db, scope)
    figures = {"busiest_half_hour": half_hour, "heaviest_burst": _heaviest_burst(db, scope, worst_window)}
    db.execute("DROP TABLE _blocks")
    return figures, source


def _sightings(scope: Scope) -> str:
    """A visitor who only connects is a visitor too."""
    seen = f"SELECT visitor, {START_US} AS at_us, 1 AS requests FROM {scope.requests}"
    if scope.kind is None:
        seen += f" UNION ALL SELECT visitor, epoch_us(opened_at), 0 FROM {scope.table('connections')}"
    return f"(FROM ({seen}) WHERE visitor IS NOT NULL)"


def _busiest_half_hour(db: Db, scope: Scope) -> tuple[Row | None, str | None]:
    # For each visitor, the window starts that would count them, as disjoint intervals.
    starts = f"""
        SELECT greatest(first_us - {HALF_HOUR_US}, lag(last_us) OVER (PARTITION BY visitor ORDER BY last_us)) + 1
            AS from_us, last_us + 1 AS to_us
        FROM (SELECT visitor, min(first_us) AS first_us, max(last_us) AS last_us FROM _blocks
              GROUP BY visitor, block // {HALF_HOUR_US // BURST_US})"""
    if peak := db.first(f"FROM ({sweep(starts)}) ORDER BY level DESC, at_us LIMIT 1"):
        near = scope.within(peak["at_us"] / 1e6 - 1, (peak["at_us"] + HALF_HOUR_US) / 1e6 + 1)
        start_us = db.value(f"SELECT min(at_us) FROM {_sightings(near)} WHERE at_us >= {peak['at_us']}")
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


def _heaviest_burst(db: Db, scope: Scope, worst_window: Row | None) -> Row | None:
    # A burst lies in two neighbouring blocks, and the heaviest holds as much as the fullest block.
    # So few rows need the exact sliding count.
    burst = db.first(
        f"""WITH most AS (SELECT max(n) FROM _blocks),
            heavy AS (SELECT *, block + unnest([-1, 1]) AS beside FROM _blocks WHERE 2 * n >= (FROM most)),
            candidates AS (
                SELECT a.visitor, unnest([a.block, a.beside]) AS block
                FROM heavy a LEFT JOIN _blocks b ON a.visitor = b.visitor AND b.block = a.beside
                WHERE a.n + coalesce(b.n, 0) >= (FROM most))
            SELECT visitor, at_us, count(*) OVER (
                PARTITION BY visitor ORDER BY at_us RANGE BETWEEN CURRENT ROW AND {BURST_US - 1} FOLLOWING) AS n
            FROM (SELECT visitor, {START_US} AS at_us, at_us // {BURST_US} AS block FROM {scope.requests})
            SEMI JOIN candidates USING (visitor, block) ORDER BY n DESC, at_us, visitor LIMIT 1"""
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
