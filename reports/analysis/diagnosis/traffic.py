"""The requests under diagnosis, as arrays in the order that they were sent. What is unknown is NaN."""

import dataclasses
import functools
import math
from dataclasses import dataclass
from typing import Annotated, Any, get_type_hints

import numpy as np

from telemetry.figures.clients import sender_sql
from telemetry.figures.replicas import as_scraped
from telemetry.figures.scope import Scope
from telemetry.live.recent import EARLIER
from telemetry.records import NO_LIVE_UPSTREAMS, REPLICA_UNREACHABLE
from telemetry.scan import Floats, Indexes, Mask
from telemetry.service.requests import UNNAMED
from telemetry.sql import OTHER_WORK, REPLICA, SERVER_FAILED, SERVICE, STALLED, UNANSWERED, is_one_of
from telemetry.store.db import Db
from telemetry.wire.pace import LUMP_TPOT_MS

MOST_ROWS = 200_000  # beyond this, an even sample stands for them all
UNANSWERED_KIND = "unanswered"  # in place of the outcome `cancelled`

_FIRST_MS = "coalesce(ttft_ms, header_ms)"
# A first token that is followed so closely by the end came with the rest of its reply.
_LUMP_MS = f"least(0.05 * latency_ms, greatest(5, {LUMP_TPOT_MS} * output_tokens))"
_IS_SILENT = f"outcome = 'timeout' OR {UNANSWERED} OR {STALLED} OR http_status = 504"
_IS_UNREACHED = f"http_status = 502 OR {is_one_of('error', (NO_LIVE_UPSTREAMS, REPLICA_UNREACHABLE))}"
_IS_REFUSED = "outcome IN ('http_error', 'connect_error') AND http_status IS DISTINCT FROM 504"
_WORKLOAD = "concat_ws(' ', workload, model, kind, api, streamed, is_other, prompt_tokens IS NULL)"


@dataclass
class Traffic:
    """Each array is read by the SQL in its annotation, or else from the column of its name."""

    sent_s: Annotated[Floats, "epoch(sent_at)"]
    latency_ms: Floats
    # Until a stream's first token, or its headers. NaN for a reply that came whole.
    first_ms: Annotated[Floats, f"if(latency_ms - {_FIRST_MS} > {_LUMP_MS} OR output_tokens = 1, {_FIRST_MS}, NULL)"]
    ttft_ms: Floats
    tpot_ms: Floats
    infer_ms: Floats
    queue_ms: Floats
    prefill_ms: Floats
    max_gap_ms: Floats
    doubt_ms: Floats
    prompt_tokens: Annotated[Floats, "coalesce(prompt_tokens, asked_prompt_tokens)"]
    cached_tokens: Floats
    output_tokens: Floats
    request_bytes: Floats
    body_bytes: Floats
    http_status: Floats
    is_ok: Annotated[Mask, "outcome = 'ok'"]
    is_other_work: Annotated[Mask, OTHER_WORK]  # than was asked for, so its time says nothing of speed
    is_failed: Annotated[Mask, SERVER_FAILED]
    is_silent: Annotated[Mask, _IS_SILENT]  # it ended because somebody tired of waiting
    is_unreached: Annotated[Mask, _IS_UNREACHED]  # a proxy could get no reply from a replica
    is_superseded: Annotated[Mask, "outcome = 'superseded'"]
    is_other: Mask  # another client's, from a log that was added to a run of ours
    is_refused: Annotated[Mask, _IS_REFUSED]  # it was turned away, so it gave the server no work
    is_held: Annotated[Mask, "false"]  # it waited through a silence or an outage, so its time says nothing of speed
    is_earlier: Annotated[Mask, "false"]  # it is from before the time that is searched, and shows only what is usual
    # Each of these holds indexes into the list of the same name in `names`, or UNNAMED.
    replica: Indexes
    client: Indexes
    kind: Indexes
    flaw: Indexes
    service: Annotated[Indexes, SERVICE]
    request: Annotated[Indexes, "NULL::VARCHAR"]  # its id, if those were asked for
    outcome: Annotated[Indexes, f"if({UNANSWERED}, '{UNANSWERED_KIND}', outcome)"]
    workload: Annotated[Indexes, _WORKLOAD]  # requests of one workload can be expected to cost alike
    names: dict[str, list[str]]
    stride: int  # how many requests each row stands for

    @functools.cached_property
    def end_s(self) -> Floats:
        return self.sent_s + np.nan_to_num(self.latency_ms) / 1000

    def __len__(self) -> int:
        return len(self.sent_s)

    @property
    def replicas(self) -> list[str]:
        return self.names["replica"]

    @property
    def clients(self) -> list[str]:
        return self.names["client"]

    @functools.cached_property
    def longest_s(self) -> float:
        return float((self.end_s - self.sent_s).max(initial=0))

    def sent_in(self, start_s: float, end_s: float) -> Indexes:
        """The rows that were sent in a span, both ends included."""
        return np.arange(np.searchsorted(self.sent_s, start_s), np.searchsorted(self.sent_s, end_s, "right"))

    def open_in(self, start_s: float, end_s: float) -> Indexes:
        rows = self.sent_in(start_s - self.longest_s, end_s)
        return np.compress(self.end_s[rows] >= start_s, rows)

    def on_replica(self, replica: str | None, rows: Indexes) -> Indexes:
        """Those of `rows` that went to that replica, or all of them if there is no replica of that name."""
        if replica not in self.replicas:
            return rows
        return np.compress(self.replica[rows] == self.replicas.index(replica), rows)

    def take(self, rows: Indexes) -> "Traffic":
        return dataclasses.replace(self, **{name: getattr(self, name)[rows] for name in _COLUMNS})

    def after(self, earlier: "Traffic") -> "Traffic":
        """This traffic with `earlier` put in front. The earlier labels are renumbered, so that ours stay valid."""
        columns, names = {name: getattr(earlier, name) for name in _COLUMNS}, {}
        columns["is_earlier"] = np.ones(len(earlier), bool)
        for label, own in self.names.items():
            places = {name: place for place, name in enumerate(dict.fromkeys([*own, *earlier.names[label]]))}
            columns[label] = np.array([*map(places.get, earlier.names[label]), UNNAMED])[columns[label]]
            names[label] = list(places)
        joined: dict[str, Any] = {name: np.concatenate((columns[name], getattr(self, name))) for name in _COLUMNS}
        return dataclasses.replace(self, names=names, **joined)


