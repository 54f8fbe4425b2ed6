"""The replicas' readings in a scope: which of them count, how far apart they are, and their counters' growth.

Growth needs the readings in order, and a month of them takes long to sort. So figures first cut a long span into
blocks. A block is even if each process only went on counting upwards from the block before. It then stands as one row,
of its last counts and its highest gauges, which leaves every sum and maximum exact. In an uneven block something may
have restarted, so its readings are kept one by one.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from telemetry.figures.scope import Scope
from telemetry.records import EventCode
from telemetry.scrape.counters import IS_READING_SQL, MEAN_GAP_S, SAME_START_S, growth_sql, proxies_sql
from telemetry.signals import COUNTERS, OUTPUT_TOKENS, PREEMPTIONS, PROMPT_TOKENS, Signal
from telemetry.sql import is_one_of, quote, second_of
from telemetry.store.db import Db
from telemetry.units import iso

BLOCK_S = 300
MOST_SORTED = 200_000  # with more readings than this, they are cut into blocks
_BLOCK = f"{second_of('ts')} // {BLOCK_S}"
PEAK_COLUMNS = ("running", "waiting", "kv_used_share", "interval_s")
_MOST_RANGES = 50  # of time in one condition, which lets the store skip the rows outside them


@dataclass(frozen=True)
class Blocks:
    table: str  # like `samples`, with a row for each replica's block
    uneven: frozenset[int]

    @property
    def is_uneven(self) -> str:
        """SQL for whether a row, of `samples` or of `table`, lies in an uneven block."""
        firsts = sorted(block for block in self.uneven if block - 1 not in self.uneven)
        lasts = sorted(block for block in self.uneven if block + 1 not in self.uneven)
        if len(firsts) > _MOST_RANGES:
            return f"{_BLOCK} IN ({', '.join(map(str, sorted(self.uneven)))})"
        ranges = (
            f"ts >= TIMESTAMPTZ '{iso(first * BLOCK_S)}' AND ts < TIMESTAMPTZ '{iso((last + 1) * BLOCK_S)}'"
            for first, last in zip(firsts, lasts, strict=True)
        )
        return f"({' OR '.join(ranges) or 'false'})"


@dataclass(frozen=True)
class Readings:
    scope: Scope
    replicas: list[str]
    proxied: list[str]  # URLs that are really a proxy, whose readings are left out
    step_s: int  # from one reading to the next, at the slowest source
    is_logged: bool  # they are from servers' logs, which have no counters and are silent while a server is idle
    blocks: Blocks | None  # None if there are too few readings to need them

    @property
    def has_counters(self) -> bool:
        return bool(self.replicas) and not self.is_logged

    @property
    def rows(self) -> str:
        return f"(FROM samples WHERE {self._condition})"

    @property
    def rows_by_block(self) -> str:
        """For counters, and for the highest of each of `PEAK_COLUMNS`. A row may stand for a whole block."""
        if self.blocks is None:
            return self.rows
        return f"""(FROM samples WHERE {self._condition} AND {self.blocks.is_uneven}
            UNION ALL BY NAME FROM {self.blocks.table} WHERE {self._condition} AND NOT {self.blocks.is_uneven})"""

    @property
    def _condition(self) -> str:
        """SQL for the rows of `samples` that count."""
        terms = [self.scope.where("samples"), IS_READING_SQL]
        if not self.is_logged:
            terms.append("log_role IS NULL")
        if self.proxied:
            terms.append(f"NOT {is_one_of('replica', self.proxied)}")
        return " AND ".join(terms)

    @property
    def moment(self) -> str:
        """The second that a reading's step began in, so that replicas can be set side by side."""
        return second_of("ts") if self.step_s == 1 else f"({second_of('ts')} // {self.step_s} * {self.step_s})"

    def during(self, spans_s: Iterable[tuple[float, float]]) -> str:
        """The growth of every counter in some spans, which is quick while they are short."""
        parts = [replace(self, scope=self.scope.within(start_s - self.step_s, end_s)) for start_s, end_s in spans_s]
        no_rows = f"(FROM {self.growth()} WHERE false)"  # it gives the columns when there are no spans
        return f"({' UNION ALL '.join([no_rows, *(part.growth() for part in parts)])})"

    def growth(self, counters: Sequence[Signal] = COUNTERS) -> str:
        """As `growth_sql` gives it."""
        return f"({growth_sql(self.rows, counters=counters)})"

    def growth_table(self, db: Db) -> str:
        """The readings with the growth of the counters that are followed moment by moment."""
        counters = (OUTPUT_TOKENS, PROMPT_TOKENS, PREEMPTIONS)
        grown = ", ".join(counter.growth_column for counter in counters)
        return db.remembered_table(
            f"""SELECT replica, epoch_us(ts) / 1e6 AS at_s, span_s, running, kv_used_share, {grown}
                FROM {self.growth(counters)}"""
        )

    def growth_by_block(self, counters: Sequence[Signal] = COUNTERS) -> str:
        """For sums, maxima and restarts."""
        return f"({growth_sql(self.rows_by_block, MEAN_GAP_S, counters)})"


