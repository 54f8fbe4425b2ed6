"""How the simulated server speaks each API. A request is turned into a chat's, and a script into that API's reply."""

import abc
import json
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from loadgen.sim.model import Script, render
from perfmodel.scheduler.base import Job
from telemetry.wire.api import Message, text_of

MODEL = "simulated-gb10"
DEFAULT_LIMIT_TOKENS = 250
Json = dict[str, Any]


@dataclass
class Dialect(abc.ABC):
    """One reply. `body` is its request as it came."""

    path: ClassVar[str]
    body: Json
    name: str
    job: Job
    script: Script

    @staticmethod
    def as_chat(body: Json) -> Json:
        return body

    @staticmethod
    def prompt(chat: Json) -> str:
        return render(chat["messages"], chat.get("tools"))

    @abc.abstractmethod
    def whole(self) -> Json: ...

    def opening(self) -> Iterator[Json]:
        """Sent at once, before the request has had its turn."""
        yield from ()

    def events(self, start: int, end: int) -> Iterator[Json]:
        """The events that carry its tokens from `start` up to `end`."""
        yield from ()

    def closing(self) -> Iterator[Json | str]:
        yield from ()

    @property
    def cached_tokens(self) -> int:
        return self.job.cached_tokens

    def calls(self) -> list[Json]:
        return list(self.script.whole().get("tool_calls") or ())


def frame(event: Json | str) -> str:
    """One server-sent event. An object with a type is named after it."""
    if isinstance(event, str):
        return f"data: {event}\n\n"
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n"


class Chat(Dialect):
    path = "/v1/chat/completions"
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def _usage(self, tokens: int) -> Json:
        prompt = self.job.ask.prompt_tokens
        counts = {"prompt_tokens": prompt, "completion_tokens": tokens, "total_tokens": prompt + tokens}
        return {"usage": counts | {"prompt_tokens_details": {"cached_tokens": self.cached_tokens}}}

    def _envelope(self, kind: str, choice: Json | None, tokens: int) -> Json:
        finish = self.script.finish_reason if tokens == self.job.ask.output_tokens else None
        choices = [] if choice is None else [{"index": 0, **choice, "finish_reason": finish}]
        head = {"id": f"chatcmpl-{self.name}", "object": kind, "created": int(time.time()), "model": MODEL}
        return head | {"choices": choices}

    def _choice(self, key: str, message: Json) -> Json:
        return {key: message}

    def _chunk(self, delta: Json, tokens: int) -> Json:
        is_counted = (self.body.get("stream_options") or {}).get("continuous_usage_stats")
        chunk = self._envelope(self.chunk_object, self._choice("delta", delta), tokens)
        return chunk | self._usage(tokens) if is_counted else chunk

    def whole(self) -> Json:
        tokens, choice = self.job.ask.output_tokens, self._choice("message", self.script.whole())
        return self._envelope(self.whole_object, choice, tokens) | self._usage(tokens)

    def events(self, start: int, end: int) -> Iterator[Json]:
        if not start:
            yield self._chunk({"role": "assistant", "content": ""}, 0)
        yield self._chunk(self.script.delta(start, end), end)

    def closing(self) -> Iterator[Json | str]:
        if (self.body.get("stream_options") or {}).get("include_usage"):
            yield self._envelope(self.chunk_object, None, 0) | self._usage(self.job.ask.output_tokens)
        yield "[DONE]"


class Completions(Chat):
    path = "/v1/completions"
    whole_object = chunk_object = "text_completion"

    @staticmethod
    def as_chat(body: Json) -> Json:
        return body | {"messages": [{"role": "user", "content": "".join(body["prompt"])}]}

    @staticmethod
    def prompt(chat: Json) -> str:
        return text_of(chat["messages"][0])

    def _choice(self, key: str, message: Json) -> Json:
        return {"text": message["content"]}


class Embeddings(Completions):
    path = "/v1/embeddings"

    @staticmethod
    def as_chat(body: Json) -> Json:
        return Completions.as_chat({"prompt": body["input"], "max_tokens": 1})

    def whole(self) -> Json:
        count = 1 if isinstance(self.body["input"], str) else len(self.body["input"])
        tokens = self.job.ask.prompt_tokens
        data = [{"index": index, "object": "embedding", "embedding": [0.6, 0.8]} for index in range(count)]
        return {
            "object": "list",
            "model": MODEL,
            "data": data,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }


def _called(name: str, arguments: str) -> Message:
    return {"role": "assistant", "tool_calls": [{"name": name, "arguments": arguments}]}


def _joined(messages: list[Message]) -> list[Message]:
    """Parallel calls are one turn."""
    turns: list[Message] = []
    for message in messages:
        if turns and message.get("tool_calls") and turns[-1]["role"] == "assistant":
            turns[-1]["tool_calls"] = [*turns[-1].get("tool_calls", ()), *message["tool_calls"]]
        else:
            turns.append(message)
    return turns


