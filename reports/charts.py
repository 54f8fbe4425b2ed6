"""Every chart, as a Vega-Lite spec. Time charts share one geometry, so that stacked ones line up."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from reports.document import Chart
from reports.words import printable
from telemetry.figures.scope import Scope
from telemetry.figures.series import Lines, Series, noted_events
from telemetry.store.db import Db, Row

Spec = dict[str, Any]
PALETTE = ["#2f7ed8", "#e8890c", "#1a9e77", "#9467bd", "#b5651d", "#d65fa6", "#7f8c8d", "#17a2b8"]
LOAD_UNITS = {"users": "users", "rate": "arrivals/s"}
_FIXED_COLOURS = {"ok": "#2f7ed8", "failed": "#d9342b", "never answered": "#d9342b", "all": "#7f8c8d"}
_MOST_LINES, _MOST_MARKS = 9, 60


@dataclass(frozen=True)
class Mark:
    """An incident (a shaded span) or an event (a dashed line) on a time chart."""

    start_s: float
    end_s: float | None
    label: str


def event_marks(db: Db, scope: Scope) -> list[Mark]:
    return [Mark(event["at_s"], None, "") for event in noted_events(db, scope)]


def _colour(names: Sequence[str]) -> Spec:
    colours = [_FIXED_COLOURS.get(name, PALETTE[n % len(PALETTE)]) for n, name in enumerate(names)]
    legend = {"title": None} if any(names) else None
    return {"field": "name", "type": "nominal", "scale": {"domain": list(names), "range": colours}, "legend": legend}


def _y(unit: str, values: list[Spec]) -> Spec:
    scale = {"nice": 4} if any(value["y"] for value in values) else {"domain": [0, 1]}
    return {
        "field": "y",
        "type": "quantitative",
        "title": unit,
        "scale": scale,
        "axis": {"tickCount": 4, "format": ",~f"},
    }


def time_chart(title: str, unit: str, lines: Lines, series: Series, marks: Sequence[Mark] = ()) -> Chart:
    start_s, end_s = series.first_s, max(series.end_s, series.first_s + 1)
    shown = {printable(name)[:40]: points for name, points in list(lines.items())[:_MOST_LINES]}
    values = [
        {"x": at_s * 1000, "y": y and round(y, 3), "name": name}
        for name, points in shown.items()
        for at_s, y in _stepped(points, series.step_s, end_s)
    ]
    form = "%H:%M:%S" if end_s - start_s < 900 else "%H:%M" if end_s - start_s < 86_400 else "%d %b %H:%M"
    x = {
        "field": "x",
        "type": "temporal",
        "title": "time (UTC)",
        "axis": {"format": form, "tickCount": 6, "labelOverlap": True, "labelSeparation": 8},
    }
    x["scale"] = {"type": "utc", "domain": [start_s * 1000, end_s * 1000]}
    visible = [mark for mark in marks if mark.start_s <= end_s and (mark.end_s or mark.start_s) >= start_s][
        :_MOST_MARKS
    ]
    spans = [
        {"x": max(m.start_s, start_s) * 1000, "x2": m.end_s and min(m.end_s, end_s) * 1000, "label": m.label}
        for m in visible
    ]
    layers: list[Spec] = []
    for rows, mark, extra in (
        ([s for s in spans if s["x2"]], {"type": "rect", "color": "#d9342b", "opacity": 0.13}, {"x2": {"field": "x2"}}),
        ([s for s in spans if not s["x2"]], {"type": "rule", "color": "#888", "strokeDash": [3, 3]}, {}),
        (
            _spaced(spans, end_s - start_s),
            {"type": "text", "align": "left", "dx": 3, "y": 7, "color": "#777", "fontWeight": "bold"},
            {"text": {"field": "label"}},
        ),
    ):
        if rows:
            layers.append({"data": {"values": rows}, "mark": mark, "encoding": {"x": x, **extra}})
    line = {"type": "line", "strokeWidth": 1.6, "invalid": "break-paths-filter-domains"}
    layers.append(
        {
            "data": {"values": values},
            "mark": line,
            "encoding": {"x": x, "y": _y(unit, values), "color": _colour(list(shown))},
        }
    )
    return Chart(title, {"layer": layers}, (start_s, end_s))


def _stepped(
    points: Sequence[tuple[float, float | None]], step_s: float, end_s: float
) -> Iterator[tuple[float, float | None]]:
    """Each value as a flat stretch, so that one alone between gaps still shows. Equal neighbours are joined."""
    for index, (at_s, value) in enumerate(points):
        if not index or points[index - 1][1] != value:
            yield at_s, value
        if value is not None and (index + 1 == len(points) or points[index + 1][1] != value):
            yield min(at_s + step_s - 0.001, end_s), value


def _spaced(marks: list[Spec], span_s: float) -> list[Spec]:
    """The labels that do not run into an earlier one."""
    kept: list[Spec] = []
    for mark in sorted(marks, key=lambda mark: (not mark["x2"], mark["x"])):
        if mark["label"] and all(abs(mark["x"] - other["x"]) > span_s * 25 for other in kept):
            kept.append(mark)
    return kept


def panel(name: str, series: Series, marks: Sequence[Mark] = ()) -> Chart | None:
    """One named chart of a span, or None where there is no data for it."""
    peak = f", highest in each {series.step_s} s" if series.step_s > 1 else ""
    window = f"in {series.window_s} s windows"
    fpga_answers = {
        "answered": "answered / span_s",
        "never answered": "if(answered * 2 < inferences, (inferences - answered) / span_s, 0)",
    }
    choices: dict[str, list[tuple[str, str, Callable[[], Lines]]]] = {
        "outcomes": [
            (f"Requests by outcome{peak}", "requests/s", series.outcomes),
            (f"Jobs, by the server's own log{peak}", "jobs/s", lambda: series.fpga(fpga_answers)),
        ],
        "latency": [
            (f"Latency of ok requests, {window}", "ms", series.latency),
            ("Latency, by the server's own rollups", "ms", series.rollup_latency),
        ],
        "ttft": [(f"Time to first token, {window}", "ms", lambda: series.latency("ttft_ms"))],
        "concurrency": [(f"Connections and requests in flight{peak}", "count", series.concurrency)],
        "tokens": [
            (f"Output by replica{peak}", "tokens/s", lambda: series.replicas("output_tokens / span_s", summed=True)),
            (f"Output{peak}", "tokens/s", series.received_tokens),
        ],
        "load": [
            (
                f"Requests on each replica, running or waiting{peak}",
                "requests",
                lambda: series.replicas("running + waiting"),
            ),
            (f"Time that the board was busy{peak}", "% busy", lambda: series.fpga({"busy": "100 * busy_share"})),
        ],
        "queue": [(f"Requests waiting in each replica{peak}", "requests", lambda: series.replicas("waiting"))],
        "kv": [(f"KV cache use{peak}", "% used", lambda: series.replicas("100 * kv_used_share"))],
        "memory": [("Host memory available", "GiB", series.memory)],
    }
    for title, unit, read in choices[name]:
        if lines := read():
            return time_chart(title, unit, lines, series, marks)
    return None


def run_charts(series: Series, marks: Sequence[Mark] = ()) -> list[Chart]:
    names = ("concurrency", "latency", "outcomes", "tokens", "queue", "kv", "memory")
    return [chart for name in names if (chart := panel(name, series, marks))]


def point_chart(title: str, unit: str, x: Spec, lines: Mapping[str, Sequence[tuple[Any, float | None]]]) -> Chart:
    values = [
        {"x": at, "y": y, "name": printable(name)}
        for name, points in lines.items()
        for at, y in points
        if y is not None
    ]
    encoding = {"x": {"field": "x"} | x, "y": _y(unit, values), "color": _colour(list(map(printable, lines)))}
    return Chart(title, {"data": {"values": values}, "mark": {"type": "line", "point": True}, "encoding": encoding})


def ceiling_charts(ceilings: Mapping[str, Row]) -> Iterator[Chart]:
    unit = next(iter(ceilings.values()))["unit"]
    steps = {name: {s[c["unit"]]: s for s in c["steps"]} for name, c in ceilings.items()}
    levels = sorted({level for by_level in steps.values() for level in by_level})
    x = {"type": "quantitative", "title": LOAD_UNITS[unit], "scale": {"type": "log", "nice": False}}
    x["axis"] = {"values": levels, "labelOverlap": "greedy", "format": ",~f"}
    curves: list[tuple[str, str, Callable[[Row], float | None]]] = [
        ("Throughput against load", "tokens/s", lambda s: s["output_tokens_per_s"]),
        ("Latency p95 against load", "ms", lambda s: s["latency_ms"]["p95"]),
        ("Failures against load", "% failed", lambda s: s["error_share"] and 100 * s["error_share"]),
        ("Each user's speed against load", "tokens/s", lambda s: s["user_tokens_per_s"]),
    ]
    for title, y_unit, read in curves:
        lines = {name: [(level, read(step)) for level, step in by_level.items()] for name, by_level in steps.items()}
        if levels:
            yield point_chart(title, y_unit, x, lines)


def change_chart(metrics: Mapping[str, Row]) -> Chart:
    values = [
        {"name": name, "change": 100 * m["change"], "low": 100 * m["interval"][0], "high": 100 * m["interval"][1]}
        for name, m in metrics.items()
    ]
    y = {"field": "name", "type": "nominal", "title": None, "sort": None}
    x = {"type": "quantitative", "title": "change from A to B (%)", "axis": {"tickCount": 8}}
    layers = [
        {"mark": {"type": "rule", "color": "#888", "strokeDash": [3, 3]}, "encoding": {"x": {"datum": 0} | x}},
        {
            "mark": {"type": "rule", "strokeWidth": 2, "color": PALETTE[0]},
            "encoding": {"y": y, "x": x | {"field": "low"}, "x2": {"field": "high"}},
        },
        {
            "mark": {"type": "circle", "size": 70, "opacity": 1, "color": PALETTE[0]},
            "encoding": {"y": y, "x": x | {"field": "change"}},
        },
    ]
    return Chart("Changes, with their intervals", {"data": {"values": values}, "layer": layers}, left_px=110)
