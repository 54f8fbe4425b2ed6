"""The FPGA server's own figures, for traffic of which we have no rows."""

from telemetry.figures.scope import Scope
from telemetry.results import FigureSource, ServerTotals, WorstRollup
from telemetry.store.db import Db
from telemetry.units import utc

_UPTIME_SLACK_S = 30  # uptime may grow this much less than the clock between two readings, and be no restart
_LONGEST_RATE_S = 2  # a reading's rate of tokens stands for no longer than this


def fpga_seconds(scope: Scope) -> str:
    """The FPGA server's readings with its counters' growth. Its log is preferred to its `stats` frames."""
    counters = ("inferences", "answered", "enters", "blits", "tokens")
    changes = ", ".join(f"{name}_total - lag({name}_total) OVER w AS {name}" for name in counters)
    growth = ", ".join(f"if(restarted, {name}_total, {name}) AS {name}" for name in counters)
    samples = scope.table("fpga_samples")
    return f"""(SELECT * REPLACE ({growth}) FROM (
        SELECT *, epoch(ts - lag(ts) OVER w) AS span_s, {changes},
            coalesce(least(inferences, answered, enters) < 0
                OR uptime_s - lag(uptime_s) OVER w < greatest(0, span_s - {_UPTIME_SLACK_S}), false) AS restarted
        FROM {samples} WHERE source = (SELECT min(source) FROM {samples}) WINDOW w AS (ORDER BY ts)))"""


def server_totals(db: Db, scope: Scope) -> ServerTotals | None:
    """From its readings or from its rollups, whichever count more requests."""
    readings, requests, tokens, is_log = db.values(
        f"""SELECT count(span_s), sum(inferences),
            round(sum(coalesce(tokens, tokens_per_s * if(restarted, 1, least(span_s, {_LONGEST_RATE_S}))))),
            any_value(source) = 'log' FROM {fpga_seconds(scope)}"""
    )
    rollups = scope.table("fpga_rollups")
    rollup_count, rolled_requests, rolled_tokens = db.values(
        f"SELECT count(*), sum(requests), sum(tokens) FROM {rollups}"
    )
    if not readings and not rollup_count:
        return None
    ranked = db.tuples(
        f"""SELECT epoch(ts) - window_s, window_s, lat_p95, lat_n FROM {rollups}
            WHERE lat_p95 IS NOT NULL ORDER BY lat_p95 DESC, ts LIMIT 1"""
    )
    worst = next((WorstRollup(utc(start_s), *figures) for start_s, *figures in ranked), None)
    if readings and (requests or 0) > (rolled_requests or -1):
        return ServerTotals(requests, tokens, FigureSource.FPGA_LOG if is_log else FigureSource.FPGA_STATS, worst)
    return ServerTotals(rolled_requests, rolled_tokens, FigureSource.FPGA_ROLLUPS, worst)
