"""One OpenAI-compatible chat reply: body bytes in, an outcome and its figures out."""

import functools
import json
import re
from dataclasses import dataclass, field
from typing import Annotated, Any

import msgspec

from telemetry.records import Request
from telemetry.wire.reply import Reply
from telemetry.wire.sse import MAX_EVENT_BYTES, EventTooLarge, SseDecoder

MAX_REPLY_BYTES = 64 << 20
MAX_KEPT_CHARS = 1 << 20
MAX_TOOL_CALLS = 128
BACKEND_HEADERS = ("x-upstream", "x-upstream-addr", "x-backend")

Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]


class _Function(msgspec.Struct, gc=False):
    name: str | None = None
    arguments: str | dict[str, Any] | None = None


class _CallDelta(msgspec.Struct, gc=False):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None


class _Delta(msgspec.Struct, gc=False):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_CallDelta] | None = None


class _Choice(msgspec.Struct, gc=False):
    delta: _Delta | None = None
    message: _Delta | None = None
    text: str | None = None  # /v1/completions, which the recorder sees
    finish_reason: str | None = None


class _PromptDetails(msgspec.Struct, gc=False):
    cached_tokens: Count | None = None


class _Usage(msgspec.Struct, gc=False):
    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None
    prompt_tokens_details: _PromptDetails | None = None


class _Timings(msgspec.Struct, gc=False):
    """llama.cpp's counts, sent even when usage is not."""

    cache_n: Count | None = None
    prompt_n: Count | None = None
    predicted_n: Count | None = None


class _Chunk(msgspec.Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    timings: _Timings | None = None
    error: Any = None
    message: Any = None  # vLLM 0.9 puts its errors at the top level


_decode = msgspec.json.Decoder(_Chunk).decode


@dataclass
class StreamedCall:
    """A tool call. It is dispatchable once its last piece has come and its arguments parse."""

    visible_s: float
    complete_s: float
    id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)

    @property
    def arguments(self) -> str:
        return "".join(self.pieces)


