"""A chart's data as a Vega-Lite spec. Time charts share one geometry, so that stacked ones line up."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from reports.charts.data import (
    ChartData,
    HeatMap,
    Intervals,
    Line,
    OverDepth,
    OverLoad,
    OverNights,
    OverTime,
    States,
    TimeChart,
    TradeOff,
    Waterfall,
)
from reports.words import printable
from telemetry.results import Verdict
from telemetry.service.spells import FAULTS
from telemetry.units import DAY_S

Spec = dict[str, Any]
PALETTE = ["#2f7ed8", "#e8890c", "#1a9e77", "#9467bd", "#b5651d", "#d65fa6", "#8a9a1b", "#17a2b8"]
_RED, _AMBER, _GREY = "#d9342b", "#e8a50c", "#7f8c8d"
_FIXED_COLOURS = {
    "ok": "#2f7ed8",
    "failed": _RED,
    "never answered": _RED,
    "no answer": _RED,
    "all": _GREY,
    "the others": _GREY,
    "held by others": _RED,
    "unexplained": _GREY,
    "serving": "#1a9e77",
    "idle": "#b5dccf",
    "no fault seen": "#8fb4d9",
    "failing": _AMBER,
    "silent": "#9467bd",
    "down": _RED,
    "unknown": "#c4c9ce",
}
_DASHED_RULE = {"type": "rule", "color": "#888", "strokeDash": [3, 3]}
_MOST_LINES = 17
_MOST_MARKS = 60
_MOST_NAME_CHARS = 60
# To keep labels apart, this many of their characters are taken to fill this share of a chart's width.
_CHARS_IN_THAT_SHARE = 3
_LABEL_SHARE_OF_WIDTH = 0.025
_HOURS_SHOWN_UNDER_S = 4 * DAY_S
# A Vega expression for a time axis's labels, which get coarser as the span in milliseconds grows.
_TIME_LABEL = f"""utcFormat(datum.value, span[1] - span[0] < 5000 ? '%H:%M:%S.%L' : span[1] - span[0] < 900000
    ? '%H:%M:%S' : span[1] - span[0] < {DAY_S * 1000} ? '%H:%M' : '%d %b %H:%M')"""
_DASHES = [[1, 0], [7, 5], [2, 6], [1, 10]]
_LEGEND_ROWS = 4
_HIDING_SHARE = 0.3  # a line that shares more of its points than this with an earlier one would hide it
_NIGHT_MARKS: list[tuple[str, Spec]] = [
    (Verdict.FAIL, {"type": "rule", "color": _RED, "strokeWidth": 8, "opacity": 0.3}),
    (Verdict.UNKNOWN, {"type": "rule", "color": _AMBER, "strokeWidth": 8, "opacity": 0.3}),
    ("new settings", _DASHED_RULE),
]


def spec_of(data: ChartData) -> Spec:
    match data:
        case OverTime():
            return _over_time(data)
        case HeatMap():
            return _heat_map(data)
        case States():
            return _states(data)
        case OverLoad():
            return _over_load(data)
        case OverDepth():
            return _over_depth(data)
        case OverNights():
            return _over_nights(data)
        case Intervals():
            return _intervals(data)
        case TradeOff():
            return _trade_off(data)
        case Waterfall():
            return _waterfall(data)


def _styles(lines: Mapping[str, Line], replicas: Sequence[str] = ()) -> Spec:
    """The channels that tell lines apart: colour and dashes."""
    field = {"field": "name", "type": "nominal"}
    domain = list(map(_shown, lines))
    legend = {"title": None} if any(lines) else None
    return {
        "color": field | {"scale": {"domain": domain, "range": _colours(list(lines), replicas)}, "legend": legend},
        "strokeDash": field | {"scale": {"domain": domain, "range": _dashes(lines)}, "legend": None},
    }


def _colours(names: list[str], replicas: Sequence[str]) -> list[str]:
    """A line that belongs to a replica has that replica's colour, which is the same in every chart."""
    owners = [_replica_of(name, replicas) or name for name in names]
    if len(set(owners)) < len(owners):  # several GPUs of one host cannot all have its colour
        owners = names
    order = owners if set(owners).isdisjoint(replicas) else list(dict.fromkeys([*replicas, *owners]))
    return [_FIXED_COLOURS.get(owner, PALETTE[order.index(owner) % len(PALETTE)]) for owner in owners]


def _dashes(lines: Mapping[str, Line]) -> list[list[int]]:
    """A line that lies on earlier ones is dashed, so that they all show."""
    points = [{point for point in line if point[1] is not None} for line in lines.values()]
    dashes = []
    for place, own in enumerate(points):
        hidden = sum(len(own & earlier) > _HIDING_SHARE * len(own) for earlier in points[:place])
        dashes.append(_DASHES[hidden % len(_DASHES)])
    return dashes


