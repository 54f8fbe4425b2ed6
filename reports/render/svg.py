"""Charts as SVG, drawn offline."""

import vl_convert

from reports.blocks import Chart
from reports.charts.data import Intervals
from reports.render.vega_lite import spec_of

WIDTH_PX, HEIGHT_PX, RIGHT_PX = 880, 200, 24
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


def left_px(chart: Chart) -> int:
    """The room for the y axis. Intervals have names there, not numbers."""
    return 110 if isinstance(chart.data, Intervals) else 64


def to_svg(chart: Chart, width_px: int = WIDTH_PX, background: str = "transparent") -> str:
    padding = {"left": left_px(chart), "right": RIGHT_PX, "top": 28, "bottom": 40}
    frame = {
        "width": width_px,
        "height": HEIGHT_PX,
        "padding": padding,
        "autosize": {"type": "none", "contains": "padding"},
    }
    return vl_convert.vegalite_to_svg(
        spec_of(chart.data) | frame | {"background": background}, config=_CONFIG, allowed_base_urls=[]
    )
