"""nginx's access log, in any format, and its error log."""

import functools
import hashlib
import re
from collections.abc import Callable
from datetime import datetime

import msgspec

from telemetry.errors import BadInput
from telemetry.files.times import TimeReader
from telemetry.importers.staging import Options
from telemetry.privacy import visitor_key
from telemetry.records import Event, Request
from telemetry.wire.openai import backend_of

Fields = dict[str, str]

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
}  # fmt: skip
_USED = {
    "msec", "time_local", "time_iso8601", "request", "request_method", "request_uri", "uri", "status", "request_time",
    "remote_addr", "http_x_forwarded_for", "http_x_request_id", "upstream_addr", "body_bytes_sent",
}  # fmt: skip
_PAIR = re.compile(r' (\w+)=(?:"([^"]*)"|(\S*))')
_INFERENCE = re.compile(
    r"/(completions?|responses|messages|embeddings|generate|chat|infill|rerank|invocations)/?(\?|$)"
)
_is_inference = functools.lru_cache(maxsize=256)(_INFERENCE.search)
_ERROR_LINE = re.compile(r"(\d{4}/\d\d/\d\d \d\d:\d\d:\d\d) \[(\w+)\] \d+#\d+: (.*?)(?:, client: .*)?$")
_ERROR_CODES = {
    "no live upstreams": "no_live_upstreams",
    "temporarily disabled": "upstream_disabled",
    "while connecting to upstream": "upstream_refused",
    "while reading response header from upstream": "upstream_failed",
    "while reading upstream": "stream_died",
}
WRITER = "nginx"  # starts the `worker` of a request from an access log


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


def access_reader(line: str, log_format: str | None) -> Callable[[str], Fields] | None:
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
def local_time(text: str) -> datetime:
    return datetime.strptime(text, "%d/%b/%Y:%H:%M:%S %z")


class AccessLog:
    def __init__(self, read: Callable[[str], Fields], options: Options) -> None:
        self._read, self._options = read, options
        self._repeats: dict[str, int] = {}
        self._second = 0

    def __call__(self, line: str) -> Request | Event | None:
        fields = self._read(line)
        get, times = fields.get, self._options.times
        method, _, rest = get("request", "").partition(" ")
        method, path = get("request_method") or method, get("request_uri") or get("uri") or rest.partition(" ")[0]
        if not 0 <= (status := int(fields.get("status", ""))) <= 999:
            raise ValueError(f"{status} is not an HTTP status")
        if local := get("time_local"):
            # With $msec only the zone is needed, and that is the same for every line.
            stamp = local_time(f"01/Jan/2000:00:00:00{local[-6:]}" if get("msec") else local)
            if not self._options.zone_given and stamp.tzinfo:
                times.zone = stamp.tzinfo  # the error log has none, and nginx writes both in the same zone
        ended_s = times.read(get("msec") or get("time_iso8601", "")) if get("msec") or not local else stamp.timestamp()
        upstreams, address = get("upstream_addr", "-"), get("remote_addr")
        forwarded = get("http_x_forwarded_for", "-").partition(",")[0]
        visitor = forwarded if forwarded not in ("-", "") else address
        visitor = visitor_key(visitor, self._options.visitor_salt) if visitor else None
        if path.startswith("/metrics") and status == 200:
            return Event(ended_s, "nginx", "metrics_via_proxy", visitor or "a client", backend_of(upstreams))
        if method not in ("POST", "") or (path and not _is_inference(path)):
            return None

        spent = get("request_time", "-")
        spent_s = None if spent in ("-", "") else float(spent)
        if spent_s is not None and not 0 <= spent_s < 1e7:
            raise ValueError(f"request_time {spent} is out of range")
        key = self._key(int(ended_s), f"{int(ended_s)} {address} {method} {status} {get('body_bytes_sent')} {path}")
        given_id = get("http_x_request_id", "-")
        return Request(
            request_id=given_id if given_id not in ("-", "") else f"{key}-{get('msec', '')}-{spent}",
            sent_at=ended_s - (spent_s or 0),
            kind="request",
            outcome="ok" if 200 <= status < 300 else "cancelled" if status == 499 else "http_error",
            visitor=visitor,
            latency_ms=None if spent_s is None else round(spent_s * 1000, 3),
            http_status=status,
            error=None if status < 300 else _failure(status, upstreams),
            backend=backend_of(upstreams) if status != 502 else None,
            attempts=upstreams if ", " in upstreams or (status == 502 and upstreams != "-") else None,
            worker=f"{WRITER} {key}",
        )

    def _key(self, second: int, shared: str) -> str:
        """The same for a request in any format that has the combined log's fields."""
        if abs(second - self._second) > 60:
            self._repeats, self._second = {k: n for k, n in self._repeats.items() if k[:9] == shared[:9]}, second
        nth = self._repeats[shared] = self._repeats.get(shared, 0) + 1
        return hashlib.blake2b(f"{shared} {nth}".encode(), digest_size=8).hexdigest()


def _failure(status: int, upstreams: str) -> str:
    if status == 502 and upstreams not in ("-", "") and backend_of(upstreams) is None:
        return "no live upstreams"
    return "the client closed the connection" if status == 499 else f"HTTP {status}"


def is_error_line(line: str) -> bool:
    return _ERROR_LINE.match(line[:4096]) is not None


def parse_error_line(line: str, times: TimeReader) -> Event | None:
    """The client's address and request are left out."""
    found = _ERROR_LINE.match(line[:4096])
    if found is None:
        raise ValueError("the line is not from nginx's error log")
    when, level, text = found.groups()
    if level in ("debug", "info") or (level == "notice" and "signal process started" not in text):
        return None
    code = next((code for words, code in _ERROR_CODES.items() if words in text), "nginx_message")
    if code == "stream_died" and level == "warn":  # "buffered to a temporary file while reading upstream"
        code = "nginx_message"
    upstream = re.search(r'upstream: "\w+://([^/"]+)', line)
    return Event(times.read(when.replace("/", "-")), "nginx", code, text[:300], upstream and upstream[1])
