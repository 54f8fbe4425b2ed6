"""Streaming requests over keep-alive HTTP/1.1, with no cap on connections.

A user's greenlet writes its request and then sleeps until the reply is closed. The bytes are parsed in the event loop's
callbacks, so that a token costs no switch of greenlet. A kept connection may be closed by the server just as we write
to it, and only then, when TCP shows that the request was never read, is it sent again on a new one.
"""

import math
import sys
import weakref
from time import monotonic
from typing import Any

import httptools
import msgspec
from gevent.event import Event

from loadgen.swarm.endpoint import describe_failure
from loadgen.swarm.transport import TimedSocket
from loadgen.swarm.worker_run import WorkerRun
from loadgen.target import parse_url
from telemetry.records import Cancellation, Outcome
from telemetry.units import to_ms
from telemetry.wire.api import Prompt
from telemetry.wire.http_reply import MAX_REPLY_BYTES, HttpReply
from telemetry.wire.upstreams import BACKEND_HEADERS, backend_of

IDLE_LIFE_S = 4.0  # vLLM and llama.cpp close idle connections at 5 s
AFTER_DONE_S = 1.0
MAX_HEAD_BYTES = 256 << 10


class HttpConnection:
    __slots__ = (
        "_at_s",
        "_cancel_at",
        "_check_at_bytes",
        "_check_at_chunks",
        "_client",
        "_connection",
        "_ended",
        "_framed",
        "_idle_since_s",
        "_loss",
        "_parser",
        "_received",
        "_reply",
        "_worker_run",
        "never_arrived",
        "socket",
        "used",
    )  # fmt: skip

    def __init__(self, client: "HttpClient") -> None:
        self._client, self._worker_run = client, client.worker_run
        self._parser = httptools.HttpResponseParser(self)
        self._ended = Event()
        self._reply: HttpReply | None = None
        self._at_s = self._idle_since_s = 0.0
        self._received = self._check_at_chunks = self._check_at_bytes = 0
        self._loss: tuple[str | None, float] | None = None
        self._cancel_at: float = math.inf
        self._framed = self.used = self.never_arrived = False
        self.socket = TimedSocket(
            self._worker_run.endpoint, self._worker_run.target.timeout_s, self._on_data, self._on_close
        )
        self._connection = self._worker_run.connected(self, None)

    def exchange(self, message: bytes, reply: HttpReply, planned_s: float, cancel_at: float) -> None:
        """Returns once the reply is closed, or has `never_arrived`."""
        target = self._worker_run.target
        self._reply, self._cancel_at, self._received, self._framed = reply, cancel_at, 0, False
        self._check_at_chunks, self._check_at_bytes = 1, MAX_HEAD_BYTES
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
            if (left_s := min(silent_s, cap_s) - monotonic()) > 0:
                self._ended.wait(left_s)
                continue
            self.socket.read()  # our own backlog must not pass for the server's silence
            if self._loss:
                continue
            if self._reply is reply and cap_s <= silent_s:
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
        if self._reply:
            self._reply.close(monotonic(), Outcome.CANCELLED, Cancellation.OPEN_AT_STOP)
        self._close("run ended")

    # httptools calls these four.

    def on_header(self, name: bytes, value: bytes) -> None:
        name = name.lower()
        if name in (b"content-length", b"transfer-encoding"):
            self._framed = True
        elif self._reply and name in self._client.backend_headers:
            upstreams = value.decode(errors="replace")[:200]
            named = self._worker_run.target.backend_header or name == b"x-backend"
            self._reply.record.backend = backend_of(upstreams) or (upstreams if named else None)
            self._reply.record.attempts = upstreams if ", " in upstreams else None
        elif self._reply and name == b"content-encoding" and value.lower() != b"identity":
            self._reply.overflow = "the reply is compressed, though we asked for it plain"

    def on_headers_complete(self) -> None:
        if self._reply and (status := self._parser.get_status_code()) >= 200:
            self._reply.record.http_status = status

    def on_body(self, body: bytes) -> None:
        if self._reply:
            self._reply.feed(body, self._at_s)

    def on_message_complete(self) -> None:
        if self._reply and self._reply.record.http_status:
            self._reply.end(self._at_s)
            if self._parser.should_keep_alive() and self._reply.record.http_status == 200:
                self.used = True
                self.socket.read_immediately()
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
            if self._reply is reply:
                reply.end(at_s, f"not valid HTTP: {error}")
            self._close("not HTTP")
        if reply.chunks >= self._check_at_chunks or reply.overflow or self._received > self._check_at_bytes:
            self._check(reply, at_s)
        return None

    def _check(self, reply: HttpReply, at_s: float) -> None:
        """The checks that most reads can skip: at the first token, at a limit, and while waiting to cancel."""
        if reply.chunks and reply.record.doubt_ms is None:
            piled_up = reply.chunks > 1 or reply.record.finish_reason is not None
            reply.record.doubt_ms = to_ms(min(self.socket.doubt_s(piled_up), at_s - reply.sent_s))
            self._check_at_chunks = 1 if self._cancel_at < math.inf else sys.maxsize
            if self._reply is reply:
                self.socket.batch_reads()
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
        self.api = target.api
        self.idle: dict[HttpConnection, None] = {}
        self.backend_headers = {name.lower().encode() for name in (*BACKEND_HEADERS, target.backend_header or "")}
        host = parse_url(target.url).netloc.encode("idna").decode()
        fixed = {"Host": host, "Content-Type": "application/json", "Accept": "text/event-stream"}
        fixed["Accept-Encoding"] = "identity"  # nginx holds back a stream that it compresses
        given = {name.lower() for name in worker_run.headers}
        headers = {name: value for name, value in fixed.items() if name.lower() not in given} | worker_run.headers
        lines = [f"POST {target.path(self.api.path)} HTTP/1.1", *map(": ".join, headers.items()), ""]
        self._head = "\r\n".join(lines).encode()

    def encode(self, prompt: Prompt, fields: dict[str, Any]) -> bytes:
        """`fields` go into the body as they are. A null there, or in --extra-body, removes that field."""
        body = self.api.encode(prompt) | fields | self.worker_run.target.extra_body
        return msgspec.json.encode({key: value for key, value in body.items() if value is not None})

    def reserve(self) -> HttpConnection | None:
        """A connection made ahead of its request. A failure is left for the request to find."""
        try:
            return self.idle.popitem()[0] if self.idle else HttpConnection(self)
        except OSError:
            return None

    def send(
        self, body: bytes, reply: HttpReply, planned_s: float, cancel_at: float, reserved: HttpConnection | None
    ) -> None:
        ids = f"X-Request-Id: {reply.record.request_id}\r\nContent-Length: {len(body)}\r\n\r\n"
        message = b"".join((self._head, ids.encode(), body))
        connection = reserved if reserved and not reserved.socket.closed else None
        connection = connection or (self.idle.popitem()[0] if self.idle else None)
        self.worker_run.opened(reply)
        try:
            if connection:
                connection.exchange(message, reply, planned_s, cancel_at)
            if not connection or connection.never_arrived:
                began_s = monotonic()
                connection = HttpConnection(self)
                reply.record.connect_ms = to_ms(monotonic() - began_s)
                connection.exchange(message, reply, planned_s, cancel_at)
        except OSError as error:
            reply.close(monotonic(), Outcome.CONNECT_ERROR, describe_failure(error))
        finally:
            if reply.record.latency_ms is None:  # the user was killed
                reply.close(monotonic(), Outcome.CANCELLED, Cancellation.OPEN_AT_STOP)
                if connection:
                    connection.cut()
            self.worker_run.finished(reply)
