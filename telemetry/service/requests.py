"""The requests of one target, as the timeline reads them.

One pass counts them by the second. That shows every failure, and every place where a lane may have fallen silent. Only
the requests around those places are then read one by one.
"""

import functools
from dataclasses import dataclass

import numpy as np

from telemetry.figures.replicas import as_scraped
from telemetry.figures.scope import Scope
from telemetry.records import NO_LIVE_UPSTREAMS, Request
from telemetry.scan import Floats, Indexes, Mask
from telemetry.service.open_requests import as_if_cut
from telemetry.service.spells import WHOLE, Lane, services_of
from telemetry.sql import CUT_OFF, GENERATOR_FAULT, REPLICA, SERVER_FAILED, SERVICE, UNANSWERED, quote
from telemetry.store.db import Db
from telemetry.units import DAY_S

UNNAMED = -1  # in place of a replica, a client or a label
_SENT_S = "(epoch_us(sent_at) / 1e6)"
_END_S = f"({_SENT_S} + coalesce(latency_ms, 0) / 1000)"
_LAST_OUTPUT_MS = "least(latency_ms, ttft_ms + coalesce(tpot_ms * (output_tokens - 1), 0))"
# A failure is placed where service stopped for it, and any other request where it was sent.
_MOMENT_S = f"""CASE WHEN outcome IN ('truncated', 'stream_error') THEN {_END_S}
    WHEN (outcome = 'timeout' OR {UNANSWERED}) AND ttft_ms NOT NULL THEN {_SENT_S} + {_LAST_OUTPUT_MS} / 1000
    ELSE {_SENT_S} END"""
_NOTHING_LISTENING = f"""outcome = 'connect_error' OR error = {quote(NO_LIVE_UPSTREAMS)}
    OR (http_status = 502 AND contains(attempts, ', '))"""  # the proxy tried several replicas
# Of n random gaps at one pace, the longest is under ln(n) + 3 times their mean in 19 streams of 20.
_IS_STEADY = """max_gap_ms * (output_tokens - 2)
    < (tpot_ms * (output_tokens - 1) - max_gap_ms) * (ln(greatest(output_tokens, 1)) + 3) AND output_tokens > 2"""
_PLACES = f"_services.place AS service, coalesce(_replicas.place, {UNNAMED}) AS replica"
_WITH_PLACES = "JOIN _services USING (service) LEFT JOIN _replicas USING (replica)"
_COLUMNS = """sent_at, outcome, error, unanswered, http_status, model, api, kind, backend, attempts, streamed, ttft_ms,
    latency_ms, tpot_ms, max_gap_ms, doubt_ms, gap_doubt_ms, prompt_tokens, asked_prompt_tokens, cached_tokens,
    output_tokens, request_bytes, body_bytes"""


@dataclass
class Cells:
    """Counts for each second, lane and kind of request, in time order. A time is NaN where no request has it."""

    second: Floats
    service: Indexes
    replica: Indexes
    kind: Indexes
    sent: Floats
    served: Floats
    failed: Floats
    rejected: Floats  # those of the failed that got a 4xx
    unconnected: Floats  # and those that found nothing listening, by our own socket or by the proxy's word
    flawed: Floats  # and those that were answered with nonsense
    from_s: Floats  # while any of its requests was open
    until_s: Floats
    first_served_s: Floats  # when they were sent
    last_served_s: Floats
    first_ended_s: Floats  # of the served
    last_ended_s: Floats
    first_failed_s: Floats
    last_failed_s: Floats
    longest_silence_s: Floats

    @property
    def spans_in_a_day(self) -> float:
        """A live search is repeated all day, so it has so many times the chances of a false alarm."""
        return max(1, DAY_S / max(np.ptp(self.second), 1)) if len(self.second) else 1


@dataclass
class Rows:
    """Single requests. What is unknown is NaN."""

    service: Indexes
    replica: Indexes
    second: Floats  # of its cell
    sent_s: Floats
    first_s: Floats
    last_output_s: Floats
    end_s: Floats
    pause_s: Floats  # its longest between two tokens
    prompt_size: Floats  # in uncached tokens, or else in bytes
    reply_size: Floats
    is_streamed: Floats  # 1 or 0
    is_ok: Mask
    is_failed: Mask
    is_steady: Mask  # its tokens came at an even pace, however slow, so its longest gap was no pause
    is_cut: Mask  # still open, or open when its run stopped
    open_place: Indexes  # in `Requests.still_open`


