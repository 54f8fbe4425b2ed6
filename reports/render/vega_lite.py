"""A chart's data as a Vega-Lite spec. Time charts share one geometry, so that stacked ones line up."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from reports.charts.data import ChartData, Intervals, Line, OverDepth, OverLoad, OverNights, OverTime
from reports.words import printable
from telemetry.units import DAY_S

Spec = dict[str, Any]
PALETTE = ["#2f7ed8", "#e8890c", "#1a9e77", "#9467bd", "#b5651d", "#d65fa6", "#7f8c8d", "#17a2b8"]
_RED = "#d9342b"
_FIXED_COLOURS = {"ok": "#2f7ed8", "failed": _RED, "never answered": _RED, "all": "#7f8c8d"}
_DASHED_RULE = {"type": "rule", "color": "#888", "strokeDash": [3, 3]}
_MOST_LINES, _MOST_MARKS, _MOST_NAME_CHARS = 9, 60, 40
_LABEL_SHARE_OF_WIDTH, _CHARS_IN_THAT_SHARE = 0.025, 3
_SECONDS_SHOWN_UNDER_S, _HOURS_SHOWN_UNDER_S = 900, 4 * DAY_S


def spec_of(data: ChartData) -> Spec:
    match data:
        case OverTime():
            return _over_time(data)
        case OverLoad():
            return _over_load(data)
        case OverDepth():
            return _over_depth(data)
        case OverNights():
            return _over_nights(data)
        case Intervals():
            return _intervals(data)


def _colour(names: Sequence[str]) -> Spec:
    colours = [_FIXED_COLOURS.get(name, PALETTE[n % len(PALETTE)]) for n, name in enumerate(names)]
    legend = {"title": None} if any(names) else None
    return {"field": "name", "type": "nominal", "scale": {"domain": list(names), "range": colours}, "legend": legend}


def _y(unit: str, values: list[Spec]) -> Spec:
    scale = {"nice": 4} if any(value["y"] for value in values) else {"domain": [0, 1]}
    axis = {"tickCount": 4, "format": ",~f"}
    return {"field": "y", "type": "quantitative", "title": unit, "scale": scale, "axis": axis}


def _over_time(data: OverTime) -> Spec:
    span_s = data.end_s - data.start_s
    form = "%H:%M:%S" if span_s < _SECONDS_SHOWN_UNDER_S else "%H:%M" if span_s < DAY_S else "%d %b %H:%M"
    x = {
        "field": "x",
        "type": "temporal",
        "title": "time (UTC)",
        "axis": {"format": form, "tickCount": 6, "labelOverlap": True, "labelSeparation": 8},
        "scale": {"type": "utc", "domain": [data.start_s * 1000, data.end_s * 1000]},
    }
    shown = {printable(name)[:_MOST_NAME_CHARS]: line for name, line in list(data.lines.items())[:_MOST_LINES]}
    values = [
        {"x": at_s * 1000, "y": y and round(y, 3), "name": name}
        for name, line in shown.items()
        for at_s, y in _stepped(line, data.step_s, data.end_s)
    ]
    lines = {
        "data": {"values": values},
        "mark": {"type": "line", "strokeWidth": 1.6, "invalid": "break-paths-filter-domains"},
        "encoding": {"x": x, "y": _y(data.unit, values), "color": _colour(list(shown))},
    }
    return {"layer": [*_mark_layers(data, x), lines]}


def _mark_layers(data: OverTime, x: Spec) -> Iterator[Spec]:
    start_s, end_s = data.start_s, data.end_s
    visible = [mark for mark in data.marks if mark.start_s <= end_s and (mark.end_s or mark.start_s) >= start_s]
    spans = [
        {
            "x": max(mark.start_s, start_s) * 1000,
            "x2": mark.end_s and min(mark.end_s, end_s) * 1000,
            "label": printable(mark.label),
        }
        for mark in visible[:_MOST_MARKS]
    ]
    label = {"type": "text", "align": "left", "dx": 3, "y": 7, "color": "#777", "fontWeight": "bold"}
    for rows, mark, extra in (
        (
            [span for span in spans if span["x2"]],
            {"type": "rect", "color": _RED, "opacity": 0.13},
            {"x2": {"field": "x2"}},
        ),
        ([span for span in spans if not span["x2"]], _DASHED_RULE, {}),
        (_spaced(spans, (end_s - start_s) * 1000 * _LABEL_SHARE_OF_WIDTH), label, {"text": {"field": "label"}}),
    ):
        if rows:
            yield {"data": {"values": rows}, "mark": mark, "encoding": {"x": x, **extra}}


def _stepped(line: Line, step_s: float, end_s: float) -> Iterator[tuple[float, float | None]]:
    """Each value as a flat stretch, so that one alone between gaps still shows. Equal neighbours are joined."""
    for index, (at_s, value) in enumerate(line):
        if not index or line[index - 1][1] != value:
            yield at_s, value
        if value is not None and (index + 1 == len(line) or line[index + 1][1] != value):
            yield min(at_s + step_s - 0.001, end_s), value


def _spaced(marks: list[Spec], least_apart_ms: float) -> list[Spec]:
    """The labels that do not run into an earlier one."""

    def is_clear(left: Spec, right: Spec) -> bool:
        return bool(right["x"] - left["x"] > least_apart_ms * max(1, len(left["label"]) / _CHARS_IN_THAT_SHARE))

    kept: list[Spec] = []
    for mark in sorted(marks, key=lambda mark: (not mark["x2"], mark["x"])):
        if mark["label"] and all(is_clear(*sorted((mark, other), key=lambda one: one["x"])) for other in kept):
            kept.append(mark)
    return kept


def _points(unit: str, x: Spec, lines: Mapping[str, Line]) -> Spec:
    values = [
        {"x": at, "y": y, "name": printable(name)} for name, line in lines.items() for at, y in line if y is not None
    ]
    encoding = {"x": {"field": "x"} | x, "y": _y(unit, values), "color": _colour(list(map(printable, lines)))}
    return {"data": {"values": values}, "mark": {"type": "line", "point": True}, "encoding": encoding}


def _over_load(data: OverLoad) -> Spec:
    levels = sorted({level for line in data.lines.values() for level, _ in line})
    axis = {"values": levels, "labelOverlap": "greedy", "format": ",~f"}
    x = {"type": "quantitative", "title": data.load_unit, "scale": {"type": "log", "nice": False}, "axis": axis}
    return _points(data.unit, x, data.lines)


def _over_depth(data: OverDepth) -> Spec:
    depths = sorted({depth for line in data.lines.values() for depth, _ in line})
    axis = {"values": depths, "labelOverlap": "greedy", "format": ",~f"}
    x = {"type": "quantitative", "title": "context depth (tokens)", "scale": {"nice": False}, "axis": axis}
    lines = _points(data.unit, x, data.lines)
    edges = [
        {"x": at, "y": low, "y2": high, "name": printable(name)}
        for name, intervals in data.intervals.items()
        for at, low, high in intervals
    ]
    bars = {"data": {"values": edges}, "mark": {"type": "rule", "opacity": 0.5}}
    return {"layer": [bars | {"encoding": lines["encoding"] | {"y2": {"field": "y2"}}}, lines]}


def _over_nights(data: OverNights) -> Spec:
    axis = {
        "values": [at_s * 1000 for at_s in data.nights_s],
        "format": "%d %b" if data.nights_s[-1] - data.nights_s[0] > _HOURS_SHOWN_UNDER_S else "%d %b %H:%M",
        "labelOverlap": "greedy",
        "labelSeparation": 12,
    }
    x = {"type": "temporal", "title": "night (UTC)", "scale": {"type": "utc"}, "axis": axis}
    return _points(data.unit, x, {"": [(at_s * 1000, value) for at_s, value in data.line]})


def _intervals(data: Intervals) -> Spec:
    values = [
        {"name": row.name, "change": row.change_percent, "low": row.low_percent, "high": row.high_percent}
        for row in data.rows
    ]
    y = {"field": "name", "type": "nominal", "title": None, "sort": None}
    x = {"type": "quantitative", "title": "change from A to B (%)", "axis": {"tickCount": 8}}
    layers = [
        {"mark": _DASHED_RULE, "encoding": {"x": {"datum": 0} | x}},
        {
            "mark": {"type": "rule", "strokeWidth": 2, "color": PALETTE[0]},
            "encoding": {"y": y, "x": x | {"field": "low"}, "x2": {"field": "high"}},
        },
        {
            "mark": {"type": "circle", "size": 70, "opacity": 1, "color": PALETTE[0]},
            "encoding": {"y": y, "x": x | {"field": "change"}},
        },
    ]
    return {"data": {"values": values}, "layer": layers}
