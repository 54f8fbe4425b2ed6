"""When nothing was served. A time with no traffic is not an outage.

Each request becomes a moment on the timeline: a success where its reply ended, or a denial where service stopped for
it. A run of seconds with denials and no success is a stretch. Stretches that only a stray success parts are joined, and
one that chance could explain, given how often requests fail anyway, is dropped. The successes on either side of what
is left give the outage its edges. Two things look like one, and are not: a few failures far apart in sparse traffic,
and long waits in a queue that still moves.

The search runs twice. In one pass, only refusals are denials and a success counts where it was sent, which finds
the times when every new request was turned away while older ones drained.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from telemetry.figures.scope import Scope
from telemetry.spans import join_neighbours
from telemetry.sql import (
    FAILED,
    GENERATOR_FAULT,
    LAST_SEEN_US,
    LONGEST_REQUEST_S,
    STALLED,
    START_US,
    UNANSWERED,
    WAITED_MS,
    percentile,
)
from telemetry.store.db import Db

SHORTEST_S, HUNG_S = 2.0, 10.0
FEWEST_FAILURES = 3
_FEWEST_UNTIMED = 10  # of clients that left after a wait that the log does not give
_HUNG_TIMES_USUAL = 10  # a wait is a hang only when it is also this many times the median
_LEAST_QUIET_S = 120
_NEXT_SUCCESS_S = 10  # a success this soon after the last failure marks the end
_STREAMED_MS = "latency_ms - ttft_ms"
_LAST_OUTPUT_MS = "(ttft_ms + if(output_tokens <= 1, 0, tpot_ms * (output_tokens - 1)))"
_NEARBY_S = 60
FEWEST_IF_SPARSE, _SPARSE_GAP_S = 8, 10
_FEWEST_MISSING_REPLIES = 5  # that would have ended during a hang, at the pace of the time around it
_MOST_STRAYS, _MOST_STRAY_SHARE = 2, 0.1  # an outage survives whichever allows more
# A stretch is put down to chance if the run would have one so long more often than this.
_BY_CHANCE = 0.01
_FEWEST_TO_STAND_OUT, _FEWEST_BEYOND_DOUBT = 10, 1000


@dataclass
class Outage:
    start_s: float
    end_s: float
    denied: int
    stray_successes: int
    earliest_start_s: float  # the last success before it
    latest_end_s: float | None  # the first success after it
    last_denial_s: float

    @property
    def duration_s(self) -> float:
        return self.end_s - self.start_s


@dataclass
class _Stretch:
    successes_before: int
    first_denial_s: float
    last_denial_s: float
    last_end_s: float  # when the last of its denied requests ended
    denied: int
    refused: int  # failed outright, as opposed to hanging
    hanging: int  # they were still waiting when the run ended, which chance does not bring about
    thawed_s: float | None  # when its late replies all ended together, if that is its only sign
    stray_successes: int = 0


@dataclass
class _Traffic:
    served: int
    denied: int
    longest_s: float  # how far back to look for a request that was still open
    quiet_s: float  # after a silence this long, nobody knows whether an outage went on


def outages(db: Db, scope: Scope, shortest_s: float = SHORTEST_S, hung_s: float = HUNG_S) -> list[Outage]:
    denied = _denial_rule(db, scope, hung_s)
    refused = f"({denied} AND outcome IN ('http_error', 'connect_error'))"
    refusals = _search(db, scope, refused, START_US, known=[])
    found = [*_search(db, scope, denied, LAST_SEEN_US, known=refusals), *refusals]
    found.sort(key=lambda outage: outage.start_s)
    joined = join_neighbours(found, lambda first, second: second.start_s < first.end_s, _merge_outages)
    clipped = (replace(outage, end_s=min(outage.end_s, scope.until_s or math.inf)) for outage in joined)
    return [outage for outage in clipped if outage.duration_s >= shortest_s]


def _merge_outages(first: Outage, second: Outage) -> Outage:
    """The two searches found the same denials, so their counts are not added."""
    last = max(first, second, key=lambda outage: outage.end_s)
    denied = max(first.denied, second.denied)
    return replace(last, start_s=first.start_s, earliest_start_s=first.earliest_start_s, denied=denied)


def _denial_rule(db: Db, scope: Scope, hung_s: float) -> str:
    """SQL for a request that the server failed or left hanging. A client's own mistake (4xx) is neither."""
    theirs = f"coalesce(http_status, 0) NOT BETWEEN 400 AND 499 AND NOT {GENERATOR_FAULT}"
    rules = [f"{FAILED} AND {theirs}", UNANSWERED]
    if db.exists(f"FROM {scope.requests} WHERE greatest(latency_ms, ttft_ms) > {hung_s * 1000}"):
        usual_ms = db.value(f"SELECT {percentile(WAITED_MS, 50)} FROM {scope.requests} WHERE outcome = 'ok'") or 0
        rules.append(f"{WAITED_MS} > {max(hung_s * 1000, _HUNG_TIMES_USUAL * usual_ms)} AND outcome != 'superseded'")
        rules.append(f"{STALLED} AND latency_ms - {_LAST_OUTPUT_MS} > {hung_s * 1000}")
    return f"coalesce(({') OR ('.join(rules)}), false)"


