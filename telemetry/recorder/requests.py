"""What the recorder keeps of a request: who sent it, what it asked for, and its session. Never its text."""

from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
from aiohttp import web

from telemetry.recorder.buffer import RecordBuffer, as_text
from telemetry.recorder.sessions import Sessions
from telemetry.records import Request
from telemetry.wire.api import Api
from telemetry.wire.prefixes import prefix_hashes, prompt_parts

_KEY_HEADERS = ("Authorization", "X-Api-Key", "Api-Key")
_ID_HEADERS = ("X-Request-Id", "X-Client-Request-Id")
_MOST_MODEL_CHARS = 200
_MOST_ID_CHARS = 200
_MOST_TOKENS = 2**31  # a larger limit would not fit the store's column
_decode = msgspec.json.Decoder(dict[str, Any]).decode


def first_header(headers: Mapping[str, str], names: Iterable[str]) -> str:
    """The value of the first of those headers that has one, or else an empty string."""
    return next(filter(None, map(headers.get, names)), "")


class RequestReader:
    def __init__(self, salt: str, buffer: RecordBuffer) -> None:
        self._salt, self._buffer = salt, buffer
        self._sessions = Sessions()

    def identify(self, request: web.Request, record: Request, user: object = None) -> None:
        """Who sent it. Its `user` is known only once its body has been read."""
        headers = request.headers
        key = first_header(headers, _KEY_HEADERS).strip().rpartition(" ")[2]
        pseudonyms = self._buffer.pseudonyms
        client = pseudonyms.unhidden_client(user, as_text(key), as_text(headers.get("User-Agent", "")))
        record.client = pseudonyms.name(client) if client else None
        record.visitor = self._buffer.visitor_of(request, client)
        own_id = first_header(headers, _ID_HEADERS)
        record.client_request_id = as_text(own_id)[:_MOST_ID_CHARS] or None

    def read(self, api: Api, request: web.Request, body: bytes, record: Request) -> dict[str, Any] | None:
        """Returns the body's fields. One that is not JSON, such as a compressed one, leaves all of this unknown."""
        try:
            fields = _decode(body)
            parts = prompt_parts(fields, api.prompt_fields)
        except (ValueError, RecursionError):
            return None
        self.identify(request, record, fields.get("user"))
        model, limits = fields.get("model"), api.limits_in(fields)
        record.model = model[:_MOST_MODEL_CHARS] if isinstance(model, str) else None
        if record.streamed is None:
            record.streamed = fields.get("stream") is True
        record.asked_output_tokens = next((n for n in limits if type(n) is int and 0 < n < _MOST_TOKENS), None)
        record.forced_length = fields.get("ignore_eos") is True
        record.prefix_hashes = prefix_hashes(b"".join(part.text for part in parts), self._salt)
        record.session_id, record.changed_in = self._sessions.turn_of(parts, record.visitor or "", record.request_id)
        return fields
