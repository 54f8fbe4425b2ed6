"""HAProxy's `option httplog`. Its termination state says who ended each request, and at which step.

The state's first letter is who: C for the client, S for the server, the same in lower case for a timeout on that
side, and - for nobody. The second is the step: Q in the queue, C connecting, H waiting for headers, D passing on data,
and L passing on the last of it.
"""

import functools
import re
from datetime import datetime, timedelta

from telemetry.files.times import TimeReader
from telemetry.importers import sql_times
from telemetry.importers.access_log import UNAVAILABLE, AccessEntry, AccessLogParser
from telemetry.importers.lines import HAS_ZONE, ZONE_STEP_S, Line
from telemetry.importers.log_format import Bulk, LineParser, LogFile, LogFormat
from telemetry.importers.staging import CLIENT_CLOSED
from telemetry.records import NO_LIVE_UPSTREAMS, REPLICA_UNREACHABLE, LogRole, Outcome, ServerProtocol
from telemetry.sql import named_groups, quote

_PROGRAM = "HAProxy"
_LINE = re.compile(
    r"(?:<\d+>)?(?P<client>\S+):\d+ \[(?P<second>[^\].]++)\.(?P<ms>\d+)\] \S++ [^\s/]++/(?P<server>\S++) "
    r"(?P<timers>(?:-?\d+/){4})\+?(?P<total_ms>\d+) (?P<status>-?\d+) \+?(?P<bytes>\d+) \S++ \S++ "
    r'(?P<by>\S)(?P<step>\S)\S*+ \S++ \S++ (?:\{[^}]*+\} )*"(?P<method>[^\s"]++) ?(?P<path>[^\s"]*+)'
)
_NO_SERVER = "<NOSRV>"
_MOST_HEADER_BYTES = 350  # it counts headers and body together, and no token fits in so few
_BY_CLIENT = "Cc"


@functools.lru_cache(maxsize=256)
def _second(text: str) -> datetime:
    return datetime.strptime(text, "%d/%b/%Y:%H:%M:%S")


def _read_entry(times: TimeReader, line: Line) -> AccessEntry:
    if not (found := _LINE.match(line.text)):
        raise ValueError("the line is not in HAProxy's httplog format")
    status, sent_bytes, total_ms = int(found["status"]), int(found["bytes"]), int(found["total_ms"])
    timers_ms = [int(ms) for ms in found["timers"].split("/")[:-1]]
    has_headers = timers_ms[-1] >= 0
    server = None if found["server"].startswith("<") else found["server"]
    by, step = found["by"], found["step"]
    outcome, error = None, None
    if by in _BY_CLIENT and not has_headers:
        status, sent_bytes = CLIENT_CLOSED, 0  # it logs a 400 or a 503 that nobody was there to get
    elif by in _BY_CLIENT:
        sent_bytes = sent_bytes if sent_bytes > _MOST_HEADER_BYTES else 0
    elif by != "-" and step in "DL" and status == 200:
        outcome = Outcome.TRUNCATED
        error = "the upstream fell silent mid-stream" if by == "s" else "the upstream died mid-stream"
    elif status < 0:
        status, outcome, error = 0, Outcome.CONNECT_ERROR, "closed with no reply"
    elif status == UNAVAILABLE and by in "Ss" and step in "CQ":
        if found["server"] == _NO_SERVER:
            error = NO_LIVE_UPSTREAMS
        elif step == "C":
            error = REPLICA_UNREACHABLE
    was_reached = has_headers or step == "H"
    ended = _second(found["second"]) + timedelta(milliseconds=int(found["ms"]) + total_ms)
    return AccessEntry(
        ended_s=line.local_s(ended, times),
        status=status,
        method=found["method"],
        path=found["path"],
        duration_s=total_ms / 1000,
        client_address=found["client"],
        header_s=sum(timers_ms) / 1000 if has_headers else None,
        body_bytes=str(sent_bytes),
        exact_times=f"{found['ms']}-{total_ms}",
        outcome=outcome,
        error=error,
        backend=server if was_reached else None,
    )


def _bulk_for(_: Line, file: LogFile) -> Bulk:
    """`_read_entry` in SQL, for the requests that nobody broke off."""
    total_ms = "try_cast(f.total_ms AS INT)::BIGINT"
    ended = f"(try_strptime(f.second, '%d/%b/%Y:%H:%M:%S') + to_milliseconds(try_cast(f.ms AS INT) + {total_ms}))"
    has_exact_stamp, as_utc_s = f"regexp_matches(stamp, {quote(HAS_ZONE.pattern)})", f"epoch_us({ended}) / 1e6"
    stamp_s = f"coalesce({sql_times.iso_s('stamp')}, try_cast(stamp AS DOUBLE) / if(strlen(stamp) = 16, 1e6, 1))"
    offset_s = f"round(({as_utc_s} - {stamp_s}) / {ZONE_STEP_S}) * {ZONE_STEP_S}"
    timers = [f"try_cast(split_part(f.timers, '/', {n}) AS INT)" for n in (1, 2, 3, 4)]
    entry = {
        "ended_s": f"""if({has_exact_stamp}, {as_utc_s} - {offset_s},
            epoch_us({sql_times.in_zone(ended, file.options.times)}) / 1e6)""",
        "status": "try_cast(f.status AS INT)",
        "method": "f.method",
        "path": "f.path",
        "duration_s": f"{total_ms} / 1000",
        "client_address": "f.client",
        "header_s": f"try({' + '.join(timers)}) / 1000",
        "body_bytes": "try_cast(f.bytes AS BIGINT)",
        "exact_times": f"f.ms || '-' || {total_ms}",
        "backend": "if(starts_with(f.server, '<'), NULL, f.server)",
    }
    is_usual = f"f.by = '-' AND {timers[-1]} >= 0 AND header_s NOT NULL AND body_bytes NOT NULL"
    return Bulk(named_groups("text", f"^{_LINE.pattern}"), is_usual, entry, assumes_zone=f"NOT {has_exact_stamp}")


def _parser_for(line: Line, file: LogFile) -> LineParser | None:
    if not (found := _LINE.match(line.text)):
        return None
    if f"/+{found['total_ms']} " in line.text:
        file.warn("'option logasap' logs a request before its reply has ended, so its latencies are too short.")
    return AccessLogParser(_PROGRAM, functools.partial(_read_entry, file.options.times), file)


FORMAT = LogFormat(
    name="HAProxy log",
    role=LogRole.PROXY_ACCESS,
    parser_for=_parser_for,
    bulk_for=_bulk_for,
    protocol=ServerProtocol.OPENAI,
    is_chatty=True,
)
