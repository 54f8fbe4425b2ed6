"""Things that were done, each a time and a text: as JSON Lines, as CSV or as plain lines.

Many a program's chatter looks the same, so these are tried last, when no other format has claimed the file.
"""

import contextlib
import functools
import re
from typing import Any

from telemetry.errors import AmbiguousDate
from telemetry.files import tables
from telemetry.files.times import TimeReader
from telemetry.importers.lines import Line
from telemetry.importers.log_format import LineParser, LogFile, LogFormat
from telemetry.importers.staging import MAX_EVENT_CHARS
from telemetry.records import Event, EventCode, LogRole

TIME_NAMES = ("time", "ts", "timestamp", "unixtime", "epoch", "at", "when", "date", "datetime")
_MOST_TIME_CHARS, _MOST_TIME_WORDS = 60, 6
TEXT_NAMES = ("event", "text", "message", "note", "description", "what")


def is_event_header(names: list[str]) -> bool:
    return any(name in names for name in TIME_NAMES) and any(name in names for name in TEXT_NAMES)


def event_of(fields: dict[str, Any], times: TimeReader) -> Event:
    when, text = (next((str(fields[n]) for n in names if fields.get(n)), "") for names in (TIME_NAMES, TEXT_NAMES))
    if fields.get("date") and fields.get("time"):
        when = f"{fields['date']} {fields['time']}"
    if not text:
        raise ValueError("the event has no text")
    return Event(times.read(when), "events", EventCode.NOTE, text[:MAX_EVENT_CHARS])


def whole_cells(header: tables.Header, cells: list[str]) -> list[str]:
    last = len(header.names) - 1
    if header.names[last] in TEXT_NAMES:  # a sentence typed by hand is seldom quoted, so it takes the extra cells
        return [*cells[:last], f"{header.delimiter} ".join(filter(None, cells[last:]))]
    return cells


def _parse_fields(line: Line, times: TimeReader) -> Event:
    if not line.fields:
        raise ValueError("the line is not a JSON object")
    return event_of({tables.plain_name(key): value for key, value in line.fields.items()}, times)


def parse_text_line(line: str, times: TimeReader) -> Event | None:
    if line.startswith("#"):
        return None
    for gap in reversed(
        list(re.finditer(r"[\s,;|]+", line[:_MOST_TIME_CHARS]))[:_MOST_TIME_WORDS]
    ):  # the longest opening that is a time
        try:
            when = line[: gap.start()].strip("[]:")
            return Event(times.read(when), "events", EventCode.NOTE, line[gap.end() :][:MAX_EVENT_CHARS])
        except AmbiguousDate:
            raise
        except ValueError:
            continue
    raise ValueError("expected a date and time, then some text")


def is_event_text(lines: list[str]) -> bool:
    """Whether each line is a time and then words. A table or a log in an unknown format must not pass for events."""
    read = 0
    for line in lines:
        with contextlib.suppress(ValueError):
            event = parse_text_line(line, TimeReader(date_order="dmy"))
            read += event is None or (event.text[:1].isalpha() and not {"POST", "GET"} & set(event.text.split()))
    is_mangled = read == len(lines) - 1 > 1 and not any({"POST", "GET"} & set(line.split()) for line in lines)
    return (read == len(lines) or is_mangled) and not all(line.startswith("#") for line in lines)


def _parser_for(line: Line, file: LogFile) -> LineParser | None:
    is_event = is_event_header(list(map(tables.plain_name, line.fields)))
    return functools.partial(_parse_fields, times=file.options.times) if is_event else None


def _text_parser(_: Line, file: LogFile) -> LineParser:
    return lambda line: parse_text_line(line.text, file.options.times)


FORMAT = LogFormat(name="events", role=LogRole.EVENTS, parser_for=_parser_for, is_header=is_event_header)
TEXT_FORMAT = LogFormat(name=FORMAT.name, role=LogRole.EVENTS, parser_for=_text_parser)
