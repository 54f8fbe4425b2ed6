"""What one HTTP API must say of itself. Each is a file in `apis/`."""

import functools
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec

from telemetry.wire.http_reply import HttpReply

Message = dict[str, Any]


class Prompt(msgspec.Struct, kw_only=True):
    """What a scenario asks for, whatever the API. Messages and tools are written as for OpenAI's chat."""

    model: str | None
    messages: list[Message]
    max_tokens: int | None = None
    tools: list[dict[str, Any]] | None = None
    stream: bool = True
    ignore_eos: bool | None = None  # go on to `max_tokens`, where the server can
    running_usage: bool = False  # the server can put its count of tokens in every event


def text_of(message: Message) -> str:
    """Its content is text, or a list of parts."""
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def bearer_token(key: str) -> dict[str, str]:
    return {"Authorization": f"Bearer {key}"}


@dataclass(frozen=True, kw_only=True)
class Api:
    name: str  # for --api. It is also the `kind` of its recorded requests
    path: str
    encode: Callable[[Prompt], dict[str, Any]]  # the request's body. A field that is None is left out
    reply: type[HttpReply]  # decodes its events
    prompt_fields: tuple[str, ...] = ()  # where a body holds the prompt, in the order that a model reads it
    limit_fields: tuple[str, ...] = ("max_tokens",)  # and the reply's length. A second is tried if the first is refused
    add_fields: Callable[[dict[str, Any], dict[str, Any]], dict[str, Any]] = operator.or_  # to a body
    key_headers: Callable[[str], dict[str, str]] = bearer_token
    headers: Mapping[str, str] = field(default_factory=dict)
    generates: bool = True  # so it can stream, and hold a conversation
    supports_tools: bool = False
    has_chat_template: bool = False  # so the server's /tokenize can count its messages before a run

    def body(self, prompt: Prompt, *extras: dict[str, Any]) -> dict[str, Any]:
        """A null among the extra fields removes that field."""
        merged = functools.reduce(self.add_fields, extras, self.encode(prompt))
        return {key: value for key, value in merged.items() if value is not None}

    def limits_in(self, body: dict[str, Any]) -> list[object]:
        """A dot in a field's name leads into an object."""

        def step(value: Any, name: str) -> Any:
            return value.get(name) if isinstance(value, dict) else None

        return [functools.reduce(step, name.split("."), body) for name in self.limit_fields]

    @property
    def is_versioned(self) -> bool:
        return self.path.startswith("/v1/")

    @property
    def ending(self) -> str:
        """Some gateways have something other than /v1 before this."""
        return self.path.removeprefix("/v1")
