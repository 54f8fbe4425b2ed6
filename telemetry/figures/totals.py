"""Counts, percentiles and throughput."""

from collections.abc import Sequence

import msgspec

from telemetry.figures.period import period_of
from telemetry.figures.scope import Scope
from telemetry.metrics import REQUEST_SHARES, TIMINGS
from telemetry.records import FAILURES, Outcome, Request
from telemetry.results import ErrorCount, OutcomeCounts, Spread, Totals
from telemetry.sql import (
    CACHED_SHARE,
    FAILED,
    LAST_SEEN_US,
    OTHER_WORK,
    STALLED,
    START_US,
    TIMED,
    UNANSWERED,
    is_one_of,
)
from telemetry.store.db import Db
from telemetry.units import ratio, utc

_SHOWN_ERRORS = 5
_SHOWN_SLOWEST = 10


class _Sums(msgspec.Struct):
    output_tokens: int | None
    prompt_tokens: int | None
    estimated: int
    stalled: int
    unanswered: int
    cached_share: float | None
    first_sent_us: int | None
    last_seen_us: int | None


def spreads(db: Db, expressions: Sequence[str], source: str) -> list[Spread]:
    parts = (f"(quantile_disc({sql}, [0.50, 0.95, 0.99]), max({sql}), count({sql}))" for sql in expressions)
    found = db.values(f"SELECT {', '.join(parts)} FROM {source}")
    return [Spread(ranks[0], ranks[1], ranks[2], most, count) if count else Spread() for ranks, most, count in found]


def spread(db: Db, expression: str, source: str) -> Spread:
    return spreads(db, [expression], source)[0]


def _sums(db: Db, scope: Scope) -> _Sums:
    return db.struct(
        _Sums,
        f"""SELECT sum(output_tokens) AS output_tokens, sum(prompt_tokens) AS prompt_tokens,
            count(*) FILTER (tokens_estimated) AS estimated, count(*) FILTER ({STALLED}) AS stalled,
            count(*) FILTER ({UNANSWERED}) AS unanswered,
            {CACHED_SHARE} AS cached_share,
            min({START_US}) AS first_sent_us, max({LAST_SEEN_US}) AS last_seen_us
            FROM {scope.requests}""",
    )


def totals(db: Db, scope: Scope) -> Totals:
    by_outcome = db.tuples(f"SELECT outcome, count(*) AS n FROM {scope.requests} GROUP BY ALL ORDER BY n DESC, outcome")
    outcomes = {Outcome(outcome): count for outcome, count in by_outcome}
    requests = sum(outcomes.values())
    sums = _sums(db, scope)
    period = period_of(db, scope) if requests else None
    length_s, sending_s = (period.length_s, period.sending_s) if period else (None, None)
    counts = db.values(f"SELECT {', '.join(f'({share.counts_sql})' for share in REQUEST_SHARES)} FROM {scope.requests}")
    timings = spreads(db, [timing.sql for timing in TIMINGS], f"{scope.requests} WHERE {TIMED}")
    return Totals(
        start=None if sums.first_sent_us is None else utc(sums.first_sent_us / 1e6),
        end=None if sums.last_seen_us is None else utc(sums.last_seen_us / 1e6),
        duration_s=length_s,
        requests=requests,
        outcomes=outcomes,
        failed=sum(outcomes.get(outcome, 0) for outcome in FAILURES) + sums.unanswered,
        unanswered=sums.unanswered,
        stalled=sums.stalled,
        output_tokens=sums.output_tokens,
        prompt_tokens=sums.prompt_tokens,
        requests_with_estimated_tokens=sums.estimated,
        cached_share=sums.cached_share,
        sent_per_s=ratio(requests, sending_s),
        requests_per_s=ratio(outcomes.get(Outcome.OK, 0), length_s),
        output_tokens_per_s=ratio(sums.output_tokens, length_s),
        shares={share.key: ratio(*pair) for share, pair in zip(REQUEST_SHARES, counts, strict=True)},
        timings={timing.key: found for timing, found in zip(TIMINGS, timings, strict=True)},
    )


def duration_s(db: Db, scope: Scope) -> float | None:
    """The length of time that rates are worked out over."""
    return period.length_s if (period := period_of(db, scope)) else None


def cached_share(db: Db, scope: Scope) -> float | None:
    return _sums(db, scope).cached_share


def output_tokens_per_s(db: Db, scope: Scope) -> float | None:
    """As in `totals`, without its percentiles."""
    return ratio(_sums(db, scope).output_tokens, duration_s(db, scope))


def outcome_counts(db: Db, scope: Scope) -> OutcomeCounts:
    conditions = ("outcome = 'ok'", FAILED, STALLED, OTHER_WORK)
    counts = ", ".join(f"count(*) FILTER ({condition})" for condition in conditions)
    return OutcomeCounts(*db.values(f"SELECT count(*), {counts} FROM {scope.requests}"))


def commonest_errors(db: Db, scope: Scope) -> list[ErrorCount]:
    return db.structs(
        ErrorCount,
        f"""SELECT outcome, http_status, error, count(*) AS requests FROM {scope.requests} WHERE {FAILED}
            GROUP BY ALL ORDER BY requests DESC, outcome, http_status, error LIMIT {_SHOWN_ERRORS}""",
    )


def kinds(db: Db, scope: Scope) -> list[str]:
    return [kind for (kind,) in db.tuples(f"SELECT DISTINCT kind FROM {scope.requests} ORDER BY kind") if kind]


def slowest_requests(db: Db, scope: Scope) -> list[Request]:
    """Each has its `session_id` only if that session has other requests."""
    slowest = db.structs(
        Request,
        f"""SELECT request_id, epoch(r.sent_at) AS sent_at, coalesce(kind, '') AS kind, outcome,
            ttft_ms, latency_ms, backend, session_id FROM {scope.requests} r WHERE latency_ms IS NOT NULL
            ORDER BY latency_ms DESC, r.sent_at LIMIT {_SHOWN_SLOWEST}""",
    )
    longer = sessions_of_several(db, scope, [request.session_id for request in slowest if request.session_id])
    for request in slowest:
        if request.session_id not in longer:
            request.session_id = None
    return slowest


def sessions_of_several(db: Db, scope: Scope, session_ids: list[str]) -> set[str]:
    """Those that have more than one request in the scope's runs."""
    if not session_ids:
        return set()
    among = f"FROM requests WHERE {scope.runs} AND {is_one_of('session_id', session_ids)}"
    return {name for (name,) in db.tuples(f"SELECT session_id {among} GROUP BY 1 HAVING count(*) > 1")}
