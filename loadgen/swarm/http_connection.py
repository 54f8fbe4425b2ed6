"""One keep-alive HTTP/1.1 connection, and the reply that it is carrying.

A user's greenlet writes its request and then sleeps until the reply is closed. The bytes are parsed in the event loop's
callbacks, so that a token costs no switch of greenlet.
"""

import math
import sys
from time import monotonic
from typing import NamedTuple

import httptools
from gevent.event import Event

from loadgen.read_pacing import TURN_S, ReadPacer
from loadgen.swarm.read_batcher import read_batcher
from loadgen.swarm.transport import TimedSocket
from loadgen.swarm.worker_run import WorkerRun
from loadgen.target import shown_url
from telemetry.records import Cancellation, Outcome
from telemetry.units import to_ms
from telemetry.wire.flaws.other_model import FALLBACK_HEADER
from telemetry.wire.http_reply import MAX_REPLY_BYTES, HttpReply
from telemetry.wire.upstreams import backend_of

IDLE_LIFE_S = 4.0  # vLLM and llama.cpp close idle connections at 5 s
AFTER_DONE_S = 1.0  # how long a stream may stay open after its [DONE] before we close it
# A reply's last few writes may straddle a turn. They then all take the exact stamp, and not the middle of that turn.
_SAME_BURST_S = TURN_S / 2 + 0.001
MAX_HEAD_BYTES = 256 << 10
_FALLBACK_HEADER = FALLBACK_HEADER.encode()


class CancelLimits(NamedTuple):
    """The user stops the reply at whichever comes first."""

    tokens: float = math.inf
    seconds: float = math.inf
    awaits_end: bool = True  # false if the user does nothing more, and so need not hear of the end at once


