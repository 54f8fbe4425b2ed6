"""What our aiohttp servers and clients share."""

import asyncio
import os
import signal
import sys
from typing import Any

from aiohttp import ClientResponse, web

from telemetry.errors import BadInput

SIMULATED_HEADER = "X-Tidegauge-Simulated"
SIMULATED_METRIC = "tidegauge_simulated"  # Prometheus keeps no headers
# aiohttp's own 8 kB would refuse a long token or cookie that the server behind us takes.
HEAD_LIMITS: dict[str, Any] = {"max_line_size": 256 << 10, "max_field_size": 256 << 10}
_MAX_BODY_BYTES = 8 << 20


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
            app, access_log=None, handler_cancellation=True, shutdown_timeout=0.2, auto_decompress=False, **HEAD_LIMITS
        )
        self._site: web.TCPSite | None = None

    @property
    def address(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    async def open(self) -> None:
        if self._runner.server is None:
            await self._runner.setup()
        self._site = web.TCPSite(self._runner, self.host, self.port, backlog=8192)
        try:
            await self._site.start()
        except OSError as error:
            why = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
            raise BadInput(f"Cannot listen on {self.address}: {why}. Choose another --port or --host.") from None
        self.port = self._runner.addresses[0][1]

    async def drop(self) -> None:
        """As if the process had been killed."""
        if self._site:
            site, self._site = self._site, None
            await site.stop()
        for connection in self._runner.server.connections if self._runner.server else ():
            if connection.transport:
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
