"""A stand-in for nginx: `least_conn`, its rules for failed upstreams, and its two logs."""

import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import NamedTuple

import aiohttp
from aiohttp import web

from loadgen.sim.logs import Logs
from telemetry.serving import SIMULATED_HEADER

UPSTREAM_NAME = "vllm"
_BAD_GATEWAY = "<html>\r\n<head><title>502 Bad Gateway</title></head>\r\n<body>502 Bad Gateway</body>\r\n</html>\r\n"


@dataclass(eq=False)
class Peer:
    address: str
    connections: int = 0
    fails: int = 0
    failed_s: int = 0
    checked_s: int = 0


@dataclass
class Upstreams:
    """nginx keeps these times in whole seconds. It never probes a failed peer, so only a request can bring it back."""

    max_fails: int
    fail_timeout_s: float
    peers: list[Peer] = field(default_factory=list)

    def pick(self, tried: list[Peer], now_s: float) -> Peer | None:
        usable = [peer for peer in self.peers if peer not in tried and not self.is_disabled(peer, now_s)]
        peer = min(usable, key=lambda peer: peer.connections, default=None)
        if peer:
            self.peers.remove(peer)
            self.peers.append(peer)  # so that peers with equally few connections take turns
            peer.connections += 1
            if int(now_s) - peer.checked_s > self.fail_timeout_s:
                peer.checked_s = int(now_s)
        return peer

    def release(self, peer: Peer, failed: bool, now_s: float) -> None:
        peer.connections -= 1
        if failed:
            peer.fails += 1
            peer.failed_s = peer.checked_s = int(now_s)
        elif peer.failed_s < peer.checked_s:
            peer.fails = 0

    def is_disabled(self, peer: Peer, now_s: float) -> bool:
        if not self.max_fails or len(self.peers) <= 1:  # nginx never disables its only peer
            return False
        return peer.fails >= self.max_fails and int(now_s) - peer.checked_s <= self.fail_timeout_s


class _Attempt(NamedTuple):
    address: str
    status: int
    began_s: float


@dataclass
class _Visit:
    request: web.Request
    number: int
    began_s: float = field(default_factory=time.time)
    attempts: list[_Attempt] = field(default_factory=list)
    header_s: float | None = None
    status: int = 499  # nginx's status for a client that left before any answer
    sent_bytes: int = 0

    @property
    def upstream_addresses(self) -> str:
        return ", ".join(attempt.address for attempt in self.attempts)

    @property
    def upstream_statuses(self) -> str:
        return ", ".join(str(attempt.status) for attempt in self.attempts)


