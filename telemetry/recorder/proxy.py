"""Forwards HTTP unchanged and unbuffered, and times the completions among it."""

import contextlib
import functools
import secrets
import ssl
import zlib
from collections.abc import AsyncIterator
from time import monotonic
from typing import Any
from urllib.parse import urlsplit

import aiohttp
from aiohttp import web
from multidict import CIMultiDict, CIMultiDictProxy
from yarl import URL

from telemetry.recorder.buffer import RecordBuffer, as_text
from telemetry.recorder.drain import Drain
from telemetry.recorder.requests import RequestReader, first_header
from telemetry.recorder.slow_readers import has_stopped_reading, make_room_for_a_slow_reader
from telemetry.recorder.sockets import pass_socket
from telemetry.records import HUNG_UNTIL_CUT, Cancellation, GeneratorFault, Outcome
from telemetry.service.spells import Limits
from telemetry.serving import HEAD_LIMITS, SIMULATED_HEADER
from telemetry.wire.api import Api
from telemetry.wire.apis import DEFAULT_API, api_at, api_ending, api_named
from telemetry.wire.flaws import ReplyChecker
from telemetry.wire.flaws.other_model import FALLBACK_HEADER
from telemetry.wire.http_reply import MAX_KEPT_CHARS, MAX_REPLY_BYTES, UNREADABLE, HttpReply
from telemetry.wire.tool_calls import audited_calls
from telemetry.wire.upstreams import BACKEND_HEADERS, backend_of

