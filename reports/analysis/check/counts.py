"""Whether one side got fewer answers right than another, beyond chance.

Questions differ in how hard they are, and the sides may have had other numbers of each. So answers are compared only
within a stratum of like questions. If the sides are alike, then given a stratum's total of right answers, the suspect's
part of them is hypergeometric. The sum over strata gives an exact test, which for one stratum is Fisher's and for pairs
is the sign test.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_Z_ONE_SIDED_95 = 1.645


class Stratum(NamedTuple):
    """The counts for like questions: the suspect side's answers, and the usual ones that they are compared with."""

    asked: int
    right: int
    usual_asked: int
    usual_right: int


def chance_of_so_few(strata: Sequence[Stratum]) -> float:
    """The one-sided p-value: the chance that the suspect gets so few right, if the sides are alike."""
    chances = np.ones(1)
    for stratum in strata:
        chances = np.convolve(chances, _chances_of_each_count(stratum))
    return min(1.0, float(chances[: sum(stratum.right for stratum in strata) + 1].sum()))


def least_possible_chance(strata: Sequence[Stratum]) -> float:
    """The smallest p-value that these strata allow, which is when every wrong answer is the suspect's."""
    fewest = [max(0, s.right + s.usual_right - s.usual_asked) for s in strata]
    return math.prod(_chances_of_each_count(stratum)[own] for stratum, own in zip(strata, fewest, strict=True))


def shared_threshold(least_chances: Sequence[float], false_alarm_chance: float) -> float:
    """The p-value at which each of several tests fails. By Tarone's rule, only those that could reach it count."""
    tests = 1
    while sum(least <= false_alarm_chance / tests for least in least_chances) > tests:
        tests += 1
    return false_alarm_chance / tests


def _chances_of_each_count(stratum: Stratum) -> list[float]:
    right = stratum.right + stratum.usual_right
    ways = math.comb(stratum.asked + stratum.usual_asked, right)
    return [
        math.comb(stratum.asked, own) * math.comb(stratum.usual_asked, right - own) / ways
        for own in range(min(stratum.asked, right) + 1)
    ]


def usual_share(strata: Sequence[Stratum]) -> float:
    """What the other side would have got right of the suspect's questions."""
    return sum(s.asked * s.usual_right / s.usual_asked for s in strata) / sum(s.asked for s in strata)


def largest_likely_drop(strata: Sequence[Stratum]) -> float:
    """An upper bound, at 95% confidence, on the drop in the share that is right. This is Newcombe's method."""
    asked = sum(s.asked for s in strata)
    share, usual = sum(s.right for s in strata) / asked, usual_share(strata)
    # The usual share is weighted by the suspect's questions, so it rests on this effective number of answers.
    usual_asked = asked**2 / sum(s.asked**2 / s.usual_asked for s in strata)
    margin = math.hypot(_wilson_bound(usual, usual_asked, 1) - usual, share - _wilson_bound(share, asked, -1))
    return max(0.0, min(1.0, usual - share + margin))


def largest_likely_share(found: int, among: int) -> float:
    """An upper bound on a share, at 95% confidence. It is exact when none was found."""
    return _wilson_bound(found / among, among, 1) if found else 1 - float(0.05 ** (1 / among))


def _wilson_bound(share: float, count: float, side: int) -> float:
    """An edge of Wilson's score interval: the upper if `side` is 1, and the lower if it is -1."""
    z = _Z_ONE_SIDED_95
    spread = z * math.sqrt(max(0.0, share * (1 - share)) / count + z**2 / (4 * count**2))
    return (share + z**2 / (2 * count) + side * spread) / (1 + z**2 / count)