class Requests:
    def __init__(self, db: Db, scope: Scope) -> None:
        self._db, self._scope, self._replica = db, scope, as_scraped(db, scope, REPLICA)
        self.still_open = open_as_if_cut(db, scope)
        db.execute(
            f"""CREATE OR REPLACE TEMP TABLE _cells AS SELECT *, {SERVICE} AS service, {self._replica} AS replica
                FROM (SELECT floor(at_s) AS second, model, api, kind, backend, attempts, count(*) AS sent,
                        count(ok_s) AS served, count(failed_s) AS failed,
                        count(failed_s) FILTER (http_status BETWEEN 400 AND 498) AS rejected,
                        count(failed_s) FILTER ({_NOTHING_LISTENING}) AS unconnected,
                        count(failed_s) FILTER (outcome = 'flawed') AS flawed,
                        min(sent_s) AS from_s, max(end_s) AS until_s, min(ok_s) AS first_served_s,
                        max(ok_s) AS last_served_s, min(ended_s) AS first_ended_s, max(ended_s) AS last_ended_s,
                        min(failed_s) AS first_failed_s, max(failed_s) AS last_failed_s,
                        max(silent_ms) / 1000 AS longest_silence_s
                    FROM (SELECT *, {_SENT_S} AS sent_s, {_END_S} AS end_s, {_MOMENT_S} AS at_s,
                            if(outcome = 'ok', sent_s, NULL) AS ok_s, if(outcome = 'ok', end_s, NULL) AS ended_s,
                            if(outcome != 'ok' AND {SERVER_FAILED}, at_s, NULL) AS failed_s,
                            if(outcome = 'ok' AND max_gap_ms NOT NULL, greatest(ttft_ms, max_gap_ms), latency_ms)
                                AS silent_ms
                        FROM {self._all}) GROUP BY 1, 2, 3, 4, 5, 6)"""
        )
        self.service_keys, self.replicas = _numbered(db, "service"), _numbered(db, "replica")
        numbers = [name for name in Cells.__dataclass_fields__ if name not in ("service", "replica", "kind")]
        self.cells = Cells(
            **db.arrays(
                f"""SELECT {_PLACES}, dense_rank() OVER (ORDER BY kind) - 1 AS kind,
                    {", ".join(f"coalesce({name}::DOUBLE, 'nan') AS {name}" for name in numbers)}
                    FROM _cells {_WITH_PLACES} ORDER BY second, 1, 2, 3"""
            )
        )

    @property
    def _all(self) -> str:
        scope = self._scope
        sources = [(scope.requests, "NULL"), (f"{scope.table('other_requests')} WHERE outcome NOT NULL", "NULL")]
        if self.still_open:
            sources.append(("_still_open", "rowid"))
        selects = (f"SELECT {_COLUMNS}, {place} AS open_place FROM {table}" for table, place in sources)
        return f"({' UNION ALL '.join(selects)})"

    @functools.cached_property
    def services(self) -> list[Lane]:
        return services_of(self.service_keys)

    @functools.cached_property
    def _pairs(self) -> list[tuple[int, int]]:
        """Each service with each replica that it was seen on."""
        width, is_named = len(self.replicas), self.cells.replica != UNNAMED
        seen = np.unique(self.cells.service[is_named] * width + self.cells.replica[is_named])
        return [divmod(int(pair), width) for pair in seen]

    def replicas_of(self, service: Lane) -> list[str]:
        return sorted({self.replicas[place] for own, place in self._pairs if service.contains(self.services[own])})

    @functools.cached_property
    def lanes(self) -> list[Lane]:
        """The whole, each service, and each replica of a service that has several."""
        lanes = [WHOLE, *self.services]
        for service in self.services:
            replicas = self.replicas_of(service)
            lanes += [Lane(service.model, service.is_embedding, name) for name in replicas if len(replicas) > 1]
        return list(dict.fromkeys(lanes))

    def on(self, lane: Lane, table: Cells | Rows, or_unnamed: bool = False) -> Mask:
        """A mask of the entries in that lane. `or_unnamed` adds those that name no replica, and so may be on any."""
        is_on: Mask = np.array([lane.service.contains(service) for service in self.services], bool)[table.service]
        if lane.replica is None:
            return is_on
        places = [self.replicas.index(lane.replica)] if lane.replica in self.replicas else []
        return is_on & np.isin(table.replica, [*places, UNNAMED] if or_unnamed else places)

    def rows(self, seconds: Floats) -> Rows:
        """The single requests in the cells of these seconds."""
        numbers = {
            "second": "second",
            "sent_s": _SENT_S,
            "first_s": f"{_SENT_S} + (ttft_ms - coalesce(doubt_ms, 0)) / 1000",
            "last_output_s": f"{_SENT_S} + if(outcome IN ('ok', 'flawed'), latency_ms, {_LAST_OUTPUT_MS}) / 1000",
            "end_s": _END_S,
            "pause_s": "(max_gap_ms - coalesce(gap_doubt_ms, 0)) / 1000",
            "prompt_size": """coalesce(prompt_tokens - coalesce(cached_tokens, 0), asked_prompt_tokens,
                request_bytes / 4)""",
            "reply_size": "if(outcome = 'ok', coalesce(output_tokens, body_bytes), NULL)",
            "is_streamed": "streamed::INT",
        }
        return Rows(
            **self._db.arrays(
                f"""SELECT {_PLACES}, outcome = 'ok' AS is_ok,
                        {SERVER_FAILED} AS is_failed, {CUT_OFF} AS is_cut, coalesce({_IS_STEADY}, false) AS is_steady,
                        coalesce(open_place, {UNNAMED}) AS open_place,
                        {", ".join(f"coalesce(({sql})::DOUBLE, 'nan') AS {name}" for name, sql in numbers.items())}
                    FROM (SELECT *, floor({_MOMENT_S}) AS second, {SERVICE} AS service,
                            {self._replica} AS replica FROM {self._all}
                        WHERE second IN (SELECT unnest(from_json(?, '["DOUBLE"]')))
                            AND outcome != 'superseded' AND NOT {GENERATOR_FAULT})
                    {_WITH_PLACES} ORDER BY sent_at, latency_ms""",
                str(np.unique(seconds).tolist()),
            )
        )


