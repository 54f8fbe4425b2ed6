"""Names a cause more exactly, by what is on record for the harmed lane near the harm's onset."""

from collections.abc import Iterable
from typing import NamedTuple

from reports.analysis.diagnosis.checks.restart_signs import went_unfelt
from reports.analysis.diagnosis.codes import Confidence
from reports.analysis.diagnosis.codes import FindingCode as Code
from reports.analysis.diagnosis.context import CheckContext
from reports.analysis.diagnosis.findings import Finding
from reports.analysis.diagnosis.harms.harm import Harm
from reports.analysis.diagnosis.thresholds import LEAD_S, SAME_MOMENT_S

_UNSERVED = {Code.OUTAGE, Code.STALL, Code.ERRORS}
_UNKNOWN = {Code.UNEXPLAINED, Code.SATURATION}
_SLOWER = {Code.SLOWDOWN, *_UNKNOWN}
_AFTER_A_RESTART = {Code.LOST_CAPACITY, Code.CACHE_LOSS, Code.COLD_START, *_UNSERVED, *_SLOWER}
_HELD = {Code.OUTAGE, Code.STALL, Code.NETWORK_DELAY, *_SLOWER}


class Record(NamedTuple):
    explains: set[Code]  # what it may be the reason for
    confidence: Confidence


RECORDS = {
    Code.ROTATION: Record(_UNSERVED, Confidence.CERTAIN),
    Code.FAILED_START: Record(_AFTER_A_RESTART, Confidence.CERTAIN),
    Code.RESTART_LOOP: Record(_AFTER_A_RESTART, Confidence.CERTAIN),
    Code.RESTART: Record(_AFTER_A_RESTART, Confidence.LIKELY),
    Code.CONFIG_CHANGE: Record({Code.ERRORS, Code.CACHE_LOSS, Code.NETWORK_DELAY, *_SLOWER}, Confidence.LIKELY),
    Code.STALL: Record({Code.LOST_CAPACITY}, Confidence.CERTAIN),  # a proxy sends no more to such a replica
    Code.BYPASS: Record({Code.NETWORK_DELAY, *_SLOWER}, Confidence.LIKELY),
    Code.DRAFT_COLLAPSE: Record(_SLOWER, Confidence.LIKELY),
    Code.GPU_THROTTLED: Record(_SLOWER, Confidence.LIKELY),
    Code.KV_PRESSURE: Record(_UNKNOWN, Confidence.POSSIBLE),
    Code.COLD_START: Record({Code.ERRORS, *_HELD}, Confidence.LIKELY),
    Code.LONG_PREFILL: Record({Code.NOISY_CLIENT, Code.HEAVIER_REQUESTS, Code.ERRORS, *_HELD}, Confidence.LIKELY),
}
SLOW_THE_SERVER = (Code.CONFIG_CHANGE, Code.DRAFT_COLLAPSE, Code.GPU_THROTTLED)  # these make the server itself slower
_LONGEST_LEAD_S = 900
_INSTANTS = (Code.CONFIG_CHANGE,)  # they take no time, but their effect lasts
_WAITS = (Code.COLD_START, Code.LONG_PREFILL)  # after which service goes on at once


def on_record(context: CheckContext, code: Code, harm: Harm, findings: Iterable[Finding]) -> Finding | None:
    """The surest finding that may be the reason for `code`, and of those the latest to begin."""
    ranked = []
    for finding in findings:
        record, is_instant = RECORDS.get(finding.code), finding.code in _INSTANTS
        if not (record and code in record.explains and is_on_lane(context, finding.subject, harm)):
            continue
        if finding.code is Code.RESTART_LOOP and _was_harmless_before(context, finding, harm):
            continue
        for start_s, end_s in finding.spans_s:
            until_s = harm.end_s if is_instant else end_s
            if is_at_the_onset(harm, start_s, until_s, is_instant) and _lasted(harm, code, finding):
                ranked.append(((list(Confidence).index(record.confidence), -start_s), finding))
    return min(ranked, key=lambda pair: pair[0])[1] if ranked else None


def _was_harmless_before(context: CheckContext, loop: Finding, harm: Harm) -> bool:
    """A unit's name may mislead, as an exporter's does. A replica's loop counts even if the others covered for it."""
    earlier_s = [span_s for span_s in loop.spans_s if span_s[1] < harm.start_s]
    is_a_replica = context.replica_on(loop.subject or "")
    return not is_a_replica and len(earlier_s) >= context.limits.loop_restarts and went_unfelt(context, earlier_s)


def is_on_lane(context: CheckContext, subject: str | None, harm: Harm) -> bool:
    """True unless the subject is known to be another replica, or one that serves another model."""
    replica, requests = context.replica_on(subject or ""), context.timeline.requests
    if replica not in requests.replicas:
        return True
    return harm.replica in (None, replica) and replica in requests.replicas_of(harm.service)


def is_at_the_onset(harm: Harm, start_s: float, end_s: float, is_instant: bool = False) -> bool:
    """Whether something came at the right time to have caused the harm.

    It must not begin after the harm is evident: a restart that follows a hang is its cure. Nor may it begin long before
    the harm, unless the two ended together. An outage may have begun while nobody was asking.
    """
    # A changed setting stays, and the queue that it brings may take a part of the harm's own length to build.
    lead_s = max(LEAD_S, min((harm.end_s - harm.start_s) / 3, _LONGEST_LEAD_S)) if is_instant else LEAD_S
    has_just_begun = start_s >= harm.start_s - lead_s - (harm.spell.doubt_s[1] if harm.spell else 0)
    ends_with_it = not is_instant and abs(end_s - harm.end_s) <= LEAD_S
    is_there = start_s <= harm.evident_s + SAME_MOMENT_S and end_s >= harm.start_s - LEAD_S / 2
    return is_there and (has_just_begun or ends_with_it)


def _lasted(harm: Harm, code: Code, finding: Finding) -> bool:
    """Whether it lasted long enough to explain the harm. A brief restart may still start a long outage."""
    if code in _UNKNOWN or code is Code.CACHE_LOSS or finding.code in _INSTANTS:
        return True
    shared_s = sum(max(0, min(end_s, harm.end_s) - max(start_s, harm.start_s)) for start_s, end_s in finding.spans_s)
    if code in _UNSERVED:
        return finding.code not in _WAITS or 2 * shared_s >= harm.end_s - harm.start_s
    return 4 * shared_s >= harm.end_s - harm.start_s
