"""Prose, code or JSON of a chosen length, cut from passages of our own making.

Lengths count pieces: a common word, a digit or a punctuation mark, which most tokenizers make one token.

Each kind of text has a fixed set of pages, written once. A text is a chain of runs that are cut from those pages, and a
hash of its key chooses the page and the place of each run. So a text costs only a few slices, and its key repeats it.
"""

import functools
import hashlib
import itertools
import re
from collections.abc import Iterator, Sequence
from enum import StrEnum
from random import Random

from loadgen.traffic.writing import english, json_records, python


class TextKind(StrEnum):
    PROSE = "prose"
    CODE = "code"
    JSON = "json"


_WRITERS = {TextKind.PROSE: english.write, TextKind.CODE: python.write, TextKind.JSON: json_records.write}
# A server drafts the reply's tokens, so the reply must be of the same kind as the prompt.
TASKS = {
    TextKind.PROSE: "",
    TextKind.CODE: "\n\nWrite the next functions of this module. Reply with code only.",
    TextKind.JSON: "\n\nWrite more records like these. Reply with JSON only.",
}
_PIECE = re.compile(r" ?[A-Za-z]+|\d|\s*\n *(?= )| ?[^\sA-Za-z\d]{1,2}|\s")
# The product of these is just under 2**16, so that two bytes choose a page and a place in it.
_PAGES = 163
_RUN_PIECES = 400
_OPENING_RUNS = (3, 3, 3, 3)  # short cuts first, so that two texts part ways before a cache block ends


@functools.cache
def _page(kind: TextKind, number: int) -> tuple[str, list[int]]:
    """Its text twice over, so that a run can start anywhere in it, and where each piece starts."""
    random, pieces = Random(number), list[str]()
    while len(pieces) < _RUN_PIECES:
        pieces += _PIECE.findall(_WRITERS[kind](random))
    pieces = pieces[:_RUN_PIECES] * 2
    return "".join(pieces), list(itertools.accumulate(map(len, pieces), initial=0))


def write_ahead(kind: TextKind) -> None:
    """Write every page now, so that no request waits for one."""
    for number in range(_PAGES):
        _page(kind, number)


def prose(key: str, pieces: int, kind: TextKind = TextKind.PROSE, *, salt: str = "") -> str:
    """The same key gives the same text, and a shorter text is a prefix of a longer one.

    A salt changes only the opening, which is enough to miss a prefix cache. A text that many requests share then has
    nearly the same count of tokens in every run, so luck does not move it across the edge of a cache block.
    """
    runs, cuts = list(_run_lengths(pieces)), []
    starts = _starts(key, len(runs))
    if salt:
        opening = min(len(runs), len(_OPENING_RUNS))
        starts[:opening] = _starts(f"{salt}/{key}", opening)
    for start, run in zip(starts, runs, strict=True):
        number, first = divmod(start, _RUN_PIECES)
        text, offsets = _page(kind, number % _PAGES)
        cuts.append(text[offsets[first] : offsets[first + run]])
    return "".join(cuts)


def _starts(key: str, runs: int) -> list[int]:
    return memoryview(hashlib.shake_128(key.encode()).digest(2 * runs)).cast("H").tolist()


def count_pieces(text: str, kind: TextKind = TextKind.PROSE) -> int:
    if kind is TextKind.PROSE:  # far quicker, for a replay's long prompts
        pieces = sum(map(text.count, " .,?"))  # each piece is a mark, or a word with the space before it
        return pieces if text[:1] in " .,?" else pieces + 1
    return len(_PIECE.findall(text))


def _run_lengths(pieces: int) -> Iterator[int]:
    for run in itertools.chain(_OPENING_RUNS, itertools.repeat(_RUN_PIECES)):
        if pieces <= 0:
            return
        yield min(run, pieces)
        pieces -= run


def blocks(salt: str, ids: Sequence[int], block_pieces: float, pieces: int) -> Iterator[str]:
    """One text for each block id, so that equal leading ids give an equal prefix."""
    for index, block_id in enumerate(ids):
        start, end = round(index * block_pieces), round((index + 1) * block_pieces)
        yield prose(str(block_id), min(end, pieces) - start, salt=salt)
    yield prose(f"after/{ids[-1:]}", pieces - round(len(ids) * block_pieces), salt=salt)


def phrase(key: str, chars: int) -> str:
    """Lower-case words, as typed into the FPGA's page."""
    words = re.sub("[.,?]", "", prose(key, chars + 2).lower()).strip()[:chars]
    return words if words == words.rstrip() else words[:-1] + "s"  # the page would strip a final space
