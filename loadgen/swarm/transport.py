"""One TCP or TLS connection, read from the event loop and timed by the kernel.

Bytes are stamped when they arrive, not when Python gets to them, so our own backlog is not blamed on the
server. That also makes it safe to read late, which `read_batcher.py` does for streams that are past their first token.
"""

import contextlib
import fcntl
import mmap
import socket
import ssl
import struct
import sys
import termios
from collections.abc import Callable
from time import monotonic

import gevent
from gevent.socket import wait_read

from loadgen.read_pacing import AT_ONCE, FIRST_IN_TURN, ONE_TURN, TURN_S, Wait
from loadgen.swarm.endpoint import KERNEL_STAMPS, Endpoint, describe_failure
from loadgen.swarm.read_batcher import read_batcher

_READ_BYTES = 1 << 16
_MAX_UNSENT_BYTES = 256 << 20
_unpack_stamp = struct.Struct("ll").unpack
_BUFFER = mmap.mmap(-1, _READ_BYTES)  # shared by all sockets; a slice of it is a copy, as bytes
_BUFFERS = (_BUFFER,)
_STAMP_BYTES = 32  # room for one timestamp's control message
_STAMP_SLACK_S = 1e-3  # for the error in turning a stamp on the wall clock into monotonic time
_READABLE, _WRITABLE = 1, 2  # the event loop's flags for a watcher
_RESET_PAUSES_S = (0.001, 0.004, 0.015, 0.03, 0)  # a reset takes a round trip to come


