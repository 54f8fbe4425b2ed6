"""OpenAI's chat completions, as vLLM, llama.cpp and the gateways in front of them speak it."""

import json
from typing import Any, Literal

import msgspec

from telemetry.records import Request
from telemetry.wire.api import Api, Prompt
from telemetry.wire.http_reply import Count, HttpReply, error_message


class _Function(msgspec.Struct, gc=False):
    name: str | None = None
    arguments: str | dict[str, Any] | None = None


class _CallDelta(msgspec.Struct, gc=False):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None


class _Part(msgspec.Struct, gc=False):
    text: str | None = None
    thinking: "str | list[_Part] | None" = None


class _Delta(msgspec.Struct, gc=False):
    content: str | list[_Part] | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    reasoning_details: Any = None  # OpenRouter's and MiniMax's
    refusal: str | None = None
    tool_calls: list[_CallDelta] | None = None


class _Choice(msgspec.Struct, gc=False):
    delta: _Delta | None = None
    message: _Delta | None = None
    text: str | None = None  # plain completions have this in place of both
    finish_reason: str | None = None


class _Details(msgspec.Struct, gc=False):
    cached_tokens: Count | None = None
    reasoning_tokens: Count | None = None


class _Usage(msgspec.Struct, gc=False):
    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None
    total_tokens: Count | None = None
    reasoning_tokens: Count | None = None
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None


class _Timings(msgspec.Struct, gc=False):
    """llama.cpp's counts, sent even when usage is not."""

    cache_n: Count | None = None
    prompt_n: Count | None = None
    predicted_n: Count | None = None
    prompt_ms: Any = None
    predicted_ms: Any = None
    draft_n: Any = None
    draft_n_accepted: Any = None


class _Chunk(msgspec.Struct, gc=False):
    id: Any = None
    model: Any = None
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    timings: _Timings | None = None
    metrics: Any = None  # vLLM's, with --enable-per-request-metrics
    error: Any = None
    message: Any = None  # vLLM 0.9 puts its errors at the top level


# These decode only a chunk that does no more than carry the text on.


class _TextDelta(msgspec.Struct, gc=False, frozen=True):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    refusal: None = None
    tool_calls: tuple[()] | None = None


class _TextChoice(msgspec.Struct, gc=False):
    delta: _TextDelta = _TextDelta()
    text: str | None = None
    finish_reason: None = None


class _PlainChunk(msgspec.Struct, gc=False, kw_only=True):
    usage: _Usage | None = None
    timings: None = None
    metrics: None = None
    error: None = None


class _TextChunk(_PlainChunk):
    choices: tuple[_TextChoice]


# And these, one that does no more than carry a tool call's arguments on.


class _Arguments(msgspec.Struct, gc=False):
    arguments: str
    name: None = None


class _CallPiece(msgspec.Struct, gc=False):
    function: _Arguments
    index: int | None = None
    id: None = None


class _PieceDelta(msgspec.Struct, gc=False):
    tool_calls: tuple[_CallPiece]
    content: Literal[""] | None = None
    reasoning: None = None
    reasoning_content: None = None
    reasoning_details: None = None
    refusal: None = None


class _PieceChoice(msgspec.Struct, gc=False):
    delta: _PieceDelta
    finish_reason: None = None


class _PieceChunk(_PlainChunk):
    choices: tuple[_PieceChoice]


_decode = msgspec.json.Decoder(_Chunk).decode
_decode_text_chunks = msgspec.json.Decoder(list[_TextChunk]).decode
_decode_piece_chunks = msgspec.json.Decoder(list[_PieceChunk]).decode


def _detailed_reasoning(details: object) -> str:
    parts = [part for part in details if isinstance(part, dict)] if isinstance(details, list) else []
    return "".join(text for part in parts if isinstance(text := part.get("text") or part.get("summary"), str))


def _text_in(parts: str | list[_Part] | None) -> str:
    if isinstance(parts, list):
        return "".join(part.text or "" for part in parts)
    return parts or ""


