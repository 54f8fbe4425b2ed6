"""What a check is given, and what it gives back."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from reports.analysis.capacity.ceiling import FALL_SHARE
from reports.analysis.diagnosis.codes import FindingCode
from reports.charts.panels import Panel
from telemetry.errors import BadInput, suggestion
from telemetry.figures.outages import HUNG_S, SHORTEST_S
from telemetry.figures.replicas import deltas
from telemetry.figures.scope import Scope
from telemetry.figures.series import noted_events
from telemetry.records import Event
from telemetry.results import Figures, GeneratorFigures
from telemetry.signals import Signal
from telemetry.spans import join_neighbours
from telemetry.sql import FAILED
from telemetry.store.db import Db, SqlRow

SCRAPE = "each replica's own /metrics (--replica on a run, or 'tidegauge watch')"


@dataclass(frozen=True)
class Thresholds:
    outage_s: float = SHORTEST_S
    hung_s: float = HUNG_S
    proxy_lag_s: float = 3
    loop_restarts: float = 3
    loop_gap_s: float = 1800
    bypass_requests: float = 10
    bypass_share: float = 0.1
    imbalance_ratio: float = 4
    sustained_s: float = 10
    slow_factor: float = 3
    knee_drop: float = FALL_SHARE
    kv_share: float = 0.95
    memory_share: float = 0.05
    lump_tpot_ms: float = 0.2


def parse_thresholds(pairs: Sequence[str]) -> Thresholds:
    values, names = {}, [field.name for field in dataclasses.fields(Thresholds)]
    for pair in pairs:
        name, _, text = pair.partition("=")
        if name not in names:
            raise BadInput(f"--threshold: there is no threshold '{name}'. {suggestion(name, names)}")
        try:
            values[name] = float(text)
        except ValueError:
            values[name] = math.nan
        if not 0 < values[name] < 1e9:
            raise BadInput(f"--threshold {name} takes a number above zero, as in {name}={getattr(Thresholds, name):g}.")
    return Thresholds(**values)


@dataclass(kw_only=True)
class Finding:
    code: FindingCode
    start_s: float
    end_s: float
    title: str  # a clause, such as "nothing was served for 33 s"
    observed: str
    inferred: str | None = None
    remedy: str
    subject: str | None = None
    evidence: dict[str, Any]
    generator: GeneratorFigures | None = None  # more evidence, where the finding is about the generator
    query: str
    chart: Panel | Signal
    # Findings near in time that share a story are one incident. The highest rank leads it.
    stories: tuple[str, ...]
    rank: int

    @property
    def duration_s(self) -> float:
        return self.end_s - self.start_s


@dataclass
class RuledOut:
    code: FindingCode
    evidence: str


@dataclass
class NotChecked:
    code: FindingCode
    needs: str


CheckResult = Finding | RuledOut | NotChecked


@dataclass
class CheckContext:
    db: Db
    scope: Scope
    span_s: tuple[float, float]
    figures: Figures
    is_fpga: bool
    limits: Thresholds

    @functools.cached_property
    def readings(self) -> str:
        """A table of the replicas' readings, with their counters' growth."""
        self.db.execute(
            f"CREATE OR REPLACE TEMP TABLE _readings AS SELECT *, epoch(ts) AS at_s FROM {deltas(self.scope)}"
        )
        return "_readings"

    @functools.cached_property
    def replicas(self) -> list[str]:
        return [row["replica"] for row in self.db.rows(f"SELECT DISTINCT replica FROM {self.readings} ORDER BY 1")]

    @functools.cached_property
    def events(self) -> list[Event]:
        return noted_events(self.db, self.scope)

    @functools.cached_property
    def follows_fpga_counters(self) -> bool:
        """It takes two readings to see a counter start again."""
        return bool(self.db.value(f"SELECT count(*) > 1 FROM {self.scope.table('fpga_samples')}"))

    def has(self, table: str, condition: str = "true") -> bool:
        return self.db.exists(f"FROM {self.scope.table(table)} WHERE {condition}")

    def during(self, start_s: float, end_s: float) -> Scope:
        return self.scope.within(start_s, end_s)

    def where(self, table: str, start_s: float, end_s: float, margin_s: float = 3) -> str:
        """The FROM and WHERE of an evidence query."""
        near = self.during(math.floor(start_s - margin_s), math.ceil(end_s + margin_s))
        return f"FROM {table} WHERE {near.where(table)}"

    def served(self, start_s: float, end_s: float) -> SqlRow:
        counts = f"count(*) FILTER (outcome = 'ok') AS ok, count(*) FILTER ({FAILED}) AS failed"
        return self.db.one(f"SELECT {counts} FROM {self.during(start_s, end_s).requests}")

    def stretches(self, moments: str, gap_s: float, *aggregates: str) -> list[SqlRow]:
        """Joins rows of `subject` and `at_s` that are at most `gap_s` apart into `start_s`, `end_s` and `n`.

        This is `join_neighbours` for rows that are too many to fetch. A property test holds the two equal.
        """
        window = "OVER (PARTITION BY subject ORDER BY at_s)"
        return self.db.rows(
            f"""SELECT subject, min(at_s) AS start_s, max(at_s) AS end_s, {", ".join(("count(*) AS n", *aggregates))}
                FROM (SELECT *, sum(fresh) {window} AS stretch FROM (
                    SELECT *, coalesce(at_s - lag(at_s) {window} > {gap_s}, true)::INT AS fresh FROM ({moments})))
                GROUP BY subject, stretch ORDER BY start_s, subject"""
        )


def overlaps(start_s: float, end_s: float, others: Iterable[Finding], margin_s: float = 0) -> bool:
    return any(other.start_s - margin_s <= end_s and start_s <= other.end_s + margin_s for other in others)


def joined(stretches: Iterable[SqlRow], belong: Callable[[SqlRow, SqlRow], bool], *summed: str) -> list[SqlRow]:
    """Neighbours that `belong` together become one stretch, with their `n` and their `summed` columns added up."""

    def merge(first: SqlRow, second: SqlRow) -> SqlRow:
        return first | {"end_s": second["end_s"]} | {key: first[key] + second[key] for key in ("n", *summed)}

    return join_neighbours(stretches, belong, merge)
