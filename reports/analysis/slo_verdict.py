"""The verdict on an SLO, from its counts. When the data cannot show a pass, the verdict is unknown."""

import math
from collections.abc import Iterable

import msgspec

from telemetry.results import SloCounts, SloReason, SloResult, Verdict
from telemetry.slo import Slo


def worst_of(verdicts: Iterable[Verdict]) -> Verdict | None:
    return min(verdicts, key=list(Verdict).index, default=None)


def judge_counts(slo: Slo, counts: SloCounts, generator_limited: bool | None, records_missing: bool) -> SloResult:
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


def while_unanswered(result: SloResult) -> SloResult:
    """A few hung users can hide in a percentile of a long run, but nothing passes while nothing is answered."""
    if result.verdict is not Verdict.PASS:
        return result
    return msgspec.structs.replace(result, verdict=Verdict.UNKNOWN, reason=SloReason.UNANSWERED_NOW)
