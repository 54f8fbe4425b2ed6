"""The last minutes of a live run, in memory, so that it can be judged as a finished one would be.

During an incident, the time before it is kept and its middle is dropped, or a long one would become its own baseline
and seem to be over. Rows wait as they came until somebody asks, so a healthy run that nobody searches costs nothing.
"""

import functools
import math
from collections import deque
from typing import TYPE_CHECKING

import msgspec

from telemetry.live.open_requests import OpenRequests
from telemetry.records import FAILURES, Batch, EventCode, Outcome, Request
from telemetry.service.open_requests import known_until_s
from telemetry.service.spells import Limits, Present
from telemetry.sql import UNANSWERED, is_one_of

if TYPE_CHECKING:
    from telemetry.store.db import Db

# The span that is kept lies between these lengths, and within them is as long as this many requests took.
_LONGEST_S = 1200
_SHORTEST_S = 120
_MOST_REQUESTS = 10_000
_KEPT_OF_AN_INCIDENT = 0.15  # of the usual span, at each of its ends
_TRIM_EVERY_S = 30
_MOST_PENDING = 5000  # requests, and batches. Past that, the oldest go unseen
_WATCH_AFTER_FAULT_S = 20  # timelines go on being made for this long after the last sign of a fault
_LOOK_EVERY_S = 1  # a new timeline is made at most this often
EARLIER = "earlier"  # in place of the run's id, on the requests that are kept only to show what is usual
_KEPT_HOURS = 12  # of earlier requests
_KEPT_OF_AN_HOUR = 128  # requests
_KEPT_AT_ANY_AGE = {
    "requests": f"run_id = '{EARLIER}'",
    "open_requests": "true",
    "connections": "closed_at IS NULL",
    "events": is_one_of("code", (EventCode.REPLICA_ADDRESS, EventCode.PROXIED_SCRAPE)),
}


class RecentRows:
    def __init__(self, run_id: str, least_s: float = 0) -> None:
        self.run_id, self._least_s = run_id, least_s
        self._open = OpenRequests()
        self._pending = deque[Batch]()  # not yet in `db`
        self._pending_requests = 0
        self._trimmed_s, self._last_fault_s = 0.0, -math.inf
        self._present = Present()
        self.unanswered = 0  # of all the requests so far, those whose clients gave up

    def add(self, batch: Batch) -> None:
        self._open.add(batch)
        self._pending.append(msgspec.structs.replace(batch, opened=[], progress=[], ongoing=None))
        self._pending_requests += len(batch.requests)
        faults_s = [known_until_s(request) for request in batch.requests if _is_fault(request)]
        faults_s += [probe.ts for probe in batch.probes if probe.is_alarming]
        faults_s += [sample.ts for sample in batch.samples if sample.healthy is False]
        self._last_fault_s = max([self._last_fault_s, *faults_s])
        while max(self._pending_requests, len(self._pending)) > _MOST_PENDING and len(self._pending) > 1:
            dropped = self._pending.popleft()
            self._pending_requests -= len(dropped.requests)
            self._pending[0].events = [*dropped.events, *self._pending[0].events]

    @functools.cached_property
    def db(self) -> "Db":
        from telemetry.store.db import in_memory  # DuckDB is slow to import

        db = in_memory()
        db.execute("SET threads = 1")
        return db

    def flush(self) -> None:
        """Brings `db` up to date."""
        from telemetry.store.loader import insert_batches
        from telemetry.store.unanswered import mark_unanswered_sql

        db, batches = self.db, [*self._pending, Batch(opened=list(self._open.told.values()))]
        self._pending, self._pending_requests = deque(), 0
        db.execute("DELETE FROM open_requests")
        insert_batches(db, self.run_id, batches)
        if db.exists("FROM requests WHERE outcome = 'cancelled'"):
            marked = f"SELECT count(*) FROM requests WHERE {UNANSWERED}"
            before = db.value(marked)
            db.execute(mark_unanswered_sql("true"))
            self.unanswered += db.value(marked) - before

    def may_have_fault(self, now_s: float) -> bool:
        """Whether there is anything that a timeline could find fault with."""
        return (
            bool(self._present.spells or self._present.suspected)
            or now_s - self._last_fault_s < _WATCH_AFTER_FAULT_S
            or any(map(_is_silent, self._open.cut_now()))
        )

    def present(self, now_s: float) -> Present:
        if now_s - self._present.at_s < _LOOK_EVERY_S:
            return self._present
        if not self.may_have_fault(now_s):
            self._present = Present(at_s=now_s)
            return self._present
        from telemetry.figures.scope import Scope
        from telemetry.service.timeline import timeline_of

        self.flush()
        self.trim(now_s, min((spell.start_s for spell in self._present.spells), default=None))
        self._present = timeline_of(self.db, Scope((self.run_id,)), is_live=True).present(now_s)
        return self._present

    def trim(self, now_s: float, harm_since_s: float | None) -> None:
        """Each table is made anew, since deleted rows would keep their memory."""
        from telemetry.store.schema import TIME_COLUMNS

        if now_s - self._trimmed_s < _TRIM_EVERY_S:
            return
        self._trimmed_s, end_s = now_s, harm_since_s or now_s
        oldest_s = self.db.value(
            f"SELECT epoch(sent_at) FROM requests WHERE epoch(sent_at) < ? ORDER BY 1 DESC OFFSET {_MOST_REQUESTS}",
            end_s,
        )
        span_s = max(_SHORTEST_S, self._least_s, min(_LONGEST_S, end_s - (oldest_s or 0)))
        edge_s = _KEPT_OF_AN_INCIDENT * span_s
        self._keep_as_earlier(end_s - span_s)
        for table, column in TIME_COLUMNS.items():
            at_s = f"epoch({column})"
            is_kept = (
                f"{at_s} BETWEEN {end_s - span_s} AND {end_s + edge_s} OR {at_s} > {now_s - max(edge_s, self._least_s)}"
            )
            at_any_age = _KEPT_AT_ANY_AGE.get(table, "false")
            self.db.execute(f"CREATE OR REPLACE TABLE {table} AS FROM {table} WHERE {is_kept} OR {at_any_age}")

    def _keep_as_earlier(self, before_s: float) -> None:
        """The first requests of each hour outlive the rest, so that a creep of hours does not become the usual."""
        self.db.execute(
            f"""CREATE OR REPLACE TABLE requests AS
                SELECT * REPLACE (if(epoch(sent_at) < {before_s}, '{EARLIER}', run_id) AS run_id) FROM requests
                QUALIFY epoch(sent_at) >= {before_s} OR (
                    row_number() OVER (PARTITION BY floor(epoch(sent_at) / 3600) ORDER BY sent_at) <= {_KEPT_OF_AN_HOUR}
                    AND dense_rank() OVER (ORDER BY floor(epoch(sent_at) / 3600) DESC) <= {_KEPT_HOURS})"""
        )


def _is_fault(request: Request) -> bool:
    return request.outcome in FAILURES or (request.outcome == Outcome.CANCELLED and _is_silent(request))


def _is_silent(request: Request) -> bool:
    output_ms = (request.ttft_ms or 0) + (request.tpot_ms or 0) * (request.output_tokens or 0)
    return (request.latency_ms or 0) - output_ms >= Limits().outage_s * 1000