def _search(db: Db, scope: Scope, denied: str, served_us: str, known: Sequence[Outage]) -> list[Outage]:
    if not db.exists(f"FROM {scope.requests} WHERE {denied}"):
        return []
    stretches, traffic = _unserved_stretches(db, scope, _moments(scope, denied, served_us))
    joined = _joined_across_strays(stretches, traffic.quiet_s / 4)
    # Where requests fail now and then anyway, some will fail in a row by chance.
    background = traffic.denied - sum(stretch.denied for stretch in joined if stretch.denied >= _FEWEST_TO_STAND_OUT)
    usual_share = background / (background + traffic.served or 1)

    def is_beyond_chance(stretch: _Stretch) -> bool:
        def is_unlikely_at(failed_share: float) -> bool:
            return failed_share**stretch.denied * traffic.served <= _BY_CHANCE

        if stretch.denied >= _FEWEST_BEYOND_DOUBT or stretch.hanging >= FEWEST_FAILURES or not traffic.served:
            return True
        return is_unlikely_at(usual_share) and is_unlikely_at(_failed_share_around(db, scope, stretch))

    usual_streamed_ms = functools.cache(
        lambda: db.value(f"SELECT {percentile(_STREAMED_MS, 50)} FROM {scope.requests} WHERE outcome = 'ok'")
    )
    found = []
    for stretch in joined:
        if not _is_within(stretch, known) and not _is_few_and_sparse(stretch) and is_beyond_chance(stretch):
            outage = _with_edges(db, scope, denied, stretch, traffic.longest_s)
            reach_s = max(_NEARBY_S, outage.duration_s)
            around = scope.within(outage.start_s - reach_s - traffic.longest_s, outage.end_s + reach_s)
            if 2 * stretch.refused > stretch.denied or not (
                _kept_streaming(db, around, outage, usual_streamed_ms) or _is_usual_gap(db, around, outage)
            ):
                found.append(outage)
    return found


def _is_within(stretch: _Stretch, known: Sequence[Outage]) -> bool:
    return stretch.refused == stretch.denied and any(
        outage.start_s <= stretch.first_denial_s and stretch.last_denial_s <= outage.last_denial_s for outage in known
    )


def _is_few_and_sparse(stretch: _Stretch) -> bool:
    """Nobody knows what would have become of a request between them."""
    gap_s = (stretch.last_denial_s - stretch.first_denial_s) / max(stretch.denied - 1, 1)
    return stretch.denied < FEWEST_IF_SPARSE and gap_s > _SPARSE_GAP_S


def _kept_streaming(db: Db, around: Scope, outage: Outage, usual_streamed_ms: Callable[[], float | None]) -> bool:
    """Long waits while other replies stream at their usual pace are a queue, not a freeze."""
    half_ms, middle_us = outage.duration_s * 500, round((outage.start_s + outage.end_s) * 5e5)
    least_gap_ms, least_streamed_ms = db.values(
        f"""SELECT min(max_gap_ms), min({_STREAMED_MS}) FILTER (max_gap_ms IS NULL) FROM {around.requests}
            WHERE outcome = 'ok' AND {middle_us} BETWEEN {START_US} + ttft_ms * 1000 AND {LAST_SEEN_US}"""
    )
    if least_gap_ms is not None and least_gap_ms < half_ms:
        return True
    return least_streamed_ms is not None and least_streamed_ms - (usual_streamed_ms() or 0) < half_ms


