"""Causes that are on record: a rotation, a restart, or load that went round the proxy."""

from collections.abc import Callable

from reports.analysis.diagnosis.causes.case import Case, Cause, Explanation
from reports.analysis.diagnosis.checks.restart import Restart
from reports.analysis.diagnosis.checks.restart_signs import RestartSign
from reports.analysis.diagnosis.codes import Confidence, FindingCode, HarmKind
from reports.analysis.diagnosis.context import CheckContext
from reports.analysis.diagnosis.findings import Finding

_CLOCKS_APART_S = 5
_RESTART_FELT_WITHIN_S = 60


def subject_of(context: CheckContext, finding: Finding) -> str | None:
    """A finding's subject may be a model, a unit or a host. An incident's is only ever a replica."""
    return context.replica_on(finding.subject) if finding.subject else None


def _on_record(code: FindingCode, explains: Callable[[Case, Finding], bool], confidence: Confidence) -> Cause:
    def explain(case: Case) -> Explanation | None:
        if not (found := [finding for finding in case.findings if finding.code is code and explains(case, finding)]):
            return None
        subjects = {subject_of(case.context, finding) for finding in case.findings if finding.code is code}
        latest = max(found, key=lambda finding: finding.start_s)
        return Explanation(latest, confidence, subjects.pop() if len(subjects) == 1 else None)

    return Cause(code, explain)


def _came_first(case: Case, finding: Finding) -> bool:
    """A restart that followed a hang was its cure."""
    return finding.start_s <= case.first.evident_s + _CLOCKS_APART_S


def _restart_explains(case: Case, restart: Finding) -> bool:
    """A replica that has long been down leaves the rest slower, but it fails no new requests."""
    is_recent = restart.start_s >= case.first.start_s - _RESTART_FELT_WITHIN_S
    if isinstance(facts := restart.facts, Restart) and facts.seen_by is RestartSign.HOST_JOURNAL:
        # A quiet journal's last line may be from long before the host went down, so the harm must last until its boot.
        return _came_first(case, restart) and (is_recent or max(harm.end_s for harm in case.harms) >= restart.end_s)
    is_only_copy = max(len(case.context.replicas), len(case.context.traffic.replicas)) <= 1
    return _came_first(case, restart) and (is_recent or is_only_copy or case.first.kind is HarmKind.SLOW)


def _bypass_explains(case: Case, bypass: Finding) -> bool:
    return (
        case.first.kind is HarmKind.SLOW and _came_first(case, bypass) and case.first.replica in (None, bypass.subject)
    )


def _missing_replica(case: Case) -> Explanation | None:
    """With no readings, a replica that went down shows only in that the others got all of the requests."""
    if (
        case.first.kind is not HarmKind.SLOW
        or case.context.readings.has_counters
        or not (replica := case.absent_replica)
    ):
        return None
    served = case.context.served(case.first.start_s, case.first.end_s)
    facts = Restart(seen_by=RestartSign.NO_REQUESTS, others_carried_load=True, ok=served.ok, failed=served.failed)
    finding = case.finding(FindingCode.RESTART, facts, "backend, count(*) AS requests", replica)
    return Explanation(finding, Confidence.POSSIBLE, replica)


ROTATION = _on_record(FindingCode.ROTATION, lambda case, _: case.first.kind is not HarmKind.SLOW, Confidence.CERTAIN)
RESTART_LOOP = _on_record(FindingCode.RESTART_LOOP, _came_first, Confidence.CERTAIN)
RESTART = _on_record(FindingCode.RESTART, _restart_explains, Confidence.LIKELY)
BYPASS = _on_record(FindingCode.BYPASS, _bypass_explains, Confidence.LIKELY)
MISSING_REPLICA = Cause(FindingCode.RESTART, _missing_replica)
