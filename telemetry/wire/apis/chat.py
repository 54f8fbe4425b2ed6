"""OpenAI's chat completions, as vLLM and llama.cpp speak them."""

import json
from typing import Annotated, Any

import msgspec

from telemetry.wire.api import Api, Prompt
from telemetry.wire.http_reply import HttpReply, error_message

_MAX_FINISH_CHARS = 40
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


class ChatReply(HttpReply):
    __slots__ = ()

    def take_event(self, data: bytes, at_s: float) -> None:
        try:
            chunk = _decode(data)
        except (ValueError, RecursionError):
            if (mended := self._take_undecodable(data, at_s)) is None:
                return
            chunk = mended
        if chunk.choices:
            choice = chunk.choices[0]
            delta = choice.delta or choice.message or _Delta(choice.text)
            if delta.content or delta.tool_calls or delta.reasoning or delta.reasoning_content:
                self.output(at_s)
                if self.text is not None and delta.content:
                    self.keep_text(delta.content)
                if delta.tool_calls:
                    self._take_calls(delta.tool_calls, at_s)
            if choice.finish_reason:
                self.record.finish_reason = choice.finish_reason[:_MAX_FINISH_CHARS]
        if chunk.error or (chunk.message and not chunk.choices):
            self.error = error_message(data)
        if chunk.usage:
            usage, details = chunk.usage, chunk.usage.prompt_tokens_details
            self.count_tokens(usage.prompt_tokens, usage.completion_tokens, details.cached_tokens if details else None)
            if self.chunks == 1 and not self.record.finish_reason:
                self.first_chunk_tokens = self.tokens
        elif (timings := chunk.timings) and not self.is_counted:
            prompt = None if timings.prompt_n is None else timings.prompt_n + (timings.cache_n or 0)
            self.count_tokens(prompt, timings.predicted_n, timings.cache_n)

    def _take_undecodable(self, data: bytes, at_s: float) -> _Chunk | None:
        if data.strip() == b"[DONE]":
            self.done_s = at_s
        elif data.strip():
            try:  # a token may end inside a character, which is bad UTF-8 but no failure
                text = json.dumps(json.loads(data.decode(errors="replace")), ensure_ascii=False)
                return _decode(text.encode(errors="replace"))
            except (ValueError, RecursionError):
                self.error = self.error or "the server sent an event that is not a chat completion chunk"
        return None

    def _take_calls(self, deltas: list[_CallDelta], at_s: float) -> None:
        for delta in deltas:
            # Without an index, an id starts a new call, and anything else goes on with the last.
            index = delta.index if delta.index is not None else len(self.calls) - (not delta.id and bool(self.calls))
            function = delta.function or _Function()
            piece = json.dumps(function.arguments) if isinstance(function.arguments, dict) else function.arguments
            self.add_to_call(index, delta.id, function.name, piece, at_s)


def _encode(prompt: Prompt) -> dict[str, Any]:
    usage = {"include_usage": True} | ({"continuous_usage_stats": True} if prompt.running_usage else {})
    return {
        "model": prompt.model,
        "stream": True,
        "stream_options": usage,
        "messages": prompt.messages,
        "max_tokens": prompt.max_tokens,
        "tools": prompt.tools,
        "ignore_eos": prompt.ignore_eos,
    }


API = Api(
    name="chat",
    path="/v1/chat/completions",
    encode=_encode,
    reply=ChatReply,
    supports_tools=True,
    has_chat_template=True,
    also_reads=("/completions",),
)
