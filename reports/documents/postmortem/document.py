"""The post-mortem as a person reads it: what happened first, the evidence after."""

import math
from collections.abc import Iterator, Sequence

from reports.analysis.diagnosis.codes import FindingCode, HarmKind
from reports.analysis.diagnosis.findings import Finding, overlaps
from reports.analysis.diagnosis.incidents import Incident
from reports.analysis.diagnosis.postmortem import Diagnosis
from reports.analysis.diagnosis.targets import TargetDiagnoses
from reports.blocks import Block, Bullets, Chart, Code, Document, Heading, SpanText, Table, Text
from reports.charts.data import Mark
from reports.charts.panels import Panel, event_marks, panel_chart
from reports.documents.ceiling import headroom_rows
from reports.documents.peaks import peak_rows
from reports.documents.phrases import describe, missing_records, simulated_label
from reports.documents.postmortem.accounts import doubt_words, need_words, ruled_out_words
from reports.documents.postmortem.exhibits import conditions_table, harm_marks, incident_chart
from reports.documents.postmortem.sentences import clock_of, incident_sentence, remedy_of, wording
from reports.documents.postmortem.wording import code_name
from reports.words import capitalised, count, moment, ms, number, percent, span
from telemetry.records import WITHOUT_OWN_ROWS

_TOLD_INCIDENTS = 12
_TOLD_SYMPTOMS = 8
_LISTED_EVENTS = 15
_EVENT_NEAR_S = 60  # where there are too many events to list, those so near an incident are chosen
# The link to an incident shows this much time around it.
_LEAST_MARGIN_S = 1
_MARGIN_SHARE = 0.1
_NO_CEILING = "unknown: run 'tidegauge ceiling' on this target (for logs, name the target with 'import --target')"


def postmortem_document(
    diagnosis: Diagnosis | TargetDiagnoses, charts: bool = True, is_zoomed: bool = False
) -> Document:
    if isinstance(diagnosis, Diagnosis):
        return _of_one_target(diagnosis, charts, is_zoomed)
    names = [one.target or "runs with no target" for one in diagnosis.each]
    rows = [
        [name, number(len(one.incidents)), percent(one.impact.availability)]
        for name, one in zip(names, diagnosis.each, strict=True)
    ]
    blocks: list[Block] = [Table(["target", "incidents", "availability"], rows)]
    for name, one in zip(names, diagnosis.each, strict=True):
        blocks += [Heading(f"Target: {name}"), *_of_one_target(one, charts, is_zoomed).blocks]
    start_s, runs = min(one.span_s[0] for one in diagnosis.each), (run for one in diagnosis.each for run in one.runs)
    return Document(f"Post-mortem: {moment(start_s)}", f"Runs: {', '.join(run.title for run in runs)}", blocks)


def _of_one_target(diagnosis: Diagnosis, charts: bool, is_zoomed: bool) -> Document:
    runs, report = diagnosis.runs, diagnosis.report
    blocks: list[Block] = [*simulated_label(any(run.simulated for run in runs)), *_opening(diagnosis)]
    blocks += missing_records(report.figures.generator.gaps)
    for index, incident in enumerate(diagnosis.incidents[:_TOLD_INCIDENTS], 1):
        chart = incident_chart(diagnosis, incident, is_zoomed) if charts else None
        blocks += _incident(diagnosis, index, incident, chart)
    if diagnosis.incidents:
        blocks += [Heading("Impact"), Table(None, list(_impact(diagnosis)))]
    blocks += _timeline(diagnosis, charts)
    start_s, end_s = diagnosis.span_s
    blocks += [Heading("The whole span"), Table(None, [*peak_rows(report, end_s - start_s), *_headroom(diagnosis)])]
    ruled_out = [(item.code, f"{capitalised(ruled_out_words(diagnosis, item))}.") for item in diagnosis.ruled_out]
    blocks += _by_words("Ruled out", ruled_out)
    not_checked = [(item.code, f"Needs {need_words(diagnosis, item)}.") for item in diagnosis.not_checked]
    blocks += _by_words("Not checked", not_checked)
    if len(runs) == 1:
        return Document(f"Post-mortem: {runs[0].title}", describe(runs[0]), blocks)
    return Document(f"Post-mortem: {moment(start_s)}", f"Runs: {', '.join(run.title for run in runs)}", blocks)


