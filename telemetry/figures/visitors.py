"""Who came, and who asked the most.

Both searches are exact, and both start from one small table of each visitor's requests in 5-minute blocks. It says
which half hours a visitor was seen in, and which few visitors could have made the heaviest burst.
"""

from dataclasses import dataclass

from telemetry.figures.overlap import sweep
from telemetry.figures.scope import Scope
from telemetry.figures.windows import WINDOW_S
from telemetry.results import Burst, FigureSource, HalfHour, LatencyWindow
from telemetry.sql import START_US
from telemetry.store.db import Db
from telemetry.units import utc

HALF_HOUR_S = 1800
BURST_S = 300  # the window in which one visitor's requests count as a burst
HALF_HOUR_US = HALF_HOUR_S * 10**6
BURST_US = BURST_S * 10**6


@dataclass
class VisitorFigures:
    busiest_half_hour: HalfHour | None
    half_hour_source: FigureSource | None  # if the count is not ours
    heaviest_burst: Burst | None


def visitor_figures(db: Db, scope: Scope, worst_window: LatencyWindow | None) -> VisitorFigures:
    db.execute(
        f"""CREATE OR REPLACE TEMP TABLE _blocks AS
            SELECT visitor, at_us // {BURST_US} AS block, sum(requests)::BIGINT AS n, min(at_us) AS first_us,
                max(at_us) AS last_us FROM {_sightings(scope)} GROUP BY visitor, block"""
    )
    half_hour, source = _busiest_half_hour(db, scope)
    figures = VisitorFigures(half_hour, source, _heaviest_burst(db, scope, worst_window))
    db.execute("DROP TABLE _blocks")
    return figures


def _sightings(scope: Scope) -> str:
    """A visitor who only connects is a visitor too."""
    seen = f"SELECT visitor, {START_US} AS at_us, 1 AS requests FROM {scope.requests}"
    if scope.kind is None:
        seen += f" UNION ALL SELECT visitor, epoch_us(opened_at), 0 FROM {scope.table('connections')}"
    return f"(FROM ({seen}) WHERE visitor IS NOT NULL)"


def _busiest_half_hour(db: Db, scope: Scope) -> tuple[HalfHour | None, FigureSource | None]:
    # For each visitor, the window starts that would count them, as disjoint intervals.
    starts = f"""
        SELECT greatest(first_us - {HALF_HOUR_US}, lag(last_us) OVER (PARTITION BY visitor ORDER BY last_us)) + 1
            AS from_us, last_us + 1 AS to_us
        FROM (SELECT visitor, min(first_us) AS first_us, max(last_us) AS last_us FROM _blocks
              GROUP BY visitor, block // {HALF_HOUR_US // BURST_US})"""
    for at_us, visitors in db.tuples(f"SELECT at_us, level FROM ({sweep(starts)}) ORDER BY level DESC, at_us LIMIT 1"):
        near = scope.within(at_us / 1e6 - 1, (at_us + HALF_HOUR_US) / 1e6 + 1)
        start_us = db.value(f"SELECT min(at_us) FROM {_sightings(near)} WHERE at_us >= {at_us}")
        return HalfHour(utc(start_us / 1e6), visitors), None
    for end_s, visitors in db.tuples(
        f"""SELECT epoch(ts), visitors_30m FROM (
                SELECT ts, visitors_30m FROM {scope.table("fpga_rollups")}
                UNION ALL SELECT ts, visitors_30m FROM {scope.table("fpga_samples")})
            WHERE visitors_30m IS NOT NULL ORDER BY visitors_30m DESC, ts LIMIT 1"""
    ):
        return HalfHour(utc(end_s - HALF_HOUR_S), visitors), FigureSource.FPGA_VISITOR_COUNT
    return None, None


def _heaviest_burst(db: Db, scope: Scope, worst_window: LatencyWindow | None) -> Burst | None:
    # A burst lies in two neighbouring blocks, and the heaviest holds as much as the fullest block.
    # So few rows need the exact sliding count.
    heaviest = db.tuples(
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
    if not heaviest:
        return None
    visitor, start_us, requests = heaviest[0]
    overlaps = None
    if worst_window:
        overlaps = -BURST_S < start_us / 1e6 - worst_window.start.timestamp() < WINDOW_S
    return Burst(visitor, utc(start_us / 1e6), requests, overlaps)
