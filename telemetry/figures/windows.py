"""The worst 30-second windows, exactly, among those that start on every whole second.

A window's contents change only when a second that holds requests enters or leaves it, so only those starts
are looked at. Its p95 is above a limit exactly when more than 5% of its requests are, which is a count. So
the search takes the p95 of a few windows, drops by counting every window that cannot beat the best so far,
and repeats. That takes a few passes over the rows, where a percentile for every window would take thirty.
"""

from telemetry.figures.scope import FAILED, Scope, second_of
from telemetry.figures.totals import percentile
from telemetry.store.db import Db, Row
from telemetry.units import iso

WINDOW_S = 30
ENOUGH_FOR_P95 = 20
_TRIED_PER_PASS = 4


def _sliding(per_second: str, *counts: str) -> str:
    """From counts by `second` to their sums over the window at each `start`."""
    return f"""
        SELECT start, {", ".join(f"(sum(sum({c} * sign)) OVER (ORDER BY start))::BIGINT AS {c}" for c in counts)}
        FROM (SELECT *, second + if(sign = 1, 1 - {WINDOW_S}, 1) AS start
              FROM ({per_second}), (VALUES (1), (-1)) v(sign))
        GROUP BY start"""


def window_figures(db: Db, scope: Scope) -> Row:
    """The worst window of all, the worst with enough requests for a real p95, the most failed, and the busiest."""
    timed = "outcome = 'ok' AND latency_ms IS NOT NULL"
    seconds = f"""SELECT {second_of("sent_at")} AS second, count(*) AS sent, count_if({FAILED}) AS failed,
        count_if({timed}) AS n FROM {scope.requests} GROUP BY ALL"""
    db.execute(
        f"""CREATE OR REPLACE TEMP TABLE _windows AS {_sliding(seconds, "sent", "failed", "n")};
            CREATE OR REPLACE TEMP TABLE _timed AS
                SELECT {second_of("sent_at")} AS second, latency_ms FROM {scope.requests} WHERE {timed}"""
    )
    worst = _search(db, 1)
    sound = worst if worst is None or worst["requests"] >= ENOUGH_FOR_P95 else _search(db, ENOUGH_FOR_P95)
    errors = db.first(
        "SELECT start, failed, sent AS requests FROM _windows WHERE failed > 0 ORDER BY failed DESC, start LIMIT 1"
    )
    # A run shorter than a window has its rate over all its seconds.
    peak_per_s = db.value(
        f"SELECT max(sent) / least({WINDOW_S}, max(start) - min(start) + 1 - {WINDOW_S}) FROM _windows"
    )
    db.execute("DROP TABLE _timed; DROP TABLE _windows; DROP TABLE _candidates")
    rollups = f"SELECT max(requests / nullif(window_s, 0)) FROM {scope.table('fpga_rollups')}"
    return {
        "worst_window": worst,
        "worst_window_min20": sound,
        "worst_error_window": errors and errors | {"start": iso(errors["start"])},
        "peak_requests_per_s": peak_per_s or (None if scope.kind else db.value(rollups)),
    }


def _search(db: Db, fewest: int) -> Row | None:
    db.execute(
        f"CREATE OR REPLACE TEMP TABLE _candidates AS SELECT start, n, 0 AS above FROM _windows WHERE n >= {fewest}"
    )
    best: Row | None = None
    while tried := db.rows(
        f"(FROM _candidates ORDER BY above / n DESC, hash(start) LIMIT {_TRIED_PER_PASS}) "
        "UNION (FROM _candidates ORDER BY start LIMIT 1)"  # settles ties in one pass
    ):
        for window in tried:
            window["p95_ms"] = db.value(
                f"SELECT {percentile('latency_ms', 95)} FROM _timed "
                f"WHERE second >= {window['start']} AND second < {window['start'] + WINDOW_S}"
            )
        best = max(tried, key=lambda window: (window["p95_ms"], -window["start"]))
        counts = "SELECT second, count_if(latency_ms > $1) AS above, count(*) AS reaching FROM _timed "
        db.execute(
            f"""CREATE OR REPLACE TEMP TABLE _candidates AS
                SELECT c.start, n, s.above FROM _candidates c
                ASOF JOIN ({_sliding(counts + "WHERE latency_ms >= $1 GROUP BY second", "above", "reaching")}) s
                    ON c.start >= s.start
                WHERE if(c.start < $2, s.reaching, s.above) > n // 20""",
            best["p95_ms"],
            best["start"],
        )
    return best and {"start": iso(best["start"]), "p95_ms": best["p95_ms"], "requests": best["n"]}
