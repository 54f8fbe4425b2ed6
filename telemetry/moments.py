"""`--since` and `--until`, and the same times as they are typed in the dashboard."""

import time
from datetime import UTC, tzinfo

from telemetry.errors import BadInput
from telemetry.files.times import TimeReader
from telemetry.units import parse_duration_s


def parse_span(
    since: str | None,
    until: str | None,
    start_s: float | None,
    zone: tzinfo = UTC,
    names: tuple[str, str] = ("--since", "--until"),
) -> tuple[float | None, float | None]:
    since_s, until_s = parse_moment(since, names[0], start_s, zone), parse_moment(until, names[1], start_s, zone)
    if since_s is not None and until_s is not None and until_s <= since_s:
        raise BadInput(f"{names[1]} must be later than {names[0]}.")
    return since_s, until_s


def parse_moment(text: str | None, flag: str, start_s: float | None, zone: tzinfo = UTC) -> float | None:
    """A date and time (in `zone` unless it says otherwise), `+90s` into the run, or `24h` ago."""
    if text is None:
        return None
    try:
        if text.startswith("+") and start_s is not None:
            return start_s + parse_duration_s(text[1:], flag)
        if text[-1:] in tuple("smhd"):
            return time.time() - parse_duration_s(text, flag)
        return TimeReader(zone).read(text)
    except (ValueError, BadInput):
        forms = "2026-12-25T04:00:00Z, +90s (into the run) or 24h (ago)"
        raise BadInput(f"{flag}: '{text}' is not a time. Write it like {forms}.") from None
