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

_TIME_NAMES = ("time", "ts", "timestamp", "unixtime", "epoch", "at", "when", "date", "datetime")
_TEXT_NAMES = ("event", "text", "message", "note", "description", "what")
# How much of a plain line's opening may be its time.
_MOST_TIME_CHARS = 60
_MOST_TIME_WORDS = 6


def _is_header(names: list[str]) -> bool:
    return any(name in names for name in _TIME_NAMES) and any(name in names for name in _TEXT_NAMES)


def _first_value(fields: dict[str, Any], names: tuple[str, ...]) -> str:
    return next((str(fields[name]) for name in names if fields.get(name)), "")


def _event_of(fields: dict[str, Any], times: TimeReader) -> Event:
    when, text = _first_value(fields, _TIME_NAMES), _first_value(fields, _TEXT_NAMES)
    if fields.get("date") and fields.get("time"):
        when = f"{fields['date']} {fields['time']}"
    if not text:
        raise ValueError("the event has no text")
    return Event(times.read(when), "events", EventCode.NOTE, text[:MAX_EVENT_CHARS])


def whole_cells(header: tables.Header, cells: list[str]) -> list[str]:
    last = len(header.names) - 1
    if header.names[last] in _TEXT_NAMES:  # a sentence typed by hand is seldom quoted, so it takes the extra cells
        return [*cells[:last], f"{header.delimiter} ".join(filter(None, cells[last:]))]
    return cells


def _parse_fields(line: Line, times: TimeReader) -> Event:
    if not line.fields:
        raise ValueError("the line is not a JSON object")
    return _event_of({tables.plain_name(key): value for key, value in line.fields.items()}, times)


def _parse_text(line: str, times: TimeReader) -> Event | None:
    if line.startswith("#"):
        return None
    gaps = list(re.finditer(r"[\s,;|]+", line[:_MOST_TIME_CHARS]))[:_MOST_TIME_WORDS]
    for gap in reversed(gaps):  # the longest opening that is a time wins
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
    readable = 0
    for line in lines:
        with contextlib.suppress(ValueError):
            event = _parse_text(line, TimeReader(date_order="dmy"))
            if event is None or (event.text[:1].isalpha() and not _names_a_method(event.text)):
                readable += 1
    has_one_damaged_line = readable == len(lines) - 1 and readable > 1 and not any(map(_names_a_method, lines))
    return (readable == len(lines) or has_one_damaged_line) and not all(line.startswith("#") for line in lines)


def _names_a_method(text: str) -> bool:
    return bool({"POST", "GET"} & set(text.split()))


def _parser_for(line: Line, file: LogFile) -> LineParser | None:
    is_event = _is_header(list(map(tables.plain_name, line.fields)))
    return functools.partial(_parse_fields, times=file.options.times) if is_event else None


def _text_parser(_: Line, file: LogFile) -> LineParser:
    return lambda line: _parse_text(line.text, file.options.times)


FORMAT = LogFormat(name="events", role=LogRole.EVENTS, parser_for=_parser_for, is_header=_is_header)
TEXT_FORMAT = LogFormat(name=FORMAT.name, role=LogRole.EVENTS, parser_for=_text_parser)