class HttpConnection:
    __slots__ = (
        "_at_s",
        "_backend_headers",
        "_batcher",
        "_cancel_at_tokens",
        "_check_at_bytes",
        "_check_at_chunks",
        "_connection",
        "_ended",
        "_idle",
        "_idle_since_s",
        "_is_chunked",
        "_is_framed",
        "_loss",
        "_pacer",
        "_parser",
        "_pieces",
        "_received_bytes",
        "_reply",
        "_worker_run",
        "never_arrived",
        "on_body",
        "socket",
        "used",
    )  # fmt: skip

    def __init__(self, worker_run: WorkerRun, idle: "dict[HttpConnection, None]", backend_headers: set[bytes]) -> None:
        """It puts itself among the `idle` between requests."""
        self._worker_run, self._idle, self._backend_headers = worker_run, idle, backend_headers
        self._batcher = read_batcher()
        self._pieces: list[bytes] = []
        self.on_body = self._pieces.append  # so that httptools runs no Python for each token
        self._pacer: ReadPacer | None = None
        self._parser = httptools.HttpResponseParser(self)
        self._ended = Event()
        self._reply: HttpReply | None = None
        self._at_s = self._idle_since_s = 0.0
        self._received_bytes = self._check_at_chunks = self._check_at_bytes = 0
        self._loss: tuple[str | None, float] | None = None
        self._cancel_at_tokens: float = math.inf
        self._is_framed = self._is_chunked = self.used = self.never_arrived = False
        self.socket = TimedSocket(
            self._worker_run.endpoint, self._worker_run.target.timeout_s, self._on_data, self._on_close
        )
        self._connection = self._worker_run.connected(self, None)

    def exchange(
        self, message: bytes, reply: HttpReply, planned_s: float, limits: CancelLimits, pacer: ReadPacer
    ) -> None:
        """Returns once the reply is closed, or has `never_arrived`."""
        target = self._worker_run.target
        self._reply, self._cancel_at_tokens, self._received_bytes, self._is_framed = reply, limits.tokens, 0, False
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
            timeout_at_s = self.socket.heard_s + target.timeout_s
            max_time_at_s = reply.sent_s + target.max_time_s
            cancel_at_s = reply.sent_s + limits.seconds
            if (left_s := min(timeout_at_s, max_time_at_s, cancel_at_s) - monotonic()) > 0:
                self._ended.wait(left_s)
                continue
            self.socket.read()  # our own backlog must not pass for the server's silence
            if self._loss or self._reply is not reply:
                continue
            if cancel_at_s <= min(timeout_at_s, max_time_at_s):
                reply.close(monotonic(), Outcome.CANCELLED, Cancellation.ON_PURPOSE)
                self._close("cancelled")
            elif max_time_at_s <= timeout_at_s:
                reply.give_up(monotonic(), f"still going after {target.max_time_s:g} s (--max-time)")
                self._close("timeout")
            elif self.socket.heard_s + target.timeout_s <= monotonic():  # that read may have found bytes
                reply.give_up(monotonic(), f"silent for {target.timeout_s:g} s")
                self._close("timeout")

    def park(self) -> None:
        self._idle_since_s = monotonic()
        self._idle[self] = None

    def sweep(self, now_s: float) -> None:
        """Close if it has been idle for too long, or if its server has left a finished stream open."""
        if self._reply is None:
            if self in self._idle and now_s - self._idle_since_s > IDLE_LIFE_S:
                self._close("idle")
        elif self._reply.done_s and now_s - self._reply.done_s > AFTER_DONE_S:
            self._reply.end(self._reply.done_s)
            self._close("left open after [DONE]")

    def cut(self) -> None:
        """Close because the run has ended. Bytes that wait unread are read first, as they may finish the reply."""
        if self._reply and self.socket.is_batched:
            self.socket.read()
        if self._reply:
            self._reply.close(monotonic(), Outcome.CANCELLED, Cancellation.OPEN_AT_STOP)
        self._close("run ended")

    # httptools calls these three, and `on_body`.

    def on_header(self, name: bytes, value: bytes) -> None:
        name = name.lower()
        if name in (b"content-length", b"transfer-encoding"):
            self._is_framed = True  # a body without either header ends when the connection closes
            self._is_chunked = name == b"transfer-encoding"
        elif self._reply and name in self._backend_headers:
            upstreams = value.decode(errors="replace")[:200]
            named = self._worker_run.target.backend_header or name == b"x-backend"
            self._reply.record.backend = backend_of(upstreams) or (upstreams if named else None)
            self._reply.record.attempts = upstreams if ", " in upstreams else None
        elif self._reply and name == b"content-encoding" and value.lower() != b"identity":
            self._reply.overflow = "the reply is compressed, though we asked for it plain"
        elif self._reply and name == b"retry-after":
            self._reply.retry_after = value.decode(errors="replace")
        elif self._reply and name == _FALLBACK_HEADER:
            self._reply.fallbacks = value.decode(errors="replace")
        elif self._reply and name == b"location" and 300 <= self._parser.get_status_code() < 400:
            self._reply.error = f"moved to {shown_url(value.decode(errors='replace'))}"

    def on_headers_complete(self) -> None:
        if self._reply and (status := self._parser.get_status_code()) >= 200:
            self._reply.record.http_status = status

    def on_message_complete(self) -> None:
        arrivals = self._feed_reply(is_last=True)
        if self._reply and self._reply.record.http_status:
            if self._pacer:
                self._pacer.after_end(self._at_s, arrivals, self._batcher.coarseness_s)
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
        self._received_bytes += len(data)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._feed_reply()
            if self._reply is reply:
                reply.end(at_s, f"not valid HTTP: {error}")
            self._close("not HTTP")
        arrivals = self._feed_reply()
        if reply.chunks >= self._check_at_chunks or reply.overflow or self._received_bytes > self._check_at_bytes:
            self._check(reply, at_s)
        if self._pacer and reply.chunks and self._reply is reply and self.socket.may_read_late:
            is_busy = self._batcher.is_busy and self._is_chunked  # else its bytes do not come apart into pieces
            wait = self._pacer.after_read(
                monotonic(), arrivals, self._received_bytes, is_busy, self._batcher.coarseness_s
            )
            self.socket.read_after(wait)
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
            self._check_at_chunks = 1 if self._cancel_at_tokens < math.inf else sys.maxsize
        if reply.record.http_status:
            self._check_at_bytes = 2 * MAX_REPLY_BYTES
        if self._reply is not reply:
            return
        if reply.overflow or self._received_bytes > self._check_at_bytes:
            reply.end(at_s, "the server sends without end")
            self._close("too much data")
        elif reply.tokens >= self._cancel_at_tokens and not reply.record.finish_reason:
            reply.close(at_s, Outcome.CANCELLED, Cancellation.ON_PURPOSE)
            self._close("cancelled")

    def _on_close(self, error: str | None, at_s: float) -> None:
        self._loss = (error, at_s)
        if self._reply and self.used and not self._received_bytes:
            self._ended.set()  # the user's greenlet finds out whether the request was read
        else:
            self._settle_loss(error, at_s)

    def _settle_loss(self, error: str | None, at_s: float) -> None:
        if self._reply and not self.never_arrived:
            ends_here = self._reply.record.http_status and not self._is_framed
            self._reply.end(at_s, error or (None if ends_here else "the server closed the connection"))
        self._close(error or "closed by the server")

    def _close(self, why: str) -> None:
        self.socket.close()
        self._idle.pop(self, None)
        if self in self._worker_run.sockets:
            self._worker_run.disconnected(self, self._connection, why)
        self._release()

    def _release(self) -> None:
        self._reply = None
        self._ended.set()
