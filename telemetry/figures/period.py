"""The time that rates and windows are over: the span that was asked about, as far as its runs were going in it.

Time in which no request came counts like any other. Time between two recordings does not, since nobody was looking.
"""

import math
import time
from dataclasses import dataclass

from telemetry.figures.scope import Scope, pruned_before_s
from telemetry.records import LoadModel, Run, RunSource, RunStatus
from telemetry.spans import join_overlapping
from telemetry.sql import LAST_SEEN_US, START_US
from telemetry.store.access import list_runs
from telemetry.store.db import Db

_ROUNDING_S = 0.001  # the dashboard gives a span to the millisecond


@dataclass(frozen=True)
class Period:
    start_s: float
    last_send_s: float  # no request could have been sent after this
    length_s: float  # with the time that the last replies took, unless the span ends before them
    sending_s: float  # the same, but a schedule of arrivals counts only until it is over
    # Whether the span leaves out a part of its runs, other than a warm-up
    is_cut_at_start: bool
    is_cut_at_end: bool


@dataclass(frozen=True)
class _RunTimes:
    """One run's own times."""

    start_s: float
    last_send_s: float
    end_s: float
    is_scheduled: bool = False
    warmup_s: float = 0


@dataclass(frozen=True)
class _Sent:
    first_s: float
    last_s: float
    last_seen_s: float


def period_of(db: Db, scope: Scope) -> Period | None:
    """None if no run was going in that span."""
    sent = {
        run_id: _Sent(*times)
        for run_id, *times in db.remembered(
            f"""SELECT run_id, min({START_US}) / 1e6, max({START_US}) / 1e6, max({LAST_SEEN_US}) / 1e6
                FROM requests WHERE {scope.runs} GROUP BY run_id"""
        )
    }
    runs = {run.run_id: run for run in list_runs(db, scope.runs)}
    whole = [found for run_id in scope.run_ids if (found := _run_times(runs.get(run_id), sent.get(run_id)))]
    since_s = max(scope.since_s or 0, pruned_before_s(db, scope) or 0)
    until_s = scope.until_s or math.inf
    if not (in_span := [own for own in whole if own.start_s < until_s and own.end_s >= since_s]):
        return None

    def length_s(spans: list[tuple[float, float]]) -> float:
        return sum(max(0, min(end_s, until_s) - max(start_s, since_s)) for start_s, end_s in join_overlapping(spans))

    return Period(
        start_s=max(since_s, min(own.start_s for own in in_span)),
        last_send_s=min(until_s, max(own.last_send_s for own in in_span)),
        length_s=length_s([(own.start_s, own.end_s) for own in in_span]),
        sending_s=length_s([(own.start_s, own.last_send_s if own.is_scheduled else own.end_s) for own in in_span]),
        is_cut_at_start=not scope.is_step and since_s > min(own.start_s + own.warmup_s for own in whole) + _ROUNDING_S,
        is_cut_at_end=not scope.is_step and until_s < max(own.last_send_s for own in whole),
    )


def _run_times(run: Run | None, sent: _Sent | None) -> _RunTimes | None:
    """A log, or a load that ended with its last request, lasted as long as its requests. Others have a clock."""
    if run is None or run.source is RunSource.IMPORT or run.started_at is None:
        return _RunTimes(sent.first_s, sent.last_s, sent.last_seen_s) if sent else None
    if run.source is RunSource.WATCH and not sent:
        return None
    settings = run.known_settings
    sent = sent or _Sent(run.started_at, run.started_at, run.started_at)
    is_scheduled = settings.load_model is LoadModel.RATE
    planned_end_s = run.started_at + settings.duration_s if settings.duration_s else math.inf
    if run.status is RunStatus.RUNNING:
        stop_s = min(planned_end_s, time.time())
    elif run.status is not RunStatus.FINISHED or run.source is RunSource.RECORD:
        stop_s = min(planned_end_s, run.ended_at or sent.last_seen_s)
    elif (run.ended_at or 0) >= planned_end_s or (is_scheduled and settings.duration_s and not settings.requests):
        stop_s = planned_end_s
    else:
        # It ran out of requests. The last of a number of arrivals has its share of the time too.
        rate = (run.settings or {}).get("rate") if is_scheduled else None
        last_send_s = sent.last_s + (1 / rate if rate else 0)
        return _RunTimes(sent.first_s, last_send_s, max(last_send_s, sent.last_seen_s), is_scheduled, settings.warmup_s)
    start_s, last_send_s = min(run.started_at, sent.first_s), max(stop_s, sent.last_s)
    return _RunTimes(start_s, last_send_s, max(last_send_s, sent.last_seen_s), is_scheduled, settings.warmup_s)