def _by_words(heading: str, items: Sequence[tuple[FindingCode, str]]) -> list[Block]:
    names: dict[str, list[str]] = {}
    for code, words in items:
        names.setdefault(words, []).append(code_name(code))
    return [Heading(heading), Table(None, [[", ".join(some), words] for words, some in names.items()])] if names else []


def _headroom(diagnosis: Diagnosis) -> list[list[str]]:
    if not (diagnosis.ceiling and diagnosis.headroom):
        return [["Headroom", _NO_CEILING]]
    run = diagnosis.ceiling.run
    source = f"{run.title}, found with {run.scenario} traffic at {moment(run.created_at)}"
    return [*headroom_rows(diagnosis.ceiling, diagnosis.headroom), ["From the ceiling", source]]


def incident_texts(diagnosis: Diagnosis, most: int) -> Iterator[Text]:
    """Each links to its span, with a margin that shows how things were around it."""
    for index, incident in enumerate(diagnosis.incidents[:most], 1):
        margin_s = max(_LEAST_MARGIN_S, _MARGIN_SHARE * (incident.end_s - incident.start_s))
        start_s, end_s = math.floor(incident.start_s - margin_s), math.ceil(incident.end_s + margin_s)
        text = SpanText(incident_sentence(diagnosis, incident), start_s, end_s)
        yield Text(text, "warn" if incident.harm is HarmKind.RISK else "bad", f"{index}.")


def _opening(diagnosis: Diagnosis) -> Iterator[Text]:
    incidents, doubts = diagnosis.incidents, "; ".join(doubt_words(diagnosis))
    yield from incident_texts(diagnosis, _TOLD_INCIDENTS)
    if rest := incidents[_TOLD_INCIDENTS:]:
        yield Text(f"{count(len(rest), 'smaller incident')} more can be had with --json.")
    if diagnosis.is_quiet:
        yield Text(
            "It was quiet: no burst of failures, no stall, and no time much slower than the rest of the run.", "good"
        )
    elif doubts:
        yield Text(f"There may be more: {doubts}." if incidents else f"No incident was found, but {doubts}.", "warn")
    yield Text(_coverage(diagnosis))
    for caveat in (wording(diagnosis, finding) for finding in diagnosis.caveats):
        yield Text(f"{caveat.observed} {caveat.remedy}", "warn", "Generator-limited:")


def _coverage(diagnosis: Diagnosis) -> str:
    totals, impact, (start_s, end_s) = diagnosis.report.figures.totals, diagnosis.impact, diagnosis.span_s
    text = f"This covers {span(end_s - start_s)} from {moment(start_s)}."
    if totals.requests:
        p95 = f", at a p95 latency of {ms(totals.latency_ms.p95)}" if totals.latency_ms.count else ""
        text += f" The server answered {number(totals.ok)} of {count(totals.requests, 'request')}{p95}."
    elif own := diagnosis.report.figures.server_totals:
        text += f" By its own count, the server took on {count(own.requests, 'request')}."
    if diagnosis.incidents and impact.visitors_affected:
        text += (
            f" {number(impact.visitors_affected)} of {count(impact.visitors, 'visitor')} had a failed or slow request."
        )
    return text


def _incident(diagnosis: Diagnosis, index: int, incident: Incident, chart: Chart | None) -> Iterator[Block]:
    cause, symptoms = incident.cause, incident.findings[len(incident.causes) :]
    words, clock = wording(diagnosis, cause), clock_of(diagnosis)
    yield Heading(f"{index}. {capitalised(words.title)}")
    if chart:
        yield chart
    if table := conditions_table(diagnosis, incident):
        yield table
    yield Text(words.observed, label="Observed:")
    if words.inferred:
        yield Text(words.inferred, label="Inferred:")
    if incident.causes[1:] or incident.causes[0].share < 1:
        rows = [
            [capitalised(wording(diagnosis, one.finding).title), percent(one.share), one.confidence]
            for one in incident.causes
        ]
        yield Table(["cause", "share of the harm (modelled)", "confidence"], rows)
    if symptoms:
        told = [(finding, wording(diagnosis, finding)) for finding in symptoms[:_TOLD_SYMPTOMS]]
        bullets = [f"From {clock(finding.start_s)}, {said.title}. {said.observed}" for finding, said in told]
        if len(symptoms) > len(told):
            bullets.append(f"And {number(len(symptoms) - len(told))} more, in --json.")
        yield Heading("What came with it", 3)
        yield Bullets(bullets)
    others = (one.finding for one in incident.causes[1:] if one.finding.code is not FindingCode.UNEXPLAINED)
    for remedy in dict.fromkeys(remedy_of(diagnosis, finding) for finding in (_to_remedy(incident), *others)):
        yield Text(remedy, label="Remedy:")
    yield Code(cause.query, "The evidence, as a query for 'tidegauge sql'")