class Messages(Dialect):
    """Like vLLM's, it has no way to force a reply's length."""

    path = "/v1/messages"
    _STOP_REASONS: ClassVar = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}

    @staticmethod
    def as_chat(body: Json) -> Json:
        messages = [{"role": "system", "content": body["system"]}] if body.get("system") else []
        for message in body["messages"]:
            content = message["content"]
            blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
            for block in blocks:
                if block["type"] == "tool_use":
                    messages.append(_called(block["name"], json.dumps(block["input"])))
                else:
                    role = "tool" if block["type"] == "tool_result" else message["role"]
                    messages.append({"role": role, "content": block.get("text") or block.get("content")})
        tools = [{"function": {**tool, "parameters": tool["input_schema"]}} for tool in body.get("tools") or ()]
        for tool in tools:
            del tool["function"]["input_schema"]
        return {"messages": _joined(messages), "tools": tools, "max_tokens": body["max_tokens"]}

    def _message(self, content: list[Json], tokens: int) -> Json:
        uncached = self.job.ask.prompt_tokens - self.cached_tokens
        usage = {"input_tokens": uncached, "cache_read_input_tokens": self.cached_tokens, "output_tokens": tokens}
        head = {"id": f"msg_{self.name}", "type": "message", "role": "assistant", "model": MODEL}
        return head | {"content": content, "usage": usage}

    def whole(self) -> Json:
        blocks = [_tool_use(call, _object_in(call["function"]["arguments"])) for call in self.calls()]
        blocks = blocks or [{"type": "text", "text": self.script.whole()["content"]}]
        message = self._message(blocks, len(self.script.pieces))
        return message | {"stop_reason": self._STOP_REASONS[self.script.finish_reason]}

    def events(self, start: int, end: int) -> Iterator[Json]:
        delta = self.script.delta(start, end)
        if not start:
            yield {"type": "message_start", "message": self._message([], 0)}
        if text := delta["content"]:
            if not start:
                yield {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}}
            yield {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": text}}
        for call in delta.get("tool_calls", ()):
            if "id" in call:
                yield {"type": "content_block_start", "index": call["index"], "content_block": _tool_use(call, {})}
            else:
                piece = {"type": "input_json_delta", "partial_json": call["function"]["arguments"]}
                yield {"type": "content_block_delta", "index": call["index"], "delta": piece}

    def closing(self) -> Iterator[Json | str]:
        whole = self.whole()
        yield from ({"type": "content_block_stop", "index": index} for index in range(len(whole["content"])))
        yield {"type": "message_delta", "delta": {"stop_reason": whole["stop_reason"]}, "usage": whole["usage"]}
        yield {"type": "message_stop"}


def _tool_use(call: Json, arguments: Json) -> Json:
    return {"type": "tool_use", "id": call["id"], "name": call["function"]["name"], "input": arguments}


def _object_in(arguments: str) -> Json:
    try:
        return dict(json.loads(arguments))
    except ValueError:  # the limit cut it off
        return {}


class Responses(Dialect):
    path = "/v1/responses"

    @staticmethod
    def as_chat(body: Json) -> Json:
        messages = [{"role": "system", "content": body["instructions"]}] if body.get("instructions") else []
        items = [{"role": "user", "content": body["input"]}] if isinstance(body["input"], str) else body["input"]
        for item in items:
            if item.get("type") == "function_call":
                messages.append(_called(item["name"], item["arguments"]))
            else:
                messages.append(
                    {"role": item.get("role", "tool"), "content": item.get("content") or item.get("output")}
                )
        tools = [{"function": tool} for tool in body.get("tools") or ()]
        return body | {"messages": _joined(messages), "tools": tools, "max_tokens": body.get("max_output_tokens")}

    def _response(self, status: str, output: list[Json]) -> Json:
        head = {"id": f"resp_{self.name}", "object": "response", "created_at": int(time.time()), "model": MODEL}
        return head | {"status": status, "output": output}

    def _call_item(self, call: Json, arguments: str) -> Json:
        names = {"id": f"fc_{self.name}_{call['index']}", "call_id": call["id"], "name": call["function"]["name"]}
        return {"type": "function_call", **names, "arguments": arguments}

    def _text_item(self, parts: list[Json]) -> Json:
        return {"type": "message", "id": f"msg_{self.name}", "role": "assistant", "content": parts}

    def whole(self) -> Json:
        items = [self._call_item(call, call["function"]["arguments"]) for call in self.calls()]
        items = items or [self._text_item([{"type": "output_text", "text": self.script.whole()["content"]}])]
        prompt, output = self.job.ask.prompt_tokens, len(self.script.pieces)
        is_cut = self.script.finish_reason == "length"
        usage = {"input_tokens": prompt, "output_tokens": output, "total_tokens": prompt + output}
        return self._response("incomplete" if is_cut else "completed", items) | {
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "usage": usage | {"input_tokens_details": {"cached_tokens": self.cached_tokens}},
        }

    def opening(self) -> Iterator[Json]:
        for step in ("created", "in_progress"):
            yield {"type": f"response.{step}", "response": self._response("in_progress", [])}

    def events(self, start: int, end: int) -> Iterator[Json]:
        delta = self.script.delta(start, end)
        place = {"item_id": f"msg_{self.name}", "output_index": 0, "content_index": 0}
        if text := delta["content"]:
            if not start:
                yield {"type": "response.output_item.added", "output_index": 0, "item": self._text_item([])}
                yield {"type": "response.content_part.added", **place, "part": {"type": "output_text", "text": ""}}
            yield {"type": "response.output_text.delta", **place, "delta": text}
        for call in delta.get("tool_calls", ()):
            place = {"item_id": f"fc_{self.name}_{call['index']}", "output_index": call["index"]}
            if "id" in call:
                yield {
                    "type": "response.output_item.added",
                    "output_index": call["index"],
                    "item": self._call_item(call, ""),
                }
            else:
                yield {
                    "type": "response.function_call_arguments.delta",
                    **place,
                    "delta": call["function"]["arguments"],
                }

    def closing(self) -> Iterator[Json | str]:
        whole = self.whole()
        for index, item in enumerate(whole["output"]):
            yield {"type": "response.output_item.done", "output_index": index, "item": item}
        yield {"type": "response.completed", "response": whole}


DIALECTS: tuple[type[Dialect], ...] = (Chat, Completions, Messages, Responses, Embeddings)