class TimedSocket:
    """Connects in the caller's greenlet. After that, both callbacks run in the event loop and must not block."""

    __slots__ = (
        "_batcher",
        "_fd",
        "_incoming",
        "_on_close",
        "_on_data",
        "_outgoing",
        "_read_arrivals_s",
        "_reader",
        "_reset",
        "_sock",
        "_tls",
        "_unsent",
        "_writer",
        "closed",
        "heard_s",
        "is_batched",
        "is_urgent",
        "stamped",
    )  # fmt: skip

    def __init__(
        self,
        endpoint: Endpoint,
        timeout_s: float,
        on_data: Callable[[bytes, float], None],
        on_close: Callable[[str | None, float], None],
    ) -> None:
        deadline_s = monotonic() + timeout_s
        self._sock = endpoint.connect(deadline_s)
        self._fd = self._sock.fileno()
        self._on_data, self._on_close = on_data, on_close
        self._batcher = read_batcher()
        self._unsent = bytearray()
        self._tls: ssl.SSLObject | None = None
        self.heard_s = monotonic()
        self.stamped = self.closed = self.is_batched = self.is_urgent = False
        self._read_arrivals_s: list[float] = []
        self._reset = False
        loop = gevent.get_hub().loop
        self._reader, self._writer = loop.io(self._fd, _READABLE), loop.io(self._fd, _WRITABLE)
        self._batcher.sockets += 1
        try:
            if endpoint.tls:
                self._shake_hands(endpoint.tls, endpoint.host, deadline_s)
        except BaseException:
            self.close()
            raise
        self._reader.start(self.read)

    def write(self, data: bytes) -> None:
        if self.closed:
            return
        if self._tls:
            self._tls.write(data)
            data = self._outgoing.read()
        self._send(data)

    @property
    def may_read_late(self) -> bool:
        return self.stamped and self._batcher.is_worth_using

    def read_after(self, wait: Wait) -> None:
        if wait is AT_ONCE or self.closed:
            self.read_immediately()
            return
        if not self.is_batched:
            self._reader.stop()
            self._batcher.add(self._fd, self)
            self.is_batched = True
        self.is_urgent = wait is FIRST_IN_TURN
        if not self.is_urgent and wait is not ONE_TURN:
            self._batcher.defer(self._fd, wait)

    def read_immediately(self) -> None:
        if self.is_batched:
            self._batcher.remove(self._fd)
            self.is_batched = False
            self._reader.start(self.read)

    def earlier_arrivals_s(self) -> list[float]:
        """During `on_data`: about when the bytes came that are older than the read's stamp."""
        return self._read_arrivals_s if self.heard_s > self._batcher.polled_s else self._read_arrivals_s[:-1]

    def coarseness_s(self) -> float:
        """How far out the times of the last read's older bytes may be. Zero if it was prompt."""
        if self._read_arrivals_s:
            return self._batcher.coarseness_s
        lag_s = self._batcher.lag_s()
        return lag_s + TURN_S if lag_s > TURN_S else 0.0

    def doubt_s(self, piled_up: bool) -> float:
        """How late the last read's time may be. One read has one stamp, its newest bytes', so older bytes seem late."""
        self._batcher.stamp_votes += 1 if self.stamped else -1
        if self.stamped and not piled_up:
            return 0.0
        return max(0.0, self.heard_s - self._batcher.polled_before_s) if self.is_batched else self._batcher.lag_s()

    def close(self) -> None:
        if not self.closed:
            self.read_immediately()
            self.closed = True
            self._batcher.sockets -= 1
            for watcher in (self._reader, self._writer):
                watcher.stop()
                watcher.close()
            self._sock.close()

    def read(self) -> None:
        self._read_arrivals_s = self._batcher.take_arrivals_s(self._fd) if self.is_batched else []
        try:
            size, stamps, _, _ = self._sock.recvmsg_into(_BUFFERS, _STAMP_BYTES)
        except BlockingIOError:
            return None
        except OSError as error:
            return self._lost(error)
        if not size:
            return self._lost(None)
        data, at_s = _BUFFER[:size], monotonic()
        self.stamped, earliest_s = False, self.heard_s
        if self._read_arrivals_s:
            earliest_s = max(earliest_s, self._read_arrivals_s[-1] - self._batcher.coarseness_s)
        if stamps:
            seconds, nanoseconds = _unpack_stamp(stamps[0][2])
            stamp_s = seconds - self._batcher.wall_offset_s + nanoseconds * 1e-9
            # A stamp from before the bytes could have come, or from the future, means that the wall clock has stepped.
            if earliest_s - _STAMP_SLACK_S <= stamp_s <= at_s + _STAMP_SLACK_S:
                at_s, self.stamped = stamp_s, True
        if self._read_arrivals_s and not self.stamped:
            at_s = max(self.heard_s, self._read_arrivals_s[-1])
        self.heard_s = at_s
        if self._tls is None:
            self._on_data(data, at_s)
        else:
            self._decrypt(self._tls, data, at_s)
        if size == _READ_BYTES:  # the batcher would not hear of the rest
            self.read_immediately()
        return None

    def _decrypt(self, tls: ssl.SSLObject, data: bytes, at_s: float) -> None:
        self._incoming.write(data)
        plain, ended, failure = [], False, None
        try:
            while not ended and (self._incoming.pending or tls.pending()):
                plain.append(tls.read(_READ_BYTES))
                ended = not plain[-1]
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLError as error:
            ended = True
            if not isinstance(error, ssl.SSLZeroReturnError):  # that one is a clean close
                failure = error
        if self._outgoing.pending:
            self._send(self._outgoing.read())
        if any(plain) and not self.closed:
            self._on_data(b"".join(plain), at_s)
        if ended:
            self._lost(failure)

    def _shake_hands(self, context: ssl.SSLContext, host: str, deadline_s: float) -> None:
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        tls = context.wrap_bio(self._incoming, self._outgoing, server_hostname=host)
        while self._tls is None:
            try:
                tls.do_handshake()
                self._tls = tls
            except ssl.SSLWantReadError:
                pass
            self._sock.sendall(self._outgoing.read())
            if self._tls is None:
                wait_read(self._fd, max(0, deadline_s - monotonic()))
                if not (data := self._sock.recv(_READ_BYTES)):
                    raise ConnectionError("the server closed the connection during the TLS handshake")
                self._incoming.write(data)

    def _send(self, data: bytes) -> None:
        self._unsent += data
        if len(self._unsent) > _MAX_UNSENT_BYTES:
            self._lost(ConnectionError("the server does not read what we send"))
        elif not self._writer.active:
            self._flush()

    def _flush(self) -> None:
        try:
            del self._unsent[: self._sock.send(self._unsent)]
        except BlockingIOError:
            pass
        except OSError:
            self._unsent.clear()  # the reader will find why, perhaps after an answer such as 413
        if not self._unsent:
            self._writer.stop()
            self._acknowledge_promptly()
        elif not self._writer.active:
            self._writer.start(self._flush)

    def _acknowledge_promptly(self) -> None:
        """Linux takes a send that soon follows a read for a dialogue, and then delays acknowledgements by 40 ms.

        A server with Nagle's algorithm on holds its next bytes for that long, and our delay would pass for its own.
        """
        if KERNEL_STAMPS:
            with contextlib.suppress(OSError):  # the reader will find why
                self._sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)

    def peer_left_unread(self) -> bool:
        """Whether the peer closed without reading what we last wrote. TCP then resets, or does not acknowledge."""
        for pause_s in _RESET_PAUSES_S:
            if self._reset or self.closed or self._sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                return not self.closed
            if _unacknowledged_bytes(self._fd):
                return True
            gevent.sleep(pause_s)
        return False

    def _lost(self, error: OSError | None) -> None:
        """The owner closes the socket when it has finished with it."""
        if not self.closed:
            self.read_immediately()
            self._reader.stop()
            self._reset = isinstance(error, ConnectionResetError | BrokenPipeError)
            self._on_close(describe_failure(error) if error else None, monotonic())


def _unacknowledged_bytes(fd: int) -> int:
    if sys.platform != "linux":
        return 0
    return int.from_bytes(fcntl.ioctl(fd, termios.TIOCOUTQ, bytes(4)), sys.byteorder)