class ChatReply(HttpReply):
    __slots__ = ("_call_keys", "_may_be_loading_notice")

    def __init__(self, record: Request, sent_s: float, keep_text: bool = False) -> None:
        super().__init__(record, sent_s, keep_text)
        self._call_keys: dict[int | None, int] = {}  # the call that each index now stands for
        self._may_be_loading_notice = True

    def take_event(self, data: bytes, at_s: float) -> None:
        try:
            chunk = _decode(data)
        except (ValueError, RecursionError):
            if (mended := self.mended(_decode, data, at_s)) is None:
                return
            chunk = mended
        if chunk.choices:
            choice = chunk.choices[0]
            delta = choice.delta or choice.message or _Delta(choice.text)
            if self._may_be_loading_notice:
                self.named_model = chunk.model
                self._drop_loading_notice(chunk, choice, delta)
            if (text := delta.content) and isinstance(text, str) and not delta.tool_calls:  # nearly every event
                self.take_output(at_s, text)
                if self.text is not None:
                    self.keep_text(text)
            else:
                self._take_any(delta, at_s)
            if choice.finish_reason:
                self.finish(choice.finish_reason, at_s)
        if chunk.error or (chunk.message and not chunk.choices):
            self.error = error_message(data)
        if timings := chunk.timings:
            self.take_servers_times(prefill_ms=timings.prompt_ms, decode_ms=timings.predicted_ms)
            self.count_drafts(timings.draft_n, timings.draft_n_accepted)
        elif isinstance(chunk.metrics, dict):
            self._take_metrics(chunk.metrics)
        if chunk.usage:
            self._take_usage(chunk.usage, at_s)
        elif timings and not self.is_counted:
            self.count_prompt((timings.prompt_n or 0) + (timings.cache_n or 0), timings.cache_n)
            self.count_tokens(timings.predicted_n, at_s)

    def _take_metrics(self, metrics: dict[str, Any]) -> None:
        self.take_servers_times(
            queue_ms=metrics.get("queue_time_ms"),
            prefill_ms=metrics.get("time_to_first_token_ms"),  # which starts after the queue
            decode_ms=metrics.get("generation_time_ms"),
        )
        if isinstance(drafts := metrics.get("speculative_decoding"), dict):
            self.count_drafts(drafts.get("num_draft_tokens"), drafts.get("num_accepted_draft_tokens"))

    def take_text_events(self, array: bytes, count: int, arrivals_s: list[float]) -> bool:
        if self.calls:
            return self._take_call_events(array, count, arrivals_s)
        try:
            chunks = _decode_text_chunks(array)
        except (ValueError, RecursionError):
            return False
        if len(chunks) != count or self._may_be_loading_notice:
            return False
        texts = [text for chunk in chunks if (text := chunk.choices[0].delta.content or chunk.choices[0].text)]
        if is_reasoning := not texts:
            deltas = (chunk.choices[0].delta for chunk in chunks)
            texts = [text for delta in deltas if (text := delta.reasoning or delta.reasoning_content)]
        if len(texts) < count:
            return False
        self.take_outputs(arrivals_s, texts)
        if is_reasoning:
            self.shows_reasoning = True
            self.keep_reasoning("".join(texts))
        elif self.text is not None:
            self.keep_text("".join(texts))
        if usage := chunks[-1].usage:
            self._take_usage(usage, arrivals_s[-1])
        return True

    def _take_call_events(self, array: bytes, count: int, arrivals_s: list[float]) -> bool:
        """Pieces of one call that has already begun."""
        try:
            chunks = _decode_piece_chunks(array)
        except (ValueError, RecursionError):
            return False
        calls = [chunk.choices[0].delta.tool_calls[0] for chunk in chunks]
        pieces = [piece for call in calls if (piece := call.function.arguments) and call.index == calls[0].index]
        if not len(pieces) == len(calls) == count or (key := self._call_keys.get(calls[0].index)) is None:
            return False
        self._call_keys[None] = key
        self.take_outputs(arrivals_s, pieces)
        self.add_to_call(key, None, None, "".join(pieces), arrivals_s[-1])
        if usage := chunks[-1].usage:
            self._take_usage(usage, arrivals_s[-1])
        return True

    def _drop_loading_notice(self, chunk: _Chunk, choice: _Choice, delta: _Delta) -> None:
        """A proxy may report a model's loading as reasoning. Unlike the model's own chunks, those have no id."""
        if chunk.id and not choice.finish_reason:
            self.forget_output()
        self._may_be_loading_notice = not (chunk.id or delta.content or delta.tool_calls)

    def _take_any(self, delta: _Delta, at_s: float) -> None:
        text = _text_in(delta.content) or delta.refusal or ""
        reasoning = delta.reasoning or delta.reasoning_content or _detailed_reasoning(delta.reasoning_details)
        if isinstance(delta.content, list):
            reasoning += "".join(_text_in(part.thinking) for part in delta.content)
        self.shows_reasoning |= bool(reasoning)
        self.keep_text(text)
        self.keep_reasoning(reasoning)
        calls = "".join(self._take_call(call, at_s) for call in delta.tool_calls or ())
        if text or reasoning or delta.tool_calls:
            self.take_output(at_s, reasoning + text + calls)
        else:
            self.take_blank(at_s)

    def _take_call(self, delta: _CallDelta, at_s: float) -> str:
        """Returns its text. Some servers give no index, or the same one to every call, so a new id begins one too."""
        function = delta.function or _Function()
        key = self._call_keys.get(delta.index)
        earlier = None if key is None else self.calls.get(key)
        if key is None or (earlier and function.name and delta.id and earlier.id and delta.id != earlier.id):
            key = len(self.calls)
        self._call_keys[delta.index] = self._call_keys[None] = key
        piece = json.dumps(function.arguments) if isinstance(function.arguments, dict) else function.arguments
        self.add_to_call(key, delta.id, function.name, piece, at_s)
        return f"{function.name or ''}{piece or ''}"

    def _take_usage(self, usage: _Usage, at_s: float) -> None:
        prompt, output, details = usage.prompt_tokens, usage.completion_tokens, usage.completion_tokens_details
        self.count_prompt(prompt, usage.prompt_tokens_details.cached_tokens if usage.prompt_tokens_details else None)
        if output is not None and (reasoning := (details and details.reasoning_tokens) or usage.reasoning_tokens):
            self.reasoning_tokens = reasoning
            # Some servers leave the reasoning out of `completion_tokens`.
            if reasoning > output or usage.total_tokens == (prompt or 0) + output + reasoning:
                output += reasoning
        self.count_tokens(output, at_s)


def common_fields(prompt: Prompt) -> dict[str, Any]:
    """Those that plain completions have too."""
    usage = {"include_usage": True} | ({"continuous_usage_stats": True} if prompt.running_usage else {})
    return {
        "model": prompt.model,
        "stream": prompt.stream,
        "stream_options": usage if prompt.stream else None,
        "max_tokens": prompt.max_tokens,
        "ignore_eos": prompt.ignore_eos,
    }


def _encode(prompt: Prompt) -> dict[str, Any]:
    return common_fields(prompt) | {"messages": prompt.messages, "tools": prompt.tools}


API = Api(
    name="chat",
    path="/v1/chat/completions",
    encode=_encode,
    reply=ChatReply,
    prompt_fields=("tools", "messages"),
    limit_fields=("max_tokens", "max_completion_tokens"),
    supports_tools=True,
    has_chat_template=True,
)
