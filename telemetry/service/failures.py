"""When a lane failed more requests than is usual, and when it failed them all.

The share that fail is scanned against the share that fail in calm times. That usual share is capped, so a run that
fails often from start to end is one long burst. Within a burst some failures come in a row by chance, so a lane is down
only for a row that is too long for that, or that found nothing listening.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from telemetry.scan import Climb, Floats, Mask, bursts, climbs
from telemetry.service.requests import Cells
from telemetry.service.spells import FEWEST_FAILURES, Lane, Limits, Spell, State

_PRIOR_REQUESTS = 200  # at the least usual share: a short run with no failure does not prove that none is usual
_LEAST_USUAL_SHARE = 0.002
_STRAY_SHARE, _FAILING_SHARE = 0.03, 0.6  # served by a lane that is down, and failed by one that is not
_BY_CHANCE, _PRIOR_IN_A_BURST, _BEYOND_CHANCE = 0.002, 5, 25
_MOST_STRAYS = 2  # a proxy lets a trial request through now and then
_FEWEST_IF_SPARSE, _SPARSE_GAP_S = 8, 10  # nobody knows what would have become of a request between them
_LEAST_QUIET_S = 120  # after so long with no request, or ten long gaps, nobody knows whether an outage went on
_NEXT_SUCCESS_S = 10  # a success this soon after the last failure marks the end


@dataclass
class Seconds:
    """A lane's cells, with each second's taken together. Only seconds in which something was served or failed."""

    second: Floats
    served: Floats
    failed: Floats
    unconnected: Floats
    first_served_s: Floats
    last_served_s: Floats
    first_failed_s: Floats
    last_failed_s: Floats
    failed_until_s: Floats

    @classmethod
    def of(cls, cells: Cells, is_own: Mask, failed: Floats) -> "Seconds":
        own = np.flatnonzero(is_own & (cells.served + failed > 0))
        second, firsts = np.unique(cells.second[own], return_index=True)
        is_failed = failed > 0
        parts = (
            (np.add, cells.served),
            (np.add, failed),
            (np.add, cells.unconnected),
            (np.fmin, cells.first_served_s),
            (np.fmax, cells.last_served_s),
            (np.fmin, np.where(is_failed, cells.first_failed_s, math.nan)),
            (np.fmax, np.where(is_failed, cells.last_failed_s, math.nan)),
            (np.fmax, np.where(is_failed & (cells.served == 0), cells.until_s, cells.last_failed_s)),
        )
        return cls(second, *(join.reduceat(values[own], firsts) if len(own) else second for join, values in parts))

    def bursts(self, usual_share: float, threshold: float) -> list[Climb]:
        if self.failed.sum() < FEWEST_FAILURES:
            return []
        found = bursts(self.failed, self.failed + self.served, usual_share, threshold)
        # A burst that begins or ends within a second leaves too few failures there for the scan to take that second.
        touches = (np.diff(self.second) == 1) & (self.failed[:-1] > 0) & (self.failed[1:] > 0)
        widened: list[Climb] = []
        for (first, stop), (later, _) in zip(found, [*found[1:], (len(self.second), 0)], strict=False):
            first -= 1 if first > (widened[-1][1] if widened else 0) and touches[first - 1] else 0
            widened.append(Climb(first, stop + 1 if stop < later and touches[stop - 1] else stop))
        return widened


def usual_share(whole: Seconds, threshold: float, limits: Limits) -> float:
    def share(is_calm: Mask) -> float:
        failed, served = whole.failed[is_calm].sum(), whole.served[is_calm].sum()
        found = (failed + _LEAST_USUAL_SHARE * _PRIOR_REQUESTS) / (failed + served + _PRIOR_REQUESTS)
        return float(min(max(found, _LEAST_USUAL_SHARE), limits.background_share))

    is_calm = np.ones(len(whole.second), bool)
    for burst in whole.bursts(share(is_calm), threshold / 2):
        is_calm[slice(*burst)] = False
    return share(is_calm)


def down_spells(seconds: Seconds, lane: Lane, found: Sequence[Climb]) -> Iterator[Spell]:
    if not found:
        return
    quiet_s = max(_LEAST_QUIET_S, 10 * float(np.percentile(np.diff(seconds.second, prepend=seconds.second[0]), 90)))
    for_failure = math.log((1 - _STRAY_SHARE) / _FAILING_SHARE)
    scores = seconds.failed * for_failure + seconds.served * math.log(_STRAY_SHARE / (1 - _FAILING_SHARE))
    for first, stop in found:
        rows = [
            slice(first + a, first + b) for a, b in climbs(scores[first:stop], (FEWEST_FAILURES - 0.5) * for_failure)
        ]
        rows = [row for row in _across_strays(seconds, rows) if seconds.failed[row].sum() >= FEWEST_FAILURES]
        for row in rows:
            if _is_said(seconds, row) or _is_beyond_chance(seconds, slice(first, stop), row, rows):
                pauses = np.flatnonzero(seconds.second[row][1:] - seconds.failed_until_s[row][:-1] > quiet_s) + 1
                for part in np.split(np.arange(row.start, row.stop), pauses):
                    if spell := _down(seconds, lane, int(part[0]), int(part[-1])):
                        yield spell


def _is_said(seconds: Seconds, row: slice) -> bool:
    return bool(2 * seconds.unconnected[row].sum() > seconds.failed[row].sum())


def _across_strays(seconds: Seconds, rows: list[slice]) -> list[slice]:
    joined = rows[:1]
    for row in rows[1:]:
        both = slice(joined[-1].start, row.stop)
        is_few = _is_said(seconds, both) and seconds.served[joined[-1].stop : row.start].sum() <= _MOST_STRAYS
        if is_few or seconds.served[both].sum() <= 3 * _STRAY_SHARE * seconds.failed[both].sum():
            joined[-1] = both
        else:
            joined.append(row)
    return joined


def _is_beyond_chance(seconds: Seconds, burst: slice, row: slice, rows: Sequence[slice]) -> bool:
    """At the share that the rest of the burst failed, leaving out the rows that are plainly outages too."""
    apart = [other for other in rows if other == row or seconds.failed[other].sum() >= _BEYOND_CHANCE]
    rest_failed, rest_served = (
        counts[burst].sum() - sum(counts[other].sum() for other in apart) for counts in (seconds.failed, seconds.served)
    )
    if not rest_failed:
        return True
    share = rest_failed / (rest_failed + rest_served + _PRIOR_IN_A_BURST)
    failed, served = seconds.failed[row].sum(), seconds.served[row].sum()
    own_share = failed / (failed + served)
    surprise = failed * math.log(own_share / share) + (served and served * math.log((1 - own_share) / (1 - share)))
    return bool(own_share > share and surprise >= math.log((seconds.failed + seconds.served)[burst].sum() / _BY_CHANCE))


def _down(seconds: Seconds, lane: Lane, first: int, last: int) -> Spell | None:
    """From its first failure after a success, to the next success if that came soon."""
    failed = seconds.failed[first : last + 1].sum()
    if first and seconds.last_failed_s[first - 1] > seconds.last_served_s[first - 1] >= seconds.second[first] - 1:
        first -= 1
    start_s = float(np.fmax(seconds.first_failed_s[first], seconds.last_served_s[first]))
    is_last = last + 1 == len(seconds.second)
    if not is_last and seconds.first_failed_s[last + 1] < seconds.first_served_s[last + 1] <= seconds.second[last] + 2:
        last += 1
    last_s = float(np.fmin(seconds.last_failed_s[last], seconds.first_served_s[last]))
    is_sparse = failed < _FEWEST_IF_SPARSE and (last_s - start_s) / max(failed - 1, 1) > _SPARSE_GAP_S
    if failed < FEWEST_FAILURES or is_sparse or not last_s >= start_s:
        return None
    before_s, after_s = seconds.last_served_s[: first + 1], seconds.first_served_s[last:]
    served_before_s = float(before_s[before_s <= start_s][-1:].max(initial=-math.inf))
    served_after_s = float(after_s[after_s >= last_s][:1].min(initial=math.inf))
    until_s = max(last_s, float(np.nanmax(seconds.failed_until_s[first : last + 1])))
    end_s = served_after_s if served_after_s <= until_s + _NEXT_SUCCESS_S else until_s
    unseen_s = sum(gap_s for gap_s in (start_s - served_before_s, served_after_s - end_s) if math.isfinite(gap_s))
    return Spell(
        state=State.DOWN,
        lane=lane,
        start_s=start_s,
        end_s=end_s,
        is_over=math.isfinite(served_after_s),
        doubt_s=(end_s - last_s, unseen_s),
    )
