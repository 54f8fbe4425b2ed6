"""A document as one HTML page that needs nothing else.

Each chart is there twice: as SVG, for where scripts are off, and as its spec, which `charts.js` brings to life.
"""

import functools
import importlib.resources
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jinja2
import vl_convert
from markupsafe import Markup

from reports.blocks import Block, Chart, Document, Heading, Table
from reports.charts.data import TimeChart
from reports.render.svg import framed_spec, to_svg
from reports.words import printable

_MOST_NARROW_COLUMNS = 6


@dataclass
class Section:
    """A heading with what follows it. Narrow ones stand side by side on a wide screen."""

    heading: Heading | None
    blocks: list[Block] = field(default_factory=list)
    is_wide: bool = False

    @property
    def parts(self) -> list[list[Block]]:
        """Charts in a row are one part, as they are laid out together."""
        return [list(part) for _, part in itertools.groupby(self.blocks, lambda block: isinstance(block, Chart))]


def sections(blocks: Sequence[Block]) -> list[Section]:
    found = [Section(None, is_wide=True)]
    for block in blocks:
        if isinstance(block, Heading) and block.level == 2:
            found.append(Section(block))
            continue
        found[-1].blocks.append(block)
        is_wide_table = isinstance(block, Table) and len(block.header or ()) > _MOST_NARROW_COLUMNS
        found[-1].is_wide |= is_wide_table or isinstance(block, Chart)
    return found


@functools.cache
def vega_script() -> str:
    """Vega, Vega-Lite and vega-embed. It takes a second or more to make."""
    return vl_convert.javascript_bundle(None)  # type: ignore[arg-type]


def charts_script() -> str:
    return importlib.resources.files("reports").joinpath("static/charts.js").read_text()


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
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    helpers: dict[str, Any] = {
        "kind": lambda block: type(block).__name__,
        "sections": sections,
        "spec": framed_spec,
        "svg": lambda chart: Markup(to_svg(chart)),
        "has_time_charts": lambda blocks: any(_is_over_time(block) for block in blocks),
    }
    environment.globals |= helpers
    return environment


def _is_over_time(block: Block) -> bool:
    return isinstance(block, Chart) and isinstance(block.data, TimeChart)


def to_html(document: Document) -> str:
    has_charts = any(isinstance(block, Chart) for block in document.blocks)
    scripts = [Markup(vega_script()), Markup(charts_script())] if has_charts else []
    span_base = "#" if any(map(_is_over_time, document.blocks)) else None
    page = templates().get_template("page.html")
    return page.render(document=document, scripts=scripts, span_base=span_base, is_saved=True)
