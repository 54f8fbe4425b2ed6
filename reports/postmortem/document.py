"""The post-mortem as a person reads it: what happened first, the evidence after."""

from collections.abc import Iterator

from reports.account import account
from reports.ceiling import headroom, headroom_rows
from reports.charts import Mark, panel
from reports.document import Block, Bullets, Code, Document, Heading, Table, Text
from reports.postmortem.case import Finding
from reports.postmortem.inquiry import Inquiry, bounds
from reports.summary import describe, simulated_label
from reports.words import clock, count, listed, moment, ms, number, percent, span
from telemetry.figures.series import Series
from telemetry.figures.summary import describe_run

_TOLD_INCIDENTS, _OPENING_INCIDENTS, _LISTED_EVENTS = 12, 3, 15
_NO_CEILING = "unknown: run 'tidegauge ceiling' on this target (for logs, name the target with 'import --target')"


def postmortem_document(inquiry: Inquiry, charts: bool = True) -> Document:
    runs, summary = inquiry.runs, inquiry.case.summary
    blocks: list[Block] = [*simulated_label(any(run.simulated for run in runs)), *_opening(inquiry)]
    blocks += [Text(f"Records are missing: {gap}.", "warn") for gap in summary["generator"]["gaps"]]
    if inquiry.incidents:
        blocks += [Heading("Impact"), Table(None, list(_impact(inquiry)))]
    blocks += _timeline(inquiry, charts)
    if inquiry.incidents:
        blocks.append(Heading("Findings"))
        for index, incident in enumerate(inquiry.incidents[:_TOLD_INCIDENTS], 1):
            blocks += _incident(inquiry, index, incident, charts)
        if rest := inquiry.incidents[_TOLD_INCIDENTS:]:
            blocks.append(Text(f"{count(len(rest), 'smaller incident')} more can be had with --json."))
    blocks += [Heading("The day's account"), Table(None, [*account(summary), *_headroom(inquiry)])]
    if inquiry.incidents:
        blocks += [Heading("Next steps"), Bullets(list(_next_steps(inquiry)))]
    if inquiry.ruled_out:
        blocks += [
            Heading("Ruled out"),
            Table(None, [[_name(item.code), _sentence(item.evidence)] for item in inquiry.ruled_out]),
        ]
    if inquiry.not_checked:
        needs: dict[str, list[str]] = {}
        for item in inquiry.not_checked:
            needs.setdefault(item.needs, []).append(_name(item.code))
        blocks += [
            Heading("Not checked"),
            Table(None, [[", ".join(names), f"Needs {need}."] for need, names in needs.items()]),
        ]
    if len(runs) == 1:
        return Document(f"Post-mortem: {runs[0].name or runs[0].run_id}", describe(describe_run(runs[0])), blocks)
    return Document(
        f"Post-mortem: {moment(inquiry.span_s[0])}",
        f"Runs: {', '.join(run.name or run.run_id for run in runs)}",
        blocks,
    )


def _headroom(inquiry: Inquiry) -> list[list[str]]:
    if inquiry.ceiling is None:
        return [["Headroom", _NO_CEILING]]
    run = inquiry.ceiling["run"]
    source = f"{run['name'] or run['run_id']}, found with {run['scenario']} traffic at {moment(run['created_at'])}"
    return [
        *headroom_rows(inquiry.ceiling, headroom(inquiry.ceiling, inquiry.case.summary)),
        ["From the ceiling", source],
    ]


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


def _opening(inquiry: Inquiry) -> Iterator[Text]:
    summary, impact, (start_s, end_s) = inquiry.case.summary, inquiry.impact, inquiry.span_s
    text = f"This covers {span(end_s - start_s)} from {moment(start_s)}."
    if summary["requests"]:
        p95 = f", at a p95 latency of {ms(summary['latency_ms']['p95'])}" if summary["latency_ms"]["count"] else ""
        text += (
            f" The server answered {number(summary['outcomes'].get('ok', 0))} of "
            f"{count(summary['requests'], 'request')}{p95}."
        )
    elif own := summary["server_totals"]:
        text += f" By its own count, the server took on {count(own['requests'], 'request')}."
    if not inquiry.incidents:
        failed = (
            f" {count(summary['failed'], 'request')} failed, without stopping the service." if summary["failed"] else ""
        )
        unchecked = f", though {len(inquiry.not_checked)} kinds could not be checked" if inquiry.not_checked else ""
        quiet = inquiry.ruled_out and (summary["error_share"] or 0) < 0.05
        yield Text(
            f"{'It was quiet: no' if quiet else 'No'} incident was found{unchecked}. {text}{failed}",
            "good" if quiet else "warn",
        )
        return
    yield Text(
        f"{text} There {'was' if len(inquiry.incidents) == 1 else 'were'} {count(len(inquiry.incidents), 'incident')}."
    )
    for index, (lead, *symptoms) in enumerate(inquiry.incidents[:_OPENING_INCIDENTS], 1):
        told = " ".join(
            [f"At {clock(lead.start_s)}, {lead.title}.", *(_sentence(finding.title) for finding in symptoms[:3])]
        )
        yield Text(told, "bad", f"{index}.")
    if impact["visitors"]:
        yield Text(
            f"{number(impact['visitors_affected'])} of {count(impact['visitors'], 'visitor')} had a failed or "
            f"slow request."
        )


