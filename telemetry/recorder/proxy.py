"""Forwards HTTP unchanged and unbuffered, and times the completions among it."""

import contextlib
import ssl
import zlib
from collections.abc import AsyncIterator
from time import monotonic
from urllib.parse import urlsplit

import aiohttp
from aiohttp import web
from multidict import CIMultiDict, CIMultiDictProxy
from yarl import URL

from telemetry.recorder.buffer import RecordBuffer
from telemetry.recorder.sockets import pass_socket
from telemetry.records import Cancellation, Outcome
from telemetry.serving import SIMULATED_HEADER
from telemetry.wire.apis import api_to_read
from telemetry.wire.http_reply import HttpReply
from telemetry.wire.sse import MAX_EVENT_BYTES
from telemetry.wire.upstreams import BACKEND_HEADERS, backend_of

_ONE_HOP = {"connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "host", "expect"}
_READ_WHOLE_BYTES = 1 << 20


def _end_to_end(headers: CIMultiDictProxy[str]) -> CIMultiDict[str]:
    return CIMultiDict((name, value) for name, value in headers.items() if name.lower() not in _ONE_HOP)


class Recorder:
    def __init__(self, target: str, tls: ssl.SSLContext | bool, buffer: RecordBuffer) -> None:
        parts = urlsplit(target)
        self._origin = f"{parts.scheme.replace('ws', 'http')}://{parts.netloc}"
        self._tls, self._buffer = tls, buffer
        self.app = web.Application(client_max_size=2 * _READ_WHOLE_BYTES)
        self.app.router.add_route("*", "/{path:.*}", self._handle)
        self.app.cleanup_ctx.append(self._with_session)

    async def _with_session(self, _: web.Application) -> AsyncIterator[None]:
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=self._tls, keepalive_timeout=4),
            timeout=aiohttp.ClientTimeout(sock_connect=10),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            skip_auto_headers=("Accept", "Accept-Encoding", "User-Agent", "Content-Type"),
        ) as self._session:
            yield

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        url, headers = URL(self._origin + request.rel_url.raw_path_qs, encoded=True), _end_to_end(request.headers)
        headers.setdefault("X-Forwarded-For", request.remote or "unknown")  # or the server would see one visitor
        if request.headers.get("Upgrade", "").lower() == "websocket":
            return await pass_socket(request, self._session, url, headers, self._buffer)
        small = (request.content_length or _READ_WHOLE_BYTES + 1) <= _READ_WHOLE_BYTES
        body = await request.read() if small else request.content if request.body_exists else None
        reply = None
        if request.method == "POST" and (api := api_to_read(request.path)):
            record = self._buffer.open(api.name, sent_s := monotonic(), self._buffer.visitor_of(request))
            reply = api.reply(record, sent_s, self._buffer.keep_text)
            record.prompt = (
                body.decode(errors="replace") if self._buffer.keep_text and isinstance(body, bytes) else None
            )
        try:
            async with self._session.request(
                request.method, url, headers=headers, data=body, allow_redirects=False
            ) as answer:
                return await self._relay(request, answer, reply)
        except (aiohttp.ClientError, TimeoutError) as error:
            if reply:
                reply.end(monotonic(), f"the server could not be reached ({type(error).__name__})")
            return web.Response(status=502, text="The recorder could not reach the server.\n")
        finally:
            if reply:
                self._settle(reply)

    async def _relay(
        self, request: web.Request, answer: aiohttp.ClientResponse, reply: HttpReply | None
    ) -> web.StreamResponse:
        response = web.StreamResponse(status=answer.status, reason=answer.reason, headers=_end_to_end(answer.headers))
        self._buffer.simulated |= SIMULATED_HEADER in answer.headers
        coding = answer.headers.get("Content-Encoding", "identity").lower()
        inflater = zlib.decompressobj(zlib.MAX_WBITS | 32) if coding in ("gzip", "deflate") else None
        if reply:
            reply.record.http_status = answer.status
            reply.record.backend = backend_of(next(filter(None, map(answer.headers.get, BACKEND_HEADERS)), ""))
        try:
            await response.prepare(request)
            async for chunk in answer.content.iter_any():
                at_s = monotonic()
                if reply and not reply.overflow:
                    with contextlib.suppress(zlib.error):
                        reply.feed(inflater.decompress(chunk, MAX_EVENT_BYTES) if inflater else chunk, at_s)
                await response.write(chunk)
        except aiohttp.ClientError as error:
            if not isinstance(error, ConnectionResetError):  # that one is the visitor's side
                if reply:
                    reply.end(monotonic(), "the server broke off the transfer")
                if request.transport:
                    request.transport.close()  # with no last chunk, so that the visitor sees the break too
        except ConnectionError:
            pass
        else:
            if reply and answer.status == 200 and coding != "identity" and not inflater:
                reply.close(monotonic(), Outcome.OK)  # an encoding that we cannot read: only its latency is known
            elif reply:
                reply.end(monotonic())
        return response

    def _settle(self, reply: HttpReply) -> None:
        record, now_s = reply.record, monotonic()
        if record.latency_ms is None:  # the visitor left first
            if reply.done_s or record.finish_reason or reply.error or record.http_status not in (None, 200):
                reply.end(now_s)
            else:
                reply.close(now_s, Outcome.CANCELLED, self._buffer.why_cut or Cancellation.ON_PURPOSE)
        if self._buffer.keep_text:
            record.reply = "".join(reply.text or ())
        elif record.outcome in (
            Outcome.HTTP_ERROR,
            Outcome.STREAM_ERROR,
        ):  # a server's error may quote the prompt or the key
            too_long = ": maximum context length" if "context" in (record.error or "") else ""
            record.error = f"HTTP {record.http_status} with an error{too_long}"
        self._buffer.finished(reply)
