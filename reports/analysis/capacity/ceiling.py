"""What a ceiling's steps amount to.

With an SLO, the ceiling is the highest level that passed below any that failed. Without one it is the knee: the lowest
level whose throughput is near the peak. Only steps that got a verdict, and that had a reply, count for either.
"""

import math
from collections.abc import Iterable, Sequence

from reports.analysis.capacity.results import (
    MOST_OPEN_SHARE,
    Ceiling,
    ErrorFreeHeadroom,
    Headroom,
    HeadroomAtSlo,
    NoAdvice,
    SearchEnd,
    Step,
    StepReason,
)
from telemetry.records import LoadModel, Run, RunStatus
from telemetry.results import Peaks, Verdict
from telemetry.units import ratio

NEAR_PEAK = 0.95  # more load that adds less than this is not worth its latency
FALL_SHARE = 0.10  # how far under its peak throughput must be for "more load gives less"


def has_fallen(throughput: float, peak: float, fall_share: float = FALL_SHARE) -> bool:
    return throughput < (1 - fall_share) * peak


def conclude(run: Run, steps: list[Step], ended_by: SearchEnd) -> Ceiling:
    settings = run.known_settings
    judged = sorted((step for step in steps if step.verdict is not Verdict.UNKNOWN), key=lambda step: step.level)
    usable = [step for step in judged if step.figures.totals.ok]
    failing = min((step.level for step in steps if step.verdict is Verdict.FAIL), default=math.inf)
    passing = [step for step in usable if step.verdict is Verdict.PASS and step.level < failing]
    passed = _highest(passing)
    peak = max(usable, key=lambda step: step.throughput, default=None)
    knee = _knee(usable) if usable else None
    top = passed if settings.slo or (knee and knee.level >= failing) else knee
    falls = peak and any(step.level > peak.level and has_fallen(step.throughput, peak.throughput) for step in usable)
    replicas = len(settings.replica) or max(map(_replicas_seen, steps), default=0)
    advice = _best_step(passing, steps)
    lowest_failed = settings.slo and steps and failing == min(step.level for step in steps)
    if lowest_failed or any(step.reason is StepReason.HUNG for step in steps):
        verdict = Verdict.FAIL
    elif top and run.status is not RunStatus.INTERRUPTED:
        verdict = Verdict.PASS
    else:
        verdict = Verdict.UNKNOWN
    return Ceiling(
        run=run,
        unit=settings.load_model or LoadModel.USERS,
        steps=steps,
        ended_by=ended_by,
        verdict=verdict,
        level=top.level if top else None,
        at_least=bool(top) and failing == math.inf and (bool(settings.slo) or top is _highest(usable)),
        slo_level=passed.level if passed and settings.slo else None,
        first_failing=None if failing == math.inf else failing,
        requests_per_s=top.requests_per_s if top else None,
        highest_without_errors=_highest_without_errors(usable),
        throughput_peak=peak,
        falls_after=peak.level if peak and falls else None,
        replicas=replicas or None,
        concurrency_per_replica=_concurrency(advice, replicas or 1) if isinstance(advice, Step) else None,
        no_advice=advice if isinstance(advice, NoAdvice) else None,
    )


def _knee(steps: Sequence[Step]) -> Step:
    """The first of these steps, which are sorted by level, whose throughput is near their peak."""
    peak = max(step.throughput for step in steps)
    return next(step for step in steps if step.throughput >= NEAR_PEAK * peak)


def _best_step(passed: Sequence[Step], steps: Sequence[Step]) -> Step | NoAdvice:
    """The knee of the steps that passed, if the next level up showed that more load does not help."""
    if not passed:
        return NoAdvice.NONE_PASSED
    best = _knee(passed)
    next_level = min((step.level for step in steps if step.level > best.level), default=None)
    if next_level is None:
        return NoAdvice.STILL_RISING
    is_judged = any(step.level == next_level and step.verdict is not Verdict.UNKNOWN for step in steps)
    return best if is_judged else NoAdvice.NEXT_UNJUDGED


def _concurrency(step: Step, replicas: int) -> int:
    """The requests in flight on each replica. If replicas had a queue, it is at most what one was seen to run."""
    each = (step.mean_in_flight or 0) / replicas
    gauges = [replica.readings for replica in step.figures.replicas.each] if step.figures.replicas else []
    limits = [gauge.running_max for gauge in gauges if gauge and gauge.waiting_max and gauge.running_max]
    return max(1, round(min(each, max(limits, default=each))))


def _highest(steps: Iterable[Step]) -> Step | None:
    """The step at the highest level. If that level was run twice, it is the later step."""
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
    """The ceiling as a multiple of real traffic's peaks: its rate at the SLO, and its requesters without errors."""
    per_s = ceiling.requests_per_s if ceiling.slo_level else None
    clean = ceiling.highest_without_errors
    requesters, p95_ms = (clean.requesters, clean.figures.totals.latency_ms.p95) if clean else (None, None)
    return Headroom(
        HeadroomAtSlo(ratio(per_s, real.peak_requests_per_s), per_s, real.peak_requests_per_s),
        ErrorFreeHeadroom(ratio(requesters, real.peak_connections), requesters, real.peak_connections, p95_ms),
    )