def readings_in(db: Db, scope: Scope) -> Readings:
    """A server's log counts only where nothing was scraped: it has another name for the same replica."""
    whole = _of_runs(db, Scope(scope.run_ids))
    if scope.since_s is None and scope.until_s is None:
        return whole
    # A part begins and ends inside a block, and its first whole block has none before it.
    edges = []
    if scope.since_s is not None:
        first_block = int(scope.since_s) // BLOCK_S
        edges += [first_block, first_block + 1]
    if scope.until_s is not None:
        edges.append(int(scope.until_s) // BLOCK_S)
    blocks = whole.blocks and replace(whole.blocks, uneven=whole.blocks.uneven.union(edges))
    return _readings_of(db, replace(scope, kind=None), whole.proxied, blocks)


def _of_runs(db: Db, scope: Scope) -> Readings:
    """A proxy is known by its readings, or by a header that only the scraper saw."""
    [(count,)] = db.remembered(f"SELECT count(*) FROM {scope.table('samples')}")
    blocks = _blocks(db, scope) if count > MOST_SORTED else None
    samples = f"(FROM {scope.table('samples')} WHERE {blocks.is_uneven if blocks else 'true'})"
    proxied = db.remembered(
        f"""{proxies_sql(samples)}
            UNION SELECT subject FROM events WHERE {scope.runs} AND code = {quote(EventCode.PROXIED_SCRAPE)}"""
    )
    return _readings_of(db, scope, sorted(url for (url,) in proxied), blocks)


class _Source(NamedTuple):
    replica: str
    is_logged: bool
    step_s: int
    readings: int


def _sources(db: Db, scope: Scope, blocks: Blocks | None) -> list[_Source]:
    is_whole = scope.since_s is None and scope.until_s is None
    rows, count = (blocks.table, "sum(readings)") if blocks and is_whole else (scope.table("samples"), "count(*)")
    found = db.remembered(
        f"""SELECT replica, log_role NOT NULL, ceil(coalesce(max(interval_s), 1))::INT, {count}
            FROM {rows} WHERE {IS_READING_SQL} GROUP BY 1, 2"""
    )
    return [_Source(*row) for row in found]


def _readings_of(db: Db, scope: Scope, proxied: list[str], blocks: Blocks | None) -> Readings:
    sources = [source for source in _sources(db, scope, blocks) if source.replica not in proxied]
    used = [source for source in sources if not source.is_logged] or sources
    return Readings(
        scope=scope,
        replicas=sorted(source.replica for source in used),
        proxied=proxied,
        step_s=max((source.step_s for source in used), default=1),
        is_logged=any(source.is_logged for source in used),
        blocks=blocks if sum(source.readings for source in used) > MOST_SORTED else None,
    )


def _blocks(db: Db, scope: Scope) -> Blocks:
    """A block is uneven if some replica's start time moved, its count of tokens fell, or its readings began anew."""
    ends = {c: f"arg_max({c.sql}, ts)" if c.can_fall else f"max({c.sql})" for c in COUNTERS}
    columns = [f"{end} AS {counter.name}" for counter, end in ends.items() if counter.has_column]
    columns += [f"max({name}) AS {name}" for name in ("ts", "process_started_s", *PEAK_COLUMNS)]
    if others := [f"{quote(counter.name)}: {end}" for counter, end in ends.items() if not counter.has_column]:
        columns.append(f"MAP {{{', '.join(others)}}} AS other_signals")
    tokens = "output_tokens_total"
    table = db.remembered_table(
        f"""SELECT run_id, replica, log_role, {_BLOCK} AS block, {", ".join(columns)},
                count(*) AS readings, min({tokens}) AS fewest, min(process_started_s) AS earliest_s,
                arg_min({tokens}, ts) > fewest OR arg_max({tokens}, ts) < max({tokens}) AS has_fallen
            FROM {scope.table("samples")} WHERE {IS_READING_SQL} GROUP BY run_id, replica, log_role, block"""
    )
    uneven = db.remembered(
        f"""SELECT block FROM {table} WINDOW w AS (PARTITION BY run_id, replica, log_role ORDER BY block)
            QUALIFY has_fallen OR fewest < lag({tokens}) OVER w OR lag(block) OVER w IS DISTINCT FROM block - 1
                OR greatest(process_started_s, lag(process_started_s) OVER w)
                    - least(earliest_s, lag(earliest_s) OVER w) > {SAME_START_S}"""
    )
    return Blocks(table, frozenset(block for (block,) in uneven))