def _replica_of(name: str, replicas: Sequence[str]) -> str | None:
    """A host's line, or its GPU's, has the colour of the one replica there."""
    for separator in ("[/ ]", "[/ :]"):  # first by host and port, and then by host alone
        there = [replica for replica in replicas if re.split(separator, replica)[0] == re.split(separator, name)[0]]
        if name in there:
            return name
        if len(there) == 1:
            return there[0]
    return None


def _shown(name: str) -> str:
    return printable(name)[:_MOST_NAME_CHARS]


def _y(unit: str, values: list[Spec]) -> Spec:
    scale: Spec = {"nice": 4} if any(value["y"] for value in values) else {"domain": [0, 1]}
    scale["range"] = [{"expr": "height - 1"}, 2]  # so that a line along either edge is not cut in half
    axis = {"tickCount": 4, "format": ",~f"}
    return {"field": "y", "type": "quantitative", "title": unit, "scale": scale, "axis": axis}


def _on_time_axis(data: TimeChart, layer: Spec) -> Spec:
    """The span is a parameter, so that a page can move it without drawing the chart anew."""
    axis = {"labelExpr": _TIME_LABEL, "tickCount": 6, "labelOverlap": True, "labelSeparation": 8}
    scale = {"type": "utc", "domain": {"expr": "span"}}
    x = {"field": "x", "type": "temporal", "title": "time (UTC)", "axis": axis, "scale": scale}
    layer["encoding"]["x"] = x
    span = {"name": "span", "value": [data.start_s * 1000, data.end_s * 1000]}
    return {"params": [span], "layer": [*_mark_layers(data, x), layer]}


def _over_time(data: OverTime) -> Spec:
    shown = dict(list(data.lines.items())[:_MOST_LINES])
    values = [
        {"x": at_s * 1000, "y": y and round(y, 3), "name": _shown(name)}
        for name, line in shown.items()
        for at_s, y in _stepped(line, data.step_s, data.end_s)
    ]
    mark = {"type": "line", "strokeWidth": 1.8, "invalid": "break-paths-filter-domains", "clip": True}
    encoding = {"y": _y(data.unit, values), **_styles(shown, data.replicas)}
    return _on_time_axis(data, {"data": {"values": values}, "mark": mark, "encoding": encoding})


def _heat_map(data: HeatMap) -> Spec:
    values = [
        {"x": cell.start_s * 1000, "x2": (cell.start_s + data.step_s) * 1000, "requests": cell.requests}
        | {"y": round(cell.low_ms, 3), "y2": round(cell.high_ms, 3), "name": "ok" if cell.is_answered else "no answer"}
        for cell in data.cells
    ]
    y = _y("ms", values) | {"scale": {"type": "log", "nice": False}}
    y["axis"] |= {"grid": False, "labelOverlap": True, "labelSeparation": 4}
    opacity = {"field": "requests", "type": "quantitative", "legend": None}
    encoding = {
        "x2": {"field": "x2"},
        "y": y,
        "y2": {"field": "y2"},
        "color": _styles({str(value["name"]): [] for value in values})["color"],
        "opacity": opacity | {"scale": {"type": "sqrt", "zero": True, "range": [0.12, 1]}},
    }
    mark = {"type": "rect", "clip": True, "aria": False}
    return _on_time_axis(data, {"data": {"values": values}, "mark": mark, "encoding": encoding})


def _states(data: States) -> Spec:
    """Names stand over their strips, so that the time axis lines up with the other charts'."""
    values = [
        {"x": bar.from_s * 1000, "x2": bar.to_s * 1000, "row": printable(bar.row), "name": bar.part}
        for bar in data.bars
    ]
    rows = list(dict.fromkeys(value["row"] for value in values))
    scale = {"domain": rows, "paddingInner": 0.55, "paddingOuter": 0.35, "align": 0.9}
    y = {"field": "row", "type": "nominal", "axis": None, "scale": scale}
    colour = _styles({bar.part: [] for bar in data.bars})["color"]
    # A brief fault in a long span would be too thin to see, so faults have an outline, and are drawn last.
    values.sort(key=lambda value: value["name"] in FAULTS)
    width = {"condition": {"test": {"field": "name", "oneOf": list(FAULTS)}, "value": 2}, "value": 0}
    encoding = {
        "x2": {"field": "x2"},
        "y": y,
        "color": colour,
        "stroke": colour | {"legend": None},
        "strokeWidth": width,
    }
    spec = _on_time_axis(
        data, {"data": {"values": values}, "mark": {"type": "rect", "clip": True}, "encoding": encoding}
    )
    names = {
        "data": {"values": [{"row": row} for row in rows]},
        "mark": {"type": "text", "align": "left", "baseline": "bottom", "x": 0, "dy": -8, "color": _GREY},
        "encoding": {"y": y, "text": {"field": "row"}},
    }
    return spec | {"layer": [names, *spec["layer"]]}


