"""The verdict on an SLO, from its counts. When the data cannot show a pass, the verdict is unknown."""

import math
from collections.abc import Iterable

import msgspec

from telemetry.metrics import Timing
from telemetry.results import SloCounts, SloReason, SloResult, Verdict
from telemetry.slo import Slo

ENOUGH_MISSES = 3  # these are no accident, however few the samples


def worst_of(verdicts: Iterable[Verdict]) -> Verdict | None:
    return min(verdicts, key=list(Verdict).index, default=None)


def judge_counts(slo: Slo, counts: SloCounts, generator_limited: bool | None, records_missing: bool) -> SloResult:
    missed = _missed(slo, counts)
    verdict, reason = _decide(slo, counts)
    has_few_samples = counts.samples < slo.fewest_samples
    if has_few_samples and verdict is not Verdict.UNKNOWN and not _is_proof(slo, verdict, counts, missed):
        verdict, reason = Verdict.UNKNOWN, SloReason.TOO_FEW_SAMPLES
    if generator_limited:
        verdict, reason = Verdict.UNKNOWN, SloReason.GENERATOR_LIMITED
    result = SloResult(
        rule=slo.text,
        verdict=verdict,
        reason=reason,
        value=counts.value if counts.value is not None and math.isfinite(counts.value) else None,
        samples=counts.samples,
        missed=missed,
        open_past_limit=counts.open_past_limit,
        oldest_open_ms=counts.oldest_open_ms,
    )
    return without_pass(result, SloReason.RECORDS_MISSING) if records_missing else result


def _missed(slo: Slo, counts: SloCounts) -> int:
    """How many samples missed the SLO. For goodput and valid calls, that is worked out from their share."""
    if slo.is_of_each_request or not slo.counts_misses or counts.value is None:
        return counts.missed
    return round(counts.samples * (1 - counts.value if slo.is_floor else counts.value))


def _is_proof(slo: Slo, verdict: Verdict, counts: SloCounts, missed: int) -> bool:
    """Whether a failure stands despite too few samples: all or several missed, or more than a full count allows."""
    allowed = round(slo.allowed_share * slo.fewest_samples, 6)
    # A percentile may have exactly its allowance beyond it. A share must stay under its limit.
    may_reach_allowance = slo.inclusive or isinstance(slo.metric, Timing)
    is_past_allowance = missed > allowed if may_reach_allowance else missed >= allowed
    return verdict is Verdict.FAIL and (missed >= min(ENOUGH_MISSES, counts.samples) or is_past_allowance)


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


def without_pass(result: SloResult, reason: SloReason) -> SloResult:
    """For evidence that is incomplete. A miss that was seen is still a miss."""
    if result.verdict is not Verdict.PASS:
        return result
    return msgspec.structs.replace(result, verdict=Verdict.UNKNOWN, reason=reason)


def while_unanswered(result: SloResult) -> SloResult:
    """A few hung users can hide in a percentile of a long run, but nothing passes while nothing is answered."""
    return without_pass(result, SloReason.UNANSWERED_NOW)
