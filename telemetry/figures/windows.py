"""The worst 30-second windows, exactly, among those that start on every whole second and lie within the span.

A window that hung over an edge would hold only a part of its requests, and so could be worse than any real one.

A window's contents change only when a second that holds requests enters or leaves it, so only those starts
are looked at. Its p95 is above a limit exactly when more than 5% of its requests are, which is a count. So
the search takes the p95 of a few windows, drops by counting every window that cannot beat the best so far,
and repeats. That takes a few passes over the rows, where a percentile for every window would take thirty.
"""

import math
from dataclasses import dataclass

from telemetry.figures.period import Period, period_of
from telemetry.figures.scope import Scope
from telemetry.results import ErrorWindow, LatencyWindow
from telemetry.sql import FAILED, TIMED, percentile, second_of
from telemetry.store.db import Db
from telemetry.units import ratio, utc

WINDOW_S = 30
ENOUGH_FOR_P95 = 20
_TRIED_PER_PASS = 4  # windows whose p95 is taken in each pass of the search
_TIMED = f"{TIMED} AND latency_ms IS NOT NULL"


@dataclass
class WorstWindows:
    worst_p95: LatencyWindow | None
    worst_p95_of_enough: LatencyWindow | None  # among the windows with enough requests for a real p95
    most_failed: ErrorWindow | None
    peak_requests_per_s: float | None


def _sliding(per_second: str, *counts: str, first_start_s: int = 0) -> str:
    """From counts by `second` to their sums over the window at each `start`."""
    return f"""
        SELECT start, {", ".join(f"(sum(sum({c} * sign)) OVER (ORDER BY start))::BIGINT AS {c}" for c in counts)}
        FROM (SELECT *, greatest(second + if(sign = 1, 1 - {WINDOW_S}, 1), {first_start_s}) AS start
              FROM ({per_second}), (VALUES (1), (-1)) v(sign))
        GROUP BY start"""


def _starts_s(period: Period | None) -> tuple[int, int]:
    """The first and the last second at which a window may start.

    A whole run that is shorter than a window is one window. A part of a run that is so short has none.
    """
    if period is None:
        return 0, -1
    first_s = math.ceil(period.start_s) if period.is_cut_at_start else math.floor(period.start_s)
    last_s = math.floor(period.last_send_s) + (0 if period.is_cut_at_end else 1) - WINDOW_S
    if period.is_cut_at_start or period.is_cut_at_end:
        return first_s, last_s
    return first_s, max(first_s, last_s)


def _make_windows(db: Db, scope: Scope, period: Period | None) -> None:
    first_s, last_s = _starts_s(period)
    seconds = f"""SELECT {second_of("sent_at")} AS second, count(*) AS sent, count_if({FAILED}) AS failed,
        count_if({_TIMED}) AS n FROM {scope.requests} GROUP BY ALL"""
    windows = _sliding(seconds, "sent", "failed", "n", first_start_s=first_s)
    db.execute(f"CREATE OR REPLACE TEMP TABLE _windows AS FROM ({windows}) WHERE start <= {last_s}")


def _peak_per_s(db: Db, scope: Scope, period: Period | None) -> float | None:
    """In the busiest window, or over the whole time if that is higher, as it is in a run shorter than a window."""
    if period and (requests := db.value(f"SELECT count(*) FROM {scope.requests}")):
        most_sent = db.value("SELECT max(sent) FROM _windows") or 0
        return max(most_sent / WINDOW_S, ratio(requests, period.sending_s) or 0)
    rollups = f"SELECT max(requests / nullif(window_s, 0)) FROM {scope.table('fpga_rollups')}"
    return None if scope.kind else db.value(rollups)


def peak_requests_per_s(db: Db, scope: Scope) -> float | None:
    """As in `window_figures`, without the search for the worst."""
    _make_windows(db, scope, period := period_of(db, scope))
    return _peak_per_s(db, scope, period)


def window_figures(db: Db, scope: Scope) -> WorstWindows:
    _make_windows(db, scope, period := period_of(db, scope))
    db.execute(
        f"""CREATE OR REPLACE TEMP TABLE _timed AS
            SELECT {second_of("sent_at")} AS second, latency_ms FROM {scope.requests} WHERE {_TIMED}"""
    )
    worst = _search(db, 1)
    sound = worst if worst is None or worst.requests >= ENOUGH_FOR_P95 else _search(db, ENOUGH_FOR_P95)
    most_failed = db.tuples(
        "SELECT start, failed, sent FROM _windows WHERE failed > 0 ORDER BY failed DESC, start LIMIT 1"
    )
    peak_per_s = _peak_per_s(db, scope, period)
    db.execute("DROP TABLE _timed; DROP TABLE _windows; DROP TABLE _candidates")
    return WorstWindows(
        worst_p95=worst,
        worst_p95_of_enough=sound,
        most_failed=next((ErrorWindow(utc(start_s), failed, sent) for start_s, failed, sent in most_failed), None),
        peak_requests_per_s=peak_per_s,
    )


def _p95_ms(db: Db, start_s: int) -> float:
    within = f"second >= {start_s} AND second < {start_s + WINDOW_S}"
    return float(db.value(f"SELECT {percentile('latency_ms', 95)} FROM _timed WHERE {within}"))


def _search(db: Db, fewest: int) -> LatencyWindow | None:
    db.execute(
        f"CREATE OR REPLACE TEMP TABLE _candidates AS SELECT start, n, 0 AS above FROM _windows WHERE n >= {fewest}"
    )
    best: LatencyWindow | None = None
    while tried := db.tuples(
        f"(FROM _candidates ORDER BY above / n DESC, hash(start) LIMIT {_TRIED_PER_PASS}) "
        "UNION (FROM _candidates ORDER BY start LIMIT 1)"  # settles ties in one pass
    ):
        # Among equals the earliest wins, and `max` takes the first.
        measured = [LatencyWindow(utc(start_s), _p95_ms(db, start_s), count) for start_s, count, _ in sorted(tried)]
        best = max(measured, key=lambda window: window.p95_ms)
        counts = "SELECT second, count_if(latency_ms > $1) AS above, count(*) AS reaching FROM _timed "
        db.execute(
            f"""CREATE OR REPLACE TEMP TABLE _candidates AS
                SELECT c.start, n, s.above FROM _candidates c
                ASOF JOIN ({_sliding(counts + "WHERE latency_ms >= $1 GROUP BY second", "above", "reaching")}) s
                    ON c.start >= s.start
                WHERE if(c.start < $2, s.reaching, s.above) > n // 20""",
            best.p95_ms,
            round(best.start.timestamp()),
        )
    return best
