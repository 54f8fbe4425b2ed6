"""Traefik's access log, as JSON or in its common format. Its times are those at which requests began."""

import functools
import re

import msgspec

from telemetry.files.times import TimeReader
from telemetry.importers import sql_times
from telemetry.importers.access_log import UNAVAILABLE, AccessEntry, AccessLogParser, common_log_time_s
from telemetry.importers.lines import Line
from telemetry.importers.log_format import Bulk, LineParser, LogFile, LogFormat
from telemetry.importers.staging import CLIENT_CLOSED
from telemetry.records import NO_LIVE_UPSTREAMS, Cancellation, LogRole, Outcome, ServerProtocol
from telemetry.sql import json_fields, named_groups
from telemetry.wire.upstreams import address_in

_COMMON = re.compile(
    r"(?P<client>(?:[^\s,]++, )*+\S++) - \S++ \[(?P<started>[^\]]++)\] "  # it has the whole of X-Forwarded-For
    r'"(?P<method>\S++) (?P<path>\S++)[^"]*+" (?P<status>\d+|-) (?P<size>\d+|-) ".*?" (?P<count>\d+) "[^"]*+" '
    r'"?(?P<url>[^" ]*+)"? (?P<duration_ms>\d+)ms$'
)


class _Logged(msgspec.Struct, rename="pascal", gc=False):
    duration: int  # in nanoseconds
    downstream_status: int
    request_method: str
    request_path: str
    start_utc: str = msgspec.field(default="", name="StartUTC")
    start_local: str = ""
    client_host: str | None = None  # the forwarded address, if there is one
    origin_status: int | None = None
    downstream_content_size: int | None = None
    request_content_size: int | None = None
    service_addr: str = ""
    request_count: int = 0
    request_id: str = msgspec.field(default="", name="request_X-Request-Id")
    user_agent: str = msgspec.field(default="", name="request_User-Agent")


def _entry(logged: _Logged, started_s: float) -> AccessEntry:
    status, duration_s = logged.downstream_status or CLIENT_CLOSED, logged.duration / 1e9
    body_bytes = 0 if status == CLIENT_CLOSED else logged.downstream_content_size  # it counts its own error's text
    # It has no status from the replica for a reply that was broken off, whichever side broke it.
    is_broken_off = status == 200 and logged.origin_status == 0 and bool(logged.service_addr and body_bytes)
    error: str | None = None
    if is_broken_off:
        error = Cancellation.BY_EITHER_SIDE
    elif status == UNAVAILABLE and not logged.service_addr:
        error = NO_LIVE_UPSTREAMS
    return AccessEntry(
        ended_s=started_s + duration_s,
        status=status,
        method=logged.request_method,
        path=logged.request_path,
        duration_s=duration_s,
        forwarded_for=logged.client_host or "",
        request_id="" if logged.request_id == "REDACTED" else logged.request_id,
        user_agent="" if logged.user_agent == "REDACTED" else logged.user_agent,
        request_bytes=logged.request_content_size,
        body_bytes=None if body_bytes is None else str(body_bytes),
        upstreams=logged.service_addr,
        exact_times=str(logged.request_count),
        outcome=Outcome.CANCELLED if is_broken_off else None,
        error=error,
    )


def _read_entry(times: TimeReader, line: Line) -> AccessEntry:
    if line.fields:
        logged = msgspec.convert(line.fields, _Logged)
        return _entry(logged, times.read(logged.start_utc or logged.start_local))
    if not (found := _COMMON.match(line.text)):
        raise ValueError("the line is not from Traefik's access log")
    client, started, method, path, status, size, count, url, duration_ms = found.groups()
    logged = _Logged(
        duration=int(duration_ms) * 10**6,
        downstream_status=int(status.replace("-", "0")),
        request_method=method,
        request_path=path,
        client_host=client,
        downstream_content_size=None if size == "-" else int(size),
        service_addr=address_in(url) or "",
        request_count=int(count),
    )
    return _entry(logged, common_log_time_s(started))


def _bulk_for(line: Line, _: LogFile) -> Bulk:
    """`_entry` in SQL, for the requests that a replica answered to the end."""
    if line.fields:
        numbers = "Duration DownstreamStatus OriginStatus DownstreamContentSize RequestContentSize RequestCount"
        texts = "RequestMethod RequestPath StartUTC ClientHost ServiceAddr request_X-Request-Id request_User-Agent"
        struct = json_fields("text", dict.fromkeys(numbers.split(), "BIGINT") | dict.fromkeys(texts.split(), "VARCHAR"))
        is_usual = "f.OriginStatus IS DISTINCT FROM 0 AND method NOT NULL"
        entry = {
            "ended_s": f"{sql_times.iso_s('f.StartUTC')} + f.Duration / 1e9",
            "status": "f.DownstreamStatus",
            "method": "f.RequestMethod",
            "path": "f.RequestPath",
            "duration_s": "f.Duration / 1e9",
            "forwarded_for": "coalesce(f.ClientHost, '')",
            "request_id": """coalesce(nullif(f."request_X-Request-Id", 'REDACTED'), '')""",
            "user_agent": """coalesce(nullif(f."request_User-Agent", 'REDACTED'), '')""",
            "request_bytes": "f.RequestContentSize",
            "body_bytes": "f.DownstreamContentSize",
            "upstreams": "coalesce(f.ServiceAddr, '')",
            "exact_times": "coalesce(f.RequestCount, 0)",
        }
    else:
        struct = named_groups("text", f"^{_COMMON.pattern}")
        duration_s = "try_cast(f.duration_ms AS DOUBLE) * 1e6 / 1e9"  # by way of nanoseconds, to round as `_entry` does
        is_usual = r"regexp_full_match(f.url, 'https?://[a-z\d._-]+:[1-9]\d{0,4}') AND exact_times NOT NULL"
        entry = {
            "ended_s": f"{sql_times.common_log_s('f.started')} + {duration_s}",
            "status": "try_cast(f.status AS INT)",
            "method": "f.method",
            "path": "f.path",
            "duration_s": duration_s,
            "forwarded_for": "f.client",
            "body_bytes": "try_cast(f.size AS BIGINT)",
            "upstreams": "split_part(f.url, '/', 3)",
            "exact_times": "try_cast(f.count AS BIGINT)",
        }
    return Bulk(struct, f"{is_usual} AND status NOT IN (0, {CLIENT_CLOSED}, {UNAVAILABLE})", entry)


def _parser_for(line: Line, file: LogFile) -> LineParser | None:
    if "DownstreamStatus" not in line.fields:
        if not (line.text.endswith("ms") and _COMMON.match(line.text)):
            return None
        file.warn("Traefik's common format shows a stream that died as a 200. Its JSON format tells them apart.")
        file.tally.hides_dead_streams = True
    return AccessLogParser("Traefik", functools.partial(_read_entry, file.options.times), file)


FORMAT = LogFormat(
    name="Traefik access log",
    role=LogRole.PROXY_ACCESS,
    parser_for=_parser_for,
    bulk_for=_bulk_for,
    protocol=ServerProtocol.OPENAI,
    is_chatty=True,
)
