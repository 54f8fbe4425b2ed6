"""What every proxy's access log shares. A format gives an `AccessEntry` for each line."""

import functools
import re
from collections.abc import Callable
from datetime import datetime

import msgspec

from telemetry.importers.lines import Line
from telemetry.importers.log_format import LogFile
from telemetry.importers.staging import LARGEST_STATUS, Options
from telemetry.privacy import MOST_CLIENT_CHARS
from telemetry.records import Event, EventCode, Outcome
from telemetry.wire.apis import api_at
from telemetry.wire.upstreams import backend_of

# Paths that ask a model for something, besides those of the APIs that we speak.
_INFERENCE = re.compile(
    r"/(completions?|responses|messages|embeddings|generate|chat|infill|rerank|invocations)/?(\?|$)"
)
BAD_GATEWAY = 502
UNAVAILABLE = 503
LONGEST_REQUEST_S = 1e7  # about four months; a longer time is a damaged line or in another unit
_MOST_DIGITS = 15  # of a count, so that a double holds it exactly
_GO_UNITS_S = {"h": 3600, "m": 60, "s": 1, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}
_GO_PART = re.compile(r"(\d+(?:\.\d+)?)(h|ms|m|s|us|ns)")


class AccessEntry(msgspec.Struct, kw_only=True, gc=False):
    """One line of any proxy's access log. What the log does not have is left empty."""

    ended_s: float
    status: int  # 499 if the client left first
    method: str = ""
    path: str = ""
    duration_s: float | None = None
    client_address: str | None = None
    forwarded_for: str = ""
    request_id: str = ""
    user_agent: str = ""
    header_s: float | None = None  # until the replica's headers came
    request_bytes: int | None = None
    body_bytes: str | None = None  # as written
    # Each replica that was tried, as HOST:PORT, with ", " between. A last name with no port means that none was left.
    upstreams: str = ""
    exact_times: str = ""  # as written, to tell apart requests of one second that have no id
    # For a proxy that says more than a status can, or that calls a replica by a name with no port
    outcome: Outcome | None = None
    error: str | None = None
    backend: str | None = None
    line: int = 0  # its number, which the reader fills in


@functools.lru_cache(maxsize=256)
def is_inference(path: str) -> bool:
    """Whether the path asks a model for something. An empty path counts, since some logs do not record paths."""
    return bool(not path or _INFERENCE.search(path) or api_at(path.partition("?")[0]))


def visitor_at(address: str, options: Options) -> str:
    return address[:MOST_CLIENT_CHARS] if options.keep_addresses else options.pseudonyms.visitor(address)


class AccessLogParser:
    """A line parser for one file. Only POSTs to inference paths are requests."""

    def __init__(self, program: str, read_entry: Callable[[Line], AccessEntry], file: LogFile) -> None:
        self._program, self._read_entry, self._options = program, read_entry, file.options

    def __call__(self, line: Line) -> AccessEntry | Event | None:
        entry = self._read_entry(line)
        if not 0 <= entry.status <= LARGEST_STATUS:
            raise ValueError(f"{entry.status} is not an HTTP status")
        if entry.path.startswith("/metrics") and entry.status == 200:
            address = entry.forwarded_for.partition(",")[0] or entry.client_address
            visitor = visitor_at(address, self._options) if address else "a client"
            backend = entry.backend or backend_of(entry.upstreams)
            return Event(entry.ended_s, self._program, EventCode.METRICS_VIA_PROXY, visitor, backend)
        if entry.method not in ("POST", "") or not is_inference(entry.path):
            return None
        if entry.duration_s is not None and not 0 <= entry.duration_s < LONGEST_REQUEST_S:
            raise ValueError(f"a request time of {entry.duration_s:g} s is out of range")
        return entry


@functools.lru_cache(maxsize=256)
def common_log_time_s(text: str) -> float:
    """As in 25/Dec/2026:04:16:48 +0000."""
    return datetime.strptime(text, "%d/%b/%Y:%H:%M:%S %z").timestamp()


def whole_number(text: str | None) -> int | None:
    """None for a dash, or anything else that is no count. A data frame writes a column that has gaps as 40.0."""
    digits = (text or "").removesuffix(".0")
    return int(digits) if digits.isdecimal() and len(digits) <= _MOST_DIGITS else None


def whole_number_sql(text: str) -> str:
    """`whole_number` in SQL, for the expression `text`."""
    return f"if(regexp_full_match({text}, '\\d{{1,{_MOST_DIGITS}}}(\\.0)?'), try_cast({text} AS BIGINT), NULL)"


def go_duration_s(text: str) -> float:
    """As in 1m2.5s or 144µs. Raises ValueError."""
    plain = re.sub(r"[^ -~]+", "u", text)
    if not plain or _GO_PART.sub("", plain):
        raise ValueError(f"'{text[:40]}' is not a duration")
    return sum(float(amount) * _GO_UNITS_S[unit] for amount, unit in _GO_PART.findall(plain))
