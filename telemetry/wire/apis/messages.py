"""Anthropic's Messages, as vLLM and llama.cpp speak it. Blocks of a reply may overlap, so each goes by its index."""

import json
from typing import Any

import msgspec

from telemetry.wire.api import Api, Message, Prompt, bearer_token, text_of
from telemetry.wire.http_reply import Count, HttpReply, error_message

_REQUIRED_MAX_TOKENS = 1024  # where the caller gives none
_FINISH_REASONS = {"end_turn": "stop", "stop_sequence": "stop", "max_tokens": "length", "tool_use": "tool_calls"}


class _Usage(msgspec.Struct, gc=False):
    input_tokens: Count | None = None
    cache_read_input_tokens: Count | None = None
    cache_creation_input_tokens: Count | None = None
    output_tokens: Count | None = None


class _Block(msgspec.Struct, gc=False):
    """A block of the reply, or a piece of one."""

    type: str | None = None
    text: str | None = None
    thinking: str | None = None
    partial_json: str | None = None
    id: str | None = None
    name: str | None = None
    input: Any = None
    stop_reason: str | None = None


class _Start(msgspec.Struct, gc=False):
    model: Any = None
    usage: _Usage | None = None


class _Event(msgspec.Struct, gc=False):
    type: str | None = None
    index: int = 0
    delta: _Block | None = None
    content_block: _Block | None = None
    message: _Start | str | None = None  # text, in llama.cpp's bare error
    usage: _Usage | None = None
    error: Any = None
    # A whole reply
    model: Any = None
    content: list[_Block] | str | None = None
    stop_reason: str | None = None


_decode = msgspec.json.Decoder(_Event).decode


class MessagesReply(HttpReply):
    __slots__ = ()

    def take_event(self, data: bytes, at_s: float) -> None:
        if (event := self.decoded(_decode, data, at_s)) is None:
            return None
        if event.type == "content_block_delta" and event.delta:
            return self._take_block(event.index, event.delta, at_s)
        self.named_model = self.named_model or event.model or getattr(event.message, "model", None)
        if event.error or isinstance(event.message, str):
            self.error = error_message(data)
        elif event.content_block:
            self._take_block(event.index, event.content_block, at_s)
        elif event.message and event.message.usage:  # its count of the output is only a placeholder
            self._count_input(event.message.usage)
        elif event.type == "message_stop":
            self.done_s = at_s
        for index, block in enumerate(event.content if isinstance(event.content, list) else ()):
            self._take_block(index, block, at_s)
        if reason := event.stop_reason or (event.delta and event.delta.stop_reason):
            self.finish(_FINISH_REASONS.get(reason, reason), at_s)
        if event.usage:
            self._count_input(event.usage)
            self.count_tokens(event.usage.output_tokens, at_s)
        return None

    def _take_block(self, index: int, block: _Block, at_s: float) -> None:
        if block.text:
            self.take_output(at_s, block.text)
            self.keep_text(block.text)
        elif block.thinking:
            self.take_output(at_s, block.thinking)
            self.keep_reasoning(block.thinking)
        elif block.type == "tool_use" or (block.partial_json and index in self.calls):
            piece = json.dumps(block.input) if block.input else block.partial_json
            self.add_to_call(index, block.id, block.name, piece, at_s)
            self.take_output(at_s, f"{block.name or ''}{piece or ''}")
        elif block.type in ("text_delta", "thinking_delta"):
            self.take_blank(at_s)

    def _count_input(self, usage: _Usage) -> None:
        """`input_tokens` leaves out what was cached, so it cannot replace a count that knew of the cache."""
        cached = usage.cache_read_input_tokens
        if usage.input_tokens is not None and (cached is not None or not self.record.cached_tokens):
            self.count_prompt(usage.input_tokens + (cached or 0) + (usage.cache_creation_input_tokens or 0), cached)


def _blocks(message: Message) -> list[dict[str, Any]]:
    if message["role"] == "tool":
        return [{"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": text_of(message)}]
    content = message.get("content")
    blocks: list[dict[str, Any]] = []
    if isinstance(content, list):
        blocks += content
    elif content:
        blocks.append({"type": "text", "text": content})
    for call in message.get("tool_calls") or ():
        name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"] or "{}")
        blocks.append({"type": "tool_use", "id": call["id"], "name": name, "input": arguments})
    return blocks


def _encode(prompt: Prompt) -> dict[str, Any]:
    turns: list[Message] = []
    for message in (message for message in prompt.messages if message["role"] != "system"):
        role = "assistant" if message["role"] == "assistant" else "user"
        if turns and turns[-1]["role"] == role:  # the results of parallel calls go in one turn
            turns[-1]["content"] += _blocks(message)
        else:
            turns.append({"role": role, "content": _blocks(message)})
    functions = [tool["function"] for tool in prompt.tools or ()]
    tools = [
        {"name": f["name"], "description": f.get("description", ""), "input_schema": f.get("parameters", {})}
        for f in functions
    ]
    return {
        "model": prompt.model,
        "stream": prompt.stream,
        "max_tokens": prompt.max_tokens or _REQUIRED_MAX_TOKENS,
        "system": "\n\n".join(text_of(message) for message in prompt.messages if message["role"] == "system") or None,
        "messages": turns,
        "tools": tools or None,
    }


def _key_headers(key: str) -> dict[str, str]:
    """Gateways read the API's own header, and vLLM only a bearer token."""
    return {"x-api-key": key} | bearer_token(key)


API = Api(
    name="messages",
    path="/v1/messages",
    encode=_encode,
    reply=MessagesReply,
    prompt_fields=("tools", "system", "messages"),
    key_headers=_key_headers,
    headers={"anthropic-version": "2023-06-01"},
    supports_tools=True,
    has_chat_template=True,
)