def _impact(inquiry: Inquiry) -> Iterator[list[str]]:
    impact, summary = inquiry.impact, inquiry.case.summary
    if summary["requests"]:
        yield ["Failed requests", f"{number(impact['failed_requests'])} ({percent(summary['error_share'])})"]
        slow = f"{number(impact['slow_requests'])} during incidents took over {ms(impact['slow_above_ms'])}"
        yield ["Slow requests", slow if impact["slow_above_ms"] else "unknown: no latencies"]
        yield [
            "Visitors affected",
            f"{number(impact['visitors_affected'])} of {number(impact['visitors'])}"
            if impact["visitors"]
            else "unknown",
        ]
    else:
        yield [
            "Requests and visitors affected",
            "unknown: there are no per-request rows ('tidegauge record' keeps them)",
        ]
    known = impact["availability"] is not None
    yield [
        "Availability",
        f"{percent(impact['availability'])} of the time ({span(impact['downtime_s'])} down)" if known else "unknown",
    ]


def marks_of(inquiry: Inquiry) -> list[Mark]:
    incidents = [Mark(*bounds(incident), str(index)) for index, incident in enumerate(inquiry.incidents, 1)]
    return [*incidents, *(Mark(event["at_s"], None, "") for event in inquiry.case.events)]


def _timeline_panels(inquiry: Inquiry) -> tuple[str, ...]:
    return ("outcomes", "latency") if inquiry.case.summary["requests"] or inquiry.case.is_fpga else ("tokens",)


def _timeline(inquiry: Inquiry, charts: bool) -> Iterator[Block]:
    case, events = inquiry.case, inquiry.case.events
    series = Series(case.db, case.scope, *inquiry.span_s)
    names = _timeline_panels(inquiry)
    drawn = [chart for name in names if charts and (chart := panel(name, series, marks_of(inquiry)))]
    if drawn or events:
        yield Heading("Timeline")
    yield from drawn
    key = ["Shading marks incidents, by number."] * bool(inquiry.incidents) + [
        "Dashed lines mark these events:"
    ] * bool(events)
    if drawn and key:
        yield Text(" ".join(key))
    if events:
        spans = list(map(bounds, inquiry.incidents))
        near = [
            e for e in events if len(events) <= _LISTED_EVENTS or any(a - 60 <= e["at_s"] <= b + 60 for a, b in spans)
        ]
        rows = [[clock(event["at_s"]), event["text"]] for event in (near or events)[:_LISTED_EVENTS]]
        yield Table(
            None, rows + [["", f"and {len(events) - len(rows)} more, in the events table"]] * (len(events) > len(rows))
        )


def _incident(inquiry: Inquiry, index: int, incident: list[Finding], charts: bool) -> Iterator[Block]:
    start_s, end_s = bounds(incident)
    margin_s = max(10.0, (end_s - start_s) / 2)
    near = max(inquiry.span_s[0], start_s - margin_s), min(inquiry.span_s[1], end_s + margin_s)
    series = Series(inquiry.case.db, inquiry.case.scope.within(near[0] - 2, near[1] + 2), *near)
    fills_timeline = near[1] - near[0] > 0.8 * (inquiry.span_s[1] - inquiry.span_s[0])
    drawn, remedies = set(_timeline_panels(inquiry) if fills_timeline else ()), set()
    for finding in incident[:8]:
        lead = finding is incident[0]
        yield Heading(f"{index}. {_capital(finding.title)}" if lead else _capital(finding.title), 3 if lead else 4)
        yield Text(f"{clock(finding.start_s)} to {clock(finding.end_s)}. {finding.observed}", label="Observed:")
        if finding.inferred:
            yield Text(finding.inferred, label="Inferred:")
        if finding.remedy not in remedies:
            yield Text(finding.remedy, label="Remedy:")
        # One chart serves every finding of its kind; where they overlap, the shading is darker.
        marks = [Mark(f.start_s, f.end_s, _name(f.code).lower()) for f in incident if f.chart == finding.chart]
        if charts and finding.chart not in drawn and (chart := panel(finding.chart, series, marks)):
            yield chart
        drawn.add(finding.chart)
        remedies.add(finding.remedy)
        yield Code(finding.query, "The evidence, as a query for 'tidegauge sql'")


def _next_steps(inquiry: Inquiry) -> Iterator[str]:
    """The first sentence of each remedy, once."""
    steps: dict[str, list[str]] = {}
    for index, incident in enumerate(inquiry.incidents[:_TOLD_INCIDENTS], 1):
        for finding in [finding for finding in incident if finding.code != "restart"] or incident:
            steps.setdefault(finding.remedy.split(". ")[0].rstrip("."), []).append(str(index))
    for step, numbers in steps.items():
        yield f"{step} (incident{'s' * (len(set(numbers)) > 1)} {listed(list(dict.fromkeys(numbers)))})."
