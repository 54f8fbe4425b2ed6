"""`--since` and `--until`, and the same times as they are typed in the dashboard."""

import re
import time
from datetime import UTC, datetime, timedelta, tzinfo
from datetime import time as time_of_day

from telemetry.errors import BadInput
from telemetry.files.times import TimeReader
from telemetry.records import Run
from telemetry.units import DAY_S, parse_duration_s

RunSpan = tuple[float, float]
# As reports write it, such as `04:17:05` or `Dec 25 04:17 UTC`.
_TIME_OF_DAY = re.compile(r"(?:([a-z]{3} \d\d) )?(\d\d?:\d\d(?::\d\d(?:\.\d+)?)?)(?: ?UTC|Z)?", re.IGNORECASE)


def span_of(run: Run) -> RunSpan:
    return run.began_s, run.ended_at or time.time()


def parse_span(
    since: str | None,
    until: str | None,
    run_span_s: RunSpan | None,
    zone: tzinfo = UTC,
    names: tuple[str, str] = ("--since", "--until"),
) -> tuple[float | None, float | None]:
    since_s = parse_moment(since, names[0], run_span_s, zone)
    until_s = parse_moment(until, names[1], run_span_s, zone)
    if since_s is not None and until_s is not None and until_s <= since_s:
        raise BadInput(f"{names[1]} must be later than {names[0]}.")
    return since_s, until_s


def parse_moment(text: str | None, flag: str, run_span_s: RunSpan | None, zone: tzinfo = UTC) -> float | None:
    """A date and time (in `zone` unless it says otherwise), or `24h` ago. In a run, also `+90s` or a time of day."""
    if text is None:
        return None
    try:
        if not (run_span_s and (written := _TIME_OF_DAY.fullmatch(text))):
            if text.startswith("+") and run_span_s:
                return run_span_s[0] + parse_duration_s(text[1:], flag)
            if text[-1:] in tuple("smhd"):
                return time.time() - parse_duration_s(text, flag)
            return TimeReader(zone).read(text)
        nearest_s = _nearest_the_run_s(written[1], written[2], run_span_s)
    except (ValueError, BadInput):
        forms = "2026-12-25T04:00:00Z, +90s (into the run) or 24h (ago)"
        raise BadInput(f"{flag}: '{text}' is not a time. Write it like {forms}.") from None
    if len(nearest_s) > 1:
        dated = f"{datetime.fromtimestamp(nearest_s[0], UTC):%Y-%m-%d} {written[2]}"
        raise BadInput(f"{flag}: the run has {text} on several days. Add the date, as in '{dated}'.")
    return nearest_s[0]


def _nearest_the_run_s(day: str | None, clock: str, run_span_s: RunSpan) -> list[float]:
    """Every such time within the run, or else the one that is nearest to it."""
    start_s, end_s = run_span_s
    of_day = time_of_day.fromisoformat(clock if clock[2] == ":" else f"0{clock}")
    day_before = datetime.fromtimestamp(start_s - DAY_S, UTC).date()
    dates = [day_before + timedelta(days) for days in range(int((end_s - start_s) / DAY_S) + 4)]
    dates = [date for date in dates if day is None or f"{date:%b %d}".lower() == day.lower()]
    times_s = [datetime.combine(date, of_day, UTC).timestamp() for date in dates]
    within_s = [at_s for at_s in times_s if start_s <= at_s <= end_s]
    return within_s or [min(times_s, key=lambda at_s: max(start_s - at_s, at_s - end_s))]
