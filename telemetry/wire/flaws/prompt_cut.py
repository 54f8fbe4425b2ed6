"""The server counted far fewer tokens than it was sent. Ollama cuts a prompt to its context, and says nothing.

We know the size of our own prompts. Of any other we know only that each word is at least one token.
"""

import re

from telemetry.wire.flaws.exchange import Exchange

_KEPT_SHARE = 0.7  # a prompt was cut if the server counted at most this share of it
_LEAST_LOST_TOKENS = 256  # and at least this many tokens fewer
_SMALLEST_CONTEXT_TOKENS = 64  # a lower count is a placeholder, or leaves out what was cached
_BYTES_PER_WORD = 4  # at the least, over a whole request
_THOUGHT = re.compile(r"\A.*</think>", re.DOTALL)  # templates drop it from earlier turns
_WIDE_CHARS = re.compile("[\u3041-\u30ff\u3400-\u9fff]+")  # Chinese and Japanese, which have no spaces between words
_WIDE_CHARS_PER_TOKEN = 2.5  # at the most


def is_found(exchange: Exchange) -> bool:
    if (counted := exchange.record.prompt_tokens or 0) < _SMALLEST_CONTEXT_TOKENS:
        return False
    enough = max(counted / _KEPT_SHARE, counted + _LEAST_LOST_TOKENS)
    if asked := exchange.record.asked_prompt_tokens:
        return asked >= enough and _fewest_tokens(exchange) > counted
    return exchange.request_bytes >= _BYTES_PER_WORD * enough and _fewest_tokens(exchange) >= enough


def _fewest_tokens(exchange: Exchange) -> float:
    texts = [_THOUGHT.sub("", text) for text in exchange.prompt_texts()]
    wide_chars = sum(len(run) for text in texts if not text.isascii() for run in _WIDE_CHARS.findall(text))
    return max(sum(len(text.split()) for text in texts), wide_chars / _WIDE_CHARS_PER_TOKEN)