def _mark_layers(data: TimeChart, x: Spec) -> Iterator[Spec]:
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
    incidents = [span for span in spans if span["x2"]]
    events = [span for span in spans if not span["x2"]]
    labelled = _spaced(spans, (end_s - start_s) * 1000 * _LABEL_SHARE_OF_WIDTH)
    for rows, mark, extra in (
        (incidents, {"type": "rect", "color": _RED, "opacity": 0.13}, {"x2": {"field": "x2"}}),
        (events, _DASHED_RULE, {}),
        (labelled, label, {"text": {"field": "label"}}),
    ):
        if rows:
            yield {"data": {"values": rows}, "mark": mark | {"clip": True}, "encoding": {"x": x, **extra}}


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
        {"x": at, "y": y, "name": _shown(name)} for name, line in lines.items() for at, y in line if y is not None
    ]
    encoding = {"x": {"field": "x"} | x, "y": _y(unit, values), **_styles(lines)}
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
        {"x": at, "y": low, "y2": high, "name": _shown(name)}
        for name, intervals in data.intervals.items()
        for at, low, high in intervals
    ]
    bars = {"data": {"values": edges}, "mark": {"type": "rule", "opacity": 0.5}}
    return {"layer": [bars | {"encoding": lines["encoding"] | {"y2": {"field": "y2"}}}, lines]}


def _over_nights(data: OverNights) -> Spec:
    axis = {
        "tickCount": min(len(data.nights_s), 8),
        "format": "%d %b" if data.nights_s[-1] - data.nights_s[0] > _HOURS_SHOWN_UNDER_S else "%d %b %H:%M",
        "labelOverlap": "greedy",
        "labelSeparation": 12,
    }
    x = {"type": "temporal", "title": "night (UTC)", "scale": {"type": "utc", "padding": 12}, "axis": axis}
    points = _points(data.unit, x, {"": [(at_s * 1000, value) for at_s, value in data.line]})
    # The line is broken where the settings changed, and at a night that has no value.
    breaks_s = [*data.changes_s, *(set(data.nights_s) - {at_s for at_s, _ in data.line})]
    for value in points["data"]["values"]:
        value["part"] = sum(at_s * 1000 <= value["x"] for at_s in breaks_s)
    points["encoding"]["detail"] = {"field": "part", "type": "nominal"}
    marked = [(at_s, str(verdict)) for at_s, verdict in zip(data.nights_s, data.verdicts, strict=True)]
    marked += [(at_s, "new settings") for at_s in data.changes_s]
    layers = [
        {"data": {"values": rows}, "mark": mark, "encoding": {"x": {"field": "x"} | x}}
        for note, mark in _NIGHT_MARKS
        if (rows := [{"x": at_s * 1000, "note": note} for at_s, own in marked if own == note])
    ]
    return {"layer": [*layers, points]}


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


def _trade_off(data: TradeOff) -> Spec:
    """Each point is a cross, whose arms are its intervals."""
    names = ("x", "x_low", "x_high", "y", "y_low", "y_high")
    values = [dict(zip(names, (*p.x, *p.y), strict=True), name=_shown(p.name)) for p in data.points]
    x: Spec = {"field": "x", "type": "quantitative", "title": data.x_unit, "axis": {"tickCount": 8, "format": ",~f"}}
    y = _y(data.y_unit, values)
    colour = _styles({point.name: [] for point in data.points})["color"]
    # The usual legend has one row, which many long names overflow. This corner is usually empty.
    columns = 1 + (len(values) - 1) // _LEGEND_ROWS
    colour["legend"] = {"title": None, "orient": "bottom-left", "symbolSize": 40, "rowPadding": 0, "columns": columns}
    x["scale"] = {"zero": False, "padding": 12}
    marks: list[tuple[Spec, Spec]] = [
        ({"type": "rule"}, {"x": x | {"field": "x_low"}, "x2": {"field": "x_high"}, "y": y}),
        ({"type": "rule"}, {"x": x, "y": y | {"field": "y_low"}, "y2": {"field": "y_high"}}),
        ({"type": "circle", "size": 70, "opacity": 1}, {"x": x, "y": y}),
    ]
    return {"data": {"values": values}, "layer": [{"mark": m, "encoding": e | {"color": colour}} for m, e in marks]}


def _waterfall(data: Waterfall) -> Spec:
    values = [{"row": bar.row, "name": bar.part, "from": bar.from_s, "to": bar.to_s} for bar in data.bars]
    encoding = {
        "y": {"field": "row", "type": "nominal", "title": None, "sort": None, "axis": {"labelOverlap": True}},
        "x": {"field": "from", "type": "quantitative", "title": "seconds", "axis": {"tickCount": 8}},
        "x2": {"field": "to"},
        "color": _styles({part: [] for part in data.parts})["color"],
    }
    return {"data": {"values": values}, "layer": [{"mark": {"type": "bar"}, "encoding": encoding}]}
