"""One reply over HTTP: body bytes in, an outcome and its figures out.

This part is the same for every API. It splits the body into events, keeps within the limits on size, and decides the
outcome at the end. Each API's subclass says what one event means. A body is also kept whole until it proves to be a
stream of events, since it may turn out to be an error page or a reply that was not streamed.
"""

import abc
import json
import re
from dataclasses import dataclass, field

from telemetry.records import Outcome, Request
from telemetry.wire.reply import Reply
from telemetry.wire.sse import MAX_EVENT_BYTES, EventTooLarge, SseDecoder

MAX_REPLY_BYTES = 64 << 20
MAX_KEPT_CHARS = 1 << 20
MAX_TOOL_CALLS = 128
_MAX_NAME_CHARS = 200
_MAX_ERROR_BYTES = 1 << 16
_CARRIAGE_RETURN = ord("\r")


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


class HttpReply(Reply, abc.ABC):
    __slots__ = (
        "_counted_chunks", "_events", "_kept_chars", "_plain", "_size", "_streaming", "calls", "done_s", "error",
        "overflow", "text",
    )  # fmt: skip

    def __init__(self, record: Request, sent_s: float, keep_text: bool = False) -> None:
        super().__init__(record, sent_s)
        self.text: list[str] | None = [] if keep_text else None
        self.calls: dict[int, StreamedCall] = {}
        self.done_s: float | None = None  # when the stream said that it was over
        self.overflow: str | None = None  # a limit was passed: stop reading
        self._events = SseDecoder()
        self._plain: bytearray | None = bytearray()  # the body, until it proves to be an event stream
        self._streaming = False
        self._size = self._kept_chars = 0
        self._counted_chunks = -1  # how many chunks the server's last count covers
        self.error: str | None = None  # what the stream said went wrong

    @abc.abstractmethod
    def take_event(self, data: bytes, at_s: float) -> None:
        """Decode one event's data, or a whole reply that was not streamed. It must not raise.

        Call `output` if it holds any, `keep_text`, `add_to_call` and `count_tokens` for what it holds, and set
        `record.finish_reason`, `done_s` or `error` when it gives those.
        """

    def feed(self, body: bytes, at_s: float) -> None:
        self._size += len(body)
        # Nearly every read is one whole event on one line. This path is most of a worker's time.
        if self._streaming and self._size < MAX_REPLY_BYTES:
            data, _, rest = body.partition(b"\n")
            if rest == b"\n" and data[:6] == b"data: " and _CARRIAGE_RETURN not in data:
                return self.take_event(data[6:], at_s)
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
                self.error = error_message(data)
            else:
                self.take_event(data, at_s)

    def end(self, at_s: float, broken: str | None = None) -> None:
        """The transfer is over; `broken` says how, if it did not end cleanly."""
        status = self.record.http_status
        if status is None:
            return self.close(at_s, Outcome.CONNECT_ERROR, broken)
        if status != 200:
            return self.close(at_s, Outcome.HTTP_ERROR, error_message(bytes(self._plain or b"")) or f"HTTP {status}")
        if self._plain and self._plain.lstrip().startswith(b"{") and not (broken or self.overflow):
            self.take_event(bytes(self._plain), at_s)  # a whole reply, not streamed
        finish = self.record.finish_reason
        if finish in ("error", "abort"):
            self.error = self.error or f"the server ended the request with finish_reason '{finish}'"
        if error := self.error or self.overflow:
            return self.close(at_s, Outcome.STREAM_ERROR, error)
        if not self.chunks:
            return self.close(at_s, Outcome.EMPTY, broken or "the reply held no output")
        if broken or not finish:
            return self.close(at_s, Outcome.TRUNCATED, broken or "the stream ended without a finish reason")
        return self.close(self.done_s or at_s, Outcome.OK)

    def give_up(self, at_s: float, why: str) -> None:
        """The server has gone quiet. What it said before that decides the outcome."""
        if self.done_s or self.error or self.record.http_status not in (None, 200):
            self.end(at_s)
        else:
            self.close(at_s, Outcome.TIMEOUT, why)

    def close(self, at_s: float, outcome: Outcome, error: str | None = None) -> None:
        super().close(at_s, outcome, error)
        if self.chunks or self._counted_chunks == 0:
            self.record.output_tokens = self.tokens
            self.record.tokens_estimated = not self.is_counted

    def keep_text(self, piece: str) -> None:
        if self.text is not None and self._may_keep(piece):
            self.text.append(piece)

    def add_to_call(self, index: int, call_id: str | None, name: str | None, piece: str | None, at_s: float) -> None:
        if index not in self.calls and len(self.calls) >= MAX_TOOL_CALLS:
            self.overflow = f"the reply has over {MAX_TOOL_CALLS} tool calls"
            return
        call = self.calls.setdefault(index, StreamedCall(at_s, at_s))
        call.id, call.name = (call_id or call.id)[:_MAX_NAME_CHARS], (name or call.name)[:_MAX_NAME_CHARS]
        if piece and self._may_keep(piece):
            call.pieces.append(piece)
            call.complete_s = at_s

    def count_tokens(self, prompt: int | None, output: int | None, cached: int | None) -> None:
        """The server's own counts so far."""
        if prompt is not None:
            self.record.prompt_tokens = prompt
        if cached is not None:
            self.record.cached_tokens = cached
        if output is not None and (output or not self.chunks):  # zero after real output is no count
            self.tokens = output
            self._counted_chunks = self.chunks

    @property
    def is_counted(self) -> bool:
        """Whether the server's last count covers all the output so far."""
        return self._counted_chunks == self.chunks

    def _may_keep(self, piece: str) -> bool:
        self._kept_chars += len(piece)
        return self._kept_chars <= MAX_KEPT_CHARS


def error_message(body: bytes) -> str:
    """The gist of an error body: the JSON message, the HTML title, or its opening words."""
    text = body[:_MAX_ERROR_BYTES].decode(errors="replace")
    try:
        found = json.loads(text)
        for key in ("error", "message", "detail"):
            if isinstance(found, dict) and found.get(key):
                found = found[key]
    except (ValueError, RecursionError):
        title = re.search(r"<title>([^<]*)", text)
        found = title[1] if title else text
    return " ".join(str(found).split()).encode(errors="replace").decode()
