"""`journalctl -o json`: systemd's units starting and stopping."""

import functools

import msgspec

from telemetry.files.times import TimeReader
from telemetry.importers.log_format import LogFormat, json_object
from telemetry.importers.staging import MAX_EVENT_CHARS, LineParser, Options
from telemetry.records import Event, EventCode, LogRole

_UNIT_MESSAGES = {
    "Starting ": EventCode.UNIT_STARTING,
    "Started ": EventCode.UNIT_STARTED,
    "Finished ": EventCode.UNIT_STARTED,
    "Stopped ": EventCode.UNIT_STOPPED,
    "Main process exited": EventCode.UNIT_EXITED,
    "Failed to start": EventCode.UNIT_FAILED,
}


_JOBS = {
    ("start", "done"): EventCode.UNIT_STARTED,
    ("stop", "done"): EventCode.UNIT_STOPPED,
    ("start", "failed"): EventCode.UNIT_FAILED,
}


def _parse(line: str, times: TimeReader) -> Event | None:
    """Only what systemd says of a unit. A service's own output may hold prompts."""
    entry = msgspec.json.decode(line, type=dict)
    ts = times.read(str(entry.get("__REALTIME_TIMESTAMP")))
    unit, message = entry.get("UNIT") or entry.get("USER_UNIT"), entry.get("MESSAGE")
    if not isinstance(unit, str) or not isinstance(message, str):
        return None
    code = _JOBS.get((str(entry.get("JOB_TYPE")), str(entry.get("JOB_RESULT"))))
    code = code or next((code for words, code in _UNIT_MESSAGES.items() if words in message), None)
    return (
        Event(ts, f"systemd {entry.get('_HOSTNAME', '')}".strip(), code, message[:MAX_EVENT_CHARS], unit)
        if code
        else None
    )


def _parser_for(line: str, options: Options) -> LineParser | None:
    return functools.partial(_parse, times=options.times) if "__REALTIME_TIMESTAMP" in json_object(line) else None


FORMAT = LogFormat(name="systemd journal", role=LogRole.EVENTS, parser_for=_parser_for)
