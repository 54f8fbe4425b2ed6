"""The one sentence for an incident: when, what users suffered, the cause, and how sure we are."""

from collections.abc import Callable
from dataclasses import replace

from reports.analysis.diagnosis.blame import Blame
from reports.analysis.diagnosis.causes.slowdown import Slowdown, last_of
from reports.analysis.diagnosis.codes import Confidence, FindingCode, HarmKind, worst_kind
from reports.analysis.diagnosis.findings import Finding
from reports.analysis.diagnosis.harms.errors import Errors
from reports.analysis.diagnosis.harms.harm import SlowHarm
from reports.analysis.diagnosis.impact import longest_wait_s
from reports.analysis.diagnosis.incidents import Incident, counts_of
from reports.analysis.diagnosis.lanes import Measure
from reports.analysis.diagnosis.postmortem import Diagnosis
from reports.documents.postmortem import (  # noqa: F401  (they register their words)
    error_words,
    gpu_words,
    load_words,
    reply_words,
    restart_words,
    service_words,
    setup_words,
)
from reports.documents.postmortem.flags import tried
from reports.documents.postmortem.wording import Wording, WordingContext, times, words_for
from reports.words import clock_within, count, number, percent, span

_MOST_TOLD = 3  # causes
_BECAUSE = {Confidence.CERTAIN: "because", Confidence.LIKELY: "likely because", Confidence.POSSIBLE: "possibly because"}
_WHAT_WAS_SLOW = {
    Measure.REPLY: "replies",
    Measure.ANY_REPLY: "replies",
    Measure.FIRST_TOKEN: "first tokens",
    Measure.PACE: "tokens",
    Measure.COMPUTE: "jobs",
}


def clock_of(diagnosis: Diagnosis) -> Callable[[float], str]:
    """Incidents may reach past the span that was asked for."""
    return clock_within(*diagnosis.told_span_s)


def wording(diagnosis: Diagnosis, finding: Finding) -> Wording:
    burst = diagnosis.report.figures.peaks.heaviest_burst
    context = diagnosis.context
    return words_for(
        finding.facts, WordingContext(finding, context.is_fpga, clock_of(diagnosis), burst, context.program)
    )


def remedy_of(diagnosis: Diagnosis, finding: Finding) -> str:
    sentences = tried(diagnosis.trials.get(id(finding), []), diagnosis.context.program)
    return " ".join([wording(diagnosis, finding).remedy, *sentences])


def incident_sentence(diagnosis: Diagnosis, incident: Incident) -> str:
    clock, words = clock_of(diagnosis), wording(diagnosis, incident.cause)
    when = f"From {clock(incident.start_s)} to {clock(incident.end_s)}"
    if name := incident.service.name:
        when += f", for {'the model ' if incident.service.model else ''}{name}"
    if not incident.harms:
        no_harm = "; no request was seen to suffer" if incident.requests_affected == 0 else ""
        return f"{when}, {words.title}{no_harm}."
    if incident.cause.code is FindingCode.UNEXPLAINED:
        return f"{when}, {_suffering(diagnosis, incident)}, and no cause was found."
    lead, *others = (blame for blame in incident.causes if blame.finding.code is not FindingCode.UNEXPLAINED)
    if not (others := others[: _MOST_TOLD - 1]):
        return f"{when}, {_suffering(diagnosis, incident)}, {_because(diagnosis, lead)}."
    if lead.harms[0] is others[0].harms[0]:
        reasons = (f"{_because(diagnosis, blame)} ({percent(blame.share)} of it)" for blame in (lead, *others))
        return f"{when}, {_suffering(diagnosis, incident)}, {', and '.join(reasons)}."
    first, *rest = (
        f"{_its_harm(diagnosis, incident, blame)}, {_because(diagnosis, blame)}." for blame in (lead, *others)
    )
    return " ".join([f"{when}, {first}", *(f"Besides, {sentence}" for sentence in rest)])


def _because(diagnosis: Diagnosis, blame: Blame) -> str:
    words = wording(diagnosis, blame.finding)
    return f"{_BECAUSE[blame.confidence]} {words.reason or words.title}"


def _its_harm(diagnosis: Diagnosis, incident: Incident, blame: Blame) -> str:
    """What users suffered from that cause alone, so that one fault is never given as the reason for another's harm."""
    theirs = {other.harms[0] for other in incident.causes} - {blame.harms[0]}
    harms = [harm for harm in blame.harms if harm not in theirs]
    failed, held, affected = counts_of(diagnosis.context, harms)
    harm = worst_kind(harm.kind for harm in harms)
    part = replace(incident, causes=[blame], harms=harms, harm=harm)
    return _suffering(diagnosis, replace(part, requests_failed=failed, requests_held=held, requests_affected=affected))


def _suffering(diagnosis: Diagnosis, incident: Incident) -> str:
    unserved = incident.requests_failed + incident.requests_held or incident.requests_affected
    affected, failed = count(unserved, "request"), number(incident.requests_failed)
    some_failed = f"{count(incident.requests_failed, 'request')} failed"
    if incident.cause.code is FindingCode.BAD_REPLIES:
        return some_failed if incident.requests_failed else "canary probes failed"
    if incident.harm is HarmKind.OUTAGE:
        if incident.requests_failed:
            waited = f", while {number(incident.requests_held)} more waited" if incident.requests_held else ""
            return f"{_downtime(incident)} and {some_failed}{waited}"
        if incident.requests_affected:
            return f"{_downtime(incident)} and {affected} went without an answer"
        return _downtime(incident)
    if incident.harm is HarmKind.STALL:
        if not incident.requests_affected:
            return "requests were held without output"
        longest_s = longest_wait_s(diagnosis.context, incident)
        pauses = sum(harm.kind is HarmKind.STALL for harm in incident.harms)
        waited = (
            f"{affected} waited through {pauses} pauses" if pauses > 1 else f"{affected} waited up to {span(longest_s)}"
        )
        return f"{waited} and {failed} failed" if incident.requests_failed else waited
    if isinstance(facts := incident.cause.facts, Errors) and len(incident.harms) == 1:
        return f"{number(facts.failed)} of {count(facts.requests, 'request')} failed"
    if not (slow := incident.slow) or incident.cause.code is FindingCode.COLD_START:
        if incident.requests_failed:
            return some_failed
        longest_s = longest_wait_s(diagnosis.context, incident)
        return f"{count(incident.requests_affected, 'request')} waited up to {span(longest_s)}"
    slowness = _slowness(incident, slow)
    if slow.is_patchy:
        about = "about " if diagnosis.context.traffic.stride > 1 else ""
        slowness = f"{about}{number(incident.requests_affected)} {slowness}"
    return f"{slowness} and {some_failed}" if incident.requests_failed else slowness


def _downtime(incident: Incident) -> str:
    outages = [harm for harm in incident.harms if harm.kind is HarmKind.OUTAGE]
    spells = f" in {len(outages)} spells" if len(outages) > 1 else ""
    return f"nothing was served for {span(sum(harm.end_s - harm.start_s for harm in outages))}{spells}"


def _slowness(incident: Incident, slow: SlowHarm) -> str:
    what = _WHAT_WAS_SLOW[slow.felt.measure] + (f" from {slow.replica}" if slow.replica else "")
    if isinstance(facts := incident.cause.facts, Slowdown) and facts.is_creep:
        return f"{what} came to take {times(max(slow.felt.factor(last_of(slow.rows)), slow.factor))} as long as usual"
    return f"{what} took {times(slow.factor)} as long as usual"
