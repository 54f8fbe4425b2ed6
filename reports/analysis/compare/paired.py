"""Two runs of the very same requests, compared request by request.

Resampling each run by itself counts the traffic's own ups and downs as doubt, though both runs had the same ones. Here
the only doubt is which run a time came from. So the two runs' times are swapped at random, a block of neighbouring
requests at a time, and a change is real if swapping hardly ever makes one as large.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from reports.analysis.compare.changes import CONFIDENCE, LEAST_MS, Change, change_between
from reports.analysis.compare.verdict import ChangeVerdict
from telemetry.figures.scope import Scope
from telemetry.metrics import LATENCY, TPOT, TTFT, Percentile, Timing
from telemetry.scan import Floats
from telemetry.sql import TIMED
from telemetry.store.db import Db

_LEAST_MATCHED_SHARE = 0.9  # of each run's answered requests
_MOST_BLOCKS = 60
_FEWEST_BLOCKS = 10
_LEAST_IN_A_BLOCK = 4  # requests
_SWAPS = 600  # how many times the blocks are swapped at random
_MOST_PAIRS = 20_000  # a longer run is thinned to this, since every swap holds a copy of its times
FAR_SLOWER = 2  # a request that took more than this many times as long as its twin is counted


@dataclass
class FarSlower:
    """The requests that were far slower in one run than in the other."""

    timing: Timing
    slower_in_a: int
    slower_in_b: int


@dataclass
class Pairing:
    requests: int
    tallies: list[FarSlower]
    changes: list[Change]
    has_equal_replies: bool  # in length

    def with_trade_off(self, changes: list[Change]) -> list[Change]:
        """If equal replies begin no later and end sooner, every token comes sooner, and a slower pace harms nobody.

        That is what a higher limit on sequences does to a queue.
        """
        verdicts = {change.metric: change.verdict for change in changes}
        first, whole = (verdicts.get(timing.percentile(50)) for timing in (TTFT, LATENCY))
        if not (self.has_equal_replies and whole is ChangeVerdict.BETTER and first is not ChangeVerdict.WORSE):
            return changes
        pace = TPOT.percentile(50)
        return [
            replace(c, verdict=None) if (c.metric, c.verdict) == (pace, ChangeVerdict.WORSE) else c for c in changes
        ]


def paired(db: Db, a: Scope, b: Scope, changes: list[Change], min_change: float) -> Pairing | None:
    """None unless nearly every request has its twin. Those of `changes` that are percentiles are judged anew."""
    timings = list({c.metric.timing.key: c.metric.timing for c in changes if isinstance(c.metric, Percentile)}.values())
    if not timings:
        return None
    sides = [f"({_keyed(scope, timings)})" for scope in (a, b)]
    pairs = f"{sides[0]} a JOIN {sides[1]} b USING (session, turn)"
    matched, equal_share, most = db.values(
        f"""SELECT count(*), coalesce(avg((a.output_tokens = b.output_tokens)::INTEGER), 0),
            greatest((SELECT count(*) FROM {sides[0]}), (SELECT count(*) FROM {sides[1]})) FROM {pairs}"""
    )
    if matched < max(_LEAST_MATCHED_SHARE * most, _FEWEST_BLOCKS * _LEAST_IN_A_BLOCK):
        return None
    columns = ", ".join(f"coalesce({side}.{t.key}, 'nan')::DOUBLE AS {side}_{t.key}" for t in timings for side in "ab")
    arrays = db.arrays(f"SELECT {columns} FROM {pairs} ORDER BY a.sent_at")
    tallies, judged = [], dict[str, Change]()
    for timing in timings:
        logs = np.log(np.maximum([arrays[f"{side}_{timing.key}"] for side in "ab"], LEAST_MS))
        logs = logs[:, np.isfinite(logs).all(axis=0)]
        if timing.counts_from_send:
            rises = logs[1] - logs[0]
            slower_in_a = int((-rises > math.log(FAR_SLOWER)).sum())
            slower_in_b = int((rises > math.log(FAR_SLOWER)).sum())
            tallies.append(FarSlower(timing, slower_in_a, slower_in_b))
        if logs.shape[1] >= _FEWEST_BLOCKS * _LEAST_IN_A_BLOCK:
            own = [c for c in changes if isinstance(c.metric, Percentile) and c.metric.timing is timing]
            stride = 1 + logs.shape[1] // _MOST_PAIRS
            judged |= {c.metric.key: c for c in _judged_by_swapping(own, logs[:, ::stride], min_change)}
    narrowed = [judged.get(change.metric.key, change) for change in changes]
    return Pairing(matched, tallies, narrowed, equal_share >= _LEAST_MATCHED_SHARE)


def _keyed(scope: Scope, timings: list[Timing]) -> str:
    """SQL that keys requests by session and turn. A session's id is its run's salt, and then its place in the plan."""
    return f"""SELECT regexp_replace(session_id, '^[^-]*-', '') AS session, sent_at, output_tokens,
            row_number() OVER (PARTITION BY session_id ORDER BY sent_at) AS turn,
            {", ".join(f"{timing.sql} AS {timing.key}" for timing in timings)}
        FROM {scope.requests} QUALIFY {TIMED}"""


def _judged_by_swapping(changes: list[Change], logs: Floats, min_change: float) -> Iterator[Change]:
    """A permutation test of each percentile. `logs` has A's log times in its first row, and B's in its second."""
    count = logs.shape[1]
    blocks = min(_MOST_BLOCKS, count // _LEAST_IN_A_BLOCK)
    block_of_pair = np.arange(count) * blocks // count
    swapped = (np.random.default_rng(0).random((_SWAPS, blocks)) < 0.5)[:, block_of_pair]
    # The shift that all pairs share is taken out of B. Left in, it would make each swap of steady times look large.
    aligned = logs - [[0], [np.median(logs[1] - logs[0])]]
    in_a, in_b = (np.sort(np.where(swapped, aligned[1 - side], aligned[side]), axis=1) for side in (0, 1))
    for change in changes:
        # One that is not judged, or that has too few requests beyond it, stays so.
        if change.verdict and change.interval and isinstance(change.metric, Percentile):
            rank = math.ceil(count * change.metric.percent / 100) - 1
            margin = np.quantile(np.abs(in_b[:, rank] - in_a[:, rank]), CONFIDENCE, method="higher")
            a, b = np.sort(logs, axis=1)[:, rank]
            narrowed = change_between(change.metric, float(a), float(b), float(margin), min_change)
            yield change if narrowed.verdict is ChangeVerdict.UNKNOWN else narrowed
