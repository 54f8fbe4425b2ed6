"""Finding the stretches of a sequence in which something was different, at any length and beyond chance.

Each item gets a score: the log of how much likelier it is during a fault than in normal service. Scores mostly fall
then, and rise during a fault, so a fault is an excursion of their running sum from a trough to a peak. By Page's result
for CUSUM, a healthy sequence of n items has an excursion of h with a chance below n / e^h. That gives the threshold for
a wanted rate of false alarms. An excursion ends where the sum then falls as far, which is equally strong evidence that
the fault is over.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Indexes = NDArray[np.intp]
Mask = NDArray[np.bool_]

FALSE_ALARM_CHANCE = 0.002  # aimed at for each kind of search on a healthy run, however long
_FIRST_CHUNK_ITEMS = 256
_BLOCK_ITEMS = 16  # `variance_inflation` compares the means of blocks of this size
_FEWEST_BLOCKS = 4  # with fewer, the variance of their means says too little
_LUCK_SHARE = 0.05  # of a sequence: a change that lasts longer is no luck
_MAD_TO_DEVIATION = 1.4826  # a normal distribution's standard deviation over its median absolute deviation
_FAULT_SHARES = (0.2, 0.6)  # looked for besides three times the usual share
_LEAST_FAULT_SHARE = 0.05


class Excursion(NamedTuple):
    """The items from `first` up to, and not including, `stop`."""

    first: int
    stop: int


def threshold_for(chances: float) -> float:
    """The height of excursion that keeps to `FALSE_ALARM_CHANCE`, in a search with so many places for one to begin."""
    return math.log(max(chances, 1) / FALSE_ALARM_CHANCE)


def excursions(scores: Floats, threshold: float) -> list[Excursion]:
    heights = np.concatenate(([0.0], np.cumsum(scores)))
    depths, found, at = -heights, list[Excursion](), 0
    while True:
        trough, has_risen = _next_turn(heights, at, threshold)
        if not has_risen:
            return found
        at, _ = _next_turn(depths, trough, threshold)
        found.append(Excursion(trough, at))


def _next_turn(heights: Floats, start: int, threshold: float) -> tuple[int, bool]:
    """The lowest point from `start` before the heights rise by `threshold`, and whether they ever do."""
    length = _FIRST_CHUNK_ITEMS
    while True:  # in growing chunks, so that many turns do not each cost a pass over all that follows
        chunk = heights[start : start + length]
        risen = np.flatnonzero(chunk - np.minimum.accumulate(chunk) >= threshold)
        if len(risen) or start + length >= len(heights):
            before_rise = chunk[: risen[0]] if len(risen) else chunk
            return start + int(np.argmin(before_rise)), bool(len(risen))
        length *= 4


def bursts(hits: Floats, trials: Floats, usual_share: float, threshold: float) -> list[Excursion]:
    """Where a share of hits stands above the usual one. The sharpest outline of each burst is kept."""
    found: list[tuple[float, Excursion]] = []
    for share in {max(3 * usual_share, _LEAST_FAULT_SHARE), *_FAULT_SHARES}:
        if usual_share < share < 1:
            scores = hits * math.log(share / usual_share) + (trials - hits) * math.log((1 - share) / (1 - usual_share))
            found += [
                (float(scores[slice(*excursion)].sum()), excursion) for excursion in excursions(scores, threshold)
            ]
    taken, kept = np.zeros(len(hits), bool), []
    for score, excursion in sorted(found, reverse=True):
        # The usual share is only an estimate, so a small excess over it needs more evidence.
        is_small = hits[slice(*excursion)].sum() < _LEAST_FAULT_SHARE * trials[slice(*excursion)].sum()
        if score >= (2 * threshold if is_small else threshold) and not taken[slice(*excursion)].any():
            taken[slice(*excursion)] = True
            kept.append(excursion)
    return sorted(kept)


def median(values: Floats) -> float:
    """Leaves out NaN values, and is NaN if there are no others."""
    known = values[~np.isnan(values)]
    return float(np.median(known)) if len(known) else math.nan


def mean(values: Floats) -> float:
    """Leaves out NaN values, and is NaN if there are no others."""
    known = values[~np.isnan(values)]
    return float(known.mean()) if len(known) else math.nan


def deviation(values: Floats) -> float:
    """A standard deviation that outliers do not move."""
    return _MAD_TO_DEVIATION * median(np.abs(values - median(values)))


def variance_inflation(values: Floats, spread: float) -> float:
    """How many values in a row are worth one independent value. Requests that share a server share its luck.

    Each block is set against one a little later, so that a creep or a lasting step is not taken for luck.
    """
    blocks = len(values) // _BLOCK_ITEMS
    if blocks < _FEWEST_BLOCKS:
        return 1.0
    means = values[: blocks * _BLOCK_ITEMS].reshape(blocks, _BLOCK_ITEMS).mean(axis=1)
    apart = math.ceil(_LUCK_SHARE * blocks)
    variance = np.square(means[apart:] - means[:-apart]).mean() / 2
    return float(np.clip(_BLOCK_ITEMS * variance / spread**2, 1, _BLOCK_ITEMS))
