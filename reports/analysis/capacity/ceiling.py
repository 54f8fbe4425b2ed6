"""What a ceiling's steps amount to.

With an SLO, the ceiling is the highest level that passed below any that failed. Without one it is the knee: the lowest
level whose throughput is near the peak. Only steps that were really sent, and that had a reply, count for either.
"""

import math
from collections.abc import Iterable

from reports.analysis.capacity.results import (
    MOST_OPEN_SHARE,
    Ceiling,
    ErrorFreeHeadroom,
    Headroom,
    HeadroomAtSlo,
    SearchEnd,
    Step,
    StepReason,
)
from telemetry.records import LoadModel, Run
from telemetry.results import Peaks, Verdict
from telemetry.units import ratio

NEAR_PEAK = 0.95  # more load that adds less than this is not worth its latency
FALL_SHARE = 0.10  # how far under its peak throughput must be for "more load gives less"


def has_fallen(throughput: float, peak: float, fall_share: float = FALL_SHARE) -> bool:
    return throughput < (1 - fall_share) * peak


def conclude(run: Run, steps: list[Step], ended_by: SearchEnd) -> Ceiling:
    settings = run.known_settings
    usable = sorted((step for step in steps if step.is_trusted and step.figures.totals.ok), key=lambda step: step.level)
    failing = min((step.level for step in steps if step.verdict is Verdict.FAIL), default=math.inf)
    passed = _highest(step for step in usable if step.verdict is Verdict.PASS and step.level < failing)
    peak = max(usable, key=lambda step: step.throughput, default=None)
    knee = peak and next(step for step in usable if step.throughput >= NEAR_PEAK * peak.throughput)
    top = passed if settings.slo or (knee and knee.level >= failing) else knee
    falls = peak and any(step.level > peak.level and has_fallen(step.throughput, peak.throughput) for step in usable)
    lowest_failed = settings.slo and steps and failing == min(step.level for step in steps)
    has_failed = lowest_failed or any(step.reason is StepReason.HUNG for step in steps)
    replicas = len(settings.replica) or max(map(_replicas_seen, steps), default=0)
    in_flight = min(top, knee or top, key=lambda step: step.level).mean_in_flight if top else None
    return Ceiling(
        run=run,
        unit=settings.load_model or LoadModel.USERS,
        steps=steps,
        ended_by=ended_by,
        verdict=Verdict.FAIL if has_failed else Verdict.PASS if top else Verdict.UNKNOWN,
        level=top.level if top else None,
        at_least=bool(top) and failing == math.inf and (bool(settings.slo) or top is _highest(usable)),
        slo_level=passed.level if passed and settings.slo else None,
        first_failing=None if failing == math.inf else failing,
        requests_per_s=top.requests_per_s if top else None,
        highest_without_errors=_highest_without_errors(usable),
        throughput_peak=peak,
        falls_after=peak.level if peak and falls else None,
        replicas=replicas or None,
        concurrency_per_replica=max(1, round(in_flight / (replicas or 1))) if in_flight else None,
    )


def _highest(steps: Iterable[Step]) -> Step | None:
    """Of a level that was run twice, the later."""
    return max(reversed(list(steps)), key=lambda step: step.level, default=None)


def _replicas_seen(step: Step) -> int:
    return len(step.figures.replicas.each) if step.figures.replicas else 0


def _highest_without_errors(steps: list[Step]) -> Step | None:
    def has_settled(step: Step) -> bool:
        few_open = step.figures.still_open <= MOST_OPEN_SHARE * step.figures.totals.requests
        return few_open and step.reason is not StepReason.GROWING_QUEUE

    first_errors = min((step.level for step in steps if step.figures.totals.failed), default=math.inf)
    return _highest(step for step in steps if step.level < first_errors and has_settled(step))


def headroom(ceiling: Ceiling, real: Peaks) -> Headroom:
    """Over the peaks of real traffic, in two ways that answer different questions."""
    per_s, clean = ceiling.requests_per_s if ceiling.slo_level else None, ceiling.highest_without_errors
    requesters, p95_ms = (clean.requesters, clean.figures.totals.latency_ms.p95) if clean else (None, None)
    return Headroom(
        HeadroomAtSlo(ratio(per_s, real.peak_requests_per_s), per_s, real.peak_requests_per_s),
        ErrorFreeHeadroom(ratio(requesters, real.peak_connections), requesters, real.peak_connections, p95_ms),
    )
