"""Streaming requests over keep-alive HTTP/1.1, with no cap on connections.

A user's greenlet writes its request and then sleeps until the reply is closed. The bytes are parsed in the event loop's
callbacks, so that a token costs no switch of greenlet. A kept connection may be closed by the server just as we write
to it, and only then, when TCP shows that the request was never read, is it sent again on a new one.
"""

import math
import re
import sys
import weakref
from collections import defaultdict
from time import monotonic
from typing import Any, NamedTuple

import httptools
import msgspec
from gevent.event import Event

from loadgen.read_pacing import TURN_S, ReadPacer, RecentReplies
from loadgen.swarm.endpoint import describe_failure
from loadgen.swarm.read_batcher import read_batcher
from loadgen.swarm.transport import TimedSocket
from loadgen.swarm.worker_run import WorkerRun
from loadgen.target import parse_url, shown_url
from telemetry.records import Cancellation, Outcome, Request
from telemetry.units import to_ms
from telemetry.wire.api import Api, Prompt
from telemetry.wire.http_reply import MAX_REPLY_BYTES, HttpReply
from telemetry.wire.prefixes import prefix_hashes, prompt_bytes
from telemetry.wire.upstreams import BACKEND_HEADERS, backend_of

IDLE_LIFE_S = 4.0  # vLLM and llama.cpp close idle connections at 5 s
AFTER_DONE_S = 1.0
# A reply's last few writes may straddle a turn. They then all take the exact stamp, and not the middle of that turn.
_SAME_BURST_S = TURN_S / 2 + 0.001
MAX_HEAD_BYTES = 256 << 10
_NOT_ABOUT_THE_FIELD = re.compile("context|too large|exceed|must be", re.IGNORECASE)


class Patience(NamedTuple):
    """The user stops the reply at whichever comes first."""

    tokens: float = math.inf
    seconds: float = math.inf
    awaits_end: bool = True  # false if the user does nothing more, and so need not hear of the end at once


class Encoded(NamedTuple):
    api: Api
    fields: dict[str, Any]
    body: bytes
    prefix_hashes: str


