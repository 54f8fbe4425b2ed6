"""Caddy's log, as JSON or in its console form: requests, and its proxy's errors."""

import re
from datetime import UTC, datetime
from typing import Any

import msgspec

from telemetry.files.times import TimeReader
from telemetry.importers.access_log import UNAVAILABLE, AccessEntry, AccessLogParser
from telemetry.importers.lines import Line, json_object
from telemetry.importers.log_format import LineParser, LogFile, LogFormat
from telemetry.importers.staging import CLIENT_CLOSED, MAX_PROXY_MESSAGE_CHARS
from telemetry.records import (
    NO_LIVE_UPSTREAMS,
    Cancellation,
    Event,
    EventCode,
    LogRole,
    Outcome,
    ServerProtocol,
)
from telemetry.wire.upstreams import BACKEND_HEADERS

_PROGRAM = "Caddy"
_CONSOLE = re.compile(r"(\d{4}/\d\d/\d\d [\d:.]+|\d\.\d+e\+09)\t[A-Za-z]+\t(?:([\w.]+)\t)?([^\t]*)\t?")
_CLIENT_LEFT = re.compile(r"context canceled|^writing|broken pipe|client disconnected|stream closed")
_CODES = {
    "no upstreams available": EventCode.NO_LIVE_UPSTREAMS,
    "dial ": EventCode.UPSTREAM_REFUSED,
}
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
    duration: float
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


def _time_s(written: object, times: TimeReader) -> float:
    text = str(written)
    if text[4:5] == "/":  # the console's, which is UTC
        return datetime.fromisoformat(text.replace("/", "-")).replace(tzinfo=UTC).timestamp()
    return times.read(text)


def _entry(fields: dict[str, Any], times: TimeReader) -> AccessEntry:
    handled = msgspec.convert(fields, _Handled, strict=False)
    request = handled.request
    # Since 2.7 a reply that was broken off is logged with no duration.
    is_broken_off = handled.status == 200 and handled.duration == 0
    has_no_upstream = handled.status == UNAVAILABLE and not handled.size
    return AccessEntry(
        ended_s=_time_s(fields["ts"], times),
        status=handled.status or CLIENT_CLOSED,
        method=request.method,
        path=request.uri,
        duration_s=None if is_broken_off else handled.duration,
        client_address=request.client_ip or request.remote_ip or request.remote_addr.rpartition(":")[0],
        forwarded_for=_header(request.headers, "X-Forwarded-For"),
        request_id=_header(request.headers, "X-Request-Id"),
        user_agent=_header(request.headers, "User-Agent"),
        request_bytes=handled.bytes_read,
        body_bytes=str(handled.size),
        upstreams=handled.upstream or _header(handled.resp_headers, *_BACKEND_HEADERS),
        exact_times=f"{fields['ts']}-{handled.duration}".replace(" ", "-"),
        outcome=Outcome.CANCELLED if is_broken_off else None,
        error=Cancellation.BY_EITHER_SIDE if is_broken_off else NO_LIVE_UPSTREAMS if has_no_upstream else None,
    )


def _event(fields: dict[str, Any], times: TimeReader) -> Event | None:
    message, error = str(fields["msg"]), str(fields.get("error", ""))
    if message == "aborting with incomplete response" and not _CLIENT_LEFT.search(error):
        code, message = EventCode.STREAM_DIED, f"{message}: {error}"
    elif str(fields.get("logger")).startswith("http.log.error"):
        code = next((code for words, code in _CODES.items() if words in message), EventCode.UPSTREAM_FAILED)
    else:
        return None
    dialled = re.match(r"dial tcp (\S+): ", message)
    upstream = dialled[1] if dialled else str(fields.get("upstream", "")) or None
    return Event(_time_s(fields["ts"], times), _PROGRAM, code, message[:MAX_PROXY_MESSAGE_CHARS], upstream)


def _is_access(fields: dict[str, Any]) -> bool:
    return str(fields.get("logger")).startswith("http.log.access")


def _access_parser(line: Line, file: LogFile) -> LineParser | None:
    def read_entry(line: Line) -> AccessEntry:
        if not _is_access(fields := _fields(line)):
            raise ValueError("the line is not from Caddy's access log")
        return _entry(fields, file.options.times)

    if not _is_access(_fields(line)):
        return None
    file.tally.hides_dead_streams = True
    return AccessLogParser(_PROGRAM, read_entry, file)


def _runtime_parser(line: Line, file: LogFile) -> LineParser | None:
    def parse(line: Line) -> Event | None:
        if not (fields := _fields(line)) or _is_access(fields):
            raise ValueError("the line is not from Caddy's own log")
        return _event(fields, file.options.times)

    fields = _fields(line)
    is_own = re.match(r"(http|tls|admin)\b", str(fields.get("logger"))) and not _is_access(fields)
    return parse if is_own else None


ACCESS_FORMAT = LogFormat(
    name="Caddy access log", role=LogRole.PROXY_ACCESS, parser_for=_access_parser, protocol=ServerProtocol.OPENAI
)
ERROR_FORMAT = LogFormat(name="Caddy error log", role=LogRole.PROXY_ERRORS, parser_for=_runtime_parser, is_chatty=True)
