"""Counts, percentiles and throughput."""

from collections.abc import Sequence
from typing import Any

from telemetry.figures.scope import FAILED, LAST_SEEN_US, STALLED, START_US, Scope
from telemetry.records import FAILURES
from telemetry.store.db import Db, Row
from telemetry.units import iso

TIMINGS = ("ttft_ms", "latency_ms", "tpot_ms", "max_gap_ms", "wait_ms")


def percentile(expression: str, percent: float) -> str:
    """Nearest rank, as SQL. The share is a decimal literal, so that DuckDB finds the rank without rounding."""
    return f"quantile_disc({expression}, {percent / 100:.6f})"


def spreads(db: Db, columns: Sequence[str], source: str) -> dict[str, Row]:
    parts = (f"(quantile_disc({name}, [0.50, 0.95, 0.99]), max({name}), count({name})) AS {name}" for name in columns)
    return {
        name: dict(zip(("p50", "p95", "p99", "max", "count"), (*(ranks or [None] * 3), most, count), strict=True))
        for name, (ranks, most, count) in db.one(f"SELECT {', '.join(parts)} FROM {source}").items()
    }


def spread(db: Db, column: str, source: str) -> Row:
    return spreads(db, [column], source)[column]


def ratio(part: float | None, whole: float | None) -> float | None:
    return part / whole if part is not None and whole else None


def totals(db: Db, scope: Scope) -> dict[str, Any]:
    by_outcome = db.rows(f"SELECT outcome, count(*) AS n FROM {scope.requests} GROUP BY ALL ORDER BY n DESC, outcome")
    outcomes = {row["outcome"]: row["n"] for row in by_outcome}
    sums = db.one(
        f"""SELECT sum(output_tokens) AS output, sum(prompt_tokens) AS prompt, count_if(tokens_estimated) AS estimated,
            count(*) FILTER ({STALLED}) AS stalled,
            min({START_US}) AS first_us, max({START_US}) AS last_us, max({LAST_SEEN_US}) AS end_us,
            sum(cached_tokens) / nullif(sum(prompt_tokens) FILTER (cached_tokens IS NOT NULL), 0) AS cached_share
            FROM {scope.requests}"""
    )
    requests, ok = sum(outcomes.values()), outcomes.get("ok", 0)
    failed = sum(outcomes.get(outcome, 0) for outcome in FAILURES)
    duration_s = (sums["end_us"] - sums["first_us"]) / 1e6 if requests else None
    sending_s = (sums["last_us"] - sums["first_us"]) / 1e6 if requests else None
    return {
        "start": iso(sums["first_us"] / 1e6) if requests else None,
        "end": iso(sums["end_us"] / 1e6) if requests else None,
        "duration_s": duration_s,
        "requests": requests,
        "outcomes": outcomes,
        "failed": failed,
        "error_share": ratio(failed, ok + failed),
        "stalled": sums["stalled"],
        "stalled_share": ratio(sums["stalled"], requests),
        "output_tokens": sums["output"],
        "prompt_tokens": sums["prompt"],
        "requests_with_estimated_tokens": sums["estimated"] or 0,
        "cached_share": sums["cached_share"],
        "sent_per_s": ratio(requests - 1, sending_s),
        "requests_per_s": ratio(ok, duration_s),
        "output_tokens_per_s": ratio(sums["output"], duration_s),
        **spreads(db, TIMINGS, f"{scope.requests} WHERE outcome = 'ok'"),
    }


def rates_within(part: Row, whole: Row) -> Row:
    """Over the whole's time, so that the parts add up to it. One request alone would otherwise have a huge rate."""
    return {
        "sent_per_s": whole["sent_per_s"] and whole["sent_per_s"] * part["requests"] / whole["requests"],
        "requests_per_s": ratio(part["outcomes"].get("ok", 0), whole["duration_s"]),
        "output_tokens_per_s": ratio(part["output_tokens"], whole["duration_s"]),
    }


def commonest_errors(db: Db, scope: Scope, limit: int = 5) -> list[Row]:
    return db.rows(
        f"""SELECT outcome, http_status, error, count(*) AS requests FROM {scope.requests} WHERE {FAILED}
            GROUP BY ALL ORDER BY requests DESC, outcome, http_status, error LIMIT {limit}"""
    )


def kinds(db: Db, scope: Scope) -> list[str]:
    return [row["kind"] for row in db.rows(f"SELECT DISTINCT kind FROM {scope.requests} ORDER BY kind") if row["kind"]]
