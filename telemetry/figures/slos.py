"""The counts that an SLO is judged on, and goodput.

A timing is taken as a user would feel it. A failure counts as slower than any limit, and so does a request that was cut
off unfinished when it was already past the limit. One that its client chose to leave counts for nothing.
"""

from collections.abc import Sequence
from dataclasses import replace

from telemetry.figures.readings import readings_in
from telemetry.figures.replicas import replica_figures
from telemetry.figures.scope import Scope
from telemetry.figures.totals import duration_s
from telemetry.metrics import CACHED, EXPECTED_TOOL, GOODPUT_SHARE, OUTPUT_RATE, Share, Timing
from telemetry.results import Goodput, SloCounts
from telemetry.slo import Slo
from telemetry.sql import ANSWERED_OR_FAILED, CACHED_SHARE, CUT_OFF, FAILED, STALLED, TIMED, percentile
from telemetry.store.db import Db
from telemetry.units import ratio

_INFINITE = "'inf'::DOUBLE"


def count_for_slo(db: Db, requests: str, slo: Slo) -> SloCounts:
    """`requests` is a subquery."""
    requests = f"(FROM {requests} WHERE {slo.is_about_sql})"
    if isinstance(slo.metric, Share):
        return _count_share(db, requests, slo.metric)
    assert isinstance(slo.metric, Timing)
    return _count_timing(db, requests, slo, slo.metric)


def count_for_whole(db: Db, scope: Scope, slo: Slo, slos: Sequence[Slo]) -> SloCounts:
    """For an SLO on the traffic as a whole. Goodput is by the timing limits among `slos`."""
    part = replace(scope, kind=slo.kind, model=slo.model or scope.model)
    requests, ended, ok, stalled = db.values(
        f"""SELECT count(*), count(*) FILTER ({ANSWERED_OR_FAILED}), count(*) FILTER (outcome = 'ok'),
            count(*) FILTER ({STALLED}) FROM {part.requests}"""
    )
    samples, unmeasured, value = ended, 0, None
    if isinstance(share := slo.metric, Share):
        key = "session_id" if share is EXPECTED_TOOL else "request_id"
        rows = f"{scope.table(share.table)} SEMI JOIN {part.requests} USING ({key})"
        good_ones, samples = db.values(f"SELECT {share.counts_sql} FROM {rows}")
        value = ratio(good_ones, samples)
    elif not requests and slo.is_in_counters:
        return SloCounts.of_the_whole(_from_replica_counters(db, scope, slo), 0, 0)
    elif slo.metric in (OUTPUT_RATE, CACHED):
        if slo.metric is CACHED:
            figure, column, counted = CACHED_SHARE, "cached_tokens", ok
        else:
            figure, column, counted = "sum(output_tokens)", "output_tokens", requests
        value, unmeasured = db.values(
            f"SELECT {figure}, count(*) FILTER (outcome = 'ok' AND {column} IS NULL) FROM {part.requests}"
        )
        samples = counted - unmeasured
        if slo.metric is OUTPUT_RATE:
            if value is None and not ok:  # nothing was served, so the rate is known to be zero
                value = 0
            value = ratio(value, duration_s(db, scope))
    else:
        good = goodput(db, part, slos, duration_s(db, scope))
        if slo.metric is GOODPUT_SHARE:
            counts = SloCounts.of_the_whole(good.share, ended, 0 if good.share is not None else ended)
            counts.value_if_stalled_failed = ratio(good.requests, ended + stalled)
            return counts
        value = good.requests_per_s
    return SloCounts.of_the_whole(value, samples, unmeasured)


def _from_replica_counters(db: Db, scope: Scope, slo: Slo) -> float | None:
    """Where no request was seen, the servers' own counters may know."""
    if slo.metric is OUTPUT_RATE:
        return replicas.sum.output_tokens_per_s if (replicas := replica_figures(db, scope, None)) else None
    growth = readings_in(db, scope).growth_by_block()
    return ratio(*db.values(f"SELECT sum(prefix_hits), sum(prefix_queries) FROM {growth}"))


def _count_timing(db: Db, requests: str, slo: Slo, timing: Timing) -> SloCounts:
    overdue = f"{CUT_OFF} AND NOT ({slo.allows_sql(timing.felt_sql(unfinished=True))})"
    felt = f"CASE WHEN {TIMED} THEN {timing.felt_sql()} WHEN {FAILED} OR {overdue} THEN {_INFINITE} END"
    # A time from the send grows while a request hangs. A time within the stream may show nothing of it.
    if_stalled_failed = "felt" if timing.counts_from_send else f"coalesce(felt, if({STALLED}, {_INFINITE}, NULL))"
    return db.struct(
        SloCounts,
        f"""SELECT {percentile("felt", slo.percent)} AS value,
            {percentile(if_stalled_failed, slo.percent)} AS value_if_stalled_failed,
            count(felt) AS samples, count(*) FILTER (NOT {slo.allows_sql("felt")}) AS missed,
            count(felt) FILTER (outcome = 'ok') AS measured,
            count(*) FILTER (outcome = 'ok' OR felt IS NOT NULL) AS judged,
            count(*) FILTER (outcome = 'ok' AND felt IS NULL AND coalesce(output_tokens > 1, true)) AS unmeasured,
            count(*) FILTER ({overdue}) AS open_past_limit, max(latency_ms) FILTER ({overdue}) AS oldest_open_ms
            FROM (SELECT *, {felt} AS felt FROM {requests})""",
    )


def _count_share(db: Db, requests: str, share: Share) -> SloCounts:
    part, whole, stalled, oldest_stalled_ms = db.values(
        f"SELECT {share.counts_sql}, count(*) FILTER ({STALLED}), max(latency_ms) FILTER ({STALLED}) FROM {requests}"
    )
    return SloCounts.of_a_share(part, whole, stalled, oldest_stalled_ms)


def goodput(db: Db, scope: Scope, slos: Sequence[Slo], length_s: float | None) -> Goodput:
    """Requests that were ok, were the work asked for, and were each within every timing limit."""
    conditions = [TIMED]
    for slo in slos:
        if isinstance(timing := slo.metric, Timing):
            # A reply of one chunk has no time within its stream, and so cannot miss a limit on one.
            one_chunk = "" if timing.counts_from_send else f"{timing.felt_sql()} IS NULL OR "
            conditions.append(f"(NOT ({slo.is_about_sql}) OR {one_chunk}{slo.allows_sql(timing.felt_sql())})")
    good, unknown, ended = db.values(
        f"""SELECT count(*) FILTER (good), count(*) FILTER (good IS NULL), count(*)
            FROM (SELECT {" AND ".join(conditions)} AS good FROM {scope.requests} WHERE {ANSWERED_OR_FAILED})"""
    )
    return Goodput(None, None, None) if unknown else Goodput(good, ratio(good, ended), ratio(good, length_s))
