"""One line of a log, as its program wrote it, with what was wrapped around it set apart."""

import re
from datetime import UTC, datetime
from typing import Any

import msgspec

from telemetry.files.times import TimeReader

ZONE_STEP_S = 900  # every zone's offset is a whole number of these
_SYSLOG_TIME = re.compile(r"[A-Za-z]{3} +\d\d? ")
HAS_ZONE = re.compile(r"(Z|UTC|[+-]\d\d:?\d\d)$|^[\d.]+$")


class Line(msgspec.Struct, gc=False):
    text: str
    fields: dict[str, Any] = {}  # if it is a JSON object, or a table's row
    # From its envelope, such as Docker's or the journal's
    stamp: str = ""  # the time as written, since most formats have their own and never read it
    host: str = ""
    program: str = ""
    journal: dict[str, Any] = {}  # systemd's own fields
    problem: str = ""  # why a table's row has no fields

    def stamped_s(self, times: TimeReader) -> float:
        return times.read_yearless(self.stamp) if _SYSLOG_TIME.match(self.stamp) else times.read(self.stamp)

    @property
    def has_exact_stamp(self) -> bool:
        return bool(HAS_ZONE.search(self.stamp))

    def local_s(self, moment: datetime, times: TimeReader) -> float:
        """The program's own time for this line, which names no zone. The envelope's time tells which it is."""
        if not self.has_exact_stamp:
            return times.local(moment)
        as_utc_s = moment.replace(tzinfo=UTC).timestamp()
        offset_s = round((as_utc_s - times.read(self.stamp)) / ZONE_STEP_S) * ZONE_STEP_S
        return as_utc_s - offset_s


def json_object(text: str) -> dict[str, Any]:
    """Empty for a text that is anything else."""
    try:
        return msgspec.json.decode(text, type=dict) if text.startswith("{") else {}
    except (ValueError, RecursionError):
        return {}
