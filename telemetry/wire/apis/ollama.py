"""Ollama's own chat and generate. A stream is one JSON object on each line, and the last has the server's times."""

import json
from typing import Any

import msgspec

from telemetry.records import Request
from telemetry.wire.api import Api, Message, Prompt, text_of
from telemetry.wire.apis.completions import as_one_text
from telemetry.wire.http_reply import MAX_REPLY_BYTES, Count, HttpReply, error_message
from telemetry.wire.sse import MAX_EVENT_BYTES

_OPTIONS = ("temperature", "top_p", "top_k", "min_p", "seed", "stop", "presence_penalty", "frequency_penalty")
_ASKS_FOR_NO_TOKENS = ("load", "unload")  # as a `done_reason`
_NS_PER_MS = 1e6


class _Function(msgspec.Struct, gc=False):
    name: str | None = None
    arguments: Any = None


class _Call(msgspec.Struct, gc=False):
    id: str | None = None
    function: _Function | None = None


class _Message(msgspec.Struct, gc=False):
    content: str | None = None
    thinking: str | None = None
    tool_calls: list[_Call] | None = None


class _Event(msgspec.Struct, gc=False):
    model: Any = None
    message: _Message | None = None
    response: str | None = None  # generate has these two in place of a message
    thinking: str | None = None
    done: bool = False
    done_reason: str | None = None
    prompt_eval_count: Count | None = None
    eval_count: Count | None = None
    load_duration: float | None = None
    prompt_eval_duration: float | None = None
    eval_duration: float | None = None
    error: Any = None


_decode = msgspec.json.Decoder(_Event).decode


def _ms(duration_ns: float | None) -> float | None:
    return None if duration_ns is None else round(duration_ns / _NS_PER_MS, 3)


class OllamaReply(HttpReply):
    __slots__ = ("_line",)

    def __init__(self, record: Request, sent_s: float, keep_text: bool = False) -> None:
        super().__init__(record, sent_s, keep_text)
        self._line = bytearray()

    def feed(self, body: bytes, at_s: float) -> None:
        self._size_bytes += len(body)
        self._line += body
        # An error's page, or an object that is laid out over several lines, is read whole at the end.
        if self.record.http_status == 200 and b"\n" in body and self._line.startswith(b'{"'):
            *lines, self._line = self._line.split(b"\n")
            for line in lines:
                self.take_event(bytes(line), at_s)
        if self._size_bytes > MAX_REPLY_BYTES:
            self.overflow = f"the reply is over {MAX_REPLY_BYTES >> 20} MiB"
        elif self.chunks and len(self._line) > MAX_EVENT_BYTES:
            self.overflow = f"an event is over {MAX_EVENT_BYTES >> 20} MiB"

    def end(self, at_s: float, broken: str | None = None) -> None:
        if self.record.http_status != 200:
            self._whole_body = self._line
        elif self._line.lstrip().startswith(b"{") and not (broken or self.overflow):
            self.take_event(bytes(self._line), at_s)
        super().end(at_s, broken)

    def take_event(self, data: bytes, at_s: float) -> None:
        if (event := self.decoded(_decode, data, at_s)) is None:
            return
        if event.error:
            self.error = error_message(data)
            return
        if not self.chunks:
            self.record.streamed, self.named_model = not event.done, event.model
        message = event.message or _Message(event.response, event.thinking)
        text, reasoning = message.content or "", message.thinking or ""
        self.shows_reasoning |= bool(reasoning)
        self.keep_text(text)
        self.keep_reasoning(reasoning)
        if output := reasoning + text + "".join(self._take_call(call, at_s) for call in message.tool_calls or ()):
            self.take_output(at_s, output)
        if event.done:
            self._take_ending(event, at_s)

    def _take_call(self, call: _Call, at_s: float) -> str:
        """Returns its text. It comes whole."""
        function = call.function or _Function()
        arguments = json.dumps(function.arguments or {})
        self.add_to_call(len(self.calls), call.id, function.name, arguments, at_s)
        return f"{function.name or ''}{arguments}"

    def _take_ending(self, event: _Event, at_s: float) -> None:
        reason = event.done_reason or "stop"
        if reason in _ASKS_FOR_NO_TOKENS and not self.chunks:
            self.take_no_tokens(at_s)
        self.finish("tool_calls" if self.calls and reason == "stop" else reason, at_s)
        self.count_prompt(event.prompt_eval_count, None)
        self.count_tokens(event.eval_count, at_s)
        self.take_servers_times(
            load_ms=_ms(event.load_duration),
            prefill_ms=_ms(event.prompt_eval_duration),
            decode_ms=_ms(event.eval_duration),
        )
        self.done_s = at_s


def _as_sent(message: Message) -> Message:
    """Its content is only ever text, and a call's arguments are an object."""
    functions = [call["function"] for call in message.get("tool_calls") or ()]
    calls = [{"function": {"name": one["name"], "arguments": _object_in(one["arguments"])}} for one in functions]
    return {**message, "content": text_of(message)} | ({"tool_calls": calls} if calls else {})


def _object_in(arguments: object) -> object:
    return json.loads(arguments or "{}") if isinstance(arguments, str) else arguments


def _common_fields(prompt: Prompt) -> dict[str, Any]:
    options = {"num_predict": prompt.max_tokens} if prompt.max_tokens else {}
    return {"model": prompt.model, "stream": prompt.stream, "options": options}


def _encode_chat(prompt: Prompt) -> dict[str, Any]:
    return _common_fields(prompt) | {"messages": list(map(_as_sent, prompt.messages)), "tools": prompt.tools}


def _encode_generate(prompt: Prompt) -> dict[str, Any]:
    return _common_fields(prompt) | {"prompt": as_one_text(prompt)}


def _add_fields(body: dict[str, Any], fields: dict[str, Any]) -> dict[str, Any]:
    """Ollama passes over a sampling field that is not among the options. Those given join the reply's limit."""
    given = fields.get("options")
    options = body["options"] | {name: fields[name] for name in _OPTIONS if name in fields}
    options |= given if isinstance(given, dict) else {}
    rest = {name: value for name, value in fields.items() if name not in _OPTIONS}
    return body | rest | {"options": {name: value for name, value in options.items() if value is not None}}


CHAT = Api(
    name="ollama-chat",
    path="/api/chat",
    encode=_encode_chat,
    reply=OllamaReply,
    prompt_fields=("tools", "messages"),
    limit_fields=("options.num_predict",),
    add_fields=_add_fields,
    supports_tools=True,
)
GENERATE = Api(
    name="ollama-generate",
    path="/api/generate",
    encode=_encode_generate,
    reply=OllamaReply,
    prompt_fields=("system", "prompt"),
    limit_fields=("options.num_predict",),
    add_fields=_add_fields,
)
