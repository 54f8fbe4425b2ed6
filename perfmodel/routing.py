"""How a proxy chooses a replica."""

import zlib

from perfmodel.settings import Routing


class Router:
    def __init__(self, routing: Routing, replicas: int) -> None:
        self._routing, self._last = routing, -1
        self.connections = [0] * replicas  # its caller keeps these up to date

    def pick(self, visitor: str) -> int:
        replicas = len(self.connections)
        if replicas == 1:
            return 0
        if self._routing is Routing.STICKY:
            return zlib.crc32(visitor.encode()) % replicas
        self._last = (self._last + 1) % replicas
        if self._routing is Routing.LEAST_CONN:
            fewest = min(self.connections)
            while self.connections[self._last] > fewest:  # ties go round
                self._last = (self._last + 1) % replicas
        return self._last
