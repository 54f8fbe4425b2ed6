"""Names a cause more exactly, by what is on record for the harmed lane near the harm's onset."""

from collections.abc import Iterable
from typing import NamedTuple

from reports.analysis.diagnosis.codes import Confidence
from reports.analysis.diagnosis.codes import FindingCode as Code
from reports.analysis.diagnosis.context import CheckContext
from reports.analysis.diagnosis.findings import Finding
from reports.analysis.diagnosis.harms.harm import Harm

CLOCKS_APART_S = 5
LEAD_S = 120  # how long before a harm its cause may begin: a model must load, and a queue must build

_UNSERVED = {Code.OUTAGE, Code.STALL, Code.ERRORS}
_UNKNOWN = {Code.UNEXPLAINED, Code.SATURATION}
_SLOWER = {Code.SLOWDOWN, *_UNKNOWN}
_AFTER_A_RESTART = {Code.LOST_CAPACITY, Code.CACHE_LOSS, Code.COLD_START, *_UNSERVED, *_SLOWER}
_HELD = {Code.OUTAGE, Code.STALL, Code.NETWORK_DELAY, *_SLOWER}


class Record(NamedTuple):
    names: set[Code]  # what it may be the reason for
    confidence: Confidence


RECORDS = {
    Code.ROTATION: Record(_UNSERVED, Confidence.CERTAIN),
    Code.FAILED_START: Record(_AFTER_A_RESTART, Confidence.CERTAIN),
    Code.RESTART_LOOP: Record(_AFTER_A_RESTART, Confidence.CERTAIN),
    Code.RESTART: Record(_AFTER_A_RESTART, Confidence.LIKELY),
    Code.CONFIG_CHANGE: Record({Code.ERRORS, Code.CACHE_LOSS, Code.NETWORK_DELAY, *_SLOWER}, Confidence.LIKELY),
    Code.BYPASS: Record({Code.NETWORK_DELAY, *_SLOWER}, Confidence.LIKELY),
    Code.DRAFT_COLLAPSE: Record(_SLOWER, Confidence.LIKELY),
    Code.GPU_THROTTLED: Record(_SLOWER, Confidence.LIKELY),
    Code.KV_PRESSURE: Record(_UNKNOWN, Confidence.POSSIBLE),
    Code.COLD_START: Record({Code.ERRORS, *_HELD}, Confidence.LIKELY),
    Code.LONG_PREFILL: Record({Code.NOISY_CLIENT, Code.HEAVIER_REQUESTS, Code.ERRORS, *_HELD}, Confidence.LIKELY),
}
SLOWERS = (Code.CONFIG_CHANGE, Code.DRAFT_COLLAPSE, Code.GPU_THROTTLED)  # these make the server itself slower
_INSTANTS = (Code.CONFIG_CHANGE,)  # what they bring lasts
_WAITS = (Code.COLD_START, Code.LONG_PREFILL)  # after which service goes on at once


def on_record(context: CheckContext, code: Code, harm: Harm, findings: Iterable[Finding]) -> Finding | None:
    """The surest that may be the reason for `code`, and of those the latest to begin."""
    fitting = (
        (list(Confidence).index(RECORDS[finding.code].confidence), -start_s, place, finding)
        for place, finding in enumerate(findings)
        if finding.code in RECORDS
        and code in RECORDS[finding.code].names
        and is_on_lane(context, finding.subject, harm)
        for start_s, end_s in finding.spans_s
        if is_at_the_onset(harm, start_s, harm.end_s if finding.code in _INSTANTS else end_s, finding.code in _INSTANTS)
        and _lasted(harm, code, finding)
    )
    return min(fitting, default=(0, 0, 0, None))[-1]


def is_on_lane(context: CheckContext, subject: str | None, harm: Harm) -> bool:
    """Unless it is known to be about another replica, or about one that serves another model."""
    replica, requests = context.replica_on(subject or ""), context.timeline.requests
    if replica not in requests.replicas:
        return True
    return harm.replica in (None, replica) and replica in requests.replicas_of(harm.service)


def is_at_the_onset(harm: Harm, start_s: float, end_s: float, is_instant: bool = False) -> bool:
    """What followed a hang was its cure. What was long there did not bring the harm, unless they ended together."""
    has_just_begun = start_s >= harm.start_s - LEAD_S
    ends_with_it = not is_instant and abs(end_s - harm.end_s) <= LEAD_S
    is_there = start_s <= harm.evident_s + CLOCKS_APART_S and end_s >= harm.start_s - LEAD_S / 2
    return is_there and (has_just_begun or ends_with_it)


def _lasted(harm: Harm, code: Code, finding: Finding) -> bool:
    """A restart may start a long outage. Otherwise what was measured through a span has no far briefer reason."""
    if code in _UNKNOWN or code is Code.CACHE_LOSS or finding.code in _INSTANTS:
        return True
    shared_s = sum(max(0, min(end_s, harm.end_s) - max(start_s, harm.start_s)) for start_s, end_s in finding.spans_s)
    if code in _UNSERVED:
        return finding.code not in _WAITS or 2 * shared_s >= harm.end_s - harm.start_s
    return 4 * shared_s >= harm.end_s - harm.start_s
