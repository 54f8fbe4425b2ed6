"""The verdict on an SLO, and on a run as a whole. When the data cannot show a pass, the verdict is unknown."""

import math
from collections.abc import Iterable, Sequence
from enum import StrEnum

import msgspec

from telemetry.figures.scope import Scope
from telemetry.figures.slos import SloCounts, count_for_slo, count_for_whole
from telemetry.records import OBSERVED, Run, RunStatus
from telemetry.results import GeneratorFigures, OutcomeCounts, SloReason, SloResult, Verdict
from telemetry.slo import Slo, parse_slo
from telemetry.store.db import Db


class RunProblem(StrEnum):
    """What keeps a run from passing, whatever its SLOs say."""

    INTERRUPTED = "interrupted"
    GENERATOR_LIMITED = "generator_limited"
    NONE_SUCCEEDED = "none_succeeded"
    MOSTLY_FAILED = "mostly_failed"


class RunVerdict(msgspec.Struct):
    verdict: Verdict | None  # None: nothing was asked of it, and it has no problem
    problems: list[RunProblem]

    @property
    def measured_nothing(self) -> bool:
        return RunProblem.INTERRUPTED in self.problems or RunProblem.NONE_SUCCEEDED in self.problems


def worst_of(verdicts: Iterable[Verdict]) -> Verdict | None:
    return min(verdicts, key=list(Verdict).index, default=None)


def own_slos(run: Run) -> list[Slo]:
    return list(map(parse_slo, run.known_settings.slo))


def judge_slo(db: Db, requests: str, slo: Slo, generator_limited: bool | None, records_missing: bool) -> SloResult:
    """`requests` is a subquery."""
    return _judged(slo, count_for_slo(db, requests, slo), generator_limited, records_missing)


def _judged(slo: Slo, counts: SloCounts, generator_limited: bool | None, records_missing: bool) -> SloResult:
    verdict, reason = _decide(slo, counts)
    if generator_limited:
        verdict, reason = Verdict.UNKNOWN, SloReason.GENERATOR_LIMITED
    elif records_missing and verdict is Verdict.PASS:
        verdict, reason = Verdict.UNKNOWN, SloReason.RECORDS_MISSING
    return SloResult(
        slo=slo,
        verdict=verdict,
        reason=reason,
        value=counts.value if counts.value is not None and math.isfinite(counts.value) else None,
        samples=counts.samples,
        missed=counts.missed,
        few_samples=slo.allowed_share > 0 and round(counts.samples * slo.allowed_share, 9) < 1,
        open_past_limit=counts.open_past_limit,
        oldest_open_ms=counts.oldest_open_ms,
    )


def _decide(slo: Slo, counts: SloCounts) -> tuple[Verdict, SloReason | None]:
    # Where no ok request has this timing, the failures alone must not fill its percentile.
    if counts.value is None or (not counts.measured and counts.samples < counts.judged):
        return Verdict.UNKNOWN, SloReason.NOT_MEASURED if counts.judged else SloReason.NO_SAMPLES
    if not slo.allows(counts.value):
        return Verdict.FAIL, SloReason.FILLED_BY_FAILURES if math.isinf(counts.value) else None
    if not slo.allows(counts.value_if_stalled_failed or 0):
        return Verdict.UNKNOWN, SloReason.HANGING
    if counts.unmeasured > counts.measured:
        return Verdict.UNKNOWN, SloReason.MOSTLY_UNMEASURED
    return Verdict.PASS, None


def judge_slos(
    db: Db, scope: Scope, slos: Sequence[Slo], generator: GeneratorFigures, requests: str | None = None
) -> list[SloResult]:
    """`requests` is a subquery, if the SLOs on each request are to have other rows than the scope's."""

    def count(slo: Slo) -> SloCounts:
        if slo.is_of_each_request:
            return count_for_slo(db, requests or scope.requests, slo)
        return count_for_whole(db, scope, slo, slos)

    return [_judged(slo, count(slo), generator.limited, bool(generator.gaps)) for slo in slos]


def judge_run(run: Run, counts: OutcomeCounts, generator: GeneratorFigures, slos: Sequence[SloResult]) -> RunVerdict:
    """A missed SLO fails a run. Otherwise any problem makes it unknown, and it passes only by meeting SLOs."""
    is_our_load = run.source not in OBSERVED
    found = {
        RunProblem.INTERRUPTED: is_our_load and run.status is RunStatus.INTERRUPTED,
        RunProblem.GENERATOR_LIMITED: generator.limited,
        RunProblem.NONE_SUCCEEDED: not counts.ok and (is_our_load or counts.requests),
        RunProblem.MOSTLY_FAILED: is_our_load and 0 < counts.ok < counts.failed + counts.stalled,
    }
    problems = [problem for problem, is_found in found.items() if is_found]
    verdicts = [result.verdict for result in slos] + [Verdict.UNKNOWN for _ in problems]
    return RunVerdict(worst_of(verdicts), problems)
