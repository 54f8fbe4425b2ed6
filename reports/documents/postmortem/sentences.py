"""The one sentence for an incident: when, what users suffered, the cause, and how sure we are."""

from collections.abc import Callable

from reports.analysis.diagnosis.codes import Confidence, FindingCode, HarmKind
from reports.analysis.diagnosis.expectation import Measure
from reports.analysis.diagnosis.findings import Finding
from reports.analysis.diagnosis.harms.errors import Errors
from reports.analysis.diagnosis.incidents import Incident
from reports.analysis.diagnosis.postmortem import Diagnosis
from reports.documents.postmortem import load_words, service_words, setup_words  # noqa: F401  (they register their words)
from reports.documents.postmortem.wording import Setting, Wording, times, words_for
from reports.words import clock_within, count, number, span

_BECAUSE = {Confidence.CERTAIN: "because", Confidence.LIKELY: "likely because", Confidence.POSSIBLE: "possibly because"}
_WHAT_WAS_SLOW = {
    Measure.REPLY: "replies",
    Measure.FIRST_TOKEN: "first tokens",
    Measure.ANY_FIRST_TOKEN: "first tokens",
    Measure.PACE: "tokens",
    Measure.COMPUTE: "jobs",
}


def clock_of(diagnosis: Diagnosis) -> Callable[[float], str]:
    """Incidents may reach past the span that was asked for."""
    return clock_within(*diagnosis.told_span_s)


def wording(diagnosis: Diagnosis, finding: Finding) -> Wording:
    burst = diagnosis.report.figures.peaks.heaviest_burst
    return words_for(finding.facts, Setting(finding, diagnosis.context.is_fpga, clock_of(diagnosis), burst))


def incident_sentence(diagnosis: Diagnosis, incident: Incident) -> str:
    clock, words = clock_of(diagnosis), wording(diagnosis, incident.cause)
    when = f"From {clock(incident.start_s)} to {clock(incident.end_s)}"
    if not incident.harms:
        no_harm = "; no request was seen to suffer" * (incident.requests_affected == 0)
        return f"{when}, {words.title}{no_harm}."
    if incident.cause.code is FindingCode.UNEXPLAINED:
        return f"{when}, {_suffering(diagnosis, incident)}, and no cause was found."
    return f"{when}, {_suffering(diagnosis, incident)}, {_BECAUSE[incident.confidence]} {words.reason or words.title}."


def _suffering(diagnosis: Diagnosis, incident: Incident) -> str:
    affected, slow = incident.requests_affected, incident.slow
    about = "about " * (diagnosis.context.traffic.stride > 1)
    failed = f"{about}{count(incident.requests_failed, 'request')} failed"
    if incident.harm is HarmKind.OUTAGE:
        outages = [harm for harm in incident.harms if harm.kind is HarmKind.OUTAGE]
        down = f"nothing was served for {span(sum(harm.end_s - harm.start_s for harm in outages))}"
        down += f", in {len(outages)} spells," * (len(outages) > 1)
        return (
            f"{down} and {failed}"
            if incident.requests_failed
            else f"{down} and {count(affected, 'request')} went without an answer"
            if affected
            else down.rstrip(",")
        )
    if incident.harm is HarmKind.STALL:
        held = f"{about}{count(affected, 'request')} waited up to {span(incident.end_s - incident.start_s)}"
        return (
            (held + f" and {number(incident.requests_failed)} failed" * bool(incident.requests_failed))
            if affected
            else "requests were held without output"
        )
    if isinstance(facts := incident.cause.facts, Errors) and len(incident.harms) == 1:
        return f"{number(facts.failed)} of {count(facts.requests, 'request')} failed"
    if not slow:
        return failed
    what = _WHAT_WAS_SLOW[slow.slowness.measure] + (f" from {slow.replica}" if slow.replica else "")
    took = f"{f'{about}{number(affected)} ' * slow.is_patchy}{what} took {times(slow.slowness.factor)} as long as usual"
    return f"{took} and {failed}" if incident.requests_failed else took
