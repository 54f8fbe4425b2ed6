"""Sizes and pauses: a fixed number, a uniform range or a heavy tail."""

import math
from random import Random
from typing import Annotated

import msgspec

from telemetry.files.config import Strict

LARGEST = 10_000_000
Amount = Annotated[float, msgspec.Meta(ge=0, le=LARGEST)]
_Z_95 = 1.645  # the 95th percentile of a standard normal distribution


class Distribution(Strict):
    """Uniform from `min` to `max`, or log-normal with a `median` and `p95` and cut to that range."""

    min: Amount = 0
    max: Amount | None = None
    median: Amount | None = None
    p95: Amount | None = None

    def __post_init__(self) -> None:
        if self.median is None and self.p95 is None:
            if self.max is None:
                raise ValueError("give a number, {min, max} or {median, p95}")
        elif not self.median or not self.p95 or self.p95 < self.median:
            raise ValueError("give both median and p95, above zero, with p95 no smaller than median")
        if self.max is not None and self.max < self.min:
            raise ValueError("max is below min")


Varying = Amount | Distribution


def draw(varying: Varying, random: Random) -> float:
    if not isinstance(varying, Distribution):
        return varying
    most = LARGEST if varying.max is None else varying.max
    if varying.median and varying.p95:
        value = random.lognormvariate(math.log(varying.median), math.log(varying.p95 / varying.median) / _Z_95)
        return min(max(value, varying.min), most)
    return random.uniform(varying.min, most)


def draw_count(varying: Varying, random: Random) -> int:
    return max(1, round(draw(varying, random)))
