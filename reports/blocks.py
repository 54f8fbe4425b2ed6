"""What every report is made of. All strings are plain text: the renderers escape them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from reports.charts.data import ChartData

Tone = Literal["good", "bad", "warn", "plain"]


class SpanText(str):
    """Text about a span of time. In HTML it is a link that zooms there."""

    start_s: float
    end_s: float

    def __new__(cls, text: str, start_s: float, end_s: float) -> "SpanText":
        made = super().__new__(cls, text)
        made.start_s, made.end_s = start_s, end_s
        return made


class TonedText(str):
    """A table's cell that HTML shows in colour."""

    tone: Tone

    def __new__(cls, text: str, tone: Tone) -> "TonedText":
        made = super().__new__(cls, text)
        made.tone = tone
        return made


@dataclass
class Heading:
    text: str
    level: int = 2
    is_for_charts: bool = False  # the terminal shows no charts, so it leaves this out too


@dataclass
class Text:
    text: str
    tone: Tone = "plain"
    label: str | None = None  # a bold lead-in
    href: str | None = None
    is_for_charts: bool = False


@dataclass
class Bullets:
    items: list[str]


@dataclass
class Link:
    text: str
    href: str


@dataclass
class Table:
    """Without a header, it is a list of labelled facts."""

    header: list[str] | None
    rows: Sequence[Sequence[str | Link]]


@dataclass
class Code:
    text: str
    label: str


@dataclass
class Chart:
    title: str
    data: ChartData


@dataclass
class Tile:
    label: str
    value: str
    tone: Tone = "plain"
    note: str = ""
    href: str | None = None


@dataclass
class Tiles:
    """Headline figures. They repeat what follows, so only HTML shows them."""

    tiles: list[Tile]


Block = Heading | Text | Bullets | Table | Code | Chart | Link | Tiles


@dataclass
class Document:
    title: str
    subtitle: str = ""
    blocks: list[Block] = field(default_factory=list)
    back: list[Link] = field(default_factory=list)  # the pages that an HTML page belongs to
