"""Harms and findings, joined into incidents with one cause each.

Harms that run into each other are one case, and the causes are asked about each case. Findings from the same time
become its symptoms. What is left over hurt nobody that we saw, and is told as a risk.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from reports.analysis.diagnosis.causes import CAUSES, unexplained
from reports.analysis.diagnosis.causes.case import Case, Explanation
from reports.analysis.diagnosis.causes.events import subject_of
from reports.analysis.diagnosis.checks.buffering import Lumps
from reports.analysis.diagnosis.checks.lesser_flaws import LesserFlaws
from reports.analysis.diagnosis.codes import Confidence, FindingCode, HarmKind
from reports.analysis.diagnosis.context import CheckContext
from reports.analysis.diagnosis.contrast import Calm, Contrast
from reports.analysis.diagnosis.findings import Finding, overlaps
from reports.analysis.diagnosis.harms.harm import Harm, SlowHarm, widest_slow_harm
from reports.analysis.diagnosis.queueing import queue_in
from telemetry.service.spells import WHOLE, Lane, Sign, Spell
from telemetry.spans import join_neighbours

_Spanning = TypeVar("_Spanning", Harm, Finding)
SAME_INCIDENT_S = 5
_FEW_FAILED_SHARE, _BRIEF_SHARE = 0.1, 0.75
_QUICK_PERCENT, _FELT_WAIT_MS = 5, 1000
# These are settings or states, which neither follow from a harm nor lead to a symptom.
_STANDING = (FindingCode.BAD_REPLIES, FindingCode.BUFFERING, FindingCode.MEMORY_PRESSURE, FindingCode.MIXED_COUNTERS)
_EVENTS = (FindingCode.ROTATION, FindingCode.RESTART_LOOP, FindingCode.RESTART, FindingCode.BYPASS)
_SLOWER = (FindingCode.GPU_CONTENTION, FindingCode.GPU_THROTTLED, FindingCode.SLOWDOWN)
# With any of these, output falls and requests pile up at once, which is no sign of a knee.
_MIMIC_A_KNEE = (FindingCode.ERRORS, FindingCode.OUTAGE, FindingCode.STALL, *_SLOWER, *_EVENTS[:3])


@dataclass(kw_only=True)
class Incident:
    start_s: float
    end_s: float
    harm: HarmKind
    cause: Finding
    subject: str | None
    confidence: Confidence
    requests_affected: int | None
    requests_failed: int = 0  # among them
    requests_held: int = 0  # and those that waited through an outage or a stall
    service: Lane = WHOLE
    harms: list[Harm]  # none for a risk
    symptoms: list[Finding]
    contrast: Contrast | None = None

    @property
    def findings(self) -> list[Finding]:
        return [
            self.cause,
            *sorted(self.symptoms, key=lambda finding: (finding.start_s, finding.code, finding.subject or "")),
        ]

    @property
    def longest_first(self) -> list[Finding]:
        """The cause leads, unless something that it led to lasted far longer."""
        findings = sorted(self.findings, key=lambda finding: -finding.duration_s)
        is_brief = self.cause.duration_s < _BRIEF_SHARE * findings[0].duration_s
        return findings if is_brief else sorted(findings, key=lambda finding: finding is not self.cause)

    @property
    def slow(self) -> SlowHarm | None:
        return widest_slow_harm(self.harms)


def find_incidents(
    context: CheckContext, calm: Calm, harms: Sequence[Harm], findings: Sequence[Finding]
) -> list[Incident]:
    incidents: dict[int, Incident] = {}  # by their cause's identity, since one restart loop may bring many harms
    related = [finding for finding in findings if finding.code not in _STANDING]
    for group in (part for whole in _in_groups(harms) for part in _by_service(whole)):
        start_s, end_s = group[0].start_s, max(harm.end_s for harm in group)
        near = [finding for finding in related if overlaps(start_s, end_s, [finding], SAME_INCIDENT_S)]
        incident = _explained(Case(context, calm.among(context.rows_of(_service_of(group))), group, near))
        if earlier := incidents.get(id(incident.cause)):
            incident = _incident(
                context,
                earlier.harms + incident.harms,
                Explanation(incident.cause, incident.confidence, incident.subject),
                earlier.symptoms + incident.symptoms,
                earlier.contrast,
            )
        incidents[id(incident.cause)] = incident
    left = []
    for finding in (finding for finding in related if id(finding) not in incidents):
        owners = (
            i for i in incidents.values() if overlaps(finding.start_s, finding.end_s, [i, i.cause], SAME_INCIDENT_S)
        )
        if (owner := next(owners, None)) is None:
            left.append(finding)
        elif _adds_to(owner, finding):
            owner.symptoms.append(finding)
    risks = [*_in_groups(left), *([finding] for finding in findings if finding.code in _STANDING)]
    return [*incidents.values(), *(_risk(context, group) for group in risks)]


def _in_groups(spans: Sequence[_Spanning]) -> list[list[_Spanning]]:
    def belong(earlier: list[_Spanning], later: list[_Spanning]) -> bool:
        return later[0].start_s <= max(map(_reach_s, earlier)) + SAME_INCIDENT_S

    return join_neighbours([[span] for span in sorted(spans, key=lambda span: span.start_s)], belong, list.__add__)


def _reach_s(span: Harm | Finding) -> float:
    return max(span.end_s, span.reach_s) if isinstance(span, Harm) else span.end_s


def _by_service(group: list[Harm]) -> list[list[Harm]]:
    """Two models that suffer in different ways are two incidents, unless the whole target suffered too."""
    parts = {service: [harm for harm in group if harm.service == service] for service in (h.service for h in group)}
    worst = {min((harm.kind for harm in part), key=list(HarmKind).index) for part in parts.values()}
    if WHOLE in parts or len(worst) == 1:
        return [group]
    return [own for part in parts.values() for own in _in_groups(part)]


def _explained(case: Case) -> Incident:
    queue = queue_in(case) if case.first.kind is not HarmKind.OUTAGE or case.work else None
    case.findings[:0] = [queue] if queue else []
    explanation = next(filter(None, (cause.explain(case) for cause in CAUSES)), None) or unexplained.explain(
        case, CAUSES
    )
    symptoms = [finding for finding in (*(harm.finding for harm in case.harms), queue) if finding]
    return _incident(case.context, case.harms, explanation, symptoms, case.contrast)


def _incident(
    context: CheckContext,
    harms: list[Harm],
    explanation: Explanation,
    symptoms: list[Finding],
    contrast: Contrast | None,
) -> Incident:
    spells = [harm.spell for harm in harms if harm.spell]
    failed, held = sum(spell.failed for spell in spells), sum(spell.held for spell in spells)
    slow = {row for harm in harms if harm.kind is HarmKind.SLOW for row in harm.delayed.tolist()}
    affected = failed + held + len(slow) * context.traffic.stride or sum(_counted(spell) for spell in spells)
    kinds = {harm.kind for harm in harms}
    if explanation.finding.code is FindingCode.STALL:
        kinds = kinds - {HarmKind.ERRORS} | {HarmKind.STALL}
    elif (
        explanation.finding.code not in (FindingCode.ERRORS, FindingCode.BAD_REPLIES)
        and HarmKind.SLOW in kinds
        and failed < _FEW_FAILED_SHARE * affected
    ):
        kinds -= {HarmKind.ERRORS}
    return Incident(
        start_s=min(harm.start_s for harm in harms),
        end_s=max(harm.end_s for harm in harms),
        harm=min(kinds, key=list(HarmKind).index),
        cause=explanation.finding,
        subject=explanation.subject,
        confidence=explanation.confidence,
        requests_affected=affected or (0 if len(context.traffic) else None),
        requests_failed=failed,
        requests_held=held,
        service=_service_of(harms),
        harms=harms,
        symptoms=[finding for finding in symptoms if finding is not explanation.finding],
        contrast=contrast,
    )


def _service_of(harms: Sequence[Harm]) -> Lane:
    services = {harm.service for harm in harms}
    return services.pop() if len(services) == 1 else WHOLE


def _counted(spell: Spell) -> int:
    """The requests that a server or a proxy counted, where we have no rows."""
    return 0 if spell.sign in (Sign.HEALTH, Sign.CANARY) else spell.counted


def _adds_to(incident: Incident, finding: Finding) -> bool:
    if finding.code is FindingCode.PAST_KNEE:
        return incident.cause.code not in _MIMIC_A_KNEE
    is_told = any(
        f.code is FindingCode.SATURATION and overlaps(f.start_s, f.end_s, [finding]) for f in incident.findings
    )
    return not (finding.code is FindingCode.SATURATION and is_told)


def _risk(context: CheckContext, group: list[Finding]) -> Incident:
    """An event is the cause of what came with it. Otherwise a low clock or a queue is, or else whatever came first."""
    order = (*_EVENTS, FindingCode.GPU_THROTTLED, FindingCode.SATURATION)
    cause = min(group, key=lambda finding: (*order, finding.code).index(finding.code))
    has_queued = cause.code is FindingCode.SATURATION
    affected = _queued(context, cause) if has_queued else 0 if len(context.traffic) else None
    is_felt = cause.code is FindingCode.BUFFERING or (has_queued and affected != 0)
    if isinstance(cause.facts, Lumps):
        affected = cause.facts.lumps
    elif isinstance(cause.facts, LesserFlaws):
        affected = cause.facts.flawed
    return Incident(
        start_s=cause.start_s,
        end_s=cause.end_s,
        harm=HarmKind.SLOW if is_felt else HarmKind.RISK,
        cause=cause,
        subject=subject_of(context, cause),
        confidence=Confidence.CERTAIN,
        requests_affected=affected,
        harms=[],
        symptoms=[finding for finding in group if finding is not cause],
    )


def _queued(context: CheckContext, queue: Finding) -> int | None:
    """Those that waited for a first token noticeably longer than the quickest do. None where that cannot be seen."""
    traffic = context.traffic
    waits_ms = np.where(np.isnan(traffic.first_ms), traffic.ttft_ms, traffic.first_ms)
    if not np.isfinite(own_ms := waits_ms[traffic.sent_in(queue.start_s, queue.end_s)]).any():
        return None
    quick_ms = np.nanpercentile(waits_ms, _QUICK_PERCENT)
    return int((own_ms > max(context.limits.slow_factor * quick_ms, quick_ms + _FELT_WAIT_MS)).sum()) * traffic.stride


def severity(incident: Incident) -> tuple[float, ...]:
    """The worst sorts first."""
    down_s = sum(harm.end_s - harm.start_s for harm in incident.harms if harm.kind is HarmKind.OUTAGE)
    length_s = incident.end_s - incident.start_s
    return (
        not incident.harms,
        -down_s,
        -(incident.requests_affected or 0),
        incident.cause.code not in _EVENTS,
        -length_s,
        incident.start_s,
    )
