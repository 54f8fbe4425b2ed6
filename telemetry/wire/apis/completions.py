"""OpenAI's plain completions. Their events are chat's, with `text` in place of a delta."""

from typing import Any

from telemetry.wire.api import Api, Prompt, text_of
from telemetry.wire.apis.chat import ChatReply, common_fields


def as_one_text(prompt: Prompt) -> str:
    """The model's own words run straight on from its prompt, as they do in its cache."""
    pieces = []
    for number, message in enumerate(prompt.messages):
        if message["role"] != "assistant" and number > 0:
            pieces.append("\n\n")
        pieces.append(text_of(message))
    return "".join(pieces)


def _encode(prompt: Prompt) -> dict[str, Any]:
    return common_fields(prompt) | {"prompt": as_one_text(prompt)}


API = Api(name="completions", path="/v1/completions", encode=_encode, reply=ChatReply, prompt_fields=("prompt",))
