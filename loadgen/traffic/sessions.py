"""Sessions to replay: turns that follow each other, with prompts that share what the originals shared.

A prompt is a list of parts. Each part is the opening of a text that has a number, and a shorter opening is a prefix of
a longer one. So a prompt shares a prefix with an earlier one by taking that one's parts, cut to the length they share.
"""

from typing import NamedTuple

import msgspec


class Part(NamedTuple):
    text: int
    tokens: int
    is_reply: bool = False  # the model's own words in the turn of that number, which a server caches as it writes them


class Turn(msgspec.Struct, omit_defaults=True, kw_only=True):
    number: int
    parts: list[Part]
    output_tokens: int
    pause_s: float = 0  # after the turn before it, and the subagents that it waits for
    kind: str = "replay"
    api: str | None = None
    stream: bool = True
    model: str | None = None
    cancel_after_tokens: int | None = None
    cancel_after_s: float | None = None
    subagents: "list[list[Turn]]" = []  # they start once it has ended
    awaits: list[int] = []  # of the session's subagents, counted as they start

    @property
    def prompt_tokens(self) -> int:
        return sum(part.tokens for part in self.parts)


def opening_of(parts: list[Part], tokens: int) -> list[Part]:
    kept = []
    for part in parts:
        if tokens <= 0:
            break
        kept.append(part._replace(tokens=min(part.tokens, tokens)))
        tokens -= part.tokens
    return kept


def filled(parts: list[Part], number: int, tokens: int) -> list[Part]:
    """The parts cut to that length, or filled out to it with the text of that number, which no earlier prompt has."""
    kept = opening_of(parts, tokens)
    rest = tokens - sum(part.tokens for part in kept)
    return [*kept, Part(number, rest)] if rest else kept


class PauseCap:
    """Shortens long pauses, and counts how many it has `cut`."""

    def __init__(self, longest_s: float) -> None:
        self.longest_s, self.cut = longest_s, 0

    def __call__(self, pause_s: float) -> float:
        if pause_s > self.longest_s:
            self.cut += 1
        return round(min(max(pause_s, 0), self.longest_s), 6)
