"""Harms and findings, joined into incidents.

Harms that run into each other are one incident, and so are those with one cause. Findings from the same time become its
symptoms. What is left over hurt nobody that we saw, and is told as a risk.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from reports.analysis.diagnosis.attribution import REAL_SHARE, Attribution
from reports.analysis.diagnosis.blame import Blame, Blamer, subject_of
from reports.analysis.diagnosis.causes import WORKLOAD_CODES
from reports.analysis.diagnosis.checks.backlog import queue_in
from reports.analysis.diagnosis.checks.buffering import Lumps
from reports.analysis.diagnosis.checks.kv_pressure import KvPressure
from reports.analysis.diagnosis.checks.lesser_flaws import LesserFlaws
from reports.analysis.diagnosis.codes import Confidence, FindingCode, HarmKind, worst_kind
from reports.analysis.diagnosis.context import CheckContext
from reports.analysis.diagnosis.findings import Finding, overlaps
from reports.analysis.diagnosis.harms.harm import Harm, SlowHarm, widest_slow_harm
from reports.analysis.diagnosis.thresholds import SAME_MOMENT_S
from telemetry.service.spells import WHOLE, Lane, Sign
from telemetry.spans import join_neighbours

_Spanning = TypeVar("_Spanning", Harm, Finding)
_FEW_FAILED_SHARE = 0.1  # a slow incident with fewer failures among its requests is still called slow
_BRIEF_SHARE = 0.75  # of its longest finding. A cause that lasted less is not listed first
_LEAST_TOLD_SHARE = 0.05
_QUICK_PERCENT = 5  # the percentile of waits that stands for having met no queue
_FELT_WAIT_MS = 1000
# These are settings or states, which neither follow from a harm nor lead to a symptom.
_STANDING = (FindingCode.BAD_REPLIES, FindingCode.BUFFERING, FindingCode.MEMORY_PRESSURE, FindingCode.MIXED_COUNTERS)
_DOWN = (FindingCode.ROTATION, FindingCode.FAILED_START, FindingCode.RESTART_LOOP, FindingCode.RESTART)
_FAILURES = (FindingCode.ERRORS, FindingCode.BAD_REPLIES)
_EVENTS = (*_DOWN, FindingCode.BYPASS)
_SLOWER = (FindingCode.GPU_CONTENTION, FindingCode.GPU_THROTTLED, FindingCode.DRAFT_COLLAPSE, FindingCode.SLOWDOWN)
# With these the server was at work, so a silence was only a long wait.
_AT_WORK = (FindingCode.COLD_START, FindingCode.LONG_PREFILL, *_SLOWER, *WORKLOAD_CODES)
# With any of these, output falls and requests pile up at once, which is no sign of a knee.
_MIMIC_A_KNEE = (FindingCode.ERRORS, FindingCode.OUTAGE, FindingCode.STALL, *_SLOWER, *_DOWN)


@dataclass(kw_only=True)
class Incident:
    start_s: float
    end_s: float
    harm: HarmKind
    causes: list[Blame]  # the largest first
    requests_affected: int | None
    requests_failed: int = 0  # among them
    requests_held: int = 0  # and those that waited through an outage or a stall
    service: Lane = WHOLE
    harms: list[Harm]  # none for a risk
    symptoms: list[Finding]
    attribution: Attribution | None = None  # of its widest slow harm
    all_harms: Sequence[Harm] = ()  # its own and the others', which its baseline must avoid

    @property
    def cause(self) -> Finding:
        return self.causes[0].finding

    @property
    def subject(self) -> str | None:
        return self.causes[0].subject

    @property
    def confidence(self) -> Confidence:
        return self.causes[0].confidence

    @property
    def findings(self) -> list[Finding]:
        return [
            *(blame.finding for blame in self.causes),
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


def find_incidents(blamer: Blamer, scattered: Sequence[Harm]) -> list[Incident]:
    """Each of `scattered` is an incident alone. Such failures span most of the run, so an overlap means nothing."""
    context, related = blamer.context, [finding for finding in blamer.findings if finding.code not in _STANDING]
    # The key is the identity of the leading cause, since one restart loop may bring many groups of harms.
    by_cause: dict[int, tuple[list[Harm], list[Blame]]] = {}
    for group in (part for whole in _in_groups(blamer.harms) for part in _by_service(whole)):
        blames = blamer.blames(group)
        harms, earlier = by_cause.setdefault(id(blamer.merged(blames)[0].finding), ([], []))
        harms += group
        earlier += blames
    incidents = [_incident(blamer, harms, blames) for harms, blames in by_cause.values()]
    left = []
    told = {id(finding) for incident in incidents for finding in incident.findings}
    for finding in (finding for finding in related if id(finding) not in told):
        if (owner := next((one for one in incidents if _came_with(one, finding)), None)) is None:
            left.append(finding)
        elif _adds_to(owner, finding):
            owner.symptoms.append(finding)
    incidents += [_incident(blamer, [harm], blamer.blames([harm])) for harm in scattered]
    risks = [group for group in _in_groups(left) if any(one.is_a_risk for one in group)]
    risks += ([finding] for finding in blamer.findings if finding.code in _STANDING)
    return [*incidents, *(_risk(context, group) for group in risks)]


def _came_with(incident: Incident, finding: Finding) -> bool:
    spans_s = [*incident.cause.spans_s, *((harm.start_s, harm.end_s) for harm in incident.harms)]
    return any(overlaps(*span_s, [finding], SAME_MOMENT_S) for span_s in spans_s)


def _in_groups(spans: Sequence[_Spanning]) -> list[list[_Spanning]]:
    def belong(earlier: list[_Spanning], later: list[_Spanning]) -> bool:
        reach_s = max(span.reach_s if isinstance(span, Harm) else span.end_s for span in earlier)
        return later[0].start_s <= reach_s + SAME_MOMENT_S

    return join_neighbours([[span] for span in sorted(spans, key=lambda span: span.start_s)], belong, list.__add__)


def _by_service(group: list[Harm]) -> list[list[Harm]]:
    """Two models that suffer in different ways are two incidents, unless the whole target suffered too."""
    parts = {service: [harm for harm in group if harm.service == service] for service in (h.service for h in group)}
    worst = {worst_kind(harm.kind for harm in part) for part in parts.values()}
    if WHOLE in parts or len(worst) == 1:
        return [group]
    return [own for part in parts.values() for own in _in_groups(part)]


def _incident(blamer: Blamer, harms: list[Harm], blames: list[Blame]) -> Incident:
    context, (lead, *rest) = blamer.context, blamer.merged(blames)
    causes = [lead, *(blame for blame in rest if _is_worth_telling(blame, lead))]
    failed, held, affected = counts_of(context, harms)
    kinds, code = {harm.kind for harm in harms}, lead.finding.code
    has_few_failures = failed < _FEW_FAILED_SHARE * affected and code not in _FAILURES
    if not failed and all(blame.finding.code in _AT_WORK for blame in causes):
        kinds = {HarmKind.SLOW}
    elif code is FindingCode.STALL or (HarmKind.SLOW in kinds and has_few_failures):
        kinds = kinds - {HarmKind.ERRORS} or kinds
    widest = widest_slow_harm(harms)
    attribution = blamer.attributions.get(widest) if widest else None
    symptoms = [*(harm.finding for harm in harms), *(symptom for blame in causes for symptom in blame.symptoms)]
    if attribution and code is not FindingCode.SATURATION:
        symptoms.append(queue_in(attribution))
    unique = {id(one): one for one in symptoms if one and all(one is not blame.finding for blame in causes)}
    return Incident(
        start_s=min(harm.start_s for harm in harms),
        end_s=max(harm.end_s for harm in harms),
        harm=worst_kind(kinds),
        causes=causes,
        requests_affected=affected or (0 if len(context.traffic) else None),
        requests_failed=failed,
        requests_held=held,
        service=harms[0].service if len({harm.service for harm in harms}) == 1 else WHOLE,
        harms=harms,
        symptoms=list(unique.values()),
        attribution=attribution,
        all_harms=blamer.harms,
    )


def counts_of(context: CheckContext, harms: Sequence[Harm]) -> tuple[int, int, int]:
    """The requests that failed, those that were held, and all that were affected."""
    spells = [harm.spell for harm in harms if harm.spell]
    failed = sum(harm.spell.failed if harm.spell else len(harm.failed) * context.failures.stride for harm in harms)
    held = sum(spell.held for spell in spells)
    slow = {row for harm in harms if harm.kind is HarmKind.SLOW for row in harm.delayed.tolist()}
    slow -= {row for harm in harms if harm.spell for row in harm.delayed.tolist()}
    # Where we have no rows, a server or a proxy may have counted them.
    counted = sum(spell.counted for spell in spells if spell.sign not in (Sign.HEALTH, Sign.CANARY))
    return failed, held, failed + held + len(slow) * context.traffic.stride or counted


def _is_worth_telling(blame: Blame, lead: Blame) -> bool:
    """A fault with a harm of its own is always told, however small that is beside the leading cause's."""
    if blame.finding.code in (FindingCode.UNEXPLAINED, FindingCode.SATURATION):
        return blame.share >= REAL_SHARE
    return blame.share >= _LEAST_TOLD_SHARE or set(blame.harms).isdisjoint(lead.harms)


