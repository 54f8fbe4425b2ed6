"""The evidence that every step of a diagnosis is given. Each part is read from the store when it is first used."""

import functools
import math
import re
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np
from msgspec import Struct

from reports.analysis.diagnosis.lanes import LaneModel, grouped, is_timed
from reports.analysis.diagnosis.thresholds import FEWEST_TO_LEARN, Thresholds
from reports.analysis.diagnosis.traffic import Traffic, read_traffic
from reports.analysis.report import Report
from telemetry.figures.clients import sender_sql
from telemetry.figures.readings import Readings, readings_in
from telemetry.figures.scope import Scope
from telemetry.figures.series import noted_events
from telemetry.figures.stretches import Stretch, stretches
from telemetry.records import Event, EventCode
from telemetry.results import Figures
from telemetry.scan import Indexes, threshold_for
from telemetry.service.requests import Cells
from telemetry.service.spells import Lane, Limits, Spell, State
from telemetry.service.timeline import Timeline, timeline_of
from telemetry.sql import FAILED, SERVER_FAILED, is_one_of
from telemetry.store.db import Db

VLLM = "vllm"
LLAMA_CPP = "llama.cpp"
SGLANG = "sglang"
_PROGRAMS = (VLLM, LLAMA_CPP, SGLANG)
# How many requests `unsampled_lane` reads from before a harm, and from within it.
_UNSAMPLED_BASELINE = 3000
_UNSAMPLED_HARMED = 1500