class HttpConnection:
    __slots__ = (
        "_at_s",
        "_batcher",
        "_cancel_at",
        "_check_at_bytes",
        "_check_at_chunks",
        "_client",
        "_connection",
        "_ended",
        "_framed",
        "_idle_since_s",
        "_is_chunked",
        "_loss",
        "_pacer",
        "_parser",
        "_pieces",
        "_received",
        "_reply",
        "_worker_run",
        "never_arrived",
        "on_body",
        "socket",
        "used",
    )  # fmt: skip

    def __init__(self, client: "HttpClient") -> None:
        self._client, self._worker_run, self._batcher = client, client.worker_run, read_batcher()
        self._pieces: list[bytes] = []
        self.on_body = self._pieces.append  # so that httptools runs no Python for each token
        self._pacer: ReadPacer | None = None
        self._parser = httptools.HttpResponseParser(self)
        self._ended = Event()
        self._reply: HttpReply | None = None
        self._at_s = self._idle_since_s = 0.0
        self._received = self._check_at_chunks = self._check_at_bytes = 0
        self._loss: tuple[str | None, float] | None = None
        self._cancel_at: float = math.inf
        self._framed = self._is_chunked = self.used = self.never_arrived = False
        self.socket = TimedSocket(
            self._worker_run.endpoint, self._worker_run.target.timeout_s, self._on_data, self._on_close
        )
        self._connection = self._worker_run.connected(self, None)

    def exchange(
        self, message: bytes, reply: HttpReply, planned_s: float, patience: Patience, pacer: ReadPacer
    ) -> None:
        """Returns once the reply is closed, or has `never_arrived`."""
        target = self._worker_run.target
        self._reply, self._cancel_at, self._received, self._framed = reply, patience.tokens, 0, False
        self._check_at_chunks, self._check_at_bytes = 1, MAX_HEAD_BYTES
        self._pacer, self._is_chunked = pacer, False
        self.socket.read_after(pacer.before_first_token(self._batcher.is_busy and self.socket.stamped))
        self._ended.clear()
        self._worker_run.sending(reply, planned_s)
        self.socket.heard_s = reply.sent_s
        self.socket.write(message)
        while self._reply is reply:
            if self._loss:  # the server may have been closing an idle connection as we wrote
                self.never_arrived = self.socket.peer_left_unread()
                self._settle_loss(*self._loss)
                return
            silent_s, cap_s = self.socket.heard_s + target.timeout_s, reply.sent_s + target.max_time_s
            leave_s = reply.sent_s + patience.seconds
            if (left_s := min(silent_s, cap_s, leave_s) - monotonic()) > 0:
                self._ended.wait(left_s)
                continue
            self.socket.read()  # our own backlog must not pass for the server's silence
            if self._loss:
                continue
            if self._reply is reply and leave_s <= min(silent_s, cap_s):
                reply.close(monotonic(), Outcome.CANCELLED, Cancellation.ON_PURPOSE)
                self._close("cancelled")
            elif self._reply is reply and cap_s <= silent_s:
                reply.give_up(monotonic(), f"still going after {target.max_time_s:g} s (--max-time)")
                self._close("timeout")
            elif self._reply is reply and self.socket.heard_s + target.timeout_s <= monotonic():
                reply.give_up(monotonic(), f"silent for {target.timeout_s:g} s")
                self._close("timeout")

    def park(self) -> None:
        self._idle_since_s = monotonic()
        self._client.idle[self] = None

    def sweep(self, now_s: float) -> None:
        if self._reply is None:
            if self in self._client.idle and now_s - self._idle_since_s > IDLE_LIFE_S:
                self._close("idle")
        elif self._reply.done_s and now_s - self._reply.done_s > AFTER_DONE_S:
            self._reply.end(self._reply.done_s)
            self._close("left open after [DONE]")

    def cut(self) -> None:
        if self._reply and self.socket.is_batched:
            self.socket.read()
        if self._reply:
            self._reply.close(monotonic(), Outcome.CANCELLED, Cancellation.OPEN_AT_STOP)
        self._close("run ended")

    # httptools calls these three, and `on_body`.

    def on_header(self, name: bytes, value: bytes) -> None:
        name = name.lower()
        if name in (b"content-length", b"transfer-encoding"):
            self._framed, self._is_chunked = True, name == b"transfer-encoding"
        elif self._reply and name in self._client.backend_headers:
            upstreams = value.decode(errors="replace")[:200]
            named = self._worker_run.target.backend_header or name == b"x-backend"
            self._reply.record.backend = backend_of(upstreams) or (upstreams if named else None)
            self._reply.record.attempts = upstreams if ", " in upstreams else None
        elif self._reply and name == b"content-encoding" and value.lower() != b"identity":
            self._reply.overflow = "the reply is compressed, though we asked for it plain"
        elif self._reply and name == b"retry-after":
            self._reply.retry_after = value.decode(errors="replace")
        elif self._reply and name == b"location" and 300 <= self._parser.get_status_code() < 400:
            self._reply.error = f"moved to {shown_url(value.decode(errors='replace'))}"

    def on_headers_complete(self) -> None:
        if self._reply and (status := self._parser.get_status_code()) >= 200:
            self._reply.record.http_status = status

    def on_message_complete(self) -> None:
        self._feed_reply(is_last=True)
        if self._reply and self._reply.record.http_status:
            self._reply.end(self._at_s)
            if self._parser.should_keep_alive() and self._reply.record.http_status == 200:
                self.used = True
                self.park()
                self._release()
            else:
                self._close("closed by the server" if self._reply.record.http_status == 200 else "error")

    def _on_data(self, data: bytes, at_s: float) -> None:
        reply = self._reply
        if reply is None:
            return self._close("unasked data")
        self._at_s = at_s
        self._received += len(data)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._feed_reply()
            if self._reply is reply:
                reply.end(at_s, f"not valid HTTP: {error}")
            self._close("not HTTP")
        arrivals = self._feed_reply()
        if reply.chunks >= self._check_at_chunks or reply.overflow or self._received > self._check_at_bytes:
            self._check(reply, at_s)
        if self._pacer and reply.chunks and self._reply is reply and self.socket.may_read_late:
            is_busy = self._batcher.is_busy and self._is_chunked  # else its bytes do not come apart into pieces
            self.socket.read_after(self._pacer.after_read(monotonic(), arrivals, self._received, is_busy))
        return None

    def _feed_reply(self, is_last: bool = False) -> int:
        """Returns the number of turns over which the bytes came."""
        reply, pieces = self._reply, self._pieces
        if not (reply and pieces):
            pieces.clear()
            return 1
        arrivals_s = [*self.socket.earlier_arrivals_s(), self._at_s]
        if is_last and len(arrivals_s) > 1:
            pieces.append(b"")  # the body's end mark, which may have come by itself
            if arrivals_s[-1] - arrivals_s[-2] < _SAME_BURST_S:
                del arrivals_s[-2]
        if len(pieces) == 1:
            reply.feed(pieces.pop(), self._at_s)
            return 1
        chunks = reply.chunks
        reply.feed_all(pieces, arrivals_s, is_last)
        pieces.clear()
        if (len(arrivals_s) > 1 or reply.chunks > chunks + 1) and (coarseness_s := self.socket.coarseness_s()):
            reply.doubt_gaps(coarseness_s)
        return len(arrivals_s)

    def _check(self, reply: HttpReply, at_s: float) -> None:
        """The checks that most reads can skip: at the first token, at a limit, and while waiting to cancel."""
        if reply.chunks and reply.record.doubt_ms is None and reply.record.streamed:
            piled_up = reply.chunks > 1 or reply.record.finish_reason is not None
            reply.record.doubt_ms = to_ms(min(self.socket.doubt_s(piled_up), at_s - reply.sent_s))
            self._check_at_chunks = 1 if self._cancel_at < math.inf else sys.maxsize
        if reply.record.http_status:
            self._check_at_bytes = 2 * MAX_REPLY_BYTES
        if self._reply is not reply:
            return
        if reply.overflow or self._received > self._check_at_bytes:
            reply.end(at_s, "the server sends without end")
            self._close("too much data")
        elif reply.tokens >= self._cancel_at and not reply.record.finish_reason:
            reply.close(at_s, Outcome.CANCELLED, Cancellation.ON_PURPOSE)
            self._close("cancelled")

    def _on_close(self, error: str | None, at_s: float) -> None:
        self._loss = (error, at_s)
        if self._reply and self.used and not self._received:
            self._ended.set()  # the user's greenlet finds out whether the request was read
        else:
            self._settle_loss(error, at_s)

    def _settle_loss(self, error: str | None, at_s: float) -> None:
        if self._reply and not self.never_arrived:
            ends_here = self._reply.record.http_status and not self._framed
            self._reply.end(at_s, error or (None if ends_here else "the server closed the connection"))
        self._close(error or "closed by the server")

    def _close(self, why: str) -> None:
        self.socket.close()
        self._client.idle.pop(self, None)
        if self in self._worker_run.sockets:
            self._worker_run.disconnected(self, self._connection, why)
        self._release()

    def _release(self) -> None:
        self._reply = None
        self._ended.set()