def _adds_to(incident: Incident, finding: Finding) -> bool:
    if finding.code is FindingCode.PAST_KNEE:
        return incident.cause.code not in _MIMIC_A_KNEE
    if finding.code is FindingCode.SATURATION:  # one account of a queue is enough
        queues = (one for one in incident.findings if one.code is FindingCode.SATURATION)
        return not overlaps(finding.start_s, finding.end_s, queues)
    return True


def _risk(context: CheckContext, group: list[Finding]) -> Incident:
    """An event is the cause of what came with it. Otherwise a low clock or a queue is, or else whatever came first."""
    order = (*_EVENTS, FindingCode.GPU_THROTTLED, FindingCode.SATURATION)
    cause = min((one for one in group if one.is_a_risk), key=lambda one: (*order, one.code).index(one.code))
    has_queued = cause.code is FindingCode.SATURATION
    affected = 0 if len(context.traffic) else None
    if has_queued:
        affected = _queued(context, cause)
    is_felt = cause.code is FindingCode.BUFFERING or (has_queued and affected != 0)
    harm = HarmKind.SLOW if is_felt else HarmKind.RISK
    if isinstance(cause.facts, KvPressure) and cause.facts.failed:
        harm, affected = HarmKind.ERRORS, cause.facts.failed
    elif isinstance(cause.facts, Lumps):
        affected = cause.facts.lumps
    elif isinstance(cause.facts, LesserFlaws):
        affected = cause.facts.flawed
    return Incident(
        start_s=cause.start_s,
        end_s=cause.end_s,
        harm=harm,
        causes=[Blame(cause, subject_of(context, cause), Confidence.CERTAIN, affected or 0, [])],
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
    affected, length_s = incident.requests_affected or 0, incident.end_s - incident.start_s
    return not incident.harms, -down_s, -affected, incident.cause.code not in _EVENTS, -length_s, incident.start_s