def _is_usual_gap(db: Db, around: Scope, outage: Outage) -> bool:
    """A full server with long replies ends one only now and then, however many wait."""
    sides = db.tuples(
        f"""SELECT (count(*) - 1) / nullif(max(end_s) - min(end_s), 0)
            FROM (SELECT {LAST_SEEN_US} / 1e6 AS end_s FROM {around.requests} WHERE outcome = 'ok')
            GROUP BY sign(end_s - {(outage.start_s + outage.end_s) / 2})"""
    )
    per_s = [rate for (rate,) in sides if rate]
    return bool(per_s) and max(per_s) * outage.duration_s < _FEWEST_MISSING_REPLIES * (1 + outage.stray_successes)


def _failed_share_around(db: Db, scope: Scope, stretch: _Stretch) -> float:
    """Just before or just after, whichever went better."""
    before = scope.within(stretch.first_denial_s - _NEARBY_S, stretch.first_denial_s)
    after = scope.within(stretch.last_end_s, stretch.last_end_s + _NEARBY_S)
    return float(min(db.value(f"SELECT avg(({FAILED})::INT) FROM {side.requests}") or 0 for side in (before, after)))


def _moments(scope: Scope, denied: str, served_us: str) -> str:
    """A reply that came very late gives two moments: a denial when it was sent, and a success at `served_us`."""
    served = f"SELECT {served_us} AS at_us, 'served', at_us, false FROM {scope.requests} WHERE outcome = 'ok'"
    # Users who all hang at once do so in the second of the last success, and are still waiting in the next.
    own = _denials(scope, denied)
    denials = f"SELECT at_us + 1000000 * is_hanging::INT AS at_us, what, end_us, is_hanging FROM ({own})"
    return f"{denials} UNION ALL {served}"


def _denials(scope: Scope, denied: str) -> str:
    """Each is placed where service stopped for that request.

    `what` is its kind: `denied` (it failed), `late` (its first token was, or never came), `long` (its whole reply
    was, and its first token is unknown) or `left` (its client gave up, after a wait that is unknown).
    """
    last_output_us = f"{START_US} + (1000 * (ttft_ms + coalesce(tpot_ms * (output_tokens - 1), 0)))::BIGINT"
    return f"""SELECT CASE
                WHEN outcome IN ('truncated', 'stream_error') THEN end_us
                WHEN outcome = 'timeout' OR {UNANSWERED} OR {STALLED}
                    THEN least(end_us, coalesce({last_output_us}, {START_US}))
                ELSE {START_US} END AS at_us,
            CASE WHEN outcome = 'cancelled' AND latency_ms IS NULL THEN 'left'
                WHEN outcome = 'ok' AND ttft_ms IS NULL THEN 'long'
                WHEN outcome IN ('ok', 'timeout', 'cancelled') OR http_status = 504 THEN 'late'
                ELSE 'denied' END AS what, end_us, coalesce({STALLED}, false) AS is_hanging
        FROM (SELECT *, {LAST_SEEN_US} AS end_us FROM {scope.requests} WHERE {denied})"""


def _unserved_stretches(db: Db, scope: Scope, moments: str) -> tuple[list[_Stretch], _Traffic]:
    db.execute(
        f"""CREATE OR REPLACE TEMP TABLE _seconds AS
            SELECT *, sum(served) OVER w AS successes_before, second - lag(second) OVER w AS gap_s FROM (
                SELECT at_us // 1000000 AS second, count_if(what = 'served') AS served, count(*) - served AS denied,
                    count_if(what IN ('denied', 'late')) AS certain, count_if(what = 'left') AS untimed,
                    count_if(what = 'denied') AS refused, count_if(is_hanging) AS hanging,
                    min(at_us) / 1e6 AS first_s, max(at_us) / 1e6 AS last_s,
                    min(end_us) / 1e6 AS first_end_s, max(end_us) / 1e6 AS until_s
                FROM ({moments}) GROUP BY ALL) WINDOW w AS (ORDER BY second)"""
    )
    traffic = db.struct(
        _Traffic,
        f"""SELECT sum(served) AS served, sum(denied) AS denied,
            (SELECT least({LONGEST_REQUEST_S}, max(latency_ms) / 1000) FROM {scope.requests}) AS longest_s,
            greatest({_LEAST_QUIET_S}, 4 * {percentile("gap_s", 90)}) AS quiet_s FROM _seconds""",
    )
    earlier = "OVER (ORDER BY second ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)"
    # Without a first token, a late reply may be just a long one. A freeze shows in that all of them end together.
    thawed = (
        f"sum(denied) >= {FEWEST_FAILURES} AND max(last_s) - min(first_s) > 1 + 2 * (max(until_s) - min(first_end_s))"
    )
    stretches = db.structs(
        _Stretch,
        f"""SELECT successes_before, min(first_s) AS first_denial_s, max(last_s) AS last_denial_s,
                max(until_s) AS last_end_s, sum(denied) AS denied, sum(refused) AS refused,
                sum(hanging) AS hanging,
                if(sum(certain + untimed) = 0, min(first_end_s), NULL) AS thawed_s
            FROM (SELECT *, sum(resumed::INT) OVER (ORDER BY second) AS part FROM (
                SELECT *, coalesce(first_s - max(until_s) {earlier} > {traffic.quiet_s}, false) AS resumed
                FROM _seconds WHERE served = 0))
            GROUP BY successes_before, part
            HAVING sum(certain) >= {FEWEST_FAILURES} OR sum(untimed) >= {_FEWEST_UNTIMED} OR ({thawed})
            ORDER BY first_denial_s""",
    )
    db.execute("DROP TABLE _seconds")
    return stretches, traffic


