"""nginx's access log: the combined format, that followed by `name=value` pairs, JSON, or any `log_format`.

A text format is compiled into one regular expression that names only the variables we use. Whichever way a line is
read, it gives a dict of nginx's own variable names, from which the entry is made.
"""

import contextlib
import functools
import re
from collections.abc import Callable
from datetime import datetime

import msgspec

from telemetry.errors import BadInput
from telemetry.importers.access_log import AccessEntry, AccessLogParser, whole_number
from telemetry.importers.log_format import LogFormat
from telemetry.importers.staging import LineParser, Options
from telemetry.records import LogRole, ServerProtocol

Fields = dict[str, str]
_PROGRAM = "nginx"
_UNSET = ("-", "")

_COMBINED = (
    '$remote_addr - $remote_user [$time_local] "$request" $status $body_bytes_sent "$http_referer" "$http_user_agent"'
)
# Formats that begin one of these ways may go on with any name=value pairs.
_OPENINGS = (_COMBINED, "$msec $request_method $status")
_ALIASES = {
    "rt": "request_time", "duration": "request_time", "rid": "http_x_request_id", "ua": "upstream_addr",
    "upstream": "upstream_addr", "method": "request_method", "uri": "request_uri", "path": "request_uri",
    "time": "time_iso8601", "timestamp": "time_iso8601", "@timestamp": "time_iso8601", "ts": "time_iso8601",
    "user_agent": "http_user_agent", "client": "remote_addr", "request_id": "http_x_request_id",
    "uht": "upstream_header_time", "rl": "request_length",
}  # fmt: skip
_USED = {
    "msec", "time_local", "time_iso8601", "request", "request_method", "request_uri", "uri", "status", "request_time",
    "remote_addr", "http_x_forwarded_for", "http_x_request_id", "upstream_addr", "body_bytes_sent",
    "upstream_header_time", "request_length",
}  # fmt: skip
_SECONDS = re.compile(r"[0-9]{1,7}(\.[0-9]+)?")
_PAIR = re.compile(r' (\w+)=(?:"([^"]*)"|(\S*))')


def compile_format(log_format: str, open_ended: bool = False) -> re.Pattern[str]:
    if log_format.lstrip().startswith(("log_format", "'")):  # pasted from nginx.conf
        log_format = "".join(a or b for a, b in re.findall(r"""'([^']*)'|"((?:[^"\\]|\\.)*)\"""", log_format))
    parts, seen = re.split(r"\$\{?(\w+)\}?", log_format.strip()), set()
    pattern = re.escape(parts[0])
    for name, after in zip(parts[1::2], parts[2::2], strict=True):
        # Possessive, so that a hostile line cannot make matching slow.
        value = f"[^{re.escape(after[0])}]*+" if after else r"\S*+" if open_ended else ".*+"
        if name.startswith("upstream_") and after[:1] in (" ", ",", ":"):
            value = r"[^ ,]*+(?:(?:, | : )[^ ,]++)*+"  # retries make a list
        elif name in ("time_local", "request") and after[:1] == " ":
            value = r"\S++ \S++" + (r" \S++" if name == "request" else "")
        pattern += (f"(?:{value})" if name in seen or name not in _USED else f"(?P<{name}>{value})") + re.escape(after)
        seen.add(name)
    if "status" not in seen or not seen & {"msec", "time_local", "time_iso8601"}:
        raise BadInput("--log-format needs $status, and one of $msec, $time_local or $time_iso8601.")
    return re.compile(pattern + ("(?P<rest>.*)" if open_ended else ""))


