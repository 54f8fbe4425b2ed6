"""One file for each HTTP API."""

from telemetry.wire.api import Api
from telemetry.wire.apis import chat

APIS = (chat.API,)
DEFAULT_API = chat.API


def api_at(path: str) -> Api | None:
    """The API whose own path this is, under any prefix."""
    return next((api for api in APIS if path.rstrip("/").endswith(api.path)), None)


def api_to_read(path: str) -> Api | None:
    """The API that can decode the replies from this path."""
    return api_at(path) or next((api for api in APIS if path.rstrip("/").endswith(api.also_reads)), None)
