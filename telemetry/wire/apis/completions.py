"""OpenAI's plain completions. Their events are chat's, with `text` in place of a delta."""

from typing import Any

from telemetry.wire.api import Api, Prompt, text_of
from telemetry.wire.apis.chat import ChatReply, common_fields


def _encode(prompt: Prompt) -> dict[str, Any]:
    # The model's own words run straight on from its prompt, as they do in its cache.
    turns = (
        text_of(m) if m["role"] == "assistant" or not n else f"\n\n{text_of(m)}" for n, m in enumerate(prompt.messages)
    )
    return common_fields(prompt) | {"prompt": "".join(turns)}


API = Api(name="completions", path="/v1/completions", encode=_encode, reply=ChatReply, prompt_fields=("prompt",))
