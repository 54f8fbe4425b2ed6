"""OpenAI's Responses, as vLLM and llama.cpp speak it. Each request carries the whole history."""

import math
from collections.abc import Iterator
from typing import Any

import msgspec

from telemetry.records import Request
from telemetry.wire.api import Api, Message, Prompt, text_of
from telemetry.wire.http_reply import Count, HttpReply, error_message

_ENDINGS = ("response.completed", "response.incomplete", "response.failed", "response.done")
_CALLS = ("function_call", "custom_tool_call")
_CALL_DELTAS = ("response.function_call_arguments.delta", "response.custom_tool_call_input.delta")
# A summary with more chunks than this share of the reasoning's tokens is the reasoning itself.
_LONGEST_SUMMARY_SHARE = 0.7


class _Part(msgspec.Struct, gc=False):
    text: str | None = None
    refusal: str | None = None


class _Item(msgspec.Struct, gc=False):
    type: str | None = None
    id: str | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: Any = None
    input: Any = None
    content: list[_Part] | str | None = None
    summary: list[_Part] | None = None


class _Details(msgspec.Struct, gc=False):
    cached_tokens: Count | None = None
    reasoning_tokens: Count | None = None
    reason: str | None = None


class _Usage(msgspec.Struct, gc=False):
    input_tokens: Count | None = None
    output_tokens: Count | None = None
    input_tokens_details: _Details | None = None
    output_tokens_details: _Details | None = None


class _Response(msgspec.Struct, gc=False):
    model: Any = None
    status: str | int | None = None
    incomplete_details: _Details | None = None
    output: list[_Item] | None = None
    usage: _Usage | None = None
    error: Any = None


class _Event(_Response, gc=False):
    """A whole reply is a bare response, with no `type`."""

    type: str = ""
    delta: Any = None
    item_id: str | None = None
    item: _Item | None = None
    response: _Response | None = None


_decode = msgspec.json.Decoder(_Event).decode


class ResponsesReply(HttpReply):
    __slots__ = ("_summary_chunks",)

    def __init__(self, record: Request, sent_s: float, keep_text: bool = False) -> None:
        super().__init__(record, sent_s, keep_text)
        self._summary_chunks = 0

    def take_event(self, data: bytes, at_s: float) -> None:
        if (event := self.decoded(_decode, data, at_s)) is None:
            return
        if isinstance(event.delta, str):
            self._take_delta(event, event.delta, at_s)
        elif event.type == "error" or (event.error and not event.status):
            self.error = error_message(data)
        elif event.item and event.item.type in _CALLS:
            self._take_call(event.item, at_s)
        elif event.type in _ENDINGS:
            self._take_ending(event.response or _Response(), event.type.removeprefix("response."), at_s)
        elif not event.type and event.status:
            self._take_ending(event, "completed", at_s)

    def _take_delta(self, event: _Event, text: str, at_s: float) -> None:
        if not text:
            return self.take_blank(at_s)
        self.take_output(at_s, text)
        if event.type == "response.output_text.delta":
            self.keep_text(text)
        elif event.type == "response.reasoning_text.delta":
            self.shows_reasoning = True
            self.keep_reasoning(text)
        elif event.type == "response.reasoning_summary_text.delta":
            self._summary_chunks += 1
        elif event.type in _CALL_DELTAS:
            key = event.item_id if event.item_id in self.calls else next(reversed(self.calls), None)
            self.add_to_call(key or "", None, None, text, at_s)
        return None

    def _take_call(self, item: _Item, at_s: float) -> None:
        """It comes when the call begins and again at its end, whether or not its arguments came between."""
        key = item.id or item.call_id or ""
        known = self.calls.get(key)
        arguments = None if known and known.pieces else item.arguments or item.input
        piece = arguments if isinstance(arguments, str) or not arguments else msgspec.json.encode(arguments).decode()
        if piece or not known:
            self.add_to_call(key, item.call_id, item.name, piece or None, at_s)
            new_name = None if known else item.name
            self.take_output(at_s, f"{new_name or ''}{piece or ''}")

    def _take_items(self, items: list[_Item], at_s: float) -> None:
        for item in items:
            parts = [_Part(item.content)] if isinstance(item.content, str) else item.content or item.summary or []
            if item.type in _CALLS:
                self._take_call(item, at_s)
            elif text := "".join(part.text or part.refusal or "" for part in parts):
                self.take_output(at_s, text)
                if item.type == "message":
                    self.keep_text(text)
                else:
                    self.keep_reasoning(text)

    def _take_ending(self, response: _Response, ending: str, at_s: float) -> None:
        """The response's status decides: vLLM calls the event `completed` even when the reply was cut off."""
        status, usage = response.status or ending, response.usage or _Usage()
        self.named_model = response.model
        if not self.chunks:
            self._take_items(response.output or [], at_s)
        if response.error or "failed" in (status, ending) or status == "cancelled":
            said = error_message(msgspec.json.encode(response.error)) if response.error else None
            self.error = said or f"the server ended the response as {status}"
        why = (response.incomplete_details and response.incomplete_details.reason) or "max_output_tokens"
        if status == "incomplete":
            self.finish("length" if why == "max_output_tokens" else why, at_s)
        else:
            self.finish("tool_calls" if self.calls else "stop", at_s)
        self.count_prompt(usage.input_tokens, (usage.input_tokens_details or _Details()).cached_tokens)
        self.reasoning_tokens = (usage.output_tokens_details or _Details()).reasoning_tokens or 0
        # LiteLLM and SGLang send the reasoning itself as its summary.
        self.shows_reasoning |= self._summary_chunks > _LONGEST_SUMMARY_SHARE * self.reasoning_tokens
        self.count_tokens(usage.output_tokens, at_s)
        self.done_s = at_s
        self.check_limit()

    def check_limit(self) -> None:
        """llama.cpp always says `completed`."""
        if self.record.finish_reason and self.tokens >= (self.record.asked_output_tokens or math.inf):
            self.record.finish_reason = "length"


def _items(message: Message) -> Iterator[dict[str, Any]]:
    text = text_of(message)
    if message["role"] == "tool":
        yield {"type": "function_call_output", "call_id": message["tool_call_id"], "output": text}
    elif message["role"] != "assistant":
        yield {"role": message["role"], "content": text}
    elif text:  # llama.cpp refuses the short form here
        yield {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}
    for call in message.get("tool_calls") or ():
        yield {"type": "function_call", "call_id": call["id"], **call["function"]}


def _encode(prompt: Prompt) -> dict[str, Any]:
    return {
        "model": prompt.model,
        "stream": prompt.stream,
        "store": False,
        "max_output_tokens": prompt.max_tokens,
        "ignore_eos": prompt.ignore_eos,
        "input": [item for message in prompt.messages for item in _items(message)],
        "tools": [{"type": "function", **tool["function"]} for tool in prompt.tools or ()] or None,
    }


API = Api(
    name="responses",
    path="/v1/responses",
    encode=_encode,
    reply=ResponsesReply,
    prompt_fields=("tools", "instructions", "input"),
    limit_fields=("max_output_tokens",),
    supports_tools=True,
    has_chat_template=True,
)
