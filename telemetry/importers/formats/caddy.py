"""Caddy's log, as JSON or in its console form: requests, and its proxy's errors."""

import math
import re
from datetime import UTC, datetime
from typing import Any

import msgspec

from telemetry.importers.access_log import UNAVAILABLE, AccessEntry, AccessLogParser, go_duration_s
from telemetry.importers.lines import Line, json_object
from telemetry.importers.log_format import Bulk, LineParser, LogFile, LogFormat
from telemetry.importers.staging import CLIENT_CLOSED, MAX_PROXY_MESSAGE_CHARS, Options
from telemetry.records import (
    NO_LIVE_UPSTREAMS,
    Cancellation,
    Event,
    EventCode,
    LogRole,
    Outcome,
    ServerProtocol,
)
from telemetry.sql import json_fields
from telemetry.wire.upstreams import BACKEND_HEADERS

_PROGRAM = "Caddy"
_CONSOLE = re.compile(r"(\d{4}/\d\d/\d\d [\d:.]+|\d\.\d+e\+09)\t[A-Za-z]+\t(?:([^\s{]+)\t(?!\{))?([^\t]*)\t?")
_CLIENT_LEFT = re.compile(r"context canceled|^writing|broken pipe|client disconnected|stream closed")
_CODES = {
    "no upstreams available": EventCode.NO_LIVE_UPSTREAMS,
    "dial ": EventCode.UPSTREAM_REFUSED,
}
_LEAST_NANOSECONDS = 10**7  # a whole duration this large is in nanoseconds: as milliseconds it would be hours
_Headers = dict[str, list[str] | str | None]


class _Request(msgspec.Struct, gc=False):
    method: str
    uri: str
    remote_ip: str = ""
    remote_addr: str = ""  # with its port, before Caddy 2.5
    client_ip: str = ""
    headers: _Headers | None = None


class _Handled(msgspec.Struct, gc=False):
    request: _Request
    status: int
    duration: float | str
    size: int
    bytes_read: int | None = None
    upstream: str = ""  # from log_append
    resp_headers: _Headers | None = None


_BACKEND_HEADERS = tuple(name.title() for name in BACKEND_HEADERS)


def _header(headers: _Headers | None, *names: str) -> str:
    value = next(filter(None, map((headers or {}).get, names)), "")
    return value if isinstance(value, str) else value[0]


def _fields(line: Line) -> dict[str, Any]:
    """Empty if the line is not Caddy's."""
    if found := _CONSOLE.match(line.text):
        return json_object(line.text[found.end() :]) | {"ts": found[1], "logger": found[2] or "", "msg": found[3]}
    return line.fields if "ts" in line.fields and "msg" in line.fields else {}


def _time_s(written: object, options: Options) -> float:
    text = str(written)
    if text[4:5] != "/":
        return options.times.read(text)
    moment = datetime.fromisoformat(text.replace("/", "-"))  # the console's, which is UTC without `time_local`
    return options.times.local(moment) if options.zone_given else moment.replace(tzinfo=UTC).timestamp()


def _unit_s(file: LogFile) -> float:
    """The unit of the file's durations. Seconds have fractions, which `duration_format` ms or nano never gives."""
    durations = [fields.get("duration") for line in file.opening if _is_access(fields := _fields(line))]
    whole = [duration for duration in durations if type(duration) is int]
    if any(isinstance(duration, float) and math.isfinite(duration) for duration in durations) or not any(whole):
        return 1
    is_nano = max(whole) >= _LEAST_NANOSECONDS
    file.warn(f"its durations are all whole numbers, so they were read as {'nano' if is_nano else 'milli'}seconds.")
    return 1e-9 if is_nano else 1e-3


def _entry(fields: dict[str, Any], unit_s: float, options: Options) -> AccessEntry:
    handled = msgspec.convert(fields, _Handled, strict=False)
    request, spent = handled.request, handled.duration
    if isinstance(spent, str):
        spent = go_duration_s(spent) if spent.endswith("s") else float(spent)
    # Since 2.7 a reply that was broken off is logged with no duration.
    is_broken_off = handled.status == 200 and spent == 0
    error: str | None = None
    if is_broken_off:
        error = Cancellation.BY_EITHER_SIDE
    elif handled.status == UNAVAILABLE and not handled.size:
        error = NO_LIVE_UPSTREAMS
    return AccessEntry(
        ended_s=_time_s(fields["ts"], options),
        status=handled.status or CLIENT_CLOSED,
        method=request.method,
        path=request.uri,
        duration_s=None if is_broken_off else spent * unit_s,
        client_address=request.client_ip or request.remote_ip or request.remote_addr.rpartition(":")[0],
        forwarded_for=_header(request.headers, "X-Forwarded-For"),
        request_id=_header(request.headers, "X-Request-Id"),
        user_agent=_header(request.headers, "User-Agent"),
        request_bytes=handled.bytes_read,
        body_bytes=str(handled.size),
        upstreams=handled.upstream or _header(handled.resp_headers, *_BACKEND_HEADERS),
        exact_times=f"{fields['ts']}-{spent}".replace(" ", "-"),
        outcome=Outcome.CANCELLED if is_broken_off else None,
        error=error,
    )