_HOP_BY_HOP = {"connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "host", "expect"}
_READ_WHOLE_BYTES = 32 << 20
_COMMON_ENDINGS = ("/messages",)  # too common a word to be taken for the API without its /v1


def _end_to_end(headers: CIMultiDictProxy[str]) -> CIMultiDict[str]:
    return CIMultiDict((name, value) for name, value in headers.items() if name.lower() not in _HOP_BY_HOP)


def _api_of(request: web.Request) -> Api | None:
    api = api_ending(request.path) if request.method == "POST" else None
    return api_at(request.path) if api and api.ending in _COMMON_ENDINGS else api


def _may_be_foreign(path: str, reply: HttpReply) -> bool:
    """Other programs have paths that end in /completions or /api/chat. Only chat's ends in /chat/completions."""
    is_certain_path = ((api := api_at(path)) and api.is_versioned) or api_ending(path) is DEFAULT_API
    is_understood = reply.chunks or reply.record.finish_reason or reply.error not in (None, UNREADABLE)
    return not (is_certain_path or is_understood)


async def _read_body_start(content: aiohttp.StreamReader) -> bytes:
    """A request is timed from when it is whole, so that a slow upload does not count as the server's time."""
    opening = bytearray()
    while len(opening) <= _READ_WHOLE_BYTES and (chunk := await content.readany()):
        opening += chunk
    return bytes(opening)


async def _streamed_body(opening: bytes, rest: aiohttp.StreamReader) -> AsyncIterator[bytes]:
    """A body that is not read whole is sent on as it comes."""
    if opening:
        yield opening
    async for chunk in rest.iter_any():
        yield chunk


class Recorder:
    def __init__(self, target: str, tls: ssl.SSLContext | bool, buffer: RecordBuffer, drain: Drain) -> None:
        parts = urlsplit(target)
        self._origin = f"{parts.scheme.replace('ws', 'http')}://{parts.netloc}"
        self._tls, self._buffer, self._drain = tls, buffer, drain
        self._requests, self._checker = RequestReader(secrets.token_hex(16), buffer), ReplyChecker()
        self.app = web.Application()
        self.app.router.add_route("*", "/{path:.*}", self._handle)
        self.app.on_response_prepare.append(self._close_if_draining)
        self.app.cleanup_ctx.append(self._with_session)

    async def _with_session(self, _: web.Application) -> AsyncIterator[None]:
        async with aiohttp.ClientSession(
            # llama.cpp may close a connection just after a stream, and a request that met that could not be sent again.
            connector=aiohttp.TCPConnector(limit=0, ssl=self._tls, force_close=True),
            timeout=aiohttp.ClientTimeout(sock_connect=10),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            skip_auto_headers=("Accept", "Accept-Encoding", "User-Agent", "Content-Type"),
            **HEAD_LIMITS,
        ) as self._session:
            yield

    async def _close_if_draining(self, _: web.Request, response: web.StreamResponse) -> None:
        if self._drain.has_begun.is_set() and not isinstance(response, web.WebSocketResponse):
            response.force_close()
            response.headers["Connection"] = "close"

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        with self._drain.passing(request):
            return await self._pass_on(request)

    async def _pass_on(self, request: web.Request) -> web.StreamResponse:
        url, headers = URL(self._origin + request.rel_url.raw_path_qs, encoded=True), _end_to_end(request.headers)
        headers.setdefault("X-Forwarded-For", request.remote or "unknown")  # or the server would see one visitor
        if request.headers.get("Upgrade", "").lower() == "websocket":
            return await pass_socket(request, self._session, url, headers, self._buffer, self._drain)
        api, reply, status = _api_of(request), None, None
        kept = await _read_body_start(request.content) if api else b""
        body = (kept or None) if request.content.at_eof() else _streamed_body(kept, request.content)
        if api:
            record = self._buffer.open(api.name, sent_s := monotonic(), self._buffer.visitor_of(request))
            keep_text = self._buffer.keep_text or self._buffer.checks_replies
            record.api, reply = api.name, api.reply(record, sent_s, keep_text)
            self._requests.identify(request, record)
            # The body is read at the end, or once the request has been open a while, so that no reply waits for it.
            read_request = functools.cache(lambda: self._requests.read(api, request, kept, record))
            self._buffer.follow(reply, read_request)
            make_room_for_a_slow_reader(request)
        try:
            async with self._session.request(
                request.method, url, headers=headers, data=body, allow_redirects=False
            ) as answer:
                status = answer.status
                return await self._relay(request, answer, reply, kept)
        except (aiohttp.ClientError, TimeoutError) as error:
            if reply:
                reply.end(monotonic(), f"the server could not be reached ({type(error).__name__})")
            return web.Response(status=502, text="The recorder could not reach the server.\n")
        finally:
            if reply:
                self._finish_record(request, reply, kept)
            elif request.method == "POST":
                self._buffer.passed_unread(request.path, status)

    async def _relay(
        self, request: web.Request, answer: aiohttp.ClientResponse, reply: HttpReply | None, body: bytes
    ) -> web.StreamResponse:
        response = web.StreamResponse(status=answer.status, reason=answer.reason, headers=_end_to_end(answer.headers))
        self._buffer.simulated |= SIMULATED_HEADER in answer.headers
        coding = answer.headers.get("Content-Encoding", "identity").lower()
        inflater = zlib.decompressobj(zlib.MAX_WBITS | 32) if coding in ("gzip", "deflate") else None
        if reply:
            reply.record.http_status, reply.fallbacks = answer.status, answer.headers.get(FALLBACK_HEADER)
            reply.record.backend = backend_of(as_text(first_header(answer.headers, BACKEND_HEADERS)))
        try:
            await response.prepare(request)
            async for chunk in answer.content.iter_any():
                at_s = monotonic()
                if reply and not reply.overflow:
                    with contextlib.suppress(zlib.error):
                        reply.feed(inflater.decompress(chunk, MAX_REPLY_BYTES + 1) if inflater else chunk, at_s)
                if reply and has_stopped_reading(request, len(chunk)):
                    # The rest would be timed by the client's pace, so its row ends here, as if it had left.
                    self._finish_record(request, reply, body)
                    reply = None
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
            if reply:
                reply.end(now_s := monotonic())
                is_foreign = _may_be_foreign(request.path, reply)
                if answer.status == 200 and (is_foreign or (coding != "identity" and not inflater)):
                    reply.close(now_s, Outcome.OK)  # only its latency is known
                    self._buffer.passed_unread(request.path, answer.status)
        return response

    def _finish_record(self, request: web.Request, reply: HttpReply, body: bytes) -> None:
        if not (read_request := self._buffer.reader_of(reply)):
            return
        record, now_s, fields = reply.record, monotonic(), read_request()
        reply.check_limit()
        if record.latency_ms is None:  # the visitor left first, or we cut it
            if reply.done_s or record.finish_reason or reply.error or record.http_status not in (None, 200):
                reply.end(now_s)
            elif not self._drain.has_cut(request):
                reply.close(now_s, Outcome.CANCELLED, Cancellation.ON_PURPOSE)
            elif record.streamed and now_s - max(reply.last_s, reply.sent_s) >= Limits().hung_s:
                reply.close(now_s, Outcome.TIMEOUT, HUNG_UNTIL_CUT)
            else:
                reply.close(now_s, Outcome.TRUNCATED, GeneratorFault.CUT_BY_RECORDER)
        if fields is not None:  # without the prompt, a sound reply could not be told from a flawed one
            self._judge(reply, fields, len(body))
        if self._buffer.keep_text:
            record.prompt, record.reply = body[:MAX_KEPT_CHARS].decode(errors="replace"), "".join(reply.text or ())
        elif record.outcome in (Outcome.HTTP_ERROR, Outcome.STREAM_ERROR):
            # A server's error may quote the prompt or the key, so its words are not kept.
            too_long = ": maximum context length" if "context" in (record.error or "") else ""
            record.error = f"HTTP {record.http_status} with an error{too_long}"
        self._buffer.finished(reply)

    def _judge(self, reply: HttpReply, fields: dict[str, Any], request_bytes: int) -> None:
        buffer = self._buffer
        if buffer.checks_replies:
            self._checker.check(reply, api_named(reply.record.kind), fields, request_bytes)
        if reply.calls and reply.record.outcome == Outcome.OK:
            tools = fields.get("tools")
            buffer.batch.tool_calls += audited_calls(reply, tools, buffer.unix_s(0), buffer.keep_text, is_ours=False)
