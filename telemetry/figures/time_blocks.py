"""A run cut into equal blocks of time, each summed up, so that a comparison can resample them.

A block keeps no single timing. It keeps how many of its timings lie under each of 400 edges, which are percentiles of
the whole run, and that is enough to find a percentile of any set of blocks.
"""

import itertools
from dataclasses import dataclass, field

from telemetry.figures.readings import readings_in
from telemetry.figures.scope import Scope
from telemetry.metrics import DRAFT_ACCEPTANCE, OUTPUT_RATE, PREFILL_SPEED, SHARES, TIMINGS
from telemetry.sql import START_US, TIMED
from telemetry.store.db import Db
from telemetry.store.schema import TIME_COLUMNS
from telemetry.units import Quotient

BLOCKS = 12
_EDGE_SHARES = [rank / 400 for rank in range(1, 401)]
_FEWEST_TICKS_A_BLOCK = 4  # with fewer, tokens are placed by their requests' send times


@dataclass
class Histograms:
    edges: list[float]
    blocks: list[list[int]]  # how many of each block's values are at most each edge


@dataclass
class TimeBlocks:
    """By each metric's key, one entry for each block. A metric with no data is left out."""

    timings: dict[str, Histograms] = field(default_factory=dict)
    quotients: dict[str, list[Quotient]] = field(default_factory=dict)


def cut_into_blocks(db: Db, scope: Scope, tokens_per_s: float | None) -> TimeBlocks:
    """`tokens_per_s` is the reported rate. The blocks only say how evenly it came."""
    first_us, end_us = db.values(f"SELECT min({START_US}), max({START_US}) + 1 FROM {scope.requests}")
    found = TimeBlocks()
    if first_us is None:
        return found

    def block_of(table: str) -> str:
        number = f"(epoch_us({TIME_COLUMNS[table]}) - {first_us}) * {BLOCKS} // {end_us - first_us}"
        return f"least(greatest({number}, 0), {BLOCKS - 1})"

    # Tokens count where they arrived, if we saw that: by send time, a closed load's first block would get too many.
    table, rows = "ticks", scope.within(first_us / 1e6, end_us / 1e6).table("ticks")
    if db.value(f"SELECT count(*) FROM {rows}") < _FEWEST_TICKS_A_BLOCK * BLOCKS:
        table, rows = "requests", scope.requests
    tokens = dict(db.tuples(f"SELECT {block_of(table)}, coalesce(sum(output_tokens), 0) FROM {rows} GROUP BY 1"))
    if tokens_per_s and (total := sum(tokens.values())) > 0:
        block_s = total / tokens_per_s / BLOCKS
        found.quotients[OUTPUT_RATE.key] = [Quotient(tokens.get(block, 0), block_s) for block in range(BLOCKS)]

    # Where replies do not count their drafts, the replicas' counters may.
    grown = readings_in(db, scope).growth_by_block()
    sources = [
        *((share, share.table, scope.table(share.table)) for share in SHARES),
        (DRAFT_ACCEPTANCE, "samples", grown),
    ]
    for share, table, rows in sources:
        query = f"SELECT {block_of(table)}, {share.counts_sql} FROM {rows} GROUP BY 1"
        if counts := {block: Quotient(part, whole) for block, part, whole in db.tuples(query) if whole}:
            found.quotients.setdefault(share.key, [counts.get(block, Quotient(0, 0)) for block in range(BLOCKS)])

    for timing in (timing for timing in (*TIMINGS, PREFILL_SPEED) if timing.compared_percents):
        values = f"""(SELECT {block_of("requests")} AS block, {timing.sql} AS value FROM {scope.requests}
            WHERE {TIMED} AND value IS NOT NULL)"""
        if histograms := _histograms(db, values):
            found.timings[timing.key] = histograms
    return found


def _histograms(db: Db, values: str) -> Histograms | None:
    if not (edges := sorted(set(db.value(f"SELECT quantile_disc(value, {_EDGE_SHARES}) FROM {values}") or ()))):
        return None
    counts = dict(db.tuples(f"SELECT block, histogram(value, ?::DOUBLE[]) FROM {values} GROUP BY block", edges))
    in_each_bin = ([counts.get(block, {}).get(edge, 0) for edge in edges] for block in range(BLOCKS))
    return Histograms(edges, [list(itertools.accumulate(bins)) for bins in in_each_bin])
