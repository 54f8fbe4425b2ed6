"""A run cut into equal blocks of time, each summed up, so that a comparison can resample them."""

import itertools
from dataclasses import dataclass

from telemetry.figures.scope import FAILED, STALLED, START_US, Scope
from telemetry.store.db import Db, Row

BLOCKS = 12
_SHARES = [n / 400 for n in range(1, 401)]


@dataclass
class Spreads:
    edges: list[float]
    blocks: list[list[int]]  # how many of each block's values are at most each edge


@dataclass
class Blocks:
    timings: dict[str, Spreads]
    sums: list[Row]  # seconds, tokens, sent, ended, failed, stalled, calls, valid, scored, expected


def cut_into_blocks(db: Db, scope: Scope) -> Blocks:
    span = db.one(f"SELECT min({START_US}) AS first, max({START_US}) + 1 AS last FROM {scope.requests}")
    if span["first"] is None:
        return Blocks({}, [])
    length_us = span["last"] - span["first"]

    def block(column: str) -> str:
        number = f"(epoch_us({column}) - {span['first']}) * {BLOCKS} // {length_us}"
        return f"least(greatest({number}, 0), {BLOCKS - 1}) AS block"

    # Tokens count where they arrived, if we saw that: by send time, a closed load's first block would get too many.
    ticks = scope.within(span["first"] / 1e6, span["last"] / 1e6).table("ticks")
    tokens = f"SELECT {block('ts')}, sum(output_tokens) AS tokens FROM {ticks}"
    if db.value(f"SELECT count(*) FROM {ticks}") < 4 * BLOCKS:
        tokens = f"SELECT {block('sent_at')}, sum(output_tokens) AS tokens FROM {scope.requests}"
    sums = [{"seconds": length_us / 1e6 / BLOCKS} for _ in range(BLOCKS)]
    for query in (
        tokens,
        f"""SELECT {block("sent_at")}, count_if({FAILED}) AS failed, failed + count_if(outcome = 'ok') AS ended,
            count(*) FILTER ({STALLED}) AS stalled, count(*) AS sent FROM {scope.requests}""",
        f"SELECT {block('ts')}, count_if(valid) AS valid, count(*) AS calls FROM {scope.table('tool_calls')}",
        (
            f"SELECT {block('ts')}, count_if(picked_expected) AS expected, count(picked_expected) AS scored "
            f"FROM {scope.table('tasks')}"
        ),
    ):
        for row in db.rows(f"{query} GROUP BY block"):
            sums[row.pop("block")] |= row
    timings = {}
    for name in ("latency_ms", "ttft_ms"):
        values = (
            f"(SELECT {block('sent_at')}, {name} AS x FROM {scope.requests} WHERE outcome = 'ok' AND x IS NOT NULL)"
        )
        if edges := sorted(set(db.value(f"SELECT quantile_disc(x, {_SHARES}) FROM {values}") or ())):
            counts = {
                row["block"]: row["h"]
                for row in db.rows(f"SELECT block, histogram(x, ?::DOUBLE[]) AS h FROM {values} GROUP BY block", edges)
            }
            timings[name] = Spreads(
                edges, [list(itertools.accumulate(counts.get(n, {}).get(e, 0) for e in edges)) for n in range(BLOCKS)]
            )
    return Blocks(timings, sums)
