"""What is usual for a server, when an incident may take up most of the time; and the calm time around a span."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from reports.analysis.diagnosis.traffic import Traffic
from telemetry.scan import Floats, Indexes, Mask, deviation, median

DOUBLE = math.log(2)  # the fault that scores are tuned to
_BLOCK = 8
_FEWEST_IN_AN_OPENING, _CLEARLY_FASTER = 20, math.log(1.4)
_TIME_BLOCKS = 24
_RHYTHM_BLOCK_S, _RHYTHM_REACH_BLOCKS = 900, 8  # the time of day is the two hours on either side
_CALM_TIMES, _FEWEST_CALM, _MOST_CALM = 8, 300, 4000  # requests on each side of a span


def block_medians(values: Floats) -> Floats:
    """For each value, the median of its block of neighbours. The last block takes in what is left over."""
    whole = max(len(values) // _BLOCK - 1, 0) * _BLOCK
    medians = np.repeat(np.median(values[:whole].reshape(-1, _BLOCK), axis=1), _BLOCK)
    return np.append(medians, np.full(len(values) - whole, median(values[whole:])))


def usual_level(logs: Floats) -> float:
    """The median, unless the server was clearly faster at first. What it once did is what it can do."""
    logs = logs[~np.isnan(logs)]
    level, count = median(logs) if len(logs) else 0, _FEWEST_IN_AN_OPENING
    to_beat = level - _CLEARLY_FASTER
    while count < len(logs):
        opening = logs[:count]
        if (at_worst := median(opening) + 3 * deviation(opening) / math.sqrt(count)) < to_beat:
            level, to_beat = median(opening), at_worst
        count *= 2
    return level


def usual_crowding(sent_s: Floats, logs: Floats) -> Floats:
    """For each request. It is the median by time, since an overload brings most of the requests.

    A quiet start does not make the rest an incident, and nor does a busy afternoon, unless it is over twice as slow.
    """
    is_known = ~np.isnan(logs)
    known_s, known = sent_s[is_known], logs[is_known]
    edges = np.searchsorted(known_s, np.linspace(known_s[0], known_s[-1], _TIME_BLOCKS + 1)[1:-1])
    level = median(np.array([median(block) for block in np.split(known, edges)]))
    level = min(level, median(known[: max(_FEWEST_IN_AN_OPENING, edges[_TIME_BLOCKS // 5])]) + DOUBLE)
    numbers, firsts = np.unique((known_s - known_s[0]) // _RHYTHM_BLOCK_S, return_index=True)
    if numbers[-1] < 2 * _RHYTHM_REACH_BLOCKS:
        return np.full(len(logs), level)
    levels = np.array([np.median(part) for part in np.split(known, firsts[1:])])
    near = [np.median(levels[np.abs(numbers - number) <= _RHYTHM_REACH_BLOCKS]) for number in numbers]
    crowding: Floats = np.interp(
        (sent_s - known_s[0]) // _RHYTHM_BLOCK_S, numbers, np.clip(near, level - DOUBLE, level + DOUBLE)
    )
    return crowding


@dataclass
class Calm:
    """Requests that a span is compared with, among which no harm is suspected."""

    rows: Indexes
    gaps_s: Floats  # from each to the request after it
    spans_s: list[tuple[float, float]]

    @property
    def length_s(self) -> float:
        return float(self.gaps_s.sum())

    @classmethod
    def of(cls, traffic: Traffic, rows: Indexes) -> "Calm":
        runs = np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1) if len(rows) else []
        spans_s = [(float(traffic.sent_s[run[0]]), float(traffic.sent_s[run[-1] + 1])) for run in runs]
        return cls(rows, traffic.sent_s[rows + 1] - traffic.sent_s[rows], spans_s)


def calm_rows(traffic: Traffic, suspect_s: Iterable[tuple[float, float]]) -> Indexes:
    is_calm: Mask = ~traffic.is_earlier
    starts_s, ends_s = np.array(list(suspect_s)).reshape(-1, 2).T
    firsts, stops = np.searchsorted(traffic.sent_s, starts_s), np.searchsorted(traffic.sent_s, ends_s, "right")
    for first, stop in np.column_stack((firsts, stops)).tolist():
        is_calm[first:stop] = False
    return np.flatnonzero(is_calm[:-1])


def nearest(calm: Indexes, rows: Indexes) -> Indexes:
    """On either side of those rows."""
    most, place = int(np.clip(_CALM_TIMES * len(rows), _FEWEST_CALM, _MOST_CALM)), np.searchsorted(calm, rows[:1]).sum()
    return calm[max(0, place - most) : place + most]


def farthest(calm: Indexes, rows: Indexes) -> Indexes:
    return np.sort(calm[np.argsort(-np.abs(calm - median(rows.astype(float))))[: min(len(calm) // 3, _MOST_CALM)]])
