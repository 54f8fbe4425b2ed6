"""The log of the script that rotates the FPGA's models."""

import functools

import msgspec

from telemetry.files.times import TimeReader
from telemetry.importers.lines import Line
from telemetry.importers.log_format import LineParser, LogFile, LogFormat
from telemetry.importers.staging import MAX_EVENT_CHARS
from telemetry.records import Event, EventCode, LogRole, ServerProtocol

_EVENTS = (
    EventCode.TEST_START,
    EventCode.SWITCH_START,
    EventCode.SWITCH_DONE,
    EventCode.TEST_END,
    EventCode.RESTORE_START,
    EventCode.RESTORE_DONE,
)


class _Rotation(msgspec.Struct):
    ts: str
    event: str
    model: str | None = None
    activate: str | None = None
    detail: str | None = None


def _parse(line: Line, times: TimeReader) -> Event:
    entry = msgspec.json.decode(line.text, type=_Rotation)
    text = " ".join(filter(None, (entry.event, entry.model, entry.activate, entry.detail)))
    return Event(times.read(entry.ts), "rotation", entry.event, text[:MAX_EVENT_CHARS], entry.model)


def _parser_for(line: Line, file: LogFile) -> LineParser | None:
    is_own = line.fields.get("event") in _EVENTS and "epoch" in line.fields
    return functools.partial(_parse, times=file.options.times) if is_own else None


FORMAT = LogFormat(
    name="FPGA rotation events", role=LogRole.EVENTS, parser_for=_parser_for, protocol=ServerProtocol.FPGA
)
