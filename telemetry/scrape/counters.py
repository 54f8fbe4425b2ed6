"""What a replica's counters mean from one reading to the next: growth, a restart, or a URL that is really a proxy.

One process keeps its start time, and its counters never fall. So a new start time, or a fall, is a restart. A start
time that goes back, or counters that keep falling with no restart to explain them, show several processes behind one
URL.

The scraper and the live views have no store, so each rule is here twice: in Python, then as SQL. Property tests hold
each pair equal.
"""

import math
from collections.abc import Sequence

from telemetry.records import Sample
from telemetry.signals import COUNTERS, PROCESS_STARTED, Signal

SAME_START_S = 2  # some exporters' start time wobbles with the clock
GAP_S = 5.0  # readings further apart than this have no rate between them
# A mean may span a longer gap. llama.cpp's /metrics waits while a prompt is computed, which is part of its work.
MEAN_GAP_S = 3600.0
PROXY_FALLS = 3  # this many falls of a counter, with no restart to explain them, show a proxy
_INTERVALS_IN_A_GAP = 2.5  # one reading may be missed


def gap_s(interval_s: float | None) -> float:
    """How far apart two readings may be with no gap between them, from a source that takes one this often."""
    return max(GAP_S, _INTERVALS_IN_A_GAP * (interval_s or 0))


def is_reading(sample: Sample) -> bool:
    """Whether it is a replica's, and the scrape worked."""
    return sample.running is not None or sample.output_tokens_total is not None


IS_READING_SQL = "(running IS NOT NULL OR output_tokens_total IS NOT NULL)"
_IN_ORDER_SQL = "PARTITION BY run_id, replica ORDER BY ts"
_SPAN_S_SQL = "(epoch_us(ts) - epoch_us(lag(ts) OVER w)) / 1e6"  # subtracting times with a zone is slow


def _change(signal: Signal, earlier: Sample, later: Sample) -> float | None:
    before, after = signal.read(earlier), signal.read(later)
    return None if before is None or after is None else after - before


def has_restarted(earlier: Sample, later: Sample) -> bool:
    has_new_start = abs(_change(PROCESS_STARTED, earlier, later) or 0) > SAME_START_S
    changes = (_change(counter, earlier, later) for counter in COUNTERS if not counter.can_fall)
    return has_new_start or any((change or 0) < 0 for change in changes)


def growth(counter: Signal, earlier: Sample, later: Sample, least_gap_s: float = GAP_S) -> float | None:
    """From one reading to the next. It is unknown across a restart or a gap."""
    is_gap = later.ts - earlier.ts > max(least_gap_s, gap_s(later.interval_s))
    return None if is_gap or has_restarted(earlier, later) else _change(counter, earlier, later)


def has_new_start_sql(window: str) -> str:
    return f"coalesce(abs(process_started_s - lag(process_started_s) OVER {window}) > {SAME_START_S}, false)"


def growth_sql(samples: str, least_gap_s: float = GAP_S, counters: Sequence[Signal] = COUNTERS) -> str:
    """Each reading, with `restarted`, the `span_s` since the last, and each counter's `growth_column`."""
    changes = ", ".join(f"{counter.sql} - lag({counter.sql}) OVER w AS {counter.growth_column}" for counter in counters)
    columns = [counter.growth_column for counter in counters]
    falls = [f"coalesce({counter.growth_column} < 0, false)" for counter in counters if not counter.can_fall]
    is_gap = f"span_s > greatest({least_gap_s}, {_INTERVALS_IN_A_GAP} * interval_s)"
    known = ", ".join(f"if(restarted OR {is_gap}, NULL, {column}) AS {column}" for column in (*columns, "span_s"))
    return f"""SELECT * REPLACE ({known}) FROM (
        SELECT *, {" OR ".join(["has_new_start", *falls])} AS restarted FROM (
            SELECT *, {_SPAN_S_SQL} AS span_s, {has_new_start_sql("w")} AS has_new_start, {changes}
            FROM {samples} WHERE {IS_READING_SQL} WINDOW w AS ({_IN_ORDER_SQL})))"""


class ProxyDetector:
    """Follows one URL's samples, failed ones included: a fall counts only from the sample just before."""

    def __init__(self) -> None:
        self.is_proxy = False
        self._last = Sample(-math.inf, "")
        self._latest_start_s: float | None = None
        self._falls = 0

    def observe(self, sample: Sample) -> None:
        started_s = sample.process_started_s if is_reading(sample) else None
        moved_s = 0.0  # from the latest start time so far
        if started_s is not None:
            latest_s = started_s if self._latest_start_s is None else self._latest_start_s
            moved_s = started_s - latest_s
            self._latest_start_s = max(latest_s, started_s)
        # llama.cpp has no start time, and replicas may start together, so the falls are needed too.
        has_fallen = 0 < (sample.output_tokens_total or 0) < (self._last.output_tokens_total or 0)
        if has_fallen and moved_s <= SAME_START_S and sample.ts - self._last.ts <= GAP_S:
            self._falls += 1
        self._last = sample
        self.is_proxy |= moved_s < -SAME_START_S or self._falls >= PROXY_FALLS


def proxies_sql(samples: str) -> str:
    """Each `replica` that a ProxyDetector would find."""
    return f"""SELECT DISTINCT replica FROM (
            SELECT run_id, replica, {_SPAN_S_SQL} AS span_s,
                output_tokens_total > 0 AND output_tokens_total < lag(output_tokens_total) OVER w AS has_fallen,
                coalesce(started_s - max(started_s) OVER (w ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING), 0)
                    AS moved_s
            FROM (SELECT *, if({IS_READING_SQL}, process_started_s, NULL) AS started_s FROM {samples})
            WINDOW w AS ({_IN_ORDER_SQL}))
        GROUP BY run_id, replica
        HAVING bool_or(moved_s < -{SAME_START_S})
            OR count(*) FILTER (has_fallen AND moved_s <= {SAME_START_S} AND span_s <= {GAP_S}) >= {PROXY_FALLS}"""
