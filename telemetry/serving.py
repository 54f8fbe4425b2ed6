"""What our aiohttp servers and clients share."""

import asyncio
import logging
import os
import signal
import socket
import sys
from collections.abc import Sequence
from typing import Any

from aiohttp import ClientResponse, web
from aiohttp.http import HttpProcessingError

from telemetry.errors import BadInput

SIMULATED_HEADER = "X-Tidegauge-Simulated"
SIMULATED_METRIC = "tidegauge_simulated"  # Prometheus keeps no headers
# aiohttp's own 8 kB would refuse a long token or cookie that the server behind us takes.
HEAD_LIMITS: dict[str, Any] = {"max_line_size": 256 << 10, "max_field_size": 256 << 10}
_MAX_BODY_BYTES = 8 << 20
_BACKLOG = 8192
_ACCEPTING_S = 0.05  # for the connections that were just accepted to reach their handlers

# A client whose request cannot be parsed is told so with a 400. That is no error of ours, to be printed.
_LOG = logging.getLogger(__name__)
_LOG.addFilter(lambda entry: not (entry.exc_info and isinstance(entry.exc_info[1], HttpProcessingError)))


async def read_body(response: ClientResponse) -> bytes:
    """Bounded, for a server that sends without end."""
    body = bytearray()
    while len(body) < _MAX_BODY_BYTES and (chunk := await response.content.readany()):
        body += chunk
    return bytes(body)


class Listener:
    """A port that can be closed abruptly and opened again."""

    def __init__(self, app: web.Application, host: str, port: int) -> None:
        self.host, self.port = host, port
        self._runner = web.AppRunner(
            app, logger=_LOG, access_log=None, handler_cancellation=True, shutdown_timeout=0.2, auto_decompress=False,
            **HEAD_LIMITS,
        )  # fmt: skip
        self._servers: list[asyncio.Server] = []

    @property
    def address(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def descriptors(self) -> list[int]:
        """Of the listening sockets. A name such as localhost may have two."""
        return [listening.fileno() for server in self._servers for listening in server.sockets]

    @property
    def connections(self) -> list[web.RequestHandler]:
        return [own for own in self._runner.server.connections if own.transport] if self._runner.server else []

    async def open(self, inherited: Sequence[socket.socket] = (), is_accepting: bool = True) -> None:
        """Without `is_accepting` it only claims the port, until `accept` is called."""
        if self._runner.server is None:
            await self._runner.setup()
        assert self._runner.server
        places: list[dict[str, Any]] = [{"sock": own} for own in inherited] or [{"host": self.host, "port": self.port}]
        create = asyncio.get_running_loop().create_server
        try:
            self._servers = [
                await create(self._runner.server, backlog=_BACKLOG, start_serving=is_accepting, **place)
                for place in places
            ]
        except OSError as error:
            why = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
            raise BadInput(f"Cannot listen on {self.address}: {why}. Choose another --port or --host.") from None
        host, self.port, *_ = self._servers[0].sockets[0].getsockname()
        if inherited:
            self.host = host

    async def accept(self) -> None:
        for server in self._servers:
            await server.start_serving()

    async def stop_accepting(self) -> None:
        """Open connections go on. Those that still wait go to whoever else holds the socket."""
        for descriptor in self.descriptors:
            asyncio.get_running_loop().remove_reader(descriptor)
        await asyncio.sleep(_ACCEPTING_S)
        self._close_sockets()

    def _close_sockets(self) -> None:
        while self._servers:
            self._servers.pop().close()

    async def drop(self) -> None:
        """Closes the port and aborts every connection, as if the process had been killed."""
        self._close_sockets()
        for connection in self.connections:
            assert connection.transport
            connection.transport.abort()

    async def close(self) -> None:
        await self.drop()
        await self._runner.cleanup()


async def until_stopped(duration_s: float | None = None, with_stdin: bool = False) -> None:
    """Wait for Ctrl-C, SIGTERM, the duration, or (in a child) the parent's end of standard input to close."""
    loop, stopped = asyncio.get_running_loop(), asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, stopped.set)
    if with_stdin:
        loop.add_reader(sys.stdin, stopped.set)
    if duration_s:
        loop.call_later(duration_s, stopped.set)
    await stopped.wait()
