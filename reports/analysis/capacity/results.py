"""What a ceiling comes to. The store keeps each `Step` and the `Ending`."""

import math
from datetime import datetime
from enum import StrEnum, auto

from msgspec import Struct

from telemetry.records import LoadModel, Run
from telemetry.results import Figures, SloResult, Verdict

Level = int | float  # users, or arrivals a second

# A step with more of its requests still open than this was judged before its slow ones had ended.
MOST_OPEN_SHARE = 0.01
NARROW_TO = 1.07  # a search ends once its first failing level is at most this many times its last passing one


class StepReason(StrEnum):
    """Why a step did not pass, where its SLOs' own verdicts do not say."""

    GENERATOR_LIMITED = auto()
    RECORDS_MISSING = auto()
    SUSTAINED_ERRORS = auto()
    HUNG = auto()
    GROWING_QUEUE = auto()
    TOO_SHORT = auto()
    OTHER_WORK = auto()


class SearchEnd(StrEnum):
    LAST_STEP = auto()
    CONFIRMED = auto()
    CAP = auto()
    THROUGHPUT_LEVELLED = auto()
    NO_LEVEL_PASSED = auto()
    SUSTAINED_ERRORS = auto()
    HUNG = auto()
    NO_OUTPUT = auto()
    GENERATOR = auto()
    SLO_UNKNOWN = auto()
    TOO_MANY_STEPS = auto()
    INTERRUPT = auto()


class Ending(Struct):
    ended_by: SearchEnd


class NoAdvice(StrEnum):
    """Why no concurrency is recommended."""

    NONE_PASSED = auto()
    STILL_RISING = auto()
    NEXT_UNJUDGED = auto()


class Step(Struct, kw_only=True):
    """One level of load. The figures are of the requests sent from `start` to `end`."""

    unit: LoadModel
    level: Level
    start: datetime
    end: datetime
    duration_s: float
    figures: Figures
    # Rates of the work done from `start` to `end`. Those in `figures` count whole requests, by their sending.
    requests_per_s: float
    output_tokens_per_s: float | None
    user_tokens_per_s: float | None
    mean_in_flight: float | None
    slos: list[SloResult]
    verdict: Verdict
    reason: StepReason | None
    too_short: bool
    sustained_errors: bool
    silent_workers: int = 0
    workers: int = 0

    @property
    def throughput(self) -> float:
        """For ranking steps: tokens a second, or requests where replies hold no tokens."""
        return self.output_tokens_per_s or self.requests_per_s

    @property
    def is_trusted(self) -> bool:
        """Whether the level was really sent, and all of it recorded."""
        generator = self.figures.generator
        return not (generator.limited or generator.gaps or self.silent_workers)

    @property
    def requesters(self) -> Level | None:
        return self.level if self.unit is LoadModel.USERS else self.figures.peaks.peak_in_flight


class HeadroomAtSlo(Struct):
    times: float | None
    requests_per_s: float | None
    peak_requests_per_s: float | None


class ErrorFreeHeadroom(Struct):
    times: float | None
    requesters: Level | None
    peak_connections: int | None
    p95_ms: float | None


class Headroom(Struct):
    at_slo: HeadroomAtSlo
    error_free: ErrorFreeHeadroom


class Ceiling(Struct, kw_only=True):
    run: Run
    unit: LoadModel
    steps: list[Step]
    ended_by: SearchEnd
    verdict: Verdict
    level: Level | None
    at_least: bool  # no higher level was seen to fail
    slo_level: Level | None
    first_failing: Level | None
    requests_per_s: float | None
    highest_without_errors: Step | None
    throughput_peak: Step | None
    falls_after: Level | None
    replicas: int | None
    concurrency_per_replica: int | None
    no_advice: NoAdvice | None
    headroom: Headroom | None = None

    @property
    def upper_bound(self) -> float:
        """The most that the true ceiling could be: just under the next level that failed, or was past the knee."""
        above = [step.level for step in self.steps if step.level > (self.level or 0)]
        if self.slo_level:
            above = [self.first_failing] if self.first_failing else []
        if self.at_least or not above:
            return math.inf
        return min(above) - 1 if self.unit is LoadModel.USERS else min(above)

    @property
    def is_exact(self) -> bool:
        """Whether the bounds on the ceiling are as close as a search would bring them."""
        return self.level is not None and self.upper_bound <= NARROW_TO * self.level

    @property
    def has_unjudged_step(self) -> bool:
        """Whether a level that may have been the ceiling was run and got no verdict."""
        return bool(self.slo_level) and any((self.level or 0) < step.level <= self.upper_bound for step in self.steps)
