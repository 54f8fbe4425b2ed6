"""The last minutes of a live run, in memory, so that it can be judged as a finished one would be.

Requests that are still open stand in it as if the run had stopped just now. During an incident, the time before it
is kept and its middle is dropped, or a long one would become its own baseline and seem to be over.
"""

from collections.abc import Sequence

from telemetry.records import Batch, EventCode, Outcome, Request
from telemetry.sql import STALLED, is_one_of, quote
from telemetry.store.db import in_memory
from telemetry.store.loader import insert_batches
from telemetry.store.schema import TIME_COLUMNS
from telemetry.store.unanswered import mark_unanswered_sql

_LONGEST_S, _SHORTEST_S, _MOST_REQUESTS = 1200, 120, 10_000
_KEPT_OF_AN_INCIDENT = 0.15  # of the usual span, at each of its ends
_TRIM_EVERY_S = 30
_ONGOING = "ongoing"  # in place of a worker
_STILL_HOLDS = {
    "requests": f"worker = {quote(_ONGOING)}",
    "connections": "closed_at IS NULL",
    "events": is_one_of("code", (EventCode.REPLICA_ADDRESS, EventCode.PROXIED_SCRAPE)),
}
_FIRST_WHOLE_REPLY_MS = 30_000  # how long one may take while none has ended


class RecentRows:
    def __init__(self, run_id: str, least_s: float = 0) -> None:
        self.db, self._run_id, self._least_s = in_memory(), run_id, least_s
        self.db.execute("SET threads = 1")
        self._ongoing: list[Request] = []
        self._trimmed_s = 0.0

    @property
    def silent(self) -> int:
        """How many open streams are giving no output."""
        return sum(request.outcome != Outcome.OK and request.streamed is not False for request in self._ongoing)

    def add(self, batches: list[Batch]) -> None:
        self.db.execute("DELETE FROM requests WHERE worker = ?", _ONGOING)
        insert_batches(self.db, self._run_id, batches)
        for batch in batches:
            ended = {request.request_id for request in batch.requests}
            self._ongoing = (
                [r for r in self._ongoing if r.request_id not in ended] if batch.ongoing is None else batch.ongoing
            )
        self.db.execute(mark_unanswered_sql("true"))
        self._insert_ongoing(self._ongoing)

    def _insert_ongoing(self, requests: Sequence[Request]) -> None:
        """A reply that is not streamed is silent until it ends, so it has hung only if it far outlasts the others."""
        if not requests:
            return
        longest_ms = self.db.value("SELECT max(latency_ms) FROM requests WHERE outcome = 'ok' AND streamed IS FALSE")
        for request in requests:
            request.worker = _ONGOING
        self.db.insert("requests", self._run_id, requests)
        self.db.execute(
            f"DELETE FROM requests WHERE worker = ? AND {STALLED} AND streamed IS FALSE AND latency_ms < ?",
            _ONGOING,
            2 * longest_ms if longest_ms else _FIRST_WHOLE_REPLY_MS,
        )

    def trim(self, now_s: float, harm_since_s: float | None) -> None:
        """Each table is made anew, since deleted rows would keep their memory."""
        if now_s - self._trimmed_s < _TRIM_EVERY_S:
            return
        self._trimmed_s, end_s = now_s, harm_since_s or now_s
        oldest_s = self.db.value(
            f"SELECT epoch(sent_at) FROM requests WHERE epoch(sent_at) < ? ORDER BY 1 DESC OFFSET {_MOST_REQUESTS}",
            end_s,
        )
        span_s = max(_SHORTEST_S, self._least_s, min(_LONGEST_S, end_s - (oldest_s or 0)))
        edge_s = _KEPT_OF_AN_INCIDENT * span_s
        for table, column in TIME_COLUMNS.items():
            at_s = f"epoch({column})"
            is_kept = (
                f"{at_s} BETWEEN {end_s - span_s} AND {end_s + edge_s} OR {at_s} > {now_s - max(edge_s, self._least_s)}"
            )
            still_holds = _STILL_HOLDS.get(table, "false")
            self.db.execute(f"CREATE OR REPLACE TABLE {table} AS FROM {table} WHERE {is_kept} OR {still_holds}")