def _numbered(db: Db, column: str) -> list[str]:
    """That column's names in order. A table is left that gives each one's place."""
    db.execute(
        f"""CREATE OR REPLACE TEMP TABLE _{column}s AS SELECT *, row_number() OVER (ORDER BY {column}) - 1 AS place
            FROM (SELECT DISTINCT {column} FROM _cells WHERE {column} NOT NULL)"""
    )
    return [name for (name,) in db.tuples(f"SELECT {column} FROM _{column}s ORDER BY place")]


def open_as_if_cut(db: Db, scope: Scope) -> list[Request]:
    """The open requests, as if they were cut off now. They are also left in the table `_still_open`.

    One that has only just been sent has no latency yet, and is left out.
    """
    snapshots = f"{scope.table('open_requests')} WHERE latency_ms NOT NULL"
    if not db.exists(f"FROM {snapshots}"):
        return []
    heard_s = dict(db.tuples(f"SELECT worker, epoch(max(ts)) FROM ticks WHERE {scope.runs} GROUP BY worker"))
    requests = db.structs(Request, f"SELECT * REPLACE (epoch(sent_at) AS sent_at) FROM {snapshots} ORDER BY request_id")
    cut = [as_if_cut(request, heard_s.get(request.worker, 0)) for request in requests]
    with_open(db, scope.requests, cut)
    return cut


def with_open(db: Db, requests: str, cut: list[Request]) -> str:
    """A subquery of those `requests`, and of some open ones as if they were cut now."""
    db.execute("CREATE OR REPLACE TEMP TABLE _still_open AS FROM requests LIMIT 0")
    db.insert("_still_open", "", cut)
    return f"(FROM {requests} UNION ALL FROM _still_open)"
