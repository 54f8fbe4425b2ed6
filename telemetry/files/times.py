"""Dates as people spell them. One that could be read two ways is refused, never guessed.

Unix times and ISO 8601 are read by the standard library, and any other spelling by dateutil.
"""

import bisect
import re
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from typing import NamedTuple
from zoneinfo import ZoneInfo

from telemetry.errors import AmbiguousDate, BadInput

EARLIEST_S, LATEST_S = 1e8, 1e10  # 1973 to 2286: what tells seconds from milliseconds
_YEARLESS = re.compile(r"(\w{2,3})[ -]+(\d\d?) (\d\d:\d\d:\d\d(?:\.\d+)?)")
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_DAY_S = 86_400
_UNITS_PER_S = (1, 1e3, 1e6, 1e9)  # a Unix time may be in seconds, milliseconds, microseconds or nanoseconds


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
    spelled: int = 0  # times that were read, and were neither ISO 8601 nor a number
    has_learned_a_change: bool = False  # of the offset, from an access log
    # For each offset and day, the first and the last time at which a log's line had that offset.
    _offsets: dict[tuple[timedelta, int], tuple[float, float]] = field(default_factory=dict)

    def read(self, text: str) -> float:
        """Unix seconds. Raises ValueError."""
        # Unix seconds with a fraction are the commonest, so they are tried first, without a regular expression.
        if len(text) <= len("1798000000.000000") and text[10:11] == "." and text.replace(".", "", 1).isdecimal():
            return _checked(float(text), text)
        text = " ".join(text.split())
        if number := re.fullmatch(r"\d{9,19}(?:[.,]\d+)?|\d\.\d{9,}e\+?\d\d?", text, re.IGNORECASE):
            value = float(number[0].replace(",", "."))
            in_seconds = (value / per_s for per_s in _UNITS_PER_S if value / per_s < LATEST_S)
            return _checked(next(in_seconds, 0), text)
        try:
            moment = datetime.fromisoformat(text)
        except ValueError:
            from telemetry.files.spelled_times import read_spelled  # dateutil is slow to import, and seldom needed

            moment = read_spelled(text, self.date_order)
            self.spelled += 1
        return _checked(moment.timestamp() if moment.tzinfo else self.local(moment), text)

    def read_yearless(self, text: str) -> float:
        """Reads `Dec 25 14:00:01` or `12-25 14:00:01`, as syslog and vLLM write them.

        It takes the latest year that does not put the date more than a day after the file was written.
        """
        found = _YEARLESS.fullmatch(text)
        if not found:
            raise ValueError(f"'{text[:40]}' is not a time")
        month = int(found[1]) if found[1].isdecimal() else _MONTHS.index(found[1].lower()) + 1
        latest = datetime.fromtimestamp(self.written_by_s, UTC) + timedelta(days=1)
        is_later_in_the_year = (month, int(found[2])) > (latest.month, latest.day)
        year = latest.year - 1 if is_later_in_the_year else latest.year
        self.assumed_year = year
        return self.local(datetime.fromisoformat(f"{year}-{month:02}-{found[2]:0>2} {found[3]}"))

    def learn_zone(self, at_s: float, offset: timedelta) -> None:
        """Notes the offset that one log's line had, to read the logs beside it whose times have none."""
        key = offset, int(at_s // _DAY_S)
        if key not in self._offsets:
            self.has_learned_a_change |= any(known != offset for known, _ in self._offsets)
            self.zone = timezone(offset)
        first_s, last_s = self._offsets.get(key, (at_s, at_s))
        self._offsets[key] = min(first_s, at_s), max(last_s, at_s)

    def forget_file(self) -> None:
        """What was assumed of the last file says nothing of the next."""
        self.assumed_zone = False
        self.assumed_year = None
        self.repeated = []
        self._last_local_s = None
        self.spelled = 0

    def local(self, moment: datetime) -> float:
        """A time that came twice is taken to be the one nearer to the time read before it."""
        self.assumed_zone = True
        at_s = again_s = moment.replace(tzinfo=self.zone).timestamp()
        if self.has_learned_a_change:
            at_s, again_s = self._by_the_access_log(moment)
        elif isinstance(self.zone, ZoneInfo):
            again_s = moment.replace(tzinfo=self.zone, fold=1).timestamp()
        if again_s > at_s:
            self.repeated.append(RepeatedTime(at_s, again_s, f"{moment:%Y-%m-%d %H:%M:%S}"))
            if (self._last_local_s or 0) > (at_s + again_s) / 2:
                at_s = again_s
        self._last_local_s = at_s
        return at_s

    def _by_the_access_log(self, moment: datetime) -> tuple[float, float]:
        """The first and the last Unix time that a local time can be, by the offsets that the access log had.

        Each offset gives a candidate. It is sure if the lines on both sides of it have that offset, or a line of the
        same second does. It is only possible if the clock was changed between those lines.
        """
        seen = sorted((at_s, offset) for (offset, _), edges_s in self._offsets.items() for at_s in edges_s)
        sure_s, possible_s = [], []
        for offset in {offset for _, offset in seen}:
            at_s = moment.replace(tzinfo=timezone(offset)).timestamp()
            place = bisect.bisect_left(seen, (at_s,))
            around = {other for _, other in seen[max(place - 1, 0) : place + 1]}
            matches_a_line = any(own == offset and int(own_s) == int(at_s) for own_s, own in seen[place : place + 1])
            if around == {offset} or matches_a_line:
                sure_s.append(at_s)
            elif offset in around:
                possible_s.append(at_s)
        if not sure_s and len(possible_s) != 1:
            raise AmbiguousDate(
                f"the clock was changed near {moment:%Y-%m-%d %H:%M:%S}, and the access log does not show when; "
                "name the zone with --timezone, as in Europe/Paris"
            )
        return min(sure_s or possible_s), max(sure_s or possible_s)


def _checked(epoch_s: float, text: str) -> float:
    if not EARLIEST_S <= epoch_s < LATEST_S:
        raise ValueError(f"'{text[:40]}' is not a time between 1973 and 2286")
    return epoch_s
