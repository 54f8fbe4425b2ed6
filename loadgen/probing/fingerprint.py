"""What shows that a server has changed, whether or not for the worse."""

import contextlib
import math

import aiohttp
import msgspec

from loadgen.probing.asker import Asker
from telemetry.records import Outcome, Request
from telemetry.results import Fingerprint
from telemetry.serving import read_body
from telemetry.wire.api import Prompt
from telemetry.wire.apis import DEFAULT_API

# Stored fingerprints were made with these prompts, so they must never change. Each has many likely first words.
_PROMPTS = ("Name a colour.", "Begin a story.", "Give me one word.", "Which animal is best?")
_TOP_LOGPROBS = 5


class _Token(msgspec.Struct):
    token: str
    logprob: float
    top_logprobs: "list[_Token]" = []


class _Logprobs(msgspec.Struct):
    content: list[_Token]


class _Choice(msgspec.Struct):
    logprobs: _Logprobs


class _Body(msgspec.Struct):
    choices: list[_Choice]


async def fingerprint(asker: Asker) -> Fingerprint:
    """The likeliest first tokens of each prompt, and the server's count of one prompt's tokens.

    The count has a request of its own, since a server may refuse one that asks for probabilities.
    """
    found = Fingerprint(asker.replica)
    wants_probabilities = asker.target.api is DEFAULT_API
    for text in _PROMPTS if wants_probabilities else ():
        body = await _first_token(asker, text, logprobs=True, top_logprobs=_TOP_LOGPROBS)
        with contextlib.suppress(ValueError, IndexError, RecursionError):
            likeliest = msgspec.json.decode(body, type=_Body).choices[0].logprobs.content[0].top_logprobs
            found.first_tokens[text] = {one.token: round(math.exp(min(one.logprob, 0)), 4) for one in likeliest}
    reply = asker.target.api.reply(Request("", 0, "", Outcome.CANCELLED, http_status=200), 0)
    reply.feed(await _first_token(asker, _PROMPTS[0]), 0)
    reply.end(0)
    found.prompt_tokens = reply.record.prompt_tokens
    return found


async def _first_token(asker: Asker, text: str, **fields: object) -> bytes:
    prompt = Prompt(model=asker.target.model, messages=[{"role": "user", "content": text}], max_tokens=1, stream=False)
    with contextlib.suppress(aiohttp.ClientError, OSError):
        async with await asker.post(msgspec.json.encode(asker.body(prompt, **fields))) as response:
            return await read_body(response) if response.status == 200 else b""
    return b""
