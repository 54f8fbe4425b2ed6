"""A reply that is stuck: one token again and again, or a loop.

A stuck model does not recover, so the loop is sought at the reply's end. The last few characters are looked for earlier
in the text, which for nearly every sound reply finds nothing. Each place where they do occur gives a period to try.

Sound text repeats itself too: an array of zeros, a rule under a heading, blank cells, padding in base64. So how long a
loop must be depends on whether it could be data. A model that is forced on past its end often falls into a loop of
words, and that is our doing.
"""

import re
from typing import NamedTuple

from telemetry.wire.flaws.exchange import Exchange

_ANCHOR_CHARS = 12  # the end of the text, which is looked for earlier in it
_MOST_PERIODS_TRIED = 8
_SEARCHED_CHARS = 32_768
_LOOSE_END_CHARS = 4  # a loop may be followed by a full stop, or by part of a character
_LONGEST_TOKEN_CHARS = 16  # a unit no longer than this may be one token
_FEWEST_TOKENS = 16  # a reply that is nothing but one token, this many times, is stuck
_DRAWING = re.compile(r"[\W\d_A]+")  # what rules, tables and zeros are made of, with base64's zero
_NEVER_DRAWN = re.compile(r"[!?@\ufffd]|[^\W\d_AxXfF]")  # as one character, many times over
_CODE = re.compile(r"[{}\[\]<>|=;\\\t/_]|\":|\",|\d[,:] ?\d|^\S+$")
_ASKS_FOR_REPEATS = re.compile(r"\brepeat|\d+ ?(times|x\b)|\b(hundred|thousand) times", re.IGNORECASE)


class _Size(NamedTuple):
    chars: int
    repeats: int


# The least that a loop must reach, by what it is made of. The likelier it is to be meant, the longer it must be.
_OF_ONE_CHARACTER = _Size(chars=48, repeats=48)
_OF_WORDS = _Size(chars=200, repeats=5)
_OF_DATA = _Size(chars=4096, repeats=16)


class _Loop(NamedTuple):
    unit: str
    chars: int

    def reaches(self, size: _Size) -> bool:
        return self.chars >= size.chars and self.chars >= size.repeats * len(self.unit)


def is_found(exchange: Exchange) -> bool:
    if exchange.record.finish_reason == "repetition":  # vLLM's own detector
        return True
    return _is_stuck(exchange, exchange.content) or (not exchange.content and _is_stuck(exchange, exchange.reasoning))


def _is_stuck(exchange: Exchange, text: str) -> bool:
    if not (loop := _final_loop(text)):
        return False
    unit = loop.unit
    is_whole = len(text) - loop.chars <= len(unit) + 1 and loop.reaches(_Size(0, _FEWEST_TOKENS))
    if is_whole and len(unit) <= _LONGEST_TOKEN_CHARS and (exchange.record.output_tokens or 0) >= _FEWEST_TOKENS:
        is_long = True
    elif len(unit) == 1 and _NEVER_DRAWN.match(unit):
        is_long = loop.reaches(_OF_ONE_CHARACTER)
    elif exchange.record.forced_length:
        return False
    else:
        is_long = loop.reaches(_OF_DATA if _could_be_data(unit, text) else _OF_WORDS)
    return is_long and not _was_asked_for(exchange, unit)


def _final_loop(text: str) -> _Loop | None:
    """The longest, since a short period may lie within a longer one."""
    if (end := len(text) - _LOOSE_END_CHARS) <= _ANCHOR_CHARS:
        return None
    anchor, start = text[end - _ANCHOR_CHARS : end], max(0, end - _SEARCHED_CHARS)
    longest, before = None, end - 1
    for _ in range(_MOST_PERIODS_TRIED):
        if (place := text.rfind(anchor, start, before)) < 0:
            break
        before, period = place + _ANCHOR_CHARS - 1, end - _ANCHOR_CHARS - place
        unit, first = text[end - period : end], end - period
        while text.endswith(unit, start, first):
            first -= period
        if end - first > period and (longest is None or end - first + _LOOSE_END_CHARS > longest.chars):
            longest = _Loop(unit, end - first + _LOOSE_END_CHARS)
    return longest


def _could_be_data(unit: str, text: str) -> bool:
    is_in_a_code_block = text.count("```") % 2 == 1
    return is_in_a_code_block or bool(_DRAWING.fullmatch(unit) or (unit.isascii() and _CODE.search(unit * 2)))


def _was_asked_for(exchange: Exchange, unit: str) -> bool:
    """The prompt has the same run to copy, or asks for these words to be repeated."""
    words = sorted(re.findall(r"\w+", unit * 2)[1:-1] or [unit.strip()], key=len)
    return any(
        (unit * 3 in text and len(unit.strip()) > 1)
        or unit * _FEWEST_TOKENS in text
        or (_ASKS_FOR_REPEATS.search(text) and words[-1].lower() in text.lower() and _stopped_by_itself(exchange))
        for text in exchange.prompt_texts()
    )


def _stopped_by_itself(exchange: Exchange) -> bool:
    return exchange.record.finish_reason == "stop"