def _fields_reader(line: str, log_format: str | None) -> Callable[[str], Fields] | None:
    """A reader for lines like this one, if it is from an access log."""
    for opening in (log_format, *_OPENINGS) if log_format else _OPENINGS:
        pattern = compile_format(opening, open_ended=opening is not log_format)
        if (found := pattern.fullmatch(line)) and re.fullmatch(r"\d{3}", found["status"]):
            # One pattern for this line's own pairs is much quicker than finding them in every line.
            pairs = _PAIR.finditer(found.groupdict().get("rest") or "")
            layout = "".join(
                " {0}={1}${{{2}}}{1}".format(p[1], '"' * (p[2] is not None), _ALIASES.get(p[1], p[1])) for p in pairs
            )
            return functools.partial(_read_text, compile_format(opening + layout, True) if layout else pattern, pattern)
    try:
        fields = _read_json(line)
    except (ValueError, RecursionError):
        return None
    timed = fields.keys() & {"msec", "time_local", "time_iso8601"}
    return (
        _read_json
        if timed and "status" in fields and fields.keys() & {"request", "request_uri", "request_time"}
        else None
    )


def _read_text(usual: re.Pattern[str], general: re.Pattern[str], line: str) -> Fields:
    found = usual.fullmatch(line) or general.fullmatch(line)
    if found is None:
        raise ValueError("the line does not fit the log's format")
    fields = found.groupdict()
    if rest := fields.get("rest"):
        if rest.count('"') % 2:
            raise ValueError("the line ends inside quotes")
        for name, quoted, bare in _PAIR.findall(rest):
            fields[_ALIASES.get(name, name)] = quoted or bare
    return fields


def _read_json(line: str) -> Fields:
    entry = msgspec.json.decode(line, type=dict)
    aliased = {_ALIASES.get(key.lower(), key.lower()): value for key, value in entry.items()}
    return {name: str(value) for name, value in (aliased | entry).items() if value is not None}


@functools.lru_cache(maxsize=64)
def _local_time(text: str) -> datetime:
    return datetime.strptime(text, "%d/%b/%Y:%H:%M:%S %z")


def _last_time_s(times: str) -> float | None:
    """Of a list with one for each replica that was tried."""
    last = times.rpartition(" ")[2]
    return float(last) if _SECONDS.fullmatch(last) else None


def _read_entry(read_fields: Callable[[str], Fields], options: Options, line: str) -> AccessEntry:
    get, times = read_fields(line).get, options.times
    status, msec = int(get("status", "")), get("msec", "")
    if local := get("time_local"):
        # With $msec only the zone is needed, and that is the same for every line.
        stamp = _local_time(f"01/Jan/2000:00:00:00{local[-6:]}" if msec else local)
        if not options.zone_given and stamp.tzinfo:
            times.zone = stamp.tzinfo  # the error log has none, and nginx writes both in the same zone
    method, _, rest = get("request", "").partition(" ")
    spent, forwarded_for = get("request_time", "-"), get("http_x_forwarded_for", "").partition(",")[0]
    request_id, upstreams = get("http_x_request_id", ""), get("upstream_addr", "")
    return AccessEntry(
        ended_s=times.read(msec or get("time_iso8601", "")) if msec or not local else stamp.timestamp(),
        status=status,
        method=get("request_method") or method,
        path=get("request_uri") or get("uri") or rest.partition(" ")[0],
        duration_s=None if spent in _UNSET else float(spent),
        client_address=get("remote_addr"),
        forwarded_for="" if forwarded_for == "-" else forwarded_for,
        request_id="" if request_id == "-" else request_id,
        header_s=_last_time_s(get("upstream_header_time", "")),
        request_bytes=whole_number(get("request_length")),
        body_bytes=get("body_bytes_sent"),
        upstreams="" if upstreams == "-" else upstreams,
        exact_times=f"{msec}-{spent}",
    )


def _parser_for(line: str, options: Options) -> LineParser | None:
    if (read_fields := _fields_reader(line, options.log_format)) is None:
        return None
    read_entry = functools.partial(_read_entry, read_fields, options)
    with contextlib.suppress(ValueError):
        read_entry(line)  # so that it lends the error log its zone, even if it turns out to hold nothing new
    return AccessLogParser(_PROGRAM, read_entry, options)


FORMAT = LogFormat(
    name="nginx access log",
    role=LogRole.PROXY_ACCESS,
    parser_for=_parser_for,
    protocol=ServerProtocol.OPENAI,
)
