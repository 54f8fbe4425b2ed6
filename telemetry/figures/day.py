"""Figures of a long stretch: drift, and the FPGA server's own account where we have no rows."""

import math

from telemetry.figures.scope import START_US, Scope
from telemetry.store.db import Db, Row
from telemetry.units import iso

DRIFT_SHARE = 0.2
_FEWEST_A_THIRD = 20


def drift(db: Db, scope: Scope) -> Row | None:
    """The median latency of the first third of the time against the last third's."""
    timed = f"(SELECT {START_US} AS at_us, latency_ms FROM {scope.requests} WHERE outcome = 'ok' AND latency_ms >= 0)"
    span = db.one(f"SELECT min(at_us) AS first, max(at_us) AS last FROM {timed}")
    if span["first"] is None:
        return None
    third_us = (span["last"] - span["first"]) // 3
    early, late = (
        _median(db, f"{timed} WHERE {part}")
        for part in (f"at_us < {span['first'] + third_us}", f"at_us > {span['last'] - third_us}")
    )
    if not (early and late):
        return None
    lower, higher = sorted((early, late), key=lambda median: median["p50"])
    if higher["p50"] <= (1 + DRIFT_SHARE) * lower["p50"]:
        trend = "flat"
    else:
        trend = "unclear" if higher["least"] <= lower["most"] else "rising" if higher is late else "falling"
    return {"trend": trend, "early_p50_ms": early["p50"], "late_p50_ms": late["p50"]}


def _median(db: Db, source: str) -> Row | None:
    """With the least and the most that it could well be: two standard errors of its rank each way."""
    if (count := db.value(f"SELECT count(*) FROM {source}")) < _FEWEST_A_THIRD:
        return None
    shares = ", ".join(f"{0.5 + side / math.sqrt(count):.6f}" for side in (-1, 0, 1))
    ranks = db.value(f"SELECT quantile_disc(latency_ms, [{shares}]) FROM {source}")
    return dict(zip(("least", "p50", "most"), ranks, strict=True))


def fpga_seconds(scope: Scope) -> str:
    """The FPGA server's readings with its counters' growth. Its log is preferred to its `stats` frames."""
    counters = ("inferences", "answered", "enters", "blits", "tokens")
    changes = ", ".join(f"{name}_total - lag({name}_total) OVER w AS {name}" for name in counters)
    growth = ", ".join(f"if(restarted, {name}_total, {name}) AS {name}" for name in counters)
    samples = scope.table("fpga_samples")
    return f"""(SELECT * REPLACE ({growth}) FROM (
        SELECT *, epoch(ts - lag(ts) OVER w) AS span_s, {changes},
            coalesce(least(inferences, answered, enters) < 0
                OR uptime_s - lag(uptime_s) OVER w < greatest(0, span_s - 30), false) AS restarted
        FROM {samples} WHERE source = (SELECT min(source) FROM {samples}) WINDOW w AS (ORDER BY ts)))"""


def server_totals(db: Db, scope: Scope) -> Row | None:
    seconds = db.one(
        f"""SELECT count(span_s) AS n, sum(inferences) AS requests, any_value(source) AS source,
            round(sum(coalesce(tokens, tokens_per_s * if(restarted, 1, least(span_s, 2))))) AS tokens
            FROM {fpga_seconds(scope)}"""
    )
    rollups = scope.table("fpga_rollups")
    rolled = db.one(f"SELECT count(*) AS n, sum(requests) AS requests, sum(tokens) AS tokens FROM {rollups}")
    if not seconds["n"] and not rolled["n"]:
        return None
    worst = db.first(
        f"""SELECT epoch(ts) - window_s AS start, window_s, lat_p95 AS p95_ms, lat_n AS requests FROM {rollups}
            WHERE lat_p95 IS NOT NULL ORDER BY lat_p95 DESC, ts LIMIT 1"""
    )
    sources = {
        "log": "its per-second log; tokens are summed from its rates",
        "stats": "between its first and last stats frames",
    }
    fuller = seconds if seconds["n"] and (seconds["requests"] or 0) > (rolled["requests"] or -1) else rolled
    return {
        "requests": fuller["requests"],
        "tokens": fuller["tokens"],
        "source": sources[seconds["source"]] if fuller is seconds else "its rollups, which lose a window at a restart",
        "worst_rollup": worst and worst | {"start": iso(worst["start"])},
    }
