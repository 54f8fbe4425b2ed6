"""Harms that are their own cause, when nothing is known to have come before them."""

from reports.analysis.diagnosis.causes.case import Case, Cause, Explanation
from reports.analysis.diagnosis.codes import Confidence, FindingCode, HarmKind
from reports.analysis.diagnosis.harms.errors import Errors, Maker, Pattern
from reports.analysis.diagnosis.harms.unserved import Stall


def _bad_replies(case: Case) -> Explanation | None:
    """No load or restart explains nonsense. Loops also hold their slots for long, and so slow the others."""
    found = [harm.finding for harm in case.harms if harm.finding and harm.finding.code is FindingCode.BAD_REPLIES]
    if not found:
        return None
    subjects = {finding.subject for finding in found}
    return Explanation(found[0], Confidence.CERTAIN, subjects.pop() if len(subjects) == 1 else None)


def _outage(case: Case) -> Explanation | None:
    first = case.first
    return Explanation(first.finding, Confidence.CERTAIN) if first.kind is HarmKind.OUTAGE and first.finding else None


def _stall(case: Case) -> Explanation | None:
    first = case.first
    if first.kind is HarmKind.ERRORS and 2 * case.context.failures.is_silent[first.failed].sum() > len(first.failed):
        first = next((harm for harm in case.harms if harm.kind is HarmKind.STALL), first)
    if first.finding and isinstance(facts := first.finding.facts, Stall):
        confidence = (
            Confidence.CERTAIN if facts.failed_scrapes else Confidence.LIKELY if facts.held else Confidence.POSSIBLE
        )
        return Explanation(first.finding, confidence, first.replica)
    return None


def _errors(case: Case) -> Explanation | None:
    finding = case.first.finding
    if not finding or not isinstance(facts := finding.facts, Errors):
        return None
    is_inferred = facts.made_by is Maker.UNKNOWN or facts.pattern in (Pattern.LOST_BATCHES, Pattern.RATE_LIMIT)
    return Explanation(finding, Confidence.LIKELY if is_inferred else Confidence.CERTAIN, finding.subject)


BAD_REPLIES = Cause(FindingCode.BAD_REPLIES, _bad_replies)
OUTAGE = Cause(FindingCode.OUTAGE, _outage)
STALL = Cause(FindingCode.STALL, _stall)
ERRORS = Cause(FindingCode.ERRORS, _errors)
