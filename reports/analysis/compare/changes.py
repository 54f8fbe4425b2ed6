"""How one metric changed from A to B, and how sure that is.

Each run is resampled by whole blocks of time, since neighbouring requests move together. Timings and throughput are
compared as logarithms, so that their change is a share of A; shares are compared by their difference. A change is
`same` only if the data rules out one that matters, and `unknown` if it cannot.
"""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from reports.analysis.capacity.results import Ceiling
from reports.analysis.compare.verdict import ChangeVerdict
from reports.analysis.statistics import Estimate, block_bootstrap, margin, pooled_percentile
from telemetry.figures.time_blocks import Histograms, TimeBlocks
from telemetry.metrics import (
    CEILING,
    COMPARED_PERCENTILES,
    DOWNTIME,
    LATENCY,
    MIN_CHANGE,
    OUTPUT_RATE,
    PREFILL_SPEED,
    SHARES,
    STALLED_SHARE,
    Metric,
    Unit,
)
from telemetry.service.timeline import Timeline
from telemetry.units import Quotient, pooled

T = TypeVar("T")
CONFIDENCE = 0.99  # each, so that the verdict over all of them raises under 5% false alarms
_FEWEST_BEYOND_PERCENTILE = 5  # with fewer requests above a percentile, it gets no interval
LEAST_MS = 1e-3  # so that a timing of zero has a logarithm
_LARGEST_LOG = 100  # so that an interval's edge stays a finite number


@dataclass
class Change:
    metric: Metric
    a: float | None
    b: float | None
    change: float | None = None
    interval: tuple[float, float] | None = None
    verdict: ChangeVerdict | None = ChangeVerdict.UNKNOWN  # None: it is shown, and not judged


@dataclass
class _Measured:
    value: float
    estimate: Estimate | None  # None: too little data to say how far off it may be


def changes(a: TimeBlocks, b: TimeBlocks, min_change: float, judge_throughput: bool) -> Iterator[Change]:
    for metric in (*COMPARED_PERCENTILES, PREFILL_SPEED.percentile(50)):
        if (key := metric.timing.key) in a.timings and key in b.timings:
            yield _change(metric, [_log_percentile(side.timings[key], metric.percent) for side in (a, b)], min_change)
    if (key := OUTPUT_RATE.key) in a.quotients and key in b.quotients:
        change = _change(OUTPUT_RATE, [_measure(side.quotients[key], _log_quotient) for side in (a, b)], min_change)
        yield change if judge_throughput else replace(change, verdict=None)
    for share in SHARES:
        if share.key in a.quotients and share.key in b.quotients:
            change = _change(share, [_share(side.quotients[share.key]) for side in (a, b)], min_change)
            if share.is_rare and change.verdict is ChangeVerdict.UNKNOWN:
                change = _as_a_burst(change, a.quotients[share.key], b.quotients[share.key])
            if share is not STALLED_SHARE or change.a or change.b:  # nearly always none, which is not worth a row
                yield change


def _as_a_burst(change: Change, a: Sequence[Quotient], b: Sequence[Quotient]) -> Change:
    """Failures that come in a burst make B's share look uncertain, however many they are.

    Were B like A, its blocks would vary only as A's do. So a rise that is beyond that is real.
    """
    usual = _share(a).estimate
    count = sum(block.whole for block in b)
    rise = change.change or 0
    if not (usual and change.interval and change.b) or rise < (change.metric.least_change or 0):
        return change
    binomial_error = math.sqrt(change.b * (1 - change.b) / count)
    least = rise - margin(usual, replace(usual, error=max(usual.error, binomial_error)), CONFIDENCE)
    return replace(change, interval=(least, change.interval[1]), verdict=ChangeVerdict.WORSE) if least > 0 else change


def downtime_change(a: Timeline, b: Timeline, min_change: float) -> Change:
    """Downtime is seen, not sampled. Its interval is how exactly the requests around it place its edges."""

    def bounds(timeline: Timeline) -> tuple[float, float, float]:
        down_s, doubts_s = timeline.downtime_s(), [outage.doubt_s for outage in timeline.outages]
        return down_s, down_s - sum(less for less, _ in doubts_s), down_s + sum(more for _, more in doubts_s)

    (a_s, a_low, a_high), (b_s, b_low, b_high) = bounds(a), bounds(b)
    interval = (b_low - a_high, b_high - a_low)
    return Change(DOWNTIME, a_s, b_s, b_s - a_s, interval, _verdict(DOWNTIME, b_s - a_s, interval, min_change))


def ceiling_change(a: Ceiling, b: Ceiling, min_change: float) -> Change:
    if not (a.level and b.level) or a.unit is not b.unit:
        return Change(CEILING, a.level, b.level)
    change = b.level / a.level - 1
    low, high = b.level / a.upper_bound - 1, b.upper_bound / a.level - 1
    verdict = _verdict(CEILING, change, (low, high), min_change) if change else None
    interval = (low, high) if math.isfinite(high) else None
    if a.has_unjudged_step or b.has_unjudged_step:  # such a level is only the low end of a range
        return Change(CEILING, a.level, b.level, None, interval, verdict or ChangeVerdict.UNKNOWN)
    return Change(CEILING, a.level, b.level, change, interval, verdict)


