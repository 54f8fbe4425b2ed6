"""What every report is made of. All strings are plain text: the renderers escape them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from reports.charts.data import ChartData

Tone = Literal["good", "bad", "warn", "plain"]


@dataclass
class Heading:
    text: str
    level: int = 2


@dataclass
class Text:
    text: str
    tone: Tone = "plain"
    label: str | None = None  # a bold lead-in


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
    svg: str | None = None  # if it was drawn ahead of its page


Block = Heading | Text | Bullets | Table | Code | Chart | Link


@dataclass
class Document:
    title: str
    subtitle: str = ""
    blocks: list[Block] = field(default_factory=list)
