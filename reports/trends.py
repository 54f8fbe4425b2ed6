"""Tonight against earlier nights. Pure.

A night is `{"values": {metric: number}, "baseline": bool, "reset": bool}`. Only nights that passed enter the
baseline, so a regression is reported every night until it is mended or accepted.
"""

import itertools
import math
import statistics
from collections.abc import Sequence

from reports.comparison import MIN_ERROR_CHANGE, RARE, SHARES
from reports.statistics import t_quantile
from telemetry.store.db import Row

MIN_CHANGE = 0.10
RECENT_NIGHTS, REMEMBERED_NIGHTS = 14, 90
YOUNG_NIGHTS, YOUNG_LIMIT = 5, 0.30  # too few nights to know their noise
_ANCHOR_NIGHTS, _CREEP_NIGHTS = 5, 3
_CONFIDENCE = 0.998  # each of several metrics, every night
_MORE_IS_BETTER = ("output_tokens_per_s", "ceiling", "valid_tool_calls", "expected_tool")


def baseline_of(history: Sequence[Row]) -> list[Row]:
    """`history` is oldest first."""
    since = max((index for index, night in enumerate(history) if night["reset"]), default=0)
    return [night for night in history[since:] if night["baseline"]][-REMEMBERED_NIGHTS:]


def judge_night(values: dict[str, float], history: Sequence[Row], min_change: float = MIN_CHANGE) -> list[Row]:
    baseline = baseline_of(history)
    earlier = {
        metric: [night["values"][metric] for night in baseline if metric in night["values"]] for metric in values
    }
    return [_judge(metric, value, earlier[metric], min_change) for metric, value in values.items() if earlier[metric]]


def _judge(metric: str, value: float, earlier: list[float], min_change: float) -> Row:
    is_share = metric in SHARES
    *nights, tonight = (x if is_share else math.log(max(x, 1e-3)) for x in (*earlier, value))
    least = (MIN_ERROR_CHANGE if metric in RARE else min_change) if is_share else math.log1p(min_change)
    recent, sign = nights[-RECENT_NIGHTS:], -1 if metric in _MORE_IS_BETTER else 1
    if len(recent) < YOUNG_NIGHTS:
        young = 2 * least if is_share else math.log1p(YOUNG_LIMIT)
        noise, limit = 0.0, max(least, young, 2 * (max(recent) - min(recent)))
    else:
        # From night-to-night steps, which a slow creep does not inflate.
        steps = [b - a for a, b in itertools.pairwise(recent)]
        noise = statistics.stdev(steps) / math.sqrt(2) * t_quantile(_CONFIDENCE, max(4, 0.7 * len(steps)))
        limit = max(least, noise * math.sqrt(1 + 1.57 / len(recent)))
    against, verdict = statistics.median(recent), "same"
    if abs(tonight - against) > limit:
        verdict = "worse" if sign * (tonight - against) > 0 else "better"
    elif len(nights) >= _ANCHOR_NIGHTS + _CREEP_NIGHTS:
        anchor = statistics.median(nights[:_ANCHOR_NIGHTS])
        lately = statistics.median([*nights[1 - _CREEP_NIGHTS :], tonight])
        if min(sign * (lately - anchor), sign * (tonight - anchor)) > max(least, noise):
            against, verdict = anchor, "creeping"
    undo = float if is_share else math.expm1
    return {
        "metric": metric,
        "value": value,
        "baseline": against if is_share else math.exp(against),
        "change": undo(tonight - against),
        "limit": undo(limit),
        "nights": len(recent),
        "verdict": verdict,
    }
