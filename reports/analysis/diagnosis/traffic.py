"""The requests under diagnosis, as arrays in the order that they were sent. What is unknown is NaN."""

import copy
import dataclasses
import functools
import math
from dataclasses import dataclass

import numpy as np

from telemetry.figures.clients import sender_sql
from telemetry.figures.replicas import as_scraped
from telemetry.figures.scope import Scope
from telemetry.records import NO_LIVE_UPSTREAMS, REPLICA_UNREACHABLE
from telemetry.scan import Floats, Indexes, Mask
from telemetry.service.requests import UNNAMED
from telemetry.sql import OTHER_WORK, REPLICA, SERVER_FAILED, SERVICE, STALLED, UNANSWERED, is_one_of
from telemetry.store.db import Db

Intervals = tuple[Floats, Floats]  # each request's start and end

MOST_ROWS = 200_000  # beyond this, an even sample stands for them all
UNANSWERED_KIND = "unanswered"  # in place of the outcome `cancelled`
_WHOLE_REPLY_SHARE = 0.95  # a first token this late in a reply came with the rest of it

_FIRST_MS = "coalesce(ttft_ms, header_ms)"
_NUMBERS = {
    "sent_s": "epoch(sent_at)",
    "latency_ms": "latency_ms",
    "first_ms": f"if({_FIRST_MS} < {_WHOLE_REPLY_SHARE} * latency_ms OR output_tokens = 1, {_FIRST_MS}, NULL)",
    "ttft_ms": "ttft_ms",
    "tpot_ms": "tpot_ms",
    "infer_ms": "infer_ms",
    "max_gap_ms": "max_gap_ms",
    "doubt_ms": "doubt_ms",
    "prompt_tokens": "coalesce(prompt_tokens, asked_prompt_tokens)",
    "cached_tokens": "cached_tokens",
    "output_tokens": "output_tokens",
    "request_bytes": "request_bytes",
    "body_bytes": "body_bytes",
    "http_status": "http_status",
}
_FLAGS = {
    "is_ok": "outcome = 'ok'",
    "is_other_work": OTHER_WORK,
    "is_failed": SERVER_FAILED,
    "is_silent": f"outcome = 'timeout' OR {UNANSWERED} OR {STALLED} OR http_status = 504",
    "is_unreached": f"http_status = 502 OR {is_one_of('error', (NO_LIVE_UPSTREAMS, REPLICA_UNREACHABLE))}",
    "is_superseded": "outcome = 'superseded'",
    "is_other": "is_other",
}
_LABELS = {
    "kind": "kind",
    "flaw": "flaw",
    "service": SERVICE,
    "outcome": f"if({UNANSWERED}, '{UNANSWERED_KIND}', outcome)",
    "workload": "concat_ws(' ', workload, model, kind, api, streamed, is_other, prompt_tokens IS NULL)",
}


@dataclass
class Traffic:
    sent_s: Floats
    latency_ms: Floats
    first_ms: Floats  # until a stream's first token, or its headers. NaN for a reply that came whole
    ttft_ms: Floats
    tpot_ms: Floats
    infer_ms: Floats
    max_gap_ms: Floats
    doubt_ms: Floats
    prompt_tokens: Floats
    cached_tokens: Floats
    output_tokens: Floats
    request_bytes: Floats
    body_bytes: Floats
    http_status: Floats
    is_ok: Mask
    is_other_work: Mask  # so its time says nothing
    is_failed: Mask
    is_silent: Mask  # it ended because somebody tired of waiting
    is_unreached: Mask  # a proxy could get no reply from a replica
    is_superseded: Mask
    is_other: Mask  # another client's, from a log that was added to a run of ours
    # Each of these holds places in `names`.
    replica: Indexes
    client: Indexes
    kind: Indexes
    flaw: Indexes
    service: Indexes
    outcome: Indexes
    workload: Indexes  # requests of one workload can be expected to cost alike
    names: dict[str, list[str]]
    stride: int  # how many requests each row stands for
    end_s: Floats = dataclasses.field(init=False)
    is_among: Mask | None = None  # if set, `sent_in` gives only these
    is_held: Mask = dataclasses.field(init=False)  # it waited through a silence, so its time says nothing of speed

    def __post_init__(self) -> None:
        self.end_s = self.sent_s + np.nan_to_num(self.latency_ms) / 1000
        self.is_held = np.zeros(len(self), bool)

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

    @property
    def lacks_token_times(self) -> bool:
        return bool(np.isnan(self.tpot_ms).all())

    def sent_in(self, start_s: float, end_s: float) -> Indexes:
        """Both ends count."""
        rows = np.arange(np.searchsorted(self.sent_s, start_s), np.searchsorted(self.sent_s, end_s, "right"))
        return rows if self.is_among is None else rows[self.is_among[rows]]

    def among(self, rows: Indexes) -> "Traffic":
        """One model's, with every row still in its place."""
        view = copy.copy(self)
        view.is_among = np.zeros(len(self), bool)
        view.is_among[rows] = True
        return view

    def sharing(self, own: Intervals, others: Intervals) -> Floats:
        """How many requests on its replica were within `others`, on average over each request's `own` interval."""
        sharing, (own_from_s, own_to_s), (from_s, to_s) = np.full(len(self), math.nan), own, others
        is_counted, is_asked = (to_s > from_s) & ~self.is_failed, (own_to_s > own_from_s) & ~self.is_failed
        for replica in np.unique(self.replica[is_counted]):
            counted, asked = (mask & (self.replica == replica) for mask in (is_counted, is_asked))
            moments = np.concatenate((from_s[counted], to_s[counted]))
            order = np.argsort(moments, kind="stable")
            level, moments = np.cumsum(np.where(order < counted.sum(), 1, -1)), moments[order]
            area = np.concatenate(([0], np.cumsum(level[:-1] * np.diff(moments))))
            shared_s = np.interp(own_to_s[asked], moments, area) - np.interp(own_from_s[asked], moments, area)
            itself_s = np.fmax(0, np.minimum(own_to_s, to_s) - np.maximum(own_from_s, from_s))[asked]
            sharing[asked] = np.maximum(0, shared_s - itself_s) / (own_to_s - own_from_s)[asked] * self.stride
        return sharing


def _all_requests(scope: Scope) -> str:
    """What a flowing reply has sent so far is timed like a whole one."""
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


def read_traffic(db: Db, scope: Scope, count: float, condition: str = "true") -> Traffic:
    """The `count` requests that meet `condition`."""
    stride = max(1, math.ceil(count / MOST_ROWS))
    columns = [f"coalesce(({sql})::DOUBLE, 'nan') AS _{name}" for name, sql in _NUMBERS.items()]
    columns += [f"coalesce({sql}, false) AS _{name}" for name, sql in _FLAGS.items()]
    labels = {"replica": as_scraped(db, scope, REPLICA), "client": sender_sql(db, scope)} | _LABELS
    columns += [f"{sql} AS _{name}" for name, sql in labels.items()]
    workloads = "SELECT run_id, concat_ws(' ', source, scenario, coalesce(target, name, run_id)) AS workload FROM runs"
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
