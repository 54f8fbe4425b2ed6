"""A document as Markdown, with its charts as SVG files beside it."""

import re
from collections.abc import Iterator
from urllib.parse import quote

from reports.blocks import Block, Bullets, Chart, Code, Document, Heading, Link, Table, Text
from reports.words import printable

# What Markdown would read as markup: its special characters, an underscore at a word's edge, and the start of a heading
# or of a list.
_MARKUP = re.compile(r"[\\`*\[\]|~$]|(?<!\w)_|_(?!\w)|^[#+=-]|(?<=^\d)[.)](?= )")
_AUTOLINK = re.compile(r"(?<=\w):(?=//)|(?<=www)\.")  # the colon or dot that would make a bare address a link
_WITH_BACKSLASH = r"\\\g<0>"


def escaped(text: str | Link) -> str:
    if isinstance(text, Link):
        return f"[{escaped(text.text)}]({quote(text.href)})"
    line = _MARKUP.sub(_WITH_BACKSLASH, " ".join(printable(text).split()))
    line = line.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return _AUTOLINK.sub(_WITH_BACKSLASH, line)


def to_markdown(document: Document, chart_stem: str) -> tuple[str, dict[str, Chart]]:
    """The text, and the chart to draw for each file that it names."""
    charts: dict[str, Chart] = {}
    parts = [f"# {escaped(document.title)}", escaped(document.subtitle)]
    for block in document.blocks:
        if isinstance(block, Chart):
            name = f"{chart_stem}-{len(charts) + 1}.svg"
            charts[name] = block
            parts.append(f"**{escaped(block.title)}**\n\n![{escaped(block.title)}]({quote(name)})")
        else:
            parts.append("\n".join(_lines(block)))
    return "\n\n".join(filter(None, parts)) + "\n", charts


def _lines(block: Block) -> Iterator[str]:
    match block:
        case Heading():
            yield f"{'#' * block.level} {escaped(block.text)}"
        case Text():
            label = f"**{escaped(block.label)}** " if block.label else ""
            yield f"{'' if block.tone == 'plain' else '> '}{label}{escaped(block.text)}"
        case Link():
            yield escaped(block)
        case Bullets():
            yield from (f"- {escaped(item)}" for item in block.items)
        case Code():
            fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", block.text))])
            yield f"{escaped(block.label)}:\n\n{fence}sql\n{printable(block.text)}\n{fence}"
        case Table():
            header = block.header or ["", ""]
            yield f"| {' | '.join(map(escaped, header))} |\n|{'---|' * len(header)}"
            yield from (f"| {' | '.join(map(escaped, row))} |" for row in block.rows)
