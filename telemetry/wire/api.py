"""What one HTTP API must say of itself. Each is a file in `apis/`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec

from telemetry.wire.http_reply import HttpReply


class Prompt(msgspec.Struct, kw_only=True):
    """What a scenario asks for, whatever the API. Messages and tools are written as for OpenAI's chat."""

    model: str | None
    messages: list[dict[str, Any]]
    max_tokens: int | None = None
    tools: list[dict[str, Any]] | None = None
    ignore_eos: bool | None = None  # go on to `max_tokens`, where the server can
    running_usage: bool = False  # the server can put its count of tokens in every event


def bearer_token(key: str) -> dict[str, str]:
    return {"Authorization": f"Bearer {key}"}


@dataclass(frozen=True, kw_only=True)
class Api:
    name: str  # also the `kind` of its recorded requests
    path: str
    encode: Callable[[Prompt], dict[str, Any]]  # the request's body. A field that is None is left out
    reply: type[HttpReply]  # decodes its events
    key_headers: Callable[[str], dict[str, str]] = bearer_token
    supports_tools: bool = False
    has_chat_template: bool = False  # so the server's /tokenize can count its messages before a run
    also_reads: tuple[str, ...] = ()  # how other paths end whose replies the recorder may decode the same way