class Proxy:
    def __init__(self, upstreams: Upstreams, logs: Logs) -> None:
        self._upstreams, self._logs, self._visits = upstreams, logs, 0
        self.app = web.Application(client_max_size=64 << 20)
        self.app.router.add_route("*", "/{path:.*}", self._handle)
        self.app.cleanup_ctx.append(self._with_session)

    async def _with_session(self, _: web.Application) -> AsyncIterator[None]:
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout()) as self._session:
            yield

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        self._visits += 1
        visit = _Visit(request, self._visits)
        body = await request.read()
        tried: list[Peer] = []
        try:
            while len(tried) < len(self._upstreams.peers):
                if (peer := self._upstreams.pick(tried, time.time())) is None:
                    visit.attempts.append(_Attempt(UPSTREAM_NAME, 502, time.time()))
                    self._log_error(visit, "error", "no live upstreams while connecting to upstream")
                    break
                tried.append(peer)
                if (response := await self._attempt(visit, peer, body)) is not None:
                    return response
            return self._bad_gateway(visit)
        finally:
            self._log_access(visit)

    async def _attempt(self, visit: _Visit, peer: Peer, body: bytes) -> web.StreamResponse | None:
        """None if the next upstream may be tried."""
        request, failed = visit.request, False
        visit.attempts.append(_Attempt(peer.address, 502, time.time()))
        headers = {name: request.headers[name] for name in ("Content-Type", "X-Request-Id") if name in request.headers}
        url = f"http://{peer.address}{request.raw_path}"
        try:
            async with self._session.request(request.method, url, data=body, headers=headers) as answer:
                return await self._relay(visit, answer)
        except aiohttp.ClientConnectorError:
            failed = True
            self._log_error(visit, "error", "connect() failed (111: Connection refused) while connecting to upstream")
            return None
        except aiohttp.ClientError:
            failed = True
            text = "upstream prematurely closed connection while reading response header from upstream"
            self._log_error(visit, "error", text)
            return self._bad_gateway(visit)  # a POST that was sent is not tried again
        finally:
            self._upstreams.release(peer, failed, time.time())
            if failed and self._upstreams.is_disabled(peer, time.time()):
                self._log_error(visit, "warn", "upstream server temporarily disabled while connecting to upstream")

    async def _relay(self, visit: _Visit, answer: aiohttp.ClientResponse) -> web.StreamResponse:
        address, _, began_s = visit.attempts.pop()
        visit.attempts.append(_Attempt(address, answer.status, began_s))
        visit.status, visit.header_s = answer.status, time.time() - began_s
        headers = {name: answer.headers[name] for name in ("Content-Type", SIMULATED_HEADER) if name in answer.headers}
        response = web.StreamResponse(status=answer.status, headers=headers | {"X-Upstream": visit.upstream_addresses})
        try:
            await response.prepare(visit.request)
            async for chunk in answer.content.iter_any():
                visit.sent_bytes += len(chunk)
                await response.write(chunk)
        except ConnectionError:
            pass  # the client left
        except aiohttp.ClientError:
            self._log_error(visit, "error", "upstream prematurely closed connection while reading upstream")
            if visit.request.transport:
                visit.request.transport.close()
        return response

    def _bad_gateway(self, visit: _Visit) -> web.Response:
        visit.status, visit.sent_bytes = 502, len(_BAD_GATEWAY)
        headers = {"X-Upstream": visit.upstream_addresses, SIMULATED_HEADER: "1"}
        return web.Response(status=502, text=_BAD_GATEWAY, content_type="text/html", headers=headers)

    def _log_access(self, visit: _Visit) -> None:
        request, now_s = visit.request, time.time()
        agent, rid = (request.headers.get(h, "-").replace('"', r"\x22") for h in ("User-Agent", "X-Request-Id"))
        starts = [attempt.began_s for attempt in visit.attempts]
        spent = ", ".join(f"{end - start:.3f}" for start, end in zip(starts, [*starts[1:], now_s], strict=False))
        refused = "-, " * (len(starts) - 1)
        connect, header = ("-", "-") if visit.header_s is None else ("0.000", f"{visit.header_s:.3f}")
        self._logs.write(
            "access.log",
            f"{request.remote} - - [{time.strftime('%d/%b/%Y:%H:%M:%S +0000', time.gmtime(now_s))}] "
            f'"{request.method} {request.raw_path} HTTP/1.1" {visit.status} {visit.sent_bytes} "-" "{agent}" '
            f'msec={now_s:.3f} rid="{rid}" rt={now_s - visit.began_s:.3f} ua="{visit.upstream_addresses}" '
            f'us="{visit.upstream_statuses}" uct="{refused}{connect}" uht="{refused}{header}" '
            f'urt="{spent}" simulated=1',
        )

    def _log_error(self, visit: _Visit, level: str, text: str) -> None:
        request = visit.request
        self._logs.write(
            "error.log",
            f"{time.strftime('%Y/%m/%d %H:%M:%S', time.gmtime())} [{level}] 1#1: *{visit.number} {text}, "
            f'client: {request.remote}, server: , request: "{request.method} {request.raw_path} HTTP/1.1", '
            f'upstream: "http://{visit.attempts[-1].address}{request.raw_path}", host: "{request.host}"',
        )
