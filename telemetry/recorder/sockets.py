"""Forwards a WebSocket frame by frame, and follows the FPGA chat protocol within it."""

import asyncio
import contextlib
from collections.abc import Callable
from time import monotonic

import aiohttp
import msgspec
from aiohttp import WSCloseCode, WSMsgType, web
from multidict import CIMultiDict
from yarl import URL

from telemetry.recorder.buffer import RecordBuffer
from telemetry.recorder.drain import Drain
from telemetry.recorder.slow_readers import has_stopped_reading, make_room_for_a_slow_reader
from telemetry.records import REFUSED_SOCKET, Blit, Cancellation, Connection, GeneratorFault, Outcome
from telemetry.wire.flaws import check_completion
from telemetry.wire.fpga import MAX_FRAME_BYTES, FpgaExchange, Job, parse_frame, stats_sample
from telemetry.wire.reply import Reply

Socket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse
_MAX_PENDING = 1000  # a visitor who floods unanswered frames must not fill our memory
_DRAIN_POLL_S = 0.02
_SERVER_CLOSED = "the server closed the connection"
_CLOSE_REASONS: dict[str, str] = {
    Cancellation.ON_PURPOSE: "left",
    GeneratorFault.CUT_BY_RECORDER: Cancellation.OPEN_AT_STOP,
}


class Conversation:
    def __init__(self, buffer: RecordBuffer, visitor: str) -> None:
        self._buffer, self._visitor = buffer, visitor
        self._exchange = FpgaExchange(self._finished)
        self._connection = Connection(buffer.new_id(), buffer.unix_s(monotonic()), visitor)
        self._last_answered: str | None = None
        buffer.batch.connections.append(self._connection)
        buffer.sweeps.add(self._exchange.expire)

    def from_visitor(self, text: str, at_s: float) -> None:
        frame, buffer, session_id = parse_frame(text), self._buffer, self._connection.connection_id
        is_enter = frame.type == "enter"
        # If the page does not say, it blitted when it already held the answer to this prompt.
        is_blitted = frame.prompt == self._last_answered if frame.blitted is None else frame.blitted
        if is_enter and is_blitted:
            buffer.batch.blits.append(Blit(buffer.unix_s(at_s), session_id, self._visitor))
        elif is_enter or frame.type == "keystroke":
            if len(self._exchange.pending) >= _MAX_PENDING:
                self._exchange.closed(at_s, "too many frames were waiting to keep track of", cancelled=True)
            record = buffer.open("enter" if is_enter else "speculation", at_s, self._visitor, session_id)
            record.prompt = frame.prompt if buffer.keep_text else None
            buffer.follow(job := Job(record, at_s, frame.prompt, is_enter))
            self._exchange.sent(job)

    def from_server(self, text: str, at_s: float) -> None:
        frame, buffer = parse_frame(text), self._buffer
        self._exchange.received(frame, at_s)
        buffer.simulated |= frame.type == "hello" and '"simulated"' in text
        if buffer.stats_filter.is_new(frame):
            buffer.batch.fpga_samples += filter(None, [stats_sample(text, buffer.unix_s(at_s))])

    async def until_drained(self, drain: Drain) -> None:
        """Until the recorder is stopping, and no reply is awaited."""
        await drain.has_begun.wait()
        while self._exchange.pending:
            await asyncio.sleep(_DRAIN_POLL_S)

    def end(self, why: str) -> None:
        buffer, now_s = self._buffer, monotonic()
        self._exchange.closed(now_s, why, cancelled=why == Cancellation.ON_PURPOSE)
        buffer.sweeps.discard(self._exchange.expire)
        reason = _CLOSE_REASONS.get(why, why)
        buffer.batch.connections.append(
            msgspec.structs.replace(self._connection, closed_at=buffer.unix_s(now_s), close_reason=reason)
        )

    def _finished(self, job: Job) -> None:
        if job.completion:
            self._last_answered = job.echo
        if self._buffer.checks_replies:
            check_completion(job.record, job.echo, job.completion)
        job.record.reply = job.completion if self._buffer.keep_text else None
        self._buffer.finished(job)


