"""Is B better or worse than A? It is `same` if the data rules out a change that matters, and `unknown` if it cannot."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from reports.statistics import Estimate, block_bootstrap, margin, pooled_percentile
from telemetry.figures.blocks import Blocks, Spreads
from telemetry.figures.outages import Outage
from telemetry.records import Run
from telemetry.store.db import Row

MIN_CHANGE = 0.05
MIN_ERROR_CHANGE = 0.01  # in the share of requests
MIN_DOWNTIME_CHANGE_S = 2.0
CONFIDENCE = 0.99  # each, so that the verdict over all of them raises under 5% false alarms
TIMINGS = [(name, percent) for name in ("latency_ms", "ttft_ms") for percent in (50, 95)]
# Each share's part, its whole, and whether more is better
SHARES = {
    "error_share": ("failed", "ended", False),
    "stalled_share": ("stalled", "sent", False),
    "valid_tool_calls": ("valid", "calls", True),
    "expected_tool": ("expected", "scored", True),
}
RARE = ("error_share", "stalled_share")  # these have MIN_ERROR_CHANGE as their minimum
# Settings that make the traffic what it is. Others, such as the target or the model, are what is being compared.
WORKLOAD = (
    "scenario", "load_model", "users", "rate", "arrivals", "prompt_tokens", "output_tokens", "mix", "stages",
    "extra_body", "trace_checksum", "speed", "copies", "steps",
)  # fmt: skip


def changes(a: Blocks, b: Blocks, min_change: float, judge_throughput: bool) -> Iterator[Row]:
    """Timings and throughput change by a share of A; shares, by their difference."""
    for name, percent in TIMINGS:
        if name in a.timings and name in b.timings:
            pair = [_percentile(side.timings[name], percent) for side in (a, b)]
            yield _change(f"{name}.p{percent}", pair, min_change, more_is_better=False, relative=True)
    if all(_total(side.sums, "tokens") for side in (a, b)):
        pair = [_estimated(side.sums, functools.partial(_log_ratio, "tokens", "seconds")) for side in (a, b)]
        change = _change("output_tokens_per_s", pair, min_change, more_is_better=True, relative=True)
        yield change if judge_throughput else change | {"verdict": None}
    for name, (part, whole, more_is_better) in SHARES.items():
        worth_a_row = name != "stalled_share" or any(_total(side.sums, part) for side in (a, b))
        if worth_a_row and all(_total(side.sums, whole) for side in (a, b)):
            pair = [_share(side.sums, part, whole) for side in (a, b)]
            yield _change(name, pair, MIN_ERROR_CHANGE if name in RARE else min_change, more_is_better, False)


def downtime_change(a: Sequence[Outage], b: Sequence[Outage]) -> Row:
    """Downtime is seen, not sampled. Its interval is how exactly the requests around it place its edges."""

    def bounds(outages: Sequence[Outage]) -> tuple[float, float]:
        least = sum(outage.last_denial_s - outage.start_s for outage in outages)
        return least, sum((outage.latest_end_s or outage.end_s) - outage.earliest_start_s for outage in outages)

    (a_low, a_high), (b_low, b_high) = bounds(a), bounds(b)
    values = [sum(outage.duration_s for outage in side) for side in (a, b)]
    interval = [b_low - a_high, b_high - a_low]
    verdict = _verdict(values[1] - values[0], interval, MIN_DOWNTIME_CHANGE_S, more_is_better=False)
    return {
        "metric": "downtime_s",
        "a": values[0],
        "b": values[1],
        "change": values[1] - values[0],
        "interval": interval,
        "verdict": verdict,
    }


def ceiling_change(a: Row, b: Row, min_change: float) -> Row:
    """A ceiling lies between its level and the first that failed."""
    row = {
        "metric": "ceiling",
        "a": a["ceiling"],
        "b": b["ceiling"],
        "change": None,
        "interval": None,
        "verdict": "unknown",
    }
    if not (a["ceiling"] and b["ceiling"]) or a["unit"] != b["unit"]:
        return row

    def top(ceiling: Row) -> float:
        above = [step[ceiling["unit"]] for step in ceiling["steps"] if step[ceiling["unit"]] > ceiling["ceiling"]]
        return math.inf if ceiling["at_least"] or not above else min(above) - (ceiling["unit"] == "users")

    change, interval = b["ceiling"] / a["ceiling"] - 1, [b["ceiling"] / top(a) - 1, top(b) / a["ceiling"] - 1]
    verdict = _verdict(change, interval, min_change, more_is_better=True) if change else None
    return row | {"change": change, "interval": interval if math.isfinite(interval[1]) else None, "verdict": verdict}


def overall(metrics: Sequence[Row]) -> str:
    """A tail, or the share of rare errors, needs far more data than a median, so doubt there does not bar `same`."""
    verdicts = {metric["metric"]: metric["verdict"] for metric in metrics}
    for found in ("worse", "better"):
        if found in verdicts.values():
            return found
    doubts = [m for m in metrics if m["verdict"] == "unknown" and not _is_minor_doubt(m)]
    return "same" if verdicts.get("latency_ms.p50") == "same" and not doubts else "unknown"


def _is_minor_doubt(metric: Row) -> bool:
    small = MIN_ERROR_CHANGE if metric["metric"] in RARE else 2 * MIN_CHANGE
    return metric["metric"].endswith(("p95", *RARE)) and abs(metric["change"] or 0) < small


def differing_settings(a: Run, b: Run) -> dict[str, list[Any]]:
    def shown(run: Run) -> dict[str, Any]:
        own = {key: getattr(run, key) for key in ("source", "target", "model", "simulated", "version")}
        return (run.settings or {}) | own | {f"tag {key}": value for key, value in (run.tags or {}).items()}

    left, right = shown(a), shown(b)
    keys = sorted((left.keys() | right.keys()) - {"name", "notes", "tag", "duration", "warmup", "timeout", "grace"})
    return {key: [left.get(key), right.get(key)] for key in keys if left.get(key) != right.get(key)}


Measured = tuple[float | None, Estimate | None]


def _estimated(blocks: Sequence[Any], statistic: Callable[[Sequence[Any]], float | None]) -> Measured:
    return statistic(blocks), block_bootstrap(blocks, statistic)


def _percentile(spreads: Spreads, percent: float) -> Measured:
    def statistic(blocks: Sequence[list[int]]) -> float | None:
        value = pooled_percentile(spreads.edges, blocks, percent)
        return None if value is None else math.log(max(value, 1e-3))

    enough = sum(block[-1] for block in spreads.blocks) * (100 - percent) >= 500  # five values beyond it
    return _estimated(spreads.blocks, statistic) if enough else (statistic(spreads.blocks), None)


def _total(sums: Sequence[Row], key: str) -> float:
    return sum(block.get(key) or 0 for block in sums)


def _log_ratio(part: str, whole: str, sums: Sequence[Row]) -> float | None:
    return math.log(_total(sums, part) / _total(sums, whole)) if _total(sums, part) > 0 else None


def _share(sums: Sequence[Row], part: str, whole: str) -> Measured:
    value, estimate = _estimated(
        sums, lambda some: _total(some, part) / _total(some, whole) if _total(some, whole) else None
    )
    if estimate:  # blocks that all agree, such as with no failure at all, still leave the doubt of a finite count
        count = _total(sums, whole)
        share = (_total(sums, part) + 0.5) / (count + 1)
        estimate.error = max(estimate.error, math.sqrt(share * (1 - share) / count))
    return value, estimate


def _change(name: str, pair: list[Measured], least: float, more_is_better: bool, relative: bool) -> Row:
    (a, a_estimate), (b, b_estimate) = pair
    assert a is not None and b is not None
    undo, unlog = (math.expm1, math.exp) if relative else (float, float)
    row: Row = {
        "metric": name,
        "a": round(unlog(a), 6),
        "b": round(unlog(b), 6),
        "change": undo(b - a),
        "interval": None,
    }
    if not (a_estimate and b_estimate):
        return row | {"verdict": "unknown"}
    half = margin(a_estimate, b_estimate, CONFIDENCE)
    interval = [undo(b - a - half), undo(min(b - a + half, 100))]
    return row | {"interval": interval, "verdict": _verdict(row["change"], interval, least, more_is_better)}


def _verdict(change: float, interval: list[float], least: float, more_is_better: bool) -> str:
    low, high = interval
    if abs(change) >= least and (low > 0 or high < 0):
        return "better" if (change > 0) == more_is_better else "worse"
    # Under the minimum at the estimate, and under twice the minimum at worst.
    return "same" if abs(change) < least and -2 * least <= low and high <= 2 * least else "unknown"
