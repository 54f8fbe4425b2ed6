"""The post-mortem as a person reads it: what happened first, the evidence after."""

from collections.abc import Iterator

from reports.analysis.diagnosis.codes import FindingCode
from reports.analysis.diagnosis.context import Finding
from reports.analysis.diagnosis.postmortem import Diagnosis, bounds
from reports.blocks import Block, Bullets, Code, Document, Heading, Table, Text
from reports.charts.data import Mark
from reports.charts.panels import Panel, event_marks, panel_chart
from reports.documents.ceiling import headroom_rows
from reports.documents.peaks import peak_rows
from reports.documents.phrases import describe, missing_records, simulated_label
from reports.words import clock, count, listed, moment, ms, number, percent, span
from telemetry.signals import Signal

_TOLD_INCIDENTS, _OPENING_INCIDENTS, _LISTED_EVENTS = 12, 3, 15
_TOLD_FINDINGS, _OPENING_SYMPTOMS = 8, 3
_QUIET_ERROR_SHARE = 0.05
_EVENT_NEAR_S = 60
_LEAST_CHART_MARGIN_S = 10.0
_FILLS_TIMELINE_SHARE = 0.8  # an incident's chart would then repeat the timeline's
_NO_CEILING = "unknown: run 'tidegauge ceiling' on this target (for logs, name the target with 'import --target')"


def postmortem_document(diagnosis: Diagnosis, charts: bool = True) -> Document:
    runs, report = diagnosis.runs, diagnosis.report
    blocks: list[Block] = [*simulated_label(any(run.simulated for run in runs)), *_opening(diagnosis)]
    blocks += missing_records(report.figures.generator.gaps)
    if diagnosis.incidents:
        blocks += [Heading("Impact"), Table(None, list(_impact(diagnosis)))]
    blocks += _timeline(diagnosis, charts)
    if diagnosis.incidents:
        blocks.append(Heading("Findings"))
        for index, incident in enumerate(diagnosis.incidents[:_TOLD_INCIDENTS], 1):
            blocks += _incident(diagnosis, index, incident, charts)
        if rest := diagnosis.incidents[_TOLD_INCIDENTS:]:
            blocks.append(Text(f"{count(len(rest), 'smaller incident')} more can be had with --json."))
    blocks += [Heading("The day's account"), Table(None, [*peak_rows(report), *_headroom(diagnosis)])]
    if diagnosis.incidents:
        blocks += [Heading("Next steps"), Bullets(list(_next_steps(diagnosis)))]
    if diagnosis.ruled_out:
        blocks += [
            Heading("Ruled out"),
            Table(None, [[_name(item.code), _sentence(item.evidence)] for item in diagnosis.ruled_out]),
        ]
    if diagnosis.not_checked:
        needs: dict[str, list[str]] = {}
        for item in diagnosis.not_checked:
            needs.setdefault(item.needs, []).append(_name(item.code))
        blocks += [
            Heading("Not checked"),
            Table(None, [[", ".join(names), f"Needs {need}."] for need, names in needs.items()]),
        ]
    if len(runs) == 1:
        return Document(f"Post-mortem: {runs[0].title}", describe(runs[0]), blocks)
    return Document(
        f"Post-mortem: {moment(diagnosis.span_s[0])}",
        f"Runs: {', '.join(run.title for run in runs)}",
        blocks,
    )


def _headroom(diagnosis: Diagnosis) -> list[list[str]]:
    if not (diagnosis.ceiling and diagnosis.headroom):
        return [["Headroom", _NO_CEILING]]
    run = diagnosis.ceiling.run
    source = f"{run.title}, found with {run.scenario} traffic at {moment(run.created_at)}"
    return [*headroom_rows(diagnosis.ceiling, diagnosis.headroom), ["From the ceiling", source]]


def _name(code: str) -> str:
    return code.replace("_", " ").capitalize().replace("Kv", "KV")


def _capital(clause: str) -> str:
    """Names of machines and programs keep their own spelling."""
    return (
        clause.capitalize()[0] + clause[1:]
        if clause.split()[0].rstrip(",").isalpha() and not clause.startswith("nginx")
        else clause
    )


def _sentence(clause: str) -> str:
    return f"{_capital(clause)}."


def _opening(diagnosis: Diagnosis) -> Iterator[Text]:
    totals, impact, (start_s, end_s) = diagnosis.report.figures.totals, diagnosis.impact, diagnosis.span_s
    text = f"This covers {span(end_s - start_s)} from {moment(start_s)}."
    if totals.requests:
        p95 = f", at a p95 latency of {ms(totals.latency_ms.p95)}" if totals.latency_ms.count else ""
        text += f" The server answered {number(totals.ok)} of {count(totals.requests, 'request')}{p95}."
    elif own := diagnosis.report.figures.server_totals:
        text += f" By its own count, the server took on {count(own.requests, 'request')}."
    if not diagnosis.incidents:
        failed = f" {count(totals.failed, 'request')} failed, without stopping the service." if totals.failed else ""
        unchecked = f", though {len(diagnosis.not_checked)} kinds could not be checked" if diagnosis.not_checked else ""
        quiet = diagnosis.ruled_out and (totals.error_share or 0) < _QUIET_ERROR_SHARE
        yield Text(
            f"{'It was quiet: no' if quiet else 'No'} incident was found{unchecked}. {text}{failed}",
            "good" if quiet else "warn",
        )
        return
    yield Text(
        f"{text} There {'was' if len(diagnosis.incidents) == 1 else 'were'} "
        f"{count(len(diagnosis.incidents), 'incident')}."
    )
    for index, (lead, *symptoms) in enumerate(diagnosis.incidents[:_OPENING_INCIDENTS], 1):
        told = " ".join(
            [
                f"At {clock(lead.start_s)}, {lead.title}.",
                *(_sentence(finding.title) for finding in symptoms[:_OPENING_SYMPTOMS]),
            ]
        )
        yield Text(told, "bad", f"{index}.")
    if impact.visitors:
        yield Text(
            f"{number(impact.visitors_affected)} of {count(impact.visitors, 'visitor')} had a failed or slow request."
        )


