"""Counts, percentiles and throughput."""

import math
from collections.abc import Sequence

import msgspec

from telemetry.figures.scope import Scope
from telemetry.metrics import REQUEST_SHARES, TIMINGS
from telemetry.records import FAILURES, LoadModel, Outcome, Request
from telemetry.results import ErrorCount, OutcomeCounts, Spread, Totals
from telemetry.sql import CACHED_SHARE, FAILED, LAST_SEEN_US, STALLED, START_US, UNANSWERED
from telemetry.store.db import Db
from telemetry.units import ratio, utc

_SHOWN_ERRORS, _SHOWN_SLOWEST = 5, 10


class _Sums(msgspec.Struct):
    output_tokens: int | None
    prompt_tokens: int | None
    estimated: int
    stalled: int
    unanswered: int
    cached_share: float | None
    first_sent_us: int | None
    last_sent_us: int | None
    last_seen_us: int | None
    duration_s: float | None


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
            min({START_US}) AS first_sent_us, max({START_US}) AS last_sent_us,
            max({LAST_SEEN_US}) AS last_seen_us, (last_seen_us - first_sent_us) / 1e6 AS duration_s
            FROM {scope.requests}""",
    )


def totals(db: Db, scope: Scope) -> Totals:
    by_outcome = db.tuples(f"SELECT outcome, count(*) AS n FROM {scope.requests} GROUP BY ALL ORDER BY n DESC, outcome")
    outcomes = {Outcome(outcome): count for outcome, count in by_outcome}
    requests = sum(outcomes.values())
    sums = _sums(db, scope)
    counts = db.values(f"SELECT {', '.join(f'({share.counts_sql})' for share in REQUEST_SHARES)} FROM {scope.requests}")
    timings = spreads(db, [timing.sql for timing in TIMINGS], f"{scope.requests} WHERE outcome = 'ok'")
    return Totals(
        start=None if sums.first_sent_us is None else utc(sums.first_sent_us / 1e6),
        end=None if sums.last_seen_us is None else utc(sums.last_seen_us / 1e6),
        duration_s=sums.duration_s,
        requests=requests,
        outcomes=outcomes,
        failed=sum(outcomes.get(outcome, 0) for outcome in FAILURES) + sums.unanswered,
        unanswered=sums.unanswered,
        stalled=sums.stalled,
        output_tokens=sums.output_tokens,
        prompt_tokens=sums.prompt_tokens,
        requests_with_estimated_tokens=sums.estimated,
        cached_share=sums.cached_share,
        sent_per_s=ratio(requests, _sending_s(db, scope, sums)),
        requests_per_s=ratio(outcomes.get(Outcome.OK, 0), sums.duration_s),
        output_tokens_per_s=ratio(sums.output_tokens, sums.duration_s),
        shares={share.key: ratio(*pair) for share, pair in zip(REQUEST_SHARES, counts, strict=True)},
        timings={timing.key: found for timing, found in zip(TIMINGS, timings, strict=True)},
    )


def _sending_s(db: Db, scope: Scope, sums: _Sums) -> float | None:
    """Until the last reply ended, however bunched the sends were. Only a schedule of arrivals can stop before that."""
    if sums.first_sent_us is None or not sums.duration_s:
        return None
    is_scheduled, stop_s = db.values(
        f"""SELECT bool_and(coalesce((settings->>'load_model') = '{LoadModel.RATE}', false)),
            max(coalesce(epoch(started_at) + (settings->>'duration_s')::DOUBLE,
                {sums.last_sent_us} / 1e6 + 1 / (settings->>'rate')::DOUBLE)) FROM runs WHERE {scope.runs}"""
    )
    scheduled_s = min(stop_s or math.inf, scope.until_s or math.inf) - sums.first_sent_us / 1e6
    return min(sums.duration_s, scheduled_s) if is_scheduled and scheduled_s > 0 else sums.duration_s


def duration_s(db: Db, scope: Scope) -> float | None:
    return _sums(db, scope).duration_s


def cached_share(db: Db, scope: Scope) -> float | None:
    return _sums(db, scope).cached_share


def output_tokens_per_s(db: Db, scope: Scope) -> float | None:
    """As in `totals`, without its percentiles."""
    sums = _sums(db, scope)
    return ratio(sums.output_tokens, sums.duration_s)


def outcome_counts(db: Db, scope: Scope) -> OutcomeCounts:
    counts = ", ".join(f"count(*) FILTER ({condition})" for condition in ("outcome = 'ok'", FAILED, STALLED))
    return OutcomeCounts(*db.values(f"SELECT count(*), {counts} FROM {scope.requests}"))


def with_rates_over(part: Totals, whole: Totals) -> Totals:
    """Rates over the whole's time, so that the parts add up to it. One request alone would have a huge rate."""
    return msgspec.structs.replace(
        part,
        sent_per_s=whole.sent_per_s and whole.sent_per_s * part.requests / whole.requests,
        requests_per_s=ratio(part.ok, whole.duration_s),
        output_tokens_per_s=ratio(part.output_tokens, whole.duration_s),
    )


def commonest_errors(db: Db, scope: Scope) -> list[ErrorCount]:
    return db.structs(
        ErrorCount,
        f"""SELECT outcome, http_status, error, count(*) AS requests FROM {scope.requests} WHERE {FAILED}
            GROUP BY ALL ORDER BY requests DESC, outcome, http_status, error LIMIT {_SHOWN_ERRORS}""",
    )


def kinds(db: Db, scope: Scope) -> list[str]:
    return [kind for (kind,) in db.tuples(f"SELECT DISTINCT kind FROM {scope.requests} ORDER BY kind") if kind]


def slowest_requests(db: Db, scope: Scope) -> list[Request]:
    return db.structs(
        Request,
        f"""SELECT request_id, epoch(r.sent_at) AS sent_at, coalesce(kind, '') AS kind, outcome,
            ttft_ms, latency_ms, backend FROM {scope.requests} r WHERE latency_ms IS NOT NULL
            ORDER BY latency_ms DESC, r.sent_at LIMIT {_SHOWN_SLOWEST}""",
    )