async def pass_socket(
    request: web.Request,
    session: aiohttp.ClientSession,
    url: URL,
    headers: CIMultiDict[str],
    buffer: RecordBuffer,
    drain: Drain,
) -> web.StreamResponse:
    protocols = [name.strip() for name in headers.get("Sec-WebSocket-Protocol", "").split(",") if name.strip()]
    passed = [(name, value) for name, value in headers.items() if not name.lower().startswith("sec-websocket")]
    began_s = monotonic()

    def refused(outcome: Outcome, why: str, status: int | None = None) -> None:
        """With the server down, these are all that its visitors can send."""
        reply = Reply(buffer.open(REFUSED_SOCKET, began_s, buffer.visitor_of(request)), began_s)
        reply.record.http_status = status
        reply.close(monotonic(), outcome, why)
        buffer.finished(reply)

    try:
        server = await session.ws_connect(
            url, headers=passed, protocols=protocols, autoping=False, max_msg_size=MAX_FRAME_BYTES
        )
    except aiohttp.WSServerHandshakeError as error:
        refused(Outcome.HTTP_ERROR, f"the WebSocket upgrade got HTTP {error.status}", error.status)
        retry = {name: value for name, value in (error.headers or {}).items() if name.lower() == "retry-after"}
        return web.Response(status=error.status if error.status >= 200 else 502, headers=retry)
    except (aiohttp.ClientError, TimeoutError):
        refused(Outcome.CONNECT_ERROR, "the server could not be reached")
        return web.Response(status=502, text="The recorder could not reach the server.\n")
    chosen = [server.protocol] if server.protocol else []
    visitor = web.WebSocketResponse(autoping=False, compress=False, protocols=chosen, max_msg_size=MAX_FRAME_BYTES)
    async with server:
        await visitor.prepare(request)
        make_room_for_a_slow_reader(request)
        conversation = Conversation(buffer, buffer.visitor_of(request))

        def from_server(text: str, at_s: float) -> None:
            conversation.from_server(text, at_s)
            if has_stopped_reading(request, len(text)) and request.transport:
                request.transport.abort()  # its frames would go on being sent, and never be seen answered

        up = asyncio.create_task(_pump(visitor, server, conversation.from_visitor))
        down = asyncio.create_task(_pump(server, visitor, from_server))
        drained, why = asyncio.create_task(conversation.until_drained(drain)), str(Cancellation.ON_PURPOSE)
        try:
            ended, _ = await asyncio.wait((up, down, drained), return_when=asyncio.FIRST_COMPLETED)
            if up not in ended:
                why = _SERVER_CLOSED if down in ended else GeneratorFault.CUT_BY_RECORDER
        finally:
            for task in (up, down, drained):
                task.cancel()
            conversation.end(GeneratorFault.CUT_BY_RECORDER if drain.has_cut(request) else why)
        if ended == {drained}:
            await visitor.close(code=WSCloseCode.SERVICE_RESTART)
            return visitor
        last = (up if up in ended else down).result()
        if last.type == WSMsgType.CLOSE:
            other_side = server if up in ended else visitor
            await other_side.close(code=last.data or 1000, message=(last.extra or "").encode())
        elif request.transport:
            request.transport.close()  # no close frame came, so the visitor gets none either
    return visitor


async def _pump(source: Socket, sink: Socket, observe: Callable[[str, float], None]) -> aiohttp.WSMessage:
    """Returns the message that ended the source."""
    while True:
        message = await source.receive()
        if message.type not in (WSMsgType.TEXT, WSMsgType.BINARY, WSMsgType.PING, WSMsgType.PONG):
            return message
        if message.type == WSMsgType.TEXT:
            observe(message.data, monotonic())
        with contextlib.suppress(ConnectionError):  # the other pump finds that its source has gone
            await sink.send_frame(
                message.data.encode() if message.type == WSMsgType.TEXT else message.data, message.type
            )
