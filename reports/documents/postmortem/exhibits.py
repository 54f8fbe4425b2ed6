"""An incident's one chart, and its table of before and during."""

import math
from collections.abc import Callable

from reports.analysis.diagnosis.causes.heavier_requests import HeavierRequests
from reports.analysis.diagnosis.causes.lane_span import LEAST_RISE
from reports.analysis.diagnosis.codes import FindingCode, HarmKind
from reports.analysis.diagnosis.exhibits import ChartLines, Conditions, Steps, before_and_during, time_spent
from reports.analysis.diagnosis.incidents import Incident
from reports.analysis.diagnosis.lanes import Measure
from reports.analysis.diagnosis.postmortem import Diagnosis
from reports.blocks import Chart, Table
from reports.charts.data import Mark, OverTime
from reports.charts.panels import Panel, panel_chart
from reports.documents.postmortem.load_words import SIZES
from reports.documents.postmortem.sentences import wording
from reports.words import ms, number, percent
from telemetry.spans import join_overlapping

_LEAST_MARGIN_S = 20.0
_ROWS: dict[str, tuple[str, Callable[[float], str]]] = {
    "requests_per_s": ("Requests a second", number),
    "failed_share": ("Failed", percent),
    "latency_ms": ("Whole reply, median", ms),
    "ttft_ms": ("First token, median", ms),
    "tpot_ms": ("Per output token, median", ms),
    "infer_ms": ("Server's own time, median", ms),
    "prompt_tokens": ("Prompt tokens, mean", number),
    "cached_share": ("Prompt tokens cached", percent),
    "output_tokens": ("Output tokens, mean", number),
    "body_bytes": ("Reply bytes, mean", number),
}
_PHASES = ("Queued", "Prefill", "Decode")
_TIMES = {
    Measure.REPLY: "Whole reply",
    Measure.ANY_REPLY: "Whole reply",
    Measure.FIRST_TOKEN: "Time to first token",
    Measure.PACE: "Time from the first token to the last",
    Measure.COMPUTE: "The server's own time for a job",
}


def conditions_table(diagnosis: Diagnosis, incident: Incident) -> Table | None:
    if not (sides := before_and_during(diagnosis.context, incident)):
        return None
    rows = [
        [_ROWS[name][0], *("-" if math.isnan(value) else _ROWS[name][1](value) for value in values)]
        for name, *values in zip(Conditions._fields, *sides, strict=True)
        if any(value > 0 for value in values)
    ]
    rows += [
        [f"{phase}, mean by the server", ms(before_ms), ms(during_ms)]
        for phase, before_ms, during_ms in zip(_PHASES, *time_spent(diagnosis.context, incident), strict=True)
        if before_ms is not None and during_ms is not None
    ]
    where = incident.subject if incident.subject in diagnosis.context.traffic.replicas else ""
    return Table([f"On {where}" if where else "", "before and after", "during"], rows)


def harm_marks(incident: Incident, label: str = "") -> list[Mark]:
    """Only the time in which users suffered is shaded. A risk has none, so its cause's time is."""
    spans = [(harm.start_s, harm.end_s) for harm in incident.harms] or [(incident.start_s, incident.end_s)]
    return [Mark(start_s, end_s, "" if n else label) for n, (start_s, end_s) in enumerate(join_overlapping(spans))]


def incident_chart(diagnosis: Diagnosis, incident: Incident, is_zoomed: bool) -> Chart | None:
    """It shows the whole incident and the time around it, unless the reader has zoomed to a span."""
    margin_s, (first_s, last_s) = max(_LEAST_MARGIN_S, incident.end_s - incident.start_s), diagnosis.searched_span_s
    start_s, end_s = max(first_s, incident.start_s - margin_s), min(last_s, incident.end_s + margin_s)
    if is_zoomed:
        start_s, end_s = diagnosis.span_s
    if incident.cause.code is FindingCode.GPU_THROTTLED:
        return panel_chart(Panel.GPU_CLOCK, diagnosis.series(start_s, end_s), harm_marks(incident))
    if shown := _from_requests(diagnosis, incident, Steps(diagnosis.context.traffic, start_s, end_s)):
        title, unit, drawn = shown
        marks, replicas = harm_marks(incident), diagnosis.series(start_s, end_s).replicas
        return Chart(title, OverTime(unit, drawn.lines, math.floor(start_s), end_s, drawn.step_s, marks, replicas))
    has_failures = incident.harm in (HarmKind.OUTAGE, HarmKind.ERRORS) and incident.requests_failed
    own = wording(diagnosis, incident.cause).panel
    panels = [Panel.OUTCOMES, own] if has_failures else [own, Panel.OUTCOMES]
    series = diagnosis.series(start_s, end_s)
    return next(filter(None, (panel_chart(panel, series, harm_marks(incident)) for panel in panels)), None)


def _from_requests(diagnosis: Diagnosis, incident: Incident, steps: Steps) -> tuple[str, str, ChartLines] | None:
    """The suspect against the rest, or what was observed against what was expected."""
    context, cause, slow = diagnosis.context, incident.cause, incident.slow
    replica = incident.subject if incident.subject in context.traffic.replicas else None
    if cause.code is FindingCode.STALL and replica:
        longest = steps.against_other_replicas(replica, context.traffic.latency_ms, worst=True)
        return "Longest request, by when it was sent", "ms", longest
    if cause.code is FindingCode.NOISY_CLIENT:
        return "Requests in flight, by client", "requests", steps.in_flight(incident.subject or "")
    if cause.code is FindingCode.TRAFFIC_SURGE:
        return "Requests sent", "requests/s", steps.arrivals()
    if isinstance(cause.facts, HeavierRequests):
        what, unit = SIZES[cause.facts.size]
        return f"Length of {what}", unit, steps.mean_size(cause.facts.size)
    if cause.code is FindingCode.CACHE_LOSS:
        cached = steps.cached_percent()
        if any(value is not None for _, value in cached.lines["cached"]):
            return "Cached share of prompts", "%", cached
    if not slow or incident.harm is not HarmKind.SLOW:
        return None
    lane, is_the_servers = slow.lane, cause.code in (FindingCode.SLOWDOWN, FindingCode.GPU_CONTENTION)
    excess = lane.speed if is_the_servers and lane.speed.factor(slow.rows) >= LEAST_RISE else slow.felt
    steps, name = Steps(lane.traffic, *steps.span_s), _TIMES[excess.measure]
    if replica and slow.replica:
        return f"{name}, median", "ms", steps.against_other_replicas(replica, 1000 * excess.seen_s, worst=False)
    against = "what the model gives for that load" if excess is lane.speed else "the usual"
    return f"{name}, against {against}", "ms", steps.against_expected(excess)