def _impact(diagnosis: Diagnosis) -> Iterator[list[str]]:
    impact, totals = diagnosis.impact, diagnosis.report.figures.totals
    if totals.requests:
        yield ["Failed requests", f"{number(impact.failed_requests)} ({percent(totals.error_share)})"]
        slow = f"{number(impact.slow_requests)} during incidents took over {ms(impact.slow_above_ms)}"
        yield ["Slow requests", slow if impact.slow_above_ms else "unknown: no latencies"]
        yield [
            "Visitors affected",
            f"{number(impact.visitors_affected)} of {number(impact.visitors)}" if impact.visitors else "unknown",
        ]
    else:
        yield [
            "Requests and visitors affected",
            "unknown: there are no per-request rows ('tidegauge record' keeps them)",
        ]
    known = impact.availability is not None
    yield [
        "Availability",
        f"{percent(impact.availability)} of the time ({span(impact.downtime_s)} down)" if known else "unknown",
    ]


def marks_of(diagnosis: Diagnosis) -> list[Mark]:
    incidents = [Mark(*bounds(incident), str(index)) for index, incident in enumerate(diagnosis.incidents, 1)]
    return [*incidents, *event_marks(diagnosis.context.events)]


def _timeline_panels(diagnosis: Diagnosis) -> tuple[Panel, ...]:
    return (
        (Panel.OUTCOMES, Panel.LATENCY)
        if diagnosis.report.figures.totals.requests or diagnosis.context.is_fpga
        else (Panel.TOKENS,)
    )


def _timeline(diagnosis: Diagnosis, charts: bool) -> Iterator[Block]:
    events, series = diagnosis.context.events, diagnosis.series(*diagnosis.span_s)
    names = _timeline_panels(diagnosis)
    drawn = [chart for name in names if charts and (chart := panel_chart(name, series, marks_of(diagnosis)))]
    if drawn or events:
        yield Heading("Timeline")
    yield from drawn
    key = ["Shading marks incidents, by number."] * bool(diagnosis.incidents) + [
        "Dashed lines mark these events:"
    ] * bool(events)
    if drawn and key:
        yield Text(" ".join(key))
    if events:
        spans = list(map(bounds, diagnosis.incidents))
        near = [
            e
            for e in events
            if len(events) <= _LISTED_EVENTS or any(a - _EVENT_NEAR_S <= e.ts <= b + _EVENT_NEAR_S for a, b in spans)
        ]
        rows = [[clock(event.ts), event.text] for event in (near or events)[:_LISTED_EVENTS]]
        yield Table(
            None, rows + [["", f"and {len(events) - len(rows)} more, in the events table"]] * (len(events) > len(rows))
        )


def _incident(diagnosis: Diagnosis, index: int, incident: list[Finding], charts: bool) -> Iterator[Block]:
    start_s, end_s = bounds(incident)
    margin_s = max(_LEAST_CHART_MARGIN_S, (end_s - start_s) / 2)
    near = max(diagnosis.span_s[0], start_s - margin_s), min(diagnosis.span_s[1], end_s + margin_s)
    series = diagnosis.series(*near, margin_s=2)
    fills_timeline = near[1] - near[0] > _FILLS_TIMELINE_SHARE * (diagnosis.span_s[1] - diagnosis.span_s[0])
    drawn: set[Panel | Signal] = set(_timeline_panels(diagnosis) if fills_timeline else ())
    remedies = set()
    for finding in incident[:_TOLD_FINDINGS]:
        lead = finding is incident[0]
        yield Heading(f"{index}. {_capital(finding.title)}" if lead else _capital(finding.title), 3 if lead else 4)
        yield Text(f"{clock(finding.start_s)} to {clock(finding.end_s)}. {finding.observed}", label="Observed:")
        if finding.inferred:
            yield Text(finding.inferred, label="Inferred:")
        if finding.remedy not in remedies:
            yield Text(finding.remedy, label="Remedy:")
        # One chart serves every finding of its kind; where they overlap, the shading is darker.
        marks = [Mark(f.start_s, f.end_s, _name(f.code).lower()) for f in incident if f.chart == finding.chart]
        if charts and finding.chart not in drawn and (chart := panel_chart(finding.chart, series, marks)):
            yield chart
        drawn.add(finding.chart)
        remedies.add(finding.remedy)
        yield Code(finding.query, "The evidence, as a query for 'tidegauge sql'")


def _next_steps(diagnosis: Diagnosis) -> Iterator[str]:
    """The first sentence of each remedy, once."""
    steps: dict[str, list[str]] = {}
    for index, incident in enumerate(diagnosis.incidents[:_TOLD_INCIDENTS], 1):
        for finding in [finding for finding in incident if finding.code != FindingCode.RESTART] or incident:
            steps.setdefault(finding.remedy.split(". ")[0].rstrip("."), []).append(str(index))
    for step, numbers in steps.items():
        yield f"{step} (incident{'s' * (len(set(numbers)) > 1)} {listed(list(dict.fromkeys(numbers)))})."
