"""Things that were done: lines of a time and a text, and systemd's units starting and stopping."""

import re
from typing import Any

import msgspec

from telemetry.files import tables
from telemetry.files.times import AmbiguousDate, TimeReader
from telemetry.records import Event

TIME_NAMES = ("time", "ts", "timestamp", "unixtime", "epoch", "at", "when", "date", "datetime")
TEXT_NAMES = ("event", "text", "message", "note", "description", "what")
_MAX_TEXT_CHARS = 500
_UNIT_MESSAGES = {
    "Starting ": "unit_starting",
    "Started ": "unit_started",
    "Finished ": "unit_started",
    "Stopped ": "unit_stopped",
    "Main process exited": "unit_exited",
    "Failed to start": "unit_failed",
}
_JOBS = {("start", "done"): "unit_started", ("stop", "done"): "unit_stopped", ("start", "failed"): "unit_failed"}


def is_event_header(names: list[str]) -> bool:
    return any(name in names for name in TIME_NAMES) and any(name in names for name in TEXT_NAMES)


def event_of(fields: dict[str, Any], times: TimeReader) -> Event:
    when, text = (next((str(fields[n]) for n in names if fields.get(n)), "") for names in (TIME_NAMES, TEXT_NAMES))
    if fields.get("date") and fields.get("time"):
        when = f"{fields['date']} {fields['time']}"
    if not text:
        raise ValueError("the event has no text")
    return Event(times.read(when), "events", "note", text[:_MAX_TEXT_CHARS])


def parse_csv_row(header: tables.Header, cells: list[str], times: TimeReader) -> Event:
    last = len(header.names) - 1
    if header.names[last] in TEXT_NAMES:  # nobody quotes a sentence that they type by hand
        cells = [*cells[:last], f"{header.delimiter} ".join(filter(None, cells[last:]))]
    return event_of(tables.named(header, cells), times)


def parse_json_line(line: str, times: TimeReader) -> Event:
    return event_of({tables.plain_name(k): v for k, v in msgspec.json.decode(line, type=dict).items()}, times)


def parse_text_line(line: str, times: TimeReader) -> Event | None:
    if line.startswith("#"):
        return None
    for gap in reversed(list(re.finditer(r"[\s,;|]+", line[:60]))[:6]):  # the longest opening that is a time
        try:
            when = line[: gap.start()].strip("[]:")
            return Event(times.read(when), "events", "note", line[gap.end() :][:_MAX_TEXT_CHARS])
        except AmbiguousDate:
            raise
        except ValueError:
            continue
    raise ValueError("expected a date and time, then some text")


def parse_journal_line(line: str, times: TimeReader) -> Event | None:
    """Only what systemd says of a unit. A service's own output may hold prompts."""
    entry = msgspec.json.decode(line, type=dict)
    ts = times.read(str(entry.get("__REALTIME_TIMESTAMP")))
    unit, message = entry.get("UNIT") or entry.get("USER_UNIT"), entry.get("MESSAGE")
    if not isinstance(unit, str) or not isinstance(message, str):
        return None
    code = _JOBS.get((str(entry.get("JOB_TYPE")), str(entry.get("JOB_RESULT"))))
    code = code or next((code for words, code in _UNIT_MESSAGES.items() if words in message), None)
    return (
        Event(ts, f"systemd {entry.get('_HOSTNAME', '')}".strip(), code, message[:_MAX_TEXT_CHARS], unit)
        if code
        else None
    )
