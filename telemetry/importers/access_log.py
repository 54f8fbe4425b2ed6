"""What every proxy's access log shares. A format gives an `AccessEntry` for each line, and this makes the records."""

import functools
import hashlib
import re
from collections.abc import Callable
from datetime import datetime

import msgspec

from telemetry.importers.lines import Line
from telemetry.importers.log_format import LogFile
from telemetry.importers.staging import CLIENT_CLOSED, LARGEST_STATUS
from telemetry.privacy import MOST_CLIENT_CHARS
from telemetry.records import NO_LIVE_UPSTREAMS, Event, EventCode, Outcome, Request
from telemetry.wire.apis import api_at, api_ending
from telemetry.wire.upstreams import backend_of

# Paths that ask a model for something, besides those of the APIs that we speak.
_INFERENCE = re.compile(
    r"/(completions?|responses|messages|embeddings|generate|chat|infill|rerank|invocations)/?(\?|$)"
)
BAD_GATEWAY, UNAVAILABLE = 502, 503
_LONGEST_REQUEST_S = 1e7
_MOST_DIGITS = 16
_FORGET_EVERY_S = 60  # of the log's time: the counts of repeated lines are dropped, but for the current ten seconds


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
    # Each that was tried, as HOST:PORT, with ", " between. A last name with no port says that none was left to try.
    upstreams: str = ""
    exact_times: str = ""  # as written, to tell apart requests of one second that have no id
    # For a proxy that says more than a status can, or that calls a replica by a name with no port
    outcome: Outcome | None = None
    error: str | None = None
    backend: str | None = None


@functools.lru_cache(maxsize=256)
def _is_inference(path: str) -> bool:
    return bool(_INFERENCE.search(path) or api_at(path.partition("?")[0]))


@functools.lru_cache(maxsize=256)
def _api_name(path: str) -> str | None:
    return api.name if (api := api_ending(path.partition("?")[0])) else None


class AccessLogParser:
    """A line parser for one file. Only POSTs to inference paths are requests."""

    def __init__(self, program: str, read_entry: Callable[[Line], AccessEntry], file: LogFile) -> None:
        self._program, self._read_entry = program, read_entry
        self._pseudonyms, self._keep_addresses = file.options.pseudonyms, file.options.keep_addresses
        self._repeats: dict[tuple[int, str], int] = {}
        self._forgotten_at_s = 0

    def __call__(self, line: Line) -> Request | Event | None:
        entry = self._read_entry(line)
        status, path, upstreams, duration_s = entry.status, entry.path, entry.upstreams, entry.duration_s
        if not 0 <= status <= LARGEST_STATUS:
            raise ValueError(f"{status} is not an HTTP status")
        address = entry.forwarded_for.partition(",")[0] or entry.client_address
        visitor = (
            (address[:MOST_CLIENT_CHARS] if self._keep_addresses else self._pseudonyms.visitor(address))
            if address
            else None
        )
        backend = entry.backend or backend_of(upstreams)
        if path.startswith("/metrics") and status == 200:
            code = EventCode.METRICS_VIA_PROXY
            return Event(entry.ended_s, self._program, code, visitor or "a client", backend)
        if entry.method not in ("POST", "") or (path and not _is_inference(path)):
            return None
        if duration_s is not None and not 0 <= duration_s < _LONGEST_REQUEST_S:
            raise ValueError(f"a request time of {duration_s:g} s is out of range")
        key, body_bytes = self._key(entry), whole_number(entry.body_bytes)
        # A stream's headers go out before its first token, so a 200 says nothing of whether any came.
        was_left = status == CLIENT_CLOSED or (status == 200 and body_bytes == 0)
        outcome = Outcome.CANCELLED if was_left else Outcome.OK if 200 <= status < 300 else Outcome.HTTP_ERROR
        return Request(
            request_id=entry.request_id or f"{key}-{entry.exact_times}",
            sent_at=entry.ended_s - (duration_s or 0),
            kind="request",
            outcome=entry.outcome or outcome,
            visitor=visitor,
            client=None
            if entry.user_agent in ("", "-")
            else self._pseudonyms.name(entry.user_agent[:MOST_CLIENT_CHARS]),
            latency_ms=None if duration_s is None else round(duration_s * 1000, 3),
            http_status=status,
            error=entry.error or (_error(status, upstreams) if status >= 300 or was_left else None),
            backend=backend if status != BAD_GATEWAY else None,
            attempts=upstreams if ", " in upstreams or (status == BAD_GATEWAY and upstreams) else None,
            log_key=key,
            api=_api_name(path),
            header_ms=None if entry.header_s is None else round(entry.header_s * 1000, 3),
            request_bytes=entry.request_bytes,
            body_bytes=body_bytes,
        )

    def _key(self, entry: AccessEntry) -> str:
        """From only the fields that the barest log has, so that a richer log gives the same key for the same request.

        Stores hold these keys, so what goes into one never changes.
        """
        second = int(entry.ended_s)
        if abs(second - self._forgotten_at_s) > _FORGET_EVERY_S:
            self._repeats = {line: n for line, n in self._repeats.items() if line[0] // 10 == second // 10}
            self._forgotten_at_s = second
        fields = f"{entry.client_address} {entry.method} {entry.status} {entry.body_bytes} {entry.path}"
        nth = self._repeats[second, fields] = self._repeats.get((second, fields), 0) + 1
        return self._pseudonyms.log_key(hashlib.blake2b(f"{second} {fields} {nth}".encode(), digest_size=8).hexdigest())


@functools.lru_cache(maxsize=256)
def common_log_time_s(text: str) -> float:
    """As in 25/Dec/2026:04:16:48 +0000."""
    return datetime.strptime(text, "%d/%b/%Y:%H:%M:%S %z").timestamp()


def whole_number(text: str | None) -> int | None:
    """None for a dash, or anything else that is no count. A data frame writes a column that has gaps as 40.0."""
    digits = (text or "").removesuffix(".0")
    return int(digits) if digits.isdecimal() and len(digits) < _MOST_DIGITS else None


def _error(status: int, upstreams: str) -> str:
    if status == BAD_GATEWAY and upstreams and backend_of(upstreams) is None:
        return NO_LIVE_UPSTREAMS
    if status == 200:
        return "the body never came"
    return "the client closed the connection" if status == CLIENT_CLOSED else f"HTTP {status}"
