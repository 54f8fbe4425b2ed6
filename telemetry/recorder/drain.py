"""How a recorder stops without harming anyone: open replies finish, and connections close only while they are idle.

A client may send its next request at the very moment that we close its connection. So one that has just been used is
left open a moment longer, and a request that comes on it is served, with a reply that tells the client to move on.
"""

import asyncio
import contextlib
from collections.abc import Iterator
from time import monotonic

from aiohttp import web

from telemetry.serving import Listener

_LINGER_S = 1.0  # how long an idle connection is left open for a request that may be on its way
_POLL_S = 0.05


class Drain:
    def __init__(self) -> None:
        self.has_begun = asyncio.Event()
        self._is_hurried = False
        self._busy_since_s: dict[web.RequestHandler, float] = {}
        self._idle_since_s: dict[web.RequestHandler, float] = {}
        self._cut: set[web.RequestHandler] = set()

    @property
    def open_requests(self) -> int:
        return len(self._busy_since_s)

    @contextlib.contextmanager
    def passing(self, request: web.Request) -> Iterator[None]:
        self._busy_since_s[request.protocol] = monotonic()
        try:
            yield
        finally:
            del self._busy_since_s[request.protocol]
            self._idle_since_s.pop(request.protocol, None)

    def has_cut(self, request: web.Request) -> bool:
        return request.protocol in self._cut

    def hurry(self) -> None:
        self._is_hurried = True

    async def run(self, listener: Listener, grace_s: float) -> None:
        """Each reply gets the whole grace, even one that began on a lingering connection."""
        self.has_begun.set()
        began_s = monotonic()
        await listener.stop_accepting()
        while listener.connections or self._busy_since_s:
            for connection in listener.connections:
                self._close_if_due(connection, began_s, 0 if self._is_hurried else grace_s)
            await asyncio.sleep(_POLL_S)

    def _close_if_due(self, connection: web.RequestHandler, began_s: float, grace_s: float) -> None:
        assert connection.transport
        now_s = monotonic()
        if (busy_since_s := self._busy_since_s.get(connection)) is not None:
            if now_s - max(busy_since_s, began_s) >= grace_s:
                self._cut.add(connection)
                connection.transport.abort()
            return
        idle_s = now_s - self._idle_since_s.setdefault(connection, now_s)
        if idle_s >= grace_s:  # its client is not reading the end of its reply
            connection.transport.abort()
        elif idle_s >= _LINGER_S:
            connection.transport.close()
