"""Dates and times in spellings other than ISO 8601, read by dateutil.

dateutil takes a tenth of a millisecond a call, which a million rows cannot afford. But rows share their date and their
hour, so each of those is read once and remembered, and only the minutes and seconds are added for each row.
"""

import contextlib
import functools
import re
from datetime import date, datetime, time, timedelta

from dateutil import parser

from telemetry.errors import AmbiguousDate

_PARTS = re.compile(
    r"(?P<date>.+?)[ T:,_]+(?:at )?(?P<hour>\d{1,2}):(?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d(?:[.,]\d+)?))?"
    r" ?(?P<half>(?:[ap]\.?m\.?)?) ?(?P<zone>Z|(?:UTC|GMT)?(?:[+-]\d\d(?::?\d\d)?)?)",
    re.IGNORECASE,
)
_LONGEST_CHARS = 80
# dateutil fills in what a text lacks from a default. Two that differ in every part show whether it had to.
_DEFAULTS = datetime(2000, 1, 1), datetime(2004, 3, 3)


class _Names(parser.parserinfo):
    def weekday(self, name: str) -> None:
        """Knows no weekdays. Otherwise dateutil would give "Monday, March 2026" a day that nobody wrote."""

    def month(self, name: str) -> int | None:
        """By its first three letters, which many languages share with English."""
        return super().month(name[:3])


def read_spelled(text: str, date_order: str | None) -> datetime:
    """Raises ValueError."""
    parts = _PARTS.fullmatch(text) if len(text) < _LONGEST_CHARS else None
    if parts is None:
        raise ValueError(f"'{text[:40]}' is not a date and time; write it like 2026-12-25T04:16:48Z")
    hour = datetime.combine(_date(parts["date"], date_order), _hour(parts["hour"], parts["half"], parts["zone"]))
    return hour + timedelta(seconds=60 * int(parts["minute"]) + float((parts["second"] or "0").replace(",", ".")))


@functools.lru_cache(maxsize=1024)
def _hour(hour: str, half: str, zone: str) -> time:
    # Left to itself, dateutil reads UTC+2 as POSIX does, west of Greenwich, and GMT as a Londoner's local time.
    zone = re.sub("(UTC|GMT)(?=[+-])", "", zone.upper())
    text = f"{hour}:00 {half.replace('.', '')} {zone}"
    return parser.parse(text, fuzzy=True, tzinfos=lambda _, offset_s: offset_s).timetz()


@functools.lru_cache(maxsize=4096)
def _date(text: str, date_order: str | None) -> date:
    numbers = re.findall(r"\d+", text)

    def read(day_first: bool) -> date:
        words = " ".join(re.findall(r"\d+|[a-z]{3,}", text.lower()))
        with contextlib.suppress(ValueError, OverflowError):
            first, second = (parser.parse(words, _Names(day_first), default=each, fuzzy=True) for each in _DEFAULTS)
            if first == second and first.time() == time():
                return first.date()
        raise ValueError(f"'{text}' is not a date; write it like 2026-12-25")

    if len(numbers) != 3 or len(numbers[0]) > 2:  # its month has a name, or its year comes first
        return read(day_first=len(numbers) == 2 and len(numbers[0]) <= 2)
    order = date_order or ("dmy" if "." in text else None)
    found = read(day_first=order == "dmy")
    if order is None and found != read(day_first=True):
        raise AmbiguousDate(f"'{text}' could be day first or month first; add --date-order dmy or mdy")
    # Where the order that it was given cannot be right, dateutil takes another without a word.
    may_come_first = {"dmy": [found.day], "mdy": [found.month], None: [found.day, found.month]}[order]
    if int(numbers[0]) not in may_come_first:
        raise ValueError(f"'{text}' is not a date{f' in the order {order}' if order else ''}")
    return found
