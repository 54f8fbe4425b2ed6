"""A run's requests as evidence for a fit: a bounded number of short episodes, from all over the run.

The requests are cut into stretches, at idle moments where possible, and some of the stretches are chosen. An episode
has the requests of its stretch, whose times it is judged by, and also those that were in the way: the ones still open
when it begins, and the ones that came before its last was answered. A *spell* is a time in which the server was never
idle.
"""

import itertools
import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from perfmodel.evidence import Episode, Reading, Span
from perfmodel.work import Ask, Session
from telemetry.figures.scope import Scope
from telemetry.scan import Floats
from telemetry.sql import TIMED
from telemetry.store.db import Db
from telemetry.wire.apis import APIS
from telemetry.wire.prefixes import HASH_CHARS, prompt_size_bytes, shared_blocks

Numbers = NDArray[np.intp]
_LATEST_REQUESTS = 100_000
_WANTED_EPISODES = 24
_MOST_JUDGED_IN_EPISODE = 60
# Episodes are taken until they hold this many requests, since every trial of the fit replays them all.
_MOST_REPLAYED = 3000
_FEWEST_EPISODES = 8  # that are taken, however many requests they hold
_AT_ONCE_S = 0.05  # a server takes requests that come so close together in any order
_SAME_STEP_RATIO = 1.03  # a first token that took at most this many times as long as another came from the same step
_FOLLOWS_WITHIN_S = 0.1  # a visitor who sends again so soon was waiting for the reply
_BETWEEN_SPELLS_S = 10_000  # between busy spells, so that a slow model cannot run one into the next
_UNENDING_TOKENS = 100_000  # for a request whose client left before its first token
_GENERATES = " AND ".join(f"api IS DISTINCT FROM '{api.name}'" for api in APIS if not api.generates)


@dataclass
class Requests:
    """Columns, in the order sent. What is not known is NaN."""

    source: str  # the subquery, whose `number` is each one's place here
    sent_s: Floats
    ttft_s: Floats
    latency_s: Floats
    tpot_s: Floats
    service_s: Floats
    prompt_tokens: Floats
    cached_tokens: Floats
    output_tokens: Floats
    chunks: Floats
    replica: Floats
    visitor: Floats
    is_timed: Floats
    is_keystroke: Floats

    @property
    def ended_s(self) -> Floats:
        return self.sent_s + self.latency_s

    @property
    def replicas(self) -> int | None:
        """If every request says which it went to."""
        return int(self.replica.max()) + 1 if len(self.replica) and np.isfinite(self.replica).all() else None

    def most_decoding(self) -> int:
        """On one replica at once, or on all of them where it is not known which."""
        streamed = np.isfinite(self.ttft_s)
        most = 0
        for replica in range(self.replicas or 1):
            own = streamed & (self.replica == replica) if self.replicas else streamed
            firsts_s, ends_s = np.sort((self.sent_s + self.ttft_s)[own]), np.sort(self.ended_s[own])
            decoding = np.arange(1, own.sum() + 1) - np.searchsorted(ends_s, firsts_s, "right")  # at each first token
            most = max(most, decoding.max(initial=0))
        return int(most)


def read_requests(db: Db, scope: Scope, is_fpga: bool) -> Requests:
    """Those that gave the server work of a known size."""
    prompt = "1" if is_fpga else "coalesce(prompt_tokens, asked_prompt_tokens)"
    source = f"""(SELECT *, row_number() OVER (ORDER BY sent_at, request_id) - 1 AS number FROM (
        FROM {scope.requests} WHERE {_GENERATES} AND {prompt} > 0 AND latency_ms > 0
            AND (output_tokens > 0 OR outcome IN ('cancelled', 'timeout'))
        ORDER BY sent_at DESC, request_id DESC LIMIT {_LATEST_REQUESTS}))"""
    # A request that never got an answer does not say where it went, and is put on the first replica.
    backends = "dense_rank() OVER (ORDER BY coalesce(backend, first_backend)) - 1"
    columns = {
        "sent_s": "(epoch_us(sent_at) - min(epoch_us(sent_at)) OVER ()) / 1e6",
        "ttft_s": "ttft_ms / 1000",
        "latency_s": "latency_ms / 1000",
        "tpot_s": "coalesce(tpot_ms, (latency_ms - ttft_ms) / nullif(output_tokens - 1, 0)) / 1000",
        "service_s": "infer_ms / 1000",
        "prompt_tokens": prompt,
        "cached_tokens": "cached_tokens",
        "output_tokens": "nullif(output_tokens, 0)",
        "chunks": "chunks",
        "replica": f"if(backend IS NULL AND output_tokens > 0, NULL, {backends})",
        "visitor": "dense_rank() OVER (ORDER BY coalesce(visitor, session_id, request_id))",
        "is_timed": f"{TIMED} AND output_tokens > 0",
        "is_keystroke": f"{is_fpga} AND kind = 'speculation'",
    }
    selected = ", ".join(f"coalesce(({sql})::DOUBLE, 'nan') AS _{name}" for name, sql in columns.items())
    rows = f"(SELECT *, min(backend) OVER () AS first_backend FROM {source})"
    arrays = db.arrays(f"SELECT {selected} FROM {rows} ORDER BY number")
    return Requests(source, **{name: np.asarray(arrays[f"_{name}"], dtype=float) for name in columns})