def _sql_of(kind: object) -> dict[str, str]:
    """For each of the arrays of that type."""
    hints = {field.name: field.type for field in dataclasses.fields(Traffic)}
    own = (name for name, bare in get_type_hints(Traffic).items() if bare == kind)
    return {name: getattr(hints[name], "__metadata__", [name])[0] for name in own}


_NUMBERS, _FLAGS, _LABELS = _sql_of(Floats), _sql_of(Mask), _sql_of(Indexes)
_COLUMNS = (*_NUMBERS, *_FLAGS, *_LABELS)


def _all_requests(scope: Scope) -> str:
    """SQL for every request. An open reply that is still streaming counts as a whole one of its length so far."""
    return f"""(SELECT *, false AS is_other FROM {scope.requests}
        UNION ALL SELECT *, false FROM {scope.table("open_requests")} WHERE outcome = 'ok'
        UNION ALL SELECT *, true FROM {scope.table("other_requests")} WHERE outcome NOT NULL)"""


def _labelled(db: Db, table: str, column: str) -> tuple[list[str], Indexes]:
    """A text column's values in order, and each row's place among them."""
    names = f"""(SELECT name, row_number() OVER (ORDER BY name) - 1 AS place
        FROM (SELECT DISTINCT {column} AS name FROM {table} WHERE {column} NOT NULL))"""
    places = db.arrays(
        f"""SELECT coalesce(place, {UNNAMED}) AS place
            FROM {table} t LEFT JOIN {names} ON {column} = name ORDER BY t.rowid"""
    )
    return [name for (name,) in db.tuples(f"SELECT name FROM {names} ORDER BY place")], places["place"]


def read_traffic(db: Db, scope: Scope, count: float, condition: str = "true", with_ids: bool = False) -> Traffic:
    """The requests that meet `condition`. `count` is how many there are, and decides whether they are sampled."""
    stride = max(1, math.ceil(count / MOST_ROWS))
    columns = [f"coalesce(({sql})::DOUBLE, 'nan') AS _{name}" for name, sql in _NUMBERS.items()]
    columns += [f"coalesce({sql}, false) AS _{name}" for name, sql in _FLAGS.items()]
    labels = _LABELS | {"replica": as_scraped(db, scope, REPLICA), "client": sender_sql(db, scope)}
    if with_ids:
        labels |= {"request": "request_id", "client": f"coalesce({labels['client']}, client)"}
    columns += [f"{sql} AS _{name}" for name, sql in labels.items()]
    workload = "concat_ws(' ', source, scenario, coalesce(target, name, run_id))"
    workloads = (
        f"SELECT run_id, {workload} AS workload FROM runs UNION ALL SELECT '{EARLIER}', min({workload}) FROM runs"
    )
    db.execute(
        f"""CREATE OR REPLACE TEMP TABLE _traffic AS SELECT {", ".join(columns)}
            FROM (FROM {_all_requests(scope)} WHERE {condition} AND hash(sent_at, latency_ms) % {stride} = 0)
            LEFT JOIN ({workloads}) USING (run_id) ORDER BY ALL"""
    )
    plain = ", ".join(f"_{name} AS {name}" for name in (*_NUMBERS, *_FLAGS))
    arrays, names = db.arrays(f"SELECT {plain} FROM _traffic ORDER BY rowid"), {}
    for label in labels:
        names[label], arrays[label] = _labelled(db, "_traffic", f"_{label}")
    db.execute("DROP TABLE _traffic")
    return Traffic(names=names, stride=stride, **arrays)
