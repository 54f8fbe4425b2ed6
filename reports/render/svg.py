"""Charts as SVG, drawn offline."""

import vl_convert

from reports.blocks import Chart
from reports.charts.data import Intervals, States, Waterfall
from reports.render.vega_lite import Spec, spec_of

WIDTH_PX, HEIGHT_PX = 880, 200
_ROW_PX, _STRIP_PX = 16, 32
_GREY = "#6b7480"
_CONFIG = {
    "font": "Liberation Sans, Helvetica, Arial, sans-serif",
    "view": {"stroke": None},
    "axis": {
        "labelColor": _GREY,
        "titleColor": _GREY,
        "titleFontWeight": "normal",
        "gridColor": _GREY,
        "gridOpacity": 0.18,
    }
    | {"domainColor": _GREY, "tickColor": _GREY, "labelFontSize": 11, "titleFontSize": 11},
    "axisX": {"grid": False},
    "legend": {"orient": "top", "labelColor": _GREY, "labelFontSize": 11, "offset": 6, "symbolStrokeWidth": 3},
}


def framed_spec(chart: Chart) -> Spec:
    """Intervals have names on their y axis, which need more room than numbers."""
    padding = {"left": 128 if isinstance(chart.data, Intervals) else 60, "right": 16, "top": 28, "bottom": 40}
    height_px = HEIGHT_PX
    if isinstance(chart.data, Waterfall | States):
        rows, margins_px = len({bar.row for bar in chart.data.bars}), padding["top"] + padding["bottom"]
        is_strips = isinstance(chart.data, States)
        height_px = _STRIP_PX * rows + margins_px if is_strips else max(HEIGHT_PX, _ROW_PX * rows + margins_px)
    return spec_of(chart.data) | {
        "width": WIDTH_PX,
        "height": height_px,
        "padding": padding,
        "autosize": {"type": "none", "contains": "padding"},
        "background": "transparent",
        "config": _CONFIG,
    }


def to_svg(chart: Chart, background: str = "transparent") -> str:
    return vl_convert.vegalite_to_svg(framed_spec(chart) | {"background": background}, allowed_base_urls=[])
