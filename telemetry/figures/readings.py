"""The replicas' readings in a scope: which of them count, how far apart they are, and their counters' growth.

Growth needs the readings in order, and a month of them takes long to sort. So figures first cut a long span into
blocks. A block is even if each process only went on counting upwards from the block before. It then stands as one row,
of its last counts and its highest gauges, which leaves every sum and maximum exact.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from telemetry.figures.scope import Scope
from telemetry.records import EventCode
from telemetry.scrape.counters import IS_READING_SQL, MEAN_GAP_S, SAME_START_S, growth_sql, proxies_sql
from telemetry.signals import COUNTERS, OUTPUT_TOKENS, PROCESS_STARTED, Signal
from telemetry.sql import is_one_of, quote, second_of
from telemetry.store.db import Db

BLOCK_S = 300
MOST_SORTED = 200_000  # readings
_BLOCK = f"{second_of('ts')} // {BLOCK_S}"
_PEAKS = ("running", "waiting", "kv_used_share", "interval_s")


@dataclass(frozen=True)
class Readings:
    scope: Scope
    replicas: list[str]
    proxied: list[str]  # URLs that are really a proxy, whose readings are left out
    step_s: int  # from one reading to the next, at the slowest source
    is_logged: bool  # they are from servers' logs, which have no counters and are silent while a server is idle
    uneven_blocks: list[int] | None  # None if there are too few readings to need blocks

    @property
    def has_counters(self) -> bool:
        return bool(self.replicas) and not self.is_logged

    @property
    def rows(self) -> str:
        terms = [IS_READING_SQL, *["log_role IS NULL"] * (not self.is_logged)]
        terms += [f"NOT {is_one_of('replica', self.proxied)}"] if self.proxied else []
        return f"(FROM {self.scope.table('samples')} WHERE {' AND '.join(terms)})"

    @property
    def moment(self) -> str:
        """The second that a reading's step began in, so that replicas can be set side by side."""
        return second_of("ts") if self.step_s == 1 else f"({second_of('ts')} // {self.step_s} * {self.step_s})"

    def during(self, spans_s: Iterable[tuple[float, float]]) -> str:
        """The growth of every counter in some spans, which is quick while they are short."""
        parts = [replace(self, scope=self.scope.within(start_s - self.step_s, end_s)) for start_s, end_s in spans_s]
        return f"({' UNION ALL '.join([f'(FROM {self.growth()} WHERE false)', *(part.growth() for part in parts)])})"

    def growth(self, counters: Sequence[Signal] = COUNTERS) -> str:
        """As `growth_sql` gives it."""
        return f"({growth_sql(self.rows, counters=counters)})"

    def growth_by_block(self, counters: Sequence[Signal] = COUNTERS) -> str:
        """For sums, maxima and restarts. A row may stand for a whole block."""
        rows = self.rows
        if self.uneven_blocks is not None:
            rows = f"(FROM {self.uneven_rows} UNION ALL BY NAME {self._ends_of_even_blocks(counters)})"
        return f"({growth_sql(rows, MEAN_GAP_S, counters)})"

    @property
    def uneven_rows(self) -> str:
        return f"(FROM {self.rows} WHERE {self._is_uneven})"

    @property
    def _is_uneven(self) -> str:
        return f"{_BLOCK} IN ({', '.join(map(str, [-1, *(self.uneven_blocks or ())]))})"

    def _ends_of_even_blocks(self, counters: Sequence[Signal]) -> str:
        ends = ", ".join(
            f"{f'arg_max({signal.sql}, ts)' if signal.can_fall else f'max({signal.sql})'} AS {signal.name}"
            for signal in dict.fromkeys((PROCESS_STARTED, OUTPUT_TOKENS, *counters))
        )
        others = ", ".join(f"{quote(counter.name)}: {counter.name}" for counter in counters if not counter.has_column)
        return f"""SELECT *{f", MAP {{{others}}} AS other_signals" if others else ""} FROM (
            SELECT run_id, replica, max(ts) AS ts, {ends}, {", ".join(f"max({name}) AS {name}" for name in _PEAKS)}
            FROM {self.rows} WHERE NOT {self._is_uneven} GROUP BY run_id, replica, {_BLOCK})"""


def readings_in(db: Db, scope: Scope) -> Readings:
    """A server's log counts only where nothing was scraped: it has another name for the same replica."""
    whole = _of_runs(db, Scope(scope.run_ids))
    if scope.since_s is None and scope.until_s is None:
        return whole
    # The first block of a part has none before it.
    first = [] if scope.since_s is None else [int(scope.since_s) // BLOCK_S + shift for shift in (0, 1)]
    uneven_blocks = None if whole.uneven_blocks is None else whole.uneven_blocks + first
    return _survey(db, replace(scope, kind=None), whole.proxied, uneven_blocks)


def _of_runs(db: Db, scope: Scope) -> Readings:
    """A proxy is known by its readings, or by a header that only the scraper saw."""
    found = _survey(db, scope, [], None)
    if sum(count for *_, count in _sources(db, scope)) > MOST_SORTED:
        found = replace(found, uneven_blocks=_uneven_blocks(db, found))
    samples = scope.table("samples") if found.uneven_blocks is None else found.uneven_rows
    proxied = db.remembered(
        f"""{proxies_sql(samples)}
            UNION SELECT subject FROM events WHERE {scope.runs} AND code = {quote(EventCode.PROXIED_SCRAPE)}"""
    )
    return _survey(db, scope, sorted(url for (url,) in proxied), found.uneven_blocks)


def _sources(db: Db, scope: Scope) -> list[tuple[str, bool, int, int]]:
    return db.remembered(
        f"""SELECT replica, log_role NOT NULL, ceil(coalesce(max(interval_s), 1))::INT, count(*)
            FROM {scope.table("samples")} WHERE {IS_READING_SQL} GROUP BY 1, 2"""
    )


def _survey(db: Db, scope: Scope, proxied: list[str], uneven_blocks: list[int] | None) -> Readings:
    sources = [source for source in _sources(db, scope) if source[0] not in proxied]
    used = [source for source in sources if not source[1]] or sources
    return Readings(
        scope=scope,
        replicas=sorted(replica for replica, *_ in used),
        proxied=proxied,
        step_s=max((step_s for _, _, step_s, _ in used), default=1),
        is_logged=any(is_logged for _, is_logged, *_ in used),
        uneven_blocks=uneven_blocks if sum(count for *_, count in used) > MOST_SORTED else None,
    )


def _uneven_blocks(db: Db, readings: Readings) -> list[int]:
    """Those in which some replica's start time moved, its count of tokens fell, or its readings began anew."""
    tokens = "output_tokens_total"
    blocks = db.remembered(
        f"""SELECT block FROM (
                SELECT run_id, replica, {_BLOCK} AS block, min({tokens}) AS fewest, max({tokens}) AS most,
                    arg_min({tokens}, ts) > fewest OR arg_max({tokens}, ts) < most AS has_fallen,
                    min(process_started_s) AS earliest_s, max(process_started_s) AS latest_s
                FROM {readings.rows} GROUP BY run_id, replica, block)
            WINDOW w AS (PARTITION BY run_id, replica ORDER BY block)
            QUALIFY has_fallen OR fewest < lag(most) OVER w OR lag(block) OVER w IS DISTINCT FROM block - 1
                OR greatest(latest_s, lag(latest_s) OVER w) - least(earliest_s, lag(earliest_s) OVER w)
                    > {SAME_START_S}"""
    )
    return sorted({block for (block,) in blocks})
