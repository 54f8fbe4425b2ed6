"""Charts as SVG, drawn offline."""

import vl_convert

from reports.blocks import Chart
from reports.charts.data import Intervals, States, Waterfall
from reports.render.vega_lite import Spec, spec_of

WIDTH_PX, HEIGHT_PX = 880, 200
_WATERFALL_ROW_PX = 16
_STRIP_PX = 32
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
        "domainColor": _GREY,
        "tickColor": _GREY,
        "labelFontSize": 11,
        "titleFontSize": 11,
    },
    "axisX": {"grid": False},
    "legend": {"orient": "top", "labelColor": _GREY, "labelFontSize": 11, "offset": 6, "symbolStrokeWidth": 3},
}


def framed_spec(chart: Chart) -> Spec:
    """A chart's spec with its size, padding and style."""
    left_px = 128 if isinstance(chart.data, Intervals) else 60  # names on the y axis need more room than numbers
    padding = {"left": left_px, "right": 16, "top": 28, "bottom": 40}
    height_px = HEIGHT_PX
    if isinstance(chart.data, Waterfall | States):
        rows = len({bar.row for bar in chart.data.bars})
        margins_px = padding["top"] + padding["bottom"]
        if isinstance(chart.data, States):
            height_px = _STRIP_PX * rows + margins_px
        else:
            height_px = max(HEIGHT_PX, _WATERFALL_ROW_PX * rows + margins_px)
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
