"""A document as one HTML page that needs nothing else."""

import functools
from typing import Any

import jinja2
from markupsafe import Markup

from reports.blocks import Document
from reports.render.svg import RIGHT_PX, WIDTH_PX, left_px, to_svg
from reports.words import printable


@functools.cache
def templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("reports"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: value if isinstance(value, Markup) else printable(value),
    )
    helpers: dict[str, Any] = {
        "svg": lambda chart, width_px: Markup(chart.svg or to_svg(chart, width_px)),
        "left_px": left_px,
        "right_px": RIGHT_PX,
    }
    environment.globals |= helpers | {"kind": lambda block: type(block).__name__, "width_px": WIDTH_PX}
    return environment


def to_html(document: Document) -> str:
    return templates().get_template("page.html").render(document=document)