class HttpClient:
    """One for each worker and run, shared by its users."""

    _by_worker_run: "weakref.WeakValueDictionary[WorkerRun, HttpClient]" = weakref.WeakValueDictionary()

    @classmethod
    def of(cls, worker_run: WorkerRun) -> "HttpClient":
        return cls._by_worker_run.get(worker_run) or cls._by_worker_run.setdefault(worker_run, cls(worker_run))

    def __init__(self, worker_run: WorkerRun) -> None:
        self.worker_run, target = worker_run, worker_run.target
        self.default_api = target.api
        self.idle: dict[HttpConnection, None] = {}
        self.backend_headers = {name.lower().encode() for name in (*BACKEND_HEADERS, target.backend_header or "")}
        self._heads: dict[tuple[str, bool], bytes] = {}
        self._refuses_usual_limit: set[str] = set()  # by API
        self._recent: defaultdict[object, RecentReplies] = defaultdict(RecentReplies)

    def _recent_like(self, record: Request) -> RecentReplies:
        return self._recent[record.kind, record.api, record.forced_length, record.asked_output_tokens is None]

    def _head(self, api: Api, is_stream: bool) -> bytes:
        if (api.name, is_stream) not in self._heads:
            target = self.worker_run.target
            fixed = {
                "Host": parse_url(target.url).netloc.encode("idna").decode(),
                "Content-Type": "application/json",
                "Accept": "text/event-stream" if is_stream else "application/json",
                "Accept-Encoding": "identity",  # nginx holds back a stream that it compresses
            }
            given = target.sent_headers(api)
            headers = {
                name: value for name, value in fixed.items() if name.lower() not in map(str.lower, given)
            } | given
            lines = [f"POST {target.path(api.path)} HTTP/1.1", *map(": ".join, headers.items()), ""]
            self._heads[api.name, is_stream] = "\r\n".join(lines).encode()
        return self._heads[api.name, is_stream]

    def encode(self, api: Api, prompt: Prompt, fields: dict[str, Any]) -> Encoded:
        """`fields` go into the body as they are. A null there, or in --extra-body, removes that field."""
        merged = api.encode(prompt) | fields | self.worker_run.target.extra_body
        kept = self._with_accepted_limit(api, {key: value for key, value in merged.items() if value is not None})
        hashes = prefix_hashes(prompt_bytes(kept, api.prompt_fields), self.worker_run.plan.prefix_salt)
        return Encoded(api, kept, msgspec.json.encode(kept), hashes)

    def _with_accepted_limit(self, api: Api, fields: dict[str, Any]) -> dict[str, Any]:
        if api.name not in self._refuses_usual_limit:
            return fields
        usual, other = api.limit_fields
        return {other if key == usual else key: value for key, value in fields.items()}

    def reserve(self) -> HttpConnection | None:
        """A connection made ahead of its request. A failure is left for the request to find."""
        try:
            return self.idle.popitem()[0] if self.idle else HttpConnection(self)
        except OSError:
            return None

    def send(
        self,
        request: Encoded,
        record: Request,
        planned_s: float,
        patience: Patience,
        reserved: HttpConnection | None,
        keep_text: bool,
    ) -> HttpReply:
        """Returns once the reply is closed and recorded."""
        api, fields = request.api, request.fields
        record.api, record.streamed, record.prefix_hashes = api.name, bool(fields.get("stream")), request.prefix_hashes
        record.model = model if isinstance(model := fields.get("model"), str) else None
        reply = api.reply(record, monotonic(), keep_text)
        self.worker_run.opened(reply)
        try:
            self._exchange(request, reply, planned_s, patience, reserved)
            if record.http_status == 400 and _asks_for_other_limit(request, record.error or ""):
                self._refuses_usual_limit.add(api.name)
                record.outcome, record.http_status, record.error, record.latency_ms = (
                    Outcome.CANCELLED,
                    None,
                    None,
                    None,
                )
                reply = self.worker_run.open[record.request_id] = api.reply(record, monotonic(), keep_text)
                body = msgspec.json.encode(self._with_accepted_limit(api, fields))
                self._exchange(request._replace(body=body), reply, planned_s, patience, None)
        finally:
            self._recent_like(record).observe_end(record)
            self.worker_run.finished(reply)
        return reply

    def _exchange(
        self,
        request: Encoded,
        reply: HttpReply,
        planned_s: float,
        patience: Patience,
        reserved: HttpConnection | None,
    ) -> None:
        api, body = request.api, request.body
        # A tool call's pieces, and the token at which a user cancels, need their own times.
        may_wait = patience.tokens == math.inf and "tools" not in request.fields
        pacer = ReadPacer(reply, self._recent_like(reply.record), patience.awaits_end, may_wait)
        ids = f"X-Request-Id: {reply.record.request_id}\r\nContent-Length: {len(body)}\r\n\r\n"
        message = b"".join((self._head(api, bool(reply.record.streamed)), ids.encode(), body))
        connection = reserved if reserved and not reserved.socket.closed else None
        connection = connection or (self.idle.popitem()[0] if self.idle else None)
        try:
            if connection:
                connection.exchange(message, reply, planned_s, patience, pacer)
            if not connection or connection.never_arrived:
                began_s = monotonic()
                connection = HttpConnection(self)
                reply.record.connect_ms = to_ms(monotonic() - began_s)
                connection.exchange(message, reply, planned_s, patience, pacer)
        except OSError as error:
            reply.close(monotonic(), Outcome.CONNECT_ERROR, describe_failure(error))
        finally:
            if reply.record.latency_ms is None:  # the user was killed
                reply.close(monotonic(), Outcome.CANCELLED, Cancellation.OPEN_AT_STOP)
                if connection:
                    connection.cut()


def _asks_for_other_limit(request: Encoded, error: str) -> bool:
    """Some servers take only max_completion_tokens. Others name it when the limit is merely too large."""
    if len(request.api.limit_fields) < 2:
        return False
    usual, other = request.api.limit_fields
    is_named = usual in error or other in error
    return (
        usual in request.fields and other not in request.fields and is_named and not _NOT_ABOUT_THE_FIELD.search(error)
    )