def _event(fields: dict[str, Any], options: Options) -> Event | None:
    message, error = str(fields["msg"]), str(fields.get("error", ""))
    if message == "aborting with incomplete response" and not _CLIENT_LEFT.search(error):
        code, message = EventCode.STREAM_DIED, f"{message}: {error}"
    elif str(fields.get("logger")).startswith("http.log.error"):
        code = next((code for words, code in _CODES.items() if words in message), EventCode.UPSTREAM_FAILED)
    else:
        return None
    dialled = re.match(r"dial tcp (\S+): ", message)
    upstream = dialled[1] if dialled else str(fields.get("upstream", "")) or None
    return Event(_time_s(fields["ts"], options), _PROGRAM, code, message[:MAX_PROXY_MESSAGE_CHARS], upstream)


def _is_access(fields: dict[str, Any]) -> bool:
    return str(fields.get("logger")).startswith("http.log.access")


def _access_parser(line: Line, file: LogFile) -> LineParser | None:
    def read_entry(line: Line) -> AccessEntry:
        if not _is_access(fields := _fields(line)):
            raise ValueError("the line is not from Caddy's access log")
        return _entry(fields, unit_s, file.options)

    if not _is_access(_fields(line)):
        return None
    file.tally.hides_dead_streams = True
    unit_s = _unit_s(file)
    return AccessLogParser(_PROGRAM, read_entry, file)


def _bulk_for(line: Line, file: LogFile) -> Bulk | None:
    """`_entry` in SQL, for the requests that were answered to the end."""
    fields, request_headers = _fields(line), ("X-Forwarded-For", "X-Request-Id", "User-Agent")
    if any(re.search(rf'"{name}": ?"', line.text) for name in (*request_headers, *_BACKEND_HEADERS)):
        return None  # a filter has put a text in place of the header's list
    if line.fields and isinstance(fields["ts"], float):
        text = "text"
        logger = "if(f.msg NOT NULL, f.logger, NULL)"
        written = "f.ts::VARCHAR"
        ended_s = "if(f.ts % 1 > 0, f.ts, NULL)"
    elif not line.fields and not file.options.zone_given:
        text, logger, time = (f"split_part(text, chr(9), {place})" for place in (5, 3, 1))
        written = f"replace({time}, ' ', '-')"
        ended_s = f"if(strlen({time}) = 23, epoch_us(try_cast(replace({time}, '/', '-') AS TIMESTAMP)) / 1e6, NULL)"
    else:
        return None

    def header(group: str, *names: str) -> str:
        return ", ".join(f'{group}."{name}"[1]' for name in names)

    request = dict.fromkeys(("method", "uri", "remote_ip", "client_ip"), "VARCHAR")
    shape = {
        **dict.fromkeys(("ts", "duration"), "DOUBLE"),
        **dict.fromkeys(("status", "size", "bytes_read"), "BIGINT"),
        **dict.fromkeys(("logger", "msg", "upstream"), "VARCHAR"),
        "request": request | {"headers": {name: ["VARCHAR"] for name in request_headers}},
        "resp_headers": {name: ["VARCHAR"] for name in _BACKEND_HEADERS},
    }
    entry = {
        "ended_s": ended_s,
        "status": "f.status",
        "method": "f.request.method",
        "path": "f.request.uri",
        "duration_s": f"f.duration * {_unit_s(file)}::DOUBLE",
        "client_address": "coalesce(nullif(f.request.client_ip, ''), nullif(f.request.remote_ip, ''))",
        "request_bytes": "f.bytes_read",
        "body_bytes": "f.size",
        "upstreams": f"coalesce(nullif(f.upstream, ''), {header('f.resp_headers', *_BACKEND_HEADERS)}, '')",
        "exact_times": f"{written} || '-' || f.duration",
    }
    for ours, name in zip(("forwarded_for", "request_id", "user_agent"), request_headers, strict=True):
        entry[ours] = f"coalesce({header('f.request.headers', name)}, '')"
    is_usual = f"""starts_with({logger}, 'http.log.access') AND f.status NOT IN (0, {UNAVAILABLE}) AND f.duration > 0
        AND f.size NOT NULL AND method NOT NULL AND client_address NOT NULL"""
    return Bulk(json_fields(text, shape), is_usual, entry)


def _runtime_parser(line: Line, file: LogFile) -> LineParser | None:
    def parse(line: Line) -> Event | None:
        if not (fields := _fields(line)) or _is_access(fields):
            raise ValueError("the line is not from Caddy's own log")
        return _event(fields, file.options)

    fields = _fields(line)
    is_own = re.match(r"(http|tls|admin)\b", str(fields.get("logger"))) and not _is_access(fields)
    return parse if is_own else None


ACCESS_FORMAT = LogFormat(
    name="Caddy access log",
    role=LogRole.PROXY_ACCESS,
    parser_for=_access_parser,
    bulk_for=_bulk_for,
    protocol=ServerProtocol.OPENAI,
)
ERROR_FORMAT = LogFormat(name="Caddy error log", role=LogRole.PROXY_ERRORS, parser_for=_runtime_parser, is_chatty=True)
