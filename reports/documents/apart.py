"""What sets a chosen span's requests apart, as a table."""

from collections.abc import Callable, Iterator

from reports.analysis.diagnosis.apart import FEWEST_COMPARED, Difference, Grouping, SpanDifferences, Trait
from reports.analysis.diagnosis.causes.heavier_requests import Size
from reports.blocks import Block, Heading, Table, Text
from reports.documents.postmortem.wording import code_name
from reports.words import listed, ms, number, percent

_MOST_TOLD = 10
_TRAITS: dict[Trait | Size, tuple[str, Callable[[float], str]]] = {
    Trait.SHARE: ("share of requests", percent),
    Trait.FAILED: ("failed", percent),
    Trait.LATENCY: ("median latency", ms),
    Trait.RATE: ("requests a second", number),
    Trait.CACHED: ("prompt tokens cached", percent),
    Size.PROMPT_TOKENS: ("mean prompt tokens", number),
    Size.OUTPUT_TOKENS: ("mean output tokens", number),
    Size.REQUEST_BYTES: ("mean request bytes", number),
    Size.BODY_BYTES: ("mean reply bytes", number),
}


def difference_blocks(found: SpanDifferences | None) -> Iterator[Block]:
    yield Heading("What sets this span apart", 3)
    if found is None:
        yield Text(f"Unknown: it takes {FEWEST_COMPARED} requests in the span, and as many outside it.")
        return
    if rows := [[code_name(one.suspect.code), one.suspect.subject or "", percent(one.share)] for one in found.causes]:
        yield Table(["cause", "which", "share of its delay (modelled)"], rows)
    if rows := list(map(_row, found.differences[:_MOST_TOLD])):
        yield Table(["which", "figure", "in this span", "in the rest"], rows)
    elif not found.causes:
        yield Text("Its requests differ from the rest by no more than chance would make them.")
    if unknown := [what if isinstance(what, Grouping) else "prompt size" for what in found.unknown]:
        yield Text(f"Not compared, since the requests do not say: {listed(unknown)}.")


def _row(difference: Difference) -> list[str]:
    (label, as_words), change = _TRAITS[difference.trait], difference.change
    which = f"{difference.grouping} {difference.name}" if difference.grouping else "all requests"
    return [which, label, as_words(change.during), as_words(change.before)]
