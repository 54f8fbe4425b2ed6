"""One reply over HTTP: body bytes in, an outcome and its figures out.

This part is the same for every API. It splits the body into events, keeps within the limits on size, and decides the
outcome at the end. Each API's subclass says what one event means. A body is also kept whole until it proves to be a
stream of events, since it may turn out to be an error page or a reply that was not streamed.
"""

import abc
import itertools
import json
import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Annotated, TypeVar

import msgspec

from telemetry.records import Outcome, Request
from telemetry.units import CHARS_PER_TOKEN
from telemetry.wire import pace
from telemetry.wire.pace import SAME_MOMENT_S
from telemetry.wire.reply import Reply
from telemetry.wire.sse import EventTooLarge, SseDecoder

T = TypeVar("T")
Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
UNREADABLE = "the server sent an event that this API does not have"
MAX_REPLY_BYTES = 64 << 20
MAX_KEPT_CHARS = 1 << 20
MAX_TOOL_CALLS = 128
_MAX_NAME_CHARS = 200
_MAX_FINISH_CHARS = 40
_BYTES_PER_WIDE_CHAR = 3  # an estimate for text that is not ASCII, which saves encoding it
_MOST_CHUNKS_PER_TOKEN = 4 / 3
_MAX_ERROR_BYTES = 1 << 16
_LARGEST_FIGURE = 1e9  # a server's own time or count is nonsense from here on
_OPENS_AN_OBJECT = re.compile(rb"\s{0,4096}\{")
_CARRIAGE_RETURN = ord("\r")
_FEWEST_TAKEN_AT_ONCE = 3  # fewer events than this are decoded one by one
_LAST_ARRIVALS = 3  # these may hold a finish or a count, which would spoil a try at taking all at once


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
        "_blank_s",
        "_blanks",
        "_counted_chunks",
        "_events",
        "_finish_s",
        "_first_bytes",
        "_first_chunks",
        "_has_running_count",
        "_is_between_events",
        "_kept_chars",
        "_size_bytes",
        "_text_bytes",
        "_whole_body",
        "calls",
        "done_s",
        "error",
        "fallbacks",
        "has_split_characters",
        "named_model",
        "overflow",
        "reasoning",
        "reasoning_tokens",
        "retry_after",
        "shows_reasoning",
        "text",
        "vectors",
    )  # fmt: skip

    def __init__(self, record: Request, sent_s: float, keep_text: bool = False) -> None:
        super().__init__(record, sent_s)
        self.text: list[str] | None = [] if keep_text else None
        self.reasoning: list[str] = []  # kept if the text is
        self.vectors: Sequence[msgspec.Raw] = ()
        self.named_model: object = None
        self.fallbacks: str | None = None  # a gateway's header
        self.has_split_characters = False
        self.calls: dict[int | str, StreamedCall] = {}
        self.done_s: float | None = None  # when the stream said that it was over
        self.overflow: str | None = None  # a limit was passed: stop reading
        self.error: str | None = None  # what the stream said went wrong
        self.retry_after: str | None = None  # the header's text
        self.reasoning_tokens, self.shows_reasoning = 0, False
        self._events = SseDecoder()
        self._whole_body: bytearray | None = bytearray()  # the body, until it proves to be an event stream
        self._is_between_events = self._has_running_count = False
        self._size_bytes = self._kept_chars = self._text_bytes = self._first_bytes = self._blanks = 0
        self._first_chunks = 1
        self._blank_s = self._finish_s = 0.0
        self._counted_chunks = -1  # how many chunks the server's last count covers

    @abc.abstractmethod
    def take_event(self, data: bytes, at_s: float) -> None:
        """Decode one event's data, or a whole reply that was not streamed. It must not raise.

        Call `take_output`, `keep_text`, `add_to_call`, `count_tokens` and `finish` for what it holds, and set
        `done_s`, `error` or `named_model` when it gives those. Finish reasons take their names from OpenAI's chat.
        """

    def decoded(self, decode: Callable[[bytes], T], data: bytes, at_s: float) -> T | None:
        try:
            return decode(data)
        except (ValueError, RecursionError):
            return self.mended(decode, data, at_s)

    def mended(self, decode: Callable[[bytes], T], data: bytes, at_s: float) -> T | None:
        """Handles an event that `decode` refused: the end marker, or one with bad UTF-8. Any other is an error."""
        if data.strip() == b"[DONE]":
            self.done_s = self.done_s or at_s
        elif data.strip():
            try:  # a token may end inside a character, which is bad UTF-8 but no failure
                self.has_split_characters = True
                text = json.dumps(json.loads(data.decode(errors="replace")), ensure_ascii=False)
                return decode(text.encode(errors="replace"))
            except (ValueError, RecursionError):
                self.error = self.error or UNREADABLE
        return None

    def feed(self, body: bytes, at_s: float) -> None:
        self._size_bytes += len(body)
        # Nearly every piece is one whole event, with its data on one line.
        if self._is_between_events and self._size_bytes < MAX_REPLY_BYTES and _CARRIAGE_RETURN not in body:
            data, _, rest = body.partition(b"\n")
            if data[:7] == b"event: " and b"error" not in data:
                data, _, rest = rest.partition(b"\n")
            if rest == b"\n" and data[:6] == b"data: ":
                return self.take_event(data[6:], at_s)
        self._feed_any(body, at_s)
        self._is_between_events = self._whole_body is None and self._events.idle
        return None

    def feed_all(self, pieces: list[bytes], arrivals_s: list[float], is_last: bool = False) -> None:
        """Pieces that were read together, and the times at which they came. Any beyond those came at the last."""
        arrivals_s = _most_distinct(arrivals_s, len(pieces))
        taken = len(arrivals_s) - _LAST_ARRIVALS if is_last else len(pieces)
        if taken < _FEWEST_TAKEN_AT_ONCE or not self._take_at_once(pieces[:taken], arrivals_s[:taken]):
            taken = 0
        for piece, at_s in itertools.zip_longest(pieces[taken:], arrivals_s[taken:]):
            self.feed(piece, arrivals_s[-1] if at_s is None else at_s)

    def _take_at_once(self, pieces: list[bytes], arrivals_s: list[float]) -> bool:
        """The same as feeding each in turn, for events that only carry the text on. Most tokens come this way."""
        if not (self._is_between_events and self.chunks and arrivals_s[0] - self.first_s >= SAME_MOMENT_S):
            return False
        # No JSON holds a NUL, so a piece that is not one whole event leaves a seam at which decoding fails.
        joined = b"\0".join(pieces)
        size = self._size_bytes + len(joined) - (len(pieces) - 1)
        if not (joined.startswith(b"data: ") and joined.endswith(b"\n\n")) or size >= MAX_REPLY_BYTES:
            return False
        if not self.take_text_events(b"[%b]" % joined[6:].replace(b"\n\n\0data: ", b","), len(pieces), arrivals_s):
            return False
        self._size_bytes = size
        return True

    def take_text_events(self, array: bytes, count: int, arrivals_s: list[float]) -> bool:
        """Decode so many events' data at once, from a JSON array, and call `take_outputs`.

        An API need not do this. It returns False, having changed nothing, if any event holds more than plain text,
        or more of a tool call's arguments.
        """
        return False

    def _feed_any(self, body: bytes, at_s: float) -> None:
        if self._size_bytes > MAX_REPLY_BYTES:
            self.overflow = f"the reply is over {MAX_REPLY_BYTES >> 20} MiB"
            return
        if self._whole_body is not None:
            self._whole_body += body
            if self.record.http_status != 200 or self._is_whole:
                return
        try:
            events = self._events.feed(body)
        except EventTooLarge as error:
            self.overflow = str(error)
            return
        if events and self._whole_body is not None:
            self._whole_body, self.record.streamed = None, True
        for data, is_error in events:
            if is_error:
                self.error = error_message(data)
            else:
                self.take_event(data, at_s)

    @property
    def _is_whole(self) -> bool:
        return self._whole_body is not None and _OPENS_AN_OBJECT.match(self._whole_body) is not None

    def end(self, at_s: float, broken: str | None = None) -> None:
        """The transfer is over; `broken` says how, if it did not end cleanly."""
        status = self.record.http_status
        if status is None:
            return self.close(at_s, Outcome.CONNECT_ERROR, broken)
        if status != 200:
            said = self.error or error_message(bytes(self._whole_body or b""))
            return self.close(at_s, Outcome.HTTP_ERROR, said or f"HTTP {status}")
        if self._whole_body and self._is_whole:
            self.record.streamed = False
            if broken and not self.overflow:
                return self.close(at_s, Outcome.TRUNCATED, broken)
            if not self.overflow:
                self.take_event(bytes(self._whole_body), at_s)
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
        record = self.record
        if record.streamed is False:
            record.ttft_ms = record.tpot_ms = record.max_gap_ms = record.chunks = None
            if self.chunks and not self.is_counted:
                self.tokens = max(1, round(self._text_bytes / CHARS_PER_TOKEN))
        if self.chunks or self._counted_chunks == 0:
            record.output_tokens = self.tokens
            record.tokens_estimated = not self.is_counted

    def _time_per_token_ms(self) -> float | None:
        span_s, tokens = self.last_s - self.first_s, self.tokens
        if self._has_running_count:
            tpot_ms = super()._time_per_token_ms()
        else:
            # Reasoning that is counted and not shown came before the first output.
            if not self.shows_reasoning and (tokens - self.reasoning_tokens) * _MOST_CHUNKS_PER_TOKEN >= self.chunks:
                tokens -= self.reasoning_tokens
            shape = pace.StreamShape(
                self.chunks, self._text_bytes, self._first_chunks, self._first_bytes, span_s,
                self._blanks, self._blank_s - self.first_s, self._finish_s - self.first_s,
            )  # fmt: skip
            tpot_ms = pace.from_final_count(shape, tokens)
        return None if tpot_ms is None or pace.is_lump(tpot_ms, span_s, self.last_s - self.sent_s) else tpot_ms

    def take_output(self, at_s: float, text: str) -> None:
        """One chunk of text, reasoning or a tool call."""
        self._text_bytes += len(text) if text.isascii() else _BYTES_PER_WIDE_CHAR * len(text)
        self.output(at_s)
        if at_s - self.first_s < SAME_MOMENT_S:
            self._first_chunks, self._first_bytes = self.chunks, self._text_bytes

    def take_outputs(self, arrivals_s: list[float], texts: list[str]) -> None:
        """Chunks that all came after the first moment."""
        if (text := "".join(texts)).isascii():
            self._text_bytes += len(text)
        else:
            self._text_bytes += sum(len(t) if t.isascii() else _BYTES_PER_WIDE_CHAR * len(t) for t in texts)
        self.max_gap_s = max(self.max_gap_s, max(map(operator.sub, arrivals_s, [self.last_s, *arrivals_s])))
        if self.chunks == 1:
            self.second_s = arrivals_s[0]
        self.last_s = arrivals_s[-1]
        self.chunks += len(texts)
        self.tokens += len(texts)

    def take_no_tokens(self, at_s: float) -> None:
        """An answer that is not made of tokens."""
        self.output(at_s, tokens=0)
        self._counted_chunks = self.chunks

    def take_blank(self, at_s: float) -> None:
        """A chunk with no text, which may stand for a token that has none."""
        if self.chunks:
            self._blanks, self._blank_s = self._blanks + 1, at_s

    def forget_output(self) -> None:
        """What came so far was not the model's."""
        self.chunks = self.tokens = self._text_bytes = self._blanks = 0
        self.max_gap_s, self.shows_reasoning, self.reasoning = 0.0, False, []

    def finish(self, reason: str, at_s: float) -> None:
        self.record.finish_reason, self._finish_s = reason[:_MAX_FINISH_CHARS], at_s

    def check_limit(self) -> None:
        """For an API in which only the count shows that a reply was cut off at `asked_output_tokens`."""

    def keep_text(self, piece: str) -> None:
        if piece and self.text is not None and self._may_keep(piece):
            self.text.append(piece)

    def keep_reasoning(self, piece: str) -> None:
        if piece and self.text is not None and self._may_keep(piece):
            self.reasoning.append(piece)

    def add_to_call(
        self, index: int | str, call_id: str | None, name: str | None, piece: str | None, at_s: float
    ) -> None:
        if index not in self.calls and len(self.calls) >= MAX_TOOL_CALLS:
            self.overflow = f"the reply has over {MAX_TOOL_CALLS} tool calls"
            return
        call = self.calls.setdefault(index, StreamedCall(at_s, at_s))
        call.id, call.name = (call_id or call.id)[:_MAX_NAME_CHARS], (name or call.name)[:_MAX_NAME_CHARS]
        if piece and self._may_keep(piece):
            call.pieces.append(piece)
            call.complete_s = at_s

    def count_prompt(self, tokens: int | None, cached: int | None) -> None:
        if tokens:  # some servers send zeros for what they do not know
            self.record.prompt_tokens = tokens
        if cached is not None and self.record.prompt_tokens:
            self.record.cached_tokens = cached

    def take_servers_times(self, **times_ms: object) -> None:
        """By the record's names. These are extras, so one that is no time is left out, and spoils nothing."""
        for name, value in times_ms.items():
            if isinstance(value, int | float) and 0 <= value < _LARGEST_FIGURE:
                setattr(self.record, name, float(value))

    def count_drafts(self, drafted: object, accepted: object) -> None:
        if type(drafted) is int and type(accepted) is int and 0 <= accepted <= drafted < _LARGEST_FIGURE:
            self.record.draft_tokens, self.record.accepted_tokens = drafted, accepted

    def count_tokens(self, tokens: int | None, at_s: float) -> None:
        """The server's own count of the output so far."""
        if tokens is None or (self.chunks and not tokens):
            return
        if self._has_running_count and tokens > self.tokens and at_s > self.last_s:  # tokens with no text
            self.max_gap_s, self.last_s = max(self.max_gap_s, at_s - self.last_s), at_s
        self.tokens, self._counted_chunks = tokens, self.chunks
        if at_s - self.first_s < SAME_MOMENT_S and self.chunks and not self._finish_s:
            self._has_running_count, self.first_chunk_tokens = True, tokens

    @property
    def is_counted(self) -> bool:
        """Whether the server's last count covers all the output so far."""
        return self._counted_chunks == self.chunks

    def likely_tokens(self, per_chunk: float) -> float:
        return self.tokens if self.is_counted else self.tokens * per_chunk

    def _may_keep(self, piece: str) -> bool:
        self._kept_chars += len(piece)
        return self._kept_chars <= MAX_KEPT_CHARS


def _most_distinct(times_s: list[float], most: int) -> list[float]:
    """A piece that was split between packets can seem to come twice, at nearly the same time."""
    while len(times_s) > most:
        earlier = min(range(len(times_s) - 1), key=lambda n: times_s[n + 1] - times_s[n])
        times_s = times_s[:earlier] + times_s[earlier + 1 :]
    return times_s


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