class ChatReply(Reply):
    __slots__ = (
        "_counted_chunks", "_error", "_events", "_kept_chars", "_plain", "_size", "_streaming", "calls", "done_s",
        "overflow", "text",
    )  # fmt: skip

    def __init__(self, record: Request, sent_s: float, keep_text: bool = False) -> None:
        super().__init__(record, sent_s)
        self.text: list[str] | None = [] if keep_text else None
        self.calls: dict[int, StreamedCall] = {}
        self.done_s: float | None = None  # when [DONE] came
        self.overflow: str | None = None  # a limit was passed: stop reading
        self._events = SseDecoder()
        self._plain: bytearray | None = bytearray()  # the body, until it proves to be an event stream
        self._streaming = False
        self._size = self._kept_chars = 0
        self._counted_chunks = -1  # how many chunks the server's last count covers
        self._error: str | None = None

    def feed(self, body: bytes, at_s: float) -> None:
        self._size += len(body)
        # Nearly every read is one whole event on one line. This path is most of a worker's time.
        if self._streaming and self._size < MAX_REPLY_BYTES:
            data, _, rest = body.partition(b"\n")
            if rest == b"\n" and data[:6] == b"data: " and 13 not in data:
                return self._take(data[6:], at_s)
        self._feed_any(body, at_s)
        self._streaming = self._plain is None and self._events.idle
        return None

    def _feed_any(self, body: bytes, at_s: float) -> None:
        try:
            events = self._events.feed(body)
        except EventTooLarge as error:
            self.overflow = str(error)
            return
        if self._size > MAX_REPLY_BYTES:
            self.overflow = f"the reply is over {MAX_REPLY_BYTES >> 20} MiB"
        if self._plain is not None:
            if events and self.record.http_status == 200:
                self._plain = None
            else:
                self._plain += body[: MAX_EVENT_BYTES - len(self._plain)]
                return
        for data, is_error in events:
            if is_error:
                self._error = error_message(data)
            else:
                self._take(data, at_s)

    def end(self, at_s: float, broken: str | None = None) -> None:
        """The transfer is over; `broken` says how, if it did not end cleanly."""
        status = self.record.http_status
        if status is None:
            return self.close(at_s, "connect_error", broken)
        if status != 200:
            return self.close(at_s, "http_error", error_message(bytes(self._plain or b"")) or f"HTTP {status}")
        if self._plain and self._plain.lstrip().startswith(b"{") and not (broken or self.overflow):
            self._take(bytes(self._plain), at_s)  # a whole reply, not streamed
        finish = self.record.finish_reason
        if finish in ("error", "abort"):
            self._error = self._error or f"the server ended the request with finish_reason '{finish}'"
        if error := self._error or self.overflow:
            return self.close(at_s, "stream_error", error)
        if not self.chunks:
            return self.close(at_s, "empty", broken or "the reply held no output")
        if broken or not finish:
            return self.close(at_s, "truncated", broken or "the stream ended without a finish reason")
        return self.close(self.done_s or at_s, "ok")

    def give_up(self, at_s: float, why: str) -> None:
        """The server has gone quiet. What it said before that decides the outcome."""
        if self.done_s or self._error or self.record.http_status not in (None, 200):
            self.end(at_s)
        else:
            self.close(at_s, "timeout", why)

    def close(self, at_s: float, outcome: str, error: str | None = None) -> None:
        super().close(at_s, outcome, error)
        if self.chunks or self._counted_chunks == 0:
            self.record.output_tokens = self.tokens
            self.record.tokens_estimated = self._counted_chunks != self.chunks

    def _take(self, data: bytes, at_s: float) -> None:
        try:
            chunk = _decode(data)
        except (ValueError, RecursionError):
            if (mended := self._take_odd(data, at_s)) is None:
                return
            chunk = mended
        if chunk.choices:
            choice = chunk.choices[0]
            delta = choice.delta or choice.message or _Delta(choice.text)
            if delta.content or delta.tool_calls or delta.reasoning or delta.reasoning_content:
                self.output(at_s)
                if self.text is not None and delta.content and self._may_keep(delta.content):
                    self.text.append(delta.content)
                if delta.tool_calls:
                    self._take_calls(delta.tool_calls, at_s)
            if choice.finish_reason:
                self.record.finish_reason = choice.finish_reason[:40]
        if chunk.error or (chunk.message and not chunk.choices):
            self._error = error_message(data)
        if chunk.usage:
            usage, details = chunk.usage, chunk.usage.prompt_tokens_details
            self._count(usage.prompt_tokens, usage.completion_tokens, details.cached_tokens if details else None)
            if self.chunks == 1 and not self.record.finish_reason:
                self.first_chunk_tokens = self.tokens
        elif (timings := chunk.timings) and self._counted_chunks != self.chunks:
            prompt = None if timings.prompt_n is None else timings.prompt_n + (timings.cache_n or 0)
            self._count(prompt, timings.predicted_n, timings.cache_n)

    def _take_odd(self, data: bytes, at_s: float) -> _Chunk | None:
        if data.strip() == b"[DONE]":
            self.done_s = at_s
        elif data.strip():
            try:  # half a character in the text is no failure
                text = json.dumps(json.loads(data.decode(errors="replace")), ensure_ascii=False)
                return _decode(text.encode(errors="replace"))
            except (ValueError, RecursionError):
                self._error = self._error or "the server sent an event that is not a chat completion chunk"
        return None

    def _count(self, prompt: int | None, output: int | None, cached: int | None) -> None:
        if prompt is not None:
            self.record.prompt_tokens = prompt
        if cached is not None:
            self.record.cached_tokens = cached
        if output is not None and (output or not self.chunks):  # zero after real output is no count
            self.tokens = output
            self._counted_chunks = self.chunks

    def _take_calls(self, deltas: list[_CallDelta], at_s: float) -> None:
        for delta in deltas:
            index = delta.index if delta.index is not None else len(self.calls) - (not delta.id and bool(self.calls))
            if index not in self.calls and len(self.calls) >= MAX_TOOL_CALLS:
                self.overflow = f"the reply has over {MAX_TOOL_CALLS} tool calls"
                break
            call = self.calls.setdefault(index, StreamedCall(at_s, at_s))
            function = delta.function or _Function()
            call.id = (delta.id or call.id)[:200]
            call.name = (function.name or call.name)[:200]
            piece = json.dumps(function.arguments) if isinstance(function.arguments, dict) else function.arguments
            if piece and self._may_keep(piece):
                call.pieces.append(piece)
                call.complete_s = at_s

    def _may_keep(self, piece: str) -> bool:
        self._kept_chars += len(piece)
        return self._kept_chars <= MAX_KEPT_CHARS


def error_message(body: bytes) -> str:
    """The gist of an error body: the JSON message, the HTML title, or its opening words."""
    text = body[:65536].decode(errors="replace")
    try:
        found = json.loads(text)
        for key in ("error", "message", "detail"):
            if isinstance(found, dict) and found.get(key):
                found = found[key]
    except (ValueError, RecursionError):
        title = re.search(r"<title>([^<]*)", text)
        found = title[1] if title else text
    return " ".join(str(found).split()).encode(errors="replace").decode()


@functools.lru_cache(maxsize=256)
def backend_of(upstreams: str) -> str | None:
    """The replica that answered, from nginx's `$upstream_addr`. A bare upstream name means that none did."""
    last = re.split(r", | : ", upstreams)[-1].strip()
    return last[:200] if ":" in last else None
