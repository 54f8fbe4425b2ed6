"""Dates as people spell them. One that could be read two ways is refused, never guessed.

Unix times and ISO 8601 are read by the standard library, and any other spelling by dateutil.
"""

import re
from dataclasses import dataclass
from datetime import UTC, datetime, tzinfo
from zoneinfo import ZoneInfo

from telemetry.errors import BadInput

EARLIEST_S, LATEST_S = 1e8, 1e10  # 1973 to 2286: what tells seconds from milliseconds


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
        if moment.tzinfo is None:
            self.assumed_zone = True
            moment = moment.replace(tzinfo=self.zone)
        return _checked(moment.timestamp(), text)


def _checked(epoch_s: float, text: str) -> float:
    if not EARLIEST_S <= epoch_s < LATEST_S:
        raise ValueError(f"'{text[:40]}' is not a time between 1973 and 2286")
    return epoch_s
