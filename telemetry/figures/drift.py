"""Whether latency moved over a long stretch: the median of the first third of the time against the last third's."""

import math
from typing import NamedTuple

from telemetry.figures.scope import Scope
from telemetry.results import Drift, Trend
from telemetry.sql import START_US, TIMED
from telemetry.store.db import Db

DRIFT_SHARE = 0.2  # medians that differ by no more than this are flat
_FEWEST_A_THIRD = 20  # requests in each third of the time


class _Median(NamedTuple):
    """With the least and the most that it could well be: two standard errors of its rank each way."""

    least_ms: float
    p50_ms: float
    most_ms: float


def latency_drift(db: Db, scope: Scope) -> Drift | None:
    timed = f"(SELECT {START_US} AS at_us, latency_ms FROM {scope.requests} WHERE {TIMED} AND latency_ms >= 0)"
    first_us, last_us = db.values(f"SELECT min(at_us), max(at_us) FROM {timed}")
    if first_us is None:
        return None
    third_us = (last_us - first_us) // 3
    early = _median(db, f"{timed} WHERE at_us < {first_us + third_us}")
    late = _median(db, f"{timed} WHERE at_us > {last_us - third_us}")
    if not (early and late):
        return None
    lower, higher = sorted((early, late), key=lambda median: median.p50_ms)
    if higher.p50_ms <= (1 + DRIFT_SHARE) * lower.p50_ms:
        trend = Trend.FLAT
    elif higher.least_ms <= lower.most_ms:
        trend = Trend.UNCLEAR
    else:
        trend = Trend.RISING if higher is late else Trend.FALLING
    return Drift(trend, early.p50_ms, late.p50_ms)


def _median(db: Db, source: str) -> _Median | None:
    if (count := db.value(f"SELECT count(*) FROM {source}")) < _FEWEST_A_THIRD:
        return None
    shares = ", ".join(f"{0.5 + side / math.sqrt(count):.6f}" for side in (-1, 0, 1))
    return _Median(*db.value(f"SELECT quantile_disc(latency_ms, [{shares}]) FROM {source}"))
