"""OpenAI's embeddings. The reply comes whole, and holds no tokens."""

import re
from typing import Any

import msgspec

from telemetry.wire.api import Api, Prompt, text_of
from telemetry.wire.http_reply import Count, HttpReply, error_message

_EMPTY_VECTORS = (b"", b"[]", b'""', b"null")
_NOT_JSON_NUMBERS = re.compile(rb"(?<=[\[,])\s*-?(?:NaN|nan|Infinity)")


class _Vector(msgspec.Struct, gc=False):
    embedding: msgspec.Raw = msgspec.field(default_factory=msgspec.Raw)  # thousands of numbers, best left as text


class _Usage(msgspec.Struct, gc=False):
    prompt_tokens: Count | None = None


class _Body(msgspec.Struct, gc=False):
    data: list[_Vector] | None = None
    usage: _Usage | None = None
    model: Any = None
    error: Any = None
    message: Any = None  # vLLM 0.9 puts its errors at the top level


_decode_json = msgspec.json.Decoder(_Body).decode


def _decode(data: bytes) -> _Body:
    """Python's servers write NaN as it is, which is no JSON."""
    try:
        return _decode_json(data)
    except ValueError:
        return _decode_json(_NOT_JSON_NUMBERS.sub(b"null", data))


class EmbeddingsReply(HttpReply):
    __slots__ = ()

    def take_event(self, data: bytes, at_s: float) -> None:
        if (body := self.decoded(_decode, data, at_s)) is None:
            return
        if body.error or (body.message and not body.data):
            self.error = error_message(data)
        elif body.data and all(bytes(memoryview(vector.embedding)[:5]) not in _EMPTY_VECTORS for vector in body.data):
            self.vectors, self.named_model = [vector.embedding for vector in body.data], body.model
            self.take_no_tokens(at_s)
            self.finish("stop", at_s)
        self.count_prompt(body.usage.prompt_tokens if body.usage else None, None)


def _encode(prompt: Prompt) -> dict[str, Any]:
    return {"model": prompt.model, "input": "\n\n".join(map(text_of, prompt.messages))}


API = Api(
    name="embeddings",
    path="/v1/embeddings",
    encode=_encode,
    reply=EmbeddingsReply,
    prompt_fields=("input",),
    limit_fields=(),
    generates=False,
)