def _to_remedy(incident: Incident) -> Finding:
    """The cause, unless the proxy's lag was most of an outage: replicas do restart, and the lag need not follow."""
    lags = (f for f in incident.symptoms if f.code is FindingCode.PROXY_LAG)
    is_brief = incident.cause.code in (FindingCode.RESTART, FindingCode.OUTAGE)
    outages = [harm for harm in incident.harms if harm.kind is HarmKind.OUTAGE]
    down_s = sum(harm.end_s - harm.start_s for harm in outages) or incident.end_s - incident.start_s
    return next((lag for lag in lags if is_brief and 2 * lag.duration_s >= down_s), incident.cause)


def _impact(diagnosis: Diagnosis) -> Iterator[list[str]]:
    impact, totals = diagnosis.impact, diagnosis.report.figures.totals
    if totals.requests:
        yield ["Failed requests", f"{number(impact.failed_requests)} ({percent(totals.error_share)})"]
        above = ms(impact.slow_above_ms)
        slow = f"{number(impact.slow_requests)} were delayed by an incident, or took over {above} during one"
        yield ["Slow requests", slow if impact.slow_above_ms else "unknown: no latencies"]
        affected = f"{number(impact.visitors_affected)} of {number(impact.visitors)}"
        yield ["Visitors affected", affected if impact.visitors else "unknown"]
    else:
        hint = " ('tidegauge record' keeps them)" if diagnosis.runs[0].source in WITHOUT_OWN_ROWS else ""
        yield ["Requests and visitors affected", f"unknown: there are no per-request rows{hint}"]
    if impact.availability is None:
        yield ["Availability", "unknown"]
    else:
        yield ["Availability", f"{percent(impact.availability)} of the time ({span(impact.downtime_s)} down)"]


def marks_of(diagnosis: Diagnosis) -> list[Mark]:
    shaded = [mark for n, incident in enumerate(diagnosis.incidents, 1) for mark in harm_marks(incident, str(n))]
    return [*shaded, *event_marks(diagnosis.context.events)]


def _timeline(diagnosis: Diagnosis, charts: bool) -> Iterator[Block]:
    (start_s, end_s), clock = diagnosis.span_s, clock_of(diagnosis)
    events = [event for event in diagnosis.context.events if start_s <= event.ts <= end_s]
    has_outcomes = diagnosis.report.figures.totals.requests or diagnosis.context.is_fpga
    panels = [Panel.OUTCOMES, Panel.LATENCY] if has_outcomes else [Panel.TOKENS]
    series = diagnosis.series(start_s, end_s)
    drawn = [chart for panel in panels if charts and (chart := panel_chart(panel, series, marks_of(diagnosis)))]
    if drawn or events:
        yield Heading("Timeline", is_for_charts=not events)
    yield from drawn
    key = ["Shading marks harm, by the incident's number."] if diagnosis.incidents else []
    if events:
        key.append("Dashed lines mark these events:")
    if drawn and key:
        yield Text(" ".join(key), is_for_charts=True)
    if events:
        listed = events
        if len(events) > _LISTED_EVENTS:
            listed = [e for e in events if overlaps(e.ts, e.ts, diagnosis.incidents, _EVENT_NEAR_S)] or events
        rows = [[clock(event.ts), event.text] for event in listed[:_LISTED_EVENTS]]
        if len(events) > len(rows):
            rows.append(["", f"and {len(events) - len(rows)} more, in the events table"])
        yield Table(None, rows)