def repeated_change(metric: Metric, a: Sequence[float], b: Sequence[float], min_change: float) -> Change:
    """The change in a figure that each side measured a few times, independently."""

    def measured(values: Sequence[float]) -> _Measured:
        logs = [math.log(max(value, LEAST_MS)) for value in values]
        error = statistics.stdev(logs) / math.sqrt(len(logs)) if len(logs) > 1 else None
        mean = statistics.fmean(logs)
        return _Measured(mean, None if error is None else Estimate(mean, error, len(logs) - 1))

    return _change(metric, [measured(a), measured(b)], min_change) if a and b else Change(metric, None, None)


def overall_of_all(found: Sequence[Change]) -> ChangeVerdict:
    """The verdict on figures that all matter alike, such as a grid's cells."""
    order = (ChangeVerdict.WORSE, ChangeVerdict.BETTER, ChangeVerdict.UNKNOWN, ChangeVerdict.SAME)
    return min((change.verdict for change in found if change.verdict), key=order.index, default=ChangeVerdict.UNKNOWN)


def overall(found: Sequence[Change]) -> ChangeVerdict:
    """Any real change decides it, the worse first. `same` needs the median latency, and no doubt that matters."""
    for verdict in (ChangeVerdict.WORSE, ChangeVerdict.BETTER):
        if any(change.verdict is verdict for change in found):
            return verdict
    median = LATENCY.percentile(50)
    median_is_same = any(change.metric == median and change.verdict is ChangeVerdict.SAME for change in found)
    doubts = [change for change in found if change.verdict is ChangeVerdict.UNKNOWN and not _is_minor_doubt(change)]
    return ChangeVerdict.SAME if median_is_same and not doubts else ChangeVerdict.UNKNOWN


def _is_minor_doubt(change: Change) -> bool:
    """A tail, or a share of rare failures, is nearly always in doubt. That is let pass while its estimate is small."""
    metric = change.metric
    is_small = abs(change.change or 0) < (metric.least_change or 2 * MIN_CHANGE)
    return (metric.is_rare or metric.is_detail) and is_small


def _measure(blocks: Sequence[T], statistic: Callable[[Sequence[T]], float | None]) -> _Measured:
    value = statistic(blocks)
    assert value is not None  # a metric with no data has no blocks
    return _Measured(value, block_bootstrap(blocks, statistic))


def _log_percentile(histograms: Histograms, percent: float) -> _Measured:
    def statistic(blocks: Sequence[list[int]]) -> float | None:
        value = pooled_percentile(histograms.edges, blocks, percent)
        return None if value is None else math.log(max(value, LEAST_MS))

    measured = _measure(histograms.blocks, statistic)
    count = sum(block[-1] for block in histograms.blocks)
    beyond = count * (100 - percent) / 100
    return measured if beyond >= _FEWEST_BEYOND_PERCENTILE else replace(measured, estimate=None)


def _log_quotient(blocks: Sequence[Quotient]) -> float | None:
    value = pooled(blocks) or 0
    return math.log(value) if value > 0 else None


def _share(blocks: Sequence[Quotient]) -> _Measured:
    measured = _measure(blocks, pooled)
    if estimate := measured.estimate:
        # Blocks that all agree, such as with no failure at all, still leave the doubt of a finite count.
        count = sum(block.whole for block in blocks)
        share = (sum(block.part for block in blocks) + 0.5) / (count + 1)
        estimate.error = max(estimate.error, math.sqrt(share * (1 - share) / count))
    return measured


def _change(metric: Metric, sides: list[_Measured], min_change: float) -> Change:
    a, b = sides
    half = margin(a.estimate, b.estimate, CONFIDENCE) if a.estimate and b.estimate else None
    return change_between(metric, a.value, b.value, half, min_change)


def change_between(metric: Metric, a: float, b: float, half: float | None, min_change: float) -> Change:
    """`a` and `b` are shares, or else logarithms. `half` is half the width of their difference's interval, if known."""
    as_change, as_value = (float, float) if metric.unit is Unit.SHARE else (math.expm1, math.exp)
    difference = b - a
    found = Change(metric, round(as_value(a), 6), round(as_value(b), 6), as_change(difference))
    if half is not None:
        found.interval = (as_change(difference - half), as_change(min(difference + half, _LARGEST_LOG)))
        found.verdict = _verdict(metric, as_change(difference), found.interval, min_change)
        if metric.unit is Unit.SHARE:  # A and either edge must add up to a share
            found.interval = (max(found.interval[0], 0 - a), min(found.interval[1], 1 - a))
    return found


def _verdict(metric: Metric, change: float, interval: tuple[float, float], min_change: float) -> ChangeVerdict:
    low, high = interval
    least = metric.least_change or min_change
    if abs(change) >= least and (low > 0 or high < 0):
        return ChangeVerdict.of_real_change(metric, change)
    # Under the minimum at the estimate, and under twice the minimum at worst.
    is_small = abs(change) < least and -2 * least <= low and high <= 2 * least
    return ChangeVerdict.SAME if is_small else ChangeVerdict.UNKNOWN