def _joined_across_strays(stretches: list[_Stretch], gap_s: float) -> list[_Stretch]:
    def strays_between(first: _Stretch, second: _Stretch) -> int:
        return second.successes_before - first.successes_before

    def belong(first: _Stretch, second: _Stretch) -> bool:
        most_strays = max(_MOST_STRAYS, _MOST_STRAY_SHARE * (first.denied + second.denied))
        return strays_between(first, second) <= most_strays and second.first_denial_s - first.last_end_s <= gap_s

    def merge(first: _Stretch, second: _Stretch) -> _Stretch:
        return replace(
            second,
            first_denial_s=first.first_denial_s,
            denied=first.denied + second.denied,
            refused=first.refused + second.refused,
            hanging=first.hanging + second.hanging,
            stray_successes=first.stray_successes + strays_between(first, second),
        )

    return join_neighbours(stretches, belong, merge)


def _with_edges(db: Db, scope: Scope, denied: str, stretch: _Stretch, longest_s: float) -> Outage:
    first_us, last_us = round(stretch.first_denial_s * 1e6), round(stretch.last_denial_s * 1e6)
    # The successes on either side are nearly always close, and looking far costs a pass over every request.
    for before_s, after_s in ((longest_s + _NEARBY_S, longest_s + _NEARBY_S), (LONGEST_REQUEST_S, None)):
        near = scope.within(stretch.first_denial_s - before_s, after_s and stretch.last_end_s + after_s)
        served_before_s, served_after_s = db.values(
            f"""SELECT max(end_us) FILTER (end_us < {first_us}) / 1e6,
                    min(if(output_us > {last_us}, output_us, end_us)) FILTER (end_us > {last_us}) / 1e6
                FROM (SELECT *, {LAST_SEEN_US} AS end_us,
                        {START_US} + (1000 * coalesce(ttft_ms, 0))::BIGINT AS output_us FROM {near.requests})
                WHERE outcome = 'ok' AND (output_us > {last_us} OR NOT {denied} OR ttft_ms IS NULL)"""
        )
        if served_before_s and served_after_s:
            break
    served_after_s = stretch.thawed_s or served_after_s
    is_back_soon = served_after_s is not None and served_after_s <= stretch.last_end_s + _NEXT_SUCCESS_S
    # The first denials may share a second with the last successes.
    since_us = max(first_us - 10**6, round((served_before_s or 0) * 1e6))
    just_before = scope.within(since_us / 1e6 - longest_s - 1, stretch.first_denial_s)
    earliest_denial_s, earlier_denials = db.values(
        f"""SELECT min(at_us) / 1e6, count(*) FILTER (NOT is_hanging) FROM ({_denials(just_before, denied)})
            WHERE at_us BETWEEN {since_us} AND {first_us - 1}"""
    )
    start_s = earliest_denial_s or stretch.first_denial_s
    return Outage(
        start_s=start_s,
        end_s=served_after_s if is_back_soon else stretch.last_end_s,
        denied=stretch.denied + earlier_denials,
        stray_successes=stretch.stray_successes,
        earliest_start_s=served_before_s or start_s,
        latest_end_s=served_after_s,
        last_denial_s=stretch.last_denial_s,
    )
