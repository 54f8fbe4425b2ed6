"""What is usual for a server, even when an incident takes up most of the time, and the baseline around a span."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from reports.analysis.diagnosis.findings import Spanning
from reports.analysis.diagnosis.traffic import Traffic
from telemetry.scan import Floats, Indexes, Mask, deviation, median

LOG_2 = math.log(2)  # a doubling, which is the fault that scores are tuned to
_NEIGHBOURS = 2  # on each side, of a running median
_FEWEST_IN_AN_OPENING = 20  # requests
_CLEARLY_FASTER = math.log(1.4)
_TIME_BLOCKS = 24
# The usual load for a time of day is that of the two hours on either side, in blocks of a quarter of an hour.
_RHYTHM_BLOCK_S = 900
_RHYTHM_REACH_BLOCKS = 8
_BASELINE_REQUESTS = 1000  # on each side of a span


def running_median(values: Floats, neighbours: int = _NEIGHBOURS) -> Floats:
    """For each value, the median of its neighbours. A step keeps its place, and one or two outliers go."""
    if not len(values):
        return values
    windows = sliding_window_view(np.pad(values, neighbours, mode="reflect"), 2 * neighbours + 1)
    medians: Floats = np.median(windows, axis=1)
    return medians


def of_neighbours(values: Floats, unknown: float) -> Floats:
    """For each row, the median of the known values around it.

    A row with no value takes the greater of the medians on either side. A server that gets slow enough finishes
    nothing, and has not got faster by that.
    """
    if not len(known := np.flatnonzero(~np.isnan(values))):
        return np.full(len(values), unknown)
    medians, rows = np.pad(running_median(values[known]), 1, mode="edge"), np.arange(len(values))
    before, after = medians[np.searchsorted(known, rows, "right")], medians[np.searchsorted(known, rows) + 1]
    return np.where(before > after, before, after)


def usual_level(logs: Floats) -> float:
    """The median, or that of the first requests if they were clearly faster, since they show what the server can do.

    They are set against the last requests too, since a creep draws the median part of the way up with it.
    """
    if not len(logs := logs[~np.isnan(logs)]):
        return 0
    level, count = median(logs), _FEWEST_IN_AN_OPENING
    to_beat = min(level, max(level, median(logs[3 * len(logs) // 4 :])) - _CLEARLY_FASTER)
    while count < len(logs):
        opening = logs[:count]
        if (at_worst := median(opening) + 3 * deviation(opening) / math.sqrt(count)) < to_beat:
            level, to_beat = median(opening), at_worst
        count *= 2
    return level


def usual_crowding(sent_s: Floats, logs: Floats, is_ramped: bool) -> Floats:
    """For each request, the log of how much the usual load slows it.

    This is the median over blocks of time and not over requests, since an overload brings most of the requests. It
    follows a quiet start or a busy afternoon by up to a doubling, so that these do not look like incidents.
    """
    is_known = ~np.isnan(logs)
    known_s, known = sent_s[is_known], logs[is_known]
    edges = np.searchsorted(known_s, np.linspace(known_s[0], known_s[-1], _TIME_BLOCKS + 1)[1:-1])
    level = median(np.array([median(block) for block in np.split(known, edges)]))
    level = min(level, median(known[: max(_FEWEST_IN_AN_OPENING, edges[_TIME_BLOCKS // 5])]) + LOG_2)
    if not is_ramped:  # our own users start one by one, so their first requests meet less than the usual load
        level = min(level, usual_level(known) + LOG_2)
    numbers, firsts = np.unique((known_s - known_s[0]) // _RHYTHM_BLOCK_S, return_index=True)
    if numbers[-1] < 2 * _RHYTHM_REACH_BLOCKS:
        return np.full(len(logs), level)
    levels = np.array([np.median(part) for part in np.split(known, firsts[1:])])
    near = [np.median(levels[np.abs(numbers - number) <= _RHYTHM_REACH_BLOCKS]) for number in numbers]
    crowding: Floats = np.interp(
        (sent_s - known_s[0]) // _RHYTHM_BLOCK_S, numbers, np.clip(near, level - LOG_2, level + LOG_2)
    )
    return crowding


@dataclass
class Baseline:
    """Requests that a span is compared with, among which no harm is suspected."""

    rows: Indexes
    gaps_s: Floats  # from each to the request after it
    spans_s: list[tuple[float, float]]

    @property
    def length_s(self) -> float:
        return float(self.gaps_s.sum())

    @classmethod
    def of(cls, traffic: Traffic, rows: Indexes) -> "Baseline":
        runs = np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1) if len(rows) else []
        spans_s = [(float(traffic.sent_s[run[0]]), float(traffic.sent_s[run[-1] + 1])) for run in runs]
        return cls(rows, traffic.sent_s[rows + 1] - traffic.sent_s[rows], spans_s)


def unharmed_rows(traffic: Traffic, harms: Iterable[Spanning]) -> Indexes:
    is_unharmed: Mask = ~traffic.is_earlier
    starts_s, ends_s = np.array([(harm.start_s, harm.end_s) for harm in harms]).reshape(-1, 2).T
    firsts, stops = np.searchsorted(traffic.sent_s, starts_s), np.searchsorted(traffic.sent_s, ends_s, "right")
    for first, stop in np.column_stack((firsts, stops)).tolist():
        is_unharmed[first:stop] = False
    return np.flatnonzero(is_unharmed[:-1])


def nearest(unharmed: Indexes, rows: Indexes) -> Indexes:
    """Those just before and just after the first of `rows`."""
    place = np.searchsorted(unharmed, rows[0]) if len(rows) else 0
    return unharmed[max(0, place - _BASELINE_REQUESTS) : place + _BASELINE_REQUESTS]


def farthest(unharmed: Indexes, rows: Indexes) -> Indexes:
    """The third of them that lie farthest from `rows`."""
    distances = np.abs(unharmed - median(rows.astype(float)))
    return np.sort(unharmed[np.argsort(-distances)[: min(len(unharmed) // 3, 2 * _BASELINE_REQUESTS)]])
