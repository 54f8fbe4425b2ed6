"""One file for each HTTP API."""

from telemetry.errors import BadInput, suggestion
from telemetry.wire.api import Api
from telemetry.wire.apis import chat, completions, embeddings, messages, ollama, responses

APIS = (
    chat.API,
    completions.API,
    messages.API,
    responses.API,
    embeddings.API,
    ollama.CHAT,
    ollama.GENERATE,
)
DEFAULT_API = chat.API
_BY_NAME = {api.name: api for api in APIS}


def api_named(name: str, place: str = "--api") -> Api:
    if name not in _BY_NAME:
        raise BadInput(f"{place}: there is no API '{name}'. {suggestion(name, _BY_NAME)}")
    return _BY_NAME[name]


def api_at(path: str) -> Api | None:
    """The API whose own path this is, under any prefix."""
    return next((api for api in APIS if path.rstrip("/").endswith(api.path)), None)


def api_ending(path: str) -> Api | None:
    """The same, with or without its /v1."""
    fitting = (api for api in APIS if path.rstrip("/").endswith(api.ending))
    return max(fitting, key=lambda api: len(api.ending), default=None)
