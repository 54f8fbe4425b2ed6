"""When a lane failed more requests than is usual, and when it failed them all.

1. The usual share of failures is estimated from the seconds outside any burst. It is capped, so a run that fails often
   from start to end is one long burst.
2. A CUSUM (`telemetry/scan.py`) finds the bursts, in which the share is well above the usual one.
3. Within each burst, a second CUSUM finds the streaks, in which nearly every request failed.
4. Some failures of a burst come in a row by chance. So the lane was down only in a streak that is too long for that,
   or in which most requests found nothing listening.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from telemetry.scan import Excursion, Floats, Mask, bursts, excursions
from telemetry.service.requests import Cells
from telemetry.service.spells import FEWEST_FAILURES, Lane, Limits, Spell, State

_LEAST_USUAL_SHARE = 0.002
# A short run with no failure does not prove that none is usual, so this many requests at the least share are added.
_PRIOR_REQUESTS = 200
# The search for streaks weighs a lane that is down against one that is only failing often.
_SERVED_SHARE_WHILE_DOWN = 0.03
_FAILED_SHARE_WHILE_UP = 0.6
_FALSE_STREAK_CHANCE = 0.002  # for each burst
_PRIOR_SUCCESSES_IN_A_BURST = 5  # so that a few failures do not make the burst's share of failures 100%
_CERTAIN_OUTAGE_FAILURES = 25  # a streak of this many is an outage, and says nothing of the rest of its burst
_MOST_STRAY_SUCCESSES = 2  # a proxy lets a trial request through now and then
# Fewer failures than this, and further apart, are no outage: a request between them might have been served.
_FEWEST_IF_SPARSE = 8
_SPARSE_GAP_S = 10
_LEAST_QUIET_S = 120  # after so long with no request, or ten long gaps, nobody knows whether an outage went on
_NEXT_SUCCESS_S = 10  # a success this soon after the last failure marks the end


@dataclass
class LaneSeconds:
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
    def of(cls, cells: Cells, is_own: Mask, failed: Floats) -> "LaneSeconds":
        own = np.flatnonzero(is_own & (cells.served + failed > 0))
        second, firsts = np.unique(cells.second[own], return_index=True)
        is_failed = failed > 0
        # For each field after `second`, in order: how the cells of one second are combined, and their values.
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

    def bursts(self, usual_share: float, threshold: float) -> list[Excursion]:
        if self.failed.sum() < FEWEST_FAILURES:
            return []
        found = bursts(self.failed, self.failed + self.served, usual_share, threshold)
        # A burst that begins or ends within a second leaves too few failures there for the scan to take that second.
        touches = (np.diff(self.second) == 1) & (self.failed[:-1] > 0) & (self.failed[1:] > 0)
        widened: list[Excursion] = []
        for (first, stop), (next_first, _) in zip(found, [*found[1:], (len(self.second), 0)], strict=False):
            previous_stop = widened[-1].stop if widened else 0
            if first > previous_stop and touches[first - 1]:
                first -= 1
            if stop < next_first and touches[stop - 1]:
                stop += 1
            widened.append(Excursion(first, stop))
        return widened


def usual_share(whole: LaneSeconds, threshold: float, limits: Limits) -> float:
    """The share of requests that fail outside bursts."""

    def share(is_calm: Mask) -> float:
        failed, served = whole.failed[is_calm].sum(), whole.served[is_calm].sum()
        found = (failed + _LEAST_USUAL_SHARE * _PRIOR_REQUESTS) / (failed + served + _PRIOR_REQUESTS)
        return float(min(max(found, _LEAST_USUAL_SHARE), limits.background_share))

    is_calm = np.ones(len(whole.second), bool)
    for burst in whole.bursts(share(is_calm), threshold / 2):
        is_calm[slice(*burst)] = False
    return share(is_calm)


def down_spells(seconds: LaneSeconds, lane: Lane, failure_bursts: Sequence[Excursion]) -> Iterator[Spell]:
    if not failure_bursts:
        return
    long_gap_s = float(np.percentile(np.diff(seconds.second, prepend=seconds.second[0]), 90))
    quiet_s = max(_LEAST_QUIET_S, 10 * long_gap_s)
    # Each score is the log of how much likelier that outcome is while the lane is down.
    failure_score = math.log((1 - _SERVED_SHARE_WHILE_DOWN) / _FAILED_SHARE_WHILE_UP)
    success_score = math.log(_SERVED_SHARE_WHILE_DOWN / (1 - _FAILED_SHARE_WHILE_UP))
    scores = seconds.failed * failure_score + seconds.served * success_score
    threshold = (FEWEST_FAILURES - 0.5) * failure_score
    for first, stop in failure_bursts:
        burst = slice(first, stop)
        streaks = [
            slice(first + excursion.first, first + excursion.stop) for excursion in excursions(scores[burst], threshold)
        ]
        streaks = _joined_across_stray_successes(seconds, streaks)
        streaks = [streak for streak in streaks if seconds.failed[streak].sum() >= FEWEST_FAILURES]
        for streak in streaks:
            if _is_mostly_unconnected(seconds, streak) or _is_beyond_chance(seconds, burst, streak, streaks):
                gaps_s = seconds.second[streak][1:] - seconds.failed_until_s[streak][:-1]
                for part in np.split(np.arange(streak.start, streak.stop), np.flatnonzero(gaps_s > quiet_s) + 1):
                    if spell := _down(seconds, lane, int(part[0]), int(part[-1])):
                        yield spell


def _is_mostly_unconnected(seconds: LaneSeconds, streak: slice) -> bool:
    return bool(2 * seconds.unconnected[streak].sum() > seconds.failed[streak].sum())


def _joined_across_stray_successes(seconds: LaneSeconds, streaks: list[slice]) -> list[slice]:
    joined = streaks[:1]
    for streak in streaks[1:]:
        both = slice(joined[-1].start, streak.stop)
        served_between = seconds.served[joined[-1].stop : streak.start].sum()
        are_trial_requests = _is_mostly_unconnected(seconds, both) and served_between <= _MOST_STRAY_SUCCESSES
        most_served = 3 * _SERVED_SHARE_WHILE_DOWN * seconds.failed[both].sum()
        if are_trial_requests or seconds.served[both].sum() <= most_served:
            joined[-1] = both
        else:
            joined.append(streak)
    return joined


def _is_beyond_chance(seconds: LaneSeconds, burst: slice, streak: slice, streaks: Sequence[slice]) -> bool:
    """Whether the streak is too unlikely at the share of failures in the rest of its burst.

    Other streaks that are plainly outages are left out of that share.
    """
    left_out = [one for one in streaks if one == streak or seconds.failed[one].sum() >= _CERTAIN_OUTAGE_FAILURES]
    rest_failed = seconds.failed[burst].sum() - sum(seconds.failed[one].sum() for one in left_out)
    rest_served = seconds.served[burst].sum() - sum(seconds.served[one].sum() for one in left_out)
    if not rest_failed:
        return True
    rest_share = rest_failed / (rest_failed + rest_served + _PRIOR_SUCCESSES_IN_A_BURST)
    failed, served = seconds.failed[streak].sum(), seconds.served[streak].sum()
    own_share = failed / (failed + served)
    log_likelihood_ratio = failed * math.log(own_share / rest_share)
    if served:
        log_likelihood_ratio += served * math.log((1 - own_share) / (1 - rest_share))
    requests = (seconds.failed + seconds.served)[burst].sum()
    return bool(own_share > rest_share and log_likelihood_ratio >= math.log(requests / _FALSE_STREAK_CHANCE))


def _down(seconds: LaneSeconds, lane: Lane, first: int, last: int) -> Spell | None:
    """The spell runs from the first failure after a success, to the next success if that came soon.

    It may begin in the second before `first`, or end in the one after `last`, where those hold successes too. A time is
    NaN where a second has no such request, and any comparison with it is false.
    """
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
