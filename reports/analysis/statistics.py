"""Confidence intervals for data that is correlated in time.

Requests close in time are slow or quick together, so treating them as independent would give intervals far too narrow.
A run is cut into blocks of time, and whole blocks are resampled instead.
"""

import bisect
import itertools
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random
from typing import TypeVar

T = TypeVar("T")
RESAMPLES = 200
_FEWEST_BLOCKS = 5  # with fewer, resampling says too little about the error
_LEAST_FREEDOM_TO_EXPAND = 4
_MOST_CORRELATION = 0.7  # so few blocks cannot tell more from a trend, and the error would have no bound


def t_quantile(share: float, freedom: float) -> float:
    """Student's t, by its expansion around the normal, which is within 2% from four degrees of freedom up.

    Below that, it is interpolated between the exact values for one and two degrees, and the expansion's for four.
    """
    if freedom < _LEAST_FREEDOM_TO_EXPAND:
        with_two = (2 * share - 1) / math.sqrt(2 * share * (1 - share))
        if freedom <= 2:
            with_one = math.tan(math.pi * (share - 0.5))
            return float(with_two * (with_one / with_two) ** (2 / max(freedom, 1) - 1))
        with_four = t_quantile(share, _LEAST_FREEDOM_TO_EXPAND)
        return float(with_four * (with_two / with_four) ** (4 / freedom - 1))
    z = statistics.NormalDist().inv_cdf(share)
    terms = ((z**3 + z) / 4, (5 * z**5 + 16 * z**3 + 3 * z) / 96, (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384)
    return z + sum(term / freedom**power for power, term in enumerate(terms, 1))


@dataclass
class Estimate:
    value: float
    error: float  # standard error
    freedom: int


def block_bootstrap(blocks: Sequence[T], statistic: Callable[[Sequence[T]], float | None]) -> Estimate | None:
    """Resamples whole blocks of time. Where neighbouring blocks still move together, the error is widened to match."""
    random, count = Random(0), len(blocks)
    of_each_block = [value for block in blocks if (value := statistic([block])) is not None]
    if (value := statistic(blocks)) is None or len(of_each_block) < _FEWEST_BLOCKS:
        return None
    resampled = [v for _ in range(RESAMPLES) if (v := statistic(random.choices(blocks, k=count))) is not None]
    mean = statistics.fmean(of_each_block)
    spread = sum((x - mean) ** 2 for x in of_each_block)
    correlation = sum((a - mean) * (b - mean) for a, b in itertools.pairwise(of_each_block)) / spread if spread else 0
    correlation = min(max(correlation, 0), _MOST_CORRELATION)
    error = statistics.pstdev(resampled) * math.sqrt(count / (count - 1) * (1 + correlation) / (1 - correlation))
    return Estimate(value, error, len(of_each_block) - 1)


def margin(a: Estimate, b: Estimate, confidence: float) -> float:
    """Half the width of the interval for a difference (Welch)."""
    variance = a.error**2 + b.error**2
    if not variance:
        return 0.0
    freedom = variance**2 / (a.error**4 / a.freedom + b.error**4 / b.freedom)
    return t_quantile((1 + confidence) / 2, freedom) * math.sqrt(variance)


def pooled_percentile(edges: Sequence[float], blocks: Sequence[Sequence[int]], percent: float) -> float | None:
    """Each block holds, for each edge, how many of its values are at most that. The last edge is the maximum."""
    if not (total := sum(block[-1] for block in blocks)):
        return None
    return edges[bisect.bisect_left(range(len(edges)), total * percent / 100, key=lambda n: sum(b[n] for b in blocks))]
