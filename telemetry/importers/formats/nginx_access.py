"""nginx's access log."""

import contextlib
import functools
import re
from collections.abc import Callable
from datetime import datetime, timedelta

from telemetry.importers import sql_times
from telemetry.importers.access_log import (
    AccessEntry,
    AccessLogParser,
    common_log_time_s,
    whole_number,
    whole_number_sql,
)
from telemetry.importers.formats.nginx_fields import UNNAMED, Fields, fields_sql, reader_for, variables_of
from telemetry.importers.lines import Line
from telemetry.importers.log_format import Bulk, LineParser, LogFile, LogFormat
from telemetry.importers.staging import Options
from telemetry.records import LogRole, ServerProtocol

_PROGRAM = "nginx"
_UNSET = ("-", "")
_SECONDS = re.compile(r"[0-9]{1,7}(\.[0-9]+)?")
_OFFSET = re.compile(r"[+-]\d\d:?\d\d")
_ONLY_NGINX_HAS = re.compile(r"remote_addr|request_time|body_bytes_sent|upstream_|http_")


def _last_time_s(times: str) -> float | None:
    """The last of a list of times, which has one for each replica that was tried."""
    last = times.rpartition(" ")[2]
    return float(last) if _SECONDS.fullmatch(last) else None


def _ended_s(fields: Fields, options: Options) -> float:
    msec, local, iso = fields.get("msec"), fields.get("time_local"), fields.get("time_iso8601", "")
    ended_s = common_log_time_s(local) if local and not msec else options.times.read(msec or iso)
    if not options.zone_given and _OFFSET.fullmatch(offset := (local or iso)[-6:].strip()):
        # The error log has no zone, and nginx writes both in the same.
        options.times.learn_zone(ended_s, _offset(offset))
    return ended_s


@functools.lru_cache(maxsize=8)
def _offset(text: str) -> timedelta:
    return datetime.strptime(text, "%z").utcoffset() or timedelta()


def _read_entry(read_fields: Callable[[Line], Fields], options: Options, line: Line) -> AccessEntry:
    fields = read_fields(line)
    get = fields.get
    status, request = int(get("status", "")), get("request", "")
    method, _, rest = ("", "", request) if request.startswith("/") else request.partition(" ")
    spent, forwarded_for = get("request_time", "-"), get("http_x_forwarded_for", "").partition(",")[0]
    request_id, upstreams = get("http_x_request_id", ""), get("upstream_addr", "")
    return AccessEntry(
        ended_s=_ended_s(fields, options),
        status=status,
        method=get("request_method") or method,
        path=get("request_uri") or get("uri") or rest.partition(" ")[0],
        duration_s=None if spent in _UNSET else float(spent),
        client_address=get("remote_addr"),
        forwarded_for="" if forwarded_for == "-" else forwarded_for,
        request_id="" if request_id == "-" else request_id,
        user_agent=get("http_user_agent") or "",
        header_s=_last_time_s(get("upstream_header_time", "")),
        request_bytes=whole_number(get("request_length")),
        body_bytes=get("body_bytes_sent"),
        upstreams="" if upstreams == "-" else upstreams,
        exact_times=f"{get('msec', '')}-{spent}",
    )


def _bulk_for(line: Line, file: LogFile) -> Bulk | None:
    """`_read_entry` in SQL."""
    if not (found := fields_sql(line, file.options.log_format)):
        return None
    struct, fields = found

    def get(name: str, default: str = "''") -> str:
        return fields.get(name, default)

    def unless_dash(sql: str) -> str:
        return f"if({sql} = '-', '', {sql})"

    def seconds(sql: str) -> str:
        return f"if(regexp_full_match({sql}, '{_SECONDS.pattern}'), try_cast({sql} AS DOUBLE), NULL)"

    if "msec" in fields:
        ended_s = (
            f"if(regexp_full_match({get('msec')}, '\\d{{10}}\\.\\d{{1,6}}'), try_cast({get('msec')} AS DOUBLE), NULL)"
        )
    elif "time_local" in fields:
        ended_s = sql_times.common_log_s(get("time_local"))
    else:
        ended_s = sql_times.iso_s(get("time_iso8601"))
    zoned = f"replace(right({get('time_local', get('time_iso8601'))}, 6), ':', '')"
    request, spent, header = get("request"), get("request_time", "'-'"), get("upstream_header_time")
    is_a_path = f"starts_with({request}, '/')"
    paths = (
        *(f"nullif({get(name)}, '')" for name in ("request_uri", "uri")),
        f"split_part({request}, ' ', if({is_a_path}, 1, 2))",
    )
    entry = {
        "ended_s": ended_s,
        "status": f"if(regexp_full_match({get('status')}, '\\d{{3}}'), try_cast({get('status')} AS INT), NULL)",
        "method": f"coalesce(nullif({get('request_method')}, ''), if({is_a_path}, '', split_part({request}, ' ', 1)))",
        "path": f"coalesce({', '.join(paths)})",
        "duration_s": seconds(spent),
        "client_address": get("remote_addr", "NULL"),
        "forwarded_for": unless_dash(f"split_part({get('http_x_forwarded_for')}, ',', 1)"),
        "request_id": unless_dash(get("http_x_request_id")),
        "user_agent": get("http_user_agent"),
        "header_s": seconds(f"split_part({header}, ' ', -1)"),
        "request_bytes": whole_number_sql(get("request_length")),
        "body_bytes": get("body_bytes_sent", "NULL"),
        "upstreams": unless_dash(get("upstream_addr")),
        "exact_times": f"{get('msec')} || '-' || {spent}",
    }
    is_usual = [f"({spent} IN ('-', '') OR duration_s NOT NULL)", *(f"{sql} NOT NULL" for sql in fields.values())]
    offset_s = f"if({zoned}[-5] IN ('+', '-'), {sql_times.offset_s(zoned)}, NULL)"
    return Bulk(struct, " AND ".join(is_usual), entry, offset_s)


def _tell_what_is_read(line: Line, fields: Fields, file: LogFile) -> None:
    if re.search(r"\d", fields.get(UNNAMED) or "") and "request_time" not in fields:
        file.warn("its lines end with fields that have no names, which were left out. Name them with --log-format.")
    variables = variables_of(tuple(line.fields))
    file.tally.used_columns |= {key: variables[key] for key in line.fields if key in variables}
    file.tally.ignored_columns += [key for key in line.fields if key not in {*variables, *file.tally.ignored_columns}]
    for key, variable in variables.items():
        if variable != "request_time" or key == variable:
            continue
        has_nginx_names = any(map(_ONLY_NGINX_HAS.match, line.fields))
        if not (has_nginx_names and "." in fields.get(variable, "")):
            file.warn(
                f"'{key}' was read as seconds, as nginx writes it. If it is not, read the file as a table with --map."
            )


def _parser_for(line: Line, file: LogFile) -> LineParser | None:
    if (read_fields := reader_for(line, file.options.log_format)) is None:
        return None
    read_entry = functools.partial(_read_entry, read_fields, file.options)
    with contextlib.suppress(ValueError):
        _tell_what_is_read(line, read_fields(line), file)
        read_entry(line)  # so that it lends the error log its zone, even if it turns out to hold nothing new
    file.tally.hides_dead_streams = True
    return AccessLogParser(_PROGRAM, read_entry, file)


FORMAT = LogFormat(
    name="nginx access log",
    role=LogRole.PROXY_ACCESS,
    parser_for=_parser_for,
    bulk_for=_bulk_for,
    protocol=ServerProtocol.OPENAI,
)
