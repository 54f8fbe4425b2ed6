"""Dates as people spell them. One that could be read two ways is refused, never guessed."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime, tzinfo
from zoneinfo import ZoneInfo

from telemetry.errors import BadInput

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_CLOCK = re.compile(
    r"(?P<date>.+?)[ T:,_]+(?:at )?(?P<h>\d{1,2}):(?P<m>\d\d)(?::(?P<s>\d\d)(?P<fraction>[.,]\d+)?)?"
    r" ?(?P<half>[ap]\.?m\.?)? ?(?P<zone>Z|(?:UTC|GMT)?(?:[+-]\d\d(?::?\d\d)?)?)",
    re.IGNORECASE,
)
EARLIEST_S, LATEST_S = 1e8, 1e10  # 1973 to 2286: what tells seconds from milliseconds


class AmbiguousDate(ValueError):
    pass


def parse_zone(name: str) -> tzinfo:
    try:
        if re.fullmatch(r"[+-]\d\d:?\d\d|Z", name):
            return datetime.strptime(name, "%z").tzinfo or UTC
        return UTC if name.upper() == "UTC" else ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise BadInput(f"--timezone: '{name}' is not a zone. Write it like UTC, Europe/Paris or +02:00.") from None


def zone_name(zone: tzinfo) -> str:
    """As `parse_zone` reads it."""
    return re.sub(r"^UTC(?=[+-])", "", str(zone))


def parse_date_order(order: str | None) -> str | None:
    if order not in (None, "dmy", "mdy"):
        raise BadInput("--date-order: write dmy (day first) or mdy (month first).")
    return order


@dataclass
class TimeReader:
    zone: tzinfo = UTC
    date_order: str | None = None  # dmy or mdy
    assumed_zone: bool = False  # set once a time without a zone was read

    def read(self, text: str) -> float:
        """Unix seconds. Raises ValueError."""
        if len(text) <= 17 and text[10:11] == "." and text.replace(".", "", 1).isdecimal():  # nginx's $msec
            return _checked(float(text), text)
        text = " ".join(text.split())
        if number := re.fullmatch(r"\d{9,19}(?:[.,]\d+)?|\d\.\d{9,}e\+?\d\d?", text, re.IGNORECASE):
            value = float(number[0].replace(",", "."))
            return _checked(next((value / n for n in (1, 1e3, 1e6, 1e9) if value / n < LATEST_S), 0), text)
        try:
            moment = datetime.fromisoformat(text)
        except ValueError:
            moment = self._spelled(text)
        if moment.tzinfo is None:
            self.assumed_zone = True
            moment = moment.replace(tzinfo=self.zone)
        return _checked(moment.timestamp(), text)

    def _spelled(self, text: str) -> datetime:
        form = _CLOCK.fullmatch(text) if len(text) < 80 else None
        if form is None:
            raise ValueError(f"'{text[:40]}' is not a date and time; write it like 2026-12-25T04:16:48Z")
        year, month, day = self._date(form["date"])
        hour = int(form["h"]) if not form["half"] else int(form["h"]) % 12 + 12 * (form["half"][0] in "pP")
        zone = re.sub("(?i)UTC|GMT", "", form["zone"]).upper() or ("Z" if form["zone"] else "")
        clock = f"{hour:02}:{form['m']}:{form['s'] or '00'}{form['fraction'] or ''}{zone}"
        return datetime.fromisoformat(f"{year:04}-{month:02}-{day:02}T{clock}")

    def _date(self, text: str) -> tuple[int, int, int]:
        numbers = [int(number) for number in re.findall(r"\d+", text)]
        named = [_MONTHS.index(w[:3]) + 1 for w in re.findall("[a-z]+", text.lower()) if w[:3] in _MONTHS]
        if len(numbers) + len(named) != 3 or len(named) > 1:
            raise ValueError(f"'{text}' is not a date; write it like 2026-12-25")
        if numbers[0] > 99:
            year, month, day = (numbers[0], *named, *numbers[1:])
            return year, month, day
        year = numbers[-1] + (2000 if numbers[-1] < 100 else 0)
        if named:
            return year, named[0], numbers[0]
        first, second = numbers[:2]
        order = self.date_order or ("dmy" if first > 12 or first == second or "." in text else None)
        order = order or ("mdy" if second > 12 else None)
        if order is None:
            raise AmbiguousDate(f"'{text}' could be day first or month first; add --date-order dmy or mdy")
        return (year, second, first) if order == "dmy" else (year, first, second)


def _checked(epoch_s: float, text: str) -> float:
    if not EARLIEST_S <= epoch_s < LATEST_S:
        raise ValueError(f"'{text[:40]}' is not a time between 1973 and 2286")
    return epoch_s