def request_episodes(db: Db, requests: Requests) -> list[Episode]:
    sent_s, ended_s = requests.sent_s, requests.ended_s
    if not (requests.is_timed == 1).any():
        return []
    finds_it_idle = sent_s >= np.concatenate([[-math.inf], np.maximum.accumulate(ended_s)[:-1]])
    spells = np.cumsum(finds_it_idle.astype(np.intp))
    cuts = _cuts(finds_it_idle, requests.is_timed == 1)
    chosen = _chosen(requests, cuts, np.flatnonzero(finds_it_idle))
    _estimate_cached(db, requests, np.unique(np.concatenate([members for _, _, members in chosen])))
    return [_episode(requests, judged, from_s, members, spells) for judged, from_s, members in chosen]


def _cuts(finds_it_idle: NDArray[np.bool_], is_timed: NDArray[np.bool_]) -> list[range]:
    """Cuts the requests into stretches, at an idle moment where one is near."""
    size = min(_MOST_JUDGED_IN_EPISODE, max(1, int(is_timed.sum()) // _WANTED_EPISODES))
    edges = [0]
    while edges[-1] < len(is_timed):
        idle = np.flatnonzero(finds_it_idle[edges[-1] + size : edges[-1] + 2 * size + 1])
        edges.append(min(len(is_timed), edges[-1] + size + (int(idle[0]) if len(idle) else 0)))
    return [range(*pair) for pair in itertools.pairwise(edges) if is_timed[slice(*pair)].any()]


def _chosen(requests: Requests, cuts: list[range], idle: Numbers) -> list[tuple[range, float, Numbers]]:
    """The stretches with the longest prompt and the busiest moment, which show most, and then others at random.

    Each comes with the time at which its replay starts, and the numbers of all the requests that are replayed.
    """
    sent_s, ended_s = requests.sent_s, requests.ended_s
    in_flight = np.arange(len(sent_s)) - np.searchsorted(np.sort(ended_s), sent_s)
    extremes = [max(cuts, key=lambda cut: of[cut.start : cut.stop].max()) for of in (requests.prompt_tokens, in_flight)]
    spread = [cuts[n] for n in np.random.default_rng(0).permutation(len(cuts))]
    chosen: list[tuple[range, float, Numbers]] = []
    replayed = 0
    for cut in dict.fromkeys([*extremes, *spread]):
        if replayed > _MOST_REPLAYED and len(chosen) >= _FEWEST_EPISODES:
            break
        # A start from an idle server is exact, so it is worth a few more requests.
        spell_start = idle[np.searchsorted(idle, cut.start, "right") - 1]
        start = spell_start if cut.start - spell_start <= 2 * in_flight[cut.start] else cut.start
        own = slice(cut.start, cut.stop)
        last_answered_s = ended_s[own][requests.is_timed[own] == 1].max()
        stop = max(np.searchsorted(sent_s, last_answered_s), cut.stop)
        still_open = np.flatnonzero(ended_s[:start] > sent_s[start])
        members = np.concatenate([still_open, np.arange(start, stop)])
        chosen.append((cut, sent_s[start], members))
        replayed += len(members)
    return sorted(chosen, key=lambda found: found[0].start)


def _estimate_cached(db: Db, requests: Requests, numbers: Numbers) -> None:
    """Where the server does not say, it is what a prompt shares with the last of its session, or of its kind."""
    unknown = numbers[np.isnan(requests.cached_tokens[numbers])]
    requests.cached_tokens[unknown] = 0
    if not len(unknown):
        return
    earlier = (
        f"lag(prefix_hashes) OVER (PARTITION BY backend, {key} ORDER BY number)" for key in ("session_id", "kind")
    )
    for number, own, *others in db.tuples(
        f"""SELECT number, prefix_hashes, {", ".join(earlier)} FROM {requests.source} WHERE length(prefix_hashes) > 0
            QUALIFY number IN (SELECT unnest(?))""",
        unknown.tolist(),
    ):
        if blocks := max(shared_blocks(own, other or "") for other in others):
            share = prompt_size_bytes(blocks) / prompt_size_bytes(len(own) // HASH_CHARS)
            requests.cached_tokens[number] = round(share * requests.prompt_tokens[number])


def _episode(requests: Requests, judged: range, from_s: float, members: Numbers, spells: Numbers) -> Episode:
    sessions: list[Session] = []
    readings: list[Reading] = []
    latest: dict[tuple[float, int], tuple[list[Ask], float]] = {}
    ended_s, has_replicas = requests.ended_s, requests.replicas is not None
    for n, sent_s in _in_order_served(requests, members, spells):
        ask = _ask(requests, n, from_s)
        ask.replica = int(requests.replica[n]) if has_replicas else None
        key = requests.visitor[n], spells[n]
        asks, last_ended_s = latest.get(key, ([], -math.inf))
        if 0 <= sent_s - last_ended_s < _FOLLOWS_WITHIN_S and not (ask.is_keystroke or asks[-1].is_keystroke):
            ask.pause_s = sent_s - last_ended_s
        else:
            at_s = max(0, sent_s - from_s) + _BETWEEN_SPELLS_S * (spells[n] - spells[members[0]])
            asks = []
            sessions.append(Session(float(at_s), asks, str(requests.visitor[n])))
        asks.append(ask)
        latest[key] = asks, float(ended_s[n])
        if n in judged and requests.is_timed[n] == 1:
            readings += _readings(requests, n, ask)
    return Episode(sessions, readings)


def _in_order_served(requests: Requests, members: Numbers, spells: Numbers) -> list[tuple[int, float]]:
    """Each request's number and send time, in the order in which the server took them.

    Requests that woke an idle server together may have been taken in any order, which their first tokens show. They are
    sent in that order, and any whose first token came in the same step as the first one's is sent together with it.
    """
    sent_s = requests.sent_s[members]
    woke_s = requests.sent_s[np.searchsorted(spells, spells[members])]
    is_early = sent_s - woke_s < _AT_ONCE_S
    firsts_s = sent_s + np.nan_to_num(requests.ttft_s[members])
    order = np.lexsort((firsts_s, np.where(is_early, woke_s, sent_s)))
    waited_s = firsts_s[order] - woke_s
    with_the_first = waited_s < _SAME_STEP_RATIO * waited_s[np.searchsorted(woke_s, woke_s)]
    sent_s = np.where(is_early & with_the_first, woke_s, sent_s)
    return list(zip(members[order].tolist(), sent_s.tolist(), strict=True))


def _ask(requests: Requests, n: int, from_s: float) -> Ask:
    """One that was already decoding at `from_s` has what it had written by then added to its prompt."""
    sent_s, latency_s, tokens = requests.sent_s[n], requests.latency_s[n], requests.output_tokens[n]
    ask = Ask(int(requests.prompt_tokens[n]), _UNENDING_TOKENS, cached_tokens=int(requests.cached_tokens[n]))
    ask.is_keystroke = requests.is_keystroke[n] == 1
    if math.isnan(tokens):
        ask.patience_s = float(sent_s + latency_s - max(sent_s, from_s))
        return ask
    decoded_s = from_s - sent_s - np.nan_to_num(requests.ttft_s[n])
    written = int(tokens * decoded_s / (sent_s + latency_s - from_s + decoded_s)) if decoded_s > 0 else 0
    ask.prompt_tokens, ask.output_tokens = ask.prompt_tokens + written, max(1, int(tokens) - written)
    ask.is_under_way = bool(decoded_s > 0)
    return ask


def _readings(requests: Requests, n: int, ask: Ask) -> list[Reading]:
    if requests.service_s[n] > 0:
        spans = {Span.SERVICE: requests.service_s[n], Span.WHOLE: requests.latency_s[n]}
    elif requests.ttft_s[n] > 0 and (requests.tpot_s[n] > 0 or ask.output_tokens == 1):
        spans = {Span.FIRST_TOKEN: requests.ttft_s[n], Span.DECODE: requests.tpot_s[n]}
    else:
        spans = {Span.WHOLE: requests.latency_s[n]}
    return [Reading(span, [ask], float(seconds)) for span, seconds in spans.items() if seconds > 0]
