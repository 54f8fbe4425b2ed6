"""A stored run's requests as sessions to replay.

Equal prefix hashes say which earlier prompt a request shared its opening with, and for how many bytes. That is turned
into tokens in proportion, and then corrected by the server's own count of what it found in its cache.
"""

import itertools
import math
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from loadgen.scenario import SYNTHETIC_OUTPUT_TOKENS, SYNTHETIC_PROMPT_TOKENS
from loadgen.traffic.sessions import Part, PauseCap, Turn, filled, opening_of
from loadgen.traffic.traces import Rows, TraceRow
from telemetry.records import ServerProtocol
from telemetry.units import CHARS_PER_TOKEN
from telemetry.wire.apis import api_named
from telemetry.wire.prefixes import prompt_size_bytes, split_hashes

MOST_TURNS = 1000  # a longer session is cut into several
_REMEMBERED_BLOCKS = 500_000
_CLOCK_SLACK_S = 0.05  # a client may send its next turn just before we see the end of the last
_HIT_SHARE = 0.8  # with this share of the previous prompt cached, the server's cache was warm
# A server caches whole blocks, so a shared prefix that falls just short costs one. It is kept this far from the edges.
_MARGIN_BLOCKS = 0.25
_MOST_MARGIN_TOKENS = 16


class Stored(NamedTuple):
    session: str
    at_s: float
    ended_s: float | None
    kind: str
    visitor: str | None
    api: str | None
    model: str | None
    streamed: bool | None
    is_ok: bool
    was_stopped: bool  # by its client, who had not been kept waiting
    prompt_tokens: int | None
    cached_tokens: int | None
    output_tokens: int | None
    asked_output_tokens: int | None
    prefix_hashes: str | None


@dataclass
class _Prompt:
    session: str
    parts: list[Part]
    tokens: int
    blocks: int
    shared_tokens: int
    shared_bytes: float
    reply: Part | None

    def tokens_in(self, blocks: int) -> int:
        """The tokens in its first hashed blocks. Past the prefix that it shares, they are in proportion to bytes."""
        own_bytes = max(prompt_size_bytes(self.blocks) - self.shared_bytes, 1)
        share = (prompt_size_bytes(blocks) - self.shared_bytes) / own_bytes
        return round(self.shared_tokens + share * (self.tokens - self.shared_tokens))


@dataclass
class _Block:
    first: _Prompt  # the earliest prompt that had this block
    most_cached_tokens: int = 0  # for any prompt that parted from the first just after it