class Served(Struct):
    ok: int
    failed: int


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
    earlier: Scope | None = None  # requests from before `scope`, which show how fast its servers can be

    @property
    def figures(self) -> Figures:
        return self.report.result().figures

    @functools.cached_property
    def sender(self) -> str:
        """SQL for the name that a request's client has in `traffic`."""
        return sender_sql(self.db, self.scope)

    @functools.cached_property
    def program(self) -> str | None:
        """The model server, by what it said of itself or by its log. None unless there is just one."""
        said = self.db.value(
            f"""SELECT lower(string_agg(said, ' ')) FROM (
                SELECT coalesce(server->>'program', if((server->>'slots') NOT NULL, '{LLAMA_CPP}', NULL)) AS said
                FROM runs WHERE {self.scope.runs}
                UNION SELECT format FROM imports WHERE {self.scope.runs})"""
        )
        named = [program for program in _PROGRAMS if program.replace(".", "") in (said or "").replace(".", "")]
        return named[0] if len(named) == 1 else None

    @functools.cached_property
    def timeline(self) -> Timeline:
        limits = self.limits
        own = Limits(limits.outage_s, limits.stall_s, limits.hung_s, limits.background_share)
        return timeline_of(self.db, self.scope, own, self.is_live)

    @property
    def cells(self) -> Cells:
        return self.timeline.requests.cells

    @functools.cached_property
    def traffic(self) -> Traffic:
        return self._with_holds(read_traffic(self.db, self.scope, self.cells.sent.sum()))

    def _with_holds(self, traffic: Traffic) -> Traffic:
        """Marks the requests that waited through a silence, or through an outage in which others gave up."""
        for spell in self.timeline.spells:
            if spell.state is State.SILENT or (spell.is_outage and spell.held):
                traffic.is_held[self.open_in(spell, traffic)] = True
        return traffic

    def service_of(self, traffic: Traffic, place: int) -> Lane:
        requests = self.timeline.requests
        return requests.services[requests.service_keys.index(traffic.names["service"][place])]

    def on_service(self, service: Lane, traffic: Traffic, rows: Indexes) -> Indexes:
        places = range(len(traffic.names["service"]))
        is_own = np.array([service.contains(self.service_of(traffic, place)) for place in places], bool)
        return np.compress(is_own[traffic.service[rows]], rows)

    def open_in(self, spell: Spell, traffic: Traffic) -> Indexes:
        """The rows that were open on a spell's lane during it. A row that names no replica may have been on any."""
        rows = traffic.sent_in(spell.start_s - traffic.longest_s - 0.001, spell.end_s - 0.001)
        rows = self.on_service(spell.lane.service, traffic, rows[traffic.end_s[rows] >= spell.start_s - 0.001])
        if spell.lane.replica is None:
            return rows
        is_there = np.array([name == spell.lane.replica for name in traffic.replicas] + [True])  # UNNAMED is -1
        return np.compress(is_there[traffic.replica[rows]], rows)

    @functools.cached_property
    def failures(self) -> Traffic:
        """The failed requests. They are read separately, so that a few are not lost when the rest are sampled."""
        return read_traffic(self.db, self.scope, self.cells.failed.sum(), SERVER_FAILED)

    @functools.cached_property
    def lanes(self) -> list[LaneModel]:
        earlier = read_traffic(self.db, self.earlier, 0) if self.earlier else None
        return self._lanes_of(self.traffic, earlier if self.traffic.stride == 1 else None)

    def lanes_in(self, service: Lane) -> list[LaneModel]:
        return [lane for lane in self.lanes if service.contains(lane.service)]

    def _lanes_of(self, traffic: Traffic, earlier: Traffic | None) -> list[LaneModel]:
        lanes = []
        for rows in grouped(traffic.service, np.flatnonzero(~traffic.is_refused)):
            own, place = traffic.take(rows), int(traffic.service[rows[0]])
            if earlier:
                both = own.after(earlier)
                is_alike = np.isin(both.workload, own.workload) & (both.service == place) & ~both.is_refused
                own = both.take(np.flatnonzero(is_alike & (~both.is_earlier | (both.end_s < own.sent_s[0]))))
            if (is_timed(own) & ~own.is_earlier).sum() >= FEWEST_TO_LEARN:
                lanes.append(LaneModel(self.service_of(traffic, place), own, rows, self.is_fpga, self.is_closed_load))
        return lanes

    def unsampled_lane(self, lane: LaneModel, onset_s: float, from_s: float) -> LaneModel | None:
        """A sample cannot be replayed, so this reads every request from just before the onset and after `from_s`."""
        sent_s, stride = lane.traffic.sent_s, lane.traffic.stride
        first = int(np.searchsorted(sent_s, onset_s)) - math.ceil(_UNSAMPLED_BASELINE / stride)
        last = int(np.searchsorted(sent_s, from_s)) + _UNSAMPLED_HARMED // stride
        first_s, last_s = sent_s[max(first, 0)], sent_s[min(last, len(sent_s) - 1)]
        spans_s = (first_s, onset_s), (from_s, last_s)
        windows = " OR ".join(f"({self.during(*span_s).where('requests')})" for span_s in spans_s)
        traffic = self._with_holds(read_traffic(self.db, self.during(first_s, last_s), 0, windows))
        return next((own for own in self._lanes_of(traffic, None) if own.service == lane.service), None)

    @functools.cached_property
    def readings(self) -> Readings:
        return readings_in(self.db, self.scope)

    @property
    def replicas(self) -> list[str]:
        return self.readings.replicas

    @property
    def step_s(self) -> int:
        return self.readings.step_s

    @property
    def growth(self) -> str:
        return self.readings.growth_table(self.db)

    @functools.cached_property
    def events(self) -> list[Event]:
        return noted_events(self.db, self.scope)

    @functools.cached_property
    def follows_fpga_counters(self) -> bool:
        """It takes two readings to see a counter start again."""
        return bool(self.db.value(f"SELECT count(*) > 1 FROM {self.scope.table('fpga_samples')}"))

    def threshold(self, chances: float) -> float:
        """A live search is repeated all day, so it asks for the evidence that the whole day's post-mortem would."""
        return threshold_for(chances * (self.cells.spans_in_a_day if self.is_live else 1))

    def events_of(self, *codes: EventCode) -> list[Event]:
        """Every event with one of those codes, in time order."""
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

    def has(self, table: str, condition: str = "true") -> bool:
        return self.db.exists(f"FROM {self.scope.table(table)} WHERE {condition}")

    def during(self, start_s: float | None, end_s: float | None) -> Scope:
        return self.scope.within(start_s, end_s)

    def where(self, table: str, start_s: float, end_s: float, margin_s: float = 3) -> str:
        """The FROM and WHERE of an evidence query."""
        near = self.during(math.floor(start_s - margin_s), math.ceil(end_s + margin_s))
        return f"FROM {table} WHERE {near.where(table)}"

    def evidence(
        self, columns: str, table: str, start_s: float, end_s: float, order: str = "ts", margin_s: float = 3
    ) -> str:
        """An evidence query: the rows of a table during a span and just around it."""
        return f"SELECT {columns} {self.where(table, start_s, end_s, margin_s)} ORDER BY {order}"

    def in_steps(self, columns: str, start_s: float, end_s: float) -> str:
        """An evidence query: the aggregate `columns` of the requests, in steps through a span and around it."""
        length_s = end_s - start_s
        tables = ["requests", "other_requests"] if self.traffic.is_other.any() else ["requests"]
        rows = " UNION ALL ".join(self.where(table, start_s, end_s, length_s) for table in tables)
        step = f"time_bucket(INTERVAL {max(1, math.ceil(length_s / 5))} SECONDS, sent_at)"
        return f"SELECT {step} AS start, {columns} FROM ({rows}) GROUP BY ALL ORDER BY ALL"

    def served(self, start_s: float, end_s: float) -> Served:
        counts = f"count(*) FILTER (outcome = 'ok'), count(*) FILTER ({FAILED})"
        return Served(*self.db.values(f"SELECT {counts} FROM {self.during(start_s, end_s).requests}"))

    def stretches(self, moments: str, gap_s: float, *aggregates: str) -> list[Stretch]:
        return stretches(self.db, moments, gap_s, *aggregates)
