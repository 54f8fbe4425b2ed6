"""What the recorder keeps of a request's body: what it asked for, and which session it goes on with. Never its text."""

import hashlib
from collections import OrderedDict
from typing import Any

import msgspec

from telemetry.records import Request
from telemetry.wire.api import Api
from telemetry.wire.prefixes import earlier_prompt_bytes, prefix_hashes, prompt_bytes

_REMEMBERED_PROMPTS = 50_000
_MOST_MODEL_CHARS, _MOST_TOKENS = 200, 2**31
_decode = msgspec.json.Decoder(dict[str, Any]).decode


class RequestReader:
    def __init__(self, salt: str) -> None:
        self._salt = salt
        self._sessions: OrderedDict[bytes, str] = OrderedDict()  # by the digest of a prompt that was answered in each

    def read(self, api: Api, body: bytes, record: Request) -> None:
        """A body that is not JSON, such as a compressed one, leaves these unknown."""
        try:
            fields = _decode(body)
            prompt, earlier = prompt_bytes(fields, api.prompt_fields), earlier_prompt_bytes(fields, api.prompt_fields)
        except (ValueError, RecursionError):
            return
        model, limits = fields.get("model"), (fields.get(name) for name in api.limit_fields)
        record.model = model[:_MOST_MODEL_CHARS] if isinstance(model, str) else None
        record.streamed = fields.get("stream") is True if record.streamed is None else record.streamed
        record.asked_output_tokens = next((n for n in limits if type(n) is int and 0 < n < _MOST_TOKENS), None)
        record.forced_length = fields.get("ignore_eos") is True
        record.prefix_hashes = prefix_hashes(prompt, self._salt)
        session = None if earlier is None else self._sessions.get(_digest(earlier, record))
        record.session_id = self._sessions[_digest(prompt, record)] = session or record.request_id
        if len(self._sessions) > _REMEMBERED_PROMPTS:
            self._sessions.popitem(last=False)


def _digest(prompt: bytes, record: Request) -> bytes:
    """Two visitors may well open with the same words."""
    return hashlib.blake2b(prompt + (record.visitor or "").encode(), digest_size=12).digest()
