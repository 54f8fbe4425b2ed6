"""Finding a target's address, and opening a socket to it that the kernel will stamp."""

import _socket
import errno
import math
import os
import socket
import sys
from time import monotonic
from typing import Any

from gevent.socket import wait_write

from loadgen.target import Target, parse_url
from telemetry.records import GeneratorFault

KERNEL_STAMPS = sys.platform == "linux"
SO_TIMESTAMPNS = 35  # Linux's number for the option, which Python's socket module does not name
_ADDRESS_LIFE_S = 30.0


class Endpoint:
    """Where a target is. Its addresses are remembered briefly, and one that refuses us is tried last from then on."""

    def __init__(self, target: Target) -> None:
        parts = parse_url(target.url)
        self.tls = target.tls_context()
        self.host = parts.hostname or ""
        self.port = parts.port or (443 if self.tls else 80)
        self._addresses: list[Any] = []
        self._resolved_s = -math.inf

    def addresses(self) -> list[Any]:
        if monotonic() - self._resolved_s > _ADDRESS_LIFE_S or not self._addresses:
            self._addresses = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
            self._resolved_s = monotonic()
        return self._addresses

    def connect(self, deadline_s: float) -> _socket.socket:
        *others, last = addresses = self.addresses()
        for address in others:
            try:
                return _connect(address, deadline_s)
            except ConnectionRefusedError:
                self._addresses = [other for other in addresses if other != address] + [address]
            except OSError:
                continue
        return _connect(last, deadline_s)


def _connect(address: Any, deadline_s: float) -> _socket.socket:
    sock = _socket.socket(address[0], socket.SOCK_STREAM)
    try:
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if KERNEL_STAMPS:
            sock.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMPNS, 1)
        code = sock.connect_ex(address[4])
        if code == errno.EINPROGRESS:
            wait_write(sock.fileno(), max(0, deadline_s - monotonic()))
            code = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if code:
            raise OSError(code, os.strerror(code))
    except BaseException:
        sock.close()
        raise
    return sock


def describe_failure(error: OSError) -> str:
    if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOBUFS):
        return GeneratorFault.NO_FILES
    if error.errno == errno.EADDRNOTAVAIL:
        return GeneratorFault.NO_PORTS
    return error.strerror or str(error) or type(error).__name__
