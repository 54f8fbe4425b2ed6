"""Why the prefix cache missed, and what to do about it."""

from collections.abc import Iterator, Sequence

from reports.blocks import Block, Heading, Table, Text
from reports.words import UNKNOWN, ms, number
from telemetry.results import CacheMiss, MissReason

_MOST_SHOWN = 12
_REASONS = {
    MissReason.PROMPT_CHANGED: "the prompt changed",
    MissReason.OTHER_REPLICA: "it went to another replica",
    MissReason.EVICTED: "other work had evicted it",
    MissReason.SERVER_MISS: "the server missed it",
}
_REMEDIES = {
    MissReason.PROMPT_CHANGED: (
        "Keep what comes early in a prompt the same from turn to turn. Move a time, a counter or a list whose order "
        "varies to the end."
    ),
    MissReason.OTHER_REPLICA: (
        "Keep each client on one replica, as nginx's 'hash' does. "
        "'tidegauge predict replay --from-run RUN --fit RUN --set routing=sticky' prices that."
    ),
    MissReason.EVICTED: "Give the cache more memory, or move the clients with the most new tokens to another replica.",
    MissReason.SERVER_MISS: (
        "Too little came between to evict it. Check that prefix caching is on and works for this model, that the chat "
        "template keeps earlier turns as they were, and that the server did not restart."
    ),
}
_UNCOMPARED = (
    "These requests have no prompt hashes, so a changed prompt would look the same. 'tidegauge record' keeps them."
)


def miss_words(miss: CacheMiss) -> str:
    where = f" in {miss.changed_in}" if miss.changed_in else ""
    at = "" if miss.changed_at_token is None else f", near token {number(miss.changed_at_token)}"
    return f"{_REASONS[miss.reason]}{where}{at}"


def cache_miss_blocks(misses: Sequence[CacheMiss]) -> Iterator[Block]:
    if not (shown := misses[:_MOST_SHOWN]):
        return
    yield Heading("Why the cache missed")
    rows = [[m.client or UNKNOWN, miss_words(m), number(m.requests), number(m.tokens), ms(m.lost_ms)] for m in shown]
    yield Table(["client", "reason", "requests", "tokens read again", "time lost (estimated)"], rows)
    yield from miss_remedies(shown)


def miss_remedies(misses: Sequence[CacheMiss]) -> Iterator[Text]:
    for reason in dict.fromkeys(miss.reason for miss in misses):
        yield Text(_REMEDIES[reason], label=f"Remedy, if {_REASONS[reason]}:")
    if any(not miss.prompts_compared and miss.reason is not MissReason.OTHER_REPLICA for miss in misses):
        yield Text(_UNCOMPARED, "warn")
