"""The evidence that every step of a diagnosis is given. Each part is read from the store when it is first used."""

import functools
import math
import re
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, replace

import numpy as np
from msgspec import Struct

from reports.analysis.diagnosis.expectation import Expectation, Measure, learn
from reports.analysis.diagnosis.scan import threshold_for
from reports.analysis.diagnosis.thresholds import Thresholds
from reports.analysis.diagnosis.traffic import SERVER_FAILED, Tally, Traffic, read_tally, read_traffic
from reports.analysis.report import Report
from telemetry.figures.clients import sender_sql
from telemetry.figures.readings import Readings, readings_in
from telemetry.figures.scope import Scope
from telemetry.figures.series import noted_events
from telemetry.records import Event, EventCode
from telemetry.results import Figures
from telemetry.signals import OUTPUT_TOKENS, PREEMPTIONS, PROMPT_TOKENS
from telemetry.spans import join_neighbours
from telemetry.sql import FAILED, is_one_of
from telemetry.store.db import Db
from telemetry.units import DAY_S


class Served(Struct):
    ok: int
    failed: int


@dataclass
class Stretch:
    subject: str
    start_s: float
    end_s: float
    moments: int
    aggregates: tuple[float, ...]


def _machine(address: str) -> str:
    return re.sub(r"(:\d+)?(/.*)?$", "", address).lower()


@dataclass
class CheckContext:
    db: Db
    scope: Scope  # all that is searched, which is more than the reader asked for if they have zoomed in
    report: Future[Report]  # of what they asked for. It is worked out beside the search
    is_fpga: bool
    is_closed_load: bool  # our own users, who send less when the server is slow
    limits: Thresholds
    is_live: bool = False

    @property
    def figures(self) -> Figures:
        return self.report.result().figures

    @functools.cached_property
    def sender(self) -> str:
        """SQL for the name that a request's client has in `traffic`."""
        return sender_sql(self.db, self.scope)

    @functools.cached_property
    def tally(self) -> Tally:
        return read_tally(self.db, self.scope)

    @functools.cached_property
    def traffic(self) -> Traffic:
        return read_traffic(self.db, self.scope, self.tally.sent.sum())

    @functools.cached_property
    def failures(self) -> Traffic:
        """Read apart, so that a few are not lost when the rest are sampled."""
        return read_traffic(self.db, self.scope, self.tally.failed.sum(), SERVER_FAILED)

    @functools.cached_property
    def expectations(self) -> dict[Measure, Expectation]:
        return learn(self.traffic)

    @functools.cached_property
    def readings(self) -> Readings:
        return readings_in(self.db, self.scope)

    @property
    def replicas(self) -> list[str]:
        return self.readings.replicas

    @property
    def step_s(self) -> int:
        return self.readings.step_s

    @functools.cached_property
    def growth(self) -> str:
        """A table of the replicas' readings, with the growth of the counters that are followed moment by moment."""
        counters = (OUTPUT_TOKENS, PROMPT_TOKENS, PREEMPTIONS)
        grown = ", ".join(counter.growth_column for counter in counters)
        self.db.execute(
            f"""CREATE OR REPLACE TEMP TABLE _growth AS
                SELECT replica, epoch_us(ts) / 1e6 AS at_s, span_s, running, kv_used_share, {grown}
                FROM {self.readings.growth(counters)}"""
        )
        return "_growth"

    @functools.cached_property
    def events(self) -> list[Event]:
        return noted_events(self.db, self.scope)

    @functools.cached_property
    def follows_fpga_counters(self) -> bool:
        """It takes two readings to see a counter start again."""
        return bool(self.db.value(f"SELECT count(*) > 1 FROM {self.scope.table('fpga_samples')}"))

    def threshold(self, chances: float) -> float:
        """A live search is repeated all day, so it asks for the evidence that the whole day's post-mortem would."""
        return threshold_for(chances * (max(1, DAY_S / max(np.ptp(self.tally.second), 1)) if self.is_live else 1))

    def events_of(self, *codes: EventCode) -> list[Event]:
        """In time order, however many other events there are."""
        rows = self.db.remembered(
            f"""SELECT epoch(ts), source, code, text, subject FROM {self.scope.table("events")}
                WHERE {is_one_of("code", codes)} ORDER BY ts, text"""
        )
        return [Event(*row) for row in rows]

    def replica_on(self, host: str) -> str | None:
        """The one replica at an exporter's or a host's address, or failing that on its machine."""
        replicas = {*self.replicas, *self.traffic.replicas}
        address = host.partition("/")[0]
        if address in replicas:
            return address
        there = [replica for replica in replicas if _machine(replica) == _machine(host)]
        return there[0] if len(there) == 1 else None

    def is_sustained(self, stretch: Stretch) -> bool:
        """For a stretch of readings. One alone may have caught an instant."""
        return stretch.moments > 1 and stretch.moments * self.step_s >= self.limits.sustained_s

    def has(self, table: str, condition: str = "true") -> bool:
        return self.db.exists(f"FROM {self.scope.table(table)} WHERE {condition}")

    def during(self, start_s: float | None, end_s: float | None) -> Scope:
        return self.scope.within(start_s, end_s)

    def where(self, table: str, start_s: float, end_s: float, margin_s: float = 3) -> str:
        """The FROM and WHERE of an evidence query."""
        near = self.during(math.floor(start_s - margin_s), math.ceil(end_s + margin_s))
        return f"FROM {table} WHERE {near.where(table)}"

    def served(self, start_s: float, end_s: float) -> Served:
        counts = f"count(*) FILTER (outcome = 'ok'), count(*) FILTER ({FAILED})"
        return Served(*self.db.values(f"SELECT {counts} FROM {self.during(start_s, end_s).requests}"))

    def stretches(self, moments: str, gap_s: float, *aggregates: str) -> list[Stretch]:
        """Joins rows of `subject` and `at_s` that are at most `gap_s` apart.

        This is `join_neighbours` for rows that are too many to fetch. A property test holds the two equal.
        """
        window = "OVER (PARTITION BY subject ORDER BY at_s)"
        rows = self.db.tuples(
            f"""SELECT subject::VARCHAR, min(at_s) AS start_s, max(at_s), {", ".join(("count(*)", *aggregates))}
                FROM (SELECT *, sum(fresh) {window} AS stretch FROM (
                    SELECT *, coalesce(at_s - lag(at_s) {window} > {gap_s}, true)::INT AS fresh FROM ({moments})))
                GROUP BY subject, stretch ORDER BY start_s, subject"""
        )
        return [Stretch(subject, start_s, end_s, count, tuple(rest)) for subject, start_s, end_s, count, *rest in rows]


def joined(stretches: Iterable[Stretch], belong: Callable[[Stretch, Stretch], bool]) -> list[Stretch]:
    """Neighbours that `belong` together become one stretch. Its first aggregate is added up, and the rest are kept."""

    def merge(first: Stretch, second: Stretch) -> Stretch:
        summed = tuple(a + b for a, b in zip(first.aggregates[:1], second.aggregates[:1], strict=True))
        moments = first.moments + second.moments
        return replace(first, end_s=second.end_s, moments=moments, aggregates=summed + first.aggregates[1:])

    return join_neighbours(stretches, belong, merge)
