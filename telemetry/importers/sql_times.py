"""The plainest spellings of a time, read inside DuckDB as Unix seconds. Any other gives NULL, and is left to Python."""

from datetime import timezone
from zoneinfo import ZoneInfo

from telemetry.files.times import TimeReader
from telemetry.sql import quote

ISO_LOCAL = r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d(:\d\d(\.\d+)?)?"


def offset_s(text: str) -> str:
    """The zone's offset in seconds, for a text that ends like +0200."""
    number = f"try_cast(right({text}, 5) AS INT)"
    return f"({number} // 100 * 3600 + {number} % 100 * 60)"


def common_log_s(text: str) -> str:
    """As in 25/Dec/2026:04:16:48 +0000. DuckDB's own reading of an offset is far slower."""
    local = f"epoch(try_strptime(left({text}, 20), '%d/%b/%Y:%H:%M:%S'))"
    return f"if(strlen({text}) = 26 AND {text}[21:22] IN (' +', ' -'), {local} - {offset_s(text)}, NULL)"


def iso_s(text: str) -> str:
    """ISO 8601 that ends with a Z, or with an offset such as +02:00."""

    def local(end: int) -> str:
        return f"epoch_us(try_cast(left({text}[:{end}], 26) AS TIMESTAMP))"

    offset = offset_s(f"replace(right({text}, 6), ':', '')")
    return f"""(CASE WHEN regexp_full_match({text}, '{ISO_LOCAL}Z') THEN {local(-2)}
        WHEN regexp_full_match({text}, '{ISO_LOCAL}[+-]\\d\\d:\\d\\d') THEN {local(-7)} - 1000000::BIGINT * {offset}
        END / 1e6)"""


def in_zone(timestamp: str, times: TimeReader) -> str:
    """A TIMESTAMP as a TIMESTAMPTZ. It is NULL near a change of the clock, where only the rows' order can tell."""
    if isinstance(zone := times.zone, ZoneInfo):
        before, local, after = (f"timezone({quote(zone.key)}, {timestamp} + to_hours({hours}))" for hours in (-3, 0, 3))
        return f"if(epoch_ms({after}) - epoch_ms({before}) = 6 * 3600000, {local}, NULL)"
    if times.has_learned_a_change or not isinstance(zone, timezone):
        return "NULL::TIMESTAMPTZ"
    return f"make_timestamptz(epoch_us({timestamp}) - {round(zone.utcoffset(None).total_seconds() * 1e6)})"
