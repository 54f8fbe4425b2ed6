"""Dates as people spell them. One that could be read two ways is refused, never guessed.

Unix times and ISO 8601 are read by the standard library, and any other spelling by dateutil.
"""

import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from typing import NamedTuple
from zoneinfo import ZoneInfo, available_timezones

from telemetry.errors import BadInput

EARLIEST_S, LATEST_S = 1e8, 1e10  # 1973 to 2286: what tells seconds from milliseconds
_YEARLESS = re.compile(r"(\w{2,3})[ -]+(\d\d?) (\d\d:\d\d:\d\d(?:\.\d+)?)")
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MOST_OFFSETS = 32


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


def zone_with(offsets: Sequence[tuple[float, timedelta]]) -> tzinfo | None:
    """A zone that had each of these offsets at its Unix time. The plainest name is taken, such as CET."""
    zones = map(ZoneInfo, sorted(available_timezones() - {"localtime"}, key=lambda name: ("/" in name, name)))
    return next((z for z in zones if all(datetime.fromtimestamp(t, z).utcoffset() == at for t, at in offsets)), None)


class RepeatedTime(NamedTuple):
    """A local time that came twice, because the clock was put back."""

    first_s: float
    second_s: float
    text: str


@dataclass
class TimeReader:
    """Reads one file's times, in the file's order."""

    zone: tzinfo = UTC
    date_order: str | None = None  # dmy or mdy
    assumed_zone: bool = False  # set once a time without a zone was read
    repeated: list[RepeatedTime] = field(default_factory=list)
    written_by_s: float = field(default_factory=time.time)  # no time in the file is much later
    assumed_year: int | None = None  # set once a time without a year was read
    _last_local_s: float | None = None
    _offsets: list[tuple[float, timedelta]] = field(default_factory=list)  # at both ends of each spell of one offset

    def read(self, text: str) -> float:
        """Unix seconds. Raises ValueError."""
        if (
            len(text) <= len("1798000000.000000") and text[10:11] == "." and text.replace(".", "", 1).isdecimal()
        ):  # the commonest
            return _checked(float(text), text)
        text = " ".join(text.split())
        if number := re.fullmatch(r"\d{9,19}(?:[.,]\d+)?|\d\.\d{9,}e\+?\d\d?", text, re.IGNORECASE):
            value = float(number[0].replace(",", "."))
            return _checked(next((value / n for n in (1, 1e3, 1e6, 1e9) if value / n < LATEST_S), 0), text)
        try:
            moment = datetime.fromisoformat(text)
        except ValueError:
            from telemetry.files.spelled_times import read_spelled  # dateutil is slow to import, and seldom needed

            moment = read_spelled(text, self.date_order)
        return _checked(moment.timestamp() if moment.tzinfo else self.local(moment), text)

    def read_yearless(self, text: str) -> float:
        """As syslog and vLLM write them: `Dec 25 14:00:01` or `12-25 14:00:01`. It is the latest that is past."""
        found = _YEARLESS.fullmatch(text)
        if not found:
            raise ValueError(f"'{text[:40]}' is not a time")
        month = int(found[1]) if found[1].isdecimal() else _MONTHS.index(found[1].lower()) + 1
        latest = datetime.fromtimestamp(self.written_by_s, UTC) + timedelta(days=1)
        year = latest.year - ((month, int(found[2])) > (latest.month, latest.day))
        self.assumed_year = year
        return self.local(datetime.fromisoformat(f"{year}-{month:02}-{found[2]:0>2} {found[3]}"))

    def learn_zone(self, at_s: float, offset: timedelta) -> None:
        """From a log whose times have offsets, for those beside it whose times have none."""
        offsets = self._offsets
        if offsets and offsets[-1][1] == offset:
            offsets[-1] = (at_s, offset)
            return
        offsets += [(at_s, offset)] * 2
        del offsets[:-_MOST_OFFSETS]
        is_worth_a_search = len({at for _, at in offsets}) > 1 and len(offsets) < _MOST_OFFSETS
        self.zone = (zone_with(offsets) if is_worth_a_search else None) or timezone(offset)

    @property
    def has_learned_a_change(self) -> bool:
        return bool(self._offsets) and isinstance(self.zone, ZoneInfo)

    def forget_file(self) -> None:
        """What was assumed of the last file says nothing of the next."""
        self.assumed_zone, self.assumed_year, self.repeated, self._last_local_s = False, None, [], None

    def local(self, moment: datetime) -> float:
        """A time that came twice is taken to be the one nearer to the time read before it."""
        self.assumed_zone = True
        at_s = moment.replace(tzinfo=self.zone).timestamp()
        if isinstance(self.zone, ZoneInfo) and (again_s := moment.replace(tzinfo=self.zone, fold=1).timestamp()) > at_s:
            self.repeated.append(RepeatedTime(at_s, again_s, f"{moment:%Y-%m-%d %H:%M:%S}"))
            at_s = again_s if (self._last_local_s or 0) > (at_s + again_s) / 2 else at_s
        self._last_local_s = at_s
        return at_s


def _checked(epoch_s: float, text: str) -> float:
    if not EARLIEST_S <= epoch_s < LATEST_S:
        raise ValueError(f"'{text[:40]}' is not a time between 1973 and 2286")
    return epoch_s