class RecordedReader:
    def __init__(self, pause_cap: PauseCap, protocol: ServerProtocol, cache_block_tokens: int) -> None:
        """`protocol` is the target's. The recorded server cached multiples of `cache_block_tokens`."""
        self._cap, self._protocol, self._cache_block_tokens = pause_cap, protocol, cache_block_tokens
        self._numbers = itertools.count()
        self._blocks: OrderedDict[tuple[int, str], _Block] = OrderedDict()
        self._last: tuple[_Prompt, list[str]] | None = None
        self.models: dict[str, bool] = {}  # and whether each generates
        self.unsized = self.unhashed = self.unfinished = 0

    def rows(self, requests: Iterable[Stored]) -> Rows:
        """`requests` come one session after another, each in time order."""
        for _, own in itertools.groupby(requests, key=lambda request: request.session):
            row, ended_s = None, math.inf
            for request in own:
                turn = self._turn(request)
                if row and request.at_s >= ended_s - _CLOCK_SLACK_S and len(row.session) < MOST_TURNS:
                    turn.pause_s = self._cap(request.at_s - ended_s)
                    row.lasted_s = request.at_s - row.at_s
                    row.session.append(turn)
                else:
                    if row:
                        yield "a row", row
                    sizes = turn.prompt_tokens, turn.output_tokens
                    row = TraceRow(request.at_s, *sizes, kind=request.kind, visitor=request.visitor, session=[turn])
                ended_s = math.inf if request.ended_s is None else request.ended_s
            if row:
                yield "a row", row

    def _turn(self, request: Stored) -> Turn:
        number, got = next(self._numbers), request.output_tokens or 0
        turn = Turn(number=number, parts=self._parts(request, number), output_tokens=max(1, got), kind=request.kind)
        turn.api, turn.stream = request.api, request.streamed is not False
        generates = not request.api or api_named(request.api).generates
        turn.model = request.model
        if request.model:
            self.models[request.model] = generates
        is_output_guessed = request.is_ok and generates and not got and not request.asked_output_tokens
        is_prompt_guessed = not (request.prompt_tokens or request.prefix_hashes)
        if is_prompt_guessed or (is_output_guessed and self._protocol is ServerProtocol.OPENAI):
            self.unsized += 1
        if not request.is_ok:
            self.unfinished += 1
        asked = request.asked_output_tokens or SYNTHETIC_OUTPUT_TOKENS
        if request.is_ok:
            turn.output_tokens = got or asked
        elif request.was_stopped and got:
            turn.output_tokens, turn.cancel_after_tokens = max(asked, 2 * got), got
        elif request.was_stopped and request.ended_s is not None:
            turn.output_tokens, turn.cancel_after_s = asked, request.ended_s - request.at_s
        return turn

    def _parts(self, request: Stored, number: int) -> list[Part]:
        hashes = split_hashes(request.prefix_hashes or "")
        if request.prefix_hashes is None:
            self.unhashed += 1
        by_size = round(prompt_size_bytes(len(hashes)) / CHARS_PER_TOKEN) if hashes else None
        tokens = request.prompt_tokens or by_size or SYNTHETIC_PROMPT_TOKENS[self._protocol]
        keys = list(enumerate(hashes, 1))
        depth = next((key[0] for key in reversed(keys) if key in self._blocks), 0)  # blocks that an earlier prompt had
        known = self._continued(request, hashes, tokens)
        if known is None:
            known = self._branched(keys[depth - 1], request, len(hashes), tokens) if depth else []
        parts = filled(known, number, tokens)
        reply = Part(number, request.output_tokens, True) if request.is_ok and request.output_tokens else None
        shared_tokens = self._blocks[keys[depth - 1]].first.tokens_in(depth) if depth else 0
        shared_bytes = prompt_size_bytes(depth) if depth else 0
        prompt = _Prompt(request.session, parts, tokens, len(hashes), shared_tokens, shared_bytes, reply)
        self._blocks.update((key, _Block(prompt)) for key in keys[depth:])
        while len(self._blocks) > _REMEMBERED_BLOCKS:
            self._blocks.popitem(last=False)
        self._last = prompt, hashes
        return parts

    def _continued(self, request: Stored, hashes: list[str], tokens: int) -> list[Part] | None:
        """All of its session's previous prompt, if it began with that, and the reply to it."""
        last, last_hashes = self._last or (None, [])
        if not (last and last_hashes and last.session == request.session and hashes[: last.blocks] == last_hashes):
            return None
        if not last.reply or tokens <= last.tokens + last.reply.tokens:
            return last.parts
        # A client may send back less than the model wrote, and not every server caches its own output.
        was_left_out = _HIT_SHARE * last.tokens <= (request.cached_tokens or 0) < last.tokens + last.reply.tokens / 2
        return last.parts if was_left_out else [*last.parts, last.reply]

    def _branched(self, key: tuple[int, str], request: Stored, blocks: int, tokens: int) -> list[Part]:
        """The opening of the first prompt that had that block."""
        self._blocks.move_to_end(key)
        block, block_tokens = self._blocks[key], self._cache_block_tokens
        if key[0] == blocks == block.first.blocks and tokens == block.first.tokens:  # the same prompt again
            return block.first.parts
        shared = block.first.tokens_in(key[0])
        own = request.cached_tokens or 0
        block.most_cached_tokens = max(block.most_cached_tokens, own)
        # Far fewer than the others found is a cold cache. One block fewer is a prompt that parted just before its end.
        is_own_credible = own and own + block_tokens >= block.most_cached_tokens
        cached = own if is_own_credible else block.most_cached_tokens
        if cached:
            margin = min(int(block_tokens * _MARGIN_BLOCKS), _MOST_MARGIN_TOKENS)
            shared = min(max(shared, cached + margin), cached + block_tokens - margin)
        return opening_of(block.first.parts, shared)
