"""When sessions start. Times count from the start of the plan, so lateness never accumulates."""

import itertools
import math
from collections.abc import Iterator, Sequence
from random import Random

import msgspec

PATTERNS = ("poisson", "constant", "bursty")
BURSTY_SHAPE = 0.25  # gamma gaps with twice the relative spread of Poisson's


class Stage(msgspec.Struct, frozen=True):
    """A level of load (users, or arrivals a second) that moves evenly from `start` to `end`."""

    start: float
    end: float
    duration_s: float | None = None  # None: until stopped


def level_at(stages: Sequence[Stage], at_s: float) -> float:
    for stage in stages:
        if stage.duration_s is None:
            return stage.end
        if at_s < stage.duration_s:
            return stage.start + (stage.end - stage.start) * at_s / stage.duration_s
        at_s -= stage.duration_s
    return stages[-1].end


def arrival_times(stages: Sequence[Stage], pattern: str, random: Random) -> Iterator[float]:
    """Draw arrivals at a rate of one, and stretch that clock to each stage's rate.

    Each such arrival is a mark. It falls due when the expected number of arrivals since the start reaches it.
    """
    marks = _unit_arrivals(pattern, random)
    mark, passed, elapsed_s = next(marks), 0.0, 0.0
    for stage in stages:
        if stage.duration_s is None:
            slope = 0.0
            expected = math.inf if stage.start else 0.0
        else:
            slope = (stage.end - stage.start) / stage.duration_s
            expected = (stage.start + stage.end) / 2 * stage.duration_s
        while (due := max(0.0, mark - passed)) < expected - 1e-9:
            # Solves start*t + slope*t*t/2 = due, in the form that holds for a slope of zero.
            into_stage_s = 2 * due / (stage.start + math.sqrt(stage.start**2 + 2 * slope * due)) if due else 0.0
            yield elapsed_s + into_stage_s
            mark = next(marks)
        passed += expected
        elapsed_s += stage.duration_s or 0


def _unit_arrivals(pattern: str, random: Random) -> Iterator[float]:
    if pattern == "constant":
        return map(float, itertools.count())
    shape = BURSTY_SHAPE if pattern == "bursty" else 1.0
    return itertools.accumulate((random.gammavariate(shape, 1 / shape) for _ in itertools.count()), initial=0.0)


def share_of(total: int, index: int, workers: int) -> int:
    """How many of `total` things fall to one worker when they are dealt in turn."""
    return len(range(index, total, workers))


def deal(weights: Sequence[float]) -> Iterator[int]:
    """Indexes in proportion to `weights` at every length, so that even a few users get the right mix."""
    credit = [0.0] * len(weights)
    while True:
        credit = [owed + weight for owed, weight in zip(credit, weights, strict=True)]
        chosen = credit.index(max(credit))
        credit[chosen] -= sum(weights)
        yield chosen
